// The drawing of the graph, with the path taken up to the chosen checkpoint.

import { refOf } from "./api.js";
import { byId, fill, h, inPage, isStale, svg } from "./dom.js";
import { layOut } from "./layout.js";
import { edgeKey, route, runStart } from "./route.js";
import { END, START, nodeName, number } from "./wording.js";

const LONGEST_LABEL = 26;
const ruler = document.createElement("canvas").getContext("2d");

function measured(id, isSubgraph) {
  const letters = [...nodeName(id)];
  const label = letters.slice(0, LONGEST_LABEL).join("") + (letters.length > LONGEST_LABEL ? "…" : "");
  const isEnd = id === START || id === END;
  ruler.font = `500 12px ${getComputedStyle(document.body).fontFamily}`;
  const width = Math.max(isEnd ? 52 : 72, ruler.measureText(label).width + (isSubgraph ? 42 : 26));
  return { id, label, isEnd, width, height: isEnd ? 22 : 30 };
}

/** Declared edges, and any others that the line took, so that scrubbing never moves a node. */
function elements({ shape }, line, calls) {
  const edges = new Map();
  for (const edge of shape.edges.filter((edge) => edge.target)) {
    edges.set(edgeKey(edge.source, edge.target), { ...edge });
  }
  for (const [key, edge] of route(shape, line, 0, line.refs.length - 1).edges) {
    if (!edges.has(key)) edges.set(key, { ...edge, kind: "route" });
  }
  const ends = [...edges.values()].flatMap((edge) => [edge.source, edge.target]);
  const ids = new Set([START, ...shape.nodes, ...ends]);
  return [[...ids].map((id) => measured(id, calls.has(id))), edges];
}

/** For each subgraph node, its latest call up to this checkpoint, or else its next one. */
function subgraphCalls({ snapshot, line, log, index }) {
  const entries = log.entries
    .map((entry) => ({ entry, at: line.refs.lastIndexOf(refOf(entry.place)) }))
    .filter(({ at }) => at >= 0);
  const later = entries.filter(({ at }) => at > index);
  const earlier = entries.filter(({ at }) => at <= index).reverse();
  const tasks = [
    ...[...later, ...earlier].flatMap(({ entry }) => entry.ran),
    ...(snapshot.ran?.tasks ?? []),
    ...snapshot.pending.tasks.filter((task) => task.status !== "done"),
  ];
  const calls = tasks.flatMap((task) => task.subgraphs).filter((call) => call.place);
  return new Map(calls.map((call) => [call.node, call.place]));
}

function markOf(id, { snapshot }, visits) {
  const statuses = snapshot.pending.tasks.filter((task) => task.node === id).map((task) => task.status);
  if (statuses.includes("failed")) return "failed";
  if (statuses.includes("paused")) return "paused";
  if (snapshot.source === "loop" && snapshot.nodes.includes(id)) return "ran";
  if (statuses.length) return "next";
  return visits.has(id) || (id === END && !snapshot.next.length) ? "visited" : "unvisited";
}

/** The step in which a node last ran, or else the one in which it will. */
function stepOf(id, { line, index }) {
  const ran = (move) => line.kinds[move].source === "loop" && line.kinds[move].nodes.includes(id);
  const last = line.moves.findLastIndex((move, at) => at <= index && ran(move));
  const first = last < 0 ? line.moves.findIndex(ran) : last;
  return line.refs[first < 0 ? line.moves.findLastIndex((m) => line.kinds[m].next.includes(id)) : first];
}

function drawNode(node, view, visits, inside) {
  const [mark, runs] = [markOf(node.id, view, visits), visits.get(node.id) ?? 0];
  const box = { x: -node.width / 2, y: -node.height / 2, width: node.width, height: node.height };
  const ref = inside ? refOf(inside) : stepOf(node.id, view);
  const words = { ran: "just ran", paused: "waiting", unvisited: "not reached" }[mark] ?? mark;
  const name = `${nodeName(node.id)}: ${words}${inside ? ". Open the subgraph" : ""}`;
  const link = ref ? { href: view.url(ref), onclick: inPage(() => view.choose(ref)) } : {};
  return svg("a.node", {
    ...link, class: `${mark} ${node.isEnd ? "end" : ""}`, "data-key": node.id, "aria-label": name,
    transform: `translate(${node.x} ${node.y})`,
  },
  svg("title", null, name),
  inside && svg("rect.behind", { ...box, x: box.x + 4, y: box.y + 4, rx: 7 }),
  svg("rect", { ...box, rx: node.isEnd ? 11 : 7 }),
  svg("text", { x: inside ? -7 : 0 }, node.label),
  inside && svg("path.opener", { d: `M${node.width / 2 - 16} -4l4 4-4 4` }),
  runs > 1 && svg("text.runs", { x: node.width / 2 - 2, y: box.y - 6 }, `×${number(runs)}`));
}

const arrowhead = (id) =>
  svg("marker", { id, refX: 6, refY: 3.5, markerWidth: 7, markerHeight: 7, orient: "auto", markerUnits: "userSpaceOnUse" },
    svg("path", { d: "M0 0 7 3.5 0 7z" }));

function drawEdge(edge, isTaken) {
  return svg("path.edge", {
    d: edge.path, class: `${edge.kind} ${isTaken ? "taken" : ""}`,
    "marker-end": `url(#${isTaken ? "arrow-taken" : "arrow"})`,
  }, edge.label && svg("title", null, edge.label));
}

function drawNesting(view) {
  const { enclosing } = view.snapshot;
  const up = ({ place }, at) => [
    h("a", { href: view.url(refOf(place)), onclick: inPage(() => view.choose(refOf(place))) },
      at ? enclosing[at - 1].node : "Graph"),
    " › ",
  ];
  fill(byId("nesting"), enclosing.map(up), enclosing.at(-1)?.node ?? "Graph");
}

export function drawGraph(view) {
  const { snapshot, line, index } = view;
  const calls = subgraphCalls(view);
  if (!isStale(byId("graph"), [snapshot.place, snapshot.pending, line.refs.at(-1), [...calls]])) return;
  const [nodes, edges] = elements(snapshot, line, calls);
  const { width, height } = layOut(nodes, [...edges.values()]);
  const taken = route(snapshot.shape, line, runStart(line, index), index);
  const drawing = svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "group" },
    svg("defs", null, arrowhead("arrow"), arrowhead("arrow-taken")),
    [...edges].map(([key, edge]) => drawEdge(edge, taken.edges.has(key))),
    nodes.map((node) => drawNode(node, view, taken.visits, calls.get(node.id))));
  // It shrinks to fit while it stays legible, and scrolls after that.
  Object.assign(drawing.style, { maxWidth: `${width}px`, minWidth: `${width * 0.72}px` });
  fill(byId("graph"), drawing);
  drawing.querySelector(".failed, .paused, .ran")?.scrollIntoView({ block: "nearest", inline: "nearest" });
  drawNesting(view);
}
