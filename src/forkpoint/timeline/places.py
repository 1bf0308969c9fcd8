"""Places: how a person names a checkpoint, as THREAD or THREAD@REF."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from itertools import islice
from typing import NamedTuple

from forkpoint.errors import UnknownPlaceError, UnknownThreadError
from forkpoint.storage.contract import Span, ThreadQuery, ThreadStore
from forkpoint.storage.fork_writer import ancestry
from forkpoint.storage.reader import Point, ThreadReader
from forkpoint.storage.records import (
    ALIASES_LANE,
    Checkpoint,
    TaskKind,
    task_kind,
    task_node,
    ticks_with_prefix,
)
from forkpoint.storage.saver import LONGEST_THREAD_ID, storable_text

MAIN = "main"
"""The name of a thread's own line of history, until another branch is checked out."""

_IMPORTED_ID = re.compile(r"[0-9a-f][0-9a-f-]{3,35}")
_STEP = re.compile(r"-?[0-9]{1,18}")


class Place(NamedTuple):
    reader: ThreadReader
    point: Point
    branch: str | None
    """The named branch that it was found on; None for the head's line."""
    tip: int
    """The root graph's last checkpoint on that line."""

    @property
    def thread_id(self) -> str:
        return self.reader.thread_id

    @property
    def is_tip(self) -> bool:
        return self.point.checkpoint.tick == self.tip


class PlaceInThread(str):
    """A place whose thread is known, so that "x@main" cannot be taken for a thread of that id."""

    thread_id: str


def within(thread_id: str | None, place: str) -> str:
    """`place`, bound to the thread if it starts with that thread's id."""
    if not thread_id or not f"{place}@".startswith(f"{thread_id}@"):
        return place
    bound = PlaceInThread(place)
    bound.thread_id = thread_id
    return bound


def address(thread_id: str, checkpoint: Checkpoint) -> str:
    """A place that always names this checkpoint, even after branches move."""
    return f"{thread_id}@{checkpoint.short_id}"


def suggestion(given: str, names: Iterable[str]) -> str:
    near = get_close_matches(given, list(dict.fromkeys(names)), n=3, cutoff=0.6)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""


def lineage(reader: ThreadReader, namespace: str, tick: int) -> Iterator[Checkpoint]:
    """A checkpoint and its ancestors, newest first, as far back as they are kept."""
    for page in reader.pages(namespace, last=tick, size=32):
        for checkpoint in page:
            if checkpoint.tick == tick:
                yield checkpoint
                tick = checkpoint.parent
            if not tick or checkpoint.tick < tick:
                return


def open_thread(store: ThreadStore, thread_id: str) -> ThreadReader:
    reader = _existing(store, thread_id)
    if reader is None:
        raise _unknown_thread(store, thread_id)
    return reader


def resolve(store: ThreadStore, place: str) -> Place:
    """A thread id may contain '@', so the longest one that exists wins."""
    thread_id, reference = place, None
    if isinstance(place, PlaceInThread):
        thread_id, reference = place.thread_id, place[len(place.thread_id) + 1 :].strip()
    while (reader := _existing(store, thread_id)) is None:
        if isinstance(place, PlaceInThread):
            raise _unknown_thread(store, thread_id)
        if "@" not in thread_id:
            raise _unknown_thread(store, place.rpartition("@")[0] or place, place)
        thread_id = thread_id.rpartition("@")[0]
        reference = place[len(thread_id) + 1 :].strip()
    root = reader.root
    tips = {root.checked_out or MAIN: root.head} | {n: b.tip for n, b in root.branches.items()}
    name, colon, rest = (reference or "").partition(":")
    if name in tips:
        reference = rest if colon else None
    else:
        name = root.checked_out or MAIN
    branch, tip = None if name == (root.checked_out or MAIN) else name, tips[name]
    if not reference:
        return Place(reader, reader.linked("", tip), branch, tip)
    if point := _on_line(reader, tip, reference):
        return Place(reader, point, branch, tip)
    if point := _by_id(reader, reference.lower()):
        return _on_some_line(reader, point, {name: tip, **tips})
    line = list(lineage(reader, "", tip))
    nodes = [task_node(task) for checkpoint in line for task in checkpoint.tasks]
    raise UnknownPlaceError(
        f"Thread {thread_id!r} has no branch, step, node or checkpoint {reference!r}. Its steps "
        f"go from {line[-1].step} to {line[0].step}, and its branches are: {', '.join(tips)}."
        f"{suggestion(reference, [*tips, *nodes])}"
    )


