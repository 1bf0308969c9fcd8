"""Keep the image of one state key true through a run, at the cost of what changes.

The value is held as a tree of cells. A capture asks the watch which cells went stale, then
freezes only those and whatever is new. The root stays out of the watch, because most steps
replace it; it is compared with the root before it instead.
"""

from _thread import RLock
from itertools import filterfalse
from operator import attrgetter
from typing import Any

from forkpoint.storage.faults import UnstorableValueError
from forkpoint.storage.values.cell import Cell
from forkpoint.storage.values.classes import Classes
from forkpoint.storage.values.freezing import Freezer, checked_atom
from forkpoint.storage.values.image import ATOMS, Image, equal
from forkpoint.storage.values.spares import Spares
from forkpoint.storage.values.thawing import Thawer
from forkpoint.storage.values.watch import (
    Watch,
    below,
    has_stale_kid,
    likeliest_edited,
    sweep,
    was_edited,
)

DEFAULT_WATCH_LIMIT = 1200
"""Containers in one state key up to which every in-place edit is caught in its own step."""

_LITTER_STEPS = 32  # Dropped objects are let go after at most this many steps that drop some.
_SHORT_WRITE = 64
_stale = attrgetter("stale")
_UNWATCHED = Watch()  # Shared by all mirrors of atoms, and never added to.


