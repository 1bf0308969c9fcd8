"""The drawable graph that users hold."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from os import PathLike
from pathlib import Path
from typing import Any

from forkpoint.errors import MissingExtraError
from forkpoint.graph.drawing.graphviz import Look, render
from forkpoint.graph.drawing.layout import (
    FRAME,
    PAUSE,
    ROLES,
    Arrow,
    Box,
    Colors,
    Diagram,
    Edge,
    Group,
    Node,
    NodeColors,
    outline_of,
)

_Path = str | PathLike[str]


_INDENT = "    "
# Mermaid reads a quoted label as Markdown and HTML, and finds "direction TB" even inside one.
# Punctuation is harmless only within a word, so all the rest becomes character codes.
_SPECIAL = re.compile(
    r"[^\w .,\-]|(?<![^\W_])[_.\-]|[_.\-](?![^\W_])|(?<=direction) |^ ",
)


@dataclass
class Graph:
    """A graph's nodes by id, and its edges. Pictures need the `draw` extra, and no network.

    Args:
        nodes: Each node, by its id.
        edges: The plain and conditional edges.

    Example:
        print(graph.get_graph().draw_mermaid())
    """

    nodes: dict[str, Node] = field(default_factory=dict)
    edges: list[Edge] = field(default_factory=list)

    def first_node(self) -> Node | None:
        """The node that no edge enters, if there is exactly one."""
        return self._only_node_outside({edge.target for edge in self.edges})

    def last_node(self) -> Node | None:
        """The node that no edge leaves, if there is exactly one."""
        return self._only_node_outside({edge.source for edge in self.edges})

    def trim_first_node(self) -> None:
        """Remove the first node, if one edge leaves it and another node is then the first."""
        self._trim(Graph.first_node)

    def trim_last_node(self) -> None:
        """Remove the last node, if one edge enters it and another node is then the last."""
        self._trim(Graph.last_node)

    def _trim(self, find: Callable[["Graph"], Node | None]) -> None:
        if (end := find(self)) is None:
            return
        rest = Graph(
            {id: node for id, node in self.nodes.items() if id != end.id},
            [edge for edge in self.edges if end.id not in (edge.source, edge.target)],
        )
        if len(rest.edges) == len(self.edges) - 1 and find(rest):
            self.nodes, self.edges = rest.nodes, rest.edges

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
        """Mermaid flowchart text. Conditional edges are dotted, and subgraphs are framed.

        Args:
            with_styles: Whether to add colours and the curve style.
            curve_style: Mermaid's name for the shape of the edges.
            node_colors: The colours of the first, last and other nodes.
            wrap_label_n_words: How many words fit on one line of an edge label.
            frontmatter_config: Mermaid settings to put before the chart.
        """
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

        Args:
            output_file_path: A file to write the picture to.
            node_colors: The colours of the first, last and other nodes.
            wrap_label_n_words: How many words fit on one line of an edge label.
            background_color: The colour behind the graph.
            padding: The margin around the graph.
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

        Args:
            output_file_path: A file to write the picture to.
            fontname: The font of all text.
            labels: Replacement text: `{"nodes": {id: text}, "edges": {label: text}}`.
        """
        names, captions = (labels or {}).get("nodes", {}), (labels or {}).get("edges", {})
        outline = outline_of(
            [node._replace(name=names.get(node.id, node.name)) for node in self.nodes.values()],
            [edge._replace(data=captions.get(str(edge.data), edge.data)) for edge in self.edges],
        )
        png = _saved(render(outline, "png", Look(font=fontname)), output_file_path)
        return png if output_file_path is None else None

    def draw_svg(self, output_file_path: _Path | None = None) -> str:
        """An SVG document, also written to `output_file_path` if that is given.

        Args:
            output_file_path: A file to write the picture to.
        """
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


