// The workers' runs: running first, then waiting, then those that failed without a checkpoint.

import { address } from "./address.js";
import { Pager, Row, Table } from "./table.js";
import { Pill, Problem, html, useLayoutEffect } from "./ui.js";
import { count, moment, number } from "./wording.js";

export const RUNS_PER_PAGE = 10;

function detail(run) {
  if (run.abandoned) return "Waiting for another worker";
  if (run.status === "scheduled") return `Due at ${moment(run.due_at)}`;
  const doing = run.error ?? (run.status === "queued" ? "Waiting for a worker" : run.worker);
  return run.crashes ? `${doing} (restarted ${count(run.crashes, "time")})` : doing;
}

export function Queue({ data, error, isStale }) {
  const offset = address.number("runs");
  // The queue may have drained to before this page.
  useLayoutEffect(() => void (offset && !isStale && data?.total === 0 && address.set({ runs: "" })));
  if (error?.status) return html`<${Problem} error=${error} />`;
  if (!data?.runs.length) return null;
  const { runs, total } = data;
  return html`
    <section id="queue" aria-label="Queue">
      <h2 class="label">With the workers</h2>
      <${Table} headings=${["Thread", "Status", "Graph", "Worker", "Submitted"]} isStale=${isStale}>
        ${runs.map((run) => html`
          <${Row} key=${run.id} id=${run.thread_id} time=${run.submitted_at}>
            <td class="status"><${Pill} status=${run.abandoned ? "stalled" : run.status} /></td>
            <td class="node code">${run.graph}</td>
            <td class=${run.error ? "error" : "muted"} title=${detail(run)}>${detail(run)}</td>
          <//>`)}
      <//>
      <${Pager} name="runs" size=${RUNS_PER_PAGE} more=${offset + runs.length < total} labels=${["Previous", "Next"]}>
        ${total > runs.length && `${number(offset + 1)}–${number(offset + runs.length)} of `}${count(total, "run")}
      <//>
    </section>`;
}
