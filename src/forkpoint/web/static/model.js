// All that the thread page knows. The address says what is wanted, and `shown` catches up with it.

import { address, refOf } from "./address.js";
import { connection, get, isPassing, watch } from "./api.js";
import { toast } from "./frame.js";
import { redraw } from "./ui.js";

const UPHEAVALS = {
  pruned: "Some of this thread's history has been removed, by a prune or with a branch. This is what is left.",
  recreated: "This thread was deleted, and a new one has its id. This is the new one.",
  replaced: "The database's file has been replaced. This is the thread in the new file.",
};

class Thread {
  id = address.get("id");
  /** The last response of /api/thread: branches, runs, queue, version and missing. */
  state = null;
  /** One checkpoint and what belongs to it, replaced as a whole: {snapshot, line, log, branch, index}. */
  shown = null;
  /** Why the address cannot be shown. */
  problem = null;
  /** What happened to the thread under the open page. */
  notice = null;
  wasSeen = false;
  /** Counts the user's moves. A live run's do not count, so they leave the scrolling alone. */
  moves = 0;

  /** The move with which the value was chosen. */
  #pickedAt = 0;
  #cursor = null;
  #version = "";
  #loaded = null;
  #loading = null;
  #polling = Promise.resolve();
  #awaited = new Set();

