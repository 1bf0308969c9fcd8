// Numbers, times and checkpoints in words.

export const START = "__start__";
export const END = "__end__";

export const number = (n) => n.toLocaleString("en");
export const count = (n, noun) => `${number(n)} ${noun}${n === 1 ? "" : "s"}`;
export const moment = (time) => new Date(time).toLocaleString();

export function age(time) {
  const seconds = (Date.now() - new Date(time)) / 1000;
  const units = [["d", 86400], ["h", 3600], ["min", 60]];
  const [unit, size] = units.find(([, size]) => seconds >= size) ?? [];
  return unit ? `${Math.floor(seconds / size)} ${unit} ago` : "just now";
}

export function duration(seconds) {
  if (seconds < 0.001) return "<1 ms";
  if (seconds >= 7200) return `${(seconds / 3600).toFixed(1)} h`;
  if (seconds >= 120) return `${Math.round(seconds / 60)} min`;
  return seconds < 1 ? `${Math.round(seconds * 1000)} ms` : `${seconds.toFixed(1)} s`;
}

export const nodeName = (node) => (node === START ? "start" : node === END ? "end" : node);

/** "plan, search ×40" */
export function nodeList(nodes) {
  const counts = new Map();
  for (const node of nodes) counts.set(node, (counts.get(node) ?? 0) + 1);
  const names = [...counts].map(([node, n]) => nodeName(node) + (n > 1 ? ` ×${number(n)}` : ""));
  return names.join(", ");
}

/** Whether a stored error says that the run was stopped from outside, and no node failed. */
export const isStop = (error) => /^(KeyboardInterrupt|(asyncio\.exceptions\.)?CancelledError)(: |$)/.test(error);
/** Whether a stored error says that the run holds no lease, so it may not have stopped at all. */
export const isUnowned = (error) => /^ForkpointSaver alone /.test(error);
export const UNOWNED = "It may be running right now, have crashed, or be at a breakpoint. ForkpointSaver alone cannot tell; attach() can.";
export const explained = (error) =>
  isStop(error) ? "Stopped by Ctrl-C or a cancellation; it can be resumed" : isUnowned(error) ? UNOWNED : error;

/** What made a checkpoint. */
export function cause(source, nodes) {
  if (source === "loop") return nodeList(nodes.map((node) => (node === START ? "input" : node))) || "step";
  return { input: "new run", update: "edit", fork: "fork" }[source];
}
