// What the thread page is looking at, and how that moves.

import { get, refOf, threadUrl } from "./api.js";
import { toast } from "./dom.js";

export class View {
  /** The REF in the address: a branch, whose latest step is followed, or one checkpoint. */
  at = "";
  /** The line of history that the slider runs along. `branch` is its name, if it has one. */
  line = null;
  branch = "";
  index = 0;
  /** Where the slider is. It runs ahead of `index` while a checkpoint loads. */
  cursor = 0;
  snapshot = null;
  log = null;
  pulse = null;
  tab = "State";
  picked = null;

  #wanted = null;
  #loading = null;
  #anchor = null;
  #awaited = new Set();

  constructor(thread, screen) {
    Object.assign(this, { thread, screen });
  }

  /** A shared checkpoint is on several lines. The branch's name keeps the view on this one. */
  #onLine = (ref) => (this.branch ? `${this.branch}:${ref}` : ref);
  place = (place) => `${this.thread}@${this.#onLine(refOf(place))}`;
  url = (ref) => threadUrl(this.thread, this.#onLine(ref));
  choose = (ref) => this.go(this.#onLine(ref));
  isFollowing = (at = this.at) => !at || this.pulse.branches.some(({ name }) => name === at);
  isAtTip = () => this.pulse.branches.some(({ name, place }) => name === this.branch && place === this.snapshot.place);

  pick = (path) => {
    this.picked = path === this.picked ? null : path;
    this.screen.drawBlame(this);
  };

  showTab(tab) {
    this.tab = tab;
    this.screen.draw(this);
  }

  scrubTo(index) {
    this.cursor = Math.max(0, Math.min(index, this.line.refs.length - 1));
    return this.go(this.#onLine(this.line.refs[this.cursor]), "replaceState");
  }

  /** Loads run one at a time, and only the last of those that were asked for meanwhile. */
  go(at, record = "pushState", refresh = false) {
    this.#wanted = { at, record, refresh: refresh || this.#wanted?.refresh };
    this.#loading ??= this.#drain();
    return this.#loading;
  }

  async #drain() {
    while (this.#wanted) {
      const wanted = this.#wanted;
      this.#wanted = null;
      await this.#load(wanted).catch((error) => this.screen.fail(this, error, wanted));
    }
    this.#loading = null;
  }

  async #load({ at, record, refresh }) {
    this.pulse ??= await get("pulse", { thread: this.thread });
    const snapshot = await get("checkpoint", { place: at ? `${this.thread}@${at}` : this.thread });
    const ref = refOf(snapshot.place);
    const staysOnLine = this.line?.refs.includes(ref) && at === this.#onLine(ref);
    const branch = staysOnLine ? this.branch : snapshot.branch;
    const on = (ref) => `${this.thread}@${branch && `${branch}:`}${ref}`;
    const end = staysOnLine && !branch ? this.line.refs.at(-1) : ref;
    const isListed = this.log?.entries.some(({ place }) => place === snapshot.place);
    const hasMoved = snapshot.place !== this.snapshot?.place;
    if (hasMoved && (!isListed || refresh)) this.#anchor = on(ref);
    const [line, log] = await Promise.all([
      staysOnLine && !refresh ? this.line : get("line", { place: on(end) }),
      (isListed || !hasMoved) && !refresh ? this.log : get("log", { place: this.#anchor }),
    ]);
    Object.assign(this, { snapshot, line, log, branch, index: line.refs.indexOf(ref) });
    this.at = this.isFollowing(at) ? at : this.#onLine(ref);
    if (!this.#wanted) {
      this.cursor = this.index;
      const url = threadUrl(this.thread, this.at);
      if (record && url !== location.pathname + location.search) history[record](null, "", url);
    }
    await this.screen.draw(this);
  }

  async turnLog(place) {
    this.#anchor = place;
    this.log = await get("log", { place });
    await this.screen.draw(this);
    document.querySelector(`#log [data-key="${refOf(place)}"]`)?.scrollIntoView({ block: "center" });
  }

  /** Follow the branch on which a run has just started. */
  async started(run) {
    if (run.id) this.#awaited.add(run.id);
    this.#hear(await get("pulse", { thread: this.thread }));
    await this.go(run.branch, "pushState", true);
  }

  /** Catch up with whoever writes to the thread. Returns whether it is running. */
  async poll() {
    const [before, pulse] = [this.pulse, await get("pulse", { thread: this.thread })];
    const isRunning = pulse.branches.some(({ status }) => status === "running");
    if (this.#loading || before !== this.pulse) return true;
    const hasChanged = JSON.stringify(pulse) !== JSON.stringify(before);
    this.#hear(pulse);
    // Tasks and subgraphs make progress without moving the branch.
    if (this.snapshot && (hasChanged || isRunning)) await this.go(this.at, null, true);
    return isRunning;
  }

  #hear(pulse) {
    this.pulse = pulse;
    for (const run of pulse.runs) {
      if (run.ended && this.#awaited.delete(run.id)) toast(run.problem ?? run.summary, run.problem ? "failed" : "");
    }
  }
}
