"""Compare long sequences by identity. `==` will not do, since it misses 1 becoming True.

`map(is_, ...)` costs about 20 ns an item, which would be most of a step in a long conversation.
A CPython tuple or list is an array of addresses, and comparing two as bytes is several times
faster. Pass only lists that no other thread can reach or that never change, such as images.
"""

import os
import struct
import sys
from collections.abc import Callable, Sequence
from functools import cache
from itertools import compress
from operator import is_, is_not

_WORD = struct.calcsize("P")
_SHORT = 128  # Below this, loading and calling ctypes does not pay.
_BLOCK = 64
_TESTED_VERSIONS = ((3, 11), (3, 12), (3, 13), (3, 14))

_Reader = Callable[[Sequence[object]], bytes]


def _packed_ids(items: Sequence[object]) -> bytes:
    return struct.pack(f"{len(items)}P", *map(id, items))


def _may_read_memory() -> bool:
    """Whether the list layout of this interpreter is tested, and the user has not opted out."""
    return (
        sys.implementation.name == "cpython"
        and sys.version_info[:2] in _TESTED_VERSIONS
        and "t" not in getattr(sys, "abiflags", "")  # A free-threaded build has another layout.
        and getattr(sys, "_is_gil_enabled", lambda: True)()
        and _WORD == 8  # On 32 bits, a high address is not a valid ctypes index.
        and not os.environ.get("FORKPOINT_NO_CTYPES")
    )


@cache
def _fastest_reader() -> _Reader:
    if not _may_read_memory():
        return _packed_ids
    try:
        from ctypes import POINTER, c_char, c_size_t, cast
    except ImportError:
        return _packed_ids
    # A pointer cannot be null, so both start one word into memory.
    octets, words = cast(_WORD, POINTER(c_char)), cast(_WORD, POINTER(c_size_t))
    tuple_items, list_items = tuple.__basicsize__ - _WORD, list.__basicsize__ // _WORD - 3

    def read(items: Sequence[object]) -> bytes:
        if type(items) is list:
            start = words[id(items) // _WORD + list_items] - _WORD
        else:
            items = tuple(items)
            start = id(items) + tuple_items
        return octets[start : start + len(items) * _WORD]  # type: ignore[return-value]

    # A list ends with its length, its array and its capacity. Make sure before following that.
    probe = [None, read, _WORD]
    array = id(probe) // _WORD + list_items
    length, capacity = words[array - 1], words[array + 1]
    if length != len(probe) or capacity * _WORD != probe.__sizeof__() - list.__basicsize__:
        return _packed_ids
    return read if read(probe) == read(tuple(probe)) == _packed_ids(probe) else _packed_ids


def addresses(items: Sequence[object]) -> bytes:
    """The ids of `items`. They mean something only while the caller keeps the items alive."""
    return _packed_ids(items) if len(items) < _SHORT else _fastest_reader()(items)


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
