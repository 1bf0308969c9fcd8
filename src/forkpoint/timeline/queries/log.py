"""A thread's checkpoint tree, a page at a time, and its branches."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, pairwise

from forkpoint.errors import UnknownPlaceError, UnknownThreadError
from forkpoint.storage.checkpoint_tuples import created_at
from forkpoint.storage.contract import LAST_POSITION, Span
from forkpoint.storage.reader import Manifest, Point, ThreadReader
from forkpoint.storage.records import Checkpoint, Root, checkpoint_lane
from forkpoint.storage.retention import describe
from forkpoint.timeline.places import MAIN, address, suggestion
from forkpoint.timeline.queries import delta_writes, task_activity
from forkpoint.timeline.queries.value_versions import with_manifests
from forkpoint.timeline.results import BranchSummary, LogEntry, LogPage, Rails, TaskRun

_Row = tuple[Checkpoint, Rails]


def tips(root: Root) -> dict[str, int]:
    """The last checkpoint of each named line, the head's first."""
    named = {name: branch.tip for name, branch in root.branches.items()}
    return {root.checked_out or MAIN: root.head} | named


def branches(reader: ThreadReader) -> list[BranchSummary]:
    row = reader.store.thread(reader.thread_id)
    if row is None:
        raise UnknownThreadError(f"Thread {reader.thread_id!r} has just been deleted.")
    root = reader.root = Root.unpack(row.root, reader.thread_id)
    found = []
    for name, tip in tips(root).items():
        is_head, summary = name == (root.checked_out or MAIN), row.summary
        if not is_head:
            branch = root.branches[name]
            summary = summary._replace(status=branch.status, node=branch.node, error=branch.error)
        info, last = describe(row._replace(summary=summary)), reader.linked("", tip).checkpoint
        place, time = address(reader.thread_id, last), created_at(last)
        found.append(
            BranchSummary(name, place, last.step, is_head, info.status, info.node, info.error, time)
        )
    return found


def log_page(
    reader: ThreadReader,
    namespace: str,
    head: int,
    limit: int | None,
    before: int = LAST_POSITION,
    trunk: int | None = None,
) -> LogPage:
    """`head` is the checkpoint whose line gets the first column.

    `trunk` is one of that line above which there is no other line, so nothing newer need be read.
    """
    rows: list[_Row] = []
    more = False
    for checkpoint, rails in _railed(reader, namespace, head, before, trunk):
        if more := len(rows) == limit:
            break
        rows.append((checkpoint, rails))
    entries = tuple(_Page(reader, namespace, head, rows).entries())
    return LogPage(reader.thread_id, namespace, entries, entries[-1].id if more else None)


def namespace_head(reader: ThreadReader, namespace: str) -> int:
    if not namespace:
        return reader.root.head
    newest = next(reader.visible(namespace), None) or next(chain(*reader.pages(namespace)), None)
    if newest:
        return newest.tick
    store, thread_id = reader.store, reader.thread_id
    lanes = [lane for lane in store.lanes(thread_id) if lane < 0 and lane % 2 == 0][:2000]
    found = store.read(thread_id, [Span(lane, limit=1) for lane in lanes])
    known = [Checkpoint.read(record, thread_id).namespace for record in chain(*found)]
    near = [name for name in known if name.startswith(f"{namespace}:")][:3]
    hint = (
        f" Did you mean {' or '.join(map(repr, near))}?" if near else suggestion(namespace, known)
    )
    raise UnknownPlaceError(f"Thread {thread_id!r} has no subgraph namespace {namespace!r}.{hint}")


