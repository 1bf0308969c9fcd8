"""An outline as a PNG or SVG, laid out in this process by the Graphviz inside pygraphviz."""

import html
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from forkpoint.errors import MissingExtraError
from forkpoint.graph.drawing.layout import (
    FRAME,
    LINE,
    PAUSE,
    ROLES,
    Arrow,
    Box,
    Colors,
    Diagram,
    Group,
    NodeColors,
)

# Graphviz keeps its parser and layout state in globals.
_GRAPHVIZ = threading.Lock()


@dataclass(frozen=True)
class Look:
    font: str | None = None
    background: str = "white"
    padding: int = 10
    colors: NodeColors | None = None


def render(outline: Diagram, kind: Literal["png", "svg"], look: Look) -> bytes:
    try:
        import pygraphviz
    except ImportError as error:
        raise MissingExtraError.of(f"Drawing a graph as {kind.upper()}", "draw") from error
    with _GRAPHVIZ:
        graph = pygraphviz.AGraph(string=_dot(outline, look))
        if kind == "png":
            graph.graph_attr["dpi"] = "120"
        return bytes(graph.draw(format=kind, prog="dot"))


def _dot(outline: Diagram, look: Look) -> str:
    font = f"fontname={_quoted(look.font or 'Helvetica,Arial,sans-serif')}"
    statements = [
        (
            f"graph [{font} bgcolor={_quoted(look.background)} pad={look.padding / 72:.3f}"
            " nodesep=0.45 ranksep=0.4]"
        ),
        (
            f'node [{font} fontsize=12 shape=box style="rounded,filled" penwidth=1.2'
            ' margin="0.2,0.08" height=0.42]'
        ),
        f'edge [{font} fontsize=10 color="{LINE}" fontcolor="{FRAME.text}" arrowsize=0.7]',
        *_group(outline.root, look),
        *map(_arrow, outline.arrows),
    ]
    return "digraph forkpoint {\n" + "\n".join(statements) + "\n}\n"


def _group(group: Group, look: Look) -> Iterator[str]:
    for box in group.boxes:
        yield _box(box, look)
    for inner in group.groups.values():
        yield f"subgraph cluster_{inner.key} {{"
        yield (
            f'graph [label=<{_text(inner.lines)}> labeljust=l fontsize=10 style="rounded,filled"'
            f" margin=14 {_paint(FRAME)}]"
        )
        yield from _group(inner, look)
        yield "}"


def _box(box: Box, look: Look) -> str:
    label = _text(box.lines)
    if box.notes:
        label += f'<br/><font point-size="9">{_text(box.notes)}</font>'
    size = "" if box.role == "default" else " fontsize=10 height=0.32"
    return f'"{box.key}" [label=<{label}> {_paint(_colors(box, look.colors))}{size}]'


def _arrow(arrow: Arrow) -> str:
    style = "dashed" if arrow.conditional else "solid"
    # The spaces keep a label clear of its line.
    label = f" label=<{_text([f'  {line}  ' for line in arrow.lines])}>" if arrow.lines else ""
    return f'"{arrow.source}" -> "{arrow.target}" [style={style}{label}]'


def _colors(box: Box, chosen: NodeColors | None) -> Colors:
    if box.pauses:
        return PAUSE
    ours = ROLES[box.role]
    css = dict(re.findall(r"([\w-]+)\s*:\s*([#\w]+)", getattr(chosen, box.role, "")))
    return Colors(
        css.get("fill", ours.fill), css.get("stroke", ours.stroke), css.get("color", ours.text)
    )


def _paint(colors: Colors) -> str:
    return f'fillcolor="{colors.fill}" color="{colors.stroke}" fontcolor="{colors.text}"'


def _text(lines: list[str]) -> str:
    # Graphviz expands escapes such as \N even in HTML labels, and trips over "]" in them.
    return "<br/>".join(
        html.escape(line).replace("\\", "\\\\").replace("]", "&#93;") for line in lines
    )


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
