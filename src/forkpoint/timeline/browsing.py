"""Reading calls for a viewer: search the threads, and see what lies around one checkpoint."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import timedelta
from itertools import islice, pairwise

from forkpoint.storage.forks import ancestry
from forkpoint.storage.records import Checkpoint, Source, task_node
from forkpoint.storage.retention import ThreadStatus
from forkpoint.timeline import activity, history
from forkpoint.timeline.places import Place, address, lineage
from forkpoint.timeline.results import LogEntry, ThreadSummary
from forkpoint.timeline.runner import Timeline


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


class Browser(Timeline):
    def search(
        self,
        text: str = "",
        status: ThreadStatus | None = None,
        older_than: timedelta | None = None,
        offset: int = 0,
        limit: int = 50,
    ) -> ThreadPage:
        """Threads whose id, node or error contains `text`, in any case."""
        self._store()
        wanted = text.casefold()
        found = (
            ThreadSummary(*info)
            for info in self._reading.list_threads(status=status, older_than=older_than)
            if wanted in f"{info.thread_id}\0{info.node or ''}\0{info.error or ''}".casefold()
        )
        page = tuple(islice(found, offset, offset + limit + 1))
        return ThreadPage(page[:limit], len(page) > limit)

    def line(self, place: str) -> Line:
        """Every step of the line of history through a place, before it and after it."""
        line, kinds = Line(), dict[Move, int]()
        for parent, checkpoint in pairwise([None, *reversed(_line_through(self._resolve(place)))]):
            assert checkpoint is not None
            nodes = activity.step_of("", checkpoint, parent).nodes
            move = Move(
                checkpoint.source, nodes, tuple(dict.fromkeys(activity.next_nodes(checkpoint)))
            )
            line.refs.append(checkpoint.short_id)
            line.steps.append(checkpoint.step)
            line.moves.append(kinds.setdefault(move, len(kinds)))
        line.kinds = list(kinds)
        return line

    def window(self, place: str, rows: int = 60, newer: int = 20) -> Window:
        """The page of the checkpoint tree that has at most `newer` rows above a place."""
        reader, (here, _), *_ = self._resolve(place)
        pages = reader.pages(here.namespace, first=here.tick + 1, size=256)
        ticks = sorted(checkpoint.tick for page in pages for checkpoint in page)
        head = history.namespace_head(reader, here.namespace)
        page = history.log_page(reader, here.namespace, head, rows, *ticks[newer : newer + 1])
        return Window(page.entries, len(ticks) > newer, page.next_before is not None)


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
