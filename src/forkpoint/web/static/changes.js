// Differences between two states, side by side.

import { html } from "./ui.js";

/** How much two texts share at the start and at the end, in whole words. */
function shared(a, b) {
  const [left, right] = [a, b].map((text) => text.split(/(?<=[\s,:([{'"])|(?=[\s,:)\]}'"])/));
  const most = Math.min(left.length, right.length);
  let [start, end] = [0, 0];
  while (start < most && left[start] === right[start]) start++;
  while (end < most - start && left.at(-1 - end) === right.at(-1 - end)) end++;
  return [left.slice(0, start).join("").length, left.slice(left.length - end).join("").length];
}

function Cell({ text, other, tag }) {
  if (text === null) return html`<td class="absent" aria-label="Absent" />`;
  const [start, end] = other === null ? [text.length, 0] : shared(text, other);
  const differing = text.slice(start, text.length - end);
  return html`
    <td class=${tag}><pre>${text.slice(0, start)}${differing && html`<${tag}>${differing}<//>`}${text.slice(text.length - end)}</pre></td>`;
}

const Change = ({ kind, path, old_path: oldPath, before, after }) => html`
  <tbody>
    <tr><th class="code" colspan="2" scope="rowgroup">${path}<span class="mark ${kind}">${kind === "moved" ? `moved from ${oldPath}` : kind}</span></th></tr>
    <tr><${Cell} text=${before} other=${after} tag="del" /><${Cell} text=${after} other=${before} tag="ins" /></tr>
  </tbody>`;

/** `names` are the headings of the two sides. */
export const Changes = ({ changes, more, note, names }) => html`
  ${note && html`<p class="muted">${note}</p>`}
  <table class="changes">
    <thead><tr>${names.map((name) => html`<th scope="col">${name}</th>`)}</tr></thead>
    ${changes.map((change) => html`<${Change} ...${change} />`)}
  </table>
  ${more && html`<p class="muted">These are the first ${changes.length} changes. There are more.</p>`}`;
