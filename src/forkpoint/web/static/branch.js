// The dialogs that give a branch new input, or delete it.

import { ActionDialog, action } from "./action.js";
import { RunDialog, onBranch } from "./actions.js";
import { useGet } from "./api.js";
import { Field } from "./dialog.js";
import { thread } from "./model.js";
import { Segments, html, useState } from "./ui.js";
import { START, UNOWNED, count, nodeList } from "./wording.js";

const KINDS = [["message", "Message"], ["input", "JSON"]];

export const send = action(({ at }) => {
  const { state, shape, next, questions, may_be_running: doubt } = at.snapshot;
  const key = shape.keys.includes("messages") ? "messages" : state.children?.find((child) => child.is_chat)?.key;
  const [kind, setKind] = useState(key ? "message" : "input");
  const unanswered = questions.some((question) => question.open) ? ", and its question stays unanswered" : "";
  return html`
    <${RunDialog} at=${onBranch(at)} route="send" nodes=${[START]} isInput title="Send to ${at.branch}" focus=${kind}
      confirm=${doubt ? "It has stopped: send" : "Send"}
      body=${(values) => ({ [kind]: values[kind], ...(kind === "message" && { key }), assume_stopped: doubt })}>
      ${key && html`<${Segments} name="kind" label="What to send" options=${KINDS} chosen=${kind} choose=${setKind} />`}
      ${kind === "message"
        ? html`<${Field} key=${kind} label="Your message" name="message" as="textarea" rows="4" class="" required hint="Ctrl+Enter sends it." />`
        : html`<${Field} key=${kind} label="Input, as JSON" name="input" as="textarea" rows="4" required hint="What invoke() would take. The state has: ${shape.keys.join(", ")}." />`}
      ${next.length > 0 && html`<p class="notice stalled">This starts a new turn. The last one is left before ${nodeList(next)}${unanswered}. ${doubt && UNOWNED}</p>`}
    <//>`;
});

export const deleteBranch = action(({ at }) => {
  const plan = useGet("held-writes", { place: onBranch(at).place });
  return html`
    <${ActionDialog} at=${onBranch(at)} route="delete-branch" plan=${plan} title="Delete ${at.branch}" confirm="Delete" body=${() => ({})}
      then=${() => { thread.dismiss(); thread.go(""); }}>
      <p>This removes the branch <b>${at.branch}</b> for good, with the checkpoints that no other branch descends from. No node runs, and what its nodes did is not undone.</p>
      ${plan.data?.length > 0 && html`<p class="notice paused">It holds ${count(plan.data.length, "write")} back from the long-term store, which will be lost.</p>`}
      ${thread.isRunning && html`<p class="notice paused">The thread is running, so this waits for that run to end.</p>`}
    <//>`;
});
