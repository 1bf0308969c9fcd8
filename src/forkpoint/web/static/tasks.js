// The tasks before and after a checkpoint.

import { get, refOf } from "./api.js";
import { empty, h, inPage, pill } from "./dom.js";
import { Tree } from "./tree.js";
import { count, duration, nodeName, number } from "./wording.js";

const PAGE = 50;

/** Fetched when it is first opened. */
function stored(title, place, section, path) {
  const details = h("details", null, h("summary", null, title));
  details.addEventListener("toggle", async () => {
    try {
      details.append(await new Tree({ place, section }).draw(await get("value", { place, section, path })));
    } catch (error) {
      details.append(h("p.problem", { role: "alert" }, error.message));
    }
  }, { once: true });
  return details;
}

export const traceback = (error, open) =>
  error.traceback && h("details", { open }, h("summary", null, "Traceback"), h("pre.text", null, error.traceback));

export function subgraphLinks(task, view) {
  return task.subgraphs.filter((call) => call.place).map((call, at, all) =>
    h("a.button", { href: view.url(refOf(call.place)), onclick: inPage(() => view.choose(refOf(call.place))) },
      all.length > 1 ? `Open subgraph ${at + 1}` : "Open the subgraph"));
}

function card(task, at, place, view) {
  const fact = (name, text) => h("div", null, h("dt", null, name), h("dd", null, text));
  return h("article.card.task", null,
    h("header", null, h("h4", null, nodeName(task.node)), pill(task.status),
      task.cached && h("span.tag", null, "cached"), subgraphLinks(task, view)),
    task.seconds !== null && h("dl.facts", null,
      fact("Duration", duration(task.seconds)),
      fact("Attempts", number(task.attempts)),
      fact("Tokens", number(task.tokens))),
    task.error && [
      h("p.problem", null, `${task.error.type}: ${task.error.message}`, task.error.handled && " (handled)"),
      traceback(task.error, true),
    ],
    stored("Argument and result", place, "tasks", `[${at}]`));
}

function callRow(call, place) {
  const title = [
    h("span.code", null, call.name), ` · ${call.kind} call in ${call.node}`,
    call.tokens > 0 && ` · ${count(call.tokens, "token")}`, call.reused && " · from the recording",
    call.cached && " · from the cache",
    call.stubbed && " · from a stub", !call.reused && call.seconds !== null && ` · ${duration(call.seconds)}`,
  ];
  const part = (heading, name) => stored(heading, place, "calls", `[${call.index}].${name}`);
  return h("div", null, call.has_result ? part(title, "result") : h("p", null, title),
    call.has_request && h("div.request", null, part("Request", "request")));
}

/** A fan-out can have thousands of tasks. */
function paged(items, draw) {
  const more = h("button", { onclick: () => more.replaceWith(...paged(items.slice(PAGE), draw)) },
    `Show more (${number(items.length - PAGE)} left)`);
  return [...items.slice(0, PAGE).map(draw), ...(items.length > PAGE ? [more] : [])];
}

function section(title, work, view) {
  if (!work?.tasks.length) return null;
  const failedFirst = [...work.tasks.entries()].sort(([, a], [, b]) => !a.error - !b.error);
  return h("section.work", null,
    h("h3.label", null, title),
    paged(failedFirst, ([at, task]) => card(task, at, work.place, view)),
    work.calls.length > 0 && h("div.card", null, paged(work.calls, (call) => callRow(call, work.place))));
}

export function drawTasks(view) {
  const { ran, pending, place } = view.snapshot;
  const sections = [section("Made this checkpoint", ran, view), section("Next", pending, view)];
  if (pending.tasks.some((task) => task.error)) sections.reverse();
  if (!sections.some(Boolean)) return empty("No tasks", h("p", null, "No node ran to make this checkpoint, and none is next."));
  return [sections, h("div.work", null, stored("Metadata of the run", place, "metadata", ""))];
}
