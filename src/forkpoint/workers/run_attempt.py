"""One worker's turn at one run, through the same engine and lease as any `ainvoke`."""

from __future__ import annotations

import asyncio
import logging
from functools import partial
from typing import Any, NamedTuple

from forkpoint.engine.application import Application, RunRequest
from forkpoint.engine.driver.effects import UseStore, acomplete
from forkpoint.engine.output.streams import Chunk, Sink
from forkpoint.errors import DamagedRecordError, GraphDrained, StorageError, ThreadBusyError
from forkpoint.graph import config_dict
from forkpoint.runtime import RunControl
from forkpoint.storage.reader import ThreadReader
from forkpoint.storage.saver import BaseCheckpointSaver
from forkpoint.storage.session import Session
from forkpoint.workers import logs, recovery, run_checkpoints
from forkpoint.workers.payloads import Submission, pack_result
from forkpoint.workers.recovery import Plan, RecoveryAction, Stopped
from forkpoint.workers.run_table import Delivery, RunTable
from forkpoint.workers.types import Run, RunEnding, RunStatus

_SECONDS_AFTER_A_FAULT = 1.0


class HandOn(NamedTuple):
    """The run is unfinished, and goes back to the front of its thread's queue."""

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
        run_table: RunTable,
        delivery: Delivery,
        run: Run,
        app: Application,
        saver: BaseCheckpointSaver,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        self.run = run
        self._run_table = run_table
        self._delivery = delivery
        self._app, self._saver = app, saver
        self._loop = loop
        self._control = RunControl()
        self._session: Session | None = None
        self._step: int | None = None
        self._task: asyncio.Task[Any] | None = None
        self._is_cancelled = self._was_stopped = False

    @property
    def last_tick(self) -> int | None:
        return self._session.clock if self._session else None

    def drain(self, reason: str) -> None:
        """Stop after the step in flight, or at once if no step could be committed."""
        self._control.request_drain(reason)
        self._loop.call_soon_threadsafe(self._cancel_unless_committing)

    def cancel(self) -> None:
        self._is_cancelled = True
        self.drain("cancelled")

    def log_fields(self) -> dict[str, Any]:
        run, step = self.run, self._step
        return {"thread_id": run.thread_id, "run_id": run.id, "graph": run.graph, "step": step}

    async def perform(self, stored: bytes) -> RunEnding | HandOn:
        logs.current.set(self.log_fields)
        self._task = asyncio.current_task()
        try:
            packed = self._run_table.decrypted_submission(self.run, stored)
            return await self._follow_plan(Submission.unpacked(packed, self._app.classes))
        except BaseException as error:  # A node's SystemExit fails its run, not its worker.
            return self._ending_for(error)
        finally:
            self._task = None

    def _ending_for(self, error: BaseException) -> RunEnding | HandOn:
        is_stop = isinstance(error, GraphDrained | asyncio.CancelledError)
        if is_stop and self._control.drain_requested:
            return RunEnding("cancelled") if self._is_cancelled else HandOn()
        # If a node raised one of the next two, the next delivery finds that in the thread.
        if isinstance(error, ThreadBusyError):
            logs.event(logging.WARNING, "thread_busy", str(error))
            return HandOn()
        if isinstance(error, StorageError) and not isinstance(error, DamagedRecordError):
            cause = self._run_table.address.redact(str(error))
            logs.event(logging.WARNING, "storage_failed", cause)
            return HandOn(cause, _SECONDS_AFTER_A_FAULT)
        return RunEnding.failure(error)

    def _cancel_unless_committing(self) -> None:
        can_commit = self._session and not self._session.lease.lost
        if self._task and not self._was_stopped and (self._is_cancelled or not can_commit):
            self._was_stopped = True
            self._task.cancel()

    async def _follow_plan(self, submission: Submission) -> RunEnding | HandOn:
        """Start as if this is the first delivery.

        If the thread shows an earlier attempt, `_guard` raises `_Replan`, and its plan is followed.
        """
        plan: Plan | HandOn = RecoveryAction.APPLY
        while isinstance(plan, RecoveryAction):
            if self._control.drain_reason is not None:
                raise GraphDrained(self._control.drain_reason)
            self._session = None
            try:
                outcome = await acomplete(self._app.run(self._request(submission, plan)))
                outcome.checked()
            except _Replan as replan:
                plan = replan.plan
            else:
                status: RunStatus = "paused" if outcome.status == "paused" else "done"
                return RunEnding(status, pack_result(outcome.value, outcome.interrupts))
        if isinstance(plan, Stopped):
            ending: RunEnding = await UseStore(self._saver, partial(self._read_ending, plan)).arun()
            return ending
        return plan

    def _request(self, submission: Submission, plan: RecoveryAction) -> RunRequest:
        run, is_logged = self.run, logs.logger.isEnabledFor(logging.INFO)
        own = {"thread_id": run.thread_id, "run_id": run.id}
        return RunRequest(
            submission.given() if plan is RecoveryAction.APPLY else None,
            config_dict.merge(submission.config, own, {"metadata": {run_checkpoints.MARK: run.id}}),
            {"context": submission.context, "control": self._control},
            listener=Sink(["updates"], False, _log_task) if is_logged else None,
            guard=partial(self._guard, submission, plan),
            on_step=partial(setattr, self, "_step"),
            drained_status="running",
        )

    def _guard(self, submission: Submission, assumed: RecoveryAction, session: Session) -> None:
        self._session = session
        # Whoever passes this check and then freezes is stopped by the lease, at its next commit.
        base = self._run_table.begin(self._delivery, session.clock)
        if base is None:
            raise _Replan(HandOn())
        if (plan := recovery.plan(session, self.run.id, base, submission)) is not assumed:
            raise _Replan(plan)

    def _read_ending(self, stopped: Stopped) -> RunEnding:
        reader = ThreadReader(self._saver.store, self.run.thread_id)
        snapshot = self._app.snapshot(reader, stopped.point, stopped.is_head)
        value = self._app.output(snapshot.values)
        status: RunStatus = "paused" if stopped.point.checkpoint.tasks else "done"
        return RunEnding(status, pack_result(value, snapshot.interrupts))


def _log_task(chunk: Chunk) -> None:
    for node in chunk.data:
        if not node.startswith("__"):
            logs.event(logging.INFO, "task_ended", f"{node} ended", node=node)
