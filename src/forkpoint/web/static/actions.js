// The dialogs that change a thread, or lead away from it.

import { ActionDialog, action, usePlan } from "./action.js";
import { compareUrl } from "./address.js";
import { get, getFile, useGet } from "./api.js";
import { Dialog, Field } from "./dialog.js";
import { openDialog } from "./frame.js";
import { thread } from "./model.js";
import { ContextField, PolicyFields, contextOf, effectsOf, policyOf } from "./policy.js";
import { Tree } from "./tree.js";
import { html, useLayoutEffect, useRef, useState } from "./ui.js";
import { START, UNOWNED, count, nodeList } from "./wording.js";

const DECISIONS = ["approve", "edit", "reject", "respond"];

function Consequences({ snapshot, nodes, effects }) {
  const next = nodes.flatMap((node) => node !== START ? [node]
    : snapshot.shape.edges.filter((edge) => edge.source === START).map((edge) => edge.target ?? START));
  const more = [...effects, thread.isRunning && "The thread is running, so this waits for that run to end."].filter(Boolean).join(" ");
  if (!next.length) return html`<p class="notice">No node comes after this checkpoint in its turn. ${more}</p>`;
  return html`
    <p class="notice paused">
      This runs <b>${nodeList(next)}</b> next, and then whatever follows. Their side effects will happen, for real, even if they have happened before. ${more}
    </p>`;
}

/** An `ActionDialog` that runs `nodes`: on a new branch named after `prefix`, or else on the one shown. */
export function RunDialog({ at, nodes, prefix, isInput, body, children, ...rest }) {
  const loaded = usePlan(at.place, !prefix);
  const plan = isInput && loaded.data ? { data: { ...loaded.data, later_turns: 0 } } : loaded;
  const isTrial = prefix || plan.data?.is_trial; // The thread's real line always runs live.
  const [before] = useState(() => (prefix ? {} : thread.state.runs.findLast((run) => run.branch === at.branch && run.policy)?.policy));
  const [name] = useState(() => {
    let number = 1;
    while (thread.state.branches.some((branch) => branch.name === `${prefix}-${number}`)) number++;
    return `${prefix}-${number}`;
  });
  const summary = (values) => html`
    <${Consequences} snapshot=${at.snapshot} nodes=${nodes} effects=${isTrial && plan.data ? effectsOf(values, plan.data) : []} />`;
  return html`
    <${ActionDialog} ...${rest} at=${at} plan=${plan} summary=${summary}
      body=${(values) => ({ name: values.name, ...policyOf(values), ...contextOf(values), ...body?.(values) })}>
      ${children}
      ${prefix && html`<${Field} label="Name of the new branch" name="name" defaultValue=${name} required />`}
      ${isTrial && html`<${PolicyFields} plan=${plan.data} before=${before} />`}
      <${ContextField} plan=${plan.data} />
    <//>`;
}

/** The value at `path`, to type over, or a message's text. It follows the path until the user has typed in it. */
function ValueField({ place, path }) {
  const { data, isStale } = useGet("editable", path ? { place, path } : null);
  const [control, isTyped] = [useRef(), useRef(false)];
  const [wantsJson, setWantsJson] = useState(false);
  const [loaded, kept] = [(!isStale && data) || {}, useRef({})];
  // What was typed as JSON must not be sent as text because the path has changed, nor the reverse.
  if (!isTyped.current) kept.current = { isText: Boolean(loaded.text_path) && !wantsJson };
  const [{ json, exact = true, text, text_path: textPath }, { isText }] = [loaded, kept.current];
  const shown = (isText ? text : json) ?? "";
  const selectAll = () => isTyped.current || isText || control.current.select();
  useLayoutEffect(() => {
    if (isTyped.current) return;
    control.current.value = shown;
    if (document.activeElement === control.current) selectAll();
  }, [shown, path]);
  const hint = isText ? textPath && `This sets ${textPath}. The rest of the message stays as it is.`
    : json === null ? "This value is too large to show. Choose a part of it, or type a whole new one."
    : !exact && "JSON lacks a type in this value, so an edit here changes its type. Edit a text or a number inside it to keep that.";
  function toggle(event) {
    isTyped.current = false;
    setWantsJson(event.target.checked);
  }
  return html`
    <${Field} label=${isText ? "Text of the message" : "New value, as JSON"} name="edits" as="textarea" control=${control} hint=${hint} required=${!isText}
      rows=${Math.min(10, Math.max(3, shown.split("\n").length + 1, Math.ceil(shown.length / 60)))} onFocus=${selectAll} onInput=${() => (isTyped.current = true)} />
    ${isText && html`<input type="hidden" name="textPath" value=${textPath ?? path} />`}
    ${textPath && html`<label class="choice"><input type="checkbox" checked=${!isText} onChange=${toggle} />Edit as JSON</label>`}`;
}

