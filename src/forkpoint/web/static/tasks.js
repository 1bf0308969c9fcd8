// The tasks before and after a checkpoint.

import { refOf } from "./address.js";
import { thread } from "./model.js";
import { StoredTree } from "./tree.js";
import { Empty, Folded, Pill, html, inPage, useState } from "./ui.js";
import { duration, nodeName, number } from "./wording.js";

const PAGE = 50;

const Stored = ({ title, ...where }) => html`<${Folded} title=${title}><${StoredTree} ...${where} /><//>`;

export const Traceback = ({ error, open }) =>
  error.traceback && html`<details open=${open}><summary>Traceback</summary><pre class="text">${error.traceback}</pre></details>`;

/** Each task's name. Those of one node, as Sends make them, are numbered. */
export function taskNames(tasks) {
  const [totals, seen] = [new Map(), new Map()];
  const add = (counts, node) => counts.set(node, (counts.get(node) ?? 0) + 1).get(node);
  for (const { node } of tasks) add(totals, node);
  return tasks.map(({ node }) => nodeName(node) + (totals.get(node) > 1 ? ` #${add(seen, node)}` : ""));
}

/** `name` tells a task's links from those of others. */
export const SubgraphLinks = ({ task, name }) =>
  task.subgraphs.filter((call) => call.place).map((call, at, all) => html`
    <a class="button" href=${thread.url(refOf(call.place))} onClick=${inPage(() => thread.enter(call.place))}>
      ${all.length > 1 ? `Open subgraph ${at + 1}` : "Open the subgraph"}${name && ` of ${name}`}
    </a>`);

const fact = (name, text) => html`<div><dt>${name}</dt><dd>${text}</dd></div>`;

const TaskCard = ({ task, name, argument, at, place }) => html`
  <article class="card task">
    <header><h4>${name}</h4><${Pill} status=${task.status} /><${SubgraphLinks} task=${task} /></header>
    ${argument && html`<p class="code argument">${argument}</p>`}
    ${task.seconds !== null && html`
      <dl class="facts">${fact("Duration", duration(task.seconds))}${fact("Attempts", number(task.attempts))}${fact("Tokens", number(task.tokens))}</dl>`}
    ${task.error && html`
      <p class="problem">${task.error.type}: ${task.error.message}${task.error.handled && " (handled)"}</p>
      <${Traceback} error=${task.error} open />`}
    <${Stored} key=${task.status} title="Argument and result" place=${place} section="tasks" path="[${at}]" />
  </article>`;

/** A fan-out can have thousands of tasks. */
export function Paged({ items, draw, first = PAGE }) {
  const [shown, setShown] = useState(first);
  return html`
    ${items.slice(0, shown).map(draw)}
    ${items.length > shown && html`<button onClick=${() => setShown(shown + PAGE)}>Show more (${number(items.length - shown)} left)</button>`}`;
}

function Work({ title, work: { tasks, place, arguments: given } }) {
  const names = taskNames(tasks);
  const failedFirst = [...tasks.entries()].sort(([, a], [, b]) => !a.error - !b.error);
  return html`
    <section class="work">
      <h3 class="label">${title}</h3>
      <${Paged} items=${failedFirst} draw=${([at, task]) => html`<${TaskCard} key=${at} task=${task} name=${names[at]} argument=${given[at]} at=${at} place=${place} />`} />
    </section>`;
}

export function Tasks({ snapshot: { ran, pending, place } }) {
  const sections = [["Made this checkpoint", ran], ["Next", pending]].filter(([, work]) => work?.tasks.length);
  if (pending.tasks.some((task) => task.error)) sections.reverse();
  if (!sections.length) return html`<${Empty} title="No tasks"><p>No node ran to make this checkpoint, and none is next.</p><//>`;
  return html`
    ${sections.map(([title, work]) => html`<${Work} key=${title} title=${title} work=${work} />`)}
    <div class="work"><${Stored} title="Metadata of the run" place=${place} section="metadata" path="" /></div>`;
}
