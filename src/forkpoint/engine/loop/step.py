"""A step, top to bottom: run its tasks, apply their writes, plan the next tasks, and commit."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter

from forkpoint.constants import START
from forkpoint.engine.blueprint import PendingTask
from forkpoint.engine.channels import Values, WriteFailure, apply_writes
from forkpoint.engine.driver.effects import Program
from forkpoint.engine.driver.parallel import Job, JobPool
from forkpoint.engine.frame import Frame, Scope
from forkpoint.engine.loop.routes import Plan, all_writes, in_write_order
from forkpoint.engine.loop.stop import Ending, blame_writers, halt, reason_to_stop
from forkpoint.engine.loop.task import execute, handler_scope, task_input
from forkpoint.engine.node_cache import withdraw_rejected
from forkpoint.engine.output import chunks
from forkpoint.engine.progress import Position, StepProgress, TaskOutcome
from forkpoint.engine.recorder.in_place_edits import (
    before_reducers,
    is_outdated,
    log_outcomes,
    log_unfinished_step,
    warn_rerun,
)
from forkpoint.errors import ForkpointError, GraphDrained, is_invalid_resume
from forkpoint.storage.records import TaskKind
from forkpoint.storage.task_log import Stage

_is_done = attrgetter("is_done")


def run_steps(frame: Frame) -> Program[Ending]:
    ending = reason_to_stop(frame, ())
    # The input checkpoint can share a commit with the next, if no code runs in between.
    if ending is None and (len(frame.position.tasks) > 1 or not _is_bare_input(frame)):
        ending = yield from _commit(frame)
    while ending is None:
        ending = yield from _step(frame)
    return ending


def _step(frame: Frame) -> Program[Ending | None]:
    tasks = frame.position.tasks
    if frame.caller is None and (on_step := frame.run.request.on_step):
        on_step(frame.position.step + 1)
    ended = yield from _run_tasks(frame)
    if not (all(map(_is_done, ended)) and _advance(frame, ended)):
        yield from withdraw_rejected(ended)
        return halt(frame, ended)
    # The last step's commit is made as the run ends, so that it also releases the lease.
    return reason_to_stop(frame, tasks) or (yield from _commit(frame))


def _run_tasks(frame: Frame) -> Program[list[TaskOutcome]]:
    """Run what is unfinished. Return, in order of ending, the outcomes not yet reported."""
    outcomes, pending = frame.progress.outcomes, []
    for index in frame.start_order():
        task, outcome = frame.position.tasks[index], outcomes.get(index)
        if task.kind == TaskKind.HELD:
            outcomes[index] = TaskOutcome.held(index, task)
        elif outcome is None:
            outcome = outcomes[index] = TaskOutcome(index)
            pending.append(outcome)
        elif outcome.is_done:
            chunks.outcome(frame, outcome, cached=True)
        else:
            pending.append(outcome)
    if frame.streams.modes:
        _emit_task_starts(frame)
        if frame.position.tasks[0].node != START:
            yield from _flush(frame)
    unreported = yield from _run_pending(frame, pending)
    progress = frame.progress
    while (
        progress.generation
        and len(outcomes) > 1
        and frame.recorder
        and all(outcome.is_done for outcome in unreported)
    ):
        # A retry has replaced the state, so finished tasks lost their in-place edits. Run them
        # again one at a time, so that each edit has a known author.
        log_outcomes(frame, unreported)
        if not (old := next((o for o in progress.withheld if is_outdated(frame, o)), None)):
            break
        warn_rerun(frame, [old])
        progress.withheld.remove(old)
        again = outcomes[old.index] = TaskOutcome(old.index)
        unreported = [o for o in unreported if o is not old]
        unreported += yield from _run_pending(frame, [again])
    return unreported


def _run_pending(frame: Frame, pending: list[TaskOutcome]) -> Program[list[TaskOutcome]]:
    inline = not frame.streams.live and frame.options.step_timeout is None
    if len(pending) == 1 and (inline or _is_bare_input(frame)):
        yield from execute(frame, pending[0])
        if len(frame.position.tasks) > 1 and frame.recorder:
            frame.recorder.log.freeze(pending)
        return pending
    return (yield from _run_together(frame, pending))


def _flush(frame: Frame) -> Program[None]:
    return frame.streams.flush(None if frame.caller else frame.run.lease)


def _is_bare_input(frame: Frame) -> bool:
    return frame.position.tasks[0].node == START and not frame.blueprint.nodes[START].routers


def _emit_task_starts(frame: Frame) -> None:
    for index in frame.start_order() if chunks.wants_tasks(frame) else ():
        task = frame.position.tasks[index]
        if task.node != START and task.kind != TaskKind.HELD:
            node, given = frame.blueprint.nodes[task.node], None
            with suppress(Exception):  # An invalid state is the task's failure, a moment later.
                given = task_input(frame, task, node.view)
            chunks.task_started(Scope(frame, index, node), given)
            if node.handler and index in frame.progress.handled:
                chunks.task_started(handler_scope(frame, index, node), given)


def _run_together(frame: Frame, pending: Sequence[TaskOutcome]) -> Program[list[TaskOutcome]]:
    jobs = []
    for outcome in pending:
        action = frame.blueprint.nodes[frame.position.tasks[outcome.index].node].action
        jobs.append(Job(execute(frame, outcome), bool(action and action.coroutine)))
    pool = JobPool(jobs, frame.options.max_concurrency, frame.run.thread_calls)
    if frame.streams.own:
        frame.streams.own.wake = pool.wake
    unreported: list[TaskOutcome] = []
    try:
        yield pool.start()
        yield from _supervise(frame, pool, unreported)
    except BaseException as error:
        # Sync code cannot be stopped. Wait for it and keep its result, except on a timeout.
        frame.stopping = True
        cancelled = yield from pool.wind_down(0.1 if isinstance(error, TimeoutError) else None)
        if frame.recorder:
            with suppress(ForkpointError):
                if isinstance(error, KeyboardInterrupt):
                    frame.recorder.state.forget_live_values()
                log_unfinished_step(frame, [o for o in pending if o.is_done or o.pause])
        if cancelled:
            raise cancelled from None
        raise
    return unreported


def _supervise(
    frame: Frame, pool: JobPool[TaskOutcome], unreported: list[TaskOutcome]
) -> Program[None]:
    limit, recorder = frame.options.step_timeout, frame.recorder
    deadline = None if limit is None else time.monotonic() + limit
    while True:
        yield pool.wait(None if deadline is None else max(0, deadline - time.monotonic()))
        idle = pool.is_idle
        ended = pool.take()
        unreported += ended
        if pool.escaped:
            raise pool.escaped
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
        if any(outcome.error and _stops_siblings(outcome.error) for outcome in ended):
            pool.stop(everything=False)
        if len(frame.position.tasks) > 1 and (done := [o for o in ended if o.is_done]):
            unreported[:] = [outcome for outcome in unreported if not outcome.is_done]
            if recorder:
                log_outcomes(frame, done)
                yield from frame.run.save()
            for outcome in done:
                chunks.outcome(frame, outcome)
        yield from _flush(frame)


def _stops_siblings(error: BaseException) -> bool:
    """A task that was answered together with an invalid answer must not be cut off midway."""
    return not (is_invalid_resume(error) or isinstance(error, GraphDrained))


def _advance(frame: Frame, unreported: list[TaskOutcome]) -> bool:
    """Apply the writes, plan the next tasks and stage the checkpoint.

    On a failure, leave it in the outcomes and return False.
    """
    outcomes = list(frame.progress.outcomes.values())
    alone = len(outcomes) == 1
    outcomes = outcomes if alone else in_write_order(frame, outcomes)
    writes = (outcomes[0].writes or []) if alone else all_writes(outcomes)
    plan = Plan(frame)
    for outcome in outcomes:
        plan.follow(frame.position.tasks[outcome.index].node, outcome)
    tasks, recorder, cleared = plan.tasks(), frame.recorder, frame.blueprint.ephemeral_keys
    stage: Stage = "apply"
    try:
        values = outcomes[0].applied if alone else None
        if values is None:
            before_reducers(frame, unreported, writes)
            if not all(outcome.is_done for outcome in unreported):
                return False  # A result cannot be stored.
            values = apply_writes(frame.blueprint.channels, frame.position.values, writes, cleared)
        stage = "node"  # What cannot be stored has to be computed again.
        draft = recorder and recorder.draft(values, tasks, unreported, writes)
    except WriteFailure as failure:
        blame_writers(outcomes, failure, stage, unreported)
        return False

    if frame.streams.modes:
        chunks.outcomes(frame, unreported)
    unlogged = unreported
    if frame.progress.withheld:
        unlogged = list(dict.fromkeys(frame.progress.withheld + unreported))
    _move_on(frame, outcomes, values, tasks, plan)
    if recorder and draft:
        recorder.checkpoint(frame.position, draft, unlogged)
    if frame.streams.modes or not frame.has_output or cleared:
        chunks.step_ended(frame, writes)
    return True


def _move_on(
    frame: Frame, outcomes: list[TaskOutcome], values: Values, tasks: list[PendingTask], plan: Plan
) -> None:
    """Put the frame at the position after the step that had these outcomes."""
    old, links = frame.position, frame.position.links
    for outcome in outcomes:
        if outcome.links:
            links = {**links, **outcome.links}
    if len(outcomes) == 1:
        last = [outcomes[0].handler or old.tasks[0].node]
    else:
        last = sorted({o.handler or old.tasks[o.index].node for o in outcomes})
    frame.position = Position(
        values,
        old.nonce,
        step=old.step + 1,
        source="loop",
        tasks=tasks,
        last=last,
        joins=plan.joins,
        deferred=plan.deferred,
        links=links,
        slot=old.slot + 1,
    )
    frame.progress = StepProgress()
    if frame.caller is None:
        frame.run.questions.end_step()
    else:
        frame.caller.show_activity()


def _commit(frame: Frame) -> Program[Ending | None]:
    """Commit the staged checkpoint. Only then does a stream's consumer hear of the step."""
    yield from frame.run.save()
    if frame.streams.own:
        yield from _flush(frame)
        if frame.options.control.drain_requested:
            return reason_to_stop(frame, ())
    return None