const editsOf = ({ path, textPath, edits }) => ({ edits: textPath ? { [textPath]: JSON.stringify(edits) } : { [path.trim()]: edits } });

export const edit = action(({ at }) => {
  const [first] = useState(thread.picked ?? "");
  const [path, setPath] = useState(first);
  const { step, state, next } = at.snapshot;
  return html`
    <${RunDialog} at=${at} route="fork" prefix="fork" nodes=${next} title="Edit and fork at step ${step}" confirm="Fork and run"
      focus=${first ? "edits" : "path"} body=${editsOf}>
      <${Field} label="Path" name="path" defaultValue=${first} list="state-keys" required onInput=${(event) => setPath(event.target.value.trim())} />
      <datalist id="state-keys">${state.children?.map((child) => html`<option value=${child.path} />`)}</datalist>
      <${ValueField} place=${at.place} path=${path} />
    <//>`;
});

export const replay = action(({ at }) => html`
  <${RunDialog} at=${at} route="replay" prefix="replay" nodes=${at.snapshot.next} title="Replay from step ${at.snapshot.step}" confirm="Replay" />`);

// It names the checkpoint and not the branch, so that the server refuses if the branch has moved on.
export const resume = action(({ at }) => {
  const { pending, next, may_be_running: doubt } = at.snapshot;
  const nodes = pending.tasks.filter((task) => task.status !== "done").map((task) => task.node);
  return html`
    <${RunDialog} at=${at} route="resume" nodes=${nodes.length ? nodes : next} title="Resume ${at.branch}"
      confirm=${doubt ? "It has stopped: resume" : "Resume"} body=${() => ({ assume_stopped: doubt })}>
      ${doubt && html`<p class="notice stalled">${UNOWNED} If it is still running, its next step would run twice.</p>`}
    <//>`;
});

export const onBranch = (at) => ({ ...at, place: `${thread.id}@${at.branch}` });

/** How many tool calls LangChain's HumanInTheLoopMiddleware asks about. 0 for any other question. */
function callsToReview({ value: { children } }) {
  const part = (name) => children?.find(({ key }) => key === name);
  return (part("review_configs") && part("action_requests")?.size) || 0;
}

/** The middleware declares no schema, so a misshapen answer would be stored, and fail its node. */
function checkDecisions(text, calls) {
  let decisions;
  try {
    decisions = JSON.parse(text)?.decisions;
  } catch {
    return; // The server says where it is not JSON.
  }
  if (Array.isArray(decisions) && decisions.length === calls && decisions.every((each) => DECISIONS.includes(each?.type))) return;
  const message = `This question takes {"decisions": [...]} with ${count(calls, "item")} like {"type": "approve"}. The types are ${DECISIONS.join(", ")}.`;
  throw Object.assign(new Error(message), { field: "answer" });
}

export const answer = action(({ at, question }) => {
  const [control, calls] = [useRef(), callsToReview(question)];
  const decide = (type) => () => (control.current.value = JSON.stringify({ decisions: Array(calls).fill({ type }) }));
  function body({ answer }) {
    if (calls) checkDecisions(answer, calls);
    return { answer: { question: question.id, value: answer } };
  }
  const shown = (value) => html`<${Tree} value=${value} place=${at.snapshot.place} section="questions" />`;
  return html`
    <${RunDialog} at=${onBranch(at)} route="resume" nodes=${[question.node]} title="Answer ${question.node}" confirm="Answer and run"
      focus="answer" body=${body}>
      <div class="card">${shown(question.value)}</div>
      ${question.expected && html`<details><summary>The schema that it expects</summary>${shown(question.expected)}</details>`}
      <${Field} label="Answer, as JSON" name="answer" as="textarea" rows="3" required control=${control}
        hint=${calls ? "One decision for each call, in order. These buttons fill it in." : 'Such as true, 42, "some text" or {"approved": true}.'} />
      ${calls > 0 && html`
        <div class="shortcuts">
          <button type="button" onClick=${decide("approve")}>${calls > 1 ? "Approve all" : "Approve"}</button>
          <button type="button" onClick=${decide("reject")}>${calls > 1 ? "Reject all" : "Reject"}</button>
        </div>`}
    <//>`;
});

