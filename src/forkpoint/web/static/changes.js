// Differences between two states, side by side.

import { h } from "./dom.js";

/** How much two texts share at the start and at the end, in whole words. */
function shared(a, b) {
  const [left, right] = [a, b].map((text) => text.split(/(?<=[\s,:([{'"])|(?=[\s,:)\]}'"])/));
  const most = Math.min(left.length, right.length);
  let [start, end] = [0, 0];
  while (start < most && left[start] === right[start]) start++;
  while (end < most - start && left.at(-1 - end) === right.at(-1 - end)) end++;
  return [left.slice(0, start).join("").length, left.slice(left.length - end).join("").length];
}

function cell(text, other, tag) {
  if (text === null) return h("td.absent", { "aria-label": "Absent" });
  const [start, end] = other === null ? [text.length, 0] : shared(text, other);
  const differing = text.slice(start, text.length - end);
  return h("td", { class: tag }, h("pre", null,
    text.slice(0, start), differing && h(tag, null, differing), text.slice(text.length - end)));
}

export function drawChanges({ changes, more, note }, left, right) {
  const rows = changes.map(({ kind, path, old_path, before, after }) =>
    h("tbody", null,
      h("tr", null, h("th.code", { colspan: 2, scope: "rowgroup" }, path,
        h("span.mark", { class: kind }, kind === "moved" ? `moved from ${old_path}` : kind))),
      h("tr", null, cell(before, after, "del"), cell(after, before, "ins"))));
  return [
    note && h("p.muted", null, note),
    h("table.changes", null,
      h("thead", null, h("tr", null, [left, right].map((text) => h("th", { scope: "col" }, text)))),
      rows),
    more && h("p.muted", null, `These are the first ${changes.length} changes. There are more.`),
  ];
}
