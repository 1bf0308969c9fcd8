"""The reading half of LangGraph's saver protocol: `get_tuple`, `get` and `list`."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import Any, NamedTuple, TypeAlias, TypedDict, TypeVar

from forkpoint.codec import Classes, thaw
from forkpoint.constants import INTERRUPT, START
from forkpoint.errors import DamagedRecordError, UnknownCheckpointError
from forkpoint.storage.contract import LAST_POSITION, ThreadStore
from forkpoint.storage.reader import Point, ThreadReader, despite_pruning
from forkpoint.storage.records import Checkpoint, Stored, task_id, task_node
from forkpoint.types import Interrupt, Overwrite

PendingWrite: TypeAlias = tuple[str, str, Any]
"""A task's id, a state key or "__interrupt__" or "__error__", and the value."""
ChannelVersions: TypeAlias = dict[str, str | int | float]

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_LANGGRAPH_FORMAT = 4
_PAGE = 32

T = TypeVar("T")


class CheckpointMetadata(TypedDict, total=False):
    """Where a checkpoint comes from. The run's config may add keys."""

    source: str
    step: int
    parents: dict[str, str]
    run_id: str


class CheckpointData(TypedDict):
    """A checkpoint's id, time and state. The fields for LangGraph's channel versions are empty."""

    v: int
    id: str
    ts: str
    channel_values: dict[str, Any]
    channel_versions: ChannelVersions
    versions_seen: dict[str, ChannelVersions]
    updated_channels: list[str] | None


class CheckpointTuple(NamedTuple):
    """A stored checkpoint, as a saver gives it without the graph.

    Attributes:
        config: Names this checkpoint.
        checkpoint: Its id and time, and the state as `channel_values`.
        metadata: Its `source`, `step` and `parents`, and what the run's config added.
        parent_config: Names the checkpoint before it.
        pending_writes: What the tasks of the next step wrote, asked or raised.
    """

    config: dict[str, Any]
    checkpoint: CheckpointData
    metadata: dict[str, Any]
    parent_config: dict[str, Any] | None = None
    pending_writes: list[PendingWrite] | None = None


def get_checkpoint_id(config: Mapping[str, Any]) -> str | None:
    """The `checkpoint_id` in `config`, if it has one."""
    found = address_in(config).get("checkpoint_id")
    return str(found) if found else None


def address_in(config: Mapping[str, Any] | None) -> Mapping[str, Any]:
    if config is not None and not isinstance(config, Mapping):
        raise TypeError(
            "A config is a dict, such as {'configurable': {'thread_id': '1'}}, "
            f"not {type(config).__name__}."
        )
    return {**(config or {}), **((config or {}).get("configurable") or {})}


def created_at(checkpoint: Checkpoint) -> datetime:
    return _EPOCH + timedelta(microseconds=checkpoint.created_at)


def metadata(reader: ThreadReader, checkpoint: Checkpoint) -> dict[str, Any]:
    parents = dict(checkpoint.nesting.parents) if checkpoint.nesting else {}
    own = {"source": checkpoint.source, "step": checkpoint.step, "parents": parents}
    return {**own, **thaw(reader.metadata(checkpoint), None)}


