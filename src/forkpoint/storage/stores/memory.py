"""The store behind InMemorySaver."""

from __future__ import annotations

import threading
import time
from bisect import bisect_left, bisect_right, insort
from collections.abc import Sequence
from heapq import nlargest
from operator import itemgetter

from forkpoint.storage.contract import Commit, Record, Span, Store, Summary, ThreadQuery, ThreadRow
from forkpoint.storage.stores import refusals
from forkpoint.storage.stores.forks import ForkAware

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

    def erase(self, span: Span) -> list[Record]:
        lane = self.lanes.get(span.lane, [])
        start, stop = _bounds(lane, span)
        erased = lane[start:stop]
        del lane[start:stop]
        if not lane:
            self.lanes.pop(span.lane, None)
        return erased

    def add(self, records: Sequence[Record]) -> bool:
        """Add all of the records, or none if an address is taken."""
        lanes = self.lanes
        for count, record in enumerate(records):
            lane = lanes.get(record[0])
            if lane is None:
                lanes[record[0]] = [record]
            elif lane[-1][1] < record[1]:
                lane.append(record)
            elif lane[bisect_left(lane, record[1], key=_position)][1] != record[1]:
                insort(lane, record, key=_position)
            else:
                for added in records[:count]:
                    self.erase(Span(added[0], added[1], added[1]))
                return False
        return True


def _bounds(lane: list[Record], span: Span) -> tuple[int, int]:
    return (
        bisect_left(lane, span.first, key=_position),
        bisect_right(lane, span.last, key=_position),
    )


class MemoryStore(Store, ForkAware):
    """Threads in this process's memory. It opens nothing, so `close` leaves it usable."""

    blocking = False
    shared = False

    def __init__(self) -> None:
        self._threads: dict[str, _Thread] = {}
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
            erased = [record for span in erase for record in thread.erase(span)] if erase else ()
            if not thread.add(records):
                thread.add(erased)
                raise refusals.written_twice()
            thread.root, thread.number = root, number
            if summary is not None:
                thread.summary, thread.updated_at = summary, time.time()
            if release:
                thread.lease = None
            return True

    def delete(self, thread_id: str, lease: str) -> bool:
        with self._lock:
            held = self._holds(thread_id, lease)
            if held:
                del self._threads[thread_id]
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
        now = time.time()
        with self._lock:
            matches = (
                (thread.updated_at, thread_id)
                for thread_id, thread in self._threads.items()
                if thread.root is not None
                and query.status in (None, thread.summary.status)
                and thread_id.startswith(query.prefix)
                and (query.older_than is None or thread.updated_at <= now - query.older_than)
                and (query.after is None or (thread.updated_at, thread_id) < query.after)
            )
            page = nlargest(query.limit, matches)
            return [self._threads[thread_id].row(thread_id) for _, thread_id in page]

    def before_fork(self) -> None:
        self._lock.acquire()  # So that the child's copy holds no half of a commit.

    def after_fork_in_parent(self) -> None:
        self._lock.release()

    def after_fork_in_child(self) -> None:
        self._lock.release()

    def _holds(self, thread_id: str, lease: str) -> bool:
        thread = self._threads.get(thread_id)
        return thread is not None and thread.lease == lease
