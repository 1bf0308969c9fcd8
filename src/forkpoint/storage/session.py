"""A writer's hold on a thread: it stages records and commits them under its lease."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

from forkpoint.storage.contract import Commit, Record, Span, Store, Summary
from forkpoint.storage.events import Event, log_record
from forkpoint.storage.faults import LeaseLostError, StorageError
from forkpoint.storage.framing import new_tuple, seal
from forkpoint.storage.leases import Lease
from forkpoint.storage.reading import ThreadReader
from forkpoint.storage.records import LAST_TICK, ROOT_LANE, SHAPES_LANE, Checkpoint, Root

MOST_COMMIT_BYTES = 768 << 20
"""Of values, as they are stored. PostgreSQL takes at most 1 GB in one message."""


class Session:
    """Shared by a run and its subgraphs. Hold `lock` to stage records that belong together."""

    def __init__(self, store: Store, lease: Lease) -> None:
        assert lease.row is not None
        self.store = store
        self.lease = lease
        self.thread_id = lease.thread_id
        self.summary = lease.row.summary
        """Of the head or the named branch, when the session began."""
        self._first_root = Root.unpack(lease.row.root, self.thread_id)
        self.branch: str | None = None
        """The named branch that this session moves instead of the head."""
        self.lock = threading.RLock()
        self._commit_lock = threading.Lock()
        self._records: list[Record] = []
        self._erased: Sequence[Span] = ()
        self._summary: Summary | None = None
        self._commits = 0
        self._releasing = False
        self._failure: BaseException | None = None
        self.closed = False
        self.adopt(self._first_root, ())

    def adopt(self, root: Root, records: Iterable[Record]) -> None:
        """Replace the root and all that is staged."""
        self.clock, self.head, self.answered = root.clock, root.head, root.answered
        self.shapes, self.branches = list(root.shapes), dict(root.branches)
        self.checked_out = root.checked_out
        self._records, self._erased, self._summary = list(records), (), None
        self._staged_bytes = 0

    def root(self) -> Root:
        return Root(
            self.clock, self.head, self.shapes, self.answered, self.branches, self.checked_out
        )

    def reader(self) -> ThreadReader:
        reader = ThreadReader(self.store, self.thread_id)
        reader.root = self.root()
        return reader

    @property
    def tip(self) -> int:
        return self.head if self.branch is None else self.branches[self.branch].tip

    @property
    def branch_id(self) -> int:
        return 0 if self.branch is None else self.branches[self.branch].id

    def move_tip(self, tick: int) -> None:
        if self.branch is None:
            self.head = tick
        if name := self.branch or self.checked_out:
            self.branches[name] = self.branches[name]._replace(tip=tick)

    def work_on(self, name: str | None) -> None:
        """Move this named branch from now on, and leave the head alone unless it is checked out."""
        if name is not None and name != self.checked_out:
            self.branch, self.summary = name, Summary(*self.branches[name][4:])

    def report(self, summary: Summary) -> None:
        """Set the status of the head or of the named branch, with the next commit."""
        if self.branch is None:
            self._summary = summary
        if name := self.branch or self.checked_out:
            self.branches[name] = self.branches[name]._replace(**summary._asdict())

    def tick(self) -> int:
        if self.clock >= LAST_TICK:
            raise StorageError(
                f"Thread {self.thread_id!r} has reached the limit of {LAST_TICK:,} records. "
                "Start a new thread with its state as the input."
            )
        self.clock += 1
        return self.clock

    def stage(self, record: Record) -> None:
        self._records.append(record)
        self._staged_bytes += len(record[2])

    def stage_checkpoint(self, checkpoint: Checkpoint) -> None:
        self._records.append(checkpoint.record())
        if checkpoint.nesting is None:
            self.move_tip(checkpoint.tick)

    def stage_log(self, checkpoint: Checkpoint, events: Sequence[Event], tick: int = 0) -> int:
        tick = tick or self.tick()
        self._records.append(log_record(checkpoint, tick, events))
        return tick

    def stage_shape(self, fingerprint: int, shape: dict[str, Any]) -> int:
        if fingerprint not in self.shapes:
            self.shapes.append(fingerprint)
            self.stage(seal(SHAPES_LANE, fingerprint, [shape]))
        return self.shapes.index(fingerprint)

    def erase(self, spans: Sequence[Span]) -> None:
        self._erased = [*self._erased, *spans]

    def discard(self) -> None:
        """Forget all that is staged, for a writer that fails before its first commit."""
        if not self._commits:
            self.adopt(self._first_root, ())

    def release_with_next_commit(self) -> None:
        self._releasing = True

    def commit(self) -> None:
        with self._commit_lock:
            if commit := self._take():
                try:
                    held = self._send(commit) if commit.release else self.store.commit(commit)
                except BaseException as error:
                    self._break(error)
                    raise
                if commit.release or not held:
                    self._sent(commit, held)
        if self._failure is not None:
            raise self._failure

    def close(self) -> None:
        self._releasing = True
        self.commit()

    def check(self) -> None:
        """Raise if a commit has failed or the thread was taken over."""
        if self._failure is not None:
            raise self._failure

    def _take(self) -> Commit | None:
        with self.lock:
            if self.closed or not (
                self._records or self._summary or self._erased or self._releasing
            ):
                return None
            if self._staged_bytes > MOST_COMMIT_BYTES or self.lease.inherited:
                self._records = []
                self._break(self._refusal())
                return None
            self._commits += 1
            self._staged_bytes = 0
            root = (
                self.clock,
                self.head,
                self.shapes,
                self.answered,
                self.branches,
                self.checked_out,
            )
            fields = (
                self.thread_id,
                self.lease.id,
                self._commits,
                seal(ROOT_LANE, 0, root).data,
                self._records,
                self._summary,
                self._erased,
                self._releasing,
            )
            self._records, self._erased, self._summary = [], (), None
            return new_tuple(Commit, fields)

    def _refusal(self) -> Exception:
        if self.lease.inherited:
            return LeaseLostError(
                f"This run of thread {self.thread_id!r} began before os.fork(), so it belongs to "
                "the parent process and writes nothing here. Start a new run in the child."
            )
        return StorageError(
            f"One commit to thread {self.thread_id!r} would store {self._staged_bytes >> 20:,} "
            f"MiB, and the limit is {MOST_COMMIT_BYTES >> 20} MiB, so it was not made. Write the "
            "large values in separate steps, or store references to them."
        )

    def _is_void(self, commit: Commit) -> bool:
        """Whether it ends a session that has left the thread without a checkpoint."""
        return commit.release and not self.head

    def _send(self, commit: Commit) -> bool:
        if self._is_void(commit):
            return self.store.delete(self.thread_id, self.lease.id)
        return self.store.commit(commit)

    def _sent(self, commit: Commit, held: bool) -> None:
        if not held:
            self.lease.lost = True
            try:
                self.lease.check()
            except Exception as error:
                self._break(error)
        elif commit.release:
            self.closed = True
            self.lease.end()

    def _break(self, error: BaseException) -> None:
        # Whether a failed commit took effect is unknown, so nothing may be built on it. The
        # lease is left to run out; this process can take it again at once.
        self._failure = error
        self.closed = True
        self.lease.end()


def commit_together(store: Store, sessions: Sequence[Session]) -> None:
    """Commit several sessions with one flush. Each then reports its own fate in `check`."""
    with ExitStack() as locks:
        taken: list[tuple[Session, Commit]] = []
        for session in sorted(set(sessions), key=id):  # A fixed order cannot deadlock.
            locks.enter_context(session._commit_lock)
            if commit := session._take():
                taken.append((session, commit))
        batch = [pair for pair in taken if not pair[0]._is_void(pair[1])]
        try:
            held = store.commit_many([commit for _, commit in batch]) if batch else []
            for (session, commit), kept in zip(batch, held, strict=True):
                session._sent(commit, kept)
            for session, commit in taken:
                if session._is_void(commit):
                    session._sent(commit, session._send(commit))
        except Exception as error:
            for session, _ in taken:
                if not session.closed:
                    session._break(error)
