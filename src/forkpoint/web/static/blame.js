// Who wrote the chosen value.

import { edit } from "./actions.js";
import { refOf } from "./address.js";
import { useGet } from "./api.js";
import { thread } from "./model.js";
import { html, inPage, useLayoutEffect } from "./ui.js";

function sentence(origin) {
  const node = html`<b>${[...origin.via, origin.node].join(" › ")}</b>`;
  const step = `step ${origin.step}`;
  if (origin.kind === "node") return ["Written by ", node, ` at ${step}.`];
  if (origin.kind === "in_place" && origin.node) return ["Changed in place by ", node, ` at ${step}.`];
  return { input: `Given as input at ${step}.`, edit: `Edited by hand at ${step}.` }[origin.kind] ?? `There since ${step}.`;
}

const Jump = ({ place, path, go, children }) => place !== thread.shown.snapshot.place &&
  html`<a class="button" href=${thread.url(refOf(place), { pick: path })} onClick=${inPage(go)}>${children}</a>`;

export function Blame({ path }) {
  const { data, error, isStale } = useGet("blame", { place: thread.place(thread.shown.snapshot.place), path });
  const [subject, origin] = [data?.subject, data?.subject?.origin];
  // The footer may have covered it.
  useLayoutEffect(() => void document.querySelector("#panel [aria-pressed=true]")?.scrollIntoView({ block: "nearest" }), [!data]);
  return html`
    <footer id="blame" aria-label="Who wrote this" aria-live="polite" aria-busy=${Boolean(isStale)}>
      <div class="about">
        <p class="code">${path}${subject && html`<span class="muted"> = ${subject.preview}</span>`}</p>
        ${origin && html`<p>${sentence(origin)}${origin.others.length > 0 && ` Also in that step: ${origin.others.join(", ")}.`}</p>`}
        ${origin?.note && !["input", "edit"].includes(origin.kind) && html`<p class="muted">${origin.note}</p>`}
        ${error && html`<p class="muted">${error.status === 404 ? "It does not exist at this step." : error.message}</p>`}
      </div>
      <div class="buttons">
        ${origin && html`
          <${Jump} place=${origin.place} path=${origin.path} go=${() => thread.choose(refOf(origin.place), { pick: origin.path ?? path })}>Go to step ${origin.step}<//>
          ${origin.inner_place && html`<${Jump} place=${origin.inner_place} path=${origin.inner_path} go=${() => thread.enter(origin.inner_place, { pick: origin.inner_path ?? "" })}>In the subgraph<//>`}
          <button class="primary" onClick=${edit}>Edit and fork…</button>`}
        <button class="icon" onClick=${() => thread.pick("")} aria-label="Close">×</button>
      </div>
    </footer>`;
}
