"""Reading calls for a viewer: search the threads, and see what lies around one checkpoint."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import timedelta
from itertools import islice, pairwise
from typing import NamedTuple

from forkpoint.applications import App
from forkpoint.storage.contract import Span
from forkpoint.storage.fork_writer import ancestry
from forkpoint.storage.reader import ThreadReader
from forkpoint.storage.records import Checkpoint, Root, Source, checkpoint_lane, task_node
from forkpoint.storage.retention import FailureReason, ThreadStatus
from forkpoint.storage.saver import BaseCheckpointSaver, WrapsSaver
from forkpoint.timeline.places import MAIN, Place, address, lineage
from forkpoint.timeline.queries import log, task_activity
from forkpoint.timeline.results import LogEntry, ThreadSummary
from forkpoint.timeline.timeline import File, Timeline

_MOST_SEEN = 1000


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


class Browser(Timeline):
    def __init__(self, db: BaseCheckpointSaver | WrapsSaver | File, app: App | None = None) -> None:
        super().__init__(db, app)
        self._seen: dict[str, _Seen] = {}

    def search(
        self,
        text: str = "",
        status: ThreadStatus | None = None,
        older_than: timedelta | None = None,
        offset: int = 0,
        limit: int = 50,
        reason: FailureReason | None = None,
    ) -> ThreadPage:
        """Threads whose id, node or whole error contains `text`, in any case."""
        self._store()
        found = (
            ThreadSummary(*info, info.reason)
            for info in self._reading.list_threads(
                status=status, reason=reason, older_than=older_than, search=text
            )
        )
        page = tuple(islice(found, offset, offset + limit + 1))
        return ThreadPage(page[:limit], len(page) > limit)

    def line(self, place: str) -> Line:
        """Every step of the line of history through a place, before it and after it."""
        line, known = Line(), dict[tuple[object, ...], int]()
        parent, before = None, tuple[str, ...]()
        for checkpoint in reversed(_line_through(self._resolve(place))):
            is_repeat = parent is not None and checkpoint.tasks == parent.tasks
            upcoming = (
                before if is_repeat else (*dict.fromkeys(task_activity.next_nodes(checkpoint)),)
            )
            follows = task_activity.follows_step(checkpoint, parent)
            key = (checkpoint.source, follows, before, upcoming, *checkpoint.last)
            if key not in known:
                known[key] = len(line.kinds)
                nodes = task_activity.step_of("", checkpoint, parent).nodes
                line.kinds.append(Move(checkpoint.source, nodes, upcoming))
            line.refs.append(checkpoint.short_id)
            line.steps.append(checkpoint.step)
            line.moves.append(known[key])
            parent, before = checkpoint, upcoming
        return line

    def window(self, place: str, rows: int = 60, newer: int = 20) -> Window:
        """The page of the checkpoint tree that has at most `newer` rows above a place."""
        reader, (here, _), *_ = self._resolve(place)
        later = Span(checkpoint_lane(here.namespace), here.tick + 1)
        ticks = [record.position for record in reader.store.read(reader.thread_id, [later])[0]]
        head = log.namespace_head(reader, here.namespace)
        page = log.log_page(reader, here.namespace, head, rows, *ticks[newer : newer + 1])
        return Window(page.entries, len(ticks) > newer, page.next_before is not None)

    def _resolve(self, place: object) -> Place:
        """Resolve with a cache, since finding a checkpoint's branch reads all later history."""
        if not isinstance(place, str):
            return super()._resolve(place)
        if seen := self._seen.get(place):
            reader = ThreadReader(self._store(), seen.thread_id)
            point = reader.root == seen.root and reader.at(seen.at.namespace, seen.at.tick)
            if point and point.checkpoint.id == seen.at.id:
                return Place(reader, point, seen.branch, seen.tip)
        found = super()._resolve(place)
        root, here = found.reader.root, found.point.checkpoint
        if len(self._seen) > _MOST_SEEN:
            self._seen.clear()
        seen = self._seen[place] = _Seen(found.thread_id, root, here, found.branch, found.tip)
        line = found.branch or root.checked_out or MAIN
        if log.tips(root)[line] == found.tip:
            self._seen[f"{found.thread_id}@{line}:{here.short_id}"] = seen
        return found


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
    """Newest first. In a subgraph, it ends where the call stands."""
    reader, here = place.reader, place.point.checkpoint
    ends = [place.tip]
    if here.nesting:
        calls = [
            call for outer in ancestry(reader, place.point)[-2:-1] for call in outer.log.calls()
        ]
        points = [reader.position(call) for call in calls if call.namespace == here.namespace]
        ends = [point.checkpoint.tick for point in points if point]
    for end in ends:
        line = list(lineage(reader, here.namespace, end))
        if any(checkpoint.tick == here.tick for checkpoint in line):
            return line
    return list(lineage(reader, here.namespace, here.tick))
