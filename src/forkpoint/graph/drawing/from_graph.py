"""A compiled graph's nodes and edges, in the form that the drawing code takes."""

from __future__ import annotations

from typing import Any

from forkpoint.constants import END, START
from forkpoint.graph.drawing import Edge, Graph, Node
from forkpoint.graph.run_setup import GraphSettings
from forkpoint.graph.validation import breakpoints


def outline(graph: GraphSettings, xray: int | bool) -> Graph:
    blueprint = graph.blueprint
    before = breakpoints(blueprint, "interrupt_before", graph.interrupt_before_nodes)
    after = breakpoints(blueprint, "interrupt_after", graph.interrupt_after_nodes)
    nodes = {}
    for name, node in blueprint.nodes.items():
        metadata: dict[str, Any] = {**node.metadata, **({"defer": True} if node.defer else {})}
        stops = [word for word, names in (("before", before), ("after", after)) if name in names]
        if stops and name != START:
            metadata["__interrupt"] = ",".join(stops)
        nodes[name] = Node(name, name, node.action and node.action.source, metadata or None)
    drawn = Graph(nodes, _edges(graph))
    if any(edge.target == END for edge in drawn.edges):
        nodes[END] = Node(END, END)
    if xray:
        for name, subgraph in graph.get_subgraphs():
            drawn = _opened(drawn, name, outline(subgraph, xray if xray is True else xray - 1))
    return drawn


def _edges(graph: GraphSettings) -> list[Edge]:
    """A router with no path map is drawn to END, and to the nodes that have no other way in."""
    names = list(graph.blueprint.nodes)
    links = graph.blueprint.shape["edges"]
    reached = {target for _, target, _, _ in links}
    unexplained = [name for name in names if name not in reached and name != START]
    edges: dict[tuple[str, str], Edge] = {}
    for source, target, kind, label in links:
        for to in [*unexplained, END] if target is None else [target]:
            edges.setdefault((source, to), Edge(source, to, label, kind == "route"))
    if START in names:
        sources, targets = {source for source, _ in edges}, {target for _, target in edges}
        edges.update({(n, END): Edge(n, END) for n in names if n in targets and n not in sources})
    return [edges[pair] for pair in sorted(edges)]


def _opened(outer: Graph, name: str, inner: Graph) -> Graph:
    """Replace one node with the graph inside it."""
    ends = {}
    for end in (START, END):
        touching = [edge for edge in inner.edges if end in (edge.source, edge.target)]
        if len(touching) == 1 and not touching[0].conditional:
            ends[end] = touching[0].target if end == START else touching[0].source
    if START not in inner.nodes or END not in inner.nodes or len(inner.nodes) < 3:
        return outer
    nodes = {id: node for id, node in outer.nodes.items() if id != name}
    for id, node in inner.nodes.items():
        if id not in ends:
            nodes[f"{name}:{id}"] = node._replace(id=f"{name}:{id}")
    first, last = f"{name}:{ends.get(START, START)}", f"{name}:{ends.get(END, END)}"
    edges = [
        edge._replace(
            source=last if edge.source == name else edge.source,
            target=first if edge.target == name else edge.target,
        )
        for edge in outer.edges
    ]
    edges += [
        edge._replace(source=f"{name}:{edge.source}", target=f"{name}:{edge.target}")
        for edge in inner.edges
        if edge.source not in ends and edge.target not in ends
    ]
    return Graph(nodes, edges)
