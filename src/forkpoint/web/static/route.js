// Which nodes and edges a line of history used.

import { END, START } from "./wording.js";

export const edgeKey = (source, target) => JSON.stringify([source, target]);

/** The edges that lead from the nodes that just ran to one that is next. */
function explain(shape, last, target, visits) {
  const declared = shape.edges.filter((edge) => edge.target === target &&
    (last.includes(edge.source) || (edge.kind === "join" && visits.has(edge.source))));
  if (declared.length) return declared.map((edge) => edge.source);
  // A deferred node runs later than the step that led to it.
  const earlier = shape.edges.filter((edge) =>
    edge.target === target && edge.kind === "edge" && visits.has(edge.source));
  if (earlier.length && target !== END) return earlier.map((edge) => edge.source);
  // A Command, a Send, or a router that does not declare its targets.
  const routers = last.filter((node) => shape.edges.some((e) => e.source === node && !e.target));
  return routers.length ? routers : last;
}

/** How often each node ran, and the edges taken, over the steps from `first` to `last`. */
export function route(shape, line, first, last) {
  const [visits, edges, explained] = [new Map(), new Map(), new Set()];
  let latest = [];
  for (let at = first; at <= last; at++) {
    const { source, nodes, next } = line.kinds[line.moves[at]];
    if (source === "loop") {
      latest = nodes;
      for (const node of nodes) visits.set(node, (visits.get(node) ?? 0) + 1);
    }
    if (source !== "loop" || explained.has(line.moves[at])) continue;
    explained.add(line.moves[at]);
    for (const target of next.length ? next : [END]) {
      for (const from of explain(shape, latest, target, visits)) {
        if (target !== START) edges.set(edgeKey(from, target), { source: from, target });
      }
    }
  }
  return { visits, edges };
}

/** Where the run that reached this step began. */
export function runStart(line, at) {
  while (at > 0 && line.kinds[line.moves[at]].source !== "input") at--;
  return at;
}
