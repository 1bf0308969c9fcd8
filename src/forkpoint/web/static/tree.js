// A stored value as a collapsible tree. Large parts are fetched a page at a time.

import { get } from "./api.js";
import { fill, h } from "./dom.js";
import { drawMessage } from "./messages.js";
import { count, number } from "./wording.js";

const LAST_MESSAGES = 20;
const ONE_STEP = /^(\.?[^.[\]]+|\[-?\d+\]|\["([^"\\]|\\.)*"\])$/;

const isInside = (path, outer) =>
  !outer || path.startsWith(`${outer}.`) || path.startsWith(`${outer}[`);
const isText = (value) => value.form === "text" || value.form === "bytes";
const isChat = (value) => value.form === "list" &&
  (value.children ? value.children.some((item) => item.message) : /^\[(\w+Message|\{'(role|content)')/.test(value.preview));
const canOpen = (value) =>
  value.size > 0 && (!isText(value) || value.preview.endsWith("…") || value.preview.includes("\\n"));

function sizeOf(value) {
  const noun = { text: "character", bytes: "byte", mapping: "key", object: "field", message: "field" };
  return count(value.size, isChat(value) ? "message" : (noun[value.form] ?? "item"));
}

export class Tree {
  /** `memory` keeps what the user opened and paged, by path, from one checkpoint to the next. */
  constructor({ place, section = "state", differences, memory = new Map(), pick, picked }) {
    Object.assign(this, { place, section, memory, pick, picked });
    this.changes = differences?.changes ?? [];
    this.changedKeys = differences?.keys ?? [];
  }

  /** The whole of a value, without a row for the value itself. */
  async draw(root) {
    if (root.size === null || root.size === 0) return h("p.code", null, root.preview);
    const holder = h("div.tree");
    const redraw = async () => fill(holder, await this.contents(root, 0, redraw));
    await redraw();
    return holder;
  }

  remembered(value) {
    if (!this.memory.has(value.path)) this.memory.set(value.path, {});
    return this.memory.get(value.path);
  }

  markOf(value, depth) {
    const own = this.changes.find((change) =>
      change.path === value.path && (change.kind !== "removed" || value.form === "set"));
    if (own) return value.form === "set" ? { kind: "changed" } : own;
    const holds = this.changes.some((change) => isInside(change.path, value.path)) ||
      (depth === 0 && this.changedKeys.includes(value.key));
    return { kind: holds ? "holds" : "" };
  }

  isOpen(value, depth, mark) {
    if (!canOpen(value)) return false;
    const byDefault = value.message ? false
      : isText(value) ? depth === 0 && value.size < 400
      : mark.kind === "holds" || isChat(value) || (depth < 2 && value.size <= 12 && !!value.children);
    return this.remembered(value).open ?? byDefault;
  }

  /** The page that the user turned to, or else the one with this step's change. */
  async page(value) {
    const change = this.changes.find((change) => change.path.startsWith(`${value.path}[`));
    const changed = value.form === "list" && change && parseInt(change.path.slice(value.path.length + 1));
    const recent = Math.max(0, value.size - LAST_MESSAGES);
    const usual = isChat(value) ? (change ? Math.min(changed, recent) : recent) : changed >= 100 ? changed - 5 : 0;
    const chosen = this.remembered(value).offset;
    const offset = chosen < value.size ? chosen : usual;
    if (offset === 0 && (value.children || value.text !== null)) return value;
    return get("value", { place: this.place, section: this.section, path: value.path, offset });
  }

  async contents(value, depth, redraw) {
    let page;
    try {
      page = await this.page(value);
    } catch (error) {
      return h("p.problem", { role: "alert" }, error.message);
    }
    if (page.text !== null) return [this.pager(page, 20000, redraw), h("pre.text", null, page.text)];
    const items = await Promise.all(page.children.map((child) => this.item(child, depth, page)));
    return [this.pager(page, 100, redraw), h("ul", null, items, this.removed(value))];
  }

  pager(page, length, redraw) {
    if (page.offset === 0 && page.size <= length) return null;
    const end = Math.min(page.size, page.offset + length);
    const turn = (text, offset, disabled) => h("button.quiet", {
      disabled, "data-key": `${text} ${page.path}`,
      onclick: () => { this.remembered(page).offset = Math.max(0, offset); redraw(); },
    }, text);
    return h("div.pages", null,
      h("span.muted", null, `${number(page.offset + 1)}–${number(end)} of ${number(page.size)}`),
      turn("First", 0, !page.offset), turn("Earlier", page.offset - length, !page.offset),
      turn("Later", end, end === page.size), turn("Last", page.size - length, end === page.size));
  }

  removed(value) {
    const gone = this.changes.filter(({ kind, path }) =>
      kind === "removed" && isInside(path, value.path) && ONE_STEP.test(path.slice(value.path.length)));
    return gone.map(({ path, before }) =>
      h("li", null, h("div.row.removed", null, h("span.pick", null,
        h("span.key", null, path.slice(value.path.length).replace(/^\./, "")),
        h("del.value", null, before), h("span.mark", null, "removed")))));
  }

  async item(value, depth, parent) {
    const [item, mark] = [h("li"), this.markOf(value, depth)];
    const redraw = async () => {
      const open = this.isOpen(value, depth, mark);
      const inside = open && h("div.inside", null, await this.contents(value, depth + 1, redraw));
      const toggle = canOpen(value) && h("button.toggle", {
        "aria-expanded": String(open), "aria-label": `Contents of ${value.path}`, "data-key": `> ${value.path}`,
        onclick: () => { this.remembered(value).open = !open; redraw(); },
      });
      const body = value.message ? drawMessage(value, parent.children) : this.summary(value, open, mark);
      fill(item, h("div.row", { class: mark.kind }, toggle, this.pickable(value, body, mark)), inside);
    };
    await redraw();
    return item;
  }

  summary(value, open, mark) {
    const isPlain = ["dict", "list", "str"].includes(value.type);
    const about = value.size !== null && (isPlain ? "" : `${value.type} · `) + sizeOf(value);
    return [
      h("span.key", null, value.key),
      !open && h("span.value", { class: `${value.form} ${value.size === null ? "atom" : ""}` }, value.preview),
      (open || value.preview.endsWith("…")) && h("span.size", null, about),
      mark.before && h("del.was", { title: mark.before }, mark.before),
    ];
  }

  pickable(value, body, mark) {
    const label = { added: "new", changed: "changed", moved: "moved" }[mark.kind];
    const parts = [body, label && h("span.mark", null, label)];
    if (!this.pick) return h("span.pick", null, parts);
    return h("button.pick", {
      "data-key": value.path, "aria-pressed": String(value.path === this.picked()),
      onclick: () => this.pick(value.path),
    }, parts);
  }
}
