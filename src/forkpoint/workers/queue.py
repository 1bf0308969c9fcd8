"""Setting up Procrastinate's worker, keeping it running and stopping it."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import psycopg
from croniter import CroniterError, croniter  # type: ignore[import-untyped]
from procrastinate import App, JobContext, PsycopgConnector
from procrastinate.exceptions import ConnectorException
from procrastinate.schema import SchemaManager
from psycopg.conninfo import conninfo_to_dict

from forkpoint.workers import logs
from forkpoint.workers.dispatcher import Dispatcher
from forkpoint.workers.job_manager import FencedJobs, delivery_of
from forkpoint.workers.schema import RUN_TASK

_RETENTION = "forkpoint.retention"
_STOP_POLL_SECONDS = 0.05

# Without these, a server that vanishes from the network blocks a fetch for many minutes.
_CONNECTION_DEFAULTS = {
    "fallback_application_name": "forkpoint-queue",
    "connect_timeout": "10",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "30000",
}


def procrastinate_schema() -> str:
    return SchemaManager.get_schema()


def check_schedule(schedule: str) -> None:
    try:
        croniter(schedule).get_next()
    except CroniterError:
        raise ValueError(
            f"A schedule is a cron expression, such as '0 3 * * *' for 03:00 UTC, not {schedule!r}."
        ) from None


class Queue:
    """`retain` applies the retention policy, if there is one, at the times of `schedule`."""

    def __init__(
        self, url: str, dispatcher: Dispatcher, schedule: str, retain: Callable[[], None] | None
    ) -> None:
        self._dispatcher = dispatcher
        self._retain = retain
        self._retained_at = 0.0
        self._is_draining = False
        ledger = dispatcher.ledger
        connector = PsycopgConnector(
            kwargs={**_CONNECTION_DEFAULTS, **conninfo_to_dict(url)},
            configure=partial(_configure, ledger.queue_schema),
            min_size=1,
            max_size=2,
            # Short, or the pool's growing pauses would outlast an outage by as long again.
            timeout=2,
            reconnect_timeout=2,
        )
        self._app = app = App(connector=connector)
        app.job_manager = self._jobs = FencedJobs(connector, dispatcher, retain is not None)
        app.task(name=RUN_TASK, pass_context=True)(self._deliver)
        # With no periodic task, Procrastinate stops watching its heartbeat and its listener.
        queue = ledger.queue_of("\0retention")
        task = app.task(name=_RETENTION, queue=queue, lock="retention")(self._apply_retention)
        app.periodic(cron=schedule)(task)
        self._queues = [*map(ledger.queue_of, dispatcher.graphs), *([queue] if retain else [])]

    def run(self) -> None:
        # psycopg cannot use the kind of loop that Windows makes by default.
        with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
            runner.run(self.serve())

    async def serve(self) -> None:
        """Until the worker is stopping and every run has been handed on."""
        dispatcher = self._dispatcher
        # A thread for each job, so that a heartbeat never waits for one.
        threads = ThreadPoolExecutor(dispatcher.settings.concurrency + 1, "forkpoint-ledger")
        asyncio.get_running_loop().set_default_executor(threads)
        while not dispatcher.is_stopping():
            working = asyncio.create_task(self._work())
            # Procrastinate's own shutdown stops the heartbeat first, and a long step would be
            # reaped. So it is asked to stop only once nothing runs.
            while not (working.done() or self._has_drained()):
                await asyncio.wait([working], timeout=_STOP_POLL_SECONDS)
            working.cancel()
            (ended,) = await asyncio.gather(working, return_exceptions=True)
            if isinstance(ended, Exception) and not isinstance(ended, ConnectorException):
                raise ended
            if not dispatcher.is_stopping():
                cause = f": {ended.__cause__ or ended}" if ended else ""
                message = dispatcher.ledger.address.redact(f"Rejoining the queue{cause}")
                logs.event(logging.WARNING, "queue_restarted", message)
                await asyncio.sleep(dispatcher.settings.heartbeat_seconds)

    def _has_drained(self) -> bool:
        if not self._dispatcher.is_stopping():
            return False
        self._dispatcher.drain()
        if not self._is_draining:
            self._is_draining = True
            logs.event(logging.INFO, "worker_stopping", "Stopping after the steps in flight")
        return not (self._dispatcher.held or self._jobs.is_fetching)

    async def _work(self) -> None:
        settings = self._dispatcher.settings
        try:
            await self._app.open_async()
            await self._app.run_worker_async(
                queues=self._queues,
                concurrency=settings.concurrency,
                update_heartbeat_interval=settings.heartbeat_seconds,
                fetch_job_polling_interval=min(0.5, settings.heartbeat_seconds),
                # Only when a starting worker removes others' rows. Their jobs go much sooner.
                stalled_worker_timeout=60 * settings.lease_seconds,
                install_signal_handlers=False,
            )
        finally:
            await self._app.close_async()

    async def _deliver(self, context: JobContext, run_id: str) -> None:
        await self._dispatcher.deliver(delivery_of(context.job), run_id)

    async def _apply_retention(self, timestamp: int) -> None:
        # Passes that came due during a long one would otherwise pile up.
        if self._retain is not None and timestamp >= self._retained_at:
            await asyncio.to_thread(self._retain)
            self._retained_at = time.time()


async def _configure(schema: str, connection: psycopg.AsyncConnection[Any]) -> None:
    # With no transaction left open between statements, a frozen worker holds no lock.
    await connection.set_autocommit(True)
    await connection.execute("SELECT set_config('search_path', %s, false)", [schema])
    # Procrastinate's functions must see what was committed while they waited for a lock.
    await connection.execute("SET default_transaction_isolation = 'read committed'")
