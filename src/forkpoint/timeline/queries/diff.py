"""The changes between two states, and the alignment of list items that finds moves."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import count, islice
from typing import Any, NamedTuple

from forkpoint.codec import Image, equal, pack
from forkpoint.engine.calls.call_key import without_generated
from forkpoint.timeline import image_view
from forkpoint.timeline.image_view import decode
from forkpoint.timeline.paths import Path, format_path
from forkpoint.timeline.results import Change

_SHORT = 32
_SLIDES_TRIED = 64
_PAIRS_WEIGHED = 2500


def diff_images(
    a: Image, b: Image, *, fold: bool = False, limit: int | None = None
) -> list[Change]:
    """How `b` differs from `a`.

    The order of a dict's keys is no difference, and neither is what a provider makes up anew for
    each message: its id, the ids of its tool calls, and its response and usage metadata.
    """
    return list(islice(_StateDiffer(fold).changes(a, b, _At((), (), None)), limit))


def differ(a: Image, b: Image) -> bool:
    return next(_StateDiffer(True).changes(a, b, _At((), (), None)), None) is not None


class _At(NamedTuple):
    old: Path
    new: Path
    message: str | None

    def step(self, old: str | int, new: str | int) -> _At:
        return _At((*self.old, old), (*self.new, new), self.message)

    def within(self, image: Image) -> _At:
        if image_view.form(image) != "message":
            return self
        return self._replace(message=image_view.type_name(image))


class _StateDiffer:
    def __init__(self, fold: bool) -> None:
        self._fold = fold

    def changes(self, a: Image, b: Image, at: _At) -> Iterator[Change]:
        if equal(a, b):
            return
        form, at = image_view.form(b), at.within(b)
        alike = type(a) is type(b) and image_view.tag(a) == image_view.tag(b)
        old, new = (_fields(a), _fields(b)) if alike else (None, None)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from self._mappings(old, new, at)
        elif isinstance(old, list) and isinstance(new, list):
            yield from (self._sets if form == "set" else self._lists)(old, new, at)
        else:
            yield self._pair("changed", a, b, at)

    def _mappings(self, old: dict[Any, Image], new: dict[Any, Image], at: _At) -> Iterator[Change]:
        for key, item in new.items():
            if key not in old:
                yield self._added(item, at.step(key, key))
            elif old[key] is not item:
                yield from self.changes(old[key], item, at.step(key, key))
        for key, item in old.items():
            if key not in new:
                yield self._removed(item, at.step(key, key))

    def _sets(self, old: list[Image], new: list[Image], at: _At) -> Iterator[Change]:
        before, after = ({pack(item): item for item in items} for items in (old, new))
        yield from (self._removed(item, at) for key, item in before.items() if key not in after)
        yield from (self._added(item, at) for key, item in after.items() if key not in before)

    def _lists(self, old: list[Image], new: list[Image], at: _At) -> Iterator[Change]:
        start, same, edited = align(old, new, loose=True)
        sources = same | edited
        kept, steady = set(sources.values()), dict(in_order(sources))
        for source in range(start, len(old)):
            if source not in kept:
                yield self._removed(old[source], at.step(source, source))
        for index in range(start, len(new)):
            if index not in sources:
                yield self._added(new[index], at.step(index, index))
            elif index in edited or index not in steady:
                a, b, inner = old[sources[index]], new[index], at.step(sources[index], index)
                if index not in steady:
                    yield self._pair("moved", a, b, inner.within(b))
                yield from self.changes(a, b, inner)

    def _pair(self, kind: Any, a: Image, b: Image, at: _At) -> Change:
        before, after = decode(a, at.old, self._fold), decode(b, at.new, self._fold)
        old_path = None if at.old == at.new else format_path(at.old)
        return Change(kind, format_path(at.new), before, after, old_path, at.message)

    def _added(self, item: Image, at: _At) -> Change:
        after, message = decode(item, at.new, self._fold), at.within(item).message
        return Change("added", format_path(at.new), None, after, None, message)

    def _removed(self, item: Image, at: _At) -> Change:
        before, message = decode(item, at.old, self._fold), at.within(item).message
        return Change("removed", format_path(at.old), before, None, None, message)


def _fields(image: Image) -> image_view.Children | None:
    if image_view.form(image) != "message":
        return image_view.children(image)
    fields = without_generated(image)[1]
    # An empty content is left out with the other blanks, yet filling it is a change to it.
    return {"content": image[1].get("content", ""), **fields}


class Alignment(NamedTuple):
    start: int
    """The lists are equal up to here."""
    same: dict[int, int]
    """From each later position in the new list to that of an equal item in the old."""
    edited: dict[int, int]
    """Likewise for the items that are other versions of old ones."""

    def source(self, at: int) -> int | None:
        return at if at < self.start else self.same.get(at, self.edited.get(at))


def align(old: list[Image], new: list[Image], loose: bool = False) -> Alignment:
    """Match equal items, then items with the same id, then what is left by position.

    With `loose`, messages match although their ids differ, as those of two runs do.
    """
    start = _common_start(old, new)
    if start == len(old):
        return Alignment(start, {}, {})
    if start < _SHORT:
        start = 0  # A window that slid over repeated items also begins as it did before.
    old, new = old[start:], new[start:]
    same = _equal_items(old, new)
    found = dict(same)
    if len(same) < min(len(old), len(new)):
        _match_by(image_view.identity, old, new, found)
        if loose:
            _match_by(lambda item: pack(without_generated(item)), old, new, found)
        _match_gaps(old, new, found, loose)
    edited = {start + at: start + source for at, source in found.items() if at not in same}
    if start:
        same = {start + at: start + source for at, source in same.items()}
    return Alignment(start, same, edited)


def in_order(pairs: dict[int, int]) -> list[tuple[int, int]]:
    """The most pairs that keep their order. The others have moved."""
    ordered = sorted(pairs.items())
    ends: list[int] = []
    ranks = []
    for _, source in ordered:
        rank = bisect_left(ends, source)
        ends[rank : rank + 1] = [source]
        ranks.append(rank)
    kept, wanted = [], len(ends) - 1
    for pair, rank in zip(reversed(ordered), reversed(ranks), strict=True):
        if rank == wanted:
            kept.append(pair)
            wanted -= 1
    return kept[::-1]


def _common_start(old: list[Image], new: list[Image]) -> int:
    shorter = min(len(old), len(new))
    at = image_view.shared_start(old, new)
    size = 1
    while at < shorter and size:  # Equal copies are compared in blocks, which pack quickly.
        stop = min(shorter, at + size)
        if pack(old[at:stop]) == pack(new[at:stop]):
            at, size = stop, 2 * size
        else:
            size //= 4
    while at < shorter and equal(old[at], new[at]):
        at += 1
    return at


def _equal_items(old: list[Image], new: list[Image]) -> dict[int, int]:
    shared = set(map(id, old)).intersection(map(id, new))
    before, after = ([id(i) if id(i) in shared else pack(i) for i in items] for items in (old, new))
    head = _agreeing(before, after)
    tail = _agreeing(before[head:][::-1], after[head:][::-1])
    if (slid := _slide(before, after, head + tail)) is not None:
        head, tail = len(old) - slid, 0
        found, spare = dict(zip(range(head), count(slid))), range(slid)
    else:
        found = dict(zip(range(head), count()))
        found.update(zip(range(len(new) - tail, len(new)), count(len(old) - tail)))
        spare = range(head, len(old) - tail)
    places: defaultdict[Hashable, deque[int]] = defaultdict(deque)
    for source in spare:
        places[before[source]].append(source)
    last = -1
    for at in range(head, len(new) - tail):
        if sources := places.get(after[at]):
            # Of equal items, take one that keeps the order.
            ahead = next((s for s in islice(sources, _SHORT) if s > last), sources[0])
            sources.remove(ahead)
            found[at] = last = ahead
    return found


def _agreeing(before: Sequence[Hashable], after: Sequence[Hashable]) -> int:
    pairs = enumerate(zip(before, after, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(before), len(after)))


def _slide(before: Sequence[Hashable], after: Sequence[Hashable], rival: int) -> int | None:
    """How many items left the front, if that explains at least `rival` items."""
    starts = (at for at, item in enumerate(before) if at and item == after[0]) if after else ()
    for at in islice(starts, _SLIDES_TRIED):
        if len(before) - at < rival:
            break
        if before[at:] == after[: len(before) - at]:
            return at
    return None


def _match_by(
    key: Callable[[Image], Hashable], old: list[Image], new: list[Image], found: dict[int, int]
) -> None:
    taken = set(found.values())
    places: defaultdict[Hashable, deque[int]] = defaultdict(deque)
    for source, item in enumerate(old):
        if source not in taken and (name := key(item)) is not None:
            places[name].append(source)
    for at, item in enumerate(new if places else ()):
        if at not in found and (sources := places.get(key(item))):
            found[at] = sources.popleft()


def _match_gaps(old: list[Image], new: list[Image], found: dict[int, int], loose: bool) -> None:
    taken = set(found.values())
    if len(found) == min(len(old), len(new)):
        return
    last_at = last_source = -1
    for at, source in [*in_order(found), (len(new), len(old))]:
        if at > last_at + 1 and source > last_source + 1:
            gone = [s for s in range(last_source + 1, source) if s not in taken]
            come = [a for a in range(last_at + 1, at) if a not in found]
            pairs = _likeliest(old, new, gone, come)
            found.update({a: s for a, s in pairs if _can_pair(old[s], new[a], loose)})
        last_at, last_source = at, source


def _likeliest(
    old: list[Image], new: list[Image], gone: list[int], come: list[int]
) -> list[tuple[int, int]]:
    """By position, unless an insertion or a removal has put the two runs out of step."""
    if len(gone) == len(come) or len(gone) * len(come) > _PAIRS_WEIGHED:
        return list(zip(come, gone, strict=False))
    before, after = {s: _traits(old[s]) for s in gone}, {a: _traits(new[a]) for a in come}
    pairs: dict[int, int] = {}
    for _, at, source in sorted((-len(after[a] & before[s]), a, s) for a in come for s in gone):
        if at not in pairs and before.pop(source, None) is not None:
            pairs[at] = source
    return in_order(pairs)


def _traits(item: Image) -> set[Hashable]:
    inside = image_view.children(item)
    pairs = inside.items() if isinstance(inside, dict) else ((0, part) for part in inside or ())
    return {image_view.type_name(item), *((key, pack(part)) for key, part in islice(pairs, 100))}


def _can_pair(old: Image, new: Image, loose: bool) -> bool:
    if "message" in (image_view.form(old), image_view.form(new)):
        if image_view.tag(old) != image_view.tag(new):
            return False
        if loose:
            return True
    names = image_view.identity(old), image_view.identity(new)
    return None in names or names[0] == names[1]
