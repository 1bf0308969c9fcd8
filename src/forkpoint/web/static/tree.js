// A stored value as a collapsible tree. Large parts are fetched a page at a time.

import { useGet } from "./api.js";
import { Message } from "./messages.js";
import { Problem, html, redraw, useRef } from "./ui.js";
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

function remembered({ memory }, value) {
  if (!memory.has(value.path)) memory.set(value.path, {});
  return memory.get(value.path);
}

function remember(tree, value, choice) {
  Object.assign(remembered(tree, value), choice);
  redraw();
}

function markOf({ changes, keys }, value, depth) {
  const own = changes.find((change) => change.path === value.path && (change.kind !== "removed" || value.form === "set"));
  if (own) return value.form === "set" ? { kind: "changed" } : own;
  const holds = changes.some((change) => isInside(change.path, value.path)) || (depth === 0 && keys.includes(value.key));
  return { kind: holds ? "holds" : "" };
}

function isOpen(tree, value, depth, mark) {
  if (!canOpen(value)) return false;
  const byDefault = value.message ? false
    : isText(value) ? depth === 0 && value.size < 400
    : mark.kind === "holds" || isChat(value) || (depth < 2 && value.size <= 12 && !!value.children);
  return remembered(tree, value).open ?? byDefault;
}

/** The page that the user turned to, or else the one with this step's change. */
function offsetOf(tree, value) {
  const change = tree.changes.find((change) => change.path.startsWith(`${value.path}[`));
  const changed = value.form === "list" && change && parseInt(change.path.slice(value.path.length + 1));
  const recent = Math.max(0, value.size - LAST_MESSAGES);
  const usual = isChat(value) ? (change ? Math.min(changed, recent) : recent) : changed >= 100 ? changed - 5 : 0;
  const chosen = remembered(tree, value).offset;
  return chosen < value.size ? chosen : usual;
}

function Pager({ tree, page, length }) {
  if (page.offset === 0 && page.size <= length) return null;
  const end = Math.min(page.size, page.offset + length);
  const turn = (text, offset, disabled) => html`
    <button class="quiet" disabled=${disabled} data-key="${text} ${page.path}"
      onClick=${() => remember(tree, page, { offset: Math.max(0, offset) })}>${text}</button>`;
  return html`
    <div class="pages">
      <span class="muted">${number(page.offset + 1)}–${number(end)} of ${number(page.size)}</span>
      ${turn("First", 0, !page.offset)}${turn("Earlier", page.offset - length, !page.offset)}
      ${turn("Later", end, end === page.size)}${turn("Last", page.size - length, end === page.size)}
    </div>`;
}

function Removed({ tree, value }) {
  const gone = tree.changes.filter(({ kind, path }) =>
    kind === "removed" && isInside(path, value.path) && ONE_STEP.test(path.slice(value.path.length)));
  return gone.map(({ path, before }) => html`
    <li><div class="row removed"><span class="pick">
      <span class="key">${path.slice(value.path.length).replace(/^\./, "")}</span>
      <del class="value">${before}</del><span class="mark">removed</span>
    </span></div></li>`);
}

function Contents({ tree, value, depth }) {
  const offset = offsetOf(tree, value);
  const isHere = offset === 0 && (value.children || value.text !== null);
  const { data, error, isStale } = useGet("value", isHere ? null : { place: tree.place, section: tree.section, path: value.path, offset });
  // The page before stays, dimmed, until this one arrives, so that scrubbing keeps the scroll and the focus.
  const last = useRef();
  const page = (last.current = isHere ? value : isStale ? last.current : data);
  if (error) return html`<${Problem} error=${error} />`;
  if (!page) return html`<p class="muted">Loading…</p>`;
  return html`
    <div aria-busy=${Boolean(isStale)}>
      <${Pager} tree=${tree} page=${page} length=${page.text === null ? 100 : 20000} />
      ${page.text !== null ? html`<pre class="text">${page.text}</pre>` : html`
        <ul>
          ${page.children.map((child) => html`<${Item} key=${child.path} tree=${tree} value=${child} depth=${depth} siblings=${page.children} />`)}
          <${Removed} tree=${tree} value=${value} />
        </ul>`}
    </div>`;
}

function Summary({ value, open, mark }) {
  const isPlain = ["dict", "list", "str"].includes(value.type);
  const about = value.size !== null && (isPlain ? "" : `${value.type} · `) + sizeOf(value);
  return html`
    <span class="key">${value.key}</span>
    ${!open && html`<span class="value ${value.form} ${value.size === null ? "atom" : ""}">${value.preview}</span>`}
    ${(open || value.preview.endsWith("…")) && html`<span class="size">${about}</span>`}
    ${mark.before && html`<del class="was" title=${mark.before}>${mark.before}</del>`}`;
}

function Item({ tree, value, depth, siblings }) {
  const mark = markOf(tree, value, depth);
  const open = isOpen(tree, value, depth, mark);
  const label = { added: "new", changed: "changed", moved: "moved" }[mark.kind];
  const body = html`
    ${value.message ? html`<${Message} message=${value.message} siblings=${siblings} />` : html`<${Summary} value=${value} open=${open} mark=${mark} />`}
    ${label && html`<span class="mark">${label}</span>`}`;
  return html`
    <li>
      <div class="row ${mark.kind}">
        ${canOpen(value) && html`
          <button class="toggle" aria-expanded=${open} aria-label="Contents of ${value.path}" data-key=${`> ${value.path}`}
            onClick=${() => remember(tree, value, { open: !open })} />`}
        ${tree.pick
          ? html`<button class="pick" data-key=${value.path} aria-pressed=${value.path === tree.picked} onClick=${() => tree.pick(value.path)}>${body}</button>`
          : html`<span class="pick">${body}</span>`}
      </div>
      ${open && html`<div class="inside"><${Contents} tree=${tree} value=${value} depth=${depth + 1} /></div>`}
    </li>`;
}

/**
 * The whole of `value`, which is in a `section` of a `place`, without a row for the value itself.
 * `memory` keeps what the user opened and paged, by path. With `pick`, a row can be chosen.
 */
export function Tree({ value, place, section = "state", differences, memory, pick, picked }) {
  const own = useRef(new Map()).current;
  if (value.size === null || value.size === 0) return html`<p class="code">${value.preview}</p>`;
  const tree = { place, section, pick, picked, memory: memory ?? own, changes: [], keys: [], ...differences };
  return html`<div class="tree"><${Contents} tree=${tree} value=${value} depth=${0} /></div>`;
}

/** A `Tree` of the value at a path, which it fetches. */
export function StoredTree({ place, section, path }) {
  const { data, error, isStale } = useGet("value", { place, section, path });
  if (error) return html`<${Problem} error=${error} />`;
  return isStale ? html`<p class="muted">Loading…</p>` : html`<${Tree} value=${data} place=${place} section=${section} />`;
}
