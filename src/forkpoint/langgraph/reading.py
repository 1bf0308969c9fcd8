"""Finds the checkpoints and writes that LangGraph asks a saver for. Nothing here thaws a value."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from heapq import merge
from itertools import chain, filterfalse, islice, pairwise
from typing import NamedTuple

from forkpoint.codec import Image
from forkpoint.errors import ForkpointError
from forkpoint.interop.langgraph.remainder import (
    pending_writes,
    read_metadata,
    read_saved,
    read_task_writes,
)
from forkpoint.interop.langgraph.saved import Saved
from forkpoint.storage.contract import LAST_POSITION
from forkpoint.storage.reader import Point, StateImages, ThreadReader
from forkpoint.storage.records import Checkpoint, tick_of

_RECENT = 8

PendingWrites = list[tuple[str, str, Image]]


class StoredTuple(NamedTuple):
    thread_id: str
    saved: Saved
    writes: PendingWrites


class DeltaHistory(NamedTuple):
    seed: Saved | None
    """The nearest checkpoint that has the key's value."""
    writes: PendingWrites


def latest(
    reader: ThreadReader, namespace: str, parents: Mapping[str, str], branch: str | None
) -> Point | None:
    """Where a namespace stands on a named branch, or on the head. `parents` are its callers."""
    root = reader.root
    tip = root.branches[branch].tip if branch else root.head
    if not namespace:
        return reader.linked("", tip) if tip else None
    # A namespace that holds a task's id belongs to one branch.
    if ":" in namespace or (branch is None and root.checked_out is None):
        newest = _newest(reader, namespace)
        if ":" in namespace:
            older = (c for page in reader.pages(namespace) for c in page)
            found = list(
                islice(filterfalse(_is_debuggers_fork, chain(newest, older if newest else ())), 1)
            )
        else:
            found = [c for c in newest if reader.is_visible(c)][:1]
        if newest and not found:
            return reader.find(namespace, None)
        return reader.with_logs(found)[0] if found else None
    caller = reader.find(*list(parents.items())[-1]) if parents else reader.at("", tip)
    if caller is None:
        return None
    for call in caller.log.calls():
        if call.namespace == namespace and (position := reader.position(call)):
            return position
    return reader.at(namespace, (caller.checkpoint.links or {}).get(namespace, 0))


def _newest(reader: ThreadReader, namespace: str) -> list[Checkpoint]:
    """The last few checkpoints, or if they were not put in the order of their ids, all of them.

    LangGraph's savers go by id. Its engine puts in that order, and a direct caller need not.
    """
    page = next(reader.pages(namespace, size=_RECENT), [])
    if all(c.imported_id for c in page) and any(a.id < b.id for a, b in pairwise(page)):
        page = [checkpoint for page in reader.pages(namespace) for checkpoint in page]
        page.sort(key=lambda checkpoint: checkpoint.id, reverse=True)
    return page


def _is_debuggers_fork(checkpoint: Checkpoint) -> bool:
    """A subgraph's fork is written beside its original, but LangGraph runs a copy elsewhere."""
    return bool(checkpoint.parent and checkpoint.remainder and not checkpoint.imported_id)


def require_readable(thread_id: str, point: Point) -> None:
    checkpoint, log = point
    ran_elsewhere = log.finished.keys() - {event.task for event in log.written()}
    if checkpoint.remainder is None or (ran_elsewhere and checkpoint.imported_id):
        raise ForkpointError(
            f"LangGraph cannot read step {checkpoint.step} of thread {thread_id!r}, which "
            "forkpoint's own engine or an earlier release's import wrote. Go on with it on "
            "forkpoint's engine, or delete the thread here and import it again."
        )


def stored_tuple(reader: ThreadReader, point: Point, state: StateImages | None) -> StoredTuple:
    require_readable(reader.thread_id, point)
    checkpoint = point.checkpoint
    reader.values.fetch([checkpoint.metadata, *point.task_values()])
    saved = read_saved(reader, checkpoint, (state or reader.state(checkpoint)).images)
    return StoredTuple(reader.thread_id, saved, pending_writes(read_task_writes(reader, point)))


