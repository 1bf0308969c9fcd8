// A stored value as a collapsible tree. Large parts are fetched a page at a time.

import { useGet } from "./api.js";
import { Message } from "./messages.js";
import { Problem, html, redraw, useRef } from "./ui.js";
import { count, number } from "./wording.js";

const [PAGE, LAST_MESSAGES] = [100, 20];
const ONE_STEP = /^(\.?[^.[\]]+|\[-?\d+\]|\["([^"\\]|\\.)*"\])$/;

const isInside = (path, outer) =>
  !outer || path.startsWith(`${outer}.`) || path.startsWith(`${outer}[`);
const isText = (value) => value.form === "text" || value.form === "bytes";
const canOpen = (value) =>
  value.size > 0 && (!isText(value) || value.preview.endsWith("…") || value.preview.includes("\\n"));

function sizeOf(value) {
  const noun = { text: "character", bytes: "byte", mapping: "key", object: "field", message: "field" };
  return count(value.size, value.is_chat ? "message" : (noun[value.form] ?? "item"));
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
    : mark.kind === "holds" || value.is_chat || (depth < 2 && value.size <= 12 && !!value.children);
  return remembered(tree, value).open ?? byDefault;
}

/** The page that the user turned to, or else the one with the chosen value or this step's change. */
function offsetOf(tree, value) {
  const indexOf = (path) => (value.form === "list" && path?.startsWith(`${value.path}[`) ? parseInt(path.slice(value.path.length + 1)) : NaN);
  const inside = tree.changes.filter(({ kind, path }) => kind !== "removed" && indexOf(path) >= 0);
  const added = inside.find(({ kind, path }) => kind === "added" && path.endsWith(`[${indexOf(path)}]`));
  const [changed, picked] = [indexOf((added ?? inside[0])?.path), indexOf(tree.picked)];
  const wanted = (tree.seeksPick ? [picked, changed] : [changed, picked]).find((index) => index >= 0 && index < value.size);
  const holds = (offset) => wanted === undefined || (offset <= wanted && wanted < offset + PAGE);
  const recent = value.is_chat ? Math.max(0, value.size - LAST_MESSAGES) : 0;
  const seen = remembered(tree, value);
  // A page holds until the user moves to a step whose change is on another.
  const stays = seen.offset < value.size && (seen.turn === tree.turn || holds(seen.offset));
  if (seen.isChosen && stays) return seen.offset;
  // Choosing a value that is in view must not turn the page.
  if (stays && seen.place === tree.place && holds(seen.offset)) return seen.offset;
  const offset = holds(recent) ? recent : Math.max(0, wanted - 5);
  Object.assign(seen, { offset, place: tree.place, isChosen: false });
  return offset;
}

function Pager({ tree, page, length }) {
  if (page.offset === 0 && page.size <= length) return null;
  const end = Math.min(page.size, page.offset + length);
  const turn = (text, offset, disabled) => html`
    <button class="quiet" disabled=${disabled} data-key="${text} ${page.path}"
      onClick=${() => remember(tree, page, { offset: Math.max(0, offset), turn: tree.turn, isChosen: true })}>${text}</button>`;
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
      <${Pager} tree=${tree} page=${page} length=${page.text === null ? PAGE : 20000} />
      ${page.text !== null ? html`<pre class="text">${page.text}</pre>` : html`
        <ul>
          ${page.children.map((child) => html`<${Item} key=${child.message ? `${child.path} ${child.preview}` : child.path} tree=${tree} value=${child} depth=${depth} siblings=${page.children} />`)}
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
    ${mark.before && !(mark.old && mark.new) && html`<del class="was" title=${mark.before}>${mark.before}</del>`}`;
}

const unfolding = ({ place, section }) => (path) => html`<${StoredTree} place=${place} section=${section} path=${path} fields />`;

function Item({ tree, value, depth, siblings }) {
  const mark = markOf(tree, value, depth);
  const open = isOpen(tree, value, depth, mark);
  const label = { added: "new", changed: "changed", moved: "moved" }[mark.kind];
  const badge = label && html`<span class="mark">${label}</span>`;
  const picking = tree.pick && { "data-key": value.path, "aria-pressed": value.path === tree.picked, onClick: () => tree.pick(value.path) };
  const body = html`<${Summary} value=${value} open=${open} mark=${mark} />${badge}`;
  // A message holds buttons, so it cannot be one. Its role is, and a click on the rest counts too.
  const pickMessage = ({ target, currentTarget }) =>
    !target.closest("button") && target.closest(".tree") === currentTarget.closest(".tree") && getSelection().isCollapsed && picking?.onClick();
  return html`
    <li>
      <div class="row ${mark.kind} ${value.message ? "turn" : ""}">
        ${canOpen(value) && html`
          <button class="toggle" aria-expanded=${open} aria-label="Contents of ${value.path}" data-key=${`> ${value.path}`}
            onClick=${() => remember(tree, value, { open: !open })} />`}
        ${value.message ? html`
          <div class="pick" onClick=${pickMessage}>
            <${Message} value=${value} unfold=${unfolding(tree)} siblings=${siblings} Heading=${picking ? "button" : "span"} ...${picking} />${badge}
          </div>`
          : html`<${picking ? "button" : "span"} class="pick" ...${picking}>${body}<//>`}
      </div>
      ${open && html`<div class="inside"><${Contents} tree=${tree} value=${value} depth=${depth + 1} /></div>`}
    </li>`;
}

/**
 * The whole of `value`, which is in a `section` of a `place`, without a row for the value itself.
 * `memory` keeps what the user opened and paged, by path. With `pick`, a row can be chosen, and
 * with `seeksPick` its page is shown rather than a change's. `turn` counts the user's moves.
 * A message is drawn as one, unless `fields` is set.
 */
export function Tree({ value, place, section = "state", differences, memory, fields, ...choice }) {
  const own = useRef(new Map()).current;
  if (value.size === null || value.size === 0) return html`<p class="code">${value.preview}</p>`;
  if (value.message && !fields) return html`<div class="tree"><${Message} value=${value} unfold=${unfolding({ place, section })} /></div>`;
  const tree = { ...choice, place, section, memory: memory ?? own, changes: [], keys: [], ...differences };
  return html`<div class="tree"><${Contents} tree=${tree} value=${value} depth=${0} /></div>`;
}

/** A `Tree` of the value at a path, which it fetches. */
export function StoredTree({ place, section, path, fields }) {
  const { data, error, isStale } = useGet("value", { place, section, path });
  if (error) return html`<${Problem} error=${error} />`;
  return isStale ? html`<p class="muted">Loading…</p>` : html`<${Tree} value=${data} place=${place} section=${section} fields=${fields} />`;
}
