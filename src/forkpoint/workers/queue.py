"""Setting up Procrastinate's worker, keeping it running and stopping it."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import psycopg
from croniter import CroniterError, croniter  # type: ignore[import-untyped]
from procrastinate import App, BaseConnector, JobContext, PsycopgConnector
from procrastinate.exceptions import ConnectorException
from procrastinate.jobs import Job, Status
from procrastinate.manager import JobManager, NotificationCallback
from procrastinate.schema import SchemaManager
from psycopg.conninfo import conninfo_to_dict

from forkpoint.errors import ForkpointError
from forkpoint.workers import logs
from forkpoint.workers.dispatcher import Dispatcher
from forkpoint.workers.run_table import Delivery
from forkpoint.workers.schema import RUN_TASK

# An error in any of these methods would stop Procrastinate's worker and its heartbeat, and with
# them runs that are sound.

_ANNOUNCE_SECONDS = 10
_BEATS_OF_GRACE = 3


def delivery_of(job: Job) -> Delivery:
    assert job.id is not None
    return Delivery(job.id, job.attempts)


class FencedJobs(JobManager):
    def __init__(
        self, connector: BaseConnector, dispatcher: Dispatcher, has_schedule: bool
    ) -> None:
        super().__init__(connector)
        self.is_fetching = False
        self._dispatcher = dispatcher
        self._settings = dispatcher.settings
        self._has_schedule = has_schedule
        self._reported_at = self._in_contact_since = self._announced_at = time.monotonic()

    async def fetch_job(self, queues: Iterable[str] | None, worker_id: int) -> Job | None:
        if self._dispatcher.is_stopping():
            return None
        job, self.is_fetching = None, True
        with self._surviving("fetch a job"):
            job = await super().fetch_job(queues, worker_id)
        self.is_fetching = False
        if job is not None:
            self._dispatcher.held[delivery_of(job)] = None
        return job

    async def finish_job(self, job: Job, status: Status, delete_job: bool) -> None:
        """Do nothing: ending a run also ends its job, and `report` finds any job left over."""
        try:
            if job.task_name != RUN_TASK:
                with self._surviving("finish a job"):
                    await asyncio.to_thread(self._dispatcher.ledger.hand_on, delivery_of(job), None)
        finally:
            del self._dispatcher.held[delivery_of(job)]

    async def update_heartbeat(self, worker_id: int) -> None:
        """Also requeue dead workers' jobs. As a job, that needs a free slot and can stall."""
        dispatcher, grace = self._dispatcher, _BEATS_OF_GRACE * self._settings.heartbeat_seconds
        with self._surviving("send a heartbeat"):
            await dispatcher.report(worker_id)
            now = time.monotonic()
            if now - self._reported_at > grace:
                self._in_contact_since = now
            self._reported_at = now
            # After an outage every worker looks silent, so they all get time to report first.
            if now - self._in_contact_since >= grace:
                await self._reap()
            if now - self._announced_at >= _ANNOUNCE_SECONDS:
                await asyncio.to_thread(dispatcher.ledger.announce, list(dispatcher.graphs))
                self._announced_at = now

    async def listen_for_jobs(
        self, *, on_notification: NotificationCallback, queues: Iterable[str] | None = None
    ) -> None:
        while True:
            with self._surviving("listen for jobs"):
                await super().listen_for_jobs(on_notification=on_notification, queues=queues)
            await asyncio.sleep(self._settings.heartbeat_seconds)

    async def defer_periodic_job(
        self, job: Job, periodic_id: str, defer_timestamp: int
    ) -> int | None:
        if self._has_schedule:
            with self._surviving("schedule retention"):
                return await super().defer_periodic_job(job, periodic_id, defer_timestamp)
        return None

    async def list_jobs_to_abort_async(self, queue: str | None = None) -> Iterable[int]:
        return ()  # A cancellation is a mark on the run, which comes with the heartbeat.

    async def unregister_worker(self, worker_id: int) -> None:
        with self._surviving("sign off"):
            await super().unregister_worker(worker_id)

    async def _reap(self) -> None:
        began, settings = time.monotonic(), self._settings
        for job in await self.get_stalled_jobs(seconds_since_heartbeat=settings.stalled_seconds):
            run_id = job.task_kwargs.get("run_id")
            await self._dispatcher.reap(delivery_of(job), str(run_id))
            if time.monotonic() - began > settings.heartbeat_seconds:
                return  # The next heartbeat must not be late.

    @contextmanager
    def _surviving(self, purpose: str) -> Iterator[None]:
        try:
            yield
        except (ConnectorException, ForkpointError) as error:
            cause = self._dispatcher.ledger.address.redact(str(error.__cause__ or error))
            message = f"Could not {purpose}: {' '.join(cause.split())}"
            logs.event(logging.WARNING, "database_failed", message)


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
