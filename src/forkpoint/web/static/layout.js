// Places a graph's nodes in rows, so that most edges point down and few cross.

import { END, START } from "./wording.js";

const ROW = 55;
const GAP = 18;
const MARGIN = 14;

/** The edges that close a cycle. They are laid out as if they pointed the other way. */
function backEdges(nodes, edges) {
  const leaving = new Map(nodes.map((node) => [node.id, []]));
  for (const edge of edges) leaving.get(edge.source).push(edge);
  const [back, open, seen, finished] = [new Set(), new Set(), new Set(), []];
  function visit(id) {
    if (seen.has(id)) return;
    seen.add(id);
    open.add(id);
    for (const edge of leaving.get(id)) {
      if (open.has(edge.target)) back.add(edge);
      else visit(edge.target);
    }
    open.delete(id);
    finished.push(id);
  }
  visit(START);
  for (const node of nodes) visit(node.id);
  return { back, order: finished.reverse() };
}

/** Each node goes one row below the lowest node that leads to it. */
function rank(byId, order, links) {
  for (const node of byId.values()) node.row = node.id === START ? 0 : 1;
  const leaving = Map.groupBy(links, (link) => link.top.id);
  for (const id of order) {
    for (const { top, bottom } of leaving.get(id) ?? []) bottom.row = Math.max(bottom.row, top.row + 1);
  }
  const others = [...byId.values()].filter((node) => node.id !== END);
  if (byId.has(END)) byId.get(END).row = Math.max(...others.map((node) => node.row)) + 1;
}

/** A long edge gets a thin stand-in in each row that it passes, which keeps nodes out of its way. */
function intoRows(nodes, links) {
  const rows = [];
  const place = (node) => (rows[node.row] ??= []).push(Object.assign(node, { above: [], below: [] }));
  nodes.forEach(place);
  for (const link of links) {
    link.stops = [link.top];
    for (let row = link.top.row + 1; row < link.bottom.row; row++) {
      link.stops.push({ row, width: 0, height: 30 });
      place(link.stops.at(-1));
    }
    link.stops.push(link.bottom);
    link.stops.slice(1).forEach((stop, at) => {
      stop.above.push(link.stops[at]);
      link.stops[at].below.push(stop);
    });
  }
  return rows.filter(Boolean);
}

const mean = (numbers) => numbers.reduce((sum, n) => sum + n, 0) / numbers.length;

/** Put each node as near to its neighbours as the others in its row allow. */
function settle(row, side, mayReorder) {
  for (const node of row) {
    // Nodes line up with nodes, and long edges bend around them.
    const solid = node[side].filter((other) => other.width);
    const near = node.width && solid.length ? solid : node[side];
    node.wish = near.length ? mean(near.map((other) => other.x ?? 0)) : (node.x ?? 0);
  }
  if (mayReorder) row.sort((a, b) => a.wish - b.wish);
  row.forEach((node, at) => {
    const left = row[at - 1];
    node.x = left ? Math.max(node.wish, left.x + (left.width + node.width) / 2 + GAP) : node.wish;
  });
  const anchors = row.some((node) => node.width) ? row.filter((node) => node.width) : row;
  const drift = mean(anchors.map((node) => node.x - node.wish));
  for (const node of row) node.x -= drift;
}

/** Spread the edges that meet one side of a node, in the order in which they arrive. */
function ports(links, end, neighbour) {
  const found = new Map();
  for (const [node, meeting] of Map.groupBy(links, (link) => link[end])) {
    meeting.sort((a, b) => a.stops.at(neighbour).x - b.stops.at(neighbour).x);
    const step = Math.min(16, (node.width - 20) / meeting.length);
    meeting.forEach((link, at) => found.set(link, node.x + (at - (meeting.length - 1) / 2) * step));
  }
  return found;
}

function curve(link, fromX, toX) {
  const points = link.stops.flatMap((stop) => [
    [stop === link.bottom ? toX : stop.x, stop.y - stop.height / 2],
    [stop === link.top ? fromX : stop.x, stop.y + stop.height / 2],
  ]).slice(1, -1);
  if (link.isBack) points.reverse();
  // The last stretch is straight, so that the arrowhead sits square on the node.
  const [tipX, tipY] = points.pop();
  const sign = link.isBack ? -1 : 1;
  points.push([tipX, tipY - 7 * sign], [tipX, tipY - sign]);
  return points.map(([x, y], at) => {
    if (!at) return `M${x} ${y}`;
    const [lastX, lastY] = points[at - 1];
    return `C${lastX} ${(lastY + y) / 2} ${x} ${(lastY + y) / 2} ${x} ${y}`;
  }).join("");
}

function loop(node) {
  const x = node.x + node.width / 2;
  return `M${x} ${node.y - 7}c22 -8 22 22 1 14`;
}

/** Give each node {id, width, height} an x and a y, and each edge {source, target} a path. */
export function layOut(nodes, edges) {
  const byId = new Map(nodes.map((node) => [node.id, node]));
  const between = edges.filter((edge) => edge.source !== edge.target);
  const { back, order } = backEdges(nodes, between);
  const links = between.map((edge) => {
    const [source, target, isBack] = [byId.get(edge.source), byId.get(edge.target), back.has(edge)];
    return { edge, isBack, top: isBack ? target : source, bottom: isBack ? source : target };
  });
  rank(byId, order, links);
  const rows = intoRows(nodes, links);
  for (let pass = 0; pass < 5; pass++) {
    const down = pass % 2 === 0;
    for (const row of down ? rows : rows.toReversed()) settle(row, down ? "above" : "below", pass < 3);
  }
  const all = rows.flat();
  const left = Math.min(...all.map((node) => node.x - node.width / 2)) - MARGIN;
  rows.forEach((row, at) => {
    for (const node of row) Object.assign(node, { x: node.x - left, y: at * ROW + 20 });
  });
  const [leaving, arriving] = [ports(links, "top", 1), ports(links, "bottom", -2)];
  for (const link of links) link.edge.path = curve(link, leaving.get(link), arriving.get(link));
  for (const edge of edges) edge.path ??= loop(byId.get(edge.source));
  const right = Math.max(...all.map((node) => node.x + node.width / 2));
  const loops = between.length < edges.length;
  return { width: right + MARGIN + (loops ? 10 : 0), height: (rows.length - 1) * ROW + 40 };
}
