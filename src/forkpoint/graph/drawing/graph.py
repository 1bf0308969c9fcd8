"""The drawable graph that users hold."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from os import PathLike
from pathlib import Path
from typing import Any

from forkpoint.graph.drawing.elements import Edge, Node
from forkpoint.graph.drawing.graphviz import Look, render
from forkpoint.graph.drawing.layout import outline_of
from forkpoint.graph.drawing.mermaid import flowchart, front_matter
from forkpoint.graph.drawing.palette import NodeColors
from forkpoint.graph.drawing.plain import plain_text
from forkpoint.storage.faults import MissingExtraError

_Path = str | PathLike[str]


@dataclass
class Graph:
    """A graph's nodes by id, and its edges. Pictures need the `draw` extra, and no network."""

    nodes: dict[str, Node] = field(default_factory=dict)
    edges: list[Edge] = field(default_factory=list)

    def first_node(self) -> Node | None:
        """The node that no edge enters, if there is exactly one."""
        return self._only_node_outside({edge.target for edge in self.edges})

    def last_node(self) -> Node | None:
        """The node that no edge leaves, if there is exactly one."""
        return self._only_node_outside({edge.source for edge in self.edges})

    def to_json(self) -> dict[str, list[dict[str, Any]]]:
        """The nodes and edges as lists of dicts."""
        return {
            "nodes": [_node_json(node) for node in self.nodes.values()],
            "edges": [_edge_json(edge) for edge in self.edges],
        }

    def draw_mermaid(
        self,
        *,
        with_styles: bool = True,
        curve_style: Enum | str = "linear",
        node_colors: NodeColors | None = None,
        wrap_label_n_words: int = 9,
        frontmatter_config: Mapping[str, Any] | None = None,
    ) -> str:
        """Mermaid flowchart text. Conditional edges are dotted, and subgraphs are framed."""
        outline = outline_of(self.nodes.values(), self.edges, wrap_label_n_words)
        chart = flowchart(outline, styled=with_styles, colors=node_colors)
        if not with_styles and not frontmatter_config:
            return chart
        curve = curve_style.value if isinstance(curve_style, Enum) else curve_style
        return front_matter(frontmatter_config or {}, curve) + chart

    def draw_mermaid_png(
        self,
        *,
        output_file_path: _Path | None = None,
        node_colors: NodeColors | None = None,
        wrap_label_n_words: int = 9,
        background_color: str = "white",
        padding: int = 10,
        curve_style: object = None,
        frontmatter_config: object = None,
        draw_method: object = None,
        max_retries: object = None,
        retry_delay: object = None,
        base_url: object = None,
        proxies: object = None,
    ) -> bytes:
        """A PNG, also written to `output_file_path` if that is given.

        Graphviz draws it locally. The arguments from `curve_style` on steer a Mermaid renderer;
        they are accepted so that existing calls work, and have no effect.
        """
        outline = outline_of(self.nodes.values(), self.edges, wrap_label_n_words)
        look = Look(background=background_color, padding=padding, colors=node_colors)
        return _saved(render(outline, "png", look), output_file_path)

    def draw_png(
        self,
        output_file_path: _Path | None = None,
        fontname: str | None = None,
        labels: Mapping[str, Mapping[str, str]] | None = None,
    ) -> bytes | None:
        """Return a PNG, or write it to `output_file_path` and return None.

        `labels` replaces text: `{"nodes": {id: text}, "edges": {label: text}}`.
        """
        names, captions = (labels or {}).get("nodes", {}), (labels or {}).get("edges", {})
        outline = outline_of(
            [node._replace(name=names.get(node.id, node.name)) for node in self.nodes.values()],
            [edge._replace(data=captions.get(str(edge.data), edge.data)) for edge in self.edges],
        )
        png = _saved(render(outline, "png", Look(font=fontname)), output_file_path)
        return png if output_file_path is None else None

    def draw_svg(self, output_file_path: _Path | None = None) -> str:
        """An SVG document, also written to `output_file_path` if that is given."""
        outline = outline_of(self.nodes.values(), self.edges)
        return _saved(render(outline, "svg", Look()), output_file_path).decode()

    def draw_ascii(self) -> str:
        """Plain text: each node in a box, with `-->` for its edges and `..>` for its routes."""
        return plain_text(outline_of(self.nodes.values(), self.edges))

    def print_ascii(self) -> None:
        """Print `draw_ascii()`."""
        print(self.draw_ascii())

    def _repr_mimebundle_(
        self, include: Collection[str] | None = None, exclude: Collection[str] | None = None
    ) -> dict[str, str | bytes]:
        bundle: dict[str, str | bytes] = {"text/plain": self.draw_ascii()}
        # Without the extra a notebook shows the text, which beats a traceback.
        with suppress(MissingExtraError):
            bundle["image/png"] = self.draw_mermaid_png()
        return {
            kind: content
            for kind, content in bundle.items()
            if (not include or kind in include) and kind not in (exclude or ())
        }

    def _only_node_outside(self, ids: set[str]) -> Node | None:
        found = [node for node in self.nodes.values() if node.id not in ids]
        return found[0] if len(found) == 1 else None


def _saved(picture: bytes, path: _Path | None) -> bytes:
    if path is not None:
        Path(path).write_bytes(picture)
    return picture


def _node_json(node: Node) -> dict[str, Any]:
    entry: dict[str, Any] = {"id": node.id}
    if node.data is not None:
        kind = type(node.data)
        entry["type"] = "runnable"
        entry["data"] = {"id": [*kind.__module__.split("."), kind.__name__], "name": node.id}
    if node.metadata:
        entry["metadata"] = dict(node.metadata)
    return entry


def _edge_json(edge: Edge) -> dict[str, Any]:
    entry: dict[str, Any] = {"source": edge.source, "target": edge.target}
    if edge.data is not None:
        entry["data"] = edge.data
    if edge.conditional:
        entry["conditional"] = True
    return entry
