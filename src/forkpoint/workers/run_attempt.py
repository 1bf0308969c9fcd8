"""One worker's turn at one run, through the same engine and lease as any `ainvoke`."""

from __future__ import annotations

import asyncio
import logging
from functools import partial
from typing import Any, NamedTuple

from forkpoint.engine.channels import select
from forkpoint.engine.driver.effects import UseStore, acomplete
from forkpoint.engine.frame import Frame
from forkpoint.engine.loop.run import run_graph
from forkpoint.engine.output.streams import Chunk, Sink, Streams
from forkpoint.errors import DamagedRecordError, GraphDrained, StorageError, ThreadBusyError
from forkpoint.graph import config_dict
from forkpoint.graph.compiled import CompiledStateGraph
from forkpoint.graph.run_setup import launch
from forkpoint.runtime import RunControl
from forkpoint.storage.saver import BaseCheckpointSaver
from forkpoint.storage.session import Session
from forkpoint.workers import logs, recovery, run_checkpoints
from forkpoint.workers.payloads import Submission, pack_result
from forkpoint.workers.recovery import Plan, RecoveryAction, Stopped
from forkpoint.workers.run_table import Delivery, RunTable
from forkpoint.workers.types import Run, RunEnding, RunStatus

_SECONDS_AFTER_A_FAULT = 1.0


class HandOn(NamedTuple):
    """The run is unfinished, and goes back to the front of its thread's line."""

    cause: str | None = None
    """Given if this counts as one of its tries."""
    delay: float = 0.0


class _Replan(Exception):
    def __init__(self, plan: Plan | HandOn) -> None:
        self.plan = plan


class Execution:
    """`perform` runs on the graphs' loop. `drain` and `cancel` are for any thread."""

    def __init__(
        self,
        ledger: RunTable,
        delivery: Delivery,
        run: Run,
        graph: CompiledStateGraph,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        self.run = run
        self._ledger = ledger
        self._delivery = delivery
        self._graph = graph
        self._loop = loop
        self._control = RunControl()
        self._frame: Frame | None = None
        self._task: asyncio.Task[Any] | None = None
        self._is_cancelled = self._was_stopped = False

    @property
    def last_tick(self) -> int | None:
        session = self._frame and self._frame.run.session
        return session.clock if session else None

    def drain(self, reason: str) -> None:
        """Stop after the step in flight, or at once if no step could be committed."""
        self._control.request_drain(reason)
        self._loop.call_soon_threadsafe(self._stop_if_useless)

    def cancel(self) -> None:
        self._is_cancelled = True
        self.drain("cancelled")

    def log_fields(self) -> dict[str, Any]:
        run, frame = self.run, self._frame
        step = frame.position.step + 1 if frame and frame.position.tasks else None
        return {"thread_id": run.thread_id, "run_id": run.id, "graph": run.graph, "step": step}

    async def perform(self, packed: bytes) -> RunEnding | HandOn:
        logs.current.set(self.log_fields)
        self._task = asyncio.current_task()
        try:
            return await self._follow_plan(
                Submission.unpacked(packed, self._graph._blueprint.classes)
            )
        except BaseException as error:  # A node's SystemExit fails its run, not its worker.
            return self._verdict(error)
        finally:
            self._task = None

    def _verdict(self, error: BaseException) -> RunEnding | HandOn:
        if (
            isinstance(error, GraphDrained | asyncio.CancelledError)
            and self._control.drain_requested
        ):
            return RunEnding("cancelled") if self._is_cancelled else HandOn()
        # If a node raised one of the next two, the next delivery finds that in the thread.
        if isinstance(error, ThreadBusyError):
            logs.event(logging.WARNING, "thread_busy", str(error))
            return HandOn()
        if isinstance(error, StorageError) and not isinstance(error, DamagedRecordError):
            cause = self._ledger.address.redact(str(error))
            logs.event(logging.WARNING, "storage_failed", cause)
            return HandOn(cause, _SECONDS_AFTER_A_FAULT)
        return RunEnding.failure(error)

    def _stop_if_useless(self) -> None:
        run = self._frame and self._frame.run
        can_commit = run and run.session and run.lease and not run.lease.lost
        if self._task and not self._was_stopped and (self._is_cancelled or not can_commit):
            self._was_stopped = True
            self._task.cancel()

    async def _follow_plan(self, submission: Submission) -> RunEnding | HandOn:
        """Assume a first delivery. The guard knows better, and sends us round again."""
        plan: Plan | HandOn = RecoveryAction.APPLY
        while isinstance(plan, RecoveryAction):
            if self._control.drain_reason is not None:
                raise GraphDrained(self._control.drain_reason)
            frame = self._frame = self._launch(submission)
            frame.run.guard = partial(self._guard, submission, plan)
            given = submission.given() if plan is RecoveryAction.APPLY else None
            try:
                output = await acomplete(run_graph(frame, given))
            except _Replan as replan:
                plan = replan.plan
            else:
                result = pack_result(output.value, output.interrupts)
                return RunEnding("paused" if frame.position.tasks else "done", result)
        if isinstance(plan, Stopped):
            saver = self._graph.checkpointer
            assert isinstance(saver, BaseCheckpointSaver)
            ending: RunEnding = await UseStore(
                saver, partial(self._read_ending, saver, plan)
            ).arun()
            return ending
        return plan

    def _launch(self, submission: Submission) -> Frame:
        run = self.run
        own = {
            "thread_id": run.thread_id,
            "run_id": run.id,
            "metadata": {run_checkpoints.MARK: run.id},
        }
        config = config_dict.merge(submission.config, own)
        frame = launch(
            self._graph, config, {"context": submission.context, "control": self._control}, False
        )
        frame.run.drained_status = "running"
        if logs.logger.isEnabledFor(logging.INFO):
            frame.streams = Streams([*frame.streams.sinks, Sink(["updates"], False, _log_task)])
        return frame

    def _guard(self, submission: Submission, assumed: RecoveryAction, session: Session) -> None:
        # Whoever passes this check and then freezes is stopped by the lease, at its next commit.
        base = self._ledger.begin(self._delivery, session.clock)
        if base is None:
            raise _Replan(HandOn())
        if (plan := recovery.plan(session, self.run.id, base, submission)) is not assumed:
            raise _Replan(plan)

    def _read_ending(self, saver: BaseCheckpointSaver, stopped: Stopped) -> RunEnding:
        viewer = self._graph._viewer(saver, {"configurable": {"thread_id": self.run.thread_id}})
        snapshot = viewer.snapshot(stopped.point, stopped.is_head, subgraphs=False)
        blueprint, value = self._graph._blueprint, snapshot.values
        if not isinstance(blueprint.state_keys, str):
            value = select(value, blueprint.output_keys)
        status: RunStatus = "paused" if stopped.point.checkpoint.tasks else "done"
        return RunEnding(status, pack_result(value, snapshot.interrupts))


def _log_task(chunk: Chunk) -> None:
    for node in chunk.data:
        if not node.startswith("__"):
            logs.event(logging.INFO, "task_ended", f"{node} ended", node=node)
