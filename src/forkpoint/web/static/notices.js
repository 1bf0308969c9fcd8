// What needs attention at the chosen checkpoint: a run, a failure, a question or a pause.

import { answer, resume } from "./actions.js";
import { useGet } from "./api.js";
import { thread } from "./model.js";
import { Paged, SubgraphLinks, Traceback, taskNames } from "./tasks.js";
import { Tree } from "./tree.js";
import { Notice, html } from "./ui.js";
import { Investigation, askWhy } from "./why.js";
import { UNOWNED, count, explained, isStop, moment, nodeList } from "./wording.js";

const SOURCES = [["live", "Ran live"], ["stub", "Stubbed"], ["recorded", "Reused"]];

const frame = ({ file, line, function: name, code }) =>
  html`<p class="code frame" title=${file}><span class="muted">${file.split(/[\\/]/).pop()}:${line} in ${name}</span> ${code}</p>`;

function Question({ question, snapshot: { enclosing, place } }) {
  const shown = (value) => html`<${Tree} value=${value} place=${place} section="questions" />`;
  if (!question.open) {
    return html`<${Notice} title="${question.node} asked">${shown(question.value)}<h3>The answer</h3>${shown(question.answer)}<//>`;
  }
  const canAnswer = thread.branch?.place === (enclosing[0]?.place ?? place) && thread.branch.status !== "running";
  const button = canAnswer && html`<button class="primary" onClick=${() => answer({ question })}>Answer…</button>`;
  return html`<${Notice} kind="paused" title="${question.node} asks" buttons=${button}>${shown(question.value)}<//>`;
}

function Trial({ name }) {
  const { data, isStale } = useGet("branch", { place: `${thread.id}@${name}`, version: thread.state.version });
  if (!data || isStale) return null;
  const named = (source) => (data.calls ?? []).filter((call) => call.source === source).map((call) => call.name);
  const rows = [...SOURCES.map(([source, title]) => [title, named(source)]), ["Answers reused in", (data.reused_answers ?? []).map(({ node }) => node)]]
    .filter(([, names]) => names.length);
  return rows.length > 0 &&
    html`<div class="notice trial"><p>${rows.map(([title, names]) => html`<b>${title}: </b>${`${nodeList(names)}. `}`)}</p></div>`;
}

/** A worker's run that has left no trace in the thread yet. */
function Queued({ status, graph, error, due_at: due }) {
  if (status === "failed") {
    return html`<${Notice} kind="failed" title="The last run of ${graph} failed without a checkpoint"><p class="code">${error}</p><//>`;
  }
  return html`<${Notice} title=${status === "queued" ? `A run of ${graph} is waiting for a worker` : `A run of ${graph} is due at ${moment(due)}`} />`;
}

const TaskFailure = ({ name, argument, error, ...task }) => html`
  <div class="failure">
    <header><h4>${name}</h4><span class="code argument">${argument}</span><${SubgraphLinks} task=${task} name=${name} /></header>
    <p class="code"><b>${error.type}</b>${error.message && `: ${error.message}`}</p>
    <${Traceback} error=${error} />
  </div>`;

function Standing({ snapshot, status }) {
  const { error, frames, questions, next, pending } = snapshot;
  const again = ["failed", "paused", "stalled"].includes(status) && html`<button onClick=${resume}>Resume…</button>`;
  const names = taskNames(pending.tasks);
  const tasks = pending.tasks.map((task, at) => ({ ...task, name: names[at], argument: pending.arguments[at] }));
  const nested = tasks.filter((task) => task.status !== "done" && task.subgraphs.length);
  const inside = nested.slice(0, 3).map((task) => html`<${SubgraphLinks} task=${task} name=${nested.length > 1 && task.name} />`);
  const failed = tasks.filter((task) => task.error && !task.error.handled && !isStop(task.error.type));
  const notice = (kind, title, body, buttons = [inside, again]) => html`<${Notice} kind=${kind} title=${title} buttons=${buttons}>${body}<//>`;
  if (status === "running") return notice("running", `Running ${nodeList(next)}`);
  if (status === "stalled" && thread.branch.is_head && thread.workersRun) {
    return notice("stalled", "Waiting for another worker", html`<p>The process died while it ran ${nodeList(next)}.</p>`, inside);
  }
  if (error && isStop(error.type)) {
    return notice("paused", `Interrupted while it ran ${nodeList(next)}`, html`<p>${explained(error.type)}.</p>${frames.map(frame)}`);
  }
  if (error && failed.length > 1) {
    return notice("failed", `${failed.length} of ${count(tasks.length, "task")} failed on this state`,
      html`<${Paged} items=${failed} first=${3} draw=${(task) => html`<${TaskFailure} ...${task} />`} />`, again);
  }
  if (error) {
    const [task] = failed.filter(({ node }) => node === error.node);
    return notice("failed", `${task?.name ?? error.node ?? "The next step"} failed on this state`, html`
      ${task?.argument && html`<p class="code argument">${task.argument}</p>`}
      <p class="code"><b>${error.type}</b>${error.message && `: ${error.message}`}</p>${frames.map(frame)}<${Traceback} error=${error} />`,
      [inside, html`<button onClick=${askWhy}>Why did this fail?</button>`, again]);
  }
  if (snapshot.may_be_running) return notice("stalled", `Unfinished, with ${nodeList(next)} next`, html`<p>${UNOWNED}</p>`);
  if (status === "stalled") return notice("stalled", `The process died while it ran ${nodeList(next)}`);
  return again && !questions.some((question) => question.open) && notice("paused", `Paused before ${nodeList(next)}`);
}

export function Notices({ snapshot }) {
  const { branch } = thread;
  const status = thread.isAtTip && branch.status;
  const queued = status && branch.is_head && thread.state.queue.runs.find((run) => run.status !== "running");
  return html`
    <div id="notices">
      <${Standing} snapshot=${snapshot} status=${status} />
      ${snapshot.error && html`<${Investigation} key=${snapshot.place} snapshot=${snapshot} />`}
      ${snapshot.questions.map((question) => html`<${Question} key=${question.id} question=${question} snapshot=${snapshot} />`)}
      ${queued && html`<${Queued} ...${queued} />`}
      ${status && status !== "running" && branch.name !== "main" && html`<${Trial} name=${branch.name} />`}
    </div>`;
}
