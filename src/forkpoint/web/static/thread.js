// The thread page: connects its panels, the slider and the keyboard to one View.

import { compare, download, edit, replay } from "./actions.js";
import { refOf, threadUrl, watch } from "./api.js";
import { drawBlame } from "./blame.js";
import { TABS, drawDetails } from "./details.js";
import { byId, empty, fill, h, isTyping, moveFocus, toast } from "./dom.js";
import { drawGraph } from "./graph.js";
import { drawBranches, drawLog } from "./history.js";
import { View } from "./view.js";
import { number } from "./wording.js";

const given = (name) => new URLSearchParams(location.search).get(name) ?? "";
const slider = byId("slider");

function drawScrubber({ line, cursor, branch }) {
  const last = line.refs.length - 1;
  const position = `Step ${number(line.steps[cursor])} of ${number(line.steps[last])}`;
  Object.assign(slider, { max: last, value: cursor });
  slider.setAttribute("aria-valuetext", position);
  slider.style.setProperty("--filled", `${last ? (100 * cursor) / last : 100}%`);
  fill(byId("position"), position, branch && h("span.muted", null, ` on ${branch}`));
  byId("follow").setAttribute("aria-pressed", view.isFollowing());
}

const view = new View(given("id"), {
  drawBlame,
  async draw() {
    drawScrubber(view);
    drawBranches(view);
    drawLog(view);
    drawGraph(view);
    drawBlame(view);
    await drawDetails(view);
  },
  fail(_, error, { refresh }) {
    if (view.snapshot) return refresh || toast(error.message, "failed");
    fill(document.querySelector("main"), empty("This checkpoint cannot be shown", h("p", null, error.message),
      h("a.button", { href: threadUrl(view.thread) }, "Go to the latest step")));
  },
});

function scrub(index) {
  if (!view.line) return;
  view.scrubTo(index);
  drawScrubber(view);
}

function latest() {
  if (view.branch && !view.snapshot.namespace) view.go(view.branch);
  else scrub(Infinity);
}

function vertically(event, step) {
  if (event.target.closest(".tree")) return moveFocus("#panel button.pick", step);
  const { entries } = view.log;
  const entry = entries[entries.findIndex(({ place }) => place === view.snapshot.place) + step];
  if (entry) view.choose(refOf(entry.place));
  else scrub(view.cursor - step);
}

const KEYS = {
  ArrowLeft: () => scrub(view.cursor - 1),
  ArrowRight: () => scrub(view.cursor + 1),
  ArrowUp: (event) => vertically(event, -1),
  ArrowDown: (event) => vertically(event, 1),
  Home: () => scrub(0),
  End: latest,
  Escape: () => view.pick(null),
  f: () => edit(view, view.picked),
  r: () => replay(view),
  c: () => compare(view),
  u: () => view.snapshot.enclosing.length && view.choose(refOf(view.snapshot.enclosing.at(-1).place)),
  "?": () => byId("keys").showPopover(),
  ...Object.fromEntries(TABS.map((tab, at) => [at + 1, () => view.showTab(tab)])),
};

document.addEventListener("keydown", (event) => {
  const isElsewhere = isTyping(event) || document.querySelector("dialog[open], :popover-open");
  if (isElsewhere || event.ctrlKey || event.metaKey || event.altKey || !view.snapshot) return;
  if (!Object.hasOwn(KEYS, event.key)) return;
  event.preventDefault();
  KEYS[event.key](event);
});
slider.addEventListener("input", () => scrub(slider.valueAsNumber));
byId("back").addEventListener("click", KEYS.ArrowLeft);
byId("forward").addEventListener("click", KEYS.ArrowRight);
byId("follow").addEventListener("click", latest);
byId("export").addEventListener("click", () => download(view));
addEventListener("popstate", () => view.go(given("at"), null));

await view.go(given("at"), null);
watch(() => view.poll());
