"""Stored checkpoints in the shape that get_state and get_state_history return."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from forkpoint.codec import Image, thaw
from forkpoint.compat import cached_property
from forkpoint.constants import START
from forkpoint.engine.blueprint import Blueprint, task_path
from forkpoint.engine.channels import (
    Values,
    Write,
    WriteFailure,
    apply_writes,
    initial_values,
    select,
)
from forkpoint.engine.interrupts import read_questions
from forkpoint.engine.output import chunks
from forkpoint.engine.recorder.state_tracker import read_writes
from forkpoint.engine.subgraph_discovery import stores_subgraph, subgraphs_of, without_task_ids
from forkpoint.errors import DamagedRecordError, UnknownCheckpointError
from forkpoint.storage.checkpoint_tuples import created_at, metadata
from forkpoint.storage.contract import LAST_POSITION
from forkpoint.storage.reader import Point, ThreadReader
from forkpoint.storage.records import Checkpoint, Stored, TaskKind, task_id, task_kind, task_node
from forkpoint.storage.state_cache import StateCache
from forkpoint.storage.task_log import WHOLE_STEP, Failed
from forkpoint.types import Interrupt, PregelTask, StateSnapshot

FindGraph = Callable[[ThreadReader, Checkpoint], Blueprint | None]

_BLANK = (None,) * len(StateSnapshot._fields)


class TaskError(str):
    """A stored failure. It reads as the exception's repr."""

    type: str
    message: str
    traceback: str

    @classmethod
    def of(cls, failed: Failed) -> TaskError:
        error = cls(failed.text)
        error.type, error.message, error.traceback = failed.type, failed.message, failed.traceback
        return error


def empty_snapshot(config: dict[str, Any]) -> StateSnapshot:
    return StateSnapshot({}, (), config, None, None, None, (), ())


def stored_namespace(reader: ThreadReader, given: str) -> str:
    """A `checkpointer=True` subgraph is stored without task ids, but a task's config has them."""
    if ":" in given and next(reader.pages(given, size=1), None) is None:
        return without_task_ids(given)
    return given


class Viewer(NamedTuple):
    reader: ThreadReader
    thread_id: Any
    root: Blueprint
    find_graph: FindGraph
    cache: StateCache

    def state(
        self, namespace: str, checkpoint_id: str | None, subgraphs: bool
    ) -> StateSnapshot | None:
        point = self.reader.find(stored_namespace(self.reader, namespace), checkpoint_id)
        if point is None:
            self.reader.explain_absence()
        return point and self.snapshot(point, checkpoint_id is None, subgraphs)

    def snapshot(self, point: Point, at_head: bool, subgraphs: bool) -> StateSnapshot:
        self.reader.fetch([point])
        fields = _Fields(self, point, at_head, subgraphs)
        return StateSnapshot(*[getattr(fields, name) for name in StateSnapshot._fields])

    def pages(
        self,
        namespace: str,
        checkpoint_id: str | None,
        wanted: Mapping[str, Any],
        before: str | None,
        limit: int | None,
    ) -> Iterator[list[StateSnapshot]]:
        reader, namespace = self.reader, stored_namespace(self.reader, namespace)
        reader.explain_absence()
        last = LAST_POSITION
        if before is not None:
            if (tick := reader.tick_of(before)) is None:
                raise UnknownCheckpointError(f"`before` names {before!r}, which is no checkpoint.")
            last = tick - 1
        pages = reader.pages(namespace, last=last, size=min(limit or 64, 64))
        if checkpoint_id is not None:
            point = reader.find(namespace, checkpoint_id)
            pages = iter([[point.checkpoint]] if point else [])
        for page in pages:
            points = self._fetched(
                [c for c in page if checkpoint_id or reader.is_visible(c)], wanted, limit
            )
            yield [_LazySnapshot.of(_Fields(self, point, False, False)) for point in points]
            if limit is not None and (limit := limit - len(points)) <= 0:
                return

    def _fetched(
        self, page: list[Checkpoint], wanted: Mapping[str, Any], limit: int | None
    ) -> list[Point]:
        reader = self.reader
        try:
            if wanted:
                reader.values.fetch([checkpoint.metadata for checkpoint in page])
                page = [c for c in page if _matches(metadata(reader, c), wanted)]
            points = reader.with_logs(page[:limit])
            reader.fetch(points)
        except DamagedRecordError:
            left = [c for c in page if reader.at(c.namespace, c.tick)]
            if len(left) == len(page):
                raise
            return self._fetched(left, wanted, limit)  # A prune came in between.
        return points


