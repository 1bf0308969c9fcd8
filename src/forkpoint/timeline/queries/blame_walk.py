"""Follow a value back through its versions, to the checkpoint at which it last changed.

A list item is followed even when its index changes. `PathTrace` can always decode two versions and
compare them. It first asks `StoredPath`, which reads the revision's stored edits instead: on 10,000
steps that is three to five times faster. Edits are chosen for size and not for meaning, so only the
plain cases are trusted.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from forkpoint.codec import Image, equal
from forkpoint.codec.format import Op
from forkpoint.storage.reader import Manifest, ThreadReader
from forkpoint.storage.records import Checkpoint, Stored
from forkpoint.timeline import image_view
from forkpoint.timeline.image_view import MISSING
from forkpoint.timeline.paths import Path
from forkpoint.timeline.places import lineage
from forkpoint.timeline.queries.diff import align
from forkpoint.timeline.queries.value_versions import Versions, with_manifests

Name = str | int


class LastChange(NamedTuple):
    """The first checkpoint that has a value as it is now."""

    checkpoint: Checkpoint
    parent: Checkpoint | None
    stored: Stored
    """The state key's value there."""
    path: Path
    """Where the value was then, starting with the state key."""


_Move = tuple[Checkpoint, Manifest, Checkpoint | None, Manifest]


def _moves(reader: ThreadReader, last: Checkpoint) -> Iterator[_Move]:
    """Each checkpoint with its parent, newest first. Before the oldest, the state is empty."""
    line = with_manifests(reader, lineage(reader, last.namespace, last.tick))
    checkpoint, manifest = next(line)
    for parent, older in line:
        yield checkpoint, manifest, parent, older
        checkpoint, manifest = parent, older
    yield checkpoint, manifest, None, {}


def trace_keys(
    reader: ThreadReader, last: Checkpoint, keys: Iterable[str]
) -> dict[str, LastChange]:
    found: dict[str, LastChange] = {}
    wanted, versions = list(keys), Versions(reader)
    for checkpoint, new, parent, old in _moves(reader, last):
        for key in [key for key in wanted if old.get(key) != new[key]]:
            is_changed = key not in old or versions.edits(old[key], new[key])
            if is_changed or not equal(versions.image(old[key]), versions.image(new[key])):
                found[key] = LastChange(checkpoint, parent, new[key], (key,))
                wanted.remove(key)
        if not wanted:
            break
    return found


class PathTrace:
    """Traces the value at a path, and some of its children."""

    def __init__(
        self, reader: ThreadReader, versions: Versions, path: Path, names: Iterable[Name] = ()
    ) -> None:
        self._reader = reader
        self._versions = versions
        self._key, self._path = str(path[0]), path[1:]
        self._open: dict[Name, Name] = {name: name for name in names}
        """For each child still to be traced: from its key or index here to its final one."""
        self._layout: StoredPath | None = None
        self._here: LastChange
        self.subject: LastChange | None = None
        self.children: dict[Name, LastChange] = {}

    def run(self, last: Checkpoint) -> LastChange:
        key = self._key
        for checkpoint, manifest, parent, older in _moves(self._reader, last):
            old, new = older.get(key), manifest[key]
            if old == new:
                continue
            self._here = LastChange(checkpoint, parent, new, (key, *self._path))
            edits = self._versions.edits(old, new)
            if old is None:
                self._created()
            elif edits is None or not self._read_edits(edits, new):
                self._compare(self._versions.image(old), self._versions.image(new))
            if self.subject and not self._open:
                break
        assert self.subject is not None
        return self.subject

    def _changed(self, names: Iterable[Name] = ()) -> None:
        here = self._here
        self.subject = self.subject or here
        for name in names:
            if name in self._open:
                self.children[self._open.pop(name)] = LastChange(*here[:3], (*here.path, name))

    def _created(self) -> None:
        self._changed(list(self._open))

    def _read_edits(self, edits: list[Any], new: Stored) -> bool:
        """Take a step back without decoding, or return False if the edits leave any doubt."""
        if self._layout is None:
            self._layout = StoredPath(self._versions.image(new), self._path)
        undone = self._layout.undo(edits, self._open)
        if undone is None:
            return False
        if undone.changed:
            self._changed(undone.touched)
        if undone.moves is not None:
            self._open = {undone.moves[name]: today for name, today in self._open.items()}
        self._path = self._layout.path
        return True

    def _compare(self, old: Image, new: Image) -> None:
        self._layout, path = None, []
        for step in self._path:
            before, after = image_view.children(old), image_view.children(new)
            source: Name | None = step
            if old is not new and isinstance(before, list) and isinstance(after, list):
                source = align(before, after).source(int(step))
            old = MISSING if source is None else image_view.child(old, source)
            new = image_view.child(new, step)
            if source is None or old is MISSING:
                return self._created()
            path.append(source)
        self._path = tuple(path)
        if not equal(old, new):
            self._changed()
            self._compare_children(image_view.children(old), image_view.children(new))
        return None

    def _compare_children(
        self, old: image_view.Children | None, new: image_view.Children | None
    ) -> None:
        if not self._open:
            return
        if isinstance(old, dict) and isinstance(new, dict):
            self._changed([k for k in self._open if k not in old or not equal(old[k], new[k])])
        elif isinstance(old, list) and isinstance(new, list):
            start, same, _ = align(old, new)
            self._changed([at for at in range(start, len(new)) if at not in same])
            moved = {same[at]: self._open.pop(at) for at in same if at in self._open}
            self._open.update(moved.items())
        else:
            self._created()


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
    """Where a path leads in the stored form of a value. Invalid once `undo` returns None."""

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
        """The depth of the outermost list item on the way."""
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
