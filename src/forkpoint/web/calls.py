"""The calls of one step, how they differ from their recordings, and its use of the store."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import takewhile
from typing import NamedTuple

from forkpoint.codec import Image
from forkpoint.engine.subgraph_discovery import without_task_ids
from forkpoint.storage.fork_writer import ancestry
from forkpoint.storage.reader import Point
from forkpoint.storage.records import task_node
from forkpoint.storage.task_log import Accessed, Called, Returned
from forkpoint.timeline import image_view
from forkpoint.timeline.paths import Path, format_path, parse_path
from forkpoint.timeline.places import Place, address, lineage
from forkpoint.timeline.queries.diff import diff_images
from forkpoint.timeline.queries.show import Contents
from forkpoint.timeline.replay import branches, recording
from forkpoint.web.schemas import Difference, Value
from forkpoint.web.values import difference, tree

PAGE = 20
_STEPS_AROUND, _CANDIDATES, _MOST_CHANGES, _VALUES_PER_CALL = 20, 8, 30, 40


@dataclass(frozen=True)
class Mismatch:
    """How a call's request differs from that of the nearest recording."""

    place: str
    """The recording's checkpoint. The changes' paths are in the section "calls"."""
    changes: tuple[Difference, ...]
    """Empty if what differs is not stored: code, injected state, the context or a secret."""
    more: bool


@dataclass(frozen=True)
class CallDetail:
    """A recorded call. The section "calls" has its request at `[index].request`."""

    index: int
    node: str
    kind: str
    name: str
    model: str | None
    source: str
    """One of "live", "recorded", "stub" and "cached"."""
    seconds: float | None
    tokens: int
    input_tokens: int | None
    output_tokens: int | None
    parts: tuple[str, ...]
    """The parts of its request that are stored and not empty."""
    result: Value | None
    """None if it raised, or its result could not be stored."""
    mismatch: Mismatch | None
    """Only on a branch that is not checked out."""


@dataclass(frozen=True)
class MemoryUse:
    """One operation on the long-term store. Its values are in the section "store"."""

    node: str
    operation: str
    namespace: tuple[str, ...]
    key: str | None
    arguments: str
    value: Value | None
    """What was put or found."""
    held: bool
    reused: bool
    is_whole: bool


class _Recording(NamedTuple):
    point: Point
    number: int
    called: Called


def calls_of(point: Point) -> list[Called]:
    """In the order of the section "calls"."""
    return [event for _, event in point.log.entries if isinstance(event, Called)]


def source_of(point: Point, call: Called) -> str:
    if call.stubbed or call.reused:
        return "stub" if call.stubbed else "recorded"
    ends = (event for _, event in point.log.entries if isinstance(event, Returned))
    is_hit = call.kind == "task" and any(end.cached and end[:2] == call[:2] for end in ends)
    return "cached" if is_hit else "live"


def call_details(place: Place, offset: int) -> list[CallDetail]:
    point, details = place.point, []
    page = list(enumerate(calls_of(point)))[offset : offset + PAGE]
    images, recorded = Contents(place).section("calls"), _recordings(place) if page else []
    for at, call in page:
        request, result = images[at]["request"] or {}, images[at]["result"]
        settings, usage = request.get("settings") or {}, (0, "usage_metadata")
        model = settings.get("model_name") or settings.get("model")
        counts = [image_view.descend(result, (*usage, f"{s}_tokens")) for s in ("input", "output")]
        read, written = (n if call.kind == "model" and type(n) is int else None for n in counts)
        path: Path = (at, "result")
        if call.kind == "model" and type(result) is list and len(result) == 1:
            result, path = result[0], (*path, 0)
        details.append(
            CallDetail(
                *(at, task_node(point.checkpoint.tasks[call.task]), call.kind, call.name),
                model=model if type(model) is str else None,
                source=source_of(point, call),
                seconds=call.duration / 1e6 if call.started else None,
                tokens=call.tokens,
                input_tokens=read,
                output_tokens=written,
                parts=tuple(part for part, image in request.items() if image not in (None, [])),
                result=None if call.value is None else tree(result, path, room=_VALUES_PER_CALL),
                mismatch=_mismatch(place, _Recording(point, at, call), images, recorded),
            )
        )
    return details


