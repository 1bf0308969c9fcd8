"""Messages that one run thawed, for the next to use again if nobody could tell.

Most of a turn in a long conversation goes into making its messages and freeing them. A message
that is unedited, and that nothing else refers to, is as good as a new one.
"""

import sys
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain, filterfalse
from operator import attrgetter, is_not

from forkpoint.storage.values.cell import FENCE, Cell
from forkpoint.storage.values.watch import Watch

Spares = dict[int, Cell]
"""By the id of the image, which the cell keeps alive."""

SPARE_BYTES = 2048
"""About the memory of one, without its text."""

message_caches: list[Callable[[], None]] = []
"""Each of these empties a cache of ours that would count as someone else's reference."""

_holders, _image, _mappings, _obj, _stale = map(
    attrgetter, ("holders", "image", "mappings", "obj", "stale")
)


def reusable(thawed: Iterable[Cell]) -> Spares:
    """All of these cells of a Thawer's that are not known to be stale, or else none."""
    cells = list(filterfalse(_stale, thawed))
    if not cells:
        return {}
    for empty in message_caches:
        empty()
    if _is_shared(cells) or Watch(cells).alarmed():
        return {}
    return dict(zip(map(id, map(_image, cells)), cells, strict=True))


def _is_shared(cells: list[Cell]) -> bool:
    # A message is its cell's object and one of its holders.
    if _references(list(map(_obj, cells))) != 2 * len(cells):
        return True
    # Each of its containers is a holder, is in its parent, and is among what the cell has seen.
    held = list(filter(partial(is_not, FENCE), chain.from_iterable(map(_holders, cells))))
    return _references(held) != 3 * len(held) - len(cells) + sum(map(len, map(_mappings, cells)))


def _references(objects: list[object]) -> int:
    """How many there are to these objects, apart from the list's."""
    (counting,) = map(sys.getrefcount, [object()])
    return sum(map(sys.getrefcount, objects)) - counting * len(objects)