def matching(
    reader: ThreadReader,
    namespace: str | None,
    before: str | None,
    is_wanted: Callable[[Mapping[str, Image]], bool] | None,
) -> Iterator[Checkpoint]:
    """Checkpoints, newest first. `is_wanted` gets their metadata."""
    limit = None if before is None else reader.tick_of(before)
    names = [c.namespace for c in reader.namespaces()] if namespace is None else [namespace]

    def within(name: str) -> Iterator[Checkpoint]:
        newest = _newest(reader, name)
        is_whole = len(newest) != _RECENT or any(a.tick < b.tick for a, b in pairwise(newest))
        is_here = not is_whole and before and limit is not None and reader.find(name, before)
        last = limit - 1 if limit and is_here else LAST_POSITION
        for page in [newest] if is_whole else reader.pages(name, last=last):
            if is_wanted:
                reader.values.fetch([v for c in page for v in (c.metadata, c.remainder)])
            for checkpoint in filter(reader.is_visible, page):
                if (is_here or _is_before(checkpoint, before, limit)) and (
                    is_wanted is None or is_wanted(read_metadata(reader, checkpoint))
                ):
                    yield checkpoint

    return merge(*map(within, names), key=lambda checkpoint: -checkpoint.tick)


def _is_before(checkpoint: Checkpoint, before: str | None, tick: int | None) -> bool:
    """LangGraph's ids sort by time. The debugger's forks have ids of another kind."""
    if before is None:
        return True
    if tick is not None and (checkpoint.imported_id is None or tick_of(before) is not None):
        return checkpoint.tick < tick
    return checkpoint.id < before


def next_tuples(reader: ThreadReader, found: Iterator[Checkpoint], most: int) -> list[StoredTuple]:
    page = list(islice(found, most))
    points = {
        point.checkpoint.tick: point
        for name in {checkpoint.namespace for checkpoint in page}
        for point in reader.with_logs([c for c in page if c.namespace == name])
    }
    reader.fetch(list(points.values()))
    return [stored_tuple(reader, points[checkpoint.tick], None) for checkpoint in page]


def delta_histories(
    reader: ThreadReader, point: Point, keys: Sequence[str], with_own_writes: bool = False
) -> dict[str, DeltaHistory]:
    """What makes up DeltaChannel keys at a checkpoint or, `with_own_writes`, at its child."""
    steps: dict[str, list[PendingWrites]] = {key: [] for key in keys}
    seeds: dict[str, Saved] = {}
    counts = with_own_writes
    for at in _ancestors(reader, point):
        if at is not point or with_own_writes:
            checkpoint = at.checkpoint
            reader.values.fetch([checkpoint.state])
            for key in steps.keys() - seeds.keys():
                if counts:
                    steps[key].append(pending_writes(read_task_writes(reader, at, key)))
                if stored := reader.manifest(checkpoint).get(key):
                    reader.values.fetch([stored, checkpoint.metadata, *at.task_values()])
                    seeds[key] = read_saved(reader, checkpoint, {key: reader.values.image(stored)})
            if len(seeds) == len(steps):
                break
        # The debugger's fork repeats its parent's state, so the parent's writes are not in it.
        counts = at.checkpoint.imported_id is not None
    return {
        key: DeltaHistory(seeds.get(key), [write for step in reversed(own) for write in step])
        for key, own in steps.items()
    }


def _ancestors(reader: ThreadReader, point: Point) -> Iterator[Point]:
    """A checkpoint and those that it descends from, newest first."""
    yield point
    checkpoint = point.checkpoint
    for page in reader.pages(checkpoint.namespace, last=checkpoint.parent):
        line = []
        for candidate in page:
            if candidate.tick == checkpoint.parent:
                checkpoint = candidate
                line.append(checkpoint)
        yield from reader.with_logs(line)
        if checkpoint.parent >= page[-1].tick or not checkpoint.parent:
            break
    if checkpoint.imported_id is None and not checkpoint.parent and checkpoint.links:
        # A copy of a forked subgraph's checkpoint, which its last link names.
        yield from _ancestors(reader, reader.linked(*list(checkpoint.links.items())[-1]))
