"""An outline as a Mermaid flowchart."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from forkpoint.graph.drawing.layout import Arrow, Box, Group, Outline
from forkpoint.graph.drawing.palette import FRAME, PAUSE, ROLES, Colors, NodeColors

_INDENT = "    "
# Mermaid reads a quoted label as Markdown and HTML, and finds "direction TB" even inside one.
# Punctuation is harmless only within a word, so all the rest becomes character codes.
_SPECIAL = re.compile(
    r"[^\w .,\-]|(?<![^\W_])[_.\-]|[_.\-](?![^\W_])|(?<=direction) |^ ",
)


def flowchart(outline: Outline, *, styled: bool, colors: NodeColors | None) -> str:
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
