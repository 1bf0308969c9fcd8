"""Reading calls for a viewer: search the threads, and see what lies around one checkpoint."""

from __future__ import annotations

import threading
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from itertools import islice, pairwise
from typing import NamedTuple

from forkpoint.applications import App
from forkpoint.errors import DamagedRecordError, StorageError
from forkpoint.storage.backends.sqlite.store import SqliteStore
from forkpoint.storage.contract import LAST_POSITION, Span, ThreadStore
from forkpoint.storage.encrypted_store import backend_of
from forkpoint.storage.fork_writer import ancestry
from forkpoint.storage.reader import ThreadReader
from forkpoint.storage.records import Checkpoint, Root, Source, checkpoint_lane, task_node
from forkpoint.storage.retention import FailureReason, ThreadStatus
from forkpoint.storage.saver import BaseCheckpointSaver, WrapsSaver
from forkpoint.storage.thread_filter import Since, Where
from forkpoint.timeline.places import MAIN, Place, address, lineage
from forkpoint.timeline.queries import log, task_activity
from forkpoint.timeline.results import LogEntry, ThreadSummary
from forkpoint.timeline.timeline import File, Timeline

_MOST_SEEN = 1000
_MOST_LINES = 8


@dataclass(frozen=True, slots=True)
class ThreadPage:
    threads: tuple[ThreadSummary, ...]
    more: bool


@dataclass(frozen=True, slots=True)
class Move:
    source: Source
    nodes: tuple[str, ...]
    """The nodes whose step made the checkpoint."""
    next: tuple[str, ...]


@dataclass(slots=True)
class Line:
    """A line of history, oldest first, in columns since it can be long."""

    refs: list[str] = field(default_factory=list)
    """THREAD@REF is the checkpoint's place."""
    steps: list[int] = field(default_factory=list)
    moves: list[int] = field(default_factory=list)
    """Indexes into `kinds`."""
    kinds: list[Move] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Window:
    """A page of the checkpoint tree, newest first."""

    entries: tuple[LogEntry, ...]
    has_newer: bool
    has_older: bool


@dataclass(frozen=True, slots=True)
class Around:
    """The checkpoint of an enclosing graph, and its node that runs the subgraph."""

    place: str
    node: str


class _Seen(NamedTuple):
    """A resolved place. It is valid until the next commit changes the thread's root."""

    thread_id: str
    root: Root
    at: Checkpoint
    branch: str | None
    tip: int


class _Traced(NamedTuple):
    """A line that was read before. It holds until the thread is pruned."""

    end: Checkpoint
    pruned_at: int | None
    line: Line


