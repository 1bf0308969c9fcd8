// The front page: the list of threads, and the workers' queue.

import { get, query, threadUrl, watch } from "./api.js";
import { byId, empty, fill, h, isStale, isTyping, moveFocus, pill } from "./dom.js";
import { age, count, explained, isUnowned, moment, nodeName, number } from "./wording.js";

const PAGE = 50;
const form = byId("filters");
let offset = 0;
let latest = 0;

const filters = () => Object.fromEntries(new FormData(form));

const table = (headings, rows) =>
  h("table.list", null,
    h("thead", null, h("tr", null, headings.map((text) => h("th", { scope: "col" }, text)))),
    h("tbody", null, rows));

const when = (time) =>
  h("td.age", null, time && h("time", { datetime: time, title: moment(time) }, age(time)));

const link = (id, key) => h("td.id", null, h("a", { href: threadUrl(id), "data-key": key }, id));

const threadRow = (thread) =>
  h("tr", null,
    link(thread.thread_id, thread.thread_id),
    h("td.status", null, pill(thread.status)),
    h("td.node.code", null, nodeName(thread.node)),
    h("td.error", { title: thread.error, class: isUnowned(thread.error) ? "unowned" : "" }, explained(thread.error)),
    when(thread.updated_at));

const queueRow = (run) =>
  h("tr", null,
    link(run.thread_id, run.id),
    h("td.status", null, pill(run.status)),
    h("td.node.code", null, run.graph),
    h("td.muted", null, run.worker, run.crashes > 0 && ` (restarted ${count(run.crashes, "time")})`),
    when(run.submitted_at));

function pager({ threads, more }) {
  const turn = (text, by, disabled) =>
    h("button", { disabled, "data-key": text, onclick: () => change(Math.max(0, offset + by)) }, text);
  const range = `${number(offset + 1)}–${number(offset + threads.length)}`;
  return h("nav.pager", { "aria-label": "Pages" },
    h("span.muted", null, offset || more ? range : count(threads.length, "thread")),
    (offset > 0 || more) && [turn("Newer", -PAGE, !offset), turn("Older", PAGE, !more)]);
}

function nothing() {
  if (offset || Object.values(filters()).some(Boolean)) {
    return empty("No thread matches", h("a.button", { href: "/" }, "Clear the filters"));
  }
  return empty("No threads yet",
    h("p", null, "A thread appears here as soon as a graph runs on this database. To see one:"),
    h("pre", null, "forkpoint demo --ui"));
}

async function load() {
  const mine = ++latest;
  const page = await get("threads", { ...filters(), offset, limit: PAGE });
  const ages = page.threads.map((thread) => age(thread.updated_at));
  if (mine !== latest || !isStale(byId("threads"), [page, ages, filters(), offset])) return;
  const headings = ["Thread", "Status", "Last node", "Error", "Last run"];
  const rows = page.threads.map(threadRow);
  fill(byId("threads"), rows.length ? [table(headings, rows), pager(page)] : nothing());
}

async function loadQueue() {
  if (!byId("main").dataset.queue) return;
  const runs = await get("queue");
  if (!isStale(byId("queue"), [runs, runs.map((run) => age(run.submitted_at))])) return;
  fill(byId("queue"), runs.length > 0 && [
    h("h2.label", null, "With the workers"),
    table(["Thread", "Status", "Graph", "Worker", "Submitted"], runs.map(queueRow)),
  ]);
}

function change(to) {
  offset = to;
  history.replaceState(null, "", `/?${query({ ...filters(), offset: offset || "" })}`.replace(/\?$/, ""));
  load().catch((error) => {
    isStale(byId("threads"), null);
    fill(byId("threads"), empty("The threads cannot be listed", h("p", null, error.message)));
  });
}

form.addEventListener("input", () => change(0));
form.addEventListener("submit", (event) => event.preventDefault());
document.addEventListener("keydown", (event) => {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (event.key === "/" && !isTyping(event)) form.search.focus();
  else if (step && (event.target === form.search || !isTyping(event))) moveFocus(".id a", step);
  else return;
  event.preventDefault();
});

const given = new URLSearchParams(location.search);
for (const name of ["search", "status", "older_than"]) form[name].value = given.get(name) ?? "";
change(Math.max(0, parseInt(given.get("offset")) || 0));
watch(async () => void (await Promise.all([load(), loadQueue()])));
