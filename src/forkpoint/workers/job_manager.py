"""Procrastinate's job manager, made to check who owns a job and to outlast an outage.

An error in any of these methods would stop Procrastinate's worker and its heartbeat, and with
them runs that are sound.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from procrastinate import BaseConnector
from procrastinate.exceptions import ConnectorException
from procrastinate.jobs import Job, Status
from procrastinate.manager import JobManager, NotificationCallback

from forkpoint.errors import ForkpointError
from forkpoint.workers import logs
from forkpoint.workers.dispatcher import Dispatcher
from forkpoint.workers.run_table import Delivery
from forkpoint.workers.schema import RUN_TASK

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
        """A run's job was settled with its run. Any job that was not is found by `report`."""
        try:
            if job.task_name != RUN_TASK:
                with self._surviving("finish a job"):
                    await asyncio.to_thread(self._dispatcher.ledger.hand_on, delivery_of(job), None)
        finally:
            del self._dispatcher.held[delivery_of(job)]

    async def update_heartbeat(self, worker_id: int) -> None:
        """The reaper lives here: as a job it would need a free slot, and could itself stall."""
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
