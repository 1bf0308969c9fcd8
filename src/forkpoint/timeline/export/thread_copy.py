"""A whole thread in memory: taken without a lease, and checked to be complete."""

from __future__ import annotations

from collections.abc import Iterator

from forkpoint.compat import cached_property
from forkpoint.errors import DamagedRecordError, ThreadBusyError, UnknownThreadError
from forkpoint.storage.backends.memory import MemoryStore
from forkpoint.storage.contract import Commit, Record, Span, Summary, ThreadStore
from forkpoint.storage.framing import Undecrypted, damaged, seal
from forkpoint.storage.labels import scan_labels
from forkpoint.storage.reader import Point, ThreadReader
from forkpoint.storage.records import (
    ALIASES_LANE,
    FIRST_TICK,
    LABELS_LANE,
    LAST_TICK,
    ROOT_LANE,
    SHAPES_LANE,
    Checkpoint,
    Root,
)
from forkpoint.storage.retention import all_records
from forkpoint.storage.session import Session
from forkpoint.storage.task_log import WHOLE_STEP, Log
from forkpoint.timeline.queries.value_versions import with_manifests

_ATTEMPTS = 5


def holds_checkpoints(lane: int) -> bool:
    return lane <= 0 and lane % 2 == 0


def holds_logs(lane: int) -> bool:
    return lane < SHAPES_LANE and lane % 2 == 1


class ThreadCopy:
    def __init__(self, thread_id: str, root: Root, summary: Summary, records: list[Record]) -> None:
        self.thread_id, self.root, self.summary = thread_id, root, summary
        self.records = sorted(records)

    @classmethod
    def take(cls, store: ThreadStore, thread_id: str) -> ThreadCopy:
        """The thread as of one commit.

        A run only adds records, with ticks above the clock of the root that was read, so those
        are left out. A prune or a delete takes records away, and then the copy starts again.
        """
        problem: DamagedRecordError | None = None
        for _ in range(_ATTEMPTS):
            row = store.thread(thread_id)
            if row is None or row.root is None:
                raise UnknownThreadError(f"Thread {thread_id!r} has just been deleted.")
            root = Root.unpack(row.root, thread_id)._replace(labeled=None)
            records = [r for r in all_records(store, thread_id) if _is_within(root, r)]
            for record in records:
                if type(record.data) is Undecrypted:
                    raise record.data.error
            copy = cls(thread_id, root, row.summary, records)
            if not copy._is_still_in(store):
                problem = None
                continue
            try:
                copy.check()
            except DamagedRecordError as error:
                problem = error
            else:
                return copy
        raise problem or ThreadBusyError(
            f"Thread {thread_id!r} was being pruned all the while it was copied. Try again."
        )

    def write_to(self, session: Session) -> None:
        """Make it the session's thread, which must have no checkpoints."""
        session.adopt(self.root, self.records)
        session.relabel(scan_labels(self.reader))
        session.report(self.summary)

    def _is_still_in(self, store: ThreadStore) -> bool:
        kept = [r for r in self.records if r.lane < SHAPES_LANE]
        if self.root.pruned_at is not None:  # Format 1 does not say.
            row = store.thread(self.thread_id)
            if Root.unpack(row and row.root, self.thread_id).pruned_at != self.root.pruned_at:
                return False
            # A namesake of a deleted thread has other checkpoints, each with a random nonce.
            kept = [record for record in kept if record[:2] == (0, self.root.head)]
        firsts = {record.lane: record.position for record in reversed(kept)}
        spans = [Span(lane, first) for lane, first in firsts.items()]
        pages = (
            store.read(self.thread_id, spans[at : at + 500]) for at in range(0, len(spans), 500)
        )
        return {r for page in pages for records in page for r in records}.issuperset(kept)

    @cached_property
    def sealed_root(self) -> bytes:
        return seal(ROOT_LANE, 0, self.root).data

    @cached_property
    def reader(self) -> ThreadReader:
        store = MemoryStore()
        store.acquire(self.thread_id, "copy", 1)
        store.commit(
            Commit(self.thread_id, "copy", 1, self.sealed_root, self.records, release=True)
        )
        return ThreadReader(store, self.thread_id)

    @cached_property
    def points(self) -> list[Point]:
        """Every checkpoint of every namespace, each namespace oldest first."""
        points: dict[tuple[int, int], Point] = {}
        for record in self.records:
            if holds_checkpoints(record.lane):
                points[record[:2]] = Point(Checkpoint.read(record, self.thread_id), Log())
            elif holds_logs(record.lane):
                if (point := points.get((record.lane - 1, record.position >> 32))) is None:
                    raise damaged(self.thread_id, f"log record {record.position} has no checkpoint")
                point.log.read(record, self.thread_id)
        return list(points.values())

    def check(self) -> None:
        """Raise DamagedRecordError unless all that the thread refers to is here."""
        root, reader = self.root, self.reader
        self._expect(FIRST_TICK < root.head <= root.clock <= LAST_TICK, "its clock is out of range")
        self._expect(all(_is_within(root, r) for r in self.records), "a record is past its clock")
        self._expect(root.checked_out in (None, *root.branches), "its current branch is missing")
        for tip in (root.head, *(branch.tip for branch in root.branches.values())):
            reader.linked("", tip)
        for position in root.shapes:
            reader.shape_at(position)
        for checkpoint, log in self.points:
            tasks = range(WHOLE_STEP, len(checkpoint.tasks))
            sound = 0 <= checkpoint.parent < checkpoint.tick
            sound &= checkpoint.shape in range(len(root.shapes))
            sound &= all(event.task in tasks for _, event in log.entries)
            self._expect(sound, f"checkpoint record {checkpoint.tick} makes no sense")
        checkpoints = [point.checkpoint for point in self.points]
        wanted = [stored for point in self.points for stored in point.task_values()]
        wanted += [checkpoint.metadata for checkpoint in checkpoints]
        for _, manifest in with_manifests(reader, checkpoints):
            wanted += [stored for stored in manifest.values() if type(stored) is list]
        reader.values.fetch(wanted)

    def _expect(self, condition: bool, problem: str) -> None:
        if not condition:
            raise damaged(self.thread_id, problem)

    def in_lanes_of_values(self) -> Iterator[Record]:
        return (record for record in self.records if record.lane >= FIRST_TICK)


def _is_within(root: Root, record: Record) -> bool:
    if record.lane == SHAPES_LANE:
        return record.position in root.shapes
    if record.lane == LABELS_LANE:  # A digest would give a redacted value away.
        return False
    if record.lane == ALIASES_LANE:  # Its position is a hash.
        return record.position >= 0
    tick = record.position & 0xFFFF_FFFF if holds_logs(record.lane) else record.position
    return record.position >= 0 and tick <= root.clock
