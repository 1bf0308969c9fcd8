"""A thread's history as rows of text: the checkpoint tree of `log`, and the table of `blame`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rich.cells import cell_len
from rich.text import Text

from forkpoint.cli import error_text, terminal, text
from forkpoint.cli.terminal import line
from forkpoint.constants import START
from forkpoint.timeline import Blame, LogEntry, LogPage, Origin, Rails, TaskRun

_COLOURS = ("blue", "green", "magenta", "cyan", "yellow")
_IN_ASCII = str.maketrans("●│├╭┴╯─↳←", "*||.+'-><")
_WIDEST_NODES = 28
_MOST_DETAILS = 4
_HEADINGS = ("STEP", "ID", "RAN", "TIME")
_ORIGIN_LABELS = {
    "input": "(input)",
    "edit": "(manual edit)",
    "initial": "(initial)",
    "pruned": "(pruned)",
    "unrecorded": "(unrecorded)",
}
_SELF_EXPLAINING = ("input", "edit", "initial")
_BLAME_HEADINGS = ("PATH", "STEP", "WRITTEN BY")
_NARROWEST_VALUE = 12


def tree(page: LogPage, width: int | None) -> Iterator[Text]:
    """With a `width`, long lines are cut, since a wrap would break the rails."""
    columns = 1 + max(max((e.rails.column, *e.rails.joins, *e.rails.through)) for e in page.entries)
    cells = [_cells(entry) for entry in page.entries]
    widths = [max(map(cell_len, column)) for column in zip(_HEADINGS, *cells, strict=True)]
    heading = "".join(_padded(_HEADINGS, widths, [0, 3])) + "CHANGED"
    yield _fitted(line(" " * 2 * columns, (heading, "dim")), width)
    for entry, own in zip(page.entries, cells, strict=True):
        rails = entry.rails
        if rails.joins:
            yield _joining(rails)
        step, id, ran, time = _padded(own, widths, [0, 3])
        ran_style, changed = "" if entry.source == "loop" else "magenta", ", ".join(entry.changed)
        row = _rails(rails, columns, "●")
        row += line(step, (id, "yellow"), (ran, ran_style), (time, "dim"), (changed, "cyan"))
        row.rstrip()
        labels = _labels(entry)
        yield _fitted(row, width and max(width // 2, width - labels.cell_len)) + labels
        margin = _rails(rails, columns, "│" if rails.down else " ") + Text(" " * (widths[0] + 2))
        for detail in _details(entry):
            yield _fitted(margin + detail, width)


def _cells(entry: LogEntry) -> tuple[str, str, str, str]:
    if entry.edited:
        ran = f"(edit as {entry.author})" if entry.author else "(edit)"
    elif entry.source != "loop":
        ran = "(fork)" if entry.source == "fork" else "(new run)"
    else:
        names = (f"{run.node} (cached)" if run.cached else run.node for run in entry.ran)
        ran = text.names(["(input)" if name == START else name for name in names])
    # The tasks of a step run side by side, so it lasts as long as the slowest.
    seconds = [run.seconds for run in entry.ran if run.seconds is not None and run.node != START]
    return (
        str(entry.step),
        text.safe(entry.place.rpartition("@")[2]),
        text.shortened(text.safe(ran), _WIDEST_NODES),
        text.duration(max(seconds)) if seconds else "",
    )


def _padded(cells: Sequence[str], widths: Sequence[int], right: Sequence[int]) -> list[str]:
    """Pad cells to their widths. The columns in `right` hold numbers, and are right-aligned."""
    gaps = [" " * (width - cell_len(cell)) for cell, width in zip(cells, widths, strict=True)]
    return [f"{gaps[i]}{c}  " if i in right else f"{c}{gaps[i]}  " for i, c in enumerate(cells)]


def _labels(entry: LogEntry) -> Text:
    names = [*entry.labels, "head"] if entry.is_head and entry.labels else entry.labels
    return line((f"  {_drawn('←')} {', '.join(names)}" if names else "", "bold green"))


def _details(entry: LogEntry) -> Iterator[Text]:
    lines: list[Text] = []
    for run in entry.ran:
        lines += _inside(run)
        if run.error and run.error.handled:
            lines.append(
                line((f"{run.node} recovered from {error_text.headline(run.error)}", "dim"))
            )
    if len(lines) > _MOST_DETAILS:  # Cut on their own, so that they cannot push out a failure.
        lines[_MOST_DETAILS:] = [_more(len(lines) - _MOST_DETAILS)]
    yield from lines
    failed_first = sorted(entry.unfinished, key=lambda run: run.status != "failed")
    lines = [detail for run in failed_first for detail in _unfinished(run)]
    if entry.error and entry.error.node is None:
        lines.append(line(terminal.mark("failed"), " ", (error_text.headline(entry.error), "red")))
    if entry.paused and not entry.unfinished:
        lines.append(line(terminal.mark("paused"), f" paused before {text.names(entry.next)}"))
    yield from lines[:_MOST_DETAILS]
    if len(lines) > _MOST_DETAILS:
        yield _more(len(lines) - _MOST_DETAILS)
    if entry.pruned:
        yield line(("earlier steps have been pruned", "dim"))


def _more(number: int) -> Text:
    return line((f"... {number:,} more", "dim"))


def _unfinished(run: TaskRun) -> Iterator[Text]:
    if run.status == "failed" and run.error:
        what = (f"failed: {text.one_line(error_text.headline(run.error))}", "red")
    elif run.status == "paused":
        what = ("waits for an answer", "yellow")
    else:
        what = ("has not finished", "dim")
    yield line(terminal.mark(run.status), (" then ", "dim"), run.node, " ", what)
    yield from _inside(run)


def _inside(run: TaskRun) -> Iterator[Text]:
    for call in run.subgraphs:
        if call.place:
            stands = f"before {text.names(call.next)}" if call.next else "finished"
            yield line(
                (f"{_drawn('↳')} subgraph {call.node} ", "dim"),
                (f"@{call.place.rpartition('@')[2]}", "yellow"),
                (f", step {call.step}, {stands}", "dim"),
            )


def _rails(rails: Rails, columns: int, own: str) -> Text:
    marks = dict.fromkeys(rails.through, "│") | {rails.column: own}
    return line(*(_stroke(marks.get(column, " ") + " ", column) for column in range(columns)))


def _joining(rails: Rails) -> Text:
    """The line above a checkpoint, in which its branches bend into its column."""
    last, strokes = max(rails.joins), []
    for column in range(max((last, *rails.through)) + 1):
        between = rails.column <= column < last
        if column == rails.column:
            strokes.append(_stroke("├" if rails.up else "╭", column))
        elif column in rails.joins:
            strokes.append(_stroke("╯" if column == last else "┴", column))
        elif column in rails.through:
            strokes.append(_stroke("│", column))
        else:
            strokes.append(_stroke("─" if between else " ", last))
        strokes.append(_stroke("─" if between else " ", last))
    joined = line(*strokes)
    joined.rstrip()
    return joined


def _stroke(symbols: str, column: int) -> tuple[str, str]:
    return _drawn(symbols), _COLOURS[column % len(_COLOURS)]


def _drawn(symbols: str) -> str:
    return symbols if terminal.has_symbols() else symbols.translate(_IN_ASCII)


def _fitted(row: Text, width: int | None) -> Text:
    if width is not None and row.cell_len > width:
        row.truncate(width - 3)
        row.append("...", "dim")
    return row


def blame(found: Blame, width: int | None) -> Iterator[Text]:
    """One line for each path. With a `width` values are cut, but paths and nodes never are."""
    lines = [*([found.subject] if found.subject else ()), *found.lines]
    rows = [(text.safe(b.path), str(b.origin.step), text.safe(writer(b.origin))) for b in lines]
    widths = [max(map(cell_len, column)) for column in zip(_BLAME_HEADINGS, *rows, strict=True)]
    room = width and max(_NARROWEST_VALUE, width - sum(widths) - 6)
    yield line(("".join(_padded(_BLAME_HEADINGS, widths, [1])) + "VALUE", "dim"))
    for blamed, cells in zip(lines, rows, strict=True):
        (path, step, by), origin = _padded(cells, widths, [1]), blamed.origin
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
    return _ORIGIN_LABELS.get(origin.kind, node)


def _remarks(origin: Origin) -> Iterator[str]:
    if origin.note and origin.kind not in _SELF_EXPLAINING:
        yield origin.note
    if origin.others:
        yield f"Also in that step: {text.names(origin.others)}."
