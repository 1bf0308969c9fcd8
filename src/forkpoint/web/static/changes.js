// Differences between two states: short values side by side, texts word by word.

import { Tree } from "./tree.js";
import { Folded, html } from "./ui.js";
import { WordDiff } from "./words.js";

/** With more changes than this, a large value is fetched only when it is asked for. */
const FEW = 10;

function Cell({ text, value, place, section, tag, isMarked, isOpen, span }) {
  if (text === null) return html`<td class="absent" aria-label="Absent" />`;
  const tree = value && html`<${Tree} key=${place} value=${value} place=${place} section=${section} />`;
  const isHere = value && (value.message || value.children || value.text !== null);
  return html`
    <td class=${tag} colspan=${span}>
      ${!value ? html`<pre>${isMarked ? html`<${tag}>${text}<//>` : text}</pre>`
        : isHere || isOpen ? tree : html`<${Folded} title=${text}>${tree}<//>`}
    </td>`;
}

function Change({ change: { kind, path, old_path: oldPath, before, after, old, new: next, words }, a, b, section, shorten = String, names, isOpen }) {
  const isTexts = kind === "changed" && old?.form === "text" && next?.form === "text";
  const isWide = Boolean(old || next) && kind !== "changed";
  const cell = (text, value, place, tag) => html`
    <${Cell} text=${text} value=${value} place=${place} section=${section} tag=${tag} isMarked=${kind === "changed"} isOpen=${isOpen} span=${isWide ? 2 : 1} />`;
  const cells = [cell(before, old, a, "del"), cell(after, next, b, "ins")];
  const label = { moved: `moved from ${shorten(oldPath)}`, ...(names && { added: `only in ${names[1]}`, removed: `only in ${names[0]}` }) }[kind] ?? kind;
  return html`
    <tbody>
      <tr><th class="code" colspan="2" scope="rowgroup">${shorten(path)}<span class="mark ${kind}">${label}</span></th></tr>
      <tr>
        ${isTexts ? html`<td colspan="2"><${WordDiff} a=${{ place: a, section, path: old.path }} b=${{ place: b, section, path }} words=${words} /></td>`
          : isWide ? cells[after === null ? 0 : 1] : cells}
      </tr>
    </tbody>`;
}

/** The states are at the places `a` and `b`, or in a `section` of them. `shorten` rewrites a path for show. `names` head the sides, if they are not before and after. */
export const Changes = ({ changes, more, note, names, ...where }) => html`
  ${note && html`<p class="muted">${note}</p>`}
  <table class="changes">
    <thead><tr>${(names ?? ["Before", "After"]).map((name, at) => html`<th scope="col" class=${at ? "is-new" : "is-old"}>${name}</th>`)}</tr></thead>
    ${changes.map((change) => html`<${Change} change=${change} ...${where} names=${names} isOpen=${changes.length <= FEW} />`)}
  </table>
  ${more && html`<p class="muted">These are the first ${changes.length} changes. forkpoint diff --full lists them all.</p>`}`;
