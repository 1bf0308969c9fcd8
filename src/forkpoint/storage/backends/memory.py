"""The store behind InMemorySaver."""

from __future__ import annotations

import threading
import time
from bisect import bisect_left, bisect_right, insort
from collections.abc import Sequence
from math import inf
from operator import delitem, itemgetter, setitem

from forkpoint.storage.at_fork import ForkAware
from forkpoint.storage.backends import errors
from forkpoint.storage.backends.ctrl_c import Change, apply_together
from forkpoint.storage.contract import (
    Commit,
    Record,
    Span,
    Summary,
    ThreadQuery,
    ThreadRow,
    ThreadStore,
)

_position = itemgetter(1)


class _Thread:
    __slots__ = ("lanes", "lease", "number", "root", "summary", "updated_at")

    def __init__(self) -> None:
        self.lanes: dict[int, list[Record]] = {}  # Each is sorted by position, and not empty.
        self.lease: str | None = None
        self.number = 0
        self.root: bytes | None = None
        self.summary = Summary("done")
        self.updated_at = time.time()

    def row(self, thread_id: str) -> ThreadRow:
        return ThreadRow(thread_id, self.root, self.summary, self.updated_at, self.lease)

    def find(self, span: Span) -> list[Record]:
        lane = self.lanes.get(span.lane, [])
        start, stop = _bounds(lane, span)
        return lane[start if span.limit is None else max(start, stop - span.limit) : stop]

    def plan(self, records: Sequence[Record], erase: Sequence[Span]) -> list[Change]:
        """The changes that erase these spans and add these records. It makes none of them."""
        lanes = self.lanes
        tails: dict[int, list[Record]] = {}
        copies: dict[int, list[Record]] = {}  # Only of lanes that change before their end.
        for span in erase:
            if span.lane not in copies:
                copies[span.lane] = lanes.get(span.lane, [])[:]
            del copies[span.lane][slice(*_bounds(copies[span.lane], span))]
        for record in records:
            lane = record[0]
            if lane not in copies:
                before = tails.get(lane) or lanes.get(lane)
                if before and before[-1][1] < record[1]:
                    tails.setdefault(lane, []).append(record)
                    continue
                copies[lane] = lanes.get(lane, []) + tails.pop(lane, [])
            copy = copies[lane]
            at = bisect_left(copy, record[1], key=_position)
            if at < len(copy) and copy[at][1] == record[1]:
                raise errors.written_twice()
            copy.insert(at, record)
        changes: list[Change] = [(lanes[lane].extend, tail) for lane, tail in tails.items()]
        for lane, copy in copies.items():
            changes.append((setitem, lanes, lane, copy) if copy else (lanes.pop, lane, None))
        return changes


def _bounds(lane: list[Record], span: Span) -> tuple[int, int]:
    return (
        bisect_left(lane, span.first, key=_position),
        bisect_right(lane, span.last, key=_position),
    )


class MemoryStore(ThreadStore, ForkAware):
    """Threads in this process's memory. It opens nothing, so `close` leaves it usable."""

    blocking = False
    shared = False

    def __init__(self) -> None:
        self._threads: dict[str, _Thread] = {}
        self._order: list[tuple[float, str]] = []  # The threads that have a root, oldest first.
        self._lock = threading.Lock()
        self.watch_forks()

    def acquire(
        self, thread_id: str, lease: str, seconds: float, replacing: str | None = None
    ) -> ThreadRow:
        with self._lock:
            thread = self._threads.get(thread_id)
            if thread is None:
                thread = self._threads[thread_id] = _Thread()
            if thread.lease != lease and thread.lease in (None, replacing):
                thread.lease, thread.number = lease, 0
            return thread.row(thread_id)

    def renew(self, leases: Sequence[tuple[str, str]], seconds: float) -> list[str]:
        with self._lock:
            return [lease for thread_id, lease in leases if not self._holds(thread_id, lease)]

    def commit(self, commit: Commit) -> bool:
        thread_id, lease, number, root, records, summary, erase, release = commit
        with self._lock:
            thread = self._threads.get(thread_id)
            if thread is None or thread.lease != lease:
                return False
            if number <= thread.number:
                return True
            changes = thread.plan(records, erase)
            changes += (setattr, thread, "root", root), (setattr, thread, "number", number)
            if summary is not None or thread.root is None:
                now = thread.updated_at if summary is None else time.time()
                changes += self._unlist(thread_id)
                changes += (
                    (insort, self._order, (now, thread_id)),
                    (setattr, thread, "updated_at", now),
                    (setattr, thread, "summary", summary or thread.summary),
                )
            if release:
                changes.append((setattr, thread, "lease", None))
            apply_together(changes)
            return True

    def delete(self, thread_id: str, lease: str) -> bool:
        with self._lock:
            held = self._holds(thread_id, lease)
            if held:
                apply_together([*self._unlist(thread_id), (delitem, self._threads, thread_id)])
            return held

    def read(self, thread_id: str, spans: Sequence[Span]) -> list[list[Record]]:
        with self._lock:
            thread = self._threads.get(thread_id)
            return [thread.find(span) if thread else [] for span in spans]

    def lanes(self, thread_id: str) -> list[int]:
        with self._lock:
            thread = self._threads.get(thread_id)
            return sorted(thread.lanes) if thread else []

    def thread(self, thread_id: str) -> ThreadRow | None:
        with self._lock:
            thread = self._threads.get(thread_id)
            return thread.row(thread_id) if thread else None

    def threads(self, query: ThreadQuery) -> list[ThreadRow]:
        newest = inf if query.older_than is None else time.time() - query.older_than
        page: list[ThreadRow] = []
        with self._lock:
            at = bisect_right(self._order, newest, key=itemgetter(0))
            if query.after is not None:
                at = bisect_left(self._order, tuple(query.after), hi=at)
            while at and len(page) < query.limit:
                at -= 1
                thread_id = self._order[at][1]
                thread = self._threads[thread_id]
                has_status = query.status in (None, thread.summary.status)
                if has_status and thread_id.startswith(query.prefix):
                    page.append(thread.row(thread_id))
        return page

    def before_fork(self) -> None:
        self._lock.acquire()  # So that the child's copy holds no half of a commit.

    def after_fork_in_parent(self) -> None:
        self._lock.release()

    def after_fork_in_child(self) -> None:
        self._lock.release()

    def _unlist(self, thread_id: str) -> list[Change]:
        thread = self._threads[thread_id]
        if thread.root is None:
            return []
        return [(delitem, self._order, bisect_left(self._order, (thread.updated_at, thread_id)))]

    def _holds(self, thread_id: str, lease: str) -> bool:
        thread = self._threads.get(thread_id)
        return thread is not None and thread.lease == lease
