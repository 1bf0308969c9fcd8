"""Follows a value back through its versions, to the checkpoint at which it last changed.

A list item is followed as an item, wherever it stood. Most steps are read from their stored
edits alone, which is what keeps a list that grew for 10,000 steps quick to trace.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from forkpoint.storage.reading import Manifest, ThreadReader
from forkpoint.storage.records import Checkpoint, Stored
from forkpoint.storage.values import Image, equal
from forkpoint.storage.values.format import Op
from forkpoint.timeline import anatomy
from forkpoint.timeline.aligning import align
from forkpoint.timeline.anatomy import MISSING
from forkpoint.timeline.paths import Path
from forkpoint.timeline.places import lineage
from forkpoint.timeline.versions import Versions, with_manifests

Name = str | int


class Sighting(NamedTuple):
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


def trace_keys(reader: ThreadReader, last: Checkpoint, keys: Iterable[str]) -> dict[str, Sighting]:
    found: dict[str, Sighting] = {}
    wanted, versions = list(keys), Versions(reader)
    for checkpoint, new, parent, old in _moves(reader, last):
        for key in [key for key in wanted if old.get(key) != new[key]]:
            is_changed = key not in old or versions.edits(old[key], new[key])
            if is_changed or not equal(versions.image(old[key]), versions.image(new[key])):
                found[key] = Sighting(checkpoint, parent, new[key], (key,))
                wanted.remove(key)
        if not wanted:
            break
    return found


class Trace:
    """Traces the value at a path, and some of its children."""

    def __init__(self, reader: ThreadReader, path: Path, names: Iterable[Name] = ()) -> None:
        self._reader = reader
        self._versions = Versions(reader)
        self._key, self._path = str(path[0]), path[1:]
        self._open: dict[Name, Name] = {name: name for name in names}
        """For each child that is still to be found: from its name here to its name today."""
        self._layout: _Layout | None = None
        self._here: Sighting
        self.subject: Sighting | None = None
        self.children: dict[Name, Sighting] = {}

    def run(self, last: Checkpoint) -> Sighting:
        key = self._key
        for checkpoint, manifest, parent, older in _moves(self._reader, last):
            old, new = older.get(key), manifest[key]
            if old == new:
                continue
            self._here = Sighting(checkpoint, parent, new, (key, *self._path))
            edits = self._versions.edits(old, new)
            if old is None:
                self._born()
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
                self.children[self._open.pop(name)] = Sighting(*here[:3], (*here.path, name))

    def _born(self) -> None:
        self._changed(list(self._open))

    def _read_edits(self, edits: list[Any], new: Stored) -> bool:
        """Take a step back without decoding, or return False if the edits leave any doubt."""
        if self._layout is None:
            self._layout = _Layout(self._versions.image(new), self._path)
        touched = self._layout.undo(edits)
        if touched:
            self._changed(touched)
        return touched is not None

    def _compare(self, old: Image, new: Image) -> None:
        self._layout, path = None, []
        for step in self._path:
            before, after = anatomy.children(old), anatomy.children(new)
            source: Name | None = step
            if old is not new and isinstance(before, list) and isinstance(after, list):
                source = align(before, after).source(int(step))
            old = MISSING if source is None else anatomy.child(old, source)
            new = anatomy.child(new, step)
            if source is None or old is MISSING:
                return self._born()
            path.append(source)
        self._path = tuple(path)
        if not equal(old, new):
            self._changed()
            self._compare_children(anatomy.children(old), anatomy.children(new))
        return None

    def _compare_children(self, old: anatomy.Children | None, new: anatomy.Children | None) -> None:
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
            self._born()


class _Layout:
    """Where a path leads in the stored form of a value, and how long the lists on the way are."""

    def __init__(self, image: Image, path: Path) -> None:
        self._steps: list[Name] = []
        self._lengths: dict[int, int] = {}
        """By depth."""
        self._is_known = True
        for step in path:
            tag = anatomy.tag(image)
            if anatomy.form(image) == "list":
                self._lengths[len(self._steps)] = len(image)
                self._steps.append(int(step) + bool(tag))
            elif type(image) is dict:
                self._steps.append(step)
            elif anatomy.form(image) in ("object", "message") and _has_field(image, step):
                self._steps += (1, step)
            else:
                self._is_known = False
            image = anatomy.child(image, step)
        self._item = self._steps[: min(self._lengths, default=-1) + 1]
        """The outermost list item on the way."""
        self._is_dict, self._shift = type(image) is dict, bool(anatomy.tag(image))
        self._is_list = anatomy.form(image) == "list"
        if self._is_list:
            self._lengths[len(self._steps)] = len(image)

    def undo(self, edits: list[Any]) -> list[Name] | None:
        """The children that the edits touched, or None if they take a comparison to tell."""
        if not self._is_known:
            return None
        steps, depth, lengths = self._steps, len(self._steps), self._lengths
        touched: list[Name] = []
        replaced = None
        for op, path, *arguments in edits:
            size = len(path)
            if self._item and path[: len(self._item)] == self._item and not _grows(op, arguments):
                return None  # The item that holds the value may have changed places with another.
            if path[:depth] != steps[:size]:
                continue
            if size > depth and self._is_dict:
                touched.append(path[depth])
            elif size > depth:
                # Several items that changed at once may only have changed places.
                if not self._is_list or replaced not in (None, path[depth]):
                    return None
                replaced = path[depth]
                touched.append(replaced - self._shift)
            elif op == Op.APPEND and size in lengths:
                end = lengths[size]
                start = lengths[size] = end - len(arguments[0])
                if size == depth:
                    touched += range(start - self._shift, end - self._shift)
                elif int(steps[size]) >= start:
                    return None
            else:
                return None
        return touched


def _has_field(image: Image, step: Name) -> bool:
    return type(image[1]) is dict and step in image[1]


def _grows(op: int, arguments: list[Any]) -> bool:
    return op == Op.APPEND and type(arguments[0]) is list
