"""The differences between two states, as a person would list them."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from forkpoint.codec import Image, equal, pack
from forkpoint.engine.calls.call_key import without_generated
from forkpoint.timeline import image_view
from forkpoint.timeline.paths import Path, format_path
from forkpoint.timeline.queries.list_alignment import align, in_order
from forkpoint.timeline.queries.value_pages import decode
from forkpoint.timeline.results import Change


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