  /** Where the slider is. It runs ahead of `shown` only while a checkpoint loads. */
  get cursor() { return this.#cursor ?? this.shown.index; }
  get picked() { return address.get("pick") || null; }
  /** Whether the user's last wish was the chosen value, and not another step. */
  get seeksPick() { return this.#pickedAt === this.moves; }
  /** The summary of the branch that is shown, if its line has a name. */
  get branch() { return this.state.branches.find(({ name }) => name === this.shown?.branch); }
  get isRunning() { return this.state.branches.some(({ status }) => status === "running"); }
  /** The run that a worker has, or will take up, on this thread. */
  get workersRun() { return this.state.queue.runs.find(({ status }) => status === "running" || status === "queued"); }
  get isFollowing() { return Boolean(address.get("follow")) || this.#isBranch(address.get("at")); }
  get isAtTip() {
    const { snapshot } = this.shown;
    const isAhead = this.isFollowing && !snapshot.namespace && this.branch?.status === "running";
    return isAhead || this.branch?.place === snapshot.place;
  }

  #isBranch = (at) => !at || this.state.branches.some(({ name }) => name === at);
  /** A shared checkpoint is on several lines. The branch's name keeps the view on this one. */
  #onLine = (ref) => (this.shown?.branch ? `${this.shown.branch}:${ref}` : ref);
  place = (place) => `${this.id}@${this.#onLine(refOf(place))}`;
  url = (ref, more) => address.with({ at: this.#onLine(ref), follow: "", log: "", ...more });

  start() {
    connection.scope = { thread: this.id };
    addEventListener("popstate", () => this.#moved());
    watch(() => this.poll());
  }

  /** Show a branch's latest step, or any other REF. */
  go(at, more = {}, push = true) {
    if (more.pick) this.#pickedAt = this.moves + 1;
    address.set({ at, follow: "", log: "", ...more }, { push });
    return this.#moved();
  }

  choose = (ref, more) => this.go(this.#onLine(ref), more);

  /** Go to a subgraph's checkpoint, and remember from where. */
  enter(place, more) {
    const depth = this.shown.snapshot.enclosing.length;
    const from = Array.from({ length: depth }, (_, at) => address.get("from").split(",")[at] ?? "");
    const here = address.get("at") || this.shown.branch;
    const follow = this.isFollowing && this.isRunning ? "1" : "";
    this.go(this.#onLine(refOf(place)), { from: [...from, here].join(), follow, ...more });
  }

  /** Go out to an enclosing graph. 0 is the root. */
  leave(depth = this.shown.snapshot.enclosing.length - 1) {
    const [outer, from] = [this.shown.snapshot.enclosing[depth], address.get("from").split(",")];
    if (outer) this.go(from[depth] || this.#onLine(refOf(outer.place)), { from: from.slice(0, depth).join() });
  }

  scrubTo(index) {
    const { refs } = this.shown.line;
    this.#cursor = Math.max(0, Math.min(index, refs.length - 1));
    this.go(this.#onLine(refs[this.#cursor]), {}, false);
  }

  latest() {
    const { branch, snapshot, line } = this.shown;
    if (branch && !snapshot.namespace) this.go(branch);
    else this.go(this.#onLine(line.refs.at(-1)), { follow: "1" });
  }

  pick = (path) => {
    this.#pickedAt = this.moves;
    address.set({ pick: path === this.picked ? "" : path });
  };

  /** Show the page of the checkpoint tree around a place. */
  turnLog(place) {
    address.set({ log: refOf(place) });
    this.#moved();
  }

  /** Report how the action with this ticket ends. */
  expect = (ticket) => this.#awaited.add(ticket);

  dismiss = () => {
    this.notice = null;
    redraw();
  };

  /** Catch up with whoever writes to the thread. Returns whether it is running. */
  poll() {
    // One at a time, so that an older answer cannot arrive later.
    this.#polling = this.#polling.then(async () => {
      try {
        this.#hear(await get("thread", { id: this.id, since: this.#version }));
      } catch (error) {
        this.#fail(error);
        return false;
      }
      await this.#sync();
      return this.isRunning || this.state.runs.some((run) => !run.ended);
    });
    return this.#polling;
  }

  #hear(state) {
    if (state.upheaval || (state.missing && !this.state?.missing)) {
      connection.epoch++;
      this.shown = this.#cursor = null;
      this.notice = UPHEAVALS[state.upheaval];
      // A new thread gives the same ids to other checkpoints.
      if (state.upheaval) address.set({ log: "", ...(state.upheaval !== "pruned" && { at: "", from: "" }) });
    }
    if (JSON.stringify(state) !== JSON.stringify(this.state)) redraw();
    this.state = state;
    this.#version = state.version ?? this.#version;
    this.wasSeen ||= !state.missing;
    for (const { ended, ticket, problem, summary, status } of state.runs) {
      if (ended && this.#awaited.delete(ticket)) toast(problem ?? summary, status === "failed" ? status : "");
    }
  }

  #moved() {
    this.moves++;
    redraw();
    return this.#sync();
  }

  #stamp = () => JSON.stringify([connection.epoch, this.state.version, this.state.branches]);
  #wanted = () => JSON.stringify([this.#stamp(), ...["at", "follow", "log"].map(address.get)]);

  /** Loads run one at a time, and skip whatever was wanted only meanwhile. */
  #sync() {
    this.#loading ??= this.#catchUp().finally(() => {
      this.#loading = this.#cursor = null;
      redraw();
    });
    return this.#loading;
  }

  async #catchUp() {
    while (this.state?.version && this.#loaded !== this.#wanted()) {
      const [wanted, epoch] = [this.#wanted(), connection.epoch];
      try {
        const shown = await this.#load();
        if (epoch !== connection.epoch) continue;
        Object.assign(this, { shown, problem: null });
        if (wanted === this.#wanted()) this.#settle();
        redraw();
      } catch (error) {
        if (wanted !== this.#wanted()) continue;
        this.#fail(error);
        return; // The next poll tries again.
      }
    }
  }

  /** A step or a node in the address becomes its checkpoint, which stays put as the thread grows. */
  #settle() {
    const { snapshot } = this.shown;
    if (!this.#isBranch(address.get("at"))) address.set({ at: this.#onLine(refOf(snapshot.place)) });
    if (!snapshot.namespace) address.set({ from: "" });
    this.#loaded = this.#wanted();
  }

  #fail(error) {
    this.#loaded = null;
    if (!isPassing(error) || (!this.shown && error.status)) this.problem = error;
    redraw();
  }

  async #load() {
    const [old, stamp, { id }] = [this.shown, this.#stamp(), this];
    const [at, follow, turned] = ["at", "follow", "log"].map(address.get);
    const followed = follow && (await get("line", { place: `${id}@${at}` }));
    const target = followed ? at.replace(/[^:]*$/, followed.refs.at(-1)) : at;
    const snapshot = await get("checkpoint", { place: target ? `${id}@${target}` : id });
    const ref = refOf(snapshot.place);
    const staysOnLine = old?.line.refs.includes(ref) && target === (old.branch ? `${old.branch}:${ref}` : ref);
    const branch = staysOnLine ? old.branch : snapshot.branch;
    const on = (ref) => `${id}@${branch && `${branch}:`}${ref}`;
    const isCurrent = old?.stamp === stamp;
    const isListed = old?.log.entries.some(({ place }) => place === snapshot.place);
    const anchor = turned || (isListed && (isCurrent || old.snapshot.place === snapshot.place) ? old.anchor : ref);
    const [line, log] = await Promise.all([
      followed || (staysOnLine && isCurrent ? old.line : get("line", { place: on(staysOnLine && !branch ? old.line.refs.at(-1) : ref) })),
      isCurrent && anchor === old.anchor ? old.log : get("log", { place: anchor === ref ? on(ref) : `${id}@${anchor}` }),
    ]);
    return { snapshot, line, log, branch, index: line.refs.indexOf(ref), anchor, stamp };
  }
}

export const thread = new Thread();
