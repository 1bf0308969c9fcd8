"""Who last changed each value."""

from __future__ import annotations

from collections.abc import Iterator

from rich.cells import cell_len
from rich.text import Text

from forkpoint.cli import text
from forkpoint.cli.terminal import line
from forkpoint.timeline import Blame, Origin

_KINDS = {
    "input": "(input)",
    "edit": "(manual edit)",
    "initial": "(initial)",
    "pruned": "(pruned)",
    "unrecorded": "(unrecorded)",
}
_SELF_EXPLAINING = ("input", "edit", "initial")
_HEADINGS = ("PATH", "STEP", "WRITTEN BY")
_NARROWEST_VALUE = 12


def blame(found: Blame, width: int | None) -> Iterator[Text]:
    """One line for each path. With a `width` values are cut, but paths and nodes never are."""
    lines = [*([found.subject] if found.subject else ()), *found.lines]
    rows = [(text.safe(b.path), str(b.origin.step), text.safe(writer(b.origin))) for b in lines]
    widths = [max(map(cell_len, column)) for column in zip(_HEADINGS, *rows, strict=True)]
    room = width and max(_NARROWEST_VALUE, width - sum(widths) - 6)

    def padded(cells: tuple[str, str, str]) -> list[str]:
        gaps = [" " * (size - cell_len(cell)) for cell, size in zip(cells, widths, strict=True)]
        return [f"{cells[0]}{gaps[0]}  ", f"{gaps[1]}{cells[1]}  ", f"{cells[2]}{gaps[2]}  "]

    yield line(("".join(padded(_HEADINGS)) + "VALUE", "dim"))
    for blamed, cells in zip(lines, rows, strict=True):
        (path, step, by), origin = padded(cells), blamed.origin
        style = "bold magenta" if origin.kind == "edit" else "cyan" if origin.node else "dim"
        value = text.safe(blamed.preview)
        value = value if room is None else text.shortened(value, room)
        yield line((path, "bold" if blamed is found.subject else ""), step, (by, style), value)
        for remark in _remarks(origin):
            yield line((f"  {remark}", "dim"))


def writer(origin: Origin) -> str:
    node = "/".join([*origin.via, *([origin.node] if origin.node else ())])
    if origin.kind == "edit" and node:
        return f"(manual edit as {node})"
    if origin.kind == "in_place":
        return f"{node} (in place)".strip()
    return _KINDS.get(origin.kind, node)


def _remarks(origin: Origin) -> Iterator[str]:
    if origin.note and origin.kind not in _SELF_EXPLAINING:
        yield origin.note
    if origin.others:
        yield f"Also in that step: {text.names(origin.others)}."
