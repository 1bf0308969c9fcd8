"""Size limits: measuring a value, and unpacking MessagePack in bounded memory.

A size is never less than the packed bytes, and counts each part at a flat rate for the memory
that reading it takes.
"""

from collections.abc import Sized
from typing import Any

import msgpack  # type: ignore[import-untyped, unused-ignore]
from msgpack import ExtType  # type: ignore[import-untyped, unused-ignore]

MOST_BYTES = 256 << 20
PART = 16
MOST_PARTS = MOST_BYTES // PART
READABLE_BYTES = 2 * MOST_BYTES
"""Readers are lenient, since a value may pass the limit between two edits of one revision."""

TOO_LARGE = (
    f"is larger than {MOST_BYTES >> 20} MiB, counting a shared part each time that it appears. "
    "Keep it outside the state and store a reference to it."
)


_SMALL = 8 << 10
_MOST_PARTS = READABLE_BYTES // PART


def text_size(text: str) -> int:
    return len(text) if text.isascii() else 4 * len(text)


def atom_size(atom: Any) -> int:
    kind = type(atom)
    if kind is str:
        return PART + (len(atom) if atom.isascii() else 4 * len(atom))
    if kind is int:
        return PART + int(atom.bit_length() >> 3)
    if kind is bytes:
        return PART + len(atom)
    return PART + len(atom.data) if kind is ExtType else PART


def size_of(image: Any) -> int:
    """The size of an image, in time that is linear in its distinct containers."""
    if type(image) is not list and type(image) is not dict:
        return atom_size(image)
    sizes: dict[int, int] = {}
    pending = [image]  # A loop, because a stored image may nest deeper than the stack.
    while pending:
        container = pending.pop()
        if id(container) in sizes:
            continue
        size, unmeasured = PART, []
        items: Any = container
        if type(container) is dict:
            size += sum(map(atom_size, container)) - PART * len(container)
            items = container.values()
        for item in items:
            if type(item) is not list and type(item) is not dict:
                size += atom_size(item)
            elif id(item) in sizes:
                size += sizes[id(item)]
            else:
                unmeasured.append(item)
        if unmeasured:
            pending += [container, *unmeasured]
        else:
            sizes[id(container)] = size
    return sizes[id(image)]


def guards(data: bytes) -> dict[str, Any]:
    """The options that `msgpack.unpackb` needs for these bytes. Raises ValueError."""
    if len(data) <= _SMALL:
        return {}
    # msgpack allocates each list at its declared length, so first see that the items are there.
    scanner = msgpack.Unpacker(max_buffer_size=len(data))
    scanner.feed(data)
    try:
        scanner.skip()
    except msgpack.OutOfData:
        raise ValueError("it is cut short") from None
    if len(data) <= _MOST_PARTS:
        return {}
    left = _MOST_PARTS

    def count(container: Sized) -> Sized:
        nonlocal left
        if (left := left - len(container)) < 0:
            raise ValueError("it has too many parts")
        return container

    return {
        "list_hook": count,
        "object_hook": count,
        "max_array_len": _MOST_PARTS,
        "max_map_len": _MOST_PARTS,
    }
