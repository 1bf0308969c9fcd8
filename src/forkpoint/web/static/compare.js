// Two checkpoints side by side, and where their lines of history part.

import { get, placeUrl, refOf, threadOf, threadUrl } from "./api.js";
import { drawChanges } from "./changes.js";
import { byId, empty, fill, h, pill } from "./dom.js";
import { cause, nodeList } from "./wording.js";

const REASONS = {
  edit: "one was edited by hand",
  route: "they ran different nodes",
  state: "the same nodes gave different results",
  length: "one stops while the other goes on",
};

function nameOf(side, other) {
  const thread = threadOf(side.place);
  if (thread !== threadOf(other.place)) return thread;
  return side.branch && side.branch !== other.branch ? side.branch : `Step ${side.step} (${refOf(side.place)})`;
}

function sideCard(side, name) {
  const outcome = side.error ? pill("failed") : !side.next.length && pill("done");
  return h("article.card", null,
    h("header", null, h("h2", null, h("a", { href: placeUrl(side.place) }, name)), outcome),
    h("p.muted", null, `Step ${side.step}`, side.next.length > 0 && ` · next: ${nodeList(side.next)}`),
    side.error && h("p.problem", null, `${side.error.type}: ${side.error.message}`));
}

function stepCell(step, first) {
  if (!step) return h("td.absent", { "aria-label": "No such step" });
  return h("td", { class: step.place === first?.place ? "first" : "" },
    h("a", { href: placeUrl(step.place) }, h("span.step", null, String(step.step)), cause(step.source, step.nodes)));
}

function drawParting({ first, reason, changes, steps, truncated }, names) {
  if (!first) return h("p.notice", null, "Both ran the same nodes, with the same results.");
  return [
    h("h2.label", null, "Where they part"),
    h("p.notice.paused", null, `They first differ at step ${(first.b ?? first.a).step}: ${REASONS[reason]}.`),
    changes.length > 0 && drawChanges({ changes }, ...names),
    h("h2.label", null, "Their steps"),
    h("table.changes.steps", null,
      h("thead", null, h("tr", null, names.map((name) => h("th", { scope: "col" }, name)))),
      h("tbody", null, steps.map(({ a, b }) => h("tr", null, stepCell(a, first.a), stepCell(b, first.b))))),
    truncated && h("p.muted", null, "Only the steps around the first difference are shown."),
  ];
}

function descent(a, b, names) {
  if (a.place === b.place) return null;
  const [earlier, later] = refOf(a.place) < refOf(b.place) ? names : names.toReversed();
  return h("p.notice", null, h("b", null, later), " continues from ", h("b", null, earlier), ".");
}

async function offerBranches(thread) {
  fill(byId("owner"), h("a", { href: threadUrl(thread) }, thread));
  byId("owner").hidden = false;
  const { branches } = await get("pulse", { thread });
  fill(byId("places"), branches.map(({ name }) => h("option", { value: `${thread}@${name}` })));
}

async function comparison(given) {
  if (!given.a || !given.b) return empty("Name two places", h("p", null, "Such as order-7@main and order-7@fork-1."));
  const { a, b, differences, parting } = await get("compare", given);
  const names = [nameOf(a, b), nameOf(b, a)];
  await offerBranches(threadOf(b.place));
  return [
    h("div.sides", null, sideCard(a, names[0]), sideCard(b, names[1])),
    !parting && descent(a, b, names),
    h("section", { "aria-label": "Differences in state" },
      h("h2.label", null, "Differences in state"),
      differences.changes.length ? drawChanges(differences, ...names) : h("p.notice", null, differences.note ? "The stored values and the writes are equal." : "The two states are equal.")),
    parting && drawParting(parting, names),
  ];
}

const given = Object.fromEntries(new URLSearchParams(location.search));
const failure = (error) => empty("These cannot be compared", h("p", null, error.message));
fill(byId("comparison"), await comparison(given).catch(failure));
