"""The ways in which one state can be made more like another, and the search for the fewest."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from forkpoint.codec import Image
from forkpoint.codec.format import Mark, TypeTag
from forkpoint.timeline import image_view
from forkpoint.timeline.image_view import MISSING
from forkpoint.timeline.paths import Path
from forkpoint.timeline.queries.diff import differ

T = TypeVar("T")
Address = tuple[str | int | slice, ...]
"""The way to a part of an image. A `Path` is the way to it as people write it."""

_GENERATED = ("id", "tool_call_id", "response_metadata", "usage_metadata")


class StateEdit(NamedTuple):
    address: Address
    path: Path
    old: Image
    new: Image
    """MISSING removes it."""


def edits_between(old: Image, new: Image, at: Address = (), path: Path = ()) -> Iterator[StateEdit]:
    """The smallest parts that differ. What a provider makes up for each message does not count."""
    tag = image_view.tag(old)
    is_alike = type(old) is type(new) and tag == image_view.tag(new)
    if old is new:
        return
    if is_alike and type(old) is dict:
        is_tool_call = old.get("type") in ("tool_call", "tool_use")
        yield from _in_fields(old, new, at, path, ("id",) if is_tool_call else ())
    elif is_alike and _is_record(old) and _is_record(new):
        skipped = _GENERATED if tag.code == TypeTag.MESSAGE else ()
        yield from _in_fields(old[1], new[1], (*at, 1), path, (*skipped, Mark.UNSET), True)
    elif is_alike and image_view.form(old) == "list":
        yield from _in_items(old, new, at, path, first=1 if tag else 0)
    elif old is MISSING or new is MISSING or differ(old, new):
        yield StateEdit(at, path, old, new)


def _is_record(image: Image) -> bool:
    is_object = image_view.form(image) in ("message", "object")
    return is_object and image[0].code != TypeTag.CUSTOM and type(image[1]) is dict


def _in_fields(
    old: Image, new: Image, at: Address, path: Path, skipped: Sequence[str], is_record: bool = False
) -> Iterator[StateEdit]:
    for key in old | new:
        if key not in skipped:
            name = key[1:] if is_record and key.startswith(Mark.PREFIXES) else key
            pair = old.get(key, MISSING), new.get(key, MISSING)
            yield from edits_between(*pair, (*at, key), (*path, name))


def _in_items(old: Image, new: Image, at: Address, path: Path, first: int) -> Iterator[StateEdit]:
    """Conversations are lined up by their ends, which is what a node looks at."""
    shared = min(len(old), len(new)) - first
    by_end = shared > 0 and _is_message(old[-1])
    a, b = (len(old) - shared, len(new) - shared) if by_end else (first, first)
    for offset in range(shared):
        index = a + offset
        yield from edits_between(old[index], new[b + offset], (*at, index), (*path, index - first))
    if len(old) != len(new):
        rest = slice(a + shared, None)
        mine, theirs = (slice(first, a), slice(first, b)) if by_end else (rest, rest)
        yield StateEdit((*at, mine), path, old[mine], new[theirs])


def _is_message(image: Image) -> bool:
    return image_view.form(image) == "message" or (type(image) is dict and "role" in image)


def removals(image: Image, at: Address = (), path: Path = ()) -> list[StateEdit]:
    """An edit for each key or item of a plain dict or list, which takes it away."""
    if type(image) is dict:
        return [StateEdit((*at, key), (*path, key), item, MISSING) for key, item in image.items()]
    if type(image) is list and image_view.tag(image) is None:
        return [StateEdit((*at, n), (*path, n), item, MISSING) for n, item in enumerate(image)]
    return []


def applied(image: Image, edits: Iterable[StateEdit], depth: int = 0) -> Image:
    """A new image. The addresses of all edits refer to the old one."""
    inner: dict[Any, list[StateEdit]] = {}
    stretch = None
    for edit in edits:
        if len(edit.address) == depth:
            return edit.new
        if isinstance(step := edit.address[depth], slice):
            stretch = step, edit.new
        else:
            inner.setdefault(step, []).append(edit)
    result = image.copy()
    for step, own in inner.items():
        result[step] = applied(
            image.get(step) if type(image) is dict else image[step], own, depth + 1
        )
    if stretch:
        result[stretch[0]] = stretch[1]
    if type(result) is dict:
        return {key: item for key, item in result.items() if item is not MISSING}
    return [item for item in result if item is not MISSING]


def smallest(items: Sequence[T], suffices: Callable[[Sequence[T]], bool]) -> list[T]:
    """A subset that suffices, and from which no single item can go.

    All the items must suffice, and the empty set must not.
    Halving finds each of k needed items among n in about log2(n) trials.
    """
    needed: list[T] = []
    left = list(items)
    while left and not (needed and suffices(needed)):
        low, high = 0, len(left)  # The first `high` suffice with `needed`; the first `low` do not.
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if suffices([*needed, *left[:middle]]) else (middle, high)
        needed.append(left[high - 1])
        left = left[: high - 1]
    # More is not always better: an item can be needed only to make up for one that has gone since.
    for item in needed[:-1]:
        if suffices(rest := [other for other in needed if other is not item]):
            needed = rest
    return needed[::-1]
