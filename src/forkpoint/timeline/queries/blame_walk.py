"""Follows a value back through its versions, to the checkpoint at which it last changed.

A list item is followed as an item, wherever it stood. Most steps are read from their stored
edits alone, which is what keeps a list that grew for 10,000 steps quick to trace.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from forkpoint.codec import Image, equal
from forkpoint.storage.reader import Manifest, ThreadReader
from forkpoint.storage.records import Checkpoint, Stored
from forkpoint.timeline import image_view
from forkpoint.timeline.image_view import MISSING
from forkpoint.timeline.paths import Path
from forkpoint.timeline.places import lineage
from forkpoint.timeline.queries.blame_edits import Name, StoredPath
from forkpoint.timeline.queries.list_alignment import align
from forkpoint.timeline.queries.value_versions import Versions, with_manifests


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
        """For each child that is still to be found: from its name here to its name today."""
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
