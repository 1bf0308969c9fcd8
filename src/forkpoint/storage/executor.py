"""Storage calls on worker threads, for callers that must not block."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from forkpoint.storage.contract import ThreadStore
from forkpoint.storage.session import Session, commit_together

T = TypeVar("T")

# Fewer, larger groups cost less than one transaction on every connection.
_MOST_COMMITTERS = 3


class Background:
    """Commits that queue up while another is in progress are written as one batch."""

    def __init__(self, store: ThreadStore) -> None:
        self.pid = os.getpid()
        self._store = store
        self._pool = ThreadPoolExecutor(store.connections + 1, "forkpoint-storage")
        self._lock = threading.Lock()
        self._waiting: list[Session] = []
        self._next: Future[None] = Future()
        self._idle_committers = min(store.connections, _MOST_COMMITTERS)

    def call(self, function: Callable[[], T]) -> Future[T]:
        return self._pool.submit(function)

    def commit(self, session: Session) -> Future[None]:
        """When the future is done, `session.check()` tells how the commit went."""
        with self._lock:
            self._waiting.append(session)
            if self._idle_committers:
                self._pool.submit(self._commit_waiting)
                self._idle_committers -= 1
            return self._next

    def _commit_waiting(self) -> None:
        while True:
            with self._lock:
                sessions, done = self._waiting, self._next
                if not sessions:
                    self._idle_committers += 1
                    return
                self._waiting, self._next = [], Future()
            try:
                commit_together(self._store, sessions)
            except BaseException as error:
                done.set_exception(error)
            else:
                done.set_result(None)

    def close(self) -> None:
        if self.pid == os.getpid():  # A forked child has the pool's lock, but not its threads.
            self._pool.shutdown(wait=False)
