// Who wrote the chosen value.

import { edit } from "./actions.js";
import { get, refOf } from "./api.js";
import { byId, fill, h, inPage, isStale } from "./dom.js";

function sentence(origin) {
  const node = h("b", null, [...origin.via, origin.node].join(" › "));
  const step = `step ${origin.step}`;
  if (origin.kind === "node") return ["Written by ", node, ` at ${step}.`];
  if (origin.kind === "in_place" && origin.node) return ["Changed in place by ", node, ` at ${step}.`];
  return { input: `Given as input at ${step}.`, edit: `Edited by hand at ${step}.` }[origin.kind] ?? `There since ${step}.`;
}

function jump(view, place, text) {
  const ref = refOf(place);
  return place !== view.snapshot.place &&
    h("a.button", { href: view.url(ref), onclick: inPage(() => view.choose(ref)), "data-key": text }, text);
}

export async function drawBlame(view) {
  const [footer, { picked, snapshot: { place } }] = [byId("blame"), view];
  for (const button of document.querySelectorAll("button.pick")) {
    button.setAttribute("aria-pressed", button.dataset.key === picked);
  }
  if (!isStale(footer, [picked, place])) return;
  if (picked === null) return void (footer.hidden = true);
  const { subject, error } = await get("blame", { place: view.place(place), path: picked }).catch((error) => ({ error }));
  if (picked !== view.picked || place !== view.snapshot.place) return;
  const origin = subject?.origin;
  footer.hidden = false;
  fill(footer,
    h("div.about", null,
      h("p.code", null, picked, subject && h("span.muted", null, ` = ${subject.preview}`)),
      origin && h("p", null, sentence(origin), origin.others.length > 0 && ` Also in that step: ${origin.others.join(", ")}.`),
      origin?.note && origin.kind !== "input" && h("p.muted", null, origin.note),
      error && h("p.muted", null, error.status === 404 ? "It does not exist at this step." : error.message)),
    h("div.buttons", null,
      origin && jump(view, origin.place, `Go to step ${origin.step}`),
      origin?.inner_place && jump(view, origin.inner_place, "In the subgraph"),
      origin && h("button.primary", { onclick: () => edit(view, picked), "data-key": "edit" }, "Edit and fork…"),
      h("button.icon", { onclick: () => view.pick(null), "aria-label": "Close" }, "×")));
  // The footer may have covered it.
  document.querySelector("button.pick[aria-pressed=true]")?.scrollIntoView({ block: "nearest" });
}