def _is_thread_id(text: str) -> bool:
    return 0 < len(text) <= LONGEST_THREAD_ID and text == storable_text(text)


def _existing(store: ThreadStore, thread_id: str) -> ThreadReader | None:
    if not _is_thread_id(thread_id):
        return None
    reader = ThreadReader(store, thread_id)
    return reader if reader.root.head else None


def _unknown_thread(store: ThreadStore, *given: str) -> UnknownThreadError:
    for thread_id in given:
        if _is_thread_id(thread_id):
            store.refuse_unimported(thread_id)
    prefixes = dict.fromkeys(
        storable_text(given[0][:length]) for length in (len(given[0]) - 1, 3, 0)
    )
    known = [
        row.thread_id for p in prefixes for row in store.threads(ThreadQuery(prefix=p, limit=300))
    ]
    near = next(filter(None, (suggestion(text, known) for text in given)), "")
    return UnknownThreadError(f"There is no thread {given[0]!r} in this database.{near}")


def _on_line(reader: ThreadReader, tip: int, reference: str) -> Point | None:
    if _STEP.fullmatch(reference):
        for checkpoint in lineage(reader, "", tip):
            if checkpoint.step == int(reference):
                return reader.at("", checkpoint.tick)
    shapes = [reader.shape_at(position)["nodes"] for position in reader.root.shapes]
    if not any(reference in nodes for nodes in shapes):
        return None
    return _before_node(reader, "", tip, reference, None, False) or _before_node(
        reader, "", tip, reference, None, True
    )


def _before_node(
    reader: ThreadReader, namespace: str, tip: int, node: str, owner: int | None, nested: bool
) -> Point | None:
    """The last checkpoint at which `node` was about to run; with `nested`, in subgraphs too."""
    line = lineage(reader, namespace, tip)
    while page := list(islice(line, 256)):
        logs = {p.checkpoint.tick: p.log for p in reader.with_logs(page)} if nested else {}
        for checkpoint in page:
            if any(
                task_node(t) == node and task_kind(t) != TaskKind.HELD for t in checkpoint.tasks
            ):
                return reader.at(namespace, checkpoint.tick)
            for call in reversed(logs[checkpoint.tick].calls()) if nested else ():
                if last := reader.position(call):
                    tick = last.checkpoint.tick
                    if found := _before_node(reader, call.namespace, tick, node, call.owner, True):
                        return found
            if owner is not None and checkpoint.source == "input":
                return None  # What came before belongs to an earlier call.
    return None


def _by_id(reader: ThreadReader, prefix: str) -> Point | None:
    ticks = ticks_with_prefix(prefix)
    if ticks is None and not _IMPORTED_ID.fullmatch(prefix):
        return None
    store, thread_id = reader.store, reader.thread_id
    all_lanes = store.lanes(thread_id)
    lanes = [lane for lane in all_lanes if lane <= 0 and lane % 2 == 0]
    if ticks is not None:
        spans = [Span(lane, *ticks, limit=2) for lane in lanes]
    elif ALIASES_LANE not in all_lanes:
        return None
    else:  # Only the whole of an imported id says where its checkpoint is.
        tick = reader.tick_of(prefix)
        spans = [Span(lane, tick, tick) if tick else Span(lane) for lane in lanes]
    found = [
        Checkpoint.read(r, thread_id) for records in store.read(thread_id, spans) for r in records
    ]
    found = [c for c in found if c.id.startswith(prefix) or c.short_id.startswith(prefix)]
    if len(found) > 1:
        raise UnknownPlaceError(
            f"Several checkpoints of thread {thread_id!r} have an id that starts with {prefix!r}, "
            f"such as {found[0].id} and {found[1].id}. Give more of it."
        )
    return reader.at(found[0].namespace, found[0].tick) if found else None


def _on_some_line(reader: ThreadReader, point: Point, tips: dict[str, int]) -> Place:
    """Find the line that a checkpoint is on: a named one, or else that of its newest descendant."""
    root, tick = reader.root, ancestry(reader, point)[0].checkpoint.tick
    descendants = {tick}
    for checkpoint in reversed(
        [c for page in reader.pages("", first=tick + 1, size=256) for c in page]
    ):
        if checkpoint.parent in descendants:
            descendants.add(checkpoint.tick)
    for name, tip in tips.items():
        if tip in descendants:
            return Place(reader, point, None if name == (root.checked_out or MAIN) else name, tip)
    return Place(reader, point, None, max(descendants))