def _matches(found: Mapping[str, Any], wanted: Mapping[str, Any]) -> bool:
    return all(found.get(key) == value for key, value in wanted.items())


class _Fields:
    """Decodes each field of a snapshot on first use, from bytes that are already fetched."""

    def __init__(self, viewer: Viewer, point: Point, at_head: bool, subgraphs: bool) -> None:
        self._viewer = viewer
        self._checkpoint, self._log = point
        self._at_head = at_head
        self._subgraphs = subgraphs
        nested = point.checkpoint.nesting is not None
        self._graph = viewer.find_graph(viewer.reader, point.checkpoint) if nested else viewer.root

    def _read(self, stored: Stored) -> Any:
        return self._thaw(self._viewer.reader.values.image(stored))

    def _thaw(self, image: Image) -> Any:
        return thaw(image, (self._graph or self._viewer.root).classes)

    def _config(self, checkpoint_id: str) -> dict[str, Any]:
        nesting = self._checkpoint.nesting
        namespace, parents = (nesting.namespace, nesting.parents) if nesting else ("", {})
        return chunks.checkpoint_config(self._viewer.thread_id, namespace, checkpoint_id, parents)

    @cached_property
    def config(self) -> dict[str, Any]:
        return self._config(self._checkpoint.id)

    @cached_property
    def parent_config(self) -> dict[str, Any] | None:
        parent_id = self._checkpoint.parent_id
        return None if parent_id is None else self._config(parent_id)

    @cached_property
    def metadata(self) -> dict[str, Any]:
        return metadata(self._viewer.reader, self._checkpoint)

    @property
    def created_at(self) -> str:
        return created_at(self._checkpoint).isoformat()

    @cached_property
    def values(self) -> Any:
        reader = self._viewer.reader
        state = reader.state(self._checkpoint)
        # A look at a state is often followed by an update or a run from there.
        self._viewer.cache.put(reader.thread_id, self._checkpoint, state)
        values = {key: self._thaw(image) for key, image in state.images.items()}
        if self._graph is None:
            return values
        if self._checkpoint.imported_id:  # LangGraph stores no value for a key until it is written.
            values = initial_values(self._graph.channels) | values
        if self._at_head and self._log.finished:
            values = self._with_finished_work(self._graph, values)
        keys = self._graph.state_keys
        # Keys that today's schema lacks are shown too: history does not depend on the code.
        return select(values, keys) if isinstance(keys, str) else select(values, keys) | values

    def _with_finished_work(self, graph: Blueprint, values: Values) -> Values:
        def order(index: int) -> tuple[bool, str, int]:
            task = self._checkpoint.tasks[index]
            sent = task_kind(task) in TaskKind.SENT
            return sent, "" if sent else task_node(task), index

        log = self._log
        applied = [i for i in log.finished if log.is_done(i) or log.failed[i].stage == "route"]
        writes = [write for index in sorted(applied, key=order) for write in self._writes(index)]
        edits = {key: self._read(stored) for key, stored in log.edits(set(applied)).items()}
        with suppress(WriteFailure):
            values = apply_writes(graph.channels, values | edits, writes)
            # An ephemeral key's value is spent, and its next one counts from the step's end.
            return {key: value for key, value in values.items() if key not in graph.ephemeral_keys}
        return values

    def _writes(self, index: int) -> list[Write]:
        stored = self._log.finished[index].writes
        if not stored and task_node(self._checkpoint.tasks[index]) == START:
            stored = self._checkpoint.input or ()
        return read_writes(stored, self._read)

    @cached_property
    def _shown(self) -> list[int]:
        return [
            i for i, task in enumerate(self._checkpoint.tasks) if task_kind(task) != TaskKind.HELD
        ]

    @cached_property
    def next(self) -> tuple[str, ...]:
        left = [i for i in self._shown if not (self._at_head and self._log.is_done(i))]
        return tuple(task_node(self._checkpoint.tasks[index]) for index in left or self._shown)

    @cached_property
    def tasks(self) -> tuple[PregelTask, ...]:
        return tuple(map(self._task, self._shown))

    @cached_property
    def interrupts(self) -> tuple[Interrupt, ...]:
        return tuple(question for index in self._shown for question in self._questions(index))

    def _questions(self, index: int) -> tuple[Interrupt, ...]:
        asked = self._log.asked.get(index)
        if asked is None or asked.inherited or (self._at_head and self._log.is_done(index)):
            return ()
        questions, log = asked.questions, self._log
        if self._at_head and index in log.refused:  # Its other questions kept their answers.
            questions = [q for q in questions if (index, q.path) not in log.answers] or questions
        return read_questions(questions, self._read)

    def _task(self, index: int) -> PregelTask:
        checkpoint, log = self._checkpoint, self._log
        name = task_node(checkpoint.tasks[index])
        id = task_id(checkpoint.nonce, checkpoint.step, index)
        finished, failed, result = log.finished.get(index), log.error_of(index), None
        if failed is None and not log.is_done(index):
            failed = log.failed.get(WHOLE_STEP)
        if finished and finished.handler is None:
            keys = self._graph.state_keys if self._graph else None
            result = chunks.task_result(self._writes(index), keys)
        path = task_path(name, task_kind(checkpoint.tasks[index]), index)
        error = TaskError.of(failed) if failed else None
        return PregelTask(
            id, name, path, error, self._questions(index), self._inside(index, name, id), result
        )

    def _inside(self, index: int, name: str, id: str) -> dict[str, Any] | StateSnapshot | None:
        viewer = self._viewer
        calls = [call for call in self._log.calls() if call.task == index]
        node = self._graph and self._graph.nodes.get(name)
        if not calls and not (node and stores_subgraph(node)):
            return None
        namespace = f"{self._checkpoint.namespace}|{name}:{id}".removeprefix("|")
        if calls and not calls[0].remembers:
            namespace = calls[0].namespace
        config = {"configurable": {"thread_id": viewer.thread_id, "checkpoint_ns": namespace}}
        if not self._subgraphs:
            return config
        points = [point for call in calls if (point := viewer.reader.position(call))]
        if not calls and node and any(graph.checkpointer is True for graph in subgraphs_of(node)):
            memory = config["configurable"]["checkpoint_ns"] = without_task_ids(namespace)
            if tick := (self._checkpoint.links or {}).get(memory):
                points = [viewer.reader.linked(memory, tick)]
        # Of several calls in one node, the one to show is the one that is under way.
        point = min(points, key=lambda point: not point.checkpoint.tasks, default=None)
        return viewer.snapshot(point, True, True) if point else empty_snapshot(config)


