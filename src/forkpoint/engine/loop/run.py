"""The run of one graph, from its input to its last commit."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from forkpoint.engine.application import RunOutcome
from forkpoint.engine.channels import select
from forkpoint.engine.driver.effects import Program, Settle, StreamClosed
from forkpoint.engine.frame import Frame, Scope
from forkpoint.engine.loop.lease import abandon, release_thread, summary
from forkpoint.engine.loop.start import open_frame
from forkpoint.engine.loop.step import run_steps
from forkpoint.engine.loop.stop import Ending, end_without_running
from forkpoint.engine.loop.task import observed
from forkpoint.errors import ForkpointError, GraphInterrupt, is_invalid_resume

if TYPE_CHECKING:
    from concurrent.futures import Future


def run_graph(frame: Frame, given: Any) -> Program[RunOutcome]:
    ended = _join_to(frame.caller, frame) if frame.caller and not frame.streams.own else None
    try:
        program = _run(frame, given)
        if frame.observers:
            program = observed(program, frame.observers, frame.blueprint.name, given, frame)
        return (yield from program)
    finally:
        if ended:
            ended.set_result(None)
        if frame.recorder and not frame.stopping:
            frame.position.values, frame.last_output = {}, None
            frame.recorder.forget_state()


def _join_to(caller: Scope, frame: Frame) -> Future[None]:
    """Make the calling task wait for this subgraph before it pauses or fails."""
    from concurrent.futures import Future

    ended: Future[None] = Future()
    caller.part(_SubgraphCalls).running.append((frame, ended))
    return ended


class _SubgraphCalls:
    def __init__(self, scope: Scope) -> None:
        self.running: list[tuple[Frame, Future[None]]] = []
        scope.finalizers = [*scope.finalizers, self._settle]

    def _settle(self, error: BaseException | None) -> Program[None]:
        stops = error and not (isinstance(error, GraphInterrupt) or is_invalid_resume(error))
        for frame, _ in self.running if stops else ():
            frame.stopping = True
        for _, ended in self.running if isinstance(error, Exception) else ():
            yield Settle(ended)


def _run(frame: Frame, given: Any) -> Program[RunOutcome]:
    ending, is_open = None, False
    try:
        proceed = yield from open_frame(frame, given)
        is_open = True
        ending = (yield from run_steps(frame)) if proceed else end_without_running(frame)
        yield from _close(frame, ending)
    except BaseException as error:
        frame.stopping = True
        try:
            yield from _stop(frame, ending, error, is_open)
        except KeyboardInterrupt:
            if not isinstance(error, KeyboardInterrupt):  # A second Ctrl-C skips the clean-up.
                yield from _stop(frame, ending, error, is_open)
            raise
        finally:
            if frame.caller is None and frame.run.lease and not frame.run.thread_calls.is_awaited:
                frame.run.lease.end()
        raise
    if frame.caller and frame.recorder and ending.status == "done":
        frame.caller.remember(_persistent_links(frame, frame.caller))
    if frame.streams.own:
        yield from frame.streams.flush(None)
    raised, interrupts, position = ending.error, tuple(ending.interrupts), frame.position
    if frame.caller and ending.status == "paused" and raised is None:
        raised = GraphInterrupt(interrupts)
    # The result is the last `values` chunk. A later step with no output only clears keys.
    values = position.values if frame.last_output is None or interrupts else frame.last_output
    value = select(values, frame.options.output_keys) if frame.has_output else None
    status = ending.status or ("paused" if position.tasks else "done")
    return RunOutcome(status, value, interrupts, frame.checkpoint_id, raised)


def _persistent_links(frame: Frame, caller: Scope) -> Mapping[str, int]:
    """The latest checkpoints of this subgraph and those below it, if `checkpointer=True`."""
    above = caller.frame.position.links
    links = {ns: tick for ns, tick in frame.position.links.items() if above.get(ns) != tick}
    if frame.options.remembers:
        links[frame.nesting.namespace] = frame.writer.tick
    return links


def _close(frame: Frame, ending: Ending) -> Program[None]:
    if frame.recorder:
        frame.recorder.save()
    status = ending.status and summary(frame, ending.status, ending.error, ending.node)
    yield from release_thread(frame, status)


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
