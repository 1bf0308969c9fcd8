"""The run of one graph, from its input to its last commit."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from forkpoint.constants import START
from forkpoint.engine.channels import select
from forkpoint.engine.driver.effects import Program, StreamClosed
from forkpoint.engine.frame import Frame
from forkpoint.engine.loop.lease import abandon, let_go, summary
from forkpoint.engine.loop.start import open_frame
from forkpoint.engine.loop.step import (
    Ending,
    advance,
    as_it_stands,
    flush,
    halt,
    run_tasks,
    runs_user_code,
)
from forkpoint.engine.output import chunks, telemetry
from forkpoint.errors import (
    ForkpointError,
    GraphDrained,
    GraphInterrupt,
    GraphRecursionError,
)
from forkpoint.storage.records import Kind
from forkpoint.types import GraphOutput

if TYPE_CHECKING:
    from concurrent.futures import Future

    from forkpoint.engine.frame import Scope

_is_done = attrgetter("is_done")


def run_graph(frame: Frame, given: Any) -> Program[GraphOutput[Any]]:
    ended = _register(frame.caller, frame) if frame.caller and not frame.streams.own else None
    trace = failure = None
    if telemetry.is_in_use():
        frame.span = telemetry.Span.start(f"run {frame.blueprint.name}", frame.describe())
    try:
        trace = frame.trace = frame.trace and (yield from frame.trace.begin(given))
        output = yield from _run(frame, given)
    except BaseException as error:
        failure = error
        if trace:
            yield from trace.fail(error)
        raise
    finally:
        if frame.span:
            frame.span.end(failure)
        if ended:
            ended.set_result(None)
        if frame.recorder and not frame.stopping:
            frame.recorder.forget_state()
    if trace:
        yield from trace.end(_traced(output))
    return output


def _traced(output: GraphOutput[Any]) -> Any:
    if output.interrupts and isinstance(output.value, dict):
        return {**output.value, chunks.INTERRUPT: output.interrupts}
    return output.value


def _register(caller: Scope, frame: Frame) -> Future[None]:
    from concurrent.futures import Future

    ended: Future[None] = Future()
    vars(caller).setdefault("subgraphs", []).append((frame, ended))
    return ended


def _run(frame: Frame, given: Any) -> Program[GraphOutput[Any]]:
    ending, is_open = None, False
    try:
        proceed = yield from open_frame(frame, given)
        is_open = True
        ending = (yield from _steps(frame)) if proceed else as_it_stands(frame)
        yield from _close(frame, ending)
    except BaseException as error:
        frame.stopping = True
        try:
            yield from _stop(frame, ending, error, is_open)
        except KeyboardInterrupt:
            if not isinstance(error, KeyboardInterrupt):  # A second Ctrl-C means now.
                yield from _stop(frame, ending, error, is_open)
            raise
        finally:
            if frame.caller is None and frame.run.lease and not frame.run.thread_calls.is_awaited:
                frame.run.lease.end()
        raise
    if frame.caller and frame.recorder and ending.status == "done":
        frame.caller.remember(frame.recorder.links())
    if frame.streams.own:
        yield from frame.streams.flush(None)
    if ending.error is not None:
        raise ending.error
    if frame.caller and ending.status == "paused":
        raise GraphInterrupt(tuple(ending.interrupts))
    value = select(frame.position.values, frame.options.output_keys) if frame.has_output else None
    return GraphOutput(value, tuple(ending.interrupts))


def _close(frame: Frame, ending: Ending) -> Program[None]:
    if frame.recorder:
        frame.recorder.save()
    status = ending.status and summary(frame, ending.status, ending.error, ending.node)
    yield from let_go(frame, status)


def _stop(
    frame: Frame, ending: Ending | None, error: BaseException, is_open: bool
) -> Program[None]:
    """Commit where a run stood when `error` cut it short, and free the thread. Safe to repeat."""
    # A failure here must not hide the error that the caller is about to see.
    with suppress(ForkpointError):
        if is_open and ending is None and not isinstance(error, StreamClosed):
            ending = Ending("failed", error)
            if frame.recorder:
                frame.recorder.log.step_failed(error)
        if is_open:
            yield from _close(frame, ending or Ending("paused"))
    if frame.caller is None:
        yield from abandon(frame.run)


def _steps(frame: Frame) -> Program[Ending]:
    ran: Sequence[Any] = ()
    first = True
    while True:
        if ending := _reason_to_stop(frame, ran):
            return ending
        # The input checkpoint can share a commit with the next, if no code runs in between.
        if not first or runs_user_code(frame):
            yield from frame.run.save()
            if frame.streams.own:
                yield from flush(frame)
                if frame.options.control.drain_requested:
                    continue
        first, ran = False, frame.position.tasks
        unreported = yield from run_tasks(frame)
        if not (all(map(_is_done, unreported)) and advance(frame, unreported)):
            return halt(frame, unreported)


def _reason_to_stop(frame: Frame, ran: Sequence[Any]) -> Ending | None:
    options = frame.options
    if options.interrupt_after and _any_in(ran, options.interrupt_after):
        chunks.pause(frame, ())
        return Ending("paused" if frame.position.tasks or frame.caller else "done")
    before = options.interrupt_before
    if before and not frame.resuming and _any_in(frame.position.tasks, before):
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
    if (reason := options.control.drain_reason) is not None:
        return Ending(frame.run.drained_status, GraphDrained(reason))
    if frame.caller and frame.is_stopping():
        return Ending("paused", GraphDrained("its caller stopped"))
    return None


def _any_in(tasks: Sequence[Any], names: Any) -> bool:
    return any(
        task.node in names and task.node != START and task.kind != Kind.HELD for task in tasks
    )
