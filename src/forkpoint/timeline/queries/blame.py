"""Who wrote a value: the step, the task in it, and the node inside that task's subgraphs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import NamedTuple

from forkpoint.codec import Image, equal, pack
from forkpoint.constants import START
from forkpoint.storage.checkpoint_tuples import created_at
from forkpoint.storage.reader import Point, ThreadReader
from forkpoint.storage.records import Checkpoint, TaskKind, task_kind, task_node
from forkpoint.storage.task_log import Entered, Finished
from forkpoint.timeline import image_view
from forkpoint.timeline.image_view import MISSING, window
from forkpoint.timeline.paths import Path, format_path
from forkpoint.timeline.places import Place, address
from forkpoint.timeline.queries import delta_writes, task_activity
from forkpoint.timeline.queries.blame_walk import LastChange, PathTrace, trace_keys
from forkpoint.timeline.queries.value_versions import Versions
from forkpoint.timeline.results import OriginKind

_NOTES: dict[OriginKind, str] = {
    "in_place": "Edited in place: no task returned this key.",
    "input": "Given as input.",
    "edit": "Edited by hand.",
    "initial": "The key's initial value.",
    "pruned": "Written at or before this step. Earlier history has been pruned.",
    "unrecorded": 'Written at or before this step, by a run with durability="exit".',
}
_LOG_GAP = 64
"""Ticks between two wanted logs, above which a second query beats reading through."""


@dataclass(frozen=True, slots=True)
class Origin:
    """The last change to a value.

    Attributes:
        kind: What made the change.
        place: The first checkpoint that has the value.
        step: The checkpoint's step number.
        time: When the checkpoint was written.
        node: The innermost node. For an "edit", the node that it acted as.
        via: The subgraph nodes around `node`, outermost first.
        inner_place: The first checkpoint of the innermost subgraph that has the value.
        others: Other tasks of the step that had, or may have had, a part in it.
        note: A sentence for people, wherever the kind is not simply "node".
        path: Where the value is at `place`. An item of a list may have moved since.
        inner_path: Where it is at `inner_place`, if it is in the state there.
    """

    kind: OriginKind
    place: str
    step: int
    time: datetime
    node: str | None = None
    via: tuple[str, ...] = ()
    inner_place: str | None = None
    others: tuple[str, ...] = ()
    note: str | None = None
    path: str | None = None
    inner_path: str | None = None


@dataclass(frozen=True, slots=True)
class BlameLine:
    """One value and its last change.

    Attributes:
        path: Where the value is in the state.
        preview: The value as one short line.
        origin: Its last change.
    """

    path: str
    preview: str
    origin: Origin


@dataclass(frozen=True, slots=True)
class Blame:
    """The result of `Timeline.blame`.

    Attributes:
        place: The checkpoint, as text that every method accepts.
        subject: The path that was asked about; None for the whole state.
        lines: Its keys or items, from `offset`.
        offset: The position of the first line.
        total: How many lines there are on all pages.
        delta_keys: The DeltaChannel keys that have no value. Blaming one lists its writes.
    """

    place: str
    subject: BlameLine | None
    lines: tuple[BlameLine, ...]
    offset: int
    total: int
    delta_keys: tuple[str, ...] = ()


def blame(place: Place, path: Path, offset: int, limit: int | None) -> Blame:
    reader, checkpoint = place.reader, place.point.checkpoint
    here, versions = address(reader.thread_id, checkpoint), Versions(reader)
    manifest = versions.image(checkpoint.state)
    state = {k: versions.image(v) if path[:1] in ((), (k,)) else None for k, v in manifest.items()}
    path, image = image_view.require(state, path, here)
    inside = image_view.children(image) or []
    items = list(inside.items() if isinstance(inside, dict) else enumerate(inside))
    page = window(len(items), offset, limit)
    shown = dict(items[page.start : page.stop])
    authors, subject = _Authors(reader), None
    if path:
        trace = PathTrace(reader, versions, path, shown)
        origin = authors.origin(trace.run(checkpoint))
        subject, found = (
            BlameLine(format_path(path), image_view.preview(image), origin),
            trace.children,
        )
    else:
        found = dict(trace_keys(reader, checkpoint, map(str, shown)).items())
    authors.prefetch(found.values())
    lines = [
        BlameLine(format_path((*path, name)), image_view.preview(item), authors.origin(found[name]))
        for name, item in shown.items()
    ]
    absent = () if path else tuple(checkpoint.delta_keys or ())
    return Blame(here, subject, tuple(lines), page.start, len(items), absent)


def blame_writes(place: Place, key: str, offset: int, limit: int | None) -> Blame:
    """One line for each write to a DeltaChannel key that has no value."""
    writes, lines = delta_writes.history(place, [key]), []
    page = window(len(writes), offset, limit)
    for _, checkpoint, node, image, is_whole in writes[page.start : page.stop]:
        kind: OriginKind = "input" if node == START else "node" if node else "edit"
        at = address(place.thread_id, checkpoint), checkpoint.step, created_at(checkpoint)
        origin = Origin(kind, *at, None if node == START else node)
        if is_whole:
            origin = Origin("unrecorded", *at, note="The whole value, as stored at this step.")
        lines.append(BlameLine(format_path((key,)), image_view.preview(image), origin))
    here = address(place.thread_id, place.point.checkpoint)
    return Blame(here, None, tuple(lines), page.start, len(writes), (key,))


class _Authors:
    def __init__(self, reader: ThreadReader) -> None:
        self._reader = reader
        self._points: dict[int, Point] = {}
        self._versions: defaultdict[Hashable, Versions] = defaultdict(partial(Versions, reader))
        self._writes: dict[tuple[int, str], _Writes] = {}

    def prefetch(self, changes: Iterable[LastChange]) -> None:
        parents = {s.parent.tick: s.parent for s in changes if s.parent}
        groups: list[list[Checkpoint]] = []
        for tick in sorted(parents.keys() - self._points.keys(), reverse=True):
            if not groups or groups[-1][-1].tick - tick > _LOG_GAP:
                groups.append([])
            groups[-1].append(parents[tick])
        for group in groups:
            self._points.update({p.checkpoint.tick: p for p in self._reader.with_logs(group)})

    def origin(self, seen: LastChange) -> Origin:
        checkpoint, parent = seen.checkpoint, seen.parent
        if parent is None and checkpoint.parent:
            return self._at(seen, "pruned")
        if checkpoint.source == "update":
            return self._at(seen, "edit", checkpoint.author)
        if checkpoint.source == "input":
            return self._at(seen, "initial")
        if parent is None or (checkpoint.source == "loop" and checkpoint.step > parent.step + 1):
            return self._at(seen, "unrecorded")
        if parent.tick not in self._points:
            self.prefetch([seen])
        return self._in_step(seen, self._points[parent.tick])

    def _at(
        self,
        seen: LastChange,
        kind: OriginKind,
        node: str | None = None,
        others: Sequence[str] = (),
    ) -> Origin:
        checkpoint = seen.checkpoint
        place, time = address(self._reader.thread_id, checkpoint), created_at(checkpoint)
        others = tuple(dict.fromkeys(others))
        note, path = _NOTES.get(kind), format_path(seen.path) or None
        return Origin(kind, place, checkpoint.step, time, node, (), None, others, note, path)

    def _in_step(self, seen: LastChange, point: Point) -> Origin:
        key, tasks = str(seen.path[0]), point.checkpoint.tasks
        if tasks and task_node(tasks[0]) == START:
            return self._at(seen, "input")
        writers = [i for i, done in point.log.finished.items() if _wrote(done, key)]
        if not writers:
            return self._unwritten(seen, point)
        if len(writers) > 1:
            writers = self._step_writes(point, key).authors(seen.path[1:], self._value(seen))
        index, done = writers[-1], point.log.finished[writers[-1]]
        node = done.handler or task_node(tasks[index])
        origin = self._at(seen, "node", node, [task_node(tasks[i]) for i in writers[:-1]])
        for call in reversed(point.log.calls()) if not done.handler else ():
            if call.task == index:
                written = self._step_writes(point, key).of(index)
                if inner := self._inside(call, seen, written):
                    return _through(origin, node, inner)
        return origin

    def _unwritten(self, seen: LastChange, point: Point) -> Origin:
        """The origin of an in-place edit. Parallel tasks share objects, so it may be ambiguous."""
        nodes, key = task_activity.shown_tasks(point.checkpoint), seen.path[0]
        editors = [i for i, done in point.log.finished.items() if key in (done.edits or ())]
        names = list(dict.fromkeys(nodes[index] for index in editors or nodes if index in nodes))
        kind: OriginKind = "in_place" if point.log.finished else "unrecorded"
        return (
            self._at(seen, kind, names[0]) if len(names) == 1 else self._at(seen, kind, None, names)
        )

    def _value(self, seen: LastChange) -> Image:
        return self._versions[seen.path[0]].image(seen.stored)

    def _step_writes(self, point: Point, key: str) -> _Writes:
        name = point.checkpoint.tick, key
        if name not in self._writes:
            if len(self._writes) > 16:
                self._writes.clear()
            self._writes[name] = _Writes(self._reader, point, key)
        return self._writes[name]

    def _inside(self, call: Entered, seen: LastChange, written: Image) -> Origin | None:
        """The origin within a subgraph, if that is where the task got the value."""
        if (last := self._reader.position(call)) is None:
            return None
        pending = task_activity.next_nodes(last.checkpoint)
        if len(set(pending)) == 1:  # It ended early, by a Command for its parent.
            ending = self._at(LastChange(last.checkpoint, None, b"", ()), "node", pending[0])
        else:
            ending = None
        state = self._reader.state(last.checkpoint).images
        key, value = str(seen.path[0]), self._value(seen)
        # A node that wraps a subgraph may return one of its keys under another name.
        sources = [name for name, image in state.items() if equal(image, written)]
        for name in [key] if key in sources or not sources else sources:
            path = _find(state.get(name, MISSING), value, seen.path[1:], name in sources)
            if path is not None:
                trace = PathTrace(self._reader, self._versions[name], (name, *path))
                origin = self.origin(trace.run(last.checkpoint))
                if origin.kind not in ("input", "initial", "pruned", "unrecorded"):
                    return origin
        return ending


def _wrote(done: Finished, key: str) -> bool:
    return any(write[0] == key for write in done.writes)


def _through(outer: Origin, node: str, inner: Origin) -> Origin:
    return replace(
        inner,
        place=outer.place,
        step=outer.step,
        via=(node, *inner.via),
        inner_place=inner.inner_place or inner.place,
        path=outer.path,
        inner_path=inner.inner_path if inner.inner_place else inner.path,
        others=(*inner.others, *outer.others),
    )


def _split(value: Image, path: Path) -> tuple[Path, list[Image] | None, Path]:
    """A path up to the first list on its way, that list, and the rest of the path."""
    for depth, step in enumerate(path):
        if isinstance(items := image_view.children(value), list):
            return path[:depth], items, path[depth:]
        value = image_view.child(value, step)
    return path, None, ()


def _find(inner: Image, outer: Image, path: Path, is_source: bool) -> Path | None:
    """Where a subgraph's value has what its parent's has at `path`."""
    if inner is MISSING:
        return None
    lead, items, rest = _split(outer, path)
    found = image_view.descend(inner, lead)
    if items is None:
        # A reducer may have combined what the subgraph returned with what was there.
        fits = found is not MISSING and (is_source or equal(found, image_view.descend(outer, lead)))
        return lead if fits else None
    index, candidates = int(rest[0]), image_view.children(found)
    if not isinstance(candidates, list):
        return lead if is_source and found is not MISSING and equal(found, items[index]) else None
    # What a subgraph adds is at the end of both lists, so look there first.
    likeliest = len(candidates) - (len(items) - index)
    for at in [likeliest, *reversed(range(len(candidates)))]:
        if 0 <= at < len(candidates) and equal(candidates[at], items[index]):
            return (*lead, at, *rest[1:])
    return None


class _Write(NamedTuple):
    task: int
    image: Image
    overwrites: bool


class _Writes:
    """One step's writes to one key, in the order in which they were applied."""

    def __init__(self, reader: ThreadReader, point: Point, key: str) -> None:
        def order(index: int) -> tuple[bool, str, int]:
            task = point.checkpoint.tasks[index]
            sent = task_kind(task) in TaskKind.SENT
            return sent, "" if sent else task_node(task), index

        finished = point.log.finished
        stored = [(i, w) for i in sorted(finished, key=order) for w in finished[i].writes]
        stored = [(index, write) for index, write in stored if write[0] == key]
        reader.values.fetch([write[1] for _, write in stored])
        self._all = [_Write(i, reader.values.image(w[1]), len(w) > 2) for i, w in stored]
        self._counted = [write for write in self._all if write.overwrites] or self._all
        self._by_list: dict[Path, dict[int, int]] = {}

    def of(self, task: int) -> Image:
        return next(write.image for write in reversed(self._all) if write.task == task)

    def authors(self, path: Path, value: Image) -> list[int]:
        """The tasks that contributed to `value` at `path`. The last is the likeliest author."""
        lead, items, rest = _split(value, path)
        if items is not None:
            if lead not in self._by_list:
                self._by_list[lead] = self._item_authors(lead, items)
            if rest[0] in self._by_list[lead]:
                return [self._by_list[lead][int(rest[0])]]
        wanted = image_view.descend(value, lead)
        parts = [(write.task, image_view.descend(write.image, lead)) for write in self._counted]
        parts = [(task, part) for task, part in parts if part is not MISSING]
        exact = [task for task, part in parts if equal(part, wanted)]
        # An empty list or dict is how a task says that it has nothing to add.
        giving = [task for task, part in parts if part not in ([], {}, None)]
        tasks = exact[-1:] or giving or [write.task for write in self._counted]
        return list(dict.fromkeys(reversed(tasks)))[::-1]

    def _item_authors(self, lead: Path, items: list[Image]) -> dict[int, int]:
        """Match from the end, so that equal items go to their writers in order."""
        claims: defaultdict[Hashable, list[int]] = defaultdict(list)
        for task, image, _ in self._counted:
            if (part := image_view.descend(image, lead)) is not MISSING:
                given = image_view.children(part)
                for item in [*given, part] if isinstance(given, list) else [part]:
                    for mark in _marks(item):
                        claims[mark].append(task)
        authors = {}
        for index in reversed(range(len(items))):
            usable = [claims[mark] for mark in _marks(items[index]) if claims.get(mark)]
            if usable:
                task = authors[index] = usable[0][-1]
                for tasks in usable:
                    if tasks[-1] == task:
                        tasks.pop()
        return authors


def _marks(item: Image) -> list[Hashable]:
    """Keys to match an item to a write, most exact first, since a reducer may convert it."""
    marks: list[Hashable] = [pack(item)]
    if (name := image_view.identity(item)) is not None:
        marks.append(("id", name))
    inside = image_view.children(item)
    if isinstance(inside, dict):
        content = inside.get("content", MISSING)
    elif inside is None:
        content = item if type(item) is str else MISSING
    else:
        content = inside[1] if len(inside) == 2 and type(inside[0]) is str else MISSING
    return marks if content is MISSING else [*marks, ("content", pack(content))]
