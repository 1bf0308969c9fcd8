"""One step: run the pending tasks, apply their writes, and plan the next."""

from __future__ import annotations

import time
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from forkpoint.constants import START
from forkpoint.engine.channels import Values, WriteFailure, apply_writes, try_writes
from forkpoint.engine.driver.effects import Program
from forkpoint.engine.driver.parallel import Crew, Job
from forkpoint.engine.frame import Frame, Outcome, Position, Progress, Scope
from forkpoint.engine.loop.routes import Plan, all_writes, in_write_order
from forkpoint.engine.loop.task import execute, task_input
from forkpoint.engine.output import chunks
from forkpoint.engine.recorder.in_place_edits import (
    before_reducers,
    is_outdated,
    log_outcomes,
    log_unfinished_step,
    warn_rerun,
)
from forkpoint.errors import (
    ForkpointError,
    ForkpointWarning,
    GraphBubbleUp,
    GraphDrained,
    ParentCommand,
    is_invalid_resume,
)
from forkpoint.storage.contract import Status
from forkpoint.storage.records import Kind
from forkpoint.storage.task_log import Stage
from forkpoint.types import Interrupt


def run_tasks(frame: Frame) -> Program[list[Outcome]]:
    """Run what is unfinished. Return, in order of ending, the outcomes not yet reported."""
    outcomes, pending = frame.progress.outcomes, []
    for index in frame.start_order():
        task, outcome = frame.position.tasks[index], outcomes.get(index)
        if task.kind == Kind.HELD:
            outcomes[index] = Outcome.held(index, task)
        elif outcome is None:
            outcome = outcomes[index] = Outcome(index)
            pending.append(outcome)
        elif outcome.is_done:
            chunks.outcome(frame, outcome, cached=True)
        else:
            pending.append(outcome)
    if frame.streams.modes:
        _announce(frame)
        if frame.position.tasks[0].node != START:
            yield from flush(frame)
    unreported = yield from _run_pending(frame, pending)
    progress = frame.progress
    while (
        progress.generation
        and len(outcomes) > 1
        and frame.recorder
        and all(outcome.is_done for outcome in unreported)
    ):
        # A retry has replaced the state. One at a time, so that each one's edits are its own.
        log_outcomes(frame.recorder, unreported)
        if not (old := next((o for o in progress.withheld if is_outdated(frame, o)), None)):
            break
        warn_rerun(frame, [old])
        progress.withheld.remove(old)
        again = outcomes[old.index] = Outcome(old.index)
        unreported = [o for o in unreported if o is not old]
        unreported += yield from _run_pending(frame, [again])
    return unreported


def _run_pending(frame: Frame, pending: list[Outcome]) -> Program[list[Outcome]]:
    inline = not frame.streams.live and frame.options.step_timeout is None
    if len(pending) == 1 and (inline or _is_bare_input(frame)):
        yield from execute(frame, pending[0])
        if len(frame.position.tasks) > 1 and frame.recorder:
            frame.recorder.log.freeze(pending)
        return pending
    return (yield from _run_together(frame, pending))


def flush(frame: Frame) -> Program[None]:
    return frame.streams.flush(None if frame.caller else frame.run.lease)


def _is_bare_input(frame: Frame) -> bool:
    return frame.position.tasks[0].node == START and not frame.blueprint.nodes[START].routers


def runs_user_code(frame: Frame) -> bool:
    return len(frame.position.tasks) > 1 or not _is_bare_input(frame)


def _announce(frame: Frame) -> None:
    for index in frame.start_order() if chunks.wants_tasks(frame) else ():
        task = frame.position.tasks[index]
        if task.node != START and task.kind != Kind.HELD:
            node, given = frame.blueprint.nodes[task.node], None
            with suppress(Exception):  # An invalid state is the task's failure, a moment later.
                given = task_input(frame, task, node.view)
            chunks.task_started(Scope(frame, index, node), given)


