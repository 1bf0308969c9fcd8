"""Notice an in-place edit to any of many objects, with a few calls that run at C speed.

`gc.get_referents` lists what a batch of containers hold. While that list has the same addresses,
none of them was edited. Only on a mismatch is each cell asked in turn.
"""

from collections.abc import Iterable
from gc import get_referents
from itertools import chain
from operator import attrgetter
from typing import Any

from forkpoint.codec.addresses import addresses
from forkpoint.codec.encoder import freeze
from forkpoint.codec.image import equal
from forkpoint.codec.tracked_object import Cell, keys_differ
from forkpoint.storage.faults import UnstorableValueError

_kids, _serial, _stale = map(attrgetter, ("kids", "serial", "stale"))


class Watch:
    """A batch of cells, kids before parents. The cells keep every noted address alive."""

    def __init__(self, cells: Iterable[Cell] = ()) -> None:
        self.cells: list[Cell] = []
        self.weight = 0
        self._holders: list[Any] = []
        self._addresses = bytearray()
        self._mappings: list[Any] = []
        self._names: list[Any] = []
        self._opaque: list[Cell] = []
        self.add(cells)

    @property
    def cost(self) -> int:
        """Roughly the work of one check."""
        return len(self._addresses) // 8 + 64 * len(self._opaque)

    def add(self, cells: Iterable[Cell]) -> None:
        seen: list[Any] = []
        holders, added, weight = self._holders, self.cells, self.weight
        for cell in cells:
            if not cell.holders:
                if cell.plain:
                    cell.prepare_watch()
                elif cell.opaque:
                    self._opaque.append(cell)
            added.append(cell)
            weight += cell.weight
            holders += cell.holders
            seen += cell.seen
            if cell.mappings:
                self._mappings += cell.mappings
                self._names += cell.names
        self.weight = weight
        if seen:
            self._addresses += addresses(seen)

    def alarmed(self) -> bool:
        """Whether any cell may have been edited."""
        return (
            self._addresses != addresses(get_referents(*self._holders))
            or keys_differ(self._mappings, self._names)
            or any(map(was_edited, self._opaque))
        )


def was_edited(cell: Cell) -> bool:
    """Whether the cell's own object has changed, whatever became of its kids."""
    if not cell.opaque:
        return cell.moved()
    try:
        return not equal(freeze(cell.obj, ""), cell.image)
    except UnstorableValueError:
        return True  # The next capture reports it, with the path.


def has_stale_kid(cell: Cell) -> bool:
    return any(map(_stale, filter(None, cell.kids)))


def sweep(cells: Iterable[Cell]) -> None:
    """Mark the edited cells and those above them. Kids must come first."""
    for cell in cells:
        if not cell.stale and (was_edited(cell) or (cell.kids and has_stale_kid(cell))):
            cell.stale = True


def below(root: Cell) -> list[Cell]:
    """Each cell under the root once, kids first."""
    found: set[Any] = {None}
    level = [root]
    while level := list(set(chain.from_iterable(map(_kids, level))) - found):
        found.update(level)
    found.remove(None)
    return sorted(found, key=_serial)
