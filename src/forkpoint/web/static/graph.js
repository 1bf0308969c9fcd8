// The drawing of the graph, with the path taken up to the chosen checkpoint.

import { address, refOf } from "./address.js";
import { get } from "./api.js";
import { layOut } from "./layout.js";
import { thread } from "./model.js";
import { edgeKey, route, runStart } from "./route.js";
import { html, inPage, useMemo, useReveal } from "./ui.js";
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

/** The checkpoint tree has only a page of steps, so an older one may yet turn out to be a subgraph. */
async function visit(id, ref) {
  const [{ log, snapshot }, { moves }] = [thread.shown, thread];
  const isKnown = [snapshot, ...log.entries].some(({ place }) => refOf(place) === ref);
  const { ran } = isKnown ? {} : await get("checkpoint", { place: thread.place(ref) }).catch(() => ({}));
  const call = ran?.tasks.flatMap((task) => task.subgraphs).findLast((call) => call.node === id && call.place);
  if (moves !== thread.moves) return;
  if (call) thread.enter(call.place);
  else thread.choose(ref);
}

function GraphNode({ node, visits, inside }) {
  const [mark, runs] = [markOf(node.id, thread.shown, visits), visits.get(node.id) ?? 0];
  const box = { x: -node.width / 2, y: -node.height / 2, width: node.width, height: node.height };
  const ref = inside ? refOf(inside) : stepOf(node.id, thread.shown);
  const words = { ran: "just ran", paused: "waiting", unvisited: "not reached" }[mark] ?? mark;
  const name = `${nodeName(node.id)}: ${words}${inside ? ". Open the subgraph" : ""}`;
  const link = ref ? { href: thread.url(ref), onClick: inPage(() => (inside ? thread.enter(inside) : visit(node.id, ref))) } : {};
  return html`
    <a ...${link} class="node ${mark} ${node.isEnd ? "end" : ""}" data-key=${node.id} aria-label=${name} transform="translate(${node.x} ${node.y})">
      <title>${name}</title>
      ${inside && html`<rect class="behind" ...${box} x=${box.x + 4} y=${box.y + 4} rx="7" />`}
      <rect ...${box} rx=${node.isEnd ? 11 : 7} />
      <text x=${inside ? -7 : 0}>${node.label}</text>
      ${inside && html`<path class="opener" d="M${node.width / 2 - 16} -4l4 4-4 4" />`}
      ${runs > 1 && html`<text class="runs" x=${node.width / 2 - 2} y=${box.y - 6}>×${number(runs)}</text>`}
    </a>`;
}

const arrowhead = (id) => html`
  <marker id=${id} refX="6" refY="3.5" markerWidth="7" markerHeight="7" orient="auto" markerUnits="userSpaceOnUse">
    <path d="M0 0 7 3.5 0 7z" />
  </marker>`;

const Edge = ({ edge, isTaken }) => html`
  <path class="edge ${edge.kind} ${isTaken ? "taken" : ""}" d=${edge.path} marker-end="url(#${isTaken ? "arrow-taken" : "arrow"})">
    ${edge.label && html`<title>${edge.label}</title>`}
  </path>`;

export function Nesting() {
  const { enclosing } = thread.shown.snapshot;
  const up = ({ place }, at) => [
    html`<a href=${thread.url(refOf(place))} onClick=${inPage(() => thread.leave(at))}>${at ? enclosing[at - 1].node : "Graph"}</a>`,
    " › ",
  ];
  return [enclosing.map(up), enclosing.at(-1)?.node ?? "Graph"];
}

function laidOut(shown) {
  const { snapshot, line, index } = shown;
  const calls = subgraphCalls(shown);
  const [nodes, edges] = elements(snapshot, line, calls);
  const taken = route(snapshot.shape, line, runStart(line, index), index);
  return { calls, nodes, edges, taken, ...layOut(nodes, [...edges.values()]) };
}

export function Graph() {
  const { calls, nodes, edges, taken, width, height } = useMemo(() => laidOut(thread.shown), [thread.shown]);
  const box = useReveal(`${thread.moves} ${address.get("pane")}`, [".failed, .paused, .ran"]);
  // It shrinks to fit while it stays legible, and scrolls after that.
  const style = { maxWidth: `${width}px`, minWidth: `${width * 0.72}px` };
  return html`
    <section class="graph" aria-label="Graph">
      <h2 id="nesting" class="label"><${Nesting} /></h2>
      <div id="graph" ref=${box}>
        <svg viewBox="0 0 ${width} ${height}" role="group" style=${style}>
          <defs>${arrowhead("arrow")}${arrowhead("arrow-taken")}</defs>
          ${[...edges].map(([key, edge]) => html`<${Edge} key=${key} edge=${edge} isTaken=${taken.edges.has(key)} />`)}
          ${nodes.map((node) => html`<${GraphNode} key=${node.id} node=${node} visits=${taken.visits} inside=${calls.get(node.id)} />`)}
        </svg>
      </div>
      <p class="legend"><span class="ran">just ran</span><span class="next">next</span><span class="paused">waiting</span><span class="failed">failed</span></p>
    </section>`;
}
