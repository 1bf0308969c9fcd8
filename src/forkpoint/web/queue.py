"""The workers' runs, as the page lists them."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from importlib.util import find_spec
from typing import TYPE_CHECKING

from forkpoint.errors import StorageError
from forkpoint.storage.encryption import EncryptionKey
from forkpoint.storage.retention import describe

if TYPE_CHECKING:
    from forkpoint.workers.types import Run


@dataclass(frozen=True)
class Queued:
    """A run that waits for a worker, that a worker has, or that failed without a checkpoint."""

    id: str
    thread_id: str
    graph: str
    status: str
    worker: str | None
    crashes: int
    submitted_at: datetime
    due_at: datetime
    error: str | None
    abandoned: bool
    """Its worker has died, and it waits for another."""


@dataclass(frozen=True)
class QueuePage:
    runs: tuple[Queued, ...] = ()
    total: int = 0


class QueueStatus:
    def __init__(self, url: str | None, encryption_key: EncryptionKey | None = None) -> None:
        self.exists = False
        if url is not None and find_spec("psycopg"):
            from forkpoint.workers.database import Location

            with suppress(StorageError):  # SQLite has no queue.
                location = Location.of(url, None, encryption_key)
                self._store, self._runs = location.open(read_only=True)
                self.exists = True

    def unfinished(self) -> list[Queued]:
        if not self.exists:
            return []
        wanted = {"status": ("scheduled", "queued", "running")}
        return list(map(self._queued, self._runs.runs(wanted, 100)))

    def page(
        self, search: str = "", offset: int = 0, limit: int = 10, thread_id: str | None = None
    ) -> QueuePage:
        if not self.exists:
            return QueuePage()
        runs, total = self._runs.outstanding(search.strip(), thread_id, offset, limit)
        return QueuePage(tuple(map(self._queued, runs)), total)

    def close(self) -> None:
        if self.exists:
            self._store.close()
            self._runs.close()

    def _queued(self, run: Run) -> Queued:
        row = self._store.thread(run.thread_id) if run.status == "running" else None
        return Queued(
            *(run.id, run.thread_id, run.graph, run.status, run.worker, run.crashes),
            *(run.submitted_at, run.due_at, run.error),
            abandoned=row is not None and describe(row).status == "stalled",
        )