const HeldWrite = ({ operation, namespace, key, preview, node }) => html`
  <li><p class="code"><b>${operation}</b> ${[...namespace, key].join(" / ")} <span class="muted">by ${node}</span></p><pre class="muted">${preview}</pre></li>`;

export const checkOut = action(({ at }) => {
  const plan = useGet("held-writes", { place: onBranch(at).place });
  const [head] = useState(thread.state.branches[0].name);
  return html`
    <${ActionDialog} at=${onBranch(at)} route="checkout" plan=${plan} title="Check out ${at.branch}" confirm="Check out"
      body=${({ apply }) => ({ apply_writes: Boolean(apply) })}>
      <p>Your application will continue this thread from <b>${at.branch}</b>. No node runs now, and <b>${head}</b> stays as a branch.</p>
      ${plan.data?.length > 0 && html`
        <p>The branch has kept ${count(plan.data.length, "write")} from the long-term store:</p>
        <ul class="card held">${plan.data.map(HeldWrite)}</ul>
        <label class="choice"><input type="checkbox" name="apply" />Apply these writes to the store</label>`}
      ${thread.isRunning && html`<p class="notice paused">The thread is running, so this waits for that run to end.</p>`}
    <//>`;
});

function CompareDialog({ snapshot, here }) {
  const others = thread.state.branches.filter((other) => other.place !== snapshot.place).map(({ name }) => [name, `${thread.id}@${name}`]);
  const shortcuts = [...others, ...(snapshot.parent ? [["The step before", snapshot.parent]] : [])];
  const [control, [first]] = [useRef(), useState(shortcuts[0]?.[1] ?? "")];
  async function submit({ other }) {
    await get("value", { place: other.trim(), section: "metadata" }).catch((error) => {
      throw Object.assign(error, { field: "other" });
    });
    location.assign(compareUrl(other.trim(), here, thread.id));
  }
  return html`
    <${Dialog} title="Compare step ${snapshot.step}" confirm="Compare" submit=${submit}>
      <${Field} label="With" name="other" control=${control} defaultValue=${first} required
        hint="THREAD@BRANCH, THREAD@STEP, THREAD@BRANCH:STEP or THREAD@CHECKPOINT. The thread can be another one." />
      <div class="shortcuts">
        ${shortcuts.map(([text, place]) => html`<button type="button" onClick=${() => (control.current.value = place)}>${text}</button>`)}
      </div>
    <//>`;
}

export function compare() {
  const { snapshot, branch } = thread.shown;
  openDialog(CompareDialog, { snapshot, here: thread.isAtTip ? `${thread.id}@${branch}` : snapshot.place });
}

const isEncrypted = Boolean(document.getElementById("view").dataset.encrypted);

async function save({ redact, encrypt }) {
  const file = await getFile("export", { thread: thread.id, encrypt, redact: redact.split(",").map((key) => key.trim()) }).catch((error) => {
    throw Object.assign(error, { field: error.status === 400 && "redact" });
  });
  const href = URL.createObjectURL(file);
  Object.assign(document.createElement("a"), { href, download: file.name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}

export const download = () => openDialog(() => html`
  <${Dialog} title="Export this thread" confirm="Download" submit=${save}
    summary=${({ encrypt }) => isEncrypted && !encrypt && html`<p class="notice paused">The database is encrypted, and this file will not be. Anyone who gets it can read the thread.</p>`}>
    <p>One file with every branch and all their state, which forkpoint import reads.</p>
    <${Field} label="State keys to leave out" name="redact" hint="Optional. Separate them with commas." />
    ${isEncrypted && html`<label class="choice"><input type="checkbox" name="encrypt" value="true" defaultChecked />Encrypt the file with the database's key</label>`}
  <//>`);