def _run_together(frame: Frame, pending: Sequence[Outcome]) -> Program[list[Outcome]]:
    jobs = []
    for outcome in pending:
        action = frame.blueprint.nodes[frame.position.tasks[outcome.index].node].action
        jobs.append(Job(execute(frame, outcome), bool(action and action.coroutine)))
    crew = Crew(jobs, frame.options.max_concurrency, frame.run.thread_calls)
    if frame.streams.own:
        frame.streams.own.wake = crew.wake
    unreported: list[Outcome] = []
    try:
        yield crew.start()
        yield from _supervise(frame, crew, unreported)
    except BaseException as error:
        # Sync code cannot be stopped. Wait for it and keep its result, unless time is the issue.
        frame.stopping = True
        cancelled = yield from crew.wind_down(0.1 if isinstance(error, TimeoutError) else None)
        if frame.recorder:
            with suppress(ForkpointError):
                if isinstance(error, KeyboardInterrupt):
                    frame.recorder.state.forget_live_values()
                log_unfinished_step(frame.recorder, [o for o in pending if o.is_done or o.pause])
        if cancelled:
            raise cancelled from None
        raise
    return unreported


def _supervise(frame: Frame, crew: Crew[Outcome], unreported: list[Outcome]) -> Program[None]:
    limit, recorder = frame.options.step_timeout, frame.recorder
    deadline = None if limit is None else time.monotonic() + limit
    while True:
        yield crew.wait(None if deadline is None else max(0, deadline - time.monotonic()))
        idle = crew.is_idle
        ended = crew.take()
        unreported += ended
        if crew.escaped:
            raise crew.escaped
        if recorder and len(frame.position.tasks) > 1:
            recorder.log.freeze(ended)
        if idle:
            return  # The last results go out in one commit with the checkpoint.
        if deadline is not None and time.monotonic() >= deadline:
            running = [o for o in frame.progress.outcomes.values() if not o.duration]
            names = ", ".join(sorted({repr(frame.position.tasks[o.index].node) for o in running}))
            step = frame.position.step + 1
            raise TimeoutError(
                f"Step {step} passed its step_timeout of {limit:g} s, running {names}."
            )
        if any(outcome.error for outcome in ended):
            crew.stop(everything=False)
        if len(frame.position.tasks) > 1 and (done := [o for o in ended if o.is_done]):
            unreported[:] = [outcome for outcome in unreported if not outcome.is_done]
            if recorder:
                log_outcomes(recorder, done)
                yield from frame.run.save()
            for outcome in done:
                chunks.outcome(frame, outcome)
        yield from flush(frame)


def blame_writers(
    outcomes: list[Outcome], failure: WriteFailure, stage: Stage, unreported: list[Outcome]
) -> None:
    writers = [o for o in outcomes if any(key == failure.key for key, _ in o.writes or ())]
    for outcome in writers or outcomes:
        outcome.error, outcome.stage = failure.error, stage
    listed = set(unreported)
    unreported += [outcome for outcome in writers or outcomes if outcome not in listed]


