"""Nodes and edges, as a drawing is given them."""

from typing import Any, NamedTuple


class Node(NamedTuple):
    """A node. Inside an expanded subgraph its id is `parent:child` and its name is `child`."""

    id: str
    name: str
    data: Any = None
    metadata: dict[str, Any] | None = None


class Edge(NamedTuple):
    """An edge between two node ids, with its label as `data`."""

    source: str
    target: str
    data: Any = None
    conditional: bool = False
