// Two checkpoints side by side, and where their lines of history part.

import { address, compareUrl, listUrl, placeUrl, refOf, threadOf, threadUrl } from "./address.js";
import { useGet } from "./api.js";
import { Changes } from "./changes.js";
import { mount } from "./frame.js";
import { Empty, Pill, html, redraw, useLayoutEffect } from "./ui.js";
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

const Side = ({ side, name }) => html`
  <article class="card">
    <header>
      <h2><a href=${placeUrl(side.place)}>${name}</a></h2>
      ${side.status && html`<${Pill} status=${side.status} />`}
    </header>
    <p class="muted">Step ${side.step}${side.next.length > 0 && ` · next: ${nodeList(side.next)}`}</p>
    ${side.error && html`<p class="problem">${side.error.type}: ${side.error.message}</p>`}
  </article>`;

function StepCell({ step, first }) {
  if (!step) return html`<td class="absent" aria-label="No such step" />`;
  return html`
    <td class=${step.place === first?.place ? "first" : ""}>
      <a href=${placeUrl(step.place)}><span class="step">${step.step}</span>${cause(step.source, step.nodes)}</a>
    </td>`;
}

function Parting({ first, reason, changes, a, b, names }) {
  if (!first) return html`<p class="notice">Both ran the same nodes, with the same results.</p>`;
  const editors = names.filter((_, at) => [first.a, first.b][at]);
  return html`
    <h2 class="label">Where they part</h2>
    <p class="notice paused">They first differ at step ${(first.b ?? first.a).step}: ${REASONS[reason]}.${reason === "edit" && ` The edit is on ${editors.join(" and ")}.`}</p>
    ${changes.length > 0 && html`<${Changes} changes=${changes} a=${a} b=${b} names=${names} />`}`;
}

function Steps({ first, steps, truncated, names }) {
  return html`
    <h2 class="label">Their steps</h2>
    <table class="changes steps">
      <thead><tr>${names.map((name) => html`<th scope="col">${name}</th>`)}</tr></thead>
      <tbody>${steps.map(({ a, b }) => html`<tr><${StepCell} step=${a} first=${first.a} /><${StepCell} step=${b} first=${first.b} /></tr>`)}</tbody>
    </table>
    ${truncated && html`<p class="muted">Only the steps around the first difference are shown.</p>`}`;
}

function Descent({ a, b, names }) {
  if (a.place === b.place) return null;
  const [earlier, later] = refOf(a.place) < refOf(b.place) ? names : names.toReversed();
  return html`<p class="notice"><b>${later}</b> continues from <b>${earlier}</b>.</p>`;
}

function Comparison({ a, b, differences, parting }) {
  const names = [nameOf(a, b), nameOf(b, a)];
  const equal = differences.note ? "The stored values and the writes are equal." : "The two states are equal.";
  return html`
    <div class="sides"><${Side} side=${a} name=${names[0]} /><${Side} side=${b} name=${names[1]} /></div>
    ${parting ? html`<${Parting} ...${parting} names=${names} />` : html`<${Descent} a=${a} b=${b} names=${names} />`}
    <section aria-label="Differences in state">
      <h2 class="label">Differences in state</h2>
      ${differences.changes.length ? html`<${Changes} ...${differences} names=${names} />` : html`<p class="notice">${equal}</p>`}
    </section>
    ${parting?.first && html`<${Steps} ...${parting} names=${names} />`}`;
}

/** The threads of the two sides, once they are known. */
let owners = [];

/** A thread's state, kept current. */
const useThread = (id) => useGet("thread", id ? { id } : null, { isLive: true }).data;

function Main() {
  const [a, b, thread] = ["a", "b", "thread"].map(address.get);
  const states = [useThread(owners[0] !== owners[1] && owners[0]), useThread(owners[1])];
  // The versions mean nothing to the server. They make the request new when a thread changes.
  const { data, error } = useGet("compare", a && b ? { a, b, thread, versions: states.map((state) => state?.version) } : null);
  useLayoutEffect(() => {
    if (data) owners = [data.a, data.b].map(({ place }) => threadOf(place));
    redraw();
  }, [data]);
  return html`
    <main id="main" class="page">
      <form class="filters">
        <input name="a" defaultValue=${a} aria-label="Left place" placeholder="thread@branch" list="places" class="code" required />
        <a class="button" href=${compareUrl(b, a, thread)}>Swap</a>
        <input name="b" defaultValue=${b} aria-label="Right place" placeholder="thread@step" list="places" class="code" required />
        <button>Compare</button>
        <datalist id="places">${states[1]?.branches.map(({ name }) => html`<option value="${owners[1]}@${name}" />`)}</datalist>
      </form>
      <div id="comparison">
        ${!(a && b) && html`<${Empty} title="Name two places"><p>Such as order-7@main and order-7@fork-1.</p><//>`}
        ${error && html`<${Empty} title="These cannot be compared"><p>${error.message}</p><//>`}
        ${data && html`<${Comparison} ...${data} />`}
      </div>
    </main>`;
}

const Crumbs = () => html`
  <a href=${listUrl()}>Threads</a>
  ${owners[1] && html`<span id="owner"><a href=${threadUrl(owners[1])}>${owners[1]}</a></span>`}
  <h1>Compare</h1>`;

mount({ Main, Crumbs });
