// The dialogs that change a thread, or lead away from it.

import { compareUrl, get, isWritable, post } from "./api.js";
import { field, openDialog } from "./dialog.js";
import { byId, fill, h, toast } from "./dom.js";
import { contextQuestion, policyFields, policyOf } from "./policy.js";
import { Tree } from "./tree.js";
import { START, UNOWNED, nodeList } from "./wording.js";

/** Without the application, every action explains how to get it. */
const writing = (action) => (...given) => (isWritable ? action(...given) : byId("read-only").showPopover());

function consequences(view, nodes) {
  const next = [...nodes].flatMap((node) => node !== START ? [node]
    : view.snapshot.shape.edges.filter((edge) => edge.source === START).map((edge) => edge.target ?? START));
  if (!next.length) return h("p.notice", null, "No node comes after this checkpoint, so nothing will run.");
  const isBusy = view.pulse.branches.some((branch) => branch.status === "running");
  return h("p.notice.paused", null,
    "This runs ", h("b", null, nodeList(next)), " next, and then whatever follows. ",
    "Their side effects will happen, for real, even if they have happened before.",
    isBusy && " The thread is running, so this waits for that run to end.");
}

/** If it fails, the dialog opens all the same, and its own request is refused with the cause. */
const preflight = (place) => post("preflight", { place }).catch(() => ({ stubs: [] }));

/** The thread's real line always runs live. */
function resumeFields(view, plan) {
  const last = view.pulse.runs.findLast((run) => run.branch === view.branch);
  return [plan.is_trial && policyFields(plan, last?.policy ?? {}), contextQuestion(plan)];
}

function branchFields(view, prefix, plan) {
  let number = 1;
  while (view.pulse.branches.some((branch) => branch.name === `${prefix}-${number}`)) number++;
  return [
    field("Name of the new branch", h("input.code", { name: "name", value: `${prefix}-${number}`, required: true })),
    policyFields(plan),
    contextQuestion(plan),
    consequences(view, view.snapshot.next),
  ];
}

const jsonField = (name) => h("textarea.code", { name, rows: 3, spellcheck: "false", required: true });

export const edit = writing(async (view, path) => {
  const { place, step, state } = view.snapshot;
  const here = view.place(place);
  const [value, hint] = [jsonField("edits"), h("span")];
  const target = h("input.code", { name: "path", value: path, list: "state-keys", required: true, autocomplete: "off" });
  async function load() {
    const asked = target.value;
    const { json, exact } = await get("editable", { place, path: asked }).catch(() => ({}));
    if (asked !== target.value || json === undefined || value.dataset.typed) return;
    Object.assign(value, { value: json ?? "", rows: Math.min(10, (json ?? "").split("\n").length + 1) });
    fill(hint, json === null ? "This value is too large to show. Choose a part of it, or type a whole new one."
      : !exact && "JSON lacks a type in this value, so an edit here changes its type. Edit a text or a number inside it to keep that.");
  }
  target.addEventListener("change", load);
  value.addEventListener("input", () => (value.dataset.typed = "yes"));
  if (path) await load();
  openDialog({
    title: `Edit and fork at step ${step}`,
    body: [
      field("Path", target),
      h("datalist", { id: "state-keys" }, state.children.map((child) => h("option", { value: child.path }))),
      field("New value, as JSON", value, hint),
      branchFields(view, "fork", await preflight(here)),
    ],
    confirm: "Fork and run",
    submit: async ({ path, edits, name, ...values }) =>
      view.started(await post("fork", { place: here, name, ...policyOf(values), edits: { [path]: edits } })),
  });
  if (path) value.select();
  (path ? value : target).focus();
});

export const replay = writing(async (view) => {
  const place = view.place(view.snapshot.place);
  openDialog({
    title: `Replay from step ${view.snapshot.step}`,
    body: branchFields(view, "replay", await preflight(place)),
    confirm: "Replay",
    submit: async ({ name, ...values }) => view.started(await post("replay", { place, name, ...policyOf(values) })),
  });
});

const unfinished = ({ pending }) =>
  pending.tasks.filter((task) => task.status !== "done").map((task) => task.node);

