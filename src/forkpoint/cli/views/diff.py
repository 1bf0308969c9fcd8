"""How two states differ, where two lines of history part, and where a state went bad."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from forkpoint.cli import terminal, text
from forkpoint.cli.terminal import indented, line
from forkpoint.cli.value_text import Printer, as_message, role
from forkpoint.cli.views.changed_words import changed_words
from forkpoint.cli.views.show import delta_writes
from forkpoint.constants import START
from forkpoint.timeline import Bisection, Change, Diff, Divergence, Step, StepPair
from forkpoint.timeline.queries.delta_writes import why_absent

MOST_CHANGES = 40
_MOST_PAIRS = 12
_SIGNS = {
    "added": ("+", "green"),
    "removed": ("-", "red"),
    "changed": ("~", "yellow"),
    "moved": (">", "blue"),
}
_REASONS = {
    "edit": "The state was edited.",
    "route": "Different nodes ran.",
    "state": "The same nodes ran, and left different states.",
    "length": "One line ends here, and the other goes on.",
}


def diff(found: Diff, a: str, b: str, printer: Printer, width: int) -> RenderableType:
    """`a` and `b` are the two places as they were typed."""
    parts: list[RenderableType] = []
    for sign, colour, typed, place in (("-", "red", a, found.a), ("+", "green", b, found.b)):
        exact = "" if typed == place else f"  @{place.rpartition('@')[2]}"
        parts.append(line((f"{sign * 3} {typed}", f"bold {colour}"), (exact, "dim")))
    parts.append("")
    if found.changes:
        parts.append(changes(found.changes, printer, width))
    else:
        parts.append(line(f"The {'other keys' if found.delta_keys else 'states'} are the same."))
    if found.delta_keys:
        parts += ["", line((why_absent(found.delta_keys), "dim"))]
    for typed, writes in ((a, found.writes_a), (b, found.writes_b)):
        if writes:
            parts.append(line((f"Writes that only {typed} has", "bold underline")))
            parts.append(indented(Group(*delta_writes(writes, printer, width - 2))))
    if found.divergence:
        parts += ["", *_divergence(found.divergence, a, b, printer, width)]
    return Group(*parts)


def changes(found: Sequence[Change], printer: Printer, width: int) -> RenderableType:
    """Each path beside its values or, if it is long, above them."""
    shown = found if printer.full else found[:MOST_CHANGES]
    labels = [line((f"{_SIGNS[c.kind][0]} {c.path}", _SIGNS[c.kind][1])) for c in shown]
    column = max((len(label) for label in labels if len(label) <= width // 3), default=2)
    parts: list[RenderableType] = []
    rows = None
    for change, label in zip(shown, labels, strict=True):
        if is_long := len(label) > column:
            parts.append(label)
        if is_long or rows is None:
            parts.append(rows := terminal.table("", ""))
            rows.columns[0].width = column
        rows.add_row("" if is_long else label, _change(change, printer, width - column - 2))
    if len(shown) < len(found):
        printer.folded = True
        parts.append(line(("... and more changes", "dim")))
    return Group(*parts)


def _change(change: Change, printer: Printer, width: int) -> RenderableType:
    if change.kind == "moved":
        return line((f"moved from {change.old_path}", "dim"))
    if change.kind == "changed":
        return _before_and_after(change, printer, width)
    return _value(change.after if change.kind == "added" else change.before, printer, width)


def _value(value: Any, printer: Printer, width: int) -> RenderableType:
    if message := as_message(value):
        return line(role(message), "  ") + printer.message(message)
    return printer.value(value, width)


def _before_and_after(change: Change, printer: Printer, width: int) -> RenderableType:
    old, new = change.before, change.after
    is_long_text = type(old) is type(new) is str and max(len(old), len(new)) > width
    if is_long_text and (words := changed_words(old, new, printer)):
        return words
    before, after = _value(old, printer, width - 3), _value(new, printer, width - 3)
    if isinstance(before, Text) and isinstance(after, Text):
        arrow = (" → " if terminal.has_symbols() else " -> ", "dim")
        together = line((before.plain, "red"), arrow, (after.plain, "green"))
        if together.cell_len <= width and "\n" not in before.plain + after.plain:
            return together
    rows = terminal.table("", "")
    rows.add_row(line(("-", "red")), before)
    rows.add_row(line(("+", "green")), after)
    return rows


def _divergence(
    found: Divergence, a: str, b: str, printer: Printer, width: int
) -> Iterator[RenderableType]:
    yield line(("Where they diverge", "bold underline"))
    shared = f"They share history up to {found.base}" if found.base else "They share no history"
    agreed = f", then agree for {text.count(found.agreed, 'step')}" if found.agreed else ""
    yield indented(line(shared, agreed, "."))
    if found.first is None:
        yield indented(line("No step differs."))
        return
    rows = terminal.table("", "", "")
    rows.add_row("", line((a, "red")), line((b, "green")))
    pairs = found.steps if printer.full else found.steps[:_MOST_PAIRS]
    for pair in pairs:
        style = "bold" if pair == found.first else ""
        marker = line((">" if style else "", "bold yellow"))
        rows.add_row(marker, line((_step(pair.a), style)), line((_step(pair.b), style)))
    if found.truncated or len(pairs) < len(found.steps):
        rows.add_row("", "...", "...")
    yield from ("", indented(rows), "")
    yield indented(line(("> ", "bold yellow"), _REASONS[found.reason or "state"]))
    yield indented(line("  ", _parting(found, found.first, a, b)))
    if found.changes:
        yield indented(changes(found.changes, printer, width - 2))


def _parting(found: Divergence, first: StepPair, a: str, b: str) -> str:
    """The step at which they part and, for an edit, whose it is and what it sets."""
    sides = [(name, step) for name, step in ((a, first.a), (b, first.b)) if step]
    where = f"They part at step {' and '.join(dict.fromkeys(str(s.step) for _, s in sides))}"
    if found.reason == "length":
        return f"{where}, which only {sides[0][0]} has."
    if found.reason != "edit":
        return f"{where}."
    editors = " and ".join(name for name, _ in sides)
    paths = text.names(change.path for change in found.changes) or "no value"
    return f"{where}, where {editors} edited {paths}."


def _step(step: Step | None) -> str:
    return "" if step is None else f"{step.step:>2}  {_made_by(step)}"


def _made_by(step: Step) -> str:
    if step.source == "update":
        return "(edit)"
    return text.names(["(input)" if node == START else node for node in step.nodes]) or "(new run)"


def bisection(found: Bisection, printer: Printer, width: int) -> Iterator[RenderableType]:
    bad, checked = found.first_bad, text.count(found.checked, "checkpoint")
    skipped = f" {found.skipped:,} lacked a key that it reads, and count as good."
    if bad is None:
        yield line(("No state is bad.", "bold green"))
    else:
        yield line((f"The first bad state is at step {bad.step}, after {_made_by(bad)}.", "bold"))
        rows = terminal.table("", "", "")
        for label, colour, step in (
            ("last good", "green", found.last_good),
            ("first bad", "red", bad),
        ):
            if step is not None:
                rows.add_row(line((label, colour)), line((step.place, "yellow")), line(_step(step)))
        yield indented(rows)
    if found.changes:
        yield from ("", line(("What that step changed", "bold underline")))
        yield indented(changes(found.changes, printer, width - 2))
    yield ""
    yield line((f"The predicate judged {checked}.{skipped if found.skipped else ''}", "dim"))
    if found.pruned:
        yield line(("Earlier steps have been pruned, and may have been bad too.", "yellow"))
