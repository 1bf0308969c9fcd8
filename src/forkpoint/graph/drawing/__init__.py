"""What `get_graph()` returns: a graph's shape, drawn as Mermaid, plain text, SVG or PNG."""

from forkpoint.graph.drawing.elements import Edge, Node
from forkpoint.graph.drawing.graph import Graph

__all__ = ["Edge", "Graph", "Node"]
