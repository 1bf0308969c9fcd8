"""Reads from a revision's stored edits what they did to one path, without decoding the value.

Edits are chosen to be small and not to be meaningful, so only the plain cases are trusted.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

from forkpoint.codec import Image
from forkpoint.codec.format import Op
from forkpoint.timeline import image_view
from forkpoint.timeline.paths import Path

Name = str | int


class RevisionEffect:
    """What one revision did to the value at the path."""

    __slots__ = ("changed", "moves", "replaced", "touched")

    def __init__(self) -> None:
        self.changed = False
        self.touched: list[Name] = []
        """Children that it wrote."""
        self.moves: dict[Name, Name] | None = None
        """Where each watched child was before, if the list was rearranged."""
        self.replaced: int | None = None


class _List:
    """A list on the path, or at its end."""

    def __init__(self, image: list[Image], step: int) -> None:
        self.shift = int(bool(image_view.tag(image)))
        self.step = step
        """Which step of the path indexes it."""
        self.length = len(image)
        self.is_exact = True
        """False if `length` is only a lower bound."""


class StoredPath:
    """Where a path leads in the stored form of a value. It is useless once `undo` has given up."""

    def __init__(self, image: Image, path: Path) -> None:
        self.path = path
        self._steps: list[Name] = []
        self._lists: dict[int, _List] = {}
        """By depth in the stored form."""
        self._is_known = True
        for number, step in enumerate(path):
            form = image_view.form(image)
            if form == "list":
                found = self._lists[len(self._steps)] = _List(image, number)
                self._steps.append(int(step) + found.shift)
            elif type(image) is dict:
                self._steps.append(step)
            elif form in ("object", "message") and type(image[1]) is dict and step in image[1]:
                self._steps += (1, step)
            else:
                self._is_known = False
            image = image_view.child(image, step)
        self._item_depth = min(self._lists, default=-1) + 1
        """Of the outermost list item on the way."""
        self._is_dict = type(image) is dict
        if image_view.form(image) == "list":
            self._lists[len(self._steps)] = _List(image, len(path))

    def undo(self, edits: list[Any], watched: Collection[Name]) -> RevisionEffect | None:
        """Step back over a revision. None if it takes a comparison to tell what it did."""
        if not self._is_known:
            return None
        undone, steps = RevisionEffect(), self._steps
        depth, item = len(steps), self._item_depth
        for op, path, *arguments in reversed(edits):
            size = len(path)
            grows = op == Op.APPEND and type(arguments[0]) is list
            if item and not grows and path[:item] == steps[:item]:
                return None  # The item that holds the value may have changed places with another.
            if path[:depth] != steps[:size]:
                continue
            undone.changed |= size >= depth
            if size > depth:
                is_clear = self._undo_inside(path[depth], undone)
            elif size not in self._lists:
                is_clear = False
            elif grows:
                is_clear = self._undo_append(size, len(arguments[0]), watched, undone)
            else:
                is_clear = op == Op.ARRANGE and self._undo_move(size, arguments[0], watched, undone)
            if not is_clear:
                return None
        return undone

    def _undo_inside(self, step: Any, undone: RevisionEffect) -> bool:
        if self._is_dict:
            undone.touched.append(step)
            return True
        found = self._lists.get(len(self._steps))
        # Several items that changed at once may only have changed places.
        if found is None or undone.replaced not in (None, step):
            return False
        undone.replaced = step
        undone.touched.append(step - found.shift)
        return True

    def _undo_append(
        self, at: int, count: int, watched: Iterable[Name], undone: RevisionEffect
    ) -> bool:
        found = self._lists[at]
        found.length -= count
        if at < len(self._steps):
            return int(self._steps[at]) < found.length
        start = found.length - found.shift
        if not found.is_exact:
            return all(int(name) < start for name in watched)
        undone.touched += range(start, start + count)
        return True

    def _undo_move(
        self, at: int, pieces: list[Any], watched: Collection[Name], undone: RevisionEffect
    ) -> bool:
        """Trusted if all that is watched was copied, by runs that kept their order."""
        found, runs = self._lists[at], _runs(pieces)
        if not runs or (found.shift and runs[0][:2] != (0, 0)):
            return False
        found.length, found.is_exact = runs[-1][1] + runs[-1][2], False
        if at < len(self._steps):
            if (source := _source(runs, int(self._steps[at]))) is None:
                return False
            self._steps[at], step = source, found.step
            self.path = (*self.path[:step], source - found.shift, *self.path[step + 1 :])
            return True
        undone.moves = {}
        for name in watched:
            source = _source(runs, int(name) + found.shift)
            if source is None or name in undone.touched:
                return False
            undone.moves[name] = source - found.shift
        return True


def _runs(pieces: list[Any]) -> list[tuple[int, int, int]]:
    """Each copied run's new start, old start and length. Empty if any went back or repeated."""
    runs, at, reached, stream = [], 0, 0, iter(pieces)
    for piece in stream:
        if type(piece) is not int:
            at += len(piece)
        elif piece < reached:
            return []
        else:
            length = next(stream)
            runs.append((at, piece, length))
            at, reached = at + length, piece + length
    return runs


def _source(runs: list[tuple[int, int, int]], index: int) -> int | None:
    return next((old + index - at for at, old, size in runs if at <= index < at + size), None)