export const resume = writing(async (view) => {
  // The checkpoint and not the branch, so that the server refuses if the branch has moved on.
  const place = view.place(view.snapshot.place);
  const nodes = unfinished(view.snapshot);
  const doubt = view.snapshot.may_be_running;
  openDialog({
    title: `Resume ${view.branch}`,
    body: [
      doubt && h("p.notice.stalled", null, UNOWNED, " If it is still running, its next step would run twice."),
      resumeFields(view, await preflight(place)),
      consequences(view, nodes.length ? nodes : view.snapshot.next),
    ],
    confirm: doubt ? "It has stopped: resume" : "Resume",
    submit: async (values) => view.started(await post("resume", { place, assume_stopped: doubt, ...policyOf(values) })),
  });
});

export const answer = writing(async (view, question) => {
  const place = `${view.thread}@${view.branch}`;
  const shown = (value) => new Tree({ place: view.snapshot.place, section: "questions" }).draw(value);
  const form = openDialog({
    title: `Answer ${question.node}`,
    body: [
      h("div.card", null, await shown(question.value)),
      question.expected && h("details", null, h("summary", null, "The schema that it expects"), await shown(question.expected)),
      field("Answer, as JSON", jsonField("answer"), 'Such as true, 42, "some text" or {"approved": true}.'),
      resumeFields(view, await preflight(place)),
      consequences(view, [question.node]),
    ],
    confirm: "Answer and run",
    submit: async ({ answer, ...values }) =>
      view.started(await post("resume", { place, answer: { question: question.id, value: answer }, ...policyOf(values) })),
  });
  form.elements.answer.focus();
});

export const checkOut = writing((view) => {
  const [name, head] = [view.branch, view.pulse.branches[0].name];
  openDialog({
    title: `Check out ${name}`,
    body: h("p", null, "Your application will continue this thread from ", h("b", null, name),
      ". Nothing runs now, and ", h("b", null, head), " stays as a branch."),
    confirm: "Check out",
    async submit() {
      await post("checkout", { place: `${view.thread}@${name}` });
      toast(`${name} is now the head.`);
      await view.started({ branch: name });
    },
  });
});

export function compare(view) {
  const { thread, snapshot, branch, pulse } = view;
  const others = pulse.branches.filter((other) => other.place !== snapshot.place);
  const places = [...others.map((other) => `${thread}@${other.name}`), snapshot.parent].filter(Boolean);
  const here = view.isAtTip() ? `${thread}@${branch}` : snapshot.place;
  const other = h("input.code", { name: "other", value: places[0], required: true, autocomplete: "off" });
  const shortcut = (text, place) => h("button", { type: "button", onclick: () => (other.value = place) }, text);
  openDialog({
    title: `Compare step ${snapshot.step}`,
    body: [
      field("With", other, "THREAD@BRANCH, THREAD@STEP, THREAD@BRANCH:STEP or THREAD@CHECKPOINT. The thread can be another one."),
      h("div.shortcuts", null,
        others.map(({ name }) => shortcut(name, `${thread}@${name}`)),
        snapshot.parent && shortcut("The step before", snapshot.parent)),
    ],
    confirm: "Compare",
    async submit({ other }) {
      await get("value", { place: other, section: "metadata" }).catch((error) => {
        throw Object.assign(error, { field: "other" });
      });
      location.assign(compareUrl(other, here));
    },
  });
}

export function download({ thread }) {
  openDialog({
    title: "Export this thread",
    body: [
      h("p", null, "One file with every branch and all their state, which forkpoint import reads."),
      field("State keys to leave out", h("input.code", { name: "redact" }), "Optional. Separate them with commas."),
    ],
    confirm: "Download",
    async submit({ redact }) {
      const keys = redact.split(",").map((key) => key.trim()).filter(Boolean);
      const query = new URLSearchParams([["thread", thread], ...keys.map((key) => ["redact", key])]);
      const response = await fetch(`/api/export?${query}`);
      if (!response.ok) throw Object.assign(new Error((await response.json()).message), { field: "redact" });
      const name = response.headers.get("content-disposition").split('"')[1];
      const href = URL.createObjectURL(await response.blob());
      h("a", { href, download: name }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60000);
    },
  });
}
