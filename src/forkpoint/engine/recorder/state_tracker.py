"""Follows the live state through a run, so that each step stores only what changed."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from forkpoint.codec import ATOMS, Classes, Image, Mirror, equal, pack
from forkpoint.engine.channels import (
    OVERWRITE,
    ROOT,
    Values,
    Write,
    WriteFailure,
    is_overwrite,
    overwritten,
)
from forkpoint.engine.progress import FrozenWrite
from forkpoint.errors import UnstorableValueError
from forkpoint.storage.reader import Manifest, StateImages
from forkpoint.storage.records import Checkpoint, Stored
from forkpoint.storage.revisions import Chain, Known, ValueReader
from forkpoint.storage.session import Session
from forkpoint.types import Overwrite

Images = dict[str, Image]

UNSTORABLE: Image = object()
"""In place of the image of a value that an edit has made unstorable."""


def unwrap(value: Any) -> tuple[Any, int]:
    """An Overwrite is stored as its value and a mark, so that it can be stored as a change."""
    if type(value) not in (Overwrite, dict) or not is_overwrite(value):
        return value, 0
    return overwritten(value), _OVERWRITE_OBJECT if type(value) is Overwrite else _OVERWRITE_DICT


def read_writes(writes: Iterable[Sequence[Any]], read: Callable[[Stored], Any]) -> list[Write]:
    result = []
    for key, stored, *mark in writes:
        value = read(stored)
        if mark:
            value = Overwrite(value) if mark[0] == _OVERWRITE_OBJECT else {OVERWRITE: value}
        result.append((key, value))
    return result


_OVERWRITE_OBJECT, _OVERWRITE_DICT = 1, 2


class TrackedState:
    def __init__(self, session: Session, classes: Classes, untracked: Collection[str] = ()) -> None:
        self._session = session
        self._untracked = untracked
        self._classes = classes
        self._mirrors = _Mirrors()
        self.chains: defaultdict[str, Chain] = defaultdict(Chain)
        self._manifest_chain = Chain()
        self.lock = threading.RLock()
        """Held to look for edits and act on them, since a parallel task undoes its own."""
        self.images: Images = {}
        """The state at the current checkpoint."""
        self.kept: Images = {}
        """Keys whose value a task finds changed since then: by logged edits, or a new default."""
        self.manifest: Manifest = {}
        """The state at the last checkpoint that was stored."""

    def load(self, checkpoint: Checkpoint, state: StateImages, line: int) -> Values:
        self.manifest, self.images = state
        self._manifest_chain = Chain(state.manifest, checkpoint.state, line)
        for key, stored in self.manifest.items():
            self.chains[key] = Chain(self.images[key], stored, line)
        return self.fresh_values()

    def fresh_values(self) -> Values:
        """A new copy of the state, with only the edits that are logged."""
        images = self._tracked(self.images | self.kept)
        return {key: self._mirrors[key].load(image, self._classes) for key, image in images.items()}

    def _tracked(self, by_key: dict[str, Any]) -> dict[str, Any]:
        """Stored images can have an untracked key too, from code in which it was tracked."""
        return {key: item for key, item in by_key.items() if key not in self._untracked}

    def forget_live_values(self) -> None:
        """For after Ctrl-C, which may have left a mirror half updated."""
        self._mirrors.clear()

    def restart_chains(self) -> None:
        """For after a rollback, when a chain may lead to records that were taken back."""
        self.chains.clear()
        self._manifest_chain = Chain()

    def capture(self, values: Values) -> Images:
        """Images of `values` as they are now, in-place edits included."""
        mirrors, images, key = self._mirrors, {}, ""
        try:
            for key, value in (self._tracked(values) if self._untracked else values).items():
                images[key] = mirrors[key].capture(value)
        except UnstorableValueError as error:
            raise WriteFailure(key, error) from None
        return images

    def edits(self, values: Values) -> Images:
        """The images of the keys that were edited in place. Tasks may be running."""
        edited = {}
        for key, before in (self.images | self.kept).items():
            if key in values and type(before) not in ATOMS and key not in self._untracked:
                try:
                    image = self._mirrors[key].capture(values[key])
                except (UnstorableValueError, RuntimeError):  # The latter if it is being edited.
                    image = UNSTORABLE
                if image is not before and not equal(image, before):
                    edited[key] = image
        return edited

    def freeze_input(self, writes: Sequence[Write]) -> list[FrozenWrite]:
        """Call it right after `capture`."""
        frozen = []
        for key, given in writes:
            mirror, (value, overwrite) = self._mirrors[key], unwrap(given)
            image = mirror.peek(value, _label("the input", key), checked=True, keep=True)
            frozen.append((key, image, overwrite))
        return frozen

    def freeze_write(self, node: str, write: Write, checked: bool) -> FrozenWrite:
        """`checked` says that the key's in-place edits have just been looked for."""
        key, value = write
        mirror = self._mirrors[key]
        if value is mirror.image and type(value) in ATOMS:
            return key, value, 0
        value, overwrite = unwrap(value)
        return key, mirror.peek(value, _label(node, key), checked=checked), overwrite

    def store_write(self, key: str, image: Image, overwrite: int = 0) -> tuple[Any, ...]:
        chain = self.chains[key]
        if image is self.images.get(key, self) and image is not chain.image:
            stored = chain.advance(image, self._session)  # The write is the new value itself.
        else:
            stored = chain.add_write(image, self._session)
        return (key, stored, overwrite) if overwrite else (key, stored)

    def store_input(self, write: FrozenWrite, parent: TrackedState | None) -> tuple[Any, ...]:
        """A subgraph's input is mostly its parent's state, so it is stored as a change to that."""
        key, image, overwrite = write
        above = parent and parent.chains.get(key)
        has_chain = isinstance(self.manifest.get(key), list)
        if not above or not isinstance(above.stored, list) or has_chain or overwrite:
            return self.store_write(*write)
        chain = self.chains[key] = Chain(above.image, above.stored, self._session.clock)
        return key, chain.advance(image, self._session)

    def share_writes(self, writes: Iterable[Sequence[Any]], reader: ValueReader) -> None:
        """Let the next checkpoint share the bytes of writes that an earlier run stored."""
        for key, stored, *_ in writes:
            if isinstance(stored, list) and not reader.revisions[stored[1]].known:
                self.chains[key].share(stored[:2], reader.payload(stored[1]))

    def just_written(self, writes: Iterable[Sequence[Any]]) -> list[Known]:
        """The records of these stored writes, which a call's result is likely to repeat."""
        latest = [(self.chains[key].latest, stored) for key, stored, *_ in writes]
        return [known for known, stored in latest if known and list(known[0]) == stored[:2]]

    def store(self) -> Stored:
        """Stage `images`, and return what a checkpoint needs to find them."""
        session, chains = self._session, self.chains
        manifest = self.manifest = {}
        for key, image in self.images.items():
            manifest[key] = chains[key].advance(image, session)
        return self._manifest_chain.advance(manifest, session)

    def differs_from(self, values: Values) -> bool:
        return pack(self.capture(values)) != pack(self._tracked(self.images))


def _label(writer: str, key: str) -> str:
    return f"{writer}'s update" if key == ROOT else f"{writer}'s update[{key!r}]"


class _Mirrors(dict[str, Mirror]):
    def __missing__(self, key: str) -> Mirror:
        label = "state" if key == ROOT else f"state[{key!r}]"
        return self.setdefault(key, Mirror(label))
