// The panel about the chosen checkpoint: its heading, its notices and its tabs.

import { checkOut, compare, edit, replay } from "./actions.js";
import { address, refOf } from "./address.js";
import { Blame } from "./blame.js";
import { deleteBranch, send } from "./branch.js";
import { Calls, Memories, callCount, memoryCount } from "./calls.js";
import { Changes } from "./changes.js";
import { thread } from "./model.js";
import { Notices } from "./notices.js";
import { Tasks } from "./tasks.js";
import { Tree } from "./tree.js";
import { Empty, html, useReveal } from "./ui.js";
import { Waterfall } from "./waterfall.js";
import { cause, moment, nodeList } from "./wording.js";

const memory = new Map();
const PICKED = ".row:has([aria-pressed=true])";
/** What to bring into view at a step: its last new message, the chosen value, or a change. */
const NEWS = ["li:not(:has(~ li > .turn.added)) > .turn.added", PICKED, ".row.added, .row.changed", ".turn.holds"];

function State({ snapshot: { state, differences, place, writes } }) {
  if (!state.size && !writes) return html`<${Empty} title="The state is empty"><p>The input is applied in the next step.</p><//>`;
  return html`
    ${state.size > 0 && html`
      <${Tree} value=${state} place=${thread.place(place)} differences=${differences} memory=${memory} fields
        pick=${thread.pick} picked=${thread.picked} seeksPick=${thread.seeksPick} turn=${thread.moves} />`}
    ${writes && html`
      <h3 class="label">Writes</h3>
      <p class="muted">These are DeltaChannel keys: LangGraph gives a saver only their writes. attach() stores the whole value.</p>
      <${Tree} value=${writes} place=${thread.place(place)} section="writes" />`}`;
}

function StepChanges({ snapshot: { differences, parent } }) {
  if (differences.changes.length) return html`<${Changes} ...${differences} />`;
  return html`<${Empty} title="No changes"><p>${parent ? "The state is as it was a step earlier." : "No earlier checkpoint is stored."}</p><//>`;
}

/** Each gets a number key, and its name in the address. `View` and `count` get the snapshot. A rare one shows only with a count. */
export const TABS = [
  { name: "State", View: State },
  { name: "Changes", View: StepChanges, count: ({ differences: { changes, more } }) => (more ? `${changes.length}+` : changes.length) },
  { name: "Tasks", View: Tasks, count: ({ ran, pending }) => (ran?.tasks.length ?? 0) + pending.tasks.length },
  { name: "Waterfall", View: Waterfall },
  { name: "Calls", View: Calls, count: callCount, isRare: true },
  { name: "Memory", View: Memories, count: memoryCount, isRare: true },
];

export const showTab = (tab) => address.set({ tab: tab === TABS[0] ? "" : tab.name.toLowerCase() });

function Heading({ snapshot }) {
  const ref = refOf(snapshot.place);
  return html`
    <header id="heading">
      <div class="about">
        <h2><span class="muted">Step ${snapshot.step}</span> ${cause(snapshot.source, snapshot.nodes)}</h2>
        <p class="muted">
          <a class="code" href=${thread.url(ref)} title="A link to this checkpoint">${ref}</a>
          ${` · ${moment(snapshot.time)} · ${snapshot.next.length ? `next: ${nodeList(snapshot.next)}` : "finished"}`}
        </p>
      </div>
      <div class="buttons">
        ${thread.isAtTip && !thread.branch.is_head && html`<button onClick=${checkOut}>Check out…</button><button onClick=${deleteBranch}>Delete…</button>`}
        ${thread.isAtTip && !snapshot.namespace && thread.branch.status !== "running" && html`<button onClick=${send}>Send…</button>`}
        <button onClick=${compare}>Compare…</button>
        <button onClick=${replay}>Replay…</button>
        <button onClick=${edit}>Fork…</button>
      </div>
    </header>`;
}

export function Details() {
  const { snapshot, index } = thread.shown;
  const chosen = TABS.find(({ name }) => name.toLowerCase() === address.get("tab")) ?? TABS[0];
  const panel = useReveal(`${thread.moves} ${chosen.name}`, thread.seeksPick ? [PICKED, ...NEWS] : NEWS, { comesLast: true });
  const tab = (tab, count = tab.count?.(snapshot)) => (count || !tab.isRare || tab === chosen) && html`
    <button role="tab" aria-selected=${tab === chosen} onClick=${() => showTab(tab)}>
      ${tab.name}${count ? html`<span class="count">${count}</span>` : null}
    </button>`;
  return html`
    <section id="main" class="details" aria-label="Checkpoint" aria-busy=${thread.cursor !== index}>
      <${Heading} snapshot=${snapshot} />
      <${Notices} snapshot=${snapshot} />
      <div id="tabs" role="tablist" aria-label="Contents">${TABS.map((each) => tab(each))}</div>
      <div id="panel" ref=${panel} role="tabpanel" aria-label=${chosen.name}><${chosen.View} snapshot=${snapshot} /></div>
      ${thread.picked && html`<${Blame} key=${thread.picked} path=${thread.picked} />`}
    </section>`;
}