class _LazySnapshot(StateSnapshot):
    """A snapshot in a history, of which most callers decode only a field or two."""

    _lazy: _Fields

    @classmethod
    def of(cls, fields: _Fields) -> StateSnapshot:
        snapshot = tuple.__new__(cls, _BLANK)
        snapshot._lazy = fields
        return snapshot

    @classmethod
    def _make(cls, iterable: Any) -> Any:  # type: ignore[override]
        return StateSnapshot._make(iterable)

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self._lazy, name) for name in self._fields)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return tuple(self)[index]
        return getattr(self._lazy, self._fields[index])

    def __reduce__(self) -> tuple[Any, ...]:
        return StateSnapshot, tuple(self)


def _decoding_first(method: str) -> Callable[..., Any]:
    def call(*snapshots: Any) -> Any:
        whole = [StateSnapshot(*s) if isinstance(s, _LazySnapshot) else s for s in snapshots]
        return getattr(StateSnapshot, method)(*whole)

    return call


def _field(name: str) -> property:
    return property(lambda snapshot: getattr(snapshot._lazy, name))


for _name in StateSnapshot._fields:
    setattr(_LazySnapshot, _name, _field(_name))
for _name in ("__eq__", "__ne__", "__repr__", "__contains__", "__add__", "count", "index"):
    setattr(_LazySnapshot, _name, _decoding_first(_name))
