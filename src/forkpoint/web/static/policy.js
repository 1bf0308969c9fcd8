// The fields that say what a trial may really do.

import { Choices, Field } from "./dialog.js";
import { html, useState } from "./ui.js";
import { count, nodeList } from "./wording.js";

const CALLS = [
  ["live", "Live", "Make every call again."],
  ["recorded", "Recorded", "Reuse the results of unchanged calls, and make the others."],
  ["offline", "Recorded only", "Stop at a call that has no recording."],
];
const MODES = [["", "As above"], ["live", "Live"], ["recorded", "Recorded"], ["offline", "Recorded only"]];
const SELECTS = [
  ["Models", "models", MODES],
  ["Tools and tasks", "tools", MODES],
  ["Earlier answers", "answers",
    [["", "As the calls"], ["same_state", "If the state is the same"], ["always", "Always reuse"], ["never", "Ask again"]]],
  ["Find a recording by", "match", [["", "Inputs"], ["position", "Position"]]],
];
const LISTS = [["Really run these (a name a line)", "live"], ["Ignore (a regex a line)", "ignore"]];

/** `before` is the policy to start from, so that going on with a trial does not make it live. */
export const PolicyFields = ({ plan, before = {} }) => html`
  <${Choices} legend="Model, tool and task calls" name="calls" options=${CALLS} chosen=${before.calls} />
  <details open=${[...SELECTS, ...LISTS].some(([, name]) => before[name])}>
    <summary>More choices</summary>
    <div class="pairs">
      ${SELECTS.map(([label, name, options]) => html`
        <${Field} label=${label} name=${name} as="select">
          ${options.map(([value, text]) => html`<option value=${value} selected=${value === before[name]}>${text}</option>`)}
        <//>`)}
      ${LISTS.map(([label, name]) => html`
        <${Field} label=${label} name=${name} as="textarea" rows="1" defaultValue=${before[name]?.join("\n") ?? ""} />`)}
    </div>
  </details>
  ${plan?.later_turns > 0 && html`
    <label class="choice">
      <input type="checkbox" name="turns" value="all" defaultChecked=${before.turns === "all"} />
      Go on through the ${count(plan.later_turns, "later turn")}
    </label>`}
  ${plan?.stubs.length > 0 && html`<p class="hint">Stubs stand in for: ${plan.stubs.join(", ")}.</p>`}`;

/** What a trial with these choices does about calls, earlier answers and later turns, in sentences. */
export function effectsOf(values, plan) {
  const { calls = "live", models = calls, tools = calls, turns, live, ...rest } = policyOf(values);
  const reuses = models !== "live" || tools !== "live";
  const answers = rest.answers ?? (reuses || turns ? "same_state" : "never");
  const fate = { live: "are made again, for real", recorded: "are reused if unchanged, and otherwise made for real", offline: "are only reused" };
  const given = { same_state: "are given again if the state is the same", always: "are given again, even if the state differs", never: "are not reused: it asks again" };
  return [
    reuses && (models === tools ? `Calls ${fate[tools]}.` : `Model calls ${fate[models]}. Tool and task calls ${fate[tools]}.`),
    reuses && live && `These really run: ${live.join(", ")}.`,
    plan.answered.length > 0 && `Earlier answers to ${nodeList(plan.answered)} ${given[answers]}.`,
    plan.later_turns > 0 && `It ${turns ? "also runs" : "leaves out"} ${count(plan.later_turns, "later turn")}.`,
  ].filter(Boolean);
}

/** The part of a request that those fields give. Empty if the form has none. */
export function policyOf(values) {
  const lines = (text) => text.split(/\r?\n/).filter((row) => row.trim());
  const chosen = (name) => values[name]?.trim();
  return Object.fromEntries([
    ...["calls", "turns", ...SELECTS.map(([, name]) => name)].filter(chosen).map((name) => [name, values[name]]),
    ...LISTS.map(([, name]) => name).filter(chosen).map((name) => [name, lines(values[name])]),
  ]);
}

export const contextOf = ({ context }) => (context?.trim() ? { context } : {});

/** If the run would lack its context, the form cannot be sent until one is given or done without. */
export function ContextField({ plan }) {
  const [isGiven, setGiven] = useState(false);
  const field = html`
    <${Field} label="Context, as JSON" name="context" as="textarea" rows="2" onInput=${(event) => setGiven(Boolean(event.target.value.trim()))}
      hint='What nodes get as runtime.context in this run, such as {"user": "ann"}.' />`;
  if (!plan) return null;
  if (!plan.missing_context) return html`<details class="context"><summary>Another context</summary>${field}</details>`;
  return html`
    <div class="notice stalled context">
      <p>${plan.missing_context}</p>
      ${field}
      ${!isGiven && html`<label class="choice"><input type="checkbox" required />Run without it</label>`}
    </div>`;
}
