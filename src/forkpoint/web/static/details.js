// The panel about the chosen checkpoint: its heading, what needs attention, and its three tabs.

import { answer, checkOut, compare, edit, replay, resume } from "./actions.js";
import { get, refOf } from "./api.js";
import { drawChanges } from "./changes.js";
import { byId, empty, fill, h, isStale } from "./dom.js";
import { drawTasks, subgraphLinks, traceback } from "./tasks.js";
import { Tree } from "./tree.js";
import { UNOWNED, cause, explained, isStop, moment, nodeList } from "./wording.js";

export const TABS = ["State", "Changes", "Tasks"];

const memory = new Map();
const action = (text, onclick, style = "") => h("button", { onclick, class: style, "data-key": text }, text);

function drawHeading(view, branch) {
  const { snapshot } = view;
  const ref = refOf(snapshot.place);
  fill(byId("heading"),
    h("div.about", null,
      h("h2", null, h("span.muted", null, `Step ${snapshot.step}`), " ", cause(snapshot.source, snapshot.nodes)),
      h("p.muted", null,
        h("a.code", { href: view.url(ref), title: "A link to this checkpoint" }, ref),
        ` · ${moment(snapshot.time)} · `,
        snapshot.next.length ? `next: ${nodeList(snapshot.next)}` : "finished")),
    h("div.buttons", null,
      branch && !branch.is_head && view.isAtTip() && action("Check out…", () => checkOut(view)),
      action("Compare…", () => compare(view)),
      action("Replay…", () => replay(view)),
      action("Fork…", () => edit(view, view.picked))));
}

const notice = (kind, title, buttons, ...body) =>
  h("div.notice", { class: kind }, h("header", null, h("h3", null, title), h("div.buttons", null, buttons)), body);

const frame = ({ file, line, function: name, code }) =>
  h("p.code.frame", { title: file }, h("span.muted", null, `${file.split(/[\\/]/).pop()}:${line} in ${name}`), " ", code);

async function questionNotice(view, question, branch) {
  const shown = (value) => new Tree({ place: view.snapshot.place, section: "questions" }).draw(value);
  if (!question.open) {
    return notice("", `${question.node} asked`, null, await shown(question.value),
      h("h3", null, "The answer"), await shown(question.answer));
  }
  const { enclosing, place } = view.snapshot;
  const canAnswer = branch?.place === (enclosing[0]?.place ?? place) && branch.status !== "running";
  const button = canAnswer && h("button.primary", { onclick: () => answer(view, question), "data-key": question.id }, "Answer…");
  return notice("paused", `${question.node} asks`, button, await shown(question.value));
}

const SOURCES = [["live", "Ran live"], ["stub", "Stubbed"], ["recorded", "Reused"]];

async function trialNotice(view, branch) {
  const { calls, reused_answers: answers } = await get("branch", { place: `${view.thread}@${branch.name}` });
  const named = (source) => (calls ?? []).filter((call) => call.source === source).map((call) => call.name);
  const rows = [...SOURCES.map(([source, title]) => [title, named(source)]), ["Answers reused in", (answers ?? []).map(({ node }) => node)]]
    .filter(([, names]) => names.length);
  return rows.length > 0 &&
    h("div.notice.trial", null,
      h("p", null, rows.map(([title, names]) => [h("b", null, `${title}: `), `${nodeList(names)}. `])));
}

async function notices(view, branch) {
  const { error, frames, questions, next, pending } = view.snapshot;
  const status = view.isAtTip() && branch.status;
  const again = ["failed", "paused", "stalled"].includes(status) && action("Resume…", () => resume(view));
  const inside = pending.tasks.filter((task) => task.status !== "done").slice(0, 3).map((task) => subgraphLinks(task, view));
  const found = await Promise.all(questions.map((question) => questionNotice(view, question, branch)));
  if (status === "running") {
    found.unshift(notice("running", `Running ${nodeList(next)}`, inside));
  } else if (error && isStop(error.type)) {
    found.unshift(notice("paused", `Interrupted while it ran ${nodeList(next)}`, [inside, again],
      h("p", null, `${explained(error.type)}.`), frames.map(frame)));
  } else if (error) {
    found.unshift(notice("failed", `${error.node ?? "The next step"} failed on this state`, [inside, again],
      h("p.code", null, h("b", null, error.type), error.message && `: ${error.message}`),
      frames.map(frame), traceback(error, false)));
  } else if (view.snapshot.may_be_running) {
    found.unshift(notice("stalled", `Unfinished, with ${nodeList(next)} next`, [inside, again], h("p", null, UNOWNED)));
  } else if (status === "stalled") {
    found.unshift(notice("stalled", `The process died while it ran ${nodeList(next)}`, [inside, again]));
  } else if (again && !questions.some((question) => question.open)) {
    found.unshift(notice("paused", `Paused before ${nodeList(next)}`, [inside, again]));
  }
  if (status && status !== "running" && branch.name !== "main") found.push(await trialNotice(view, branch));
  return found;
}

function drawTabs(view) {
  const { differences, ran, pending } = view.snapshot;
  const counts = [0, differences.changes.length, (ran?.tasks.length ?? 0) + pending.tasks.length];
  fill(byId("tabs"), TABS.map((tab, at) =>
    h("button", { role: "tab", "aria-selected": String(tab === view.tab), "data-key": tab, onclick: () => view.showTab(tab) },
      tab, counts[at] > 0 && h("span.count", null, `${counts[at]}${at === 1 && differences.more ? "+" : ""}`))));
  byId("panel").setAttribute("aria-label", view.tab);
}

async function panel(view) {
  const { state, differences, place, parent, writes } = view.snapshot;
  if (view.tab === "Tasks") return drawTasks(view);
  if (view.tab === "Changes") {
    if (differences.changes.length) return drawChanges(differences, "Before", "After");
    return empty("No changes", h("p", null, parent ? "The state is as it was a step earlier." : "No earlier checkpoint is stored."));
  }
  if (!state.size && !writes) return empty("The state is empty", h("p", null, "The input is applied in the next step."));
  const values = state.size > 0 &&
    (await new Tree({ place: view.place(place), differences, memory, pick: view.pick, picked: () => view.picked }).draw(state));
  return !writes ? values : [
    values,
    h("h3.label", null, "Writes"),
    h("p.muted", null, "These are DeltaChannel keys: LangGraph gives a saver only their writes. attach() stores the whole value."),
    await new Tree({ place: view.place(place), section: "writes" }).draw(writes),
  ];
}

/** Everything is fetched before anything is replaced, so that scrubbing does not flicker. */
export async function drawDetails(view) {
  const { snapshot, tab } = view;
  const branch = view.pulse.branches.find(({ name }) => name === view.branch);
  const about = isStale(byId("notices"), [snapshot, branch]) && (await notices(view, branch));
  const work = tab === "Tasks" && [snapshot.ran, snapshot.pending];
  const contents = isStale(byId("panel"), [snapshot.place, tab, work]) && (await panel(view));
  if (about) {
    drawHeading(view, branch);
    fill(byId("notices"), about);
  }
  if (!contents || tab !== view.tab || snapshot.place !== view.snapshot.place) return;
  drawTabs(view);
  fill(byId("panel"), contents);
  // In a narrow window the notices scroll with the panel, and they matter more than a change.
  if (byId("panel").scrollHeight <= byId("panel").clientHeight) return;
  const first = (selector) => byId("panel").querySelector(selector);
  (first("[aria-pressed=true]") ?? first(".row.added, .row.changed"))?.scrollIntoView({ block: "nearest" });
}
