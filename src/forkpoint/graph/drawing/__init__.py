"""What `get_graph()` returns: a graph's shape, drawn as Mermaid, plain text, SVG or PNG."""

from forkpoint.graph.drawing.graph import Graph
from forkpoint.graph.drawing.layout import Edge, Node

__all__ = ["Edge", "Graph", "Node"]
