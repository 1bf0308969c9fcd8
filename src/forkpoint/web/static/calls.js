// What the steps around a checkpoint asked of models, tools and the long-term store.

import { address, refOf } from "./address.js";
import { useGet } from "./api.js";
import { Changes } from "./changes.js";
import { thread } from "./model.js";
import { StoredTree, Tree } from "./tree.js";
import { Empty, Folded, Pill, Problem, html, useLayoutEffect, useRef, useState } from "./ui.js";
import { count, duration, number } from "./wording.js";

const PAGE = 20;
export const SOURCES = { recorded: "from the recording", stub: "from a stub", cached: "from the cache" };
const PARTS = { system: "System prompt", messages: "Messages", arguments: "Arguments" };
const VERBS = { get: "read", search: "searched", list_namespaces: "listed", put: "wrote", delete: "deleted" };

const worksOf = ({ ran, pending }) => [["Made this checkpoint", ran], ["Next", pending]].filter(([, work]) => work);
const callsIn = (work) => work.calls.length;
const memoriesIn = (work) => work.memories;
const total = (size) => (snapshot) => worksOf(snapshot).reduce((sum, [, work]) => sum + size(work), 0);
export const [callCount, memoryCount] = [callsIn, memoriesIn].map(total);

/** How the address names a call. */
export const callKey = (place, index) => `${refOf(place).split(":").at(-1)}.${index}`;

function Request({ place, call: { index, parts } }) {
  const part = (name) => html`<${StoredTree} place=${place} section="calls" path="[${index}].request.${name}" />`;
  return html`
    <div class="request">
      ${Object.entries(PARTS).map(([name, title]) => parts.includes(name) && html`<h5 class="label">${title}</h5>${part(name)}`)}
      ${parts.includes("settings") && html`<${Folded} title="Settings and tools">${part("settings")}<//>`}
    </div>`;
}

const Mismatch = ({ place, mismatch: { place: recorded, changes, more } }) => html`
  <div class="mismatch">
    <h5 class="label">It differs from <a href=${thread.url(refOf(recorded))}>the nearest recording</a></h5>
    ${changes.length ? html`
      <${Changes} changes=${changes} a=${recorded} b=${place} section="calls" names=${["Recording", "This call"]}
        shorten=${(path) => path.replace(/^\[\d+\]\.request\./, "")} />`
      : html`<p class="muted">Its stored request is the same. Its code, its injected state, the context or a secret is not.</p>`}
    ${more && html`<p class="muted">These are the first ${changes.length} changes.</p>`}
  </div>`;

function Call({ item: call, place }) {
  const [key, card] = [callKey(place, call.index), useRef()];
  const isOpen = address.get("call") === key;
  useLayoutEffect(() => void (isOpen && card.current.scrollIntoView({ block: "nearest" })), []);
  const tokens = call.input_tokens === null ? call.tokens > 0 && count(call.tokens, "token")
    : `${number(call.input_tokens)} in, ${number(call.output_tokens ?? 0)} out`;
  const facts = [call.kind === "model" && call.model && call.name, `in ${call.node}`, tokens, call.source === "live" && call.seconds !== null && duration(call.seconds)];
  return html`
    <article ref=${card} class="card exchange">
      <header>
        <span class="swatch is-${call.kind}">${call.kind}</span><h4 class="code">${call.model ?? call.name}</h4>
        ${SOURCES[call.source] && html`<${Pill} status="plain">${SOURCES[call.source]}<//>`}
        <span class="muted figures">${facts.filter(Boolean).join(" · ")}</span>
      </header>
      ${call.mismatch && html`<${Mismatch} place=${place} mismatch=${call.mismatch} />`}
      ${call.parts.length > 0 && html`
        <details open=${isOpen}>
          <summary onClick=${(event) => { event.preventDefault(); address.set({ call: isOpen ? "" : key }); }}>Request</summary>
          ${isOpen && html`<${Request} place=${place} call=${call} />`}
        </details>`}
      ${call.result ? html`
        <div class="reply">
          <h5 class="label">${call.kind === "model" ? "Reply" : "Result"}</h5><${Tree} value=${call.result} place=${place} section="calls" />
        </div>` : html`<p class="muted">It has no result: it raised or paused, or its result could not be stored.</p>`}
    </article>`;
}

function Memory({ item: { node, operation, namespace, key, arguments: given, value, held, reused, is_whole: isWhole }, place }) {
  const isWrite = operation === "put" || operation === "delete";
  return html`
    <article class="card exchange">
      <header>
        <span class="swatch ${isWrite ? "is-write" : "is-read"}">${VERBS[operation]}</span>
        <h4 class="code">${[...namespace, key].filter((part) => part !== null).join(" / ") || "everything"}</h4>
        ${held && html`<${Pill} status="paused">held back from the store<//>`}
        ${reused && html`<${Pill} status="plain">${SOURCES.recorded}<//>`}
        <span class="muted figures">in ${node}</span>
      </header>
      ${given && html`<p class="code muted">${given}</p>`}
      ${value ? html`<${Tree} value=${value} place=${place} section="store" />` : !isWrite && isWhole && html`<p class="muted">Nothing was found.</p>`}
      ${!isWhole && html`<p class="muted">Some of this could not be stored.</p>`}
    </article>`;
}

/** The `size` items of one step, which `route` gives a page at a time. */
function Items({ title, work, size, route, Item }) {
  const [ref, index] = address.get("call").split(".");
  const wanted = route === "calls" && ref === refOf(work.place) && index < size ? index - (index % PAGE) : 0;
  const [[offset, setOffset], place] = [useState(wanted), thread.place(work.place)];
  const { data, error, isStale } = useGet(route, { place, offset, size });
  const end = Math.min(size, offset + PAGE);
  return html`
    <section class="work" aria-busy=${Boolean(isStale)}>
      <h3 class="label">${title}</h3>
      ${size > PAGE && html`
        <div class="pages">
          <span class="muted">${number(offset + 1)}–${number(end)} of ${number(size)}</span>
          <button class="quiet" disabled=${!offset} onClick=${() => setOffset(offset - PAGE)}>Earlier</button>
          <button class="quiet" disabled=${end === size} onClick=${() => setOffset(end)}>Later</button>
        </div>`}
      ${error && html`<${Problem} error=${error} />`}
      ${data?.map((item, at) => html`<${Item} key=${item.index ?? offset + at} item=${item} place=${place} />`)}
    </section>`;
}

const listing = (snapshot, size, props) => worksOf(snapshot).filter(([, work]) => size(work))
  .map(([title, work]) => html`<${Items} key=${work.place} title=${title} work=${work} size=${size(work)} ...${props} />`);

export function Calls({ snapshot }) {
  if (callCount(snapshot)) return listing(snapshot, callsIn, { route: "calls", Item: Call });
  return html`<${Empty} title="No calls"><p>No model, tool or task call is recorded around this checkpoint. The waterfall has those of the whole turn.</p><//>`;
}

export function Memories({ snapshot }) {
  if (memoryCount(snapshot)) return listing(snapshot, memoriesIn, { route: "memories", Item: Memory });
  return html`<${Empty} title="No memories"><p>No use of the long-term store is recorded around this checkpoint.</p><//>`;
}
