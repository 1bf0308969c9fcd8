"""What a worker does with the jobs that it is given, and about those of workers that fell silent.

This runs on a loop of its own, so that no node can hold up a heartbeat.
"""

from __future__ import annotations

import asyncio
import logging
import os
import socket
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import NamedTuple, TypeVar

from forkpoint.engine.application import Application
from forkpoint.errors import DamagedRecordError, StorageError
from forkpoint.storage.saver import BaseCheckpointSaver
from forkpoint.workers import logs
from forkpoint.workers.run_attempt import Execution, HandOn
from forkpoint.workers.run_table import Delivery, RunTable
from forkpoint.workers.types import RunEnding, UnknownRunError

T = TypeVar("T")

# A run that kills its worker takes its neighbours down with it. From this many crashes on, a worker
# takes one such run at a time, so that the neighbours do not use up their tries too.
_SUSPECT_FROM = 2
_SILENT = "Each time, its worker died or froze."


class Settings(NamedTuple):
    concurrency: int
    max_tries: int
    lease_seconds: float

    @property
    def heartbeat_seconds(self) -> float:
        return self.lease_seconds / 10

    @property
    def stalled_seconds(self) -> float:
        """Under the lease, so that the next worker is already waiting when that runs out."""
        return self.lease_seconds / 2


class Dispatcher:
    def __init__(
        self,
        ledger: RunTable,
        graphs: Mapping[str, Application],
        saver: BaseCheckpointSaver,
        settings: Settings,
        graph_loop: asyncio.AbstractEventLoop,
        is_stopping: Callable[[], bool],
    ) -> None:
        self.ledger = ledger
        self.graphs = graphs
        self._saver = saver
        self.settings = settings
        self.is_stopping = is_stopping
        self.held: dict[Delivery, Execution | None] = {}
        """Each job from its fetch to its finish."""
        self._graph_loop = graph_loop
        self._name = f"{socket.gethostname()}:{os.getpid()}"
        self._suspect: Delivery | None = None
        self._claiming = asyncio.Lock()
        self._strays: set[Delivery] = set()

    async def deliver(self, delivery: Delivery, run_id: str) -> None:
        try:
            if await self._claim(delivery):
                await self._execute(delivery, run_id)
        except UnknownRunError:
            return  # It ended and was cleared away while this process was frozen.
        finally:
            if self._suspect == delivery:
                self._suspect = None

    async def report(self, worker_id: int) -> None:
        """Send a heartbeat, and bring what runs here in line with what the database says."""
        running = {delivery: e for delivery, e in self.held.items() if e is not None}
        owned = await asyncio.to_thread(self.ledger.heartbeat, worker_id)
        for delivery, execution in running.items():
            if delivery not in owned:
                execution.drain("taken over")
            elif owned[delivery]:
                execution.cancel()
        # A job is ours but unknown here if the reply to its fetch was lost. The reply may only be
        # late, so the job is handed on when two heartbeats in a row see it.
        strays, earlier = owned.keys() - self.held.keys(), self._strays
        self._strays = strays
        for delivery in strays & earlier:
            await asyncio.to_thread(self.ledger.hand_on, delivery, "Its worker lost track of it.")

    async def reap(self, delivery: Delivery, run_id: str) -> None:
        if status := await asyncio.to_thread(self.ledger.hand_on, delivery, _SILENT):
            run = (await asyncio.to_thread(self.ledger.entry, run_id)).run
            fields = {"thread_id": run.thread_id, "run_id": run.id, "graph": run.graph}
            message = f"The run's worker fell silent, and it is now {status}"
            logs.event(logging.WARNING, "run_reaped", message, status=status, **fields)

    def drain(self) -> None:
        for execution in self.held.values():
            if execution is not None:
                execution.drain("shutdown")

    async def _claim(self, delivery: Delivery) -> bool:
        if self.is_stopping():
            await self._retrying(self.ledger.hand_on, delivery, None)
            return False
        async with self._claiming if delivery.attempt >= _SUSPECT_FROM else nullcontext():
            most = None if self._suspect is None else _SUSPECT_FROM - 1
            crashes = await self._retrying(
                self.ledger.claim, delivery, self._name, self.settings.max_tries, most
            )
            if crashes is None or crashes < _SUSPECT_FROM:
                return crashes is not None
            if most is None:
                self._suspect = delivery
                return True
        await self._retrying(self.ledger.hand_on, delivery, None, self.settings.heartbeat_seconds)
        return False

    async def _execute(self, delivery: Delivery, run_id: str) -> None:
        run, submission = await self._retrying(self.ledger.submission, run_id)
        if submission is None:
            return
        graph = self.graphs[run.graph]
        execution = Execution(self.ledger, delivery, run, graph, self._saver, self._graph_loop)
        self.held[delivery] = execution
        logs.current.set(execution.log_fields)
        if self.is_stopping():
            execution.drain("shutdown")
        logs.event(logging.INFO, "run_started", "Run started")
        performing = asyncio.run_coroutine_threadsafe(
            execution.perform(submission), self._graph_loop
        )
        ending = await asyncio.wrap_future(performing)
        if isinstance(ending, HandOn):
            if status := await self._retrying(self.ledger.hand_on, delivery, *ending):
                logs.event(logging.INFO, "run_handed_on", "Run handed on", status=status)
                return
        elif await self._retrying(self.ledger.end, delivery, ending, execution.last_tick, run.id):
            _log_ending(ending.storable(self.ledger.address.redact))
            return
        logs.event(logging.WARNING, "run_lost", "The run is no longer this worker's")

    async def _retrying(self, call: Callable[..., T], *arguments: object) -> T:
        """Retry a database call until it works. A stopping worker raises, and its job is reaped."""
        while True:
            try:
                return await asyncio.to_thread(call, *arguments)
            except StorageError as error:
                if self.is_stopping() or isinstance(error, DamagedRecordError):
                    raise
                logs.event(logging.WARNING, "database_failed", str(error))
            await asyncio.sleep(self.settings.heartbeat_seconds)


def _log_ending(ending: RunEnding) -> None:
    level = logging.ERROR if ending.status == "failed" else logging.INFO
    message = f"Run {ending.status}" + (f": {ending.error}" if ending.error else "")
    logs.event(level, "run_ended", message, status=ending.status, traceback=ending.traceback)
