"""Why a run stops, and what its caller then sees."""

from __future__ import annotations

import warnings
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from forkpoint.constants import START
from forkpoint.engine.channels import Values, WriteFailure, try_writes
from forkpoint.engine.frame import Frame
from forkpoint.engine.loop.routes import all_writes, in_write_order
from forkpoint.engine.output import chunks
from forkpoint.engine.progress import TaskOutcome
from forkpoint.engine.recorder.in_place_edits import log_unfinished_step
from forkpoint.errors import (
    ForkpointWarning,
    GraphBubbleUp,
    GraphDrained,
    GraphRecursionError,
    ParentCommand,
    is_invalid_resume,
)
from forkpoint.storage.contract import Status
from forkpoint.storage.records import TaskKind
from forkpoint.storage.task_log import Stage
from forkpoint.types import Interrupt


class Ending(NamedTuple):
    """How a graph's steps came to an end."""

    status: Status | None
    """None leaves the thread's status as it is."""
    error: BaseException | None = None
    interrupts: Sequence[Interrupt] = ()
    node: str | None = None


def halt(frame: Frame, unreported: list[TaskOutcome]) -> Ending:
    """End at a step that some task did not finish."""
    position = frame.position
    if frame.recorder:
        log_unfinished_step(frame, unreported)
    if any(outcome.pause for outcome in unreported):
        # A pause comes before a subgraph's drain, after which the caller would just continue.
        for outcome in unreported:
            if isinstance(outcome.error, GraphDrained):
                outcome.error = None
    partial = None
    if not any(outcome.error for outcome in unreported):
        partial = _with_finished_work(frame, unreported)
    for outcome in sorted(unreported, key=lambda outcome: not outcome.is_done):
        if outcome.pause:
            frame.streams.release_held()
        if (outcome.is_done or outcome.pause or outcome.error) and not isinstance(
            outcome.error, GraphBubbleUp
        ):
            chunks.outcome(frame, outcome)
    frame.streams.release_held()
    # Real failures come before control flow, and the first one to happen is raised.
    failed = [outcome for outcome in unreported if outcome.error is not None]
    if first := min(failed, key=lambda o: isinstance(o.error, GraphBubbleUp), default=None):
        if isinstance(first.error, ParentCommand) and frame.caller:
            if len(failed) > 1:
                _warn_lost_commands([position.tasks[outcome.index].node for outcome in failed])
            position.links = {**position.links, **(first.links or {})}
            first.error.target = frame.caller.frame  # type: ignore[attr-defined]
            return Ending("done", first.error)
        is_drained = isinstance(first.error, GraphDrained)
        status = frame.run.request.drained_status if is_drained else "failed"
        if all(outcome.error and is_invalid_resume(outcome.error) for outcome in failed):
            status = "paused"  # The interrupt is still open.
        return Ending(status, first.error, node=position.tasks[first.index].node)
    _show(frame, partial)
    paused = [o for i in frame.start_order() if (o := frame.progress.outcomes[i]).pause]
    interrupts = [question for o in paused if o.pause for question in o.pause.args[0]]
    if not interrupts:  # However many subgraphs stopped at a breakpoint, it is one pause.
        chunks.pause(frame, ())
    return Ending("paused", None, interrupts, position.tasks[paused[0].index].node)


def _warn_lost_commands(nodes: list[str]) -> None:
    warnings.warn(
        f"Nodes {', '.join(map(repr, nodes))} each sent a Command to the parent graph in one step. "
        "Only the first is obeyed: send one Command that lists every goto.",
        ForkpointWarning,
        stacklevel=2,
    )


def end_without_running(frame: Frame) -> Ending:
    """End a run whose resume value is a repeat: nothing runs, and the caller sees the head."""
    if interrupts := frame.writer.open_interrupts():
        chunks.pause(frame, interrupts)
    _show(frame, _with_finished_work(frame, None))
    return Ending(None, None, interrupts)


def _with_finished_work(frame: Frame, unreported: list[TaskOutcome] | None) -> Values | None:
    """The state with the writes of the tasks that did finish, if that changes the output.

    Writes that conflict fail the step now, and not after someone has answered an interrupt.
    """
    done = in_write_order(frame, [o for o in frame.progress.outcomes.values() if o.is_done])
    writes = all_writes(done)
    try:
        channels, cleared = frame.blueprint.channels, frame.blueprint.ephemeral_keys
        values = try_writes(channels, frame.position.values, writes, cleared)
    except WriteFailure as failure:
        if unreported is not None:
            blame_writers(done, failure, "apply", unreported)
            if frame.recorder:
                frame.recorder.log.outcomes([outcome for outcome in done if outcome.error])
        return None
    return values if chunks.writes_output(frame, writes) else None


def _show(frame: Frame, partial: Values | None) -> None:
    """Make `partial` what the caller sees. Nothing is stored from it."""
    frame.has_output = True
    if partial is not None and frame.caller is None:
        frame.position.values = partial
        chunks.state(frame, hold=True)


def blame_writers(
    outcomes: list[TaskOutcome], failure: WriteFailure, stage: Stage, unreported: list[TaskOutcome]
) -> None:
    writers = [o for o in outcomes if any(key == failure.key for key, _ in o.writes or ())]
    for outcome in writers or outcomes:
        outcome.error, outcome.stage = failure.error, stage
    listed = set(unreported)
    unreported += [outcome for outcome in writers or outcomes if outcome not in listed]


def reason_to_stop(frame: Frame, ran: Sequence[Any]) -> Ending | None:
    """Whether to stop between two steps, after the tasks that `ran`."""
    options = frame.options
    after = options.interrupt_after
    if after and (_any_in(ran, after) or (ran and _handler_ran(frame, after))):
        chunks.pause(frame, ())
        return Ending("paused" if frame.position.tasks or frame.caller else "done")
    before = options.interrupt_before
    if before and not frame.progress.is_resumed and _any_in(frame.position.tasks, before):
        chunks.pause(frame, ())  # First, because the run that continues will pass it.
        return Ending("paused")
    if frame.position.step >= frame.last_step:
        error = GraphRecursionError(
            f"The run used its recursion_limit of {options.recursion_limit} steps without "
            "reaching the end. If the graph is not looping by mistake, continue it with "
            "invoke(None, config) or raise config['recursion_limit']."
        )
        try:
            raise error
        except GraphRecursionError:
            if frame.recorder:
                frame.recorder.log.step_failed(error)
        return Ending("failed", error)
    if not frame.position.tasks:
        return Ending("done")
    if (reason := options.control.drain_reason) is not None and _can_drain(frame):
        return Ending(frame.run.request.drained_status, GraphDrained(reason))
    if frame.caller and frame.is_stopping():
        return Ending("paused", GraphDrained("its caller stopped"))
    return None


def _handler_ran(frame: Frame, names: Container[str]) -> bool:
    handlers = frame.blueprint.handler_names
    return any(name in handlers and name in names for name in frame.position.last)


def _can_drain(frame: Frame) -> bool:
    """A subgraph that does not store each step runs to its end, and its parent stops instead."""
    return frame.caller is None or not (frame.recorder is None or frame.recorder.is_deferred)


def _any_in(tasks: Sequence[Any], names: Any) -> bool:
    return any(
        task.node in names and task.node != START and task.kind != TaskKind.HELD for task in tasks
    )
