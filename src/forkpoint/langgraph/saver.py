"""A checkpointer for LangGraph's engine that writes forkpoint's format."""

from __future__ import annotations

import builtins
import os
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from functools import partial
from itertools import islice
from typing import Any, Protocol, Self, Unpack, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint import base
from langgraph.checkpoint.base import Checkpoint, CheckpointMetadata, CheckpointTuple
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from forkpoint.codec import Image, thaw
from forkpoint.engine.calls.isolation import check_own_thread
from forkpoint.engine.calls.recorded_calls import current_site
from forkpoint.engine.driver.effects import (
    Emit,
    Program,
    UseStore,
    acomplete,
    aiterate,
    complete,
    iterate,
)
from forkpoint.engine.recorder.stored_errors import failed_event
from forkpoint.errors import UnknownThreadError
from forkpoint.graph.config_dict import is_kept_for_langgraph, stored_metadata
from forkpoint.interop.langgraph.channels import version_number
from forkpoint.interop.langgraph.converter import Converter
from forkpoint.interop.langgraph.saved import DELTA_COUNTERS, ERROR, Saved, TaskWrites, enclosing
from forkpoint.langgraph import reading, transcripts
from forkpoint.langgraph.retention import delete_runs
from forkpoint.langgraph.values import LangGraphClasses, Mirrors, ValueCodec
from forkpoint.langgraph.writing import Owner, ThreadWriter, ThreadWriters
from forkpoint.storage.backends.open_store import open_store
from forkpoint.storage.reader import Point, ThreadReader, despite_pruning
from forkpoint.storage.records import tick_of
from forkpoint.storage.saver import BaseCheckpointSaver, SaverSettings, in_thread, thread_key
from forkpoint.storage.task_log import WHOLE_STEP

Database = BaseCheckpointSaver | str | os.PathLike[str]

_OWN_METADATA = ("source", "step", "parents")
_SCALARS = (str, int, float, bool)


class ObservingOwner(Owner, Protocol):
    """A run under `attach`, as the saver sees it."""

    writer: ThreadWriter

    def observed(self, batch: TaskWrites) -> TaskWrites: ...


