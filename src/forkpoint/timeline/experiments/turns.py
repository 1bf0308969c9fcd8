"""Runs each turn of one thread again, and judges it against the original."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from forkpoint.engine.application import Application
from forkpoint.runtime import RunControl
from forkpoint.storage.reader import Point, ThreadReader
from forkpoint.timeline.experiments.comparison import TurnComparison, usage
from forkpoint.timeline.experiments.results import (
    BacktestOutcome,
    BacktestThread,
    BacktestTurn,
    TurnDifference,
)
from forkpoint.timeline.experiments.sandbox import Breakdown, Conditions, Sandbox, Trial, breakdown
from forkpoint.timeline.places import Place, address
from forkpoint.timeline.replay.branches import start_branch
from forkpoint.timeline.replay.recording import RecordedStep, root_steps
from forkpoint.timeline.replay.replayer import check_app
from forkpoint.timeline.replay.settings import run_context

Steps = list[RecordedStep]


class _Verdict(NamedTuple):
    outcome: BacktestOutcome
    difference: TurnDifference | None = None
    reason: str | None = None


@dataclass
class TurnRunner:
    app: Application
    baseline: Application | None
    conditions: Conditions
    compares_state: bool
    ignored: re.Pattern[str] | None
    check: Callable[[Any, Any], object] | None
    control: RunControl
    """Drained when the whole backtest stops."""
    on_tokens: Callable[[int], None]

    def thread(self, sandbox: Sandbox) -> BacktestThread | None:
        """None if the backtest stopped before the thread's last turn had run."""
        reader, turns = sandbox.original, []
        context = self.conditions.context(sandbox.thread_id)
        for number, steps in enumerate(_turns(root_steps(reader, 0, reader.root.head)), 1):
            if self.control.drain_requested:
                return None
            turn = self._turn(self.app, sandbox, steps, context, number, "backtest")
            if self.baseline is not None and turn.outcome != "skipped":
                old = self._turn(self.baseline, sandbox, steps, context, number, "baseline")
                turn = replace(turn, baseline=old.outcome)
            turns.append(turn)
        if self.control.drain_reason == "interrupted":
            return None
        tried = [turn for turn in turns if turn.outcome != "skipped"]
        if not tried:
            reason = turns[0].reason if turns else "Its inputs have been pruned."
            return BacktestThread(sandbox.thread_id, "skipped", tuple(turns), reason=reason)
        for turn in tried:
            if found := turn.difference:
                parts = tuple(turns), turn.turn, found.node, found
                return BacktestThread(sandbox.thread_id, turn.outcome, *parts)
        return BacktestThread(sandbox.thread_id, "same", tuple(turns))

    def _turn(
        self, app: Application, sandbox: Sandbox, old: Steps, context: Any, number: int, name: str
    ) -> BacktestTurn:
        reader, first, last = sandbox.original, old[0].point, old[-1].point
        place = Place(reader, first, None, last.checkpoint.tick)
        where = address(sandbox.thread_id, first.checkpoint)
        failure = breakdown(reader, last)
        if reason := _obstacle(app, sandbox, place, last, failure, context):
            return BacktestTurn(number, where, "skipped", reason=reason)
        check_app(app, place)
        trial = sandbox.trial(app, place, self.conditions, {"context": context})
        branch = trial.replayer.branch = start_branch(sandbox.saver, place, None, name, {}, app)
        while True:
            result, now = trial.run(), sandbox.reader()
            ours = now.root.branches[branch]
            new = root_steps(now, ours.id, ours.tip)
            is_at_breakpoint = result and result.status == "paused" and not result.questions
            if not (is_at_breakpoint and len(new) < len(old) and result and result.nodes):
                break
        reports = trial.replayer.tape.reports
        self.on_tokens(sum(call.tokens for call in reports if not call.reused))
        verdict = self._verdict(app, trial, now, old, new, failure)
        return BacktestTurn(number, where, *verdict, branch, usage(reader, old), usage(now, new))

    def _verdict(
        self,
        app: Application,
        trial: Trial,
        reader: ThreadReader,
        old: Steps,
        new: Steps,
        failed: Breakdown | None,
    ) -> _Verdict:
        tape, guard = trial.replayer.tape, trial.guard
        fails = breakdown(reader, new[-1].point)
        if guard.blocked:
            node = guard.node or (fails.node if fails else None)
            return _Verdict(
                "blocked", TurnDifference("connection", node, "a connection", guard.blocked)
            )
        comparison = TurnComparison(reader, app, self.compares_state, self.ignored)
        found = None if self.check else comparison.first_difference(old, new)
        if tape.missed and tape.had_failed and found is None:
            if failed and fails and failed.node == fails.node:
                return _Verdict("same")  # It makes the very call that failed.
            name = tape.missed.name
            reason = f"{name!r} has no recorded result. Give it a stub, or name it as live."
            return _Verdict("skipped", reason=reason)
        if fails and not tape.missed:
            if failed and (failed.node, failed.failed.type) == (fails.node, fails.failed.type):
                return _Verdict("changed", found) if found else _Verdict("same")
            error = TurnDifference("error", fails.node, fails.text.partition(":")[0], fails.text)
            return _Verdict("changed" if failed else "broken", error)
        is_past = tape.miss is None or (tape.miss.is_past_recording and len(new) >= len(old))
        if failed and is_past:
            title = f"no {failed.text.partition(':')[0]}"
            return _Verdict("fixed", TurnDifference("error", failed.node, title, failed.text))
        if tape.missed and found is None:
            title = f"unrecorded {tape.missed.kind} call {tape.missed.name}"
            detail = re.sub(r" The steps before it are on branch \S+", "", str(tape.miss), count=1)
            found = TurnDifference("unrecorded", tape.missed.node, title, detail)
        if self.check and found is None:
            snapshot = trial.replayer.app.snapshot
            was, now = (snapshot(reader, steps[-1].point, False).values for steps in (old, new))
            if not self.check(was, now):
                found = TurnDifference("check", None, "the check failed")
        return _Verdict("changed", found) if found else _Verdict("same")


def _turns(steps: Steps) -> list[Steps]:
    """A turn ends before the next input, or before an edit by hand, which no run repeats."""
    turns: list[Steps] = []
    is_open = False
    for step in steps:
        source = step.point.checkpoint.source
        if source == "input":
            turns.append([])
        is_open = source == "input" or (is_open and source != "update")
        if is_open:
            turns[-1].append(step)
    return [[*turn[:-1], turn[-1]._replace(after=None)] for turn in turns]


def _obstacle(
    app: Application,
    sandbox: Sandbox,
    place: Place,
    last: Point,
    failure: Breakdown | None,
    context: Any,
) -> str | None:
    """Why a turn cannot be judged."""
    if failure and failure.is_cancellation:
        return "The original run was cancelled."
    is_head = last.checkpoint.tick == sandbox.original.root.head
    if is_head and sandbox.copy.summary.status == "running":
        return "The original run has not finished."
    choice = run_context(place, context, app.classes)
    return choice.problem if choice.value is None else None
