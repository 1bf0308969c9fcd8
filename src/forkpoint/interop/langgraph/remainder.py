"""The part of a checkpoint that only LangGraph needs, and the way back to what it stored.

A remainder is a dict: "versions", "seen" and "channels" (those that are no state), and where they
have something to say "fields", "metadata", "absent", "time", "snapshots", "transcripts", "derived"
and "async". It leaves out whatever the checkpoint's record already tells.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any, cast

from forkpoint.codec import Image, equal, pack
from forkpoint.constants import START
from forkpoint.engine.blueprint import PendingTask, has_stored_argument
from forkpoint.engine.channels import OVERWRITE
from forkpoint.interop.langgraph.channels import SENDS, is_state_key, joins_of, version_number
from forkpoint.interop.langgraph.saved import (
    Saved,
    TaskWrites,
    Writes,
    control_fields,
    control_image,
)
from forkpoint.interop.langgraph.task_ids import task_path
from forkpoint.storage.framing import damaged
from forkpoint.storage.reader import Point, ThreadReader
from forkpoint.storage.records import Checkpoint, Stored, StoredWrite, TaskKind
from forkpoint.storage.revisions import Chain, Staging

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_OWN_METADATA = ("source", "step", "parents")
_SMALL_GRAPH, _SMALL_BYTES = 16, 640


def moment(time: Any) -> int:
    """Microseconds since 1970, or 0 for what is no time."""
    with suppress(TypeError, ValueError):
        return (datetime.fromisoformat(time) - _EPOCH) // _MICROSECOND
    return 0


def _time(checkpoint: Checkpoint) -> str:
    return (_EPOCH + checkpoint.created_at * _MICROSECOND).isoformat()


def _own_metadata(checkpoint: Checkpoint) -> dict[str, Image]:
    parents = dict(checkpoint.nesting.parents) if checkpoint.nesting else {}
    return {"source": checkpoint.source, "step": checkpoint.step, "parents": parents}


def _derived(tasks: Sequence[PendingTask], given: Writes | None) -> dict[str, Image]:
    """The channels that follow from the tasks and their inputs."""
    sends = [task for task in tasks if task.kind in TaskKind.SENT]
    found: dict[str, Image] = {}
    for task in tasks:
        if task.kind == TaskKind.INPUT:
            found[START] = task.argument if given is None else dict(given)
    if sends and not any(task.detail for task in sends):
        fields = ({"arg": task.argument, "node": task.node, "timeout": None} for task in sends)
        found[SENDS] = [control_image("Send", send) for send in fields]
    return found


def remainder_of(
    saved: Saved, checkpoint: Checkpoint, tasks: Sequence[PendingTask], given: Writes | None
) -> Image:
    """`given` are the writes that `checkpoint.input` holds."""
    channels = {key: image for key, image in saved.channels.items() if not is_state_key(key)}
    if type(sends := channels.get(SENDS)) is list:  # Under one class name, whoever wrote them.
        pairs = ((send, control_fields(send, "Send")) for send in sends)
        channels[SENDS] = [
            control_image("Send", dict(sorted(fields.items()))) if fields else send
            for send, fields in pairs
        ]
    derived = [
        k
        for k, image in _derived(tasks, given).items()
        if k in channels and equal(channels[k], image)
    ]
    told = {**saved.shown, **_own_metadata(checkpoint)}
    rare = {
        "fields": dict(saved.fields),
        "metadata": {
            k: v for k, v in saved.metadata.items() if k not in told or not equal(told[k], v)
        },
        "absent": [key for key in _OWN_METADATA if key not in saved.metadata],
        "time": [] if saved.time == _time(checkpoint) else [saved.time],
        "snapshots": dict(saved.snapshots),
        "transcripts": dict(saved.transcripts),
        "derived": derived,
        "async": saved.is_async,
    }
    return {
        "versions": saved.versions,
        "seen": saved.seen,
        "channels": {key: image for key, image in channels.items() if key not in derived},
        **{key: value for key, value in rare.items() if value},
    }


def store_remainder(rest: dict[str, Any], chain: Chain, to: Staging) -> Stored:
    """Put a small remainder in its checkpoint's record, where it takes less room than edits."""
    if len(rest["versions"]) <= _SMALL_GRAPH and len(packed := pack(rest)) <= _SMALL_BYTES:
        return packed
    return chain.advance(rest, to)