class ReadsTuples:
    """The part of a saver that reads checkpoints without their graph. It takes no lease."""

    store: ThreadStore
    _reader: Callable[[Any], ThreadReader]
    list_threads: Callable[..., Iterator[Any]]

    def get_tuple(self, config: Mapping[str, Any]) -> CheckpointTuple | None:
        """Return a thread's head, or the checkpoint that the config names; None if there is none.

        Args:
            config: Holds the `thread_id`, and optionally a `checkpoint_id` and `checkpoint_ns`.
        """
        return despite_pruning(lambda: self._tuples(config).one(config))

    def get(self, config: Mapping[str, Any]) -> CheckpointData | None:
        """Return only the `checkpoint` of `get_tuple(config)`."""
        found = self.get_tuple(config)
        return found.checkpoint if found else None

    def list(
        self,
        config: Mapping[str, Any] | None,
        *,
        filter: Mapping[str, Any] | None = None,
        before: Mapping[str, Any] | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        """Yield checkpoints, newest first. `list_threads` is far quicker for finding threads.

        Args:
            config: Names a thread, and optionally a namespace or a checkpoint. Without a thread,
                all are listed, one after another, starting with the one that ran last.
            filter: Keep only checkpoints whose metadata has these items.
            before: Keep only checkpoints older than the one that this config names.
            limit: The most to yield.
        """
        if limit is not None and limit < 0:
            raise ValueError(f"limit must not be negative, and is {limit}.")
        return islice(self._listed(address_in(config), filter or {}, address_in(before)), limit)

    async def aget_tuple(self, config: Mapping[str, Any]) -> CheckpointTuple | None:
        """The async form of `get_tuple`."""
        return await self._beside_loop(lambda: self.get_tuple(config))

    async def aget(self, config: Mapping[str, Any]) -> CheckpointData | None:
        """The async form of `get`."""
        return await self._beside_loop(lambda: self.get(config))

    async def alist(
        self, config: Mapping[str, Any] | None, **options: Any
    ) -> AsyncIterator[CheckpointTuple]:
        """The async form of `list`, with the same arguments."""
        found = self.list(config, **options)
        while page := await self._beside_loop(lambda: tuple(islice(found, _PAGE))):
            for item in page:
                yield item

    async def _beside_loop(self, read: Callable[[], T]) -> T:
        import asyncio  # Here, so that importing a saver never loads it.

        return await asyncio.to_thread(read) if self.store.blocking else read()

    def _tuples(self, config: Mapping[str, Any]) -> _TupleReader:
        if (thread_id := address_in(config).get("thread_id")) is None:
            raise ValueError("The config has no thread_id: {'configurable': {'thread_id': ...}}.")
        return _TupleReader(self._reader(thread_id), thread_id)

    def _listed(
        self, address: Mapping[str, Any], wanted: Mapping[str, Any], before: Mapping[str, Any]
    ) -> Iterator[CheckpointTuple]:
        before_id = get_checkpoint_id(before)
        if address.get("thread_id") is not None:
            yield from self._tuples(address).all(address, wanted, before_id)
            return
        # Ticks order one thread's checkpoints. Across threads, only their times can.
        edge = self.get(before) if before_id else None
        if before_id and edge is None:
            raise UnknownCheckpointError(f"`before` names {before_id!r}, which is no checkpoint.")
        # All ids first: a thread that runs meanwhile moves in the listing.
        for thread_id in [info.thread_id for info in self.list_threads()]:
            for found in self._tuples({"thread_id": thread_id}).all(address, wanted, None):
                if edge is None or found.checkpoint["ts"] < edge["ts"]:
                    yield found


class _TupleReader:
    """Reads one thread. An object whose class the program has not imported is a `Placeholder`."""

    def __init__(self, reader: ThreadReader, thread_id: Any) -> None:
        self._reader, self._thread_id, self._classes = reader, thread_id, Classes()

    def one(self, config: Mapping[str, Any]) -> CheckpointTuple | None:
        namespace = address_in(config).get("checkpoint_ns") or ""
        point = self._reader.find(namespace, get_checkpoint_id(config))
        if point is None:
            self._reader.explain_absence()
        return point and self._tuple(point)

    def all(
        self, config: Mapping[str, Any], wanted: Mapping[str, Any], before: str | None
    ) -> Iterator[CheckpointTuple]:
        """Newest first. Without a `checkpoint_ns`, those of subgraphs are among them."""
        import heapq

        reader, last = self._reader, LAST_POSITION
        reader.explain_absence()
        if before is not None and reader.root.has_checkpoints:
            if (tick := reader.tick_of(before)) is None:
                raise UnknownCheckpointError(f"`before` names {before!r}, which is no checkpoint.")
            last = tick - 1
        given = address_in(config).get("checkpoint_ns")
        namespaces = [c.namespace for c in reader.namespaces()] if given is None else [given]
        lines = [self._checkpoints(name, get_checkpoint_id(config), last) for name in namespaces]
        for checkpoint in heapq.merge(*lines, key=lambda checkpoint: -checkpoint.tick):
            try:
                found = metadata(reader, checkpoint) if wanted else {}
                if all(found.get(key) == value for key, value in wanted.items()):
                    yield self._tuple(reader.linked(checkpoint.namespace, checkpoint.tick))
            except DamagedRecordError:
                if reader.at(checkpoint.namespace, checkpoint.tick):
                    raise  # Otherwise a prune came in between.

    def _checkpoints(self, namespace: str, id: str | None, last: int) -> Iterator[Checkpoint]:
        reader = self._reader
        if id is None:
            for page in reader.pages(namespace, last=last):
                yield from filter(reader.is_visible, page)
        elif (point := reader.find(namespace, id)) and point.checkpoint.tick <= last:
            yield point.checkpoint

    def _tuple(self, point: Point) -> CheckpointTuple:
        reader, checkpoint = self._reader, point.checkpoint
        reader.fetch([point])
        images = reader.state(checkpoint).images
        values = {key: thaw(image, self._classes) for key, image in images.items()}
        if checkpoint.input is not None:
            given = {key: self._read(stored) for key, stored, *_ in checkpoint.input}
            values[START] = given.get("__root__", given)
        data = CheckpointData(
            v=_LANGGRAPH_FORMAT,
            id=checkpoint.id,
            ts=created_at(checkpoint).isoformat(),
            channel_values=values,
            channel_versions={},
            versions_seen={},
            updated_channels=None,
        )
        parent = checkpoint.parent_id
        return CheckpointTuple(
            self._config(checkpoint, checkpoint.id),
            data,
            metadata(reader, checkpoint),
            None if parent is None else self._config(checkpoint, parent),
            list(self._writes(point)),
        )

    def _config(self, checkpoint: Checkpoint, id: str) -> dict[str, Any]:
        where = {"thread_id": self._thread_id, "checkpoint_ns": checkpoint.namespace}
        return {"configurable": {**where, "checkpoint_id": id}}

    def _read(self, stored: Stored | None) -> Any:
        if stored is None:
            return None
        return thaw(self._reader.values.image(stored), self._classes)

    def _writes(self, point: Point) -> Iterator[PendingWrite]:
        checkpoint, log = point
        for index in range(len(checkpoint.tasks)):
            task = task_id(checkpoint.nonce, checkpoint.step, index)
            if (asked := log.asked.get(index)) and asked.questions:
                interrupts = [
                    Interrupt(self._read(q.value), q.id, self._read(q.schema))
                    for q in asked.questions
                ]
                yield task, INTERRUPT, interrupts
            if failed := log.failed.get(index):
                yield task, "__error__", failed.text
            if finished := log.finished.get(index):
                is_input = task_node(checkpoint.tasks[index]) == START
                given = (checkpoint.input or ()) if is_input else ()
                for key, stored, *mark in finished.writes or given:
                    yield task, key, Overwrite(self._read(stored)) if mark else self._read(stored)
