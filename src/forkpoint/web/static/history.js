// The branches of a thread, and its checkpoint tree.

import { refOf, threadUrl } from "./api.js";
import { byId, fill, h, inPage, isStale, pill, svg } from "./dom.js";
import { cause, duration, explained, isStop, nodeList } from "./wording.js";

const HEIGHT = 40;
const COLOURS = 6;
const WIDEST = 120;

function rails({ rails, error, paused, source }, columns) {
  const pitch = Math.min(13, WIDEST / columns);
  const x = (column) => 8 + column * pitch;
  const colour = (column) => `rail-${column && 1 + ((column - 1) % (COLOURS - 1))}`;
  const line = (column, d) => svg("path", { d, class: colour(column) });
  const [here, middle] = [x(rails.column), HEIGHT / 2];
  const dot = source === "update" || source === "fork"
    ? svg("path.dot", { d: `M${here} ${middle - 5}l5 5-5 5-5-5z` })
    : svg("circle.dot", { cx: here, cy: middle, r: 3.5 });
  dot.classList.add(error ? "failed" : paused ? "paused" : colour(rails.column));
  return svg("svg.rails", { width: x(columns - 1) + 8, height: HEIGHT, "aria-hidden": "true" },
    rails.through.map((column) => line(column, `M${x(column)} 0V${HEIGHT}`)),
    rails.joins.map((column) => line(column, `M${x(column)} 0Q${x(column)} ${middle} ${here} ${middle}`)),
    rails.up && line(rails.column, `M${here} 0V${middle}`),
    rails.down && line(rails.column, `M${here} ${middle}V${HEIGHT}`),
    dot);
}

function note(entry) {
  if (entry.error && isStop(entry.error.type)) return h("span.note.paused", null, "then it was interrupted");
  if (entry.error) return h("span.note.failed", null, `then ${entry.error.node ?? "the step"} failed`);
  if (entry.paused) return h("span.note.paused", null, `waits at ${nodeList(entry.next)}`);
  const changed = entry.changed.join(", ") || (entry.source === "loop" && "no change");
  return h("span.note", null, entry.pruned ? "earlier steps are pruned" : changed);
}

function row(entry, view, columns, onLine) {
  const ref = refOf(entry.place);
  const title = cause(entry.source, entry.ran.map((task) => task.node));
  const seconds = entry.ran.reduce((longest, task) => Math.max(longest, task.seconds ?? 0), 0);
  const isChosen = entry.place === view.snapshot.place;
  return h("li", null, h("a.entry", {
    href: view.url(ref), onclick: inPage(() => view.choose(ref)), "data-key": ref,
    "aria-current": isChosen && "step", tabindex: isChosen ? 0 : -1, class: onLine.has(ref) ? "" : "aside",
  },
  rails(entry, columns),
  h("span.step", null, String(entry.step)),
  h("span.what", null,
    h("span.top", null, h("span.name", { title }, title), entry.labels.map((name) => h("span.tag", null, name))),
    note(entry)),
  seconds >= 0.001 && h("span.time", null, duration(seconds))));
}

export function drawLog(view) {
  const { log, snapshot, line } = view;
  const container = byId("log");
  const moved = container.dataset.place !== snapshot.place;
  if (!isStale(container, [log, snapshot.place, line.refs.at(-1)])) return;
  const used = log.entries.flatMap(({ rails }) => [rails.column, ...rails.through, ...rails.joins]);
  const [columns, onLine] = [Math.max(...used) + 1, new Set(line.refs)];
  const turn = (text, entry) =>
    h("button.quiet.more", { "data-key": text, onclick: () => view.turnLog(entry.place) }, text);
  const hadFocus = document.activeElement.matches(".entry");
  fill(container,
    log.has_newer && turn("Newer", log.entries[0]),
    h("ol", null, log.entries.map((entry) => row(entry, view, columns, onLine))),
    log.has_older && turn("Older", log.entries.at(-1)));
  container.dataset.place = snapshot.place;
  const chosen = container.querySelector("[aria-current]");
  if (moved) chosen?.scrollIntoView({ block: "nearest" });
  if (hadFocus) chosen?.focus({ preventScroll: true });
}

export function drawBranches(view) {
  const { branches } = view.pulse;
  if (!isStale(byId("branches"), [branches, view.branch])) return;
  fill(byId("status"), pill((branches.find(({ name }) => name === view.branch) ?? branches[0]).status));
  fill(byId("branches"), branches.map((branch) =>
    h("li", null, h("a.branch", {
      href: threadUrl(view.thread, branch.name), onclick: inPage(() => view.go(branch.name)),
      "aria-current": branch.name === view.branch && "true", "data-key": branch.name, title: explained(branch.error),
    },
    h("span.name", null, branch.name),
    branch.is_head && h("span.muted", null, "head"),
    pill(branch.status)))));
}
