"""Compare long sequences by identity. `==` will not do, since it misses 1 becoming True.

`map(is_, ...)` costs about 20 ns an item, which would be most of a step in a long conversation.
A CPython tuple is an array of addresses, so comparing two as bytes is several times faster.
"""

import struct
import sys
from collections.abc import Callable, Sequence
from functools import cache
from itertools import compress
from operator import is_, is_not

_WORD = struct.calcsize("P")
_SHORT = 128  # Below this, loading and calling ctypes does not pay.
_BLOCK = 64

_Reader = Callable[[Sequence[object]], bytes]


def _ask_each(items: Sequence[object]) -> bytes:
    return struct.pack(f"{len(items)}P", *map(id, items))


@cache
def _fastest_reader() -> _Reader:
    if sys.implementation.name != "cpython":
        return _ask_each
    try:
        from ctypes import string_at
    except ImportError:
        return _ask_each

    def read_tuple(items: Sequence[object]) -> bytes:
        # The read stays inside an immutable object that this frame keeps alive.
        held = tuple(items)
        return string_at(id(held) + tuple.__basicsize__, len(held) * _WORD)

    probe = (None, read_tuple, _WORD)
    return read_tuple if read_tuple(probe) == _ask_each(probe) else _ask_each


def addresses(items: Sequence[object]) -> bytes:
    """The ids of `items`. They mean something only while the caller keeps the items alive."""
    return _ask_each(items) if len(items) < _SHORT else _fastest_reader()(items)


def identical(a: Sequence[object], b: Sequence[object]) -> bool:
    """Whether both hold the very same objects in the same order."""
    if len(a) != len(b):
        return False
    return all(map(is_, a, b)) if len(a) < _SHORT else addresses(a) == addresses(b)


def differing(a: Sequence[object], b: Sequence[object]) -> list[int]:
    """The positions, up to the end of the shorter, that hold different objects."""
    count = min(len(a), len(b))
    if count < _SHORT:
        return list(compress(range(count), map(is_not, a, b)))
    left, right = addresses(a), addresses(b)
    found: list[int] = []
    if left.startswith(right) or right.startswith(left):
        return found
    for start in range(0, count, _BLOCK):
        stop = start + _BLOCK
        if not left.startswith(right[start * _WORD : stop * _WORD], start * _WORD):
            found += compress(range(start, stop), map(is_not, a[start:stop], b[start:stop]))
    return found
