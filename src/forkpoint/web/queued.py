"""The workers' unfinished runs, where there can be any."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from importlib.util import find_spec

from forkpoint.errors import StorageError


@dataclass(frozen=True)
class Queued:
    """A run that waits for a worker, or that a worker has."""

    id: str
    thread_id: str
    graph: str
    status: str
    worker: str | None
    crashes: int
    submitted_at: datetime


class Queue:
    def __init__(self, url: str | None) -> None:
        self._client = None
        if url is not None and find_spec("psycopg"):
            from forkpoint.workers import Client

            with suppress(StorageError):  # SQLite has no queue.
                self._client = Client(url)
        self.exists = self._client is not None

    def unfinished(self) -> list[Queued]:
        if self._client is None:
            return []
        return [
            Queued(r.id, r.thread_id, r.graph, r.status, r.worker, r.crashes, r.submitted_at)
            for r in self._client.list_runs(status=("scheduled", "queued", "running"))
        ]

    def close(self) -> None:
        if self._client is not None:
            self._client.close()
