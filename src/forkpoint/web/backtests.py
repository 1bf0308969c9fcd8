"""The report in the database of a saved backtest, and each turn beside its trial."""

from __future__ import annotations

from dataclasses import dataclass, replace

from pydantic import TypeAdapter, ValidationError

from forkpoint.codec import thaw
from forkpoint.constants import START
from forkpoint.errors import UnknownThreadError
from forkpoint.timeline import Failure
from forkpoint.timeline.experiments.backtest import REPORT_THREAD
from forkpoint.timeline.experiments.results import (
    BacktestReport,
    BacktestThread,
    BacktestTurn,
    Usage,
)
from forkpoint.timeline.places import address, within
from forkpoint.timeline.queries.show import Contents
from forkpoint.timeline.queries.task_activity import step_error
from forkpoint.web.schemas import RequestError, Value
from forkpoint.web.values import tree
from forkpoint.web.views import Reader
from forkpoint.web.waterfall import steps_between, turn_bounds

PAGE = 50
_MOST_TASKS, _VALUES_PER_TASK = 40, 40
_REPORT = TypeAdapter(BacktestReport)


@dataclass(frozen=True)
class GroupSummary:
    outcome: str
    node: str | None
    title: str
    threads: int


@dataclass(frozen=True)
class BacktestSummary:
    """A `BacktestReport` without its threads."""

    counts: dict[str, int]
    groups: tuple[GroupSummary, ...]
    compared: str
    before: Usage
    after: Usage
    tokens_spent: int
    noise: int | None
    stopped: str | None
    not_run: int


@dataclass(frozen=True)
class BacktestPage:
    threads: tuple[BacktestThread, ...]
    """Without their turns."""
    total: int


@dataclass(frozen=True)
class TaskResult:
    place: str
    node: str
    result: Value | None
    """In the section "tasks". None if it wrote nothing."""


@dataclass(frozen=True)
class TurnSide:
    tasks: tuple[TaskResult, ...]
    more: bool
    end: str
    """The turn's last checkpoint."""
    error: Failure | None


@dataclass(frozen=True)
class TurnPair:
    thread: BacktestThread
    turn: BacktestTurn | None
    old: TurnSide | None = None
    new: TurnSide | None = None


class SavedBacktest:
    """Reads the report once, unless another takes its place."""

    def __init__(self) -> None:
        self._known: tuple[str, BacktestReport | None] = "", None

    def report(self, reader: Reader) -> BacktestReport | None:
        if not reader.has_thread(REPORT_THREAD):
            return None
        place = reader.locate(REPORT_THREAD)
        name, report = self._known
        if name != place.point.checkpoint.id:
            state = thaw(Contents(place).section("state"), None)
            try:
                report = _REPORT.validate_python(next(iter(state.values()), None))
            except ValidationError:  # It is a user's own thread of that name.
                report = None
            self._known = place.point.checkpoint.id, report
        return report

    def require(self, reader: Reader) -> BacktestReport:
        if (report := self.report(reader)) is None:
            raise RequestError(
                404, "This database holds no backtest. Make one with: forkpoint backtest --save"
            )
        return report


def summary(report: BacktestReport) -> BacktestSummary:
    groups = (GroupSummary(g.outcome, g.node, g.title, len(g.thread_ids)) for g in report.groups)
    return BacktestSummary(
        *(report.counts, tuple(groups), report.compared, report.before, report.after),
        *(report.tokens_spent, report.noise, report.stopped, report.not_run),
    )


def thread_page(
    report: BacktestReport, group: int | None, search: str, offset: int
) -> BacktestPage:
    if group is not None and group > len(report.groups):
        raise RequestError(404, f"This backtest has no group {group}.", "group")
    members = None if group is None else set(report.groups[group - 1].thread_ids)
    found = [
        thread
        for thread in report.threads
        if (members is None or thread.thread_id in members)
        and search.casefold() in f"{thread.thread_id}\n{thread.outcome}".casefold()
    ]
    page = (replace(thread, turns=()) for thread in found[offset : offset + PAGE])
    return BacktestPage(tuple(page), len(found))


def turn_pair(reader: Reader, report: BacktestReport, name: str, number: int | None) -> TurnPair:
    thread = next((each for each in report.threads if each.thread_id == name), None)
    if thread is None:
        raise UnknownThreadError(f"Thread {name!r} was not part of this backtest.")
    turn = next((t for t in thread.turns if t.turn == (number or thread.turn or 1)), None)
    if turn is None and number:
        raise RequestError(404, f"Thread {name!r} has no turn {number}.", "turn")
    if turn is None:
        return TurnPair(thread, None)
    trial = f"{name}@{turn.branch}:{turn.place.rpartition('@')[2]}"
    new = _side(reader, within(name, trial)) if turn.branch else None
    return TurnPair(thread, turn, _side(reader, within(name, turn.place)), new)


def _side(reader: Reader, start: str) -> TurnSide:
    place, line = reader.locate(start), reader.line(start)
    first, stop = turn_bounds(place, line)[:2]
    tasks: list[TaskResult] = []
    for point, _ in steps_between(place, line, first, min(stop, first + _MOST_TASKS)):
        where = address(place.thread_id, point.checkpoint)
        for at, task in enumerate(Contents(place._replace(point=point)).section("tasks")):
            if len(tasks) <= _MOST_TASKS and (task["result"] is not None or task["node"] == START):
                written = task["result"] and tree(
                    task["result"], (at, "result"), 0, _VALUES_PER_TASK
                )
                tasks.append(TaskResult(where, task["node"], written or None))
    end = reader.locate(within(place.thread_id, f"{place.thread_id}@{line.refs[stop - 1]}")).point
    more = len(tasks) > _MOST_TASKS or stop - first > _MOST_TASKS
    where = address(place.thread_id, end.checkpoint)
    return TurnSide(tuple(tasks[:_MOST_TASKS]), more, where, step_error(end))
