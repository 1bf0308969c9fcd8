"""A backtest's progress and its report."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, get_args

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.text import Text

from forkpoint.cli import terminal, text
from forkpoint.cli.database import Database
from forkpoint.cli.terminal import line
from forkpoint.timeline import (
    BacktestGroup,
    BacktestReport,
    BacktestThread,
    BacktestTurn,
    TurnDifference,
    to_json,
)
from forkpoint.timeline.experiments.results import BacktestOutcome

_STYLES = {"same": "green", "fixed": "green", "changed": "yellow", "skipped": "dim"}
_COMPARED = {
    "state": "Compared actions and state.",
    "actions": "Compared actions: routes, tool calls, interrupts and errors.",
    "check": "Compared with --check.",
}
_STOPS = {"interrupted": "Interrupted", "max_tokens": "Stopped at --max-tokens"}
_MOST_GROUPS, _MOST_DETAIL_LINES, _LONGEST_LINE = 20, 12, 500


@contextmanager
def progress_bar() -> Iterator[Callable[[int, int], None] | None]:
    """On a terminal only."""
    if not sys.stderr.isatty():
        yield None
        return
    with Progress(
        *("Backtest", BarColumn(), MofNCompleteColumn(), "threads", TimeRemainingColumn()),
        console=terminal.console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def document(report: BacktestReport) -> dict[str, Any]:
    return {"passed": report.passed, "counts": report.counts, **to_json(report)}


def headline(difference: TurnDifference | BacktestGroup) -> str:
    return ", ".join(filter(None, [difference.node, difference.title]))


def failing_turns(thread: BacktestThread) -> list[BacktestTurn]:
    return [turn for turn in thread.turns if turn.difference and turn.outcome != "fixed"]


def shortfall(report: BacktestReport) -> str | None:
    """Why it does not pass, whatever its threads say."""
    if report.stopped:
        return f"{_STOPS[report.stopped]}, with {text.count(report.not_run, 'thread')} not run."
    if not report.threads:
        return "No thread was selected."
    return "No thread was run." if report.counts.keys() == {"skipped"} else None


def lines(
    report: BacktestReport, source: Database | None, saved: Database | None
) -> Iterator[Text]:
    """`source` is None for a folder."""
    threads = {thread.thread_id: thread for thread in report.threads}
    for group in report.groups[:_MOST_GROUPS]:
        yield from _group_lines(group)
        if command := _opening(threads[group.thread_ids[0]], group.example, source, saved):
            yield line("  ", (command, "cyan"))
        yield line()
    if others := report.groups[_MOST_GROUPS:]:
        yield line(f"And {text.count(len(others), 'smaller group')}, which --json lists.")
        yield line()
    if remarks := [*_later_failures(report), *_skipped(report)]:
        yield from (*remarks, line())
    if report.threads:
        yield from _totals(report)
    if problem := shortfall(report):
        yield line((problem, "bold yellow"))
    if saved:
        yield line("The trials are in ", saved.name, ".")
    elif report.groups:
        yield line(("To keep the trials, and open them with diff or ui, add --save FILE.", "dim"))


def group_heading(group: BacktestGroup) -> Text:
    size = text.count(len(group.thread_ids), "thread")
    return line((f"{size}: {headline(group)}", "bold"), " (", _outcome(group.outcome), ")")


def _group_lines(group: BacktestGroup) -> Iterator[Text]:
    example = group.example
    yield group_heading(group)
    yield line(("  For example ", "dim"), group.thread_ids[0], (f", turn {example.turn}", "dim"))
    detail = text.with_flags(example.difference.detail) if example.difference else ""
    rows = text.safe_lines(detail).split("\n") if detail else []
    for row in rows[:_MOST_DETAIL_LINES]:
        yield line("    ", text.shortened(row, _LONGEST_LINE))
    if rest := rows[_MOST_DETAIL_LINES:]:
        yield line((f"    and {text.count(len(rest), 'more line')}", "dim"))
    if group.outcome == "blocked":
        yield line(("    If that connection is harmless, name it with --allow-host.", "dim"))


def _opening(
    thread: BacktestThread, turn: BacktestTurn, source: Database | None, saved: Database | None
) -> str | None:
    if saved is None:
        return source.command("show", turn.place) if source else None
    # The next input's checkpoint has the state that this turn left.
    end = next((later.place for later in thread.turns if later.turn > turn.turn), thread.thread_id)
    return saved.command("diff", end, f"{thread.thread_id}@{turn.branch}")


def _later_failures(report: BacktestReport) -> Iterator[Text]:
    """The groups know only first differences, so they alone would not explain exit code 1."""
    fixed = (thread for thread in report.threads if thread.outcome == "fixed")
    if names := [thread.thread_id for thread in fixed if failing_turns(thread)]:
        yield line(("Fixed, but a later turn differs: ", "yellow"), text.names(names))


def _skipped(report: BacktestReport) -> Iterator[Text]:
    """Reasons may name their thread, which must not give each thread a line of its own."""
    counts = Counter[tuple[str, str]]()
    examples: dict[tuple[str, str], tuple[str, str]] = {}
    for thread in report.threads:
        name, turns = thread.thread_id, [t for t in thread.turns if t.outcome == "skipped"]
        is_whole = thread.outcome == "skipped"
        for reason in [thread.reason] if is_whole else [turn.reason for turn in turns]:
            key = "thread" if is_whole else "turn", (reason or "").replace(repr(name), "")
            counts[key] += 1
            examples.setdefault(key, (name, reason or ""))
    for key, number in counts.most_common(_MOST_GROUPS):
        name, reason = examples[key]
        said = text.one_line(text.with_flags(reason))
        yield line((f"{text.count(number, key[0])} skipped", "bold"), f", as in {name}: {said}")
    if len(counts) > _MOST_GROUPS:
        yield line(f"And {text.count(len(counts) - _MOST_GROUPS, 'more reason')}, in --json.")


def _totals(report: BacktestReport) -> Iterator[Text]:
    counts, before, after = report.counts, report.before, report.after
    outcomes = (name for name in get_args(BacktestOutcome) if name in counts)
    parts = line(", ").join(line(f"{counts[name]:,} ", _outcome(name)) for name in outcomes)
    size = text.count(len(report.threads), "thread")
    yield line((f"Tried {size}: ", "bold")) + parts + line(". ", _COMPARED[report.compared])
    yield line(
        f"Tokens: {before.tokens:,} before, {after.tokens:,} after, "
        f"{report.tokens_spent:,} really spent."
    )
    yield line(
        f"Time: {text.duration(before.seconds)} before, {text.duration(after.seconds)} after."
    )
    if report.noise is not None:
        yield line(f"Noise: the baseline differs too in {report.noise:,} of {size}.")


def _outcome(outcome: str) -> tuple[str, str]:
    return outcome, _STYLES.get(outcome, "red")