class ForkpointSaver(base.BaseCheckpointSaver[Any]):
    """A LangGraph checkpointer that stores what each step changed, for forkpoint's debugger.

    One instance serves sync and async runs, and needs no `setup()`.

    Args:
        database: A SQLite path, a PostgreSQL URL, or one of forkpoint's savers.
        serde: A `JsonPlusSerializer` for the values that forkpoint cannot store itself, such as
            one with `pickle_fallback=True`. Reading those values trusts the database.
        **settings: `encryption_key`, `lease_seconds` and `wait_seconds`, as every saver has them.

    Attributes:
        storage: The forkpoint saver underneath, with `list_threads` and more ways to prune.

    Example:
        agent = create_agent(model, tools, checkpointer=ForkpointSaver("app.db"))
    """

    def __init__(
        self,
        database: Database,
        *,
        serde: SerializerProtocol | None = None,
        **settings: Unpack[SaverSettings],
    ) -> None:
        if serde is not None and not isinstance(serde, JsonPlusSerializer):
            raise TypeError(
                f"ForkpointSaver writes its own format, so a {type(serde).__name__} would not get "
                "to encrypt or encode the state. Leave serde out, or give a JsonPlusSerializer. "
                "To encrypt, pass encryption_key=."
            )
        if not isinstance(database, BaseCheckpointSaver | str | os.PathLike):
            raise TypeError(
                "ForkpointSaver takes a SQLite path, a PostgreSQL URL or a forkpoint saver, not a "
                f"{type(database).__name__}. `forkpoint import` copies in LangGraph's threads."
            )
        if isinstance(database, BaseCheckpointSaver) and settings:
            raise TypeError(f"Give {next(iter(settings))} to the saver that is passed in.")
        super().__init__(serde=serde)
        self._is_own = not isinstance(database, BaseCheckpointSaver)
        if not isinstance(database, BaseCheckpointSaver):
            database = BaseCheckpointSaver(open_store(database), **settings)
        self.storage = database
        self._writers = ThreadWriters(database)
        classes = LangGraphClasses(is_trusting=bool(serde and serde.pickle_fallback))
        self._codec = ValueCodec(self.serde, serde is not None, classes)
        self._run: ObservingOwner | None = None

    def close(self) -> None:
        """Close the connections, unless they belong to a saver that was passed in."""
        if self._is_own:
            self.storage.close()

    def setup(self) -> None:
        """Create the tables now. The first write does so too."""
        self.storage.store.setup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await in_thread(self.close)

    def _with(self, codec: ValueCodec, run: ObservingOwner | None = None) -> Self:
        """A view for one graph, or for one run that holds its thread."""
        view = copy(self)
        view._codec, view._run, view._is_own = codec, run, False
        return view

    def _thread_to_write(
        self, config: RunnableConfig
    ) -> tuple[ThreadWriter, ObservingOwner | None]:
        writer, run = self._thread(config)
        if run is None:  # A run that holds its thread was checked when it began.
            check_own_thread(current_site(), self.storage.store, writer.thread_id)
        return writer, run

    def _thread(self, config: RunnableConfig) -> tuple[ThreadWriter, ObservingOwner | None]:
        key, run = thread_key(config["configurable"]["thread_id"]), self._run
        if run is not None and run.writer.thread_id == key:
            return run.writer, run
        return self._writers.get(key), None

    def _get_tuple(self, config: RunnableConfig) -> Program[CheckpointTuple | None]:
        stored, given = (yield from self._stored(config)), config["configurable"]
        if stored is None or given.get("checkpoint_id"):
            return stored and self._tuple(stored, None)
        return self._tuple(stored, self._thread(config)[0].mirrors(stored.saved.namespace))

    def _transcript(self, config: RunnableConfig, ref: Any) -> Program[Any]:
        given = config["configurable"]
        place = {**given, "checkpoint_id": transcripts.source(ref, given.get("checkpoint_id"))}
        stored = yield from self._stored({"configurable": place})
        for key, id in stored.saved.transcripts.items() if stored else ():
            if stored and id == ref.transcript_id:
                messages = stored.saved.channels[key][: ref.head]
                return transcripts.transcript(id, self._codec.thaw(messages))
        raise ValueError(f"The checkpoint of this config has no transcript {ref.transcript_id!r}.")

    def _stored(self, config: RunnableConfig) -> Program[reading.StoredTuple | None]:
        (writer, run), given = self._thread(config), config["configurable"]
        namespace, id = given.get("checkpoint_ns") or "", given.get("checkpoint_id") or None
        parents = enclosing(given.get("checkpoint_map"), namespace)
        caller = list(parents.items())[-1] if parents else None
        if id is None and caller and ":" in namespace and tick_of(caller[1]) is not None:
            yield from writer.write(partial(_copy_call, caller, namespace), run)

        def read() -> reading.StoredTuple | None:
            reader = ThreadReader(self.storage.store, writer.thread_id)
            if (point := self._find(reader, config, run)) is None:
                if id is None and not namespace:
                    reader.explain_absence()
                return None
            state = self.storage._cache.get(writer.thread_id, point.checkpoint)
            return reading.stored_tuple(reader, point, state)

        stored = yield UseStore(self.storage, partial(despite_pruning, read))
        return cast(reading.StoredTuple | None, stored)

    def _find(
        self, reader: ThreadReader, config: RunnableConfig, run: ObservingOwner | None
    ) -> Point | None:
        given = config["configurable"]
        namespace = given.get("checkpoint_ns") or ""
        if id := given.get("checkpoint_id"):
            return reader.find(namespace, str(id))
        parents = enclosing(given.get("checkpoint_map"), namespace)
        return reading.latest(reader, namespace, parents, run.session.branch if run else None)

    def _tuple(self, stored: reading.StoredTuple, mirrors: Mirrors | None) -> CheckpointTuple:
        (thread_id, saved, writes), codec = stored, self._codec
        return CheckpointTuple(
            _config(thread_id, saved.namespace, saved.id),
            codec.thaw_checkpoint(saved, mirrors),
            cast(CheckpointMetadata, {k: codec.thaw(v) for k, v in saved.metadata.items()}),
            _config(thread_id, saved.namespace, saved.parent) if saved.parent else None,
            [(task_id, channel, codec.thaw(image)) for task_id, channel, image in writes],
        )

    def _list(
        self,
        config: RunnableConfig | None,
        wanted: Mapping[str, Any] | None,
        before: RunnableConfig | None,
        limit: int | None,
    ) -> Program[None]:
        given, storage = (config or {}).get("configurable") or {}, self.storage
        only, run = given.get("checkpoint_id"), self._run
        if run and run.session.branch and before and limit == 1 and given.get("checkpoint_map"):
            # A replayed subgraph asks for its memory. On a named branch, its caller knows that.
            if latest := (yield from self._get_tuple({"configurable": given})):
                yield Emit(latest)
            return
        last = (before or {}).get("configurable", {}).get("checkpoint_id") or None

        def is_wanted(metadata: Mapping[str, Image]) -> bool:
            found = (
                (thaw(metadata.get(k), self._codec.classes), v) for k, v in (wanted or {}).items()
            )
            return all(stored == value for stored, value in found)

        def pages() -> Iterator[builtins.list[reading.StoredTuple]]:
            is_one, left = "thread_id" in given, 2**62 if limit is None else max(0, limit)
            threads = (info.thread_id for info in storage.list_threads())
            for thread_id in [thread_key(given["thread_id"])] if is_one else threads:
                reader, size = ThreadReader(storage.store, thread_id), 8
                namespace = given.get("checkpoint_ns")
                found = reading.matching(reader, namespace, last, is_wanted if wanted else None)
                found = (c for c in found if (is_one or c.remainder) and (not only or c.id == only))
                found = islice(found, left)
                while page := reading.next_tuples(reader, found, size):
                    left, size = left - len(page), min(4 * size, 128)
                    yield page

        remaining = pages()
        while page := (yield UseStore(storage, lambda: next(remaining, None))):
            for stored in page:
                yield Emit(self._tuple(stored, None))

    def _put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        is_async: bool,
    ) -> Program[RunnableConfig]:
        (writer, run), given, codec = (
            self._thread_to_write(config),
            config["configurable"],
            self._codec,
        )
        namespace = given.get("checkpoint_ns") or ""
        channels = checkpoint.get("channel_values") or {}
        if pointers := transcripts.pointers(channels):
            channels = {key: value for key, value in channels.items() if key not in pointers}
        values, snapshots = codec.freeze_channels(channels, writer.mirrors(namespace))
        for key, pointer in pointers.items():
            new = codec.freeze(transcripts.added(pointer), f"state[{key!r}]")
            id = transcripts.source(pointer, given.get("checkpoint_id"))
            held = id and (yield from self._stored(_config(given["thread_id"], namespace, id)))
            before = held.saved.channels.get(key) if held else None
            values[key] = transcripts.extended(key, pointer, before, new)
        kept, shown = _metadata(config, metadata)
        saved = Saved(
            str(checkpoint["id"]),
            namespace,
            given.get("checkpoint_id") or None,
            codec.freeze(checkpoint.get("ts"), "A checkpoint's time"),
            values,
            dict(checkpoint.get("channel_versions", {})),
            writer.copy_seen(checkpoint.get("versions_seen", {})),
            {key: codec.freeze(value, "A checkpoint's metadata") for key, value in kept.items()},
            codec.freeze_fields(checkpoint),
            shown,
            snapshots,
            is_async,
            {key: str(pointer.transcript_id) for key, pointer in pointers.items()},
        )
        yield from writer.put(saved, run)
        return _config(given["thread_id"], namespace, saved.id)

    def _put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, path: str
    ) -> Program[None]:
        (writer, run), given = self._thread_to_write(config), config["configurable"]
        namespace = given.get("checkpoint_ns") or ""
        mirrors, error = writer.mirrors(namespace), dict(writes).get(ERROR)
        batch = TaskWrites(
            str(task_id),
            path,
            [(key, self._codec.freeze_write(key, value, mirrors)) for key, value in writes],
            [base.WRITES_IDX_MAP.get(key, number) for number, (key, _) in enumerate(writes)],
        )
        if isinstance(error, BaseException):
            batch = batch._replace(failure=failed_event(WHOLE_STEP, error, 0, 0, 1, "node"))
        if writes:
            address = namespace, given["checkpoint_id"]
            yield from writer.put_writes(address, run.observed(batch) if run else batch, run)

    def _delta_history(
        self, config: RunnableConfig, keys: Sequence[str]
    ) -> Program[dict[str, Any]]:
        (writer, run), codec = self._thread(config), self._codec

        def read() -> dict[str, reading.DeltaHistory]:
            reader = ThreadReader(self.storage.store, writer.thread_id)
            point = self._find(reader, config, run)
            return reading.delta_histories(reader, point, keys) if point and keys else {}

        found = yield UseStore(self.storage, partial(despite_pruning, read))
        histories: dict[str, Any] = {key: {"writes": []} for key in keys}
        for key, (seed, writes) in found.items():
            histories[key]["writes"] = [(*write[:2], codec.thaw(write[2])) for write in writes]
            if seed is not None:
                histories[key]["seed"] = codec.thaw_channel(seed, key)
        return histories

    # LangGraph's interface. Its base class documents these methods.

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return complete(self._get_tuple(config))

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return await acomplete(self._get_tuple(config))

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        return iterate(self._list(config, filter, before, limit))

    def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        return aiterate(self._list(config, filter, before, limit))

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: base.ChannelVersions,
    ) -> RunnableConfig:
        return complete(self._put(config, checkpoint, metadata, is_async=False))

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: base.ChannelVersions,
    ) -> RunnableConfig:
        return await acomplete(self._put(config, checkpoint, metadata, is_async=True))

    def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        complete(self._put_writes(config, writes, task_id, task_path))

    async def aput_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        await acomplete(self._put_writes(config, writes, task_id, task_path))

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, Any]:
        return complete(self._delta_history(config, channels))

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, Any]:
        return await acomplete(self._delta_history(config, channels))

    def get_transcript(self, *, config: RunnableConfig, ref: Any) -> Any:
        return complete(self._transcript(config, ref))

    async def aget_transcript(self, *, config: RunnableConfig, ref: Any) -> Any:
        return await acomplete(self._transcript(config, ref))

    def get_next_version(self, current: Any, channel: None) -> Any:
        if isinstance(current, str):  # Versions are compared, so a thread keeps to one type.
            return f"{version_number(current) + 1:032}.0"
        return (current or 0) + 1

    def delete_thread(self, thread_id: str) -> None:
        self.storage.delete_thread(thread_id)
        self._writers.forget([thread_key(thread_id)])

    async def adelete_thread(self, thread_id: str) -> None:
        await in_thread(partial(self.delete_thread, thread_id))

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        delete_runs(self.storage, {str(run_id) for run_id in run_ids})

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        await in_thread(partial(self.delete_for_runs, run_ids))

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        with suppress(UnknownThreadError):  # As with LangGraph's own savers.
            self.storage.copy_thread(source_thread_id, target_thread_id)

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        await in_thread(partial(self.copy_thread, source_thread_id, target_thread_id))

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        self.storage.prune(thread_ids, strategy=cast(Any, strategy))

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        await in_thread(partial(self.prune, thread_ids, strategy=strategy))