def plain_text(outline: Diagram) -> str:
    named = dict(_named_boxes(outline.root, ""))
    leaving: dict[str, list[Arrow]] = defaultdict(list)
    for arrow in outline.arrows:
        leaving[arrow.source].append(arrow)
    lines = []
    for key in _flow_order([box for _, box in named.values()], leaving):
        name, box = named[key]
        lines += _framed([name, *(f"({note})" for note in box.notes)])
        for number, arrow in enumerate(leaving[key], 1):
            fork = "`" if number == len(leaving[key]) else "|"
            shaft = "..>" if arrow.conditional else "-->"
            label = f"  [{' '.join(arrow.lines)}]" if arrow.lines else ""
            lines.append(f"  {fork}{shaft} {named[arrow.target][0]}{label}")
    return "\n".join(lines)


def _named_boxes(group: Group, prefix: str) -> Iterator[tuple[str, tuple[str, Box]]]:
    for box in group.boxes:
        yield box.key, (prefix + " ".join(box.lines), box)
    for inner in group.groups.values():
        yield from _named_boxes(inner, f"{prefix}{' '.join(inner.lines)}:")


def _flow_order(boxes: list[Box], leaving: dict[str, list[Arrow]]) -> list[str]:
    """Breadth first from START, then what it cannot reach, with END last."""
    order = [box.key for box in boxes if box.role == "first"][:1]
    seen = set(order)
    for key in order:
        for arrow in leaving[key]:
            if arrow.target not in seen:
                seen.add(arrow.target)
                order.append(arrow.target)
    order += [box.key for box in boxes if box.key not in seen]
    ends = {box.key for box in boxes if box.role == "last" and not leaving[box.key]}
    return sorted(order, key=ends.__contains__)


def _framed(lines: list[str]) -> list[str]:
    width = max(map(_columns, lines))
    rule = f"+{'-' * (width + 2)}+"
    return [rule, *(f"| {line}{' ' * (width - _columns(line))} |" for line in lines), rule]


def _columns(line: str) -> int:
    return sum(
        2 if unicodedata.east_asian_width(character) in ("W", "F") else 1
        for character in line
        if not unicodedata.combining(character)
    )


def flowchart(outline: Diagram, *, styled: bool, colors: NodeColors | None) -> str:
    lines = [*_declarations(outline.root, styled), *map(_arrow, outline.arrows)]
    if styled:
        lines += [
            f"classDef {role} {getattr(colors, role) if colors else _css(ours)}"
            for role, ours in ROLES.items()
        ]
        lines.append(f"classDef pauses {_css(PAUSE)}")
    return "graph TD;\n" + "".join(f"{_INDENT}{line}\n" for line in lines)


def front_matter(settings: Mapping[str, Any], curve: str) -> str:
    config = dict(settings.get("config", {}))
    config["flowchart"] = {"curve": curve, **config.get("flowchart", {})}
    # JSON is valid YAML, and needs no further package.
    entries = {**settings, "config": config}.items()
    body = "".join(f"{json.dumps(key)}: {json.dumps(value)}\n" for key, value in entries)
    return f"---\n{body}---\n"


def _declarations(group: Group, styled: bool) -> Iterator[str]:
    for box in group.boxes:
        yield _box(box, styled)
    for inner in group.groups.values():
        yield f'subgraph {inner.key} ["{_text(inner.lines)}"]'
        yield from (_INDENT + line for line in _declarations(inner, styled))
        yield "end"
        if styled:
            yield f"style {inner.key} {_css(FRAME)}"


def _box(box: Box, styled: bool) -> str:
    label = _text(box.lines)
    if box.notes:
        label += f"<br/><small>{_text(box.notes)}</small>"
    shape = f'("{label}")' if box.role == "default" else f'(["{label}"])'
    style = "pauses" if box.pauses else box.role
    return box.key + shape + (f":::{style}" if styled and style != "default" else "")


def _arrow(arrow: Arrow) -> str:
    label = f'|"{_text(arrow.lines)}"|' if arrow.lines else ""
    return f"{arrow.source} {'-.->' if arrow.conditional else '-->'}{label} {arrow.target};"


def _text(lines: list[str]) -> str:
    return "<br/>".join(_SPECIAL.sub(lambda found: f"#{ord(found[0])};", line) for line in lines)


def _css(colors: Colors) -> str:
    return f"fill:{colors.fill},stroke:{colors.stroke},color:{colors.text}"
