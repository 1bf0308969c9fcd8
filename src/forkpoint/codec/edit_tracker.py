"""Detect in-place edits of one state key, and encode again only the parts that changed.

The value is held as a tree of cells. A capture asks the watch which cells went stale, then
freezes only those and whatever is new. The root stays out of the watch, because most steps
replace it; it is compared with the root before it instead.
"""

from _thread import RLock
from collections.abc import Iterable
from gc import get_referents
from itertools import chain, filterfalse
from operator import attrgetter
from typing import Any

from forkpoint.codec.addresses import addresses
from forkpoint.codec.class_lookup import Classes
from forkpoint.codec.decoder import Thawer
from forkpoint.codec.encoder import Freezer, checked_atom, freeze
from forkpoint.codec.image import ATOMS, Image, equal
from forkpoint.codec.tracked_object import Cell, keys_differ, next_serial
from forkpoint.errors import UnstorableValueError

# `gc.get_referents` lists what a batch of containers hold. While that list has the same addresses,
# none of them was edited. Only on a mismatch is each cell asked in turn.

_children, _serial, _stale = map(attrgetter, ("children", "serial", "stale"))


class Watch:
    """A batch of cells, children before parents. The cells keep every noted address alive."""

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
    """Whether the cell's own object has changed, whatever became of its children."""
    if not cell.opaque:
        return cell.moved()
    try:
        return not equal(freeze(cell.obj, ""), cell.image)
    except UnstorableValueError:
        return True  # The next capture reports it, with the path.


def has_stale_child(cell: Cell) -> bool:
    return any(map(_stale, filter(None, cell.children)))


def _has_older_child(cells: Iterable[Cell], serial: int) -> bool:
    children = filter(None, chain.from_iterable(map(_children, cells)))
    return any(child.serial < serial for child in children)


def sweep(cells: Iterable[Cell]) -> None:
    """Mark the edited cells and those above them. Children must come first."""
    for cell in cells:
        if not cell.stale and (was_edited(cell) or (cell.children and has_stale_child(cell))):
            cell.stale = True


def below(root: Cell) -> list[Cell]:
    """Each cell under the root once, children first."""
    found: set[Any] = {None}
    level = [root]
    while level := list(set(chain.from_iterable(map(_children, level))) - found):
        found.update(level)
    found.remove(None)
    return sorted(found, key=_serial)


_LITTER_STEPS = 32  # Dropped objects are let go after at most this many steps that drop some.
_stale = attrgetter("stale")
_UNWATCHED = Watch()  # Shared by all mirrors of atoms, and never added to.


class Mirror:
    """Tracks one state key's live value. `label` names it in errors."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.image: Image = None
        """The last image captured or loaded."""
        self._lock = RLock()
        self._root: Cell | None = None
        self._known: dict[int, Cell] = {}
        self._watch = _UNWATCHED
        self._current: Image = None  # The root's image, or an older one that equals it.
        self._litter = self._max_cost = 0

    def load(self, image: Image, classes: Classes | None) -> Any:
        """Thaw an image, refusing unknown classes, and track the result."""
        known: dict[int, Cell] = {}
        value = Thawer(classes, True, known).run(image)
        if type(value) in ATOMS:  # Not told by the image, since a decoder may return anything.
            self.capture(value)
            self.image = image
            return value
        freezer = Freezer(known)
        root = freezer.run(value, self.label)
        known.pop(id(value), None)
        with self._lock:
            self._root = root
            self._watch_only([*known.values(), *freezer.made])
            # They differ if a class has gained a field since the image was stored.
            self._current = image if equal(image, root.image) else root.image
            self.image = image
        return value

    def capture(self, value: Any) -> Image:
        """The exact image of the value now. It is the same object as before if nothing changed."""
        if type(value) in ATOMS:
            if self._root is not None or self._known:
                with self._lock:
                    self._root, self._known, self._watch = None, {}, _UNWATCHED
            kind = type(value)
            if kind is not type(self.image) or not (
                equal(value, self.image) if kind is float else value == self.image
            ):
                self.image = checked_atom(value, self.label)
            return self.image
        with self._lock:
            self._check()
            root = self._root
            if root is None or root.obj is not value or root.stale or was_edited(root):
                self._advance(value)
            self.image = self._current
            return self.image

    def peek(
        self,
        value: Any,
        label: str,
        *,
        checked: bool = False,
        keep: bool = False,
        lazy: bool = False,
    ) -> Image:
        """The image of another value, which may share parts with the tracked one.

        `checked` says that `capture` has just run, so there are no new edits to look for.
        `keep` says that the value's parts are about to join the tracked one.
        `lazy` looks for edits only if the two do share a part, which a new message does not.
        """
        if type(value) in ATOMS:
            return checked_atom(value, label)
        with self._lock:
            root = self._root
            if not (checked or lazy):
                self._check()
            elif checked and root is not None and root.obj is value and not root.stale:
                return self._current
            start, freezer = next_serial(), Freezer(self._known)
            cell = freezer.run(value, label, root)
            if lazy and _has_older_child([cell, *freezer.made], start) and self._check():
                cell = (freezer := Freezer(self._known)).run(value, label, root)
            if keep:
                self._adopt(freezer.made)
            return cell.image

    def _check(self) -> bool:
        """Mark what was edited. False if nothing was."""
        if not (self._watch.cells and self._watch.alarmed()):
            return False
        sweep(self._watch.cells)
        self._watch = Watch(filterfalse(_stale, self._watch.cells))
        if self._root is not None and has_stale_child(self._root):
            self._root.stale = True
        return True

    def _advance(self, value: Any) -> None:
        """Make the value the tracked one. Nothing changes unless it can be frozen."""
        old, freezer = self._root, Freezer(self._known)
        root = self._root = freezer.run(value, self.label, old)
        if old is None:
            self._current = root.image
        elif root.image is not old.image:
            # A new list or dict is nearly always a change, and comparing it would be wasted.
            replaced = root.plain and old.obj is not value
            if replaced or not equal(root.image, self._current):
                self._current = root.image
        if not freezer.made and not self._known:
            return
        before = self._watch.weight
        self._adopt(freezer.made)
        if old is not None and root.size - old.size < self._watch.weight - before:
            self._litter += 1
        if self._litter >= _LITTER_STEPS or self._watch.cost > self._max_cost:
            self._watch_only(below(root))

    def _adopt(self, cells: list[Cell]) -> None:
        if self._watch is _UNWATCHED:
            self._watch = Watch()
        self._watch.add(cells)
        for cell in cells:
            self._known[id(cell.obj)] = cell

    def _watch_only(self, cells: list[Cell]) -> None:
        self._known = {id(cell.obj): cell for cell in cells}
        self._watch = Watch(filterfalse(_stale, cells))
        self._litter, self._max_cost = 0, 3 * self._watch.cost + 512
