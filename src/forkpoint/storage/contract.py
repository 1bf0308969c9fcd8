"""The storage contract: what a database must do to hold threads.

A store knows nothing of graphs or checkpoints. For each thread it keeps one row, which
carries the lease, and opaque records addressed by two signed 64-bit integers: a lane and
a position in that lane.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal, NamedTuple

Status = Literal["running", "paused", "failed", "done"]

LAST_POSITION = 2**63 - 1


class Record(NamedTuple):
    """Bytes at an address. An address is written once; positions are never negative.

    Args:
        lane: The sequence that the record belongs to: any signed 64-bit integer.
        position: Its place in that lane, from 0 to `LAST_POSITION`.
        data: The bytes, from none to many megabytes, which the store never interprets.
    """

    lane: int
    position: int
    data: bytes


class Span(NamedTuple):
    """The records of a lane from `first` to `last`, inclusive; with `limit`, the highest ones."""

    lane: int
    first: int = 0
    last: int = LAST_POSITION
    limit: int | None = None


class Summary(NamedTuple):
    """What a list of threads shows. The text has no NUL and no lone surrogate.

    Args:
        status: How the last run ended, or "running".
        node: The node that failed, is waiting, or ran last.
        error: One line about the error of a failed thread.
    """

    status: Status
    node: str | None = None
    error: str | None = None


class ThreadRow(NamedTuple):
    """The one mutable row of a thread: its root record, its summary and its lease."""

    thread_id: str
    root: bytes | None
    """None until the thread's first commit."""
    summary: Summary
    updated_at: float
    """When the row was created or its summary last written: Unix seconds by the store's clock."""
    lease: str | None
    """The holder, or None when the lease is free or has run out."""


class Commit(NamedTuple):
    """One all-or-nothing write to a thread.

    It removes the `erase` spans, adds `records`, replaces the root, sets the summary, and frees the
    lease if `release`. A store that resends a commit whose answer was lost keeps the last `number`
    applied. It returns True for a repeat without applying it, even if the lease was released.
    """

    thread_id: str
    lease: str
    number: int
    """Counts this lease's commits from 1, so that a store that retries can spot a repeat."""
    root: bytes
    records: Sequence[Record] = ()
    summary: Summary | None = None
    """None leaves the summary and `updated_at` as they are."""
    erase: Sequence[Span] = ()
    """Records to remove. These spans have no limit."""
    release: bool = False


class ThreadQuery(NamedTuple):
    """A page of threads, ordered by (`updated_at`, `thread_id`), both descending."""

    status: Status | None = None
    prefix: str = ""
    """The literal start of the id."""
    older_than: float | None = None
    """Seconds since `updated_at`, by the store's clock."""
    after: tuple[float, str] | None = None
    """`updated_at` and `thread_id` of the previous page's last row."""
    limit: int = 100


class ThreadStore(ABC):
    """Subclass this to keep threads in a database of your own.

    Each call is atomic, may block, and may come from any thread. Report a failure of the database
    as StorageError. Take all times from one clock, the database's if it has one.

    A thread id has 1 to 255 characters, with no NUL or lone surrogate. Compare ids exactly, and
    order them by code point, which is the order of their UTF-8 bytes.

    Example:
        class MyStore(ThreadStore): ...

        graph = builder.compile(checkpointer=BaseCheckpointSaver(MyStore()))
    """

    blocking: bool = True
    """False if no call waits for I/O: async runs then call the store on the event loop."""
    shared: bool = True
    """False if no other process can reach the data: leases are not renewed, and never run out."""
    connections: int = 1
    """How many calls can usefully be in progress at once."""

    @abstractmethod
    def acquire(
        self, thread_id: str, lease: str, seconds: float, replacing: str | None = None
    ) -> ThreadRow:
        """Try to take the lease for `seconds`, without waiting, and return the row as it now is.

        It succeeds if the lease is free, has run out, or is held by `lease` or `replacing`.
        A missing row is created with no root and the status "done".

        Args:
            thread_id: The id of the thread.
            lease: The id of the new lease.
            seconds: How long it lasts unless it is renewed.
            replacing: A lease whose holder is known to have ended.
        """

    @abstractmethod
    def renew(self, leases: Sequence[tuple[str, str]], seconds: float) -> list[str]:
        """Extend each (thread id, lease) that is still the holder; return the other leases.

        Args:
            leases: Pairs of a thread id and a lease id.
            seconds: How long from now each lease lasts.
        """

    @abstractmethod
    def commit(self, commit: Commit) -> bool:
        """Apply `commit` durably. Change nothing and return False if its lease is not the holder.

        A lease that has run out stays the holder, also for `renew` and `delete`, until another one
        is acquired.

        Args:
            commit: The new root, and the records to add and to erase.
        """

    @abstractmethod
    def delete(self, thread_id: str, lease: str) -> bool:
        """Remove the row and every record, under the same condition as `commit`.

        Args:
            thread_id: The id of the thread.
            lease: The lease that must be the holder.
        """

    @abstractmethod
    def read(self, thread_id: str, spans: Sequence[Span]) -> list[list[Record]]:
        """The records of each span, by rising position.

        All come from one moment. There may be thousands of spans. A missing thread gives empty
        lists.

        Args:
            thread_id: The id of the thread.
            spans: The ranges to read. The result has one list for each.
        """

    @abstractmethod
    def lanes(self, thread_id: str) -> list[int]:
        """Every lane that has a record, in rising order.

        Args:
            thread_id: The id of the thread.
        """

    @abstractmethod
    def thread(self, thread_id: str) -> ThreadRow | None:
        """The thread's row, if it has one.

        Args:
            thread_id: The id of the thread.
        """

    @abstractmethod
    def threads(self, query: ThreadQuery) -> list[ThreadRow]:
        """One page of the threads that have a root.

        Args:
            query: The filters, and where the page starts.
        """

    def labeled_threads(self, query: ThreadQuery, labels: Sequence[int]) -> list[ThreadRow]:
        """As `threads`, for a search by metadata. Override it to leave threads out with an index.

        A thread may be left out if its lane 6 has no record at position 0, and lacks one at any
        of `labels`. The caller checks those that are returned.

        Args:
            query: The filters, and where the page starts.
            labels: Positions in lane 6. There is at least one.
        """
        return self.threads(query)

    def commit_many(self, commits: Sequence[Commit]) -> list[bool]:
        """Commit to several different threads. Override it to let them share one disk flush.

        Args:
            commits: At most one for each thread. The result has the outcome of each.
        """
        return [self.commit(commit) for commit in commits]

    def refuse_unimported(self, thread_id: str) -> None:  # noqa: B027
        """Called for a thread that the store lacks. Raise if LangGraph's tables here have it.

        Args:
            thread_id: The id of the thread.
        """

    def setup(self) -> None:  # noqa: B027
        """Create what the store needs. Safe to repeat, and never required before use."""

    def reclaim(self) -> None:  # noqa: B027
        """Give back space, after each deletion or pruning. Its errors are only logged."""

    def close(self) -> None:  # noqa: B027
        """Close whatever the store opened itself."""
