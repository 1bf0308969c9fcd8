"""What is known about one live object: its parts, its image, and how to notice an edit."""

from collections.abc import Iterable, Sequence
from gc import get_referents
from itertools import chain, count
from typing import Any

from forkpoint.codec.addresses import identical
from forkpoint.codec.image import Image, Tag

_FENCE_POST = object()
FENCE = (_FENCE_POST,)
"""Put after a holder, so that an item moving to the next holder changes the referents.

Empty holders need none, since nothing can move out of them.
"""

next_serial = count().__next__


class CannotEncode(Exception):
    """A value cannot be stored. The path to it is gathered, last step first, on the way out."""

    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.steps: list[str] = []


class Cell:
    """One object at one moment. Only `stale` changes once the cell is finished."""

    __slots__ = (
        "bulk",
        "children",
        "content",
        "height",
        "holders",
        "image",
        "images",
        "keys",
        "mappings",
        "names",
        "obj",
        "opaque",
        "parts",
        "plain",
        "seen",
        "serial",
        "size",
        "stale",
        "tag",
        "unordered",
        "weight",
    )  # fmt: skip

    def __init__(self, obj: Any) -> None:
        self.obj = obj

        # The object taken apart. With keys the parts form a dict, else a list; a tag goes in front.
        self.tag: Tag | None = None
        self.keys: tuple[str, ...] | None = None
        self.parts: tuple[Any, ...] = ()
        self.unordered = False

        # How to notice an edit. Plain lists and dicts need only their keys and parts.
        self.plain = False
        self.holders: Sequence[Any] = ()  # Objects whose referents must stay `seen`.
        self.seen: Sequence[Any] = ()
        self.mappings: Sequence[Iterable[Any]] = ()  # Referents omit their keys, so these
        self.names: Sequence[Any] = ()  # must stay the same too.
        self.opaque = False  # Only freezing it again can tell.

        # The result. `images` and `children` line up with `parts`; an immutable part has no child.
        self.image: Image = None
        self.images: list[Image] | None = None
        self.children: Sequence[Cell | None] = ()
        self.weight = 0  # Containers that this cell stands for.
        self.size = 0  # The same, with all below it. Zero means that nothing in it can change.
        self.bulk = 0  # The size of its image, as `sizes` counts it.
        self.content = 0  # The share of that which is its parts'.
        self.height = 1
        self.serial = 0  # Rises with time, so children sort before their parents.
        self.stale = False  # It, or something below it, was edited.

    def hold(self, holders: Sequence[Any], mappings: Sequence[Iterable[Any]] = ()) -> None:
        """Note what the holders refer to. Call it before reading them, so no edit falls between."""
        self.holders = holders
        self.seen = get_referents(*holders)
        self.weight = 1
        if mappings:
            self.mappings = mappings
            self.names = list(chain.from_iterable(mappings))

    def prepare_watch(self) -> None:
        """Work out the referents of a plain list or dict. A root never needs them.

        They come from the copy that was frozen, as another thread may have edited the original.
        Were the interpreter to list them in another order, that would only cause false alarms.
        """
        if not self.keys:
            self.holders, self.seen = (self.obj, FENCE), (*self.parts[::-1], _FENCE_POST)
        else:
            self.holders, self.seen = (self.obj, FENCE), (*self.parts, _FENCE_POST)
            self.mappings, self.names = (self.obj,), list(self.keys)

    def moved(self) -> bool:
        """Whether the object itself was edited. Not for opaque cells."""
        if not self.plain:
            return not identical(get_referents(*self.holders), self.seen) or (
                bool(self.mappings) and keys_differ(self.mappings, self.names)
            )
        if len(self.obj) != len(self.parts):
            return True
        if self.keys is None:
            return not identical(tuple(self.obj), self.parts)
        now = self.obj.copy()
        return not (identical(tuple(now.values()), self.parts) and identical(tuple(now), self.keys))


class LeafCell(Cell):
    """For an object that has nothing mutable below it. A turn makes one for each old message."""

    __slots__ = ()
    tag = keys = images = None
    parts = mappings = names = children = ()
    unordered = plain = opaque = False
    content, height = 0, 1

    def __init__(self, obj: Any) -> None:
        self.obj, self.stale = obj, False


def keys_differ(mappings: Sequence[Iterable[Any]], names: Sequence[Any]) -> bool:
    """Call it once the referents match: keys that are not plain strings are among those."""
    try:
        return list(chain.from_iterable(mappings)) != names
    except RuntimeError:  # Another thread is editing one of them.
        return True
