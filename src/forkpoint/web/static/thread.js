// The thread page: its panels, the slider and the keyboard.

import { compare, download, edit, replay } from "./actions.js";
import { address, listUrl, refOf } from "./address.js";
import { connection } from "./api.js";
import { Details, TABS, showTab } from "./details.js";
import { mount } from "./frame.js";
import { Graph, Nesting } from "./graph.js";
import { History } from "./history.js";
import { thread } from "./model.js";
import { Empty, Pill, Segments, html, isTyping, moveFocus } from "./ui.js";
import { moment, nodeList, number } from "./wording.js";

const PANES = [["history", "History"], ["graph", "Graph"], ["", "Details"]];

function vertically(event, step) {
  if (event.target.closest(".tree")) return moveFocus("#panel [aria-pressed]", step);
  const { log: { entries }, snapshot } = thread.shown;
  const entry = entries[entries.findIndex(({ place }) => place === snapshot.place) + step];
  if (entry) thread.choose(refOf(entry.place));
  else thread.scrubTo(thread.cursor - step);
}

const KEYS = {
  ArrowLeft: () => thread.scrubTo(thread.cursor - 1),
  ArrowRight: () => thread.scrubTo(thread.cursor + 1),
  ArrowUp: (event) => vertically(event, -1),
  ArrowDown: (event) => vertically(event, 1),
  Home: () => thread.scrubTo(0),
  End: () => thread.latest(),
  Escape: () => thread.pick(""),
  f: edit,
  r: replay,
  c: compare,
  u: () => thread.leave(),
  "?": () => document.getElementById("keys").showPopover(),
  ...Object.fromEntries(TABS.map((tab, at) => [at + 1, () => showTab(tab)])),
};

const HELP = [
  [["←", "→"], "Previous and next step"],
  [["Home", "End"], "First step; latest step, and stay there"],
  [["↑", "↓"], "Move in the checkpoint tree, or among values"],
  [["Enter"], "On a value: who wrote it"],
  [TABS.map((_, at) => at + 1), TABS.map(({ name }) => name).join(", ")],
  [["f"], "Fork, with the chosen value to edit"],
  [["r"], "Replay"],
  [["c"], "Compare"],
  [["u"], "Up, out of a subgraph"],
  [["Esc"], "Close"],
];

const Arrow = ({ id, label, hint, d, onClick }) => html`
  <button id=${id} class="icon" aria-label=${label} title="${label} (${hint})" onClick=${onClick}>
    <svg viewBox="0 0 16 16" aria-hidden="true"><path d=${d} /></svg>
  </button>`;

function Scrubber() {
  const { cursor, shown: { line, branch, snapshot } } = thread;
  const last = line.refs.length - 1;
  const position = `Step ${number(line.steps[cursor])} of ${number(line.steps[last])}`;
  const failure = cursor === last && snapshot.error && thread.branch?.status === "failed" &&
    `Step ${number(line.steps[cursor])}; step ${number(line.steps[cursor] + 1)} failed`;
  return html`
    <div class="scrubber" role="group" aria-label="Steps">
      <${Arrow} id="back" label="Previous step" hint="←" d="M10 3 5 8l5 5" onClick=${KEYS.ArrowLeft} />
      <${Arrow} id="forward" label="Next step" hint="→" d="m6 3 5 5-5 5" onClick=${KEYS.ArrowRight} />
      <input id="slider" type="range" min="0" max=${last} value=${cursor} aria-label="Step" aria-valuetext=${position}
        style=${{ "--filled": `${last ? (100 * cursor) / last : 100}%` }} onInput=${(event) => thread.scrubTo(event.target.valueAsNumber)} />
      <output id="position" for="slider">${failure || position}${branch && html`<span class="muted"> on ${branch}</span>`}</output>
      <button id="follow" class="quiet" aria-pressed=${thread.isFollowing} title="Stay on the latest step of this branch (End)"
        onClick=${KEYS.End}>Latest</button>
    </div>`;
}

/** Why there is no thread to show. */
function Absence() {
  const [run] = thread.state.queue.runs;
  const back = html`<a class="button" href=${listUrl()}>All threads</a>`;
  if (run?.status === "failed") {
    return html`<${Empty} title="The run failed before its first checkpoint"><p class="problem">${run.error}</p>${back}<//>`;
  }
  if (run) {
    const title = run.abandoned ? "Waiting for another worker" : run.status === "running" ? "Starting" : "Waiting for a worker";
    const when = run.status === "scheduled" ? `due at ${moment(run.due_at)}` : run.status;
    return html`<${Empty} title=${title}><p>A run of ${nodeList([run.graph])} is ${when}. It appears here with its first checkpoint.</p><//>`;
  }
  return html`<${Empty} title=${thread.wasSeen ? "This thread has been deleted" : "Not found"}><p>${thread.state.missing}</p>${back}<//>`;
}

function Body() {
  if (thread.state?.missing) return html`<main><${Absence} /></main>`;
  if (thread.problem) {
    return html`
      <main><${Empty} title="This checkpoint cannot be shown">
        <p>${thread.problem.message}</p><button onClick=${() => thread.go("")}>Go to the latest step</button>
      <//></main>`;
  }
  if (!thread.shown) return html`<main><p class="empty">Loading…</p></main>`;
  const pane = PANES.some(([name]) => name === address.get("pane")) ? address.get("pane") : "";
  return html`
    <main class="debugger" data-pane=${pane || "details"}>
      <${Scrubber} />
      <div class="panes">
        <${Segments} name="pane" label="Panel" options=${PANES} chosen=${pane} choose=${(pane) => address.set({ pane })} />
        ${thread.shown.snapshot.namespace && pane !== "graph" && html`<p class="label"><${Nesting} /></p>`}
      </div>
      <${History} /><${Graph} /><${Details} />
    </main>`;
}

const Main = () => html`
  ${thread.notice && html`
    <p id="upheaval" class="banner paused" role="alert"><span>${thread.notice}</span><button onClick=${thread.dismiss}>Dismiss</button></p>`}
  <${Body} />
  <div id="keys" class="sheet" popover="auto">
    <h2>Keyboard</h2>
    <dl class="keys">${HELP.map(([keys, meaning]) => html`<dt>${keys.map((key) => html`<kbd>${key}</kbd>`)}</dt><dd>${meaning}</dd>`)}</dl>
  </div>`;

function Crumbs() {
  const status = thread.state && (thread.branch ?? thread.state.branches[0])?.status;
  return html`
    <a href=${listUrl()}>Threads</a><h1>${thread.id}</h1>
    <span id="status">${status && (connection.fault ? html`<${Pill} status="plain">unknown<//>` : html`<${Pill} status=${status} />`)}</span>`;
}

const Tools = () => html`
  ${thread.shown && html`<button id="export" class="quiet" onClick=${download}>Export</button>`}
  <button class="icon" popovertarget="keys" aria-label="Keyboard shortcuts" title="Keyboard shortcuts">?</button>`;

document.addEventListener("keydown", (event) => {
  const isElsewhere = isTyping(event) || document.querySelector("dialog[open], :popover-open");
  if (isElsewhere || event.ctrlKey || event.metaKey || event.altKey || !thread.shown) return;
  if (!Object.hasOwn(KEYS, event.key)) return;
  event.preventDefault();
  KEYS[event.key](event);
});

thread.start();
mount({ Main, Crumbs, Tools });