def read_saved(reader: ThreadReader, checkpoint: Checkpoint, state: Mapping[str, Image]) -> Saved:
    """What LangGraph stored. The checkpoint's values have been fetched."""
    rest = _remainder(reader, checkpoint)
    channels = {**state, **rest["channels"]}
    if "derived" in rest:
        tasks = [
            PendingTask(t) if isinstance(t, str) else PendingTask(*t) for t in checkpoint.tasks
        ]
        arguments = iter(reader.arguments(checkpoint, sum(map(has_stored_argument, tasks))))
        tasks = [
            t._replace(argument=next(arguments)) if has_stored_argument(t) else t for t in tasks
        ]
        given = None if checkpoint.input is None else read_writes(reader, checkpoint.input)
        channels |= {k: v for k, v in _derived(tasks, given).items() if k in rest["derived"]}
    versions, time = rest["versions"], rest.get("time", [_time(checkpoint)])[0]
    if checkpoint.imported_id is None:  # The debugger's fork, whose edits may have added a key.
        newest = max(versions.values(), key=version_number, default=1)
        versions, time = dict.fromkeys(state, newest) | versions, _time(checkpoint)
    return Saved(
        checkpoint.id,
        checkpoint.namespace,
        checkpoint.imported_parent_id or checkpoint.parent_id,
        time,
        channels,
        versions,
        rest["seen"],
        read_metadata(reader, checkpoint),
        rest.get("fields", {}),
        snapshots=rest.get("snapshots", {}),
        transcripts=rest.get("transcripts", {}),
    )


def read_metadata(reader: ThreadReader, checkpoint: Checkpoint) -> dict[str, Image]:
    rest = {} if checkpoint.remainder is None else _remainder(reader, checkpoint)
    own = _own_metadata(checkpoint)
    metadata = {**own, **reader.metadata(checkpoint), **rest.get("metadata", {})}
    if checkpoint.imported_id is None:
        return metadata | own
    return {key: image for key, image in metadata.items() if key not in rest.get("absent", ())}


def read_joins(reader: ThreadReader, checkpoint: Checkpoint) -> dict[str, tuple[Any, Image]]:
    if checkpoint.remainder is None:
        return {}
    reader.values.fetch([checkpoint.remainder])
    rest = _remainder(reader, checkpoint)
    return joins_of(rest["channels"], rest["versions"])


def ran_async(reader: ThreadReader, checkpoint: Checkpoint) -> bool:
    """Whether an async run wrote a checkpoint."""
    reader.values.fetch([checkpoint.remainder])
    return checkpoint.remainder is not None and "async" in _remainder(reader, checkpoint)


def _remainder(reader: ThreadReader, checkpoint: Checkpoint) -> dict[str, Any]:
    rest = checkpoint.remainder and reader.values.image(checkpoint.remainder)
    if type(rest) is not dict or any(
        type(rest.get(key)) is not dict for key in ("versions", "seen", "channels")
    ):
        raise damaged(reader.thread_id, f"record {checkpoint.tick} makes no sense to LangGraph")
    return cast(dict[str, Any], rest)


def read_writes(reader: ThreadReader, stored: Sequence[StoredWrite]) -> list[tuple[str, Image]]:
    writes = []
    for channel, value, *mark in stored:
        image = reader.values.image(value)
        if mark:
            image = (
                control_image("Overwrite", {"value": image}) if mark == [1] else {OVERWRITE: image}
            )
        writes.append((channel, image))
    return writes


def read_task_writes(
    reader: ThreadReader, point: Point, only: str | None = None
) -> Iterator[TaskWrites]:
    """Each `put_writes` at a checkpoint, oldest first. With `only`, its writes to that channel."""
    for event in point.log.written():
        task, _, path, stored, numbers, _ = event
        pairs = zip(numbers or range(len(stored)), stored, strict=False)
        chosen = {number: write for number, write in pairs if only in (None, write[0])}
        reader.values.fetch([write[1] for write in chosen.values()])
        yield TaskWrites(
            event.id,
            task_path(point.checkpoint, task) if path is None and task >= 0 else path or "",
            read_writes(reader, list(chosen.values())),
            list(chosen),
        )


def pending_writes(batches: Iterator[TaskWrites]) -> list[tuple[str, str, Image]]:
    """The task id, channel and value of each write, in the order that LangGraph applies them."""
    found: dict[tuple[str, int], tuple[str, str, Image]] = {}
    for batch in batches:
        for number, (channel, image) in zip(batch.numbers, batch.writes, strict=True):
            if number < 0 or (batch.task_id, number) not in found:
                found[batch.task_id, number] = batch.path, channel, image
    order = sorted(found, key=lambda key: (found[key][0], *key))
    return [(key[0], *found[key][1:]) for key in order]