class Browser(Timeline):
    def __init__(self, db: BaseCheckpointSaver | WrapsSaver | File, app: App | None = None) -> None:
        super().__init__(db, app)
        self._seen: dict[tuple[str | None, str], _Seen] = {}
        self._traced: dict[str, _Traced] = {}
        self._tracing = threading.Lock()
        self.file = 0
        """Tells the SQLite file that was read last from another at the same path."""

    def search(
        self,
        text: str = "",
        status: ThreadStatus | None = None,
        older_than: timedelta | None = None,
        offset: int = 0,
        limit: int = 50,
        reason: FailureReason | None = None,
        since: Since | None = None,
        where: Where | None = None,
    ) -> ThreadPage:
        """Threads whose id, node or whole error contains `text`, in any case."""
        self._store()
        found = (
            ThreadSummary(*info, info.reason)
            for info in self._reading.list_threads(
                status=status,
                reason=reason,
                older_than=older_than,
                search=text,
                since=since,
                where=where,
            )
        )
        page = tuple(islice(found, offset, offset + limit + 1))
        return ThreadPage(tuple(map(self._with_node, page[:limit])), len(page) > limit)

    def _with_node(self, thread: ThreadSummary) -> ThreadSummary:
        """A run writes its node to the thread's row only when it ends."""
        if thread.node is None and thread.status in ("running", "stalled"):
            with suppress(DamagedRecordError):
                if head := ThreadReader(self._store(), thread.thread_id).find("", None):
                    nodes = (*task_activity.next_nodes(head.checkpoint), *head.checkpoint.last)
                    return replace(thread, node=next(iter(nodes), None))
        return thread

    def line(self, place: str) -> Line:
        """Every step of the line of history through a place, before it and after it."""
        found = self._resolve(place)
        reader, here = found.reader, found.point.checkpoint
        if here.nesting:
            return _extended(Line(), None, _line_through(found))
        with self._tracing:  # A page asks for its line and its window at once.
            line = self._line_to(reader, found.tip)
        if here.short_id in line.refs:
            return line
        return _extended(Line(), None, list(lineage(reader, "", here.tick)))

    def _line_to(self, reader: ThreadReader, tip: int) -> Line:
        known, newer = self._traced.get(reader.thread_id), list[Checkpoint]()
        for checkpoint in lineage(reader, "", tip):
            if known and (known.end, known.pruned_at) == (checkpoint, reader.root.pruned_at):
                line = _extended(known.line, checkpoint, newer)
                break
            newer.append(checkpoint)
        else:
            line = _extended(Line(), None, newer)
        if len(self._traced) > _MOST_LINES:
            self._traced.clear()
        if newer:
            self._traced[reader.thread_id] = _Traced(newer[0], reader.root.pruned_at, line)
        return line

    def window(self, place: str, rows: int = 60, newer: int = 20) -> Window:
        """The page of the checkpoint tree that has at most `newer` rows above a place."""
        reader, (here, _), _, tip = self._resolve(place)
        later = Span(checkpoint_lane(here.namespace), here.tick + 1)
        ticks = [record.position for record in reader.store.read(reader.thread_id, [later])[0]]
        head = log.namespace_head(reader, here.namespace)
        before, trunk = ticks[newer] if len(ticks) > newer else LAST_POSITION, None
        if len(ticks) > newer and not here.nesting and tip == head == ticks[-1]:
            refs = self.line(place).refs
            if refs[-len(ticks) - 1 :][:1] == [here.short_id]:  # Every later one is on this line.
                trunk = before
        page = log.log_page(reader, here.namespace, head, rows, before, trunk)
        return Window(page.entries, len(ticks) > newer, page.next_before is not None)

    def _store(self) -> ThreadStore:
        """The store, following a SQLite file that was replaced while a viewer stayed open."""
        store = super()._store()
        if isinstance(backend := backend_of(store), SqliteStore):
            if not (file := backend._follow_file()) and self.file:
                raise StorageError("The database's file has been removed or moved.")
            self.file = file
        return store

    def _resolve(self, place: object) -> Place:
        """Resolve with a cache, since finding a checkpoint's branch reads all later history."""
        if not isinstance(place, str):
            return super()._resolve(place)
        bound = getattr(place, "thread_id", None)
        if seen := self._seen.get((bound, place)):
            reader = ThreadReader(self._store(), seen.thread_id)
            point = reader.root == seen.root and reader.at(seen.at.namespace, seen.at.tick)
            if point and point.checkpoint.id == seen.at.id:
                return Place(reader, point, seen.branch, seen.tip)
        found = super()._resolve(place)
        root, here = found.reader.root, found.point.checkpoint
        if len(self._seen) > _MOST_SEEN:
            self._seen.clear()
        seen = self._seen[bound, place] = _Seen(
            found.thread_id, root, here, found.branch, found.tip
        )
        line = found.branch or root.checked_out or MAIN
        if log.tips(root)[line] == found.tip:
            self._seen[bound, f"{found.thread_id}@{line}:{here.short_id}"] = seen
        return found


def _extended(start: Line, parent: Checkpoint | None, newer: list[Checkpoint]) -> Line:
    """A copy of a line that ends at `parent`, with these checkpoints, given newest first."""
    line = Line([*start.refs], [*start.steps], [*start.moves], [*start.kinds])
    known = dict[tuple[object, ...], int]()
    before = line.kinds[line.moves[-1]].next if parent else ()
    for checkpoint in reversed(newer):
        is_repeat = parent is not None and checkpoint.tasks == parent.tasks
        upcoming = before if is_repeat else (*dict.fromkeys(task_activity.next_nodes(checkpoint)),)
        follows = task_activity.follows_step(checkpoint, parent)
        key = (checkpoint.source, follows, before, upcoming, *checkpoint.last)
        if key not in known:
            nodes = task_activity.step_of("", checkpoint, parent).nodes
            if (move := Move(checkpoint.source, nodes, upcoming)) not in line.kinds:
                line.kinds.append(move)
            known[key] = line.kinds.index(move)
        line.refs.append(checkpoint.short_id)
        line.steps.append(checkpoint.step)
        line.moves.append(known[key])
        parent, before = checkpoint, upcoming
    return line


def parent_of(place: Place) -> Place | None:
    """None at the start, and where history is pruned."""
    checkpoint = place.point.checkpoint
    point = checkpoint.parent and place.reader.at(checkpoint.namespace, checkpoint.parent)
    return place._replace(point=point) if point else None


def around(place: Place) -> tuple[Around, ...]:
    """The graphs around a subgraph's checkpoint, outermost first."""
    found = []
    for outer, inner in pairwise(ancestry(place.reader, place.point)):
        calls = (c for c in outer.log.calls() if c.namespace == inner.checkpoint.namespace)
        node = next((task_node(outer.checkpoint.tasks[call.task]) for call in calls), "subgraph")
        found.append(Around(address(place.thread_id, outer.checkpoint), node))
    return tuple(found)


def _line_through(place: Place) -> list[Checkpoint]:
    """A subgraph's line, newest first. It ends where the call stands."""
    reader, here = place.reader, place.point.checkpoint
    calls = [call for outer in ancestry(reader, place.point)[-2:-1] for call in outer.log.calls()]
    points = [reader.position(call) for call in calls if call.namespace == here.namespace]
    ends = [point.checkpoint.tick for point in points if point]
    for end in ends:
        line = list(lineage(reader, here.namespace, end))
        if any(checkpoint.tick == here.tick for checkpoint in line):
            return line
    return list(lineage(reader, here.namespace, here.tick))
