// The fields that say what a trial may really do.

import { choices, field } from "./dialog.js";
import { h } from "./dom.js";

const MODES = [["", "As above"], ["live", "Live"], ["recorded", "Recorded"], ["offline", "Recorded only"]];
const SELECTS = [
  ["Models", "models", MODES],
  ["Tools and tasks", "tools", MODES],
  ["Earlier answers", "answers",
    [["", "As the calls"], ["same_state", "If the state is the same"], ["always", "Always reuse"], ["never", "Ask again"]]],
  ["Later turns", "turns", [["", "Leave out"], ["all", "Run all"]]],
  ["Find a recording by", "match", [["", "Inputs"], ["position", "Position"]]],
];
const LISTS = [["Really run these (a name a line)", "live"], ["Ignore (a regex a line)", "ignore"]];

/** `before` is the policy to start from, so that going on with a trial does not make it live. */
export function policyFields({ stubs }, before = {}) {
  const select = ([label, name, options]) => field(label, h("select", { name },
    options.map(([value, text]) => h("option", { value, selected: value === before[name] }, text))));
  const list = ([label, name]) =>
    field(label, h("textarea.code", { name, rows: 1, spellcheck: "false" }, before[name]?.join("\n")));
  return [
    choices("Model, tool and task calls", "calls", [
      ["live", "Live", "Make every call again."],
      ["recorded", "Recorded", "Reuse the results of unchanged calls, and make the others."],
      ["offline", "Recorded only", "Stop at a call that has no recording."],
    ], before.calls),
    h("details", { open: [...SELECTS, ...LISTS].some(([, name]) => before[name]) },
      h("summary", null, "More choices"),
      h("div.pairs", null, SELECTS.map(select), LISTS.map(list))),
    stubs.length > 0 && h("p.hint", null, `Stubs stand in for: ${stubs.join(", ")}.`),
  ];
}

/** The part of a request that those fields give. Empty if the form has none. */
export function policyOf(values) {
  const lines = (text) => text.split(/\r?\n/).filter((row) => row.trim());
  const chosen = (name) => values[name]?.trim();
  return Object.fromEntries([
    ...["calls", ...SELECTS.map(([, name]) => name)].filter(chosen).map((name) => [name, values[name]]),
    ...LISTS.map(([, name]) => name).filter(chosen).map((name) => [name, lines(values[name])]),
  ]);
}

/** The form cannot be sent until this is ticked. */
export const contextQuestion = ({ missing_context: problem }) =>
  problem && h("div.notice.stalled", null, h("p", null, problem),
    h("label.choice", null, h("input", { type: "checkbox", required: true }), "Run without it"));
