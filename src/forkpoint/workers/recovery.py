"""Deciding, under the thread's lease, what is left to do of a run that may have begun before.

The evidence is in the thread itself, since only that is committed together with the run's work.
"""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

from forkpoint.codec import equal, freeze
from forkpoint.storage.reader import Point, ThreadReader
from forkpoint.storage.records import Checkpoint
from forkpoint.storage.session import Session
from forkpoint.storage.task_log import Asked, Failed
from forkpoint.workers import run_checkpoints
from forkpoint.workers.payloads import Submission
from forkpoint.workers.types import RunEnding

_OVERTAKEN = RunEnding(
    "failed",
    error="Another writer moved the thread on while this run was between workers. What the run "
    "had committed is in the thread's history, and was not applied again.",
)
_UNKNOWABLE = RunEnding(
    "failed",
    error="The thread was changed and pruned while this run was between workers, so whether its "
    "input was applied is unknown. Look at the thread, and submit the input again if it lacks it.",
)


class RecoveryAction(Enum):
    APPLY = "apply"
    """Invoke the graph with the submitted input."""
    CONTINUE = "continue"


class Stopped(NamedTuple):
    """The run finished or paused at this checkpoint, but its row was not updated."""

    point: Point
    is_head: bool


Plan = RecoveryAction | Stopped | RunEnding


def plan(session: Session, run_id: str, base: int, submission: Submission) -> Plan:
    """Plan an attempt. `base` is the thread's clock when the run first took the lease."""
    if session.clock == base or not session.head:
        return RecoveryAction.APPLY
    reader = session.reader()
    later = run_checkpoints.checkpoints_after(reader, base)
    if own := run_checkpoints.written_by(reader, run_id, later):
        return _from_point(session, reader.linked("", own[-1].tick), base)
    if _has_gaps(later, base):
        return _UNKNOWABLE
    if session.head <= base and session.summary.status != "running":
        # Continuing or answering can stop again within the step, which leaves no checkpoint.
        head = reader.linked("", session.head)
        if head.log.last_tick > base and _is_reflected(reader, head, submission):
            return _from_point(session, head, base)
    return RecoveryAction.APPLY  # An answer goes by id, so giving it again only continues its step.


def _from_point(session: Session, point: Point, base: int) -> Plan:
    is_head, status = point.checkpoint.tick == session.head, session.summary.status
    if is_head and status == "running":
        return RecoveryAction.CONTINUE
    if not point.checkpoint.tasks:
        return Stopped(point, is_head)
    events = [event for tick, event in point.log.entries if tick > base]
    for event in events:
        if (
            isinstance(event, Failed)
            and event.stage != "handled"
            and not point.log.is_done(event.task)
        ):
            text = f"{event.type.rpartition('.')[2]}: {event.message}".removesuffix(": ")
            return RunEnding("failed", None, text, event.traceback)
    if is_head or any(isinstance(event, Asked) for event in events):
        return Stopped(point, is_head)
    return _OVERTAKEN


def _has_gaps(later: list[Checkpoint], base: int) -> bool:
    """Whether a checkpoint that could have been the run's has been pruned."""
    ticks = {checkpoint.tick for checkpoint in later}
    return any(checkpoint.parent > base and checkpoint.parent not in ticks for checkpoint in later)


def _is_reflected(reader: ThreadReader, head: Point, submission: Submission) -> bool:
    """Whether all that the submission asks for is in the head's log."""
    if submission.input is not None or submission.goto:
        return False
    places = {question.id: place for place, question in head.log.every_question()}
    for id, answer in (submission.answers or {}).items():
        logged = head.log.answers.get(places[id]) if id in places else None
        if logged is None or logged.value is None:
            return False
        reader.values.fetch([logged.value])
        if not equal(reader.values.image(logged.value), freeze(answer, "the answer")):
            return False
    return True
