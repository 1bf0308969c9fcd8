"""A writer's hold on a thread: it stages records and commits them under its lease."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from hashlib import blake2b
from typing import Any

from forkpoint.codec import Image, pack
from forkpoint.errors import LeaseLostError, StorageError
from forkpoint.storage.contract import Commit, Record, Span, Summary, ThreadStore
from forkpoint.storage.framing import seal
from forkpoint.storage.labels import labels_of
from forkpoint.storage.leases import Lease
from forkpoint.storage.reader import ThreadReader
from forkpoint.storage.records import (
    LABELS_LANE,
    LAST_TICK,
    ROOT_LANE,
    SHAPES_LANE,
    Checkpoint,
    OpenLog,
    Root,
    SharedValue,
    Stored,
)
from forkpoint.storage.revisions import Chain
from forkpoint.storage.task_log import Event, log_record

MOST_COMMIT_BYTES = 768 << 20
"""Of values, as they are stored. PostgreSQL takes at most 1 GB in one message."""
_MOST_SHARED = 12
_MOST_OPEN_LOGS = 64  # The root is rewritten at each commit, so a wide step must not swell it.


class Session:
    """Shared by a run and its subgraphs. Hold `lock` to stage records that belong together."""

    def __init__(self, store: ThreadStore, lease: Lease) -> None:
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
        self._unconfirmed: Commit | None = None
        """The commit in progress, or one whose outcome is unknown after Ctrl-C."""
        self.confirmed = 0
        """The number of the last commit that is known to be stored."""
        self._releasing = False
        self._failure: BaseException | None = None
        self.closed = False
        self.adopt(self._first_root, ())

    def adopt(self, root: Root, records: Iterable[Record]) -> None:
        """Replace the root and all that is staged."""
        self.clock, self.head, self.answered = root.clock, root.head, root.answered
        self.shapes, self.branches = list(root.shapes), dict(root.branches)
        self.checked_out, self.nonce, self.labeled = root.checked_out, root.nonce, root.labeled
        self.deleted = root.deleted
        self.pruned_at = root.clock if root.pruned_at is None else root.pruned_at
        self._open_logs = {log.tick: log for log in root.open_logs}
        self._shared: dict[bytes, Stored] = dict(root.shared)
        self._chains: defaultdict[str, Chain] = defaultdict(Chain)
        self._records, self._erased, self._summary = list(records), (), None
        self._staged_bytes = 0

    def root(self) -> Root:
        logs = list(self._open_logs.values())
        return Root(
            self.clock,
            self.head,
            self.shapes,
            self.answered,
            self.branches,
            self.checked_out,
            logs,
            self.pruned_at,
            self.nonce,
            self.labeled,
            [SharedValue(*item) for item in self._shared.items()] if self._shared else (),
            self.deleted,
        )

    def reader(self) -> ThreadReader:
        reader = ThreadReader(self.store, self.thread_id)
        # The reader cannot see staged records, so it must not expect them.
        reader.root = self.root()._replace(open_logs=self._first_root.open_logs)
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
            self.branch, self.summary = name, Summary(*self.branches[name][4:7])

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

    def stage_checkpoint(self, checkpoint: Checkpoint, results: Sequence[Event] = ()) -> None:
        """`results` close its parent's log. `checkpoint.parent_records` must count them."""
        self._records.append(checkpoint.record())
        if results:  # After the checkpoint, which has the routes that these results leave out.
            record = log_record(checkpoint.namespace, checkpoint.parent, self.tick(), results)
            self._records.append(record)
        logs = self._open_logs
        if checkpoint.nesting is None:
            self.move_tip(checkpoint.tick)
            if logs:
                tips = (self.head, *(branch.tip for branch in self.branches.values()))
                self._open_logs = {tick: logs[tick] for tick in tips if tick in logs}
            return
        logs.pop(checkpoint.parent, None)
        logs[checkpoint.tick] = OpenLog(checkpoint.tick, checkpoint.nesting.owner, 0)
        if len(logs) > _MOST_OPEN_LOGS:
            del logs[next(log.tick for log in logs.values() if log.owner)]

    def store_repeated(self, name: str, image: Image, across_runs: bool) -> Stored:
        """Store a value as a change to the last of this name, or not at all if it is known."""
        key = blake2b(pack(image), digest_size=12).digest() if across_runs else b""
        stored = self._shared.pop(key, None) or self._chains[name].advance(image, self)
        if across_runs and type(stored) is list:
            self._shared = dict([*self._shared.items(), (key, stored)][-_MOST_SHARED:])
        return stored

    def log_records(self, tick: int) -> int:
        """How many records the log of a checkpoint with no child is known to have."""
        return log.records if (log := self._open_logs.get(tick)) else 0

    def stage_log(self, checkpoint: Checkpoint, events: Sequence[Event], tick: int = 0) -> int:
        tick, at = tick or self.tick(), checkpoint.tick
        self._records.append(log_record(checkpoint.namespace, at, tick, events))
        owner = checkpoint.nesting.owner if checkpoint.nesting else 0
        if not owner or at in self._open_logs or len(self._open_logs) < _MOST_OPEN_LOGS:
            self._open_logs[at] = OpenLog(at, owner, self.log_records(at) + 1)
        return tick

    def savepoint(self) -> Callable[[], None]:
        """A function that takes back whatever is staged from now on. Hold `lock` meanwhile."""
        records, erased, head, shapes = self._records, self._erased, self.head, len(self.shapes)
        count, labeled = len(records), self.labeled
        branches, logs, answered = self.branches.copy(), self._open_logs.copy(), self.answered

        def roll_back() -> None:
            del records[count:], self.shapes[shapes:]
            self._records, self._erased = records, erased
            self.head, self.branches, self._open_logs = head, branches, logs
            self.answered, self.labeled = answered, labeled
            self._shared = {}
            self._chains.clear()

        return roll_back

    def stage_shape(self, fingerprint: int, shape: dict[str, Any]) -> int:
        if fingerprint not in self.shapes:
            self.shapes.append(fingerprint)
            self.stage(seal(SHAPES_LANE, fingerprint, [shape]))
        return self.shapes.index(fingerprint)

    def label(self, metadata: Mapping[str, Any]) -> None:
        """Index a run's metadata, unless the run before it had the same."""
        labels = labels_of(metadata)
        if labels and self.labeled not in (None, _digest(labels)):
            spans = [Span(LABELS_LANE, at, at) for at in labels] if self.labeled else []
            self._stage_labels(labels, spans)

    def relabel(self, labels: Collection[int]) -> None:
        """Make these all of the thread's labels."""
        self._stage_labels(labels, [Span(LABELS_LANE)])

    def _stage_labels(self, labels: Collection[int], replaced: Sequence[Span]) -> None:
        if replaced:
            self._erased = [*self._erased, *replaced]
            self._records = [
                record
                for record in self._records
                if record[0] != LABELS_LANE
                or not any(span.first <= record[1] <= span.last for span in replaced)
            ]
        self._records += [seal(LABELS_LANE, label, ()) for label in labels]
        self.labeled = _digest(labels)

    def replace(self, record: Record) -> None:
        """Stage a record whose address may be in use."""
        self._records = [staged for staged in self._records if staged[:2] != record[:2]]
        self._erased = [*self._erased, Span(record.lane, record.position, record.position)]
        self.stage(record)

    def erase(self, spans: Sequence[Span]) -> None:
        self._erased = [*self._erased, *spans]
        if spans:
            self.pruned_at, self._shared = self.tick(), {}

    def release_with_next_commit(self) -> None:
        self._releasing = True

    def commit(self, number: int = 0) -> None:
        """Commit what is staged. With a `number`, skip that if that commit is already stored."""
        with self._commit_lock:
            try:
                if commit := self._unconfirmed:
                    self._sent(commit, self._has_arrived(commit) or self._send(commit))
                if not 0 < number <= self.confirmed and (commit := self._take()):
                    self._sent(commit, self._send(commit))
            except Exception as error:
                self._break(error)
        if self._failure is not None:
            raise self._failure

    def _has_arrived(self, commit: Commit) -> bool:
        """New records always change the root. A commit with none can safely be repeated."""
        row = self.store.thread(self.thread_id)
        return bool(commit.records) and row is not None and row.root == commit.root

    def close(self) -> None:
        self._releasing = True
        self.commit()

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def check(self) -> None:
        """Raise if a commit has failed or the thread was taken over."""
        if self._failure is not None:
            raise self._failure

    def _take(self) -> Commit | None:
        with self.lock:
            if (
                self._unconfirmed
                or self.closed
                or not (self._records or self._summary or self._erased or self._releasing)
            ):
                return None
            if self._staged_bytes > MOST_COMMIT_BYTES or self.lease.inherited:
                self._records = []
                self._break(self._refusal())
                return None
            self.lease.commits += 1
            commit = Commit(
                self.thread_id,
                self.lease.id,
                self.lease.commits,
                seal(ROOT_LANE, 0, self.root()).data,
                self._records,
                self._summary,
                self._erased,
                self._releasing,
            )
            # No call comes between these lines, so Ctrl-C cannot either.
            self._unconfirmed, self._staged_bytes = commit, 0
            self._records, self._erased, self._summary = [], (), None
            return commit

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
        return commit.release and not (self.head or self.nonce)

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
        else:
            self.confirmed = commit.number
            if commit.release:
                self.closed = True
                self.lease.end()
        self._unconfirmed = None

    def _break(self, error: BaseException) -> None:
        # Whether a failed commit took effect is unknown, so nothing may be built on it. The
        # lease is left to run out; this process can take it again at once.
        self._failure, self._unconfirmed, self.closed = error, None, True
        self.lease.end()


def _digest(labels: Collection[int]) -> int:
    return sum(labels) % 2**63


def commit_together(store: ThreadStore, sessions: Sequence[Session]) -> None:
    """Commit several sessions with one flush. Each session's `check` raises if its own failed."""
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
