"""Storage calls on worker threads, for callers that must not block."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from forkpoint.storage.contract import ThreadStore
from forkpoint.storage.session import Session, commit_together

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")

# Fewer, larger groups cost less than one transaction on every connection.
_MOST_COMMITTERS = 3
# A full group leaves at once, so that the database works while the loop does.
_MOST_IN_GROUP = 32


class CommitGroup:
    """The commits of one event loop's iteration. They share one trip to a storage thread."""

    def __init__(self, ended: asyncio.Event) -> None:
        self.sessions: list[Session] = []
        self.ended = ended
        self.error: BaseException | None = None

    def end(self, error: BaseException | None) -> None:
        self.error = error
        self.ended.set()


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
        self._groups: dict[asyncio.AbstractEventLoop, CommitGroup] = {}

    def call(self, function: Callable[[], T]) -> Future[T]:
        return self._pool.submit(function)

    def commit(self, *sessions: Session) -> Future[None]:
        """When the future is done, each session's `check()` tells how its commit went."""
        with self._lock:
            self._waiting += sessions
            if self._idle_committers:
                self._pool.submit(self._commit_waiting)
                self._idle_committers -= 1
            return self._next

    def commit_in_group(self, session: Session) -> CommitGroup:
        """Commit with the other sessions that the running loop brings in this iteration."""
        import asyncio

        loop = asyncio.get_running_loop()
        if (group := self._groups.get(loop)) is None:
            group = CommitGroup(asyncio.Event())
            loop.call_soon(self._send, loop, group)
            self._groups[loop] = group
        group.sessions.append(session)
        if len(group.sessions) == _MOST_IN_GROUP:
            self._send(loop, group)
        return group

    def _send(self, loop: asyncio.AbstractEventLoop, group: CommitGroup) -> None:
        def report(done: Future[None]) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(group.end, done.exception())

        if self._groups.get(loop) is group:
            del self._groups[loop]
            try:
                self.commit(*group.sessions).add_done_callback(report)
            except BaseException as error:  # Such as from a pool that has shut down.
                group.end(error)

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
