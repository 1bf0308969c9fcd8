// The branches of a thread, and its checkpoint tree.

import { address, refOf, threadUrl } from "./address.js";
import { thread } from "./model.js";
import { Pill, html, inPage, useLayoutEffect, useMemo, useReveal } from "./ui.js";
import { cause, duration, explained, isStop, nodeList } from "./wording.js";

const HEIGHT = 40;
const COLOURS = 6;
const WIDEST = 120;

function Rails({ entry: { rails, error, paused, source }, columns }) {
  const pitch = Math.min(13, WIDEST / columns);
  const x = (column) => 8 + column * pitch;
  const colour = (column) => `rail-${column && 1 + ((column - 1) % (COLOURS - 1))}`;
  const line = (column, d) => html`<path d=${d} class=${colour(column)} />`;
  const [here, middle] = [x(rails.column), HEIGHT / 2];
  const tone = error ? "failed" : paused ? "paused" : colour(rails.column);
  return html`
    <svg class="rails" width=${x(columns - 1) + 8} height=${HEIGHT} aria-hidden="true">
      ${rails.through.map((column) => line(column, `M${x(column)} 0V${HEIGHT}`))}
      ${rails.joins.map((column) => line(column, `M${x(column)} 0Q${x(column)} ${middle} ${here} ${middle}`))}
      ${rails.up && line(rails.column, `M${here} 0V${middle}`)}
      ${rails.down && line(rails.column, `M${here} ${middle}V${HEIGHT}`)}
      ${source === "update" || source === "fork"
        ? html`<path class="dot ${tone}" d="M${here} ${middle - 5}l5 5-5 5-5-5z" />`
        : html`<circle class="dot ${tone}" cx=${here} cy=${middle} r="3.5" />`}
    </svg>`;
}

function noteOf(entry) {
  if (entry.error && isStop(entry.error.type)) return ["paused", "then it was interrupted"];
  if (entry.error) return ["failed", `then ${entry.error.node ?? "the step"} failed`];
  if (entry.paused) return ["paused", `waits at ${nodeList(entry.next)}`];
  const changed = entry.changed.join(", ") || (entry.source === "loop" && "no change");
  return ["", entry.pruned ? "earlier steps are pruned" : changed];
}

function Entry({ entry, columns, onLine }) {
  const ref = refOf(entry.place);
  const title = cause(entry.source, entry.ran.map((task) => task.node));
  const seconds = entry.ran.reduce((longest, task) => Math.max(longest, task.seconds ?? 0), 0);
  const [isChosen, [tone, note]] = [entry.place === thread.shown.snapshot.place, noteOf(entry)];
  return html`
    <li><a class="entry ${onLine.has(ref) ? "" : "aside"}" href=${thread.url(ref)} onClick=${inPage(() => thread.choose(ref))}
      data-key=${ref} aria-current=${isChosen ? "step" : null} tabindex=${isChosen ? 0 : -1}>
      <${Rails} entry=${entry} columns=${columns} />
      <span class="step">${entry.step}</span>
      <span class="what">
        <span class="top"><span class="name" title=${title}>${title}</span>${entry.labels.map((name) => html`<span class="tag">${name}</span>`)}</span>
        <span class="note ${tone}">${note}</span>
      </span>
      ${seconds >= 0.001 && html`<span class="time">${duration(seconds)}</span>`}
    </a></li>`;
}

function Log() {
  const { log, line } = thread.shown;
  const used = log.entries.flatMap(({ rails }) => [rails.column, ...rails.through, ...rails.joins]);
  const [columns, onLine] = [Math.max(...used) + 1, useMemo(() => new Set(line.refs), [line])];
  const turned = address.get("log") && `[data-key="${CSS.escape(address.get("log"))}"]`;
  const box = useReveal(`${thread.moves} ${address.get("pane")} ${turned && thread.shown.anchor}`, [turned || "[aria-current]"]);
  useLayoutEffect(() => {
    if (document.activeElement.matches(".entry")) box.current.querySelector("[aria-current]")?.focus({ preventScroll: true });
  }, [thread.shown.snapshot.place]);
  const turn = (text, entry) => html`<button class="quiet more" onClick=${() => thread.turnLog(entry.place)}>${text}</button>`;
  return html`
    <div id="log" ref=${box}>
      ${log.has_newer && turn("Newer", log.entries[0])}
      <ol>${log.entries.map((entry) => html`<${Entry} key=${entry.place} entry=${entry} columns=${columns} onLine=${onLine} />`)}</ol>
      ${log.has_older && turn("Older", log.entries.at(-1))}
    </div>`;
}

const Branch = ({ name, error, is_head: isHead, status }) => html`
  <li><a class="branch" href=${threadUrl(thread.id, name)} onClick=${inPage(() => thread.go(name))}
    aria-current=${name === thread.shown.branch ? "true" : null} title=${explained(error)}>
    <span class="name">${name}</span>${isHead && html`<span class="muted">head</span>`}<${Pill} status=${status} />
  </a></li>`;

export const History = () => html`
  <aside class="history" aria-label="History">
    <h2 class="label">Branches</h2>
    <ul id="branches">${thread.state.branches.map((branch) => html`<${Branch} key=${branch.name} ...${branch} />`)}</ul>
    <h2 class="label">Checkpoints</h2>
    <${Log} />
  </aside>`;