def _config(thread_id: Any, namespace: str, id: str) -> RunnableConfig:
    return {
        "configurable": {"thread_id": thread_id, "checkpoint_ns": namespace, "checkpoint_id": id}
    }


def _copy_call(caller: tuple[str, str], namespace: str, converter: Converter) -> bool:
    if visit := converter.visit(*caller):
        converter.copy_call(visit, namespace)
    return False


def _metadata(
    config: RunnableConfig, metadata: CheckpointMetadata
) -> tuple[dict[str, Any], dict[str, Any]]:
    """All that is stored, and `Saved.shown`. A config's secrets are left out, as on our engine."""
    merged: dict[str, Any] = dict(base.get_checkpoint_metadata(config, metadata))
    if type(counters := merged.get(DELTA_COUNTERS)) is dict:  # LangGraph documents them as lists.
        merged[DELTA_COUNTERS] = {
            k: list(v) if type(v) is tuple else v for k, v in counters.items()
        }
    shown = {
        key: value
        for key, value in merged.items()
        if key not in _OWN_METADATA and type(value) in _SCALARS and _is_shown(key, value)
    }
    return {
        k: v
        for k, v in merged.items()
        if k in shown or k in metadata or is_kept_for_langgraph(k, v)
    }, shown


def _is_shown(key: str, value: Any) -> bool:
    return bool(stored_metadata({"configurable": {key: value}}))
