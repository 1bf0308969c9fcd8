// The tasks and calls of a turn over time, under the totals of the turns around it.

import { refOf } from "./address.js";
import { useGet } from "./api.js";
import { SOURCES, callKey } from "./calls.js";
import { thread } from "./model.js";
import { Problem, html, inPage, useMemo, useState } from "./ui.js";
import { duration, moment, number } from "./wording.js";

const [STEPS, TURNS, SPANS] = [100, 10, 300];

/** The indexes into a line at which its turns start. */
const turnStarts = ({ moves, kinds }) => moves.flatMap((move, at) => (at === 0 || kinds[move].source === "input" ? [at] : []));

/** What a route says about the line from an index on. A running thread is polled, and not asked at every step. */
function useFrom(route, index, more) {
  const { isRunning, shown: { line }, state } = thread;
  const place = thread.place(`@${line.refs[index]}`);
  return useGet(route, { place, version: isRunning ? "" : state.version, ...more }, { isLive: isRunning });
}

const Turning = ({ children, earlier, later }) => html`
  <div class="pages">
    <span class="muted">${children}</span>
    ${[earlier, later].map((index, at) => html`
      <button class="quiet" disabled=${index === undefined} onClick=${() => thread.scrubTo(index)}>${at ? "Later" : "Earlier"}</button>`)}
  </div>`;

function Turns({ starts, current }) {
  const first = current - (current % TURNS);
  const { data, error, isStale } = useFrom("turns", starts[first]);
  if (error) return html`<${Problem} error=${error} />`;
  const row = (turn, at) => html`
    <tr aria-current=${first + at === current ? "true" : null}>
      <th scope="row">
        <a href=${thread.url(refOf(turn.place))} title=${moment(turn.time)} onClick=${inPage(() => thread.choose(refOf(turn.place)))}>Turn ${number(first + at + 1)}</a>
      </th>
      <td>${number(turn.steps)}</td><td>${number(turn.model_calls)}</td><td>${number(turn.tool_calls)}</td>
      <td>${number(turn.tokens)}${turn.tokens_saved > 0 && html` <span class="muted">+${number(turn.tokens_saved)} reused</span>`}</td>
      <td>${turn.seconds ? duration(turn.seconds) : "–"}</td>
    </tr>`;
  return html`
    <table class="turns" aria-busy=${Boolean(isStale)}>
      <thead><tr><td />${["Steps", "Model calls", "Tool calls", "Tokens", "Time"].map((text) => html`<th scope="col">${text}</th>`)}</tr></thead>
      <tbody>${data?.map(row)}</tbody>
    </table>
    ${starts.length > TURNS && html`
      <${Turning} earlier=${starts[first - 1]} later=${starts[first + TURNS]}>${number(starts.length)} turns<//>`}`;
}

function Span({ span: { kind, name, depth, place, status, start, seconds, tokens, call, waited }, whole, own }) {
  const [ref, { ran, pending }] = [refOf(place), thread.shown.snapshot];
  const more = call === null ? { tab: "tasks", call: "" } : { tab: "calls", call: callKey(place, call) };
  const go = () => (own.has(ref) ? thread.choose(ref, more) : thread.enter(place, more));
  const share = (time) => `${Math.min(100, (100 * time) / (whole || 1))}%`;
  const isHere = place === (pending.tasks.some((task) => task.error) ? pending : ran ?? pending).place;
  const remark = SOURCES[status] ?? (status === "failed" && call !== null ? "no result" : ["failed", "paused"].includes(status) && status);
  return html`
    ${waited > 0 && html`<li class="wait">${duration(waited)} in which nothing ran</li>`}
    <li><a class="span is-${kind} ${status}" href=${thread.url(ref, more)}
      onClick=${inPage(go)} aria-current=${isHere ? "step" : null} style=${{ "--depth": depth }}
      title=${[name, remark, tokens > 0 && `${number(tokens)} tokens`].filter(Boolean).join(" · ")}>
      <span class="name">${name}${remark && html` <span class="remark">${remark}</span>`}</span>
      <span class="track">${seconds !== null && html`<span class="length" style=${{ left: share(start), width: share(seconds) }} />`}</span>
      <span class="time">${seconds === null ? "–" : duration(seconds)}</span>
    </a></li>`;
}

function Spans({ start, stop }) {
  const [{ line, index }, [limit, setLimit]] = [thread.shown, useState(SPANS)];
  // A checkpoint belongs with the step that made it.
  const from = start + Math.floor(Math.max(0, index - 1 - start) / STEPS) * STEPS;
  const to = Math.min(from + STEPS, stop - 1);
  const { data, error, isStale } = useFrom("waterfall", from, { limit });
  const own = useMemo(() => new Set(line.refs), [line]);
  if (error) return html`<${Problem} error=${error} />`;
  if (!data) return html`<p class="muted">Loading…</p>`;
  return html`
    <section class="waterfall" aria-label="Tasks and calls over time" aria-busy=${Boolean(isStale)}>
      ${stop - 1 - start > STEPS && html`
        <${Turning} earlier=${from > start ? from : undefined} later=${to < stop - 1 ? to + 1 : undefined}>
          Steps ${number(line.steps[from])}–${number(line.steps[to])}
        <//>`}
      ${data.spans.length ? html`
        <div class="span axis">
          <span class="hues">${["node", "model", "tool"].map((kind) => html`<span class="swatch is-${kind}">${kind}</span>`)}</span>
          <span class="track">${data.seconds > 0 ? html`<span>0</span><span>${duration(data.seconds)}</span>` : "No times are recorded"}</span>
        </div>
        <ol>${data.spans.map((span) => html`<${Span} span=${span} whole=${data.seconds} own=${own} />`)}</ol>`
        : html`<p class="muted">No task of this turn has ended.</p>`}
      ${data.more > 0 && html`<button onClick=${() => setLimit(limit + SPANS)}>Show more (${number(data.more)} left)</button>`}
    </section>`;
}

export function Waterfall() {
  const { line, index } = thread.shown;
  const starts = useMemo(() => turnStarts(line), [line]);
  const current = Math.max(0, starts.findLastIndex((start) => start <= index));
  return html`
    <${Turns} starts=${starts} current=${current} />
    <${Spans} start=${starts[current]} stop=${starts[current + 1] ?? line.refs.length} />`;
}
