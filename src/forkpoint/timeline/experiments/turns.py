"""Runs each turn of one thread again, and judges it against the original."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from forkpoint.engine.application import Application
from forkpoint.engine.recorder.stored_errors import error_summary
from forkpoint.errors import UnknownNodeError
from forkpoint.runtime import RunControl
from forkpoint.storage.reader import Point, ThreadReader
from forkpoint.storage.records import task_node
from forkpoint.storage.task_log import WHOLE_STEP, Finished, Suspended, Written
from forkpoint.timeline.experiments.comparison import TurnComparison, usage, without_forks
from forkpoint.timeline.experiments.results import (
    BacktestOutcome,
    BacktestThread,
    BacktestTurn,
    TurnDifference,
    Usage,
)
from forkpoint.timeline.experiments.sandbox import Breakdown, Conditions, Sandbox, Trial, breakdown
from forkpoint.timeline.places import Place, address
from forkpoint.timeline.replay.branches import start_branch
from forkpoint.timeline.replay.recording import RecordedStep, cache_hits, root_steps, with_subgraphs
from forkpoint.timeline.replay.replayer import check_app
from forkpoint.timeline.replay.settings import run_context

Steps = list[RecordedStep]

_WITH_DIGIT = re.compile(r"\b(?=[\w-]*\d)[\w-]+")
"""Addresses, ids and times, which may differ in the message of the same error."""
_NO_INPUT = 'It has no stored input: it was pruned, or ran with durability="exit".'


class _Run(NamedTuple):
    """The steps from an input or an edit by hand to the next. No trial repeats an edit."""

    steps: Steps
    stops_before_last: bool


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
        for number, runs in enumerate(_turns(root_steps(reader, 0, reader.root.head)), 1):
            if self.control.drain_requested:
                return None
            turn = self._turn(self.app, sandbox, runs, context, number, "backtest")
            if self.baseline is not None and turn.outcome != "skipped":
                old = self._turn(self.baseline, sandbox, runs, context, number, "baseline")
                turn = replace(turn, baseline=old.outcome)
            turns.append(turn)
        if self.control.drain_reason == "interrupted":
            return None
        tried = [turn for turn in turns if turn.outcome != "skipped"]
        if not tried:
            reason = turns[0].reason if turns else _NO_INPUT
            return BacktestThread(sandbox.thread_id, "skipped", tuple(turns), reason=reason)
        for turn in tried:
            if found := turn.difference:
                parts = tuple(turns), turn.turn, found.node, found
                return BacktestThread(sandbox.thread_id, turn.outcome, *parts)
        return BacktestThread(sandbox.thread_id, "same", tuple(turns))

    def _turn(
        self,
        app: Application,
        sandbox: Sandbox,
        runs: list[_Run],
        context: Any,
        number: int,
        name: str,
    ) -> BacktestTurn:
        parts = [self._run(app, sandbox, run, context, number, name) for run in runs]
        return replace(
            min(parts, key=lambda part: (part.difference is None, part.outcome != "skipped")),
            before=sum((part.before for part in parts), Usage()),
            after=sum((part.after for part in parts), Usage()),
        )

    def _run(
        self, app: Application, sandbox: Sandbox, run: _Run, context: Any, number: int, name: str
    ) -> BacktestTurn:
        old = run.steps
        reader, first, last = sandbox.original, old[0].point, old[-1].point
        place = Place(reader, first, None, last.checkpoint.tick)
        where = address(sandbox.thread_id, first.checkpoint)
        failure = breakdown(reader, last)
        if reason := _obstacle(app, sandbox, place, last, failure, context):
            return BacktestTurn(number, where, "skipped", reason=reason)
        try:
            check_app(app, place)
        except UnknownNodeError as error:
            gone = TurnDifference("error", None, "UnknownNodeError", str(error))
            return BacktestTurn(number, where, "broken", gone)
        trial = sandbox.trial(app, place, self.conditions, {"context": context})
        branch = trial.replayer.branch = start_branch(sandbox.saver, place, None, name, {}, app)
        if run.stops_before_last:  # Such as at a breakpoint that was given to `invoke`.
            pending = map(task_node, last.checkpoint.tasks)
            trial.replayer.until = next((node for node in pending if node in app.nodes), None)
        length = len(without_forks(old))
        for _ in [first, *with_subgraphs(reader, old)]:  # There is at most one breakpoint a step.
            result, now = trial.run(), sandbox.reader()
            ours = now.root.branches[branch]
            new = root_steps(now, ours.id, ours.tip)
            is_at_breakpoint = result and result.status == "paused" and not result.questions
            if not (is_at_breakpoint and len(without_forks(new)) < length):
                break
        if run.stops_before_last and is_at_breakpoint:
            failure = None  # What stopped the original there, such as its step limit, was no node.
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
        if found is None and (verdict := _verdict_on_miss(trial, reader, old, new, failed, fails)):
            return verdict
        if fails and not tape.miss:
            if failed and (failed.node, failed.failed.type) == (fails.node, fails.failed.type):
                texts = {_WITH_DIGIT.sub("", one.text) for one in (failed, fails)}
                if found is None and len(texts) > 1 and self.compares_state and not self.check:
                    detail = f"{failed.text} → {fails.text}"
                    found = TurnDifference("error", fails.node, "another error message", detail)
                return _Verdict("changed", found) if found else _Verdict("same")
            raised = TurnDifference("error", fails.node, fails.text.partition(":")[0], fails.text)
            return _Verdict("changed" if failed else "broken", raised)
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
            try:
                if not self.check(was, now):
                    found = TurnDifference("check", None, "the check failed")
            except Exception as error:
                found = TurnDifference("check", None, "the check raised", error_summary(error))
        return _Verdict("changed", found) if found else _Verdict("same")


def _verdict_on_miss(
    trial: Trial,
    reader: ThreadReader,
    old: Steps,
    new: Steps,
    failed: Breakdown | None,
    fails: Breakdown | None,
) -> _Verdict | None:
    """The verdict if the trial stopped at a call that the original could not have recorded.

    `failed` is the original's failure, and `fails` the trial's.
    """
    tape = trial.replayer.tape
    missed = tape.missed
    asks_alike = len(old[-1].point.log.answers) == len(new[-1].point.log.answers)
    if missed and asks_alike and _waits_in(reader, old[-1], missed.key):
        return _Verdict("same")  # It makes the very call that still waits for its answer.
    if tape.miss:
        if missed is None:
            return _Verdict("skipped", reason=str(tape.miss).partition(" The steps before")[0])
        if missed.node in cache_hits(reader, old) and not tape.had_failed:
            reason = (
                f"Node {missed.node!r} took a result from the node cache, so it has no "
                f"recorded calls. Let {missed.name!r} run."
            )
            return _Verdict("skipped", reason=reason)
        if _was_unobserved(reader, old, missed.node):
            reason = (
                f"The calls of node {missed.node!r} were not recorded. Use attach() for "
                f"new threads, or let {missed.name!r} run."
            )
            return _Verdict("skipped", reason=reason)
    if missed and tape.had_failed:
        if failed and fails and failed.node == fails.node:
            return _Verdict("same")  # It makes the very call that failed.
        reason = f"{missed.name!r} has no recorded result. Give it a stub, or name it as live."
        return _Verdict("skipped", reason=reason)
    return None


def _turns(steps: Steps) -> list[list[_Run]]:
    turns: list[list[_Run]] = []
    current: Steps = []
    starts_next = False

    def close(is_cut: bool = False) -> None:
        if not current:
            return
        log = current[-1].point.log
        has_run = bool(log.ran_since(0) or log.calls()) and not is_cut
        if has_run or len(without_forks(current)) > 1:
            turns[-1].append(_Run([*current[:-1], current[-1]._replace(after=None)], not has_run))
        current.clear()

    for step in steps:
        source = step.point.checkpoint.source
        # LangGraph logs the update of a Command with the step that it resumes.
        has_update = any(written.is_update for written in step.point.log.written())
        if source in ("input", "update"):
            close()
        elif not (current or starts_next):
            continue
        elif has_update:
            current.append(step)
            close(is_cut=True)
        if source == "input" or not turns:
            turns.append([])
        # A trial would run the finished tasks again, with an edit that they never saw.
        starts_next = _was_half_done(step.point) and (has_update or source == "update")
        if not starts_next:
            current.append(step)
    close()
    return [runs for runs in turns if runs]


def _was_half_done(point: Point) -> bool:
    """Whether one of its tasks had finished when the state was edited."""
    checkpoint, log = point
    edits = (tick for tick, event in log.entries if isinstance(event, Written) and event.is_update)
    edited = next(edits, 0)
    return any(
        tick < edited
        or (checkpoint.source == "update" and 0 < event.started < checkpoint.created_at)
        for tick, event in log.entries
        if isinstance(event, Finished)
    )


def _waits_in(reader: ThreadReader, last: RecordedStep, key: bytes | None) -> bool:
    logs = (step.point.log for step in with_subgraphs(reader, [last]))
    return any(isinstance(e, Suspended) and e.key == key for log in logs for _, e in log.entries)


def _was_unobserved(reader: ThreadReader, steps: Steps, node: str) -> bool:
    """Whether a node ran unrecorded: imported, or seen only by a saver, so without timing."""
    ended = (
        event
        for (checkpoint, log), _ in with_subgraphs(reader, steps)
        for task, event in (log.finished | log.failed).items()
        if task != WHOLE_STEP and task_node(checkpoint.tasks[task]) == node
    )
    # Nor is a task logged that a Command's goto starts on a finished thread of LangGraph's.
    has_goto = any(log.written() and not checkpoint.tasks for (checkpoint, log), _ in steps)
    return has_goto or any(not event.duration for event in ended)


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
