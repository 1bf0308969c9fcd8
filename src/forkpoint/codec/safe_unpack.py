"""MessagePack decoding whose memory is bounded, whatever the bytes claim."""

from collections.abc import Sized
from typing import Any

import msgpack  # type: ignore[import-untyped, unused-ignore]

from forkpoint.codec.limits import PART, READABLE_BYTES

_SMALL = 8 << 10
_MOST_PARTS = READABLE_BYTES // PART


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
