"""An outline as plain text: each box, with the arrows that leave it underneath."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterator

from forkpoint.graph.drawing.layout import Arrow, Box, Group, Outline


def plain_text(outline: Outline) -> str:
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