def advance(frame: Frame, unreported: list[Outcome]) -> bool:
    """Move on to the next checkpoint. On a failure, leave it in the outcomes and return False."""
    outcomes = list(frame.progress.outcomes.values())
    alone = len(outcomes) == 1
    if alone:
        writes = outcomes[0].writes or []
    else:
        outcomes = in_write_order(frame, outcomes)
        writes = all_writes(outcomes)
    plan, links = Plan(frame), frame.position.links
    for outcome in outcomes:
        plan.follow(frame.position.tasks[outcome.index].node, outcome)
        if outcome.links:
            links = {**links, **outcome.links}
    tasks, recorder = plan.tasks(), frame.recorder
    stage: Stage = "apply"
    try:
        values = outcomes[0].applied if alone else None
        if values is None:
            before_reducers(frame, unreported, writes)
            if not all(outcome.is_done for outcome in unreported):
                return False  # A result cannot be stored.
            values = apply_writes(frame.blueprint.channels, frame.position.values, writes)
        stage = "node"  # What cannot be stored has to be computed again.
        draft = recorder and recorder.draft(values, tasks, unreported)
    except WriteFailure as failure:
        blame_writers(outcomes, failure, stage, unreported)
        return False

    if frame.streams.modes:
        frame.streams.release_held()
        for outcome in unreported:
            chunks.outcome(frame, outcome)
    old, unlogged = frame.position, unreported
    if frame.progress.withheld:
        unlogged = list(dict.fromkeys(frame.progress.withheld + unreported))
    if alone:
        last = [outcomes[0].handler or old.tasks[0].node]
    else:
        last = sorted({o.handler or old.tasks[o.index].node for o in outcomes})
    frame.position = Position(
        values,
        old.nonce,
        old.step + 1,
        "loop",
        tasks,
        last,
        plan.joins,
        plan.deferred,
        links,
        old.slot + 1,
    )
    frame.progress, frame.resuming = Progress(), False
    if frame.caller is None:
        frame.run.questions.end_step()
    else:
        frame.caller.show_activity()
    if recorder and draft:
        recorder.checkpoint(draft, unlogged)
    if frame.streams.modes or not frame.has_output:
        if chunks.writes_output(frame, writes):
            chunks.state(frame)
        chunks.checkpoint(frame)
    return True


class Ending(NamedTuple):
    status: Status | None
    """None leaves the thread's status as it is."""
    error: BaseException | None = None
    interrupts: Sequence[Interrupt] = ()
    node: str | None = None


def halt(frame: Frame, unreported: list[Outcome]) -> Ending:
    """End at a step that some task did not finish."""
    if frame.recorder:
        log_unfinished_step(frame.recorder, unreported)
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
                _warn_lost_commands(
                    [frame.position.tasks[outcome.index].node for outcome in failed]
                )
            frame.position.links = {**frame.position.links, **(first.links or {})}
            first.error.target = frame.caller.frame  # type: ignore[attr-defined]
            return Ending("done", first.error)
        status = frame.run.drained_status if isinstance(first.error, GraphDrained) else "failed"
        if all(outcome.error and is_invalid_resume(outcome.error) for outcome in failed):
            status = "paused"  # The question is still open.
        return Ending(status, first.error, node=frame.position.tasks[first.index].node)
    _show(frame, partial)
    paused = [o for i in frame.start_order() if (o := frame.progress.outcomes[i]).pause]
    interrupts = [question for o in paused if o.pause for question in o.pause.args[0]]
    if not interrupts:  # However many subgraphs stopped at a breakpoint, it is one pause.
        chunks.pause(frame, ())
    return Ending("paused", None, interrupts, frame.position.tasks[paused[0].index].node)


def _warn_lost_commands(nodes: list[str]) -> None:
    warnings.warn(
        f"Nodes {', '.join(map(repr, nodes))} each sent a Command to the parent graph in one step. "
        "Only the first is obeyed: send one Command that lists every goto.",
        ForkpointWarning,
        stacklevel=2,
    )


def as_it_stands(frame: Frame) -> Ending:
    """For a repeated answer: nothing runs, and the caller sees where the thread is."""
    assert frame.recorder is not None
    interrupts = frame.recorder.open_interrupts()
    if interrupts:
        chunks.pause(frame, interrupts)
    _show(frame, _with_finished_work(frame, None))
    return Ending(None, None, interrupts)


def _with_finished_work(frame: Frame, unreported: list[Outcome] | None) -> Values | None:
    """The state with the writes of the tasks that did finish, if that changes the output.

    Writes that conflict fail the step now, before anyone answers a question in vain.
    """
    done = in_write_order(frame, [o for o in frame.progress.outcomes.values() if o.is_done])
    writes = all_writes(done)
    try:
        values = try_writes(frame.blueprint.channels, frame.position.values, writes)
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
