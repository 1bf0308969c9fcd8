"""The writes that stand in for a DeltaChannel key, whose value only the graph's reducer makes."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from forkpoint.codec import Image, thaw
from forkpoint.constants import START
from forkpoint.storage.reader import Point, ThreadReader
from forkpoint.storage.records import Checkpoint, task_node
from forkpoint.timeline.places import Place, address, lineage
from forkpoint.timeline.results import DeltaWrite

_PAGE = 64


def why_absent(keys: Iterable[str]) -> str:
    return (
        f"No value is stored for {', '.join(map(repr, keys))}: LangGraph gives a saver only the "
        "writes to a DeltaChannel, and it takes the graph's reducer to combine them. "
        "attach() stores the whole value."
    )


def writer(node: str | None, is_whole: bool) -> str:
    return "the whole value" if is_whole else "input" if node == START else node or "an update"


class StoredDelta(NamedTuple):
    key: str
    checkpoint: Checkpoint
    """The first one whose value includes it."""
    node: str | None
    image: Image
    is_whole: bool = False

    def decoded(self, thread_id: str) -> DeltaWrite:
        place, value = address(thread_id, self.checkpoint), thaw(self.image, None)
        return DeltaWrite(self.key, place, self.checkpoint.step, self.node, value, self.is_whole)


def history(place: Place, keys: Collection[str]) -> list[StoredDelta]:
    """Each key's last whole value, if one is stored, and the writes since. Oldest first."""
    reader, wanted, found = place.reader, list(keys), list[StoredDelta]()
    child: Checkpoint | None = None
    for point in _line(reader, place.point.checkpoint) if wanted else ():
        checkpoint = point.checkpoint
        if child is not None:
            found += reversed(list(_written(reader, point, child, wanted)))
        reader.values.fetch([checkpoint.state])
        manifest, child = reader.manifest(checkpoint), checkpoint
        for key in [key for key in wanted if key in manifest]:
            reader.values.fetch([manifest[key]])
            image = reader.values.image(manifest[key])
            found.append(StoredDelta(key, checkpoint, None, image, is_whole=True))
            wanted.remove(key)
        if not wanted:
            break
    return found[::-1]


def comparable(*sides: tuple[Checkpoint, dict[str, Image]]) -> list[dict[str, Image]]:
    """The states without the keys that any of them has no value for."""
    absent = absent_keys(*(checkpoint for checkpoint, _ in sides))
    return [{k: v for k, v in state.items() if k not in absent} for _, state in sides]


def absent_keys(*checkpoints: Checkpoint) -> tuple[str, ...]:
    return tuple(dict.fromkeys(key for c in checkpoints for key in c.delta_keys or ()))


def apart(left: Place, right: Place, keys: Collection[str]) -> list[tuple[DeltaWrite, ...]]:
    """The writes that only the left has, and those that only the right has."""
    a, b = ([w.decoded(p.thread_id) for w in history(p, keys)] for p in (left, right))
    shared = {(w.key, w.place) for w in a} & {(w.key, w.place) for w in b}
    return [tuple(w for w in side if (w.key, w.place) not in shared) for side in (a, b)]


def written_keys(parent: Point, child: Checkpoint) -> list[str]:
    """Those of a checkpoint's `delta_keys` that the step to it wrote."""
    if not child.delta_keys or not child.imported_id:  # A fork only repeats its parent.
        return []
    written = {write[0] for event in parent.log.written() for write in event.writes}
    return [key for key in child.delta_keys if key in written]


def _line(reader: ThreadReader, last: Checkpoint) -> Iterator[Point]:
    line = iter(lineage(reader, last.namespace, last.tick))
    while page := list(islice(line, _PAGE)):
        yield from reader.with_logs(page)


def _written(
    reader: ThreadReader, parent: Point, child: Checkpoint, keys: Collection[str]
) -> Iterator[StoredDelta]:
    from forkpoint.interop.langgraph.remainder import pending_writes, read_task_writes

    tasks = parent.checkpoint.tasks
    for key in keys if child.imported_id else ():
        batches = list(read_task_writes(reader, parent, key))
        pairs = zip(parent.log.written(), batches, strict=True)
        nodes = {batch.task_id: task_node(tasks[e.task]) for e, batch in pairs if e.task >= 0}
        for task_id, _, image in pending_writes(iter(batches)):
            yield StoredDelta(key, child, nodes.get(task_id), image)