def _railed(
    reader: ThreadReader, namespace: str, head: int, before: int, trunk: int | None
) -> Iterator[_Row]:
    """Assign columns from the newest checkpoint on, so that they are the same on every page."""
    waiting = {0: trunk} if trunk else {}  # For each column in use, the checkpoint it leads to.
    newest_first = chain.from_iterable(reader.pages(namespace, 0, trunk or LAST_POSITION, 64))
    for checkpoint, older in pairwise(chain(newest_first, [None])):
        assert checkpoint is not None
        tick, parent = checkpoint.tick, checkpoint.parent
        arriving = sorted(column for column, wanted in waiting.items() if wanted == tick)
        if tick == head:
            column = 0
        elif arriving:
            column = arriving[0]
        else:
            column = next(free for free in range(1, len(waiting) + 2) if free not in waiting)
        for ended in arriving:
            del waiting[ended]
        down = bool(parent) and older is not None
        if older and down and older.tick != parent and parent not in waiting.values():
            span = Span(checkpoint_lane(namespace), parent, parent)
            down = bool(reader.store.read(reader.thread_id, [span])[0])
        if tick < before:
            joins = tuple(other for other in arriving if other != column)
            yield checkpoint, Rails(column, column in arriving, down, joins, tuple(sorted(waiting)))
        if down:
            waiting[column] = parent


class _Page:
    def __init__(self, reader: ThreadReader, namespace: str, head: int, rows: list[_Row]) -> None:
        self._reader, self._head, self._rows = reader, head, rows
        self._points = {p.checkpoint.tick: p for p in reader.with_logs([row[0] for row in rows])}
        for checkpoint, rails in rows:
            is_wanted = rails.down and checkpoint.parent not in self._points
            if is_wanted and (point := reader.at(namespace, checkpoint.parent)):
                self._points[checkpoint.parent] = point
        line = [self._points[tick].checkpoint for tick in sorted(self._points)]
        self._manifests = {c.tick: manifest for c, manifest in with_manifests(reader, line)}
        self._branches = [] if namespace else branches(reader)
        self._names = {branch.id: name for name, branch in reader.root.branches.items()}
        self._runs: dict[int, tuple[TaskRun, ...]] = {}

    def entries(self) -> Iterator[LogEntry]:
        thread_id = self._reader.thread_id
        for checkpoint, rails in self._rows:
            point, parent = self._points[checkpoint.tick], self._points.get(checkpoint.parent)
            place, error = address(thread_id, checkpoint), task_activity.step_error(point)
            ending = [branch for branch in self._branches if branch.place == place]
            waits = any(branch.status == "paused" for branch in ending)
            begun = [r for r in self._task_runs(point) if r.status != "pending" or r.subgraphs]
            yield LogEntry(
                id=checkpoint.id,
                place=place,
                parent=parent and address(thread_id, parent.checkpoint),
                pruned=bool(checkpoint.parent) and parent is None,
                step=checkpoint.step,
                source=checkpoint.source,
                time=created_at(checkpoint),
                ran=self._ran(checkpoint, parent),
                changed=self._changed(checkpoint),
                next=task_activity.next_nodes(checkpoint),
                unfinished=tuple(run for run in begun if run.status != "done"),
                error=error,
                paused=waits or any(run.status == "paused" for run in begun),
                labels=tuple(branch.name for branch in ending),
                branch=self._names.get(checkpoint.branch),
                is_head=checkpoint.tick == self._head,
                on_head=rails.column == 0,
                edited=checkpoint.source == "update",
                author=checkpoint.author,
                rails=rails,
            )

    def _task_runs(self, point: Point) -> tuple[TaskRun, ...]:
        tick = point.checkpoint.tick
        if tick not in self._runs:
            self._runs[tick] = tuple(task_activity.task_runs(self._reader, point).values())
        return self._runs[tick]

    def _ran(self, checkpoint: Checkpoint, parent: Point | None) -> tuple[TaskRun, ...]:
        if parent and task_activity.follows_step(checkpoint, parent.checkpoint):
            return self._task_runs(parent)
        nodes = (
            task_activity.step_of("", checkpoint, None).nodes if checkpoint.source == "loop" else ()
        )
        return tuple(TaskRun(node, "done", None, 0, 0, None, ()) for node in nodes)

    def _changed(self, checkpoint: Checkpoint) -> tuple[str, ...]:
        new = self._manifests[checkpoint.tick]
        nothing: Manifest = new if checkpoint.parent or checkpoint.source == "input" else {}
        old = self._manifests.get(checkpoint.parent, nothing)
        parent, absent = self._points.get(checkpoint.parent), checkpoint.delta_keys or ()
        changed = [key for key in new | old if old.get(key) != new.get(key) and key not in absent]
        return (*changed, *(delta_writes.written_keys(parent, checkpoint) if parent else ()))
