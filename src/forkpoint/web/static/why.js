// "Why did this fail?": the dialog, the search's progress, and its result as a fork.

import { ActionDialog, action, usePlan } from "./action.js";
import { RunDialog } from "./actions.js";
import { placeUrl, refOf, threadOf } from "./address.js";
import { isWritable, post, useGet } from "./api.js";
import { Field } from "./dialog.js";
import { toast } from "./frame.js";
import { thread } from "./model.js";
import { ContextField, PolicyFields, contextOf, effectsOf, policyOf } from "./policy.js";
import { Notice, html } from "./ui.js";
import { count, nodeList } from "./wording.js";

export const askWhy = action(({ at }) => {
  const { error, pending } = at.snapshot;
  const plan = usePlan(at.place);
  const oneStep = plan.data && { ...plan.data, later_turns: 0, answered: [] };
  const failed = [...new Set(pending.calls.filter((call) => !call.has_result && call.kind !== "model").map((call) => call.name))];
  function policy(values) {
    const chosen = policyOf(values);
    const live = [...(chosen.live ?? []), ...failed.filter((name) => values[`live ${name}`])];
    return { ...chosen, live };
  }
  function summary(values) {
    const { live, calls, models = calls, tools = calls } = policy(values);
    const effects = oneStep ? effectsOf({ ...values, live: live.join("\n") }, oneStep) : [];
    return html`
      <p class="notice ${live.length || models !== "offline" || tools !== "offline" ? "paused" : ""}">
        This runs the code of <b>${error.node ?? "the step"}</b> up to 200 times, on a copy of the thread. Its own connections are stopped,
        but it can still write files. ${effects.join(" ") || (calls === "live" && "Every call is made for real, in each trial.")}
      </p>`;
  }
  return html`
    <${ActionDialog} at=${at} route="why" plan=${plan} title="Why did this fail?" confirm="Find out" summary=${summary} then=${() => {}}
      body=${(values) => ({ ...policy(values), ...contextOf(values), good: values.good.trim() || null })}>
      <p>It takes values from a state in which this node passed, until it has the fewest that make it pass here.</p>
      ${failed.map((name) => html`
        <label class="choice">
          <input type="checkbox" name="live ${name}" />
          <span>Really run <b>${name}</b> in each trial<span class="hint">It failed, so it has no recording. It will also get the arguments of other turns or threads, and act on them.</span></span>
        </label>`)}
      <${Field} label="A place where it passed" name="good" hint="Optional. By default, the most similar one in the recent threads." />
      <${PolicyFields} plan=${oneStep} before=${{ calls: "offline" }} />
      <${ContextField} plan=${plan.data} />
    <//>`;
});

function Writer({ origin: { kind, node, via, step, place } }) {
  const who = kind === "input" ? "the input" : kind === "edit" ? "an edit" : node && [...via, node].join(" › ");
  return html`<a href=${thread.url(refOf(place))}>${who ? `written by ${who}` : "there"} at step ${step}</a>`;
}

const Causes = ({ causes, hasGood }) => html`
  <ul class="causes">
    ${causes.map(({ path, value, good, origin }) => html`
      <li>
        <p><b class="code">${path}</b> ${origin && html`<${Writer} origin=${origin} />`}</p>
        <pre><span class="sign failed">fails</span><span>${value}</span></pre>
        ${hasGood && html`<pre><span class="sign done">passes</span><span>${good}</span></pre>`}
      </li>`)}
  </ul>`;

const forkWith = action(({ at, found }) => html`
  <${RunDialog} at=${{ ...at, place: thread.place(found.place) }} route="fork" prefix="fix" nodes=${[found.node]}
    title="Fork with the values that pass" confirm="Fork and run" body=${() => ({ why: found.ticket })}>
    <div class="card held"><${Causes} causes=${found.causes} hasGood /></div>
    <p class="hint">They are taken from ${found.good}. They make the step pass, and may still be wrong for this thread.</p>
  <//>`);

/** This server's latest search at a failed checkpoint. */
export function Investigation({ snapshot }) {
  const runs = thread.state.runs.filter((run) => run.action === "why");
  const isLive = runs.some((run) => !run.ended);
  // The runs mean nothing to the server. They make the request new when a search starts or ends.
  const asked = { place: snapshot.place, runs: runs.map((run) => `${run.id} ${run.ended}`).join() };
  const { data: found } = useGet("why", isWritable && runs.length ? asked : null, { isLive });
  if (!found) return null;
  const { status, trials, note, causes, good, node, ticket, conclusion } = found;
  if (status === "running" || status === "stopping") {
    const stop = () => post("stop-why", { ticket }).catch((error) => toast(error.message, "failed"));
    const button = html`<button disabled=${status === "stopping"} onClick=${stop}>${status === "stopping" ? "Stopping…" : "Stop"}</button>`;
    return html`
      <${Notice} kind="running why" title="Trying ${node ? nodeList([node]) : "the step"} with other values" buttons=${button}>
        <p class="muted" role="status">Trial ${trials + 1} of at most 200</p>
      <//>`;
  }
  const hasFix = conclusion === "causes";
  const button = found.can_fork &&
    html`<button class="primary" onClick=${() => forkWith({ found })}>Fork with ${causes.length === 1 ? "this value" : "these values"}…</button>`;
  return html`
    <${Notice} kind="why ${causes.length ? "done" : ""}" buttons=${button}
      title=${causes.length ? `It fails because of ${count(causes.length, "value")}` : "No cause was found"}>
      <${Causes} causes=${causes} hasGood=${hasFix} />
      <p class=${causes.length ? "muted" : "said"}>
        ${note} ${good && html`Compared with <a href=${placeUrl(good)}>${threadOf(good)}</a> in ${count(trials, "trial")}.`}
        ${note?.includes("(--live ") && " Here, ask again and tick “Really run”, or name it under “More choices”."}
        ${hasFix && !button && (causes.some(({ path }) => path.includes("$input"))
          ? " $input is what the step before sent to this node, which a fork cannot set. Fix the code, or run again from that step."
          : " A fork cannot remove a key of the state.")}
      </p>
    <//>`;
}