def _recordings(place: Place) -> list[_Recording]:
    """The calls around this step on the line that a trial left, nearest first."""
    reader, here = place.reader, place.point.checkpoint
    branch, step = reader.root.branches.get(place.branch or ""), _root_step(place)
    if branch is None or here.tick < branch.id or (start := branches.origin(place)) is None:
        return []
    first = start.point.checkpoint.tick
    line = list(takewhile(lambda c: c.tick >= first, lineage(reader, "", start.tip)))
    near = [c for c in line if abs(c.step - step) <= _STEPS_AROUND and c.branch != branch.id]
    graph = without_task_ids(here.namespace)
    found = [
        (abs(outer.checkpoint.step - step), _Recording(point, number, call))
        for outer in reader.with_logs(near)
        for point, _ in recording.with_subgraphs(reader, [recording.RecordedStep(outer, None)])
        if without_task_ids(point.checkpoint.namespace) == graph
        for number, call in enumerate(calls_of(point))
    ]
    return [each for _, each in sorted(found, key=lambda pair: pair[0])]


def _root_step(place: Place) -> int:
    return ancestry(place.reader, place.point)[0].checkpoint.step


def _mismatch(
    place: Place, ours: _Recording, images: Image, recorded: list[_Recording]
) -> Mismatch | None:
    def name(each: _Recording) -> tuple[str, ...]:
        node = task_node(each.point.checkpoint.tasks[each.called.task])
        return node, each.called.kind, each.called.name

    def distance(each: _Recording) -> int:
        old = recording.read_request(place.reader, each.called)
        return len(diff_images(old, request, fold=True, limit=_MOST_CHANGES))

    like = [each for each in recorded if name(each) == name(ours) and each.called.request]
    request = images[ours.number]["request"]
    if not like or not request or any(each.called.key == ours.called.key for each in like):
        return None
    nearest = min(like[:_CANDIDATES], key=distance)
    old = Contents(place._replace(point=nearest.point)).section("calls")
    found = diff_images(old[nearest.number]["request"], request, fold=True, limit=_MOST_CHANGES + 1)
    changes = []
    for change in found[:_MOST_CHANGES]:
        before = _in_request(nearest.number, change.old_path or change.path)
        after = before if change.kind == "removed" else _in_request(ours.number, change.path)
        changes.append(difference(replace(change, path=after, old_path=before), old, images))
    where = address(place.thread_id, nearest.point.checkpoint)
    return Mismatch(where, tuple(changes), len(found) > _MOST_CHANGES)


def _in_request(number: int, path: str) -> str:
    return format_path((number, "request", *parse_path(path)))


def memory_uses(place: Place, offset: int) -> list[MemoryUse]:
    events = [event for _, event in place.point.log.entries if isinstance(event, Accessed)]
    images, uses = Contents(place).section("store"), []
    for at, event in list(enumerate(events))[offset : offset + PAGE]:
        request = dict(images[at]["request"])
        namespace, key = request.pop("namespace", None), request.pop("key", None)
        path: Path = (at, "request", "value") if "value" in request else (at, "result")
        if event.operation == "get" and images[at]["result"]:
            path = (*path, 0, "value")
        value = image_view.descend(images, path)
        others = {k: v for k, v in request.items() if k != "value" and v not in (None, 0)}
        is_absent = value is image_view.MISSING or value in (None, [])
        uses.append(
            MemoryUse(
                images[at]["node"],
                event.operation,
                tuple(map(str, image_view.children(namespace) or ())),
                key,
                ", ".join(f"{name}={image_view.preview(v, 300)}" for name, v in others.items()),
                None if is_absent else tree(value, path, room=_VALUES_PER_CALL),
                *(event.held is not None, event.reused, event.is_whole),
            )
        )
    return uses