class Mirror:
    """Tracks one state key's live value. `label` names it in errors; None lifts the `limit`."""

    def __init__(self, label: str, limit: int | None) -> None:
        self.label = label
        self.limit = limit
        self.image: Image = None
        """The last image captured or loaded."""
        self.thawed: list[Cell] = []
        """The messages that the last `load` made or reused."""
        self._lock = RLock()
        self._root: Cell | None = None
        self._known: dict[int, Cell] = {}
        self._watch = _UNWATCHED
        self._current: Image = None  # The root's image, or an older one that equals it.
        self._partial = False  # Some cells are trusted without being watched.
        self._litter = 0
        self._max_weight = self._max_cost = 0

    def load(self, image: Image, classes: Classes | None, spares: Spares | None = None) -> Any:
        """Thaw an image, refusing unknown classes, and track the result."""
        if type(image) in ATOMS:
            self.capture(image)
            self.image = image
            return image
        known: dict[int, Cell] = {}
        value = Thawer(classes, True, known, spares).run(image)
        if type(value) in ATOMS:  # A decoder may return anything.
            self.capture(value)
            self.image = image
            return value
        freezer = Freezer(known)
        root = freezer.run(value, self.label)
        known.pop(id(value), None)
        self.thawed = list(known.values())
        with self._lock:
            self._root, self._known = root, known
            known.update({id(cell.obj): cell for cell in freezer.made})
            self._litter = 0
            exact = self.limit is None or root.size <= self.limit
            self._rewatch(root, [*known.values()] if exact else None)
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
                    self._partial = False
            kind = type(value)
            if kind is not type(self.image) or not (
                equal(value, self.image) if kind is float else value == self.image
            ):
                self.image = checked_atom(value, self.label)
            return self.image
        with self._lock:
            self._check()
            while not self._holds(value):
                self._advance(value)
                if self._root is None or not self._root.stale:
                    break
            self.image = self._current
            return self.image

    def peek(self, value: Any, label: str, *, checked: bool = False, keep: bool = False) -> Image:
        """The image of another value, which may share parts with the tracked one.

        `checked` says that `capture` has just run, so there are no new edits to look for.
        `keep` says that the value's parts are about to join the tracked one.
        """
        if type(value) in ATOMS:
            return checked_atom(value, label)
        with self._lock:
            if not checked:
                self._check()
            elif self._root is not None and self._root.obj is value and not self._root.stale:
                return self._current
            freezer = Freezer(self._known)
            image = freezer.run(value, label, self._root).image
            if keep:
                self._adopt(freezer.made)
            return image

    def edited(self) -> bool:
        """Whether the tracked value was edited in place since it was captured or loaded."""
        if self._root is None:
            return False
        with self._lock:
            self._check()
            value = self._root.obj
            return not self._holds(value) and self._differs(value)

    def audit(self, value: Any) -> bool:
        """Look for edits that the limit hid. If there were any, the next capture has them."""
        if not self._partial:
            return False
        with self._lock:
            self._check()
            return self._sweep_all() and (type(value) in ATOMS or self._differs(value))

    def distrust(self, write: Any) -> None:
        """Look for edits in old items that a node returned, even if the limit hides them."""
        if not self._partial:
            return
        items = [write]
        if type(write) in (list, tuple, dict) and len(write) <= _SHORT_WRITE:
            items += write.copy().values() if type(write) is dict else write
        with self._lock:
            cells = [self._known[id(item)] for item in items if id(item) in self._known]
            # An item that is itself past the limit would cost a full check at every step.
            most = max(self.limit or 0, DEFAULT_WATCH_LIMIT)
            if any(sweep([*(below(cell, most) or ()), cell]) for cell in cells):
                self._drop_stale()
                self._sweep_all()

    def _holds(self, value: Any) -> bool:
        root = self._root
        return root is not None and root.obj is value and not root.stale and not was_edited(root)

    def _differs(self, value: Any) -> bool:
        try:
            now = Freezer(self._known).run(value, self.label, self._root).image
        except UnstorableValueError:
            return True
        return not equal(now, self._current)

    def _check(self) -> None:
        if self._watch.cells and self._watch.alarmed():
            sweep(self._watch.cells)
            self._drop_stale()

    def _sweep_all(self) -> bool:
        """Check the cells that the watch leaves out. True if the value may have been edited."""
        root = self._root
        if root is None:
            return False
        cells = below(root) or []
        unwatched = Watch(set(cells).difference(self._watch.cells))
        if not unwatched.alarmed() and not any(map(_stale, cells)):
            return False
        sweep(cells)
        self._keep_only(cells)  # Those of dropped objects were not checked.
        self._drop_stale()
        return True

    def _keep_only(self, cells: list[Cell]) -> None:
        self._known = {id(cell.obj): cell for cell in cells}
        self._litter = 0

    def _drop_stale(self) -> None:
        self._watch = Watch(filterfalse(_stale, self._watch.cells))
        if self._root is not None and has_stale_kid(self._root):
            self._root.stale = True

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
        watch = self._watch
        if old is not None and root.size - old.size < watch.weight - before:
            self._litter += 1
        was_partial = self._partial
        if (
            self._litter >= _LITTER_STEPS
            or watch.cost > self._max_cost
            or (self.limit is not None and watch.weight + root.weight > self._max_weight)
            or (was_partial and self.limit is not None and root.size <= self.limit)
        ):
            self._rewatch(root)
            if was_partial and not self._partial:
                self._check()
                self._sweep_all()

    def _adopt(self, cells: list[Cell]) -> None:
        if self._watch is _UNWATCHED:
            self._watch = Watch()
        self._watch.add(cells)
        for cell in cells:
            self._known[id(cell.obj)] = cell

    def _rewatch(self, root: Cell, cells: list[Cell] | None = None) -> None:
        """Choose afresh what to watch. Unless all the `cells` are given, forget dropped ones."""
        limit = self.limit
        if cells is None and (cells := below(root, limit)) is not None:
            self._keep_only(cells)
        self._partial = cells is None
        if cells is None:
            cells = likeliest_edited(root, (limit or 0) // 4)
            if self._litter >= _LITTER_STEPS:
                self._keep_only(below(root) or [])
        self._watch = watch = Watch(filterfalse(_stale, cells))
        self._max_cost = 3 * watch.cost + 512
        if limit is not None:
            room = watch.weight + limit // 8
            self._max_weight = room + limit // 8 if self._partial else max(limit, room)
