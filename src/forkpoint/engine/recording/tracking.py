"""Follows the live state through a run, so that each step stores only what changed."""

from __future__ import annotations

import gc
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from forkpoint.engine.channels import ROOT, Values, Write, WriteFailure
from forkpoint.engine.recording.journal import FrozenWrite, unwrap
from forkpoint.errors import UnstorableValueError
from forkpoint.storage.reading import Manifest, StateImages
from forkpoint.storage.records import Checkpoint, Stored
from forkpoint.storage.revisions import Chain, Known, ValueReader
from forkpoint.storage.session import Session
from forkpoint.storage.values import ATOMS, Classes, Image, Mirror, pack
from forkpoint.storage.values.cell import Cell
from forkpoint.storage.values.spares import Spares

Images = dict[str, Image]


class TrackedState:
    def __init__(self, session: Session, classes: Classes, watch_limit: int | None) -> None:
        self._session = session
        self._classes = classes
        self._mirrors = _Mirrors(watch_limit)
        self._chains: defaultdict[str, Chain] = defaultdict(Chain)
        self._manifest_chain = Chain()
        self._lock = threading.RLock()  # A parallel task that retries undoes its edits itself.
        self.images: Images = {}
        """The state at the current checkpoint."""
        self.lost_edits: list[str] = []
        """Keys that were put back while they held an edit that the watch limit had hidden."""
        self.manifest: Manifest = {}
        """The state at the last checkpoint that was stored."""

    def load(self, checkpoint: Checkpoint, state: StateImages, line: int, spares: Spares) -> Values:
        self.manifest, self.images = state
        self._manifest_chain = Chain(state.manifest, checkpoint.state, line)
        for key, stored in self.manifest.items():
            self._chains[key] = Chain(self.images[key], stored, line)
        # Nothing made here is garbage, but so many new objects would set off full collections.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            return {key: self.restore(key, image, spares) for key, image in self.images.items()}
        finally:
            if was_collecting:
                gc.enable()

    def restore(self, key: str, image: Image, spares: Spares | None = None) -> Any:
        return self._mirrors[key].load(image, self._classes, spares)

    def thawed(self) -> list[Cell]:
        return [cell for mirror in list(self._mirrors.values()) for cell in mirror.thawed]

    def capture(self, values: Values, writes: Iterable[Write] = ()) -> Images:
        """Images of `values` as they are now, in-place edits included. No task may be running."""
        mirrors, images, key = self._mirrors, {}, ""
        try:
            for key, value in writes:
                mirrors[key].distrust(value)
            for key, value in values.items():
                images[key] = mirrors[key].capture(value)
        except UnstorableValueError as error:
            raise WriteFailure(key, error) from None
        return images

    def freeze_input(self, writes: Sequence[Write]) -> list[FrozenWrite]:
        """Call it right after `capture`."""
        frozen = []
        for key, given in writes:
            mirror, (value, overwrite) = self._mirrors[key], unwrap(given)
            mirror.distrust(value)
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
        if not checked:
            mirror.distrust(value)
        return key, mirror.peek(value, _label(node, key), checked=checked), overwrite

    def undo_edits(self, values: Values) -> dict[str, Any]:
        """Put fresh copies in place of the values that were edited in place, and return those."""
        with self._lock:
            edited = {
                k: values[k] for k in self.images if k in values and self._mirrors[k].edited()
            }
            for key in edited:
                if self._mirrors[key].audit(values[key]):
                    self.lost_edits.append(key)
                values[key] = self.restore(key, self.images[key])
            return edited

    def missed_edits(self, values: Values) -> list[str]:
        """The keys, past the watch limit, with an edit that no step has noticed."""
        with self._lock:
            return [
                k
                for k, mirror in list(self._mirrors.items())
                if k in values and mirror.audit(values[k])
            ]

    def store_write(self, key: str, image: Image, overwrite: int = 0) -> tuple[Any, ...]:
        chain = self._chains[key]
        if image is self.images.get(key, self) and image is not chain.image:
            stored = chain.advance(image, self._session)  # The write is the new value itself.
        else:
            stored = chain.add_write(image, self._session)
        return (key, stored, overwrite) if overwrite else (key, stored)

    def store_input(self, write: FrozenWrite, parent: TrackedState | None) -> tuple[Any, ...]:
        """A subgraph's input is mostly its parent's state, so it is stored as a change to that."""
        key, image, overwrite = write
        above = parent and parent._chains.get(key)
        has_chain = isinstance(self.manifest.get(key), list)
        if not above or not isinstance(above.stored, list) or has_chain or overwrite:
            return self.store_write(*write)
        chain = self._chains[key] = Chain(above.image, above.stored, self._session.clock)
        return key, chain.advance(image, self._session)

    def share_writes(self, writes: Iterable[Sequence[Any]], reader: ValueReader) -> None:
        """Let the next checkpoint share the bytes of writes that an earlier run stored."""
        for key, stored, *_ in writes:
            if isinstance(stored, list) and not reader.revisions[stored[1]].known:
                self._chains[key].share(stored[:2], reader.payload(stored[1]))

    def just_written(self, writes: Iterable[Sequence[Any]]) -> list[Known]:
        """The records of these stored writes, which a call's result is likely to repeat."""
        latest = [(self._chains[key].latest, stored) for key, stored, *_ in writes]
        return [known for known, stored in latest if known and list(known[0]) == stored[:2]]

    def store(self) -> Stored:
        """Stage `images`, and return what a checkpoint needs to find them."""
        session, chains = self._session, self._chains
        manifest = self.manifest = {}
        for key, image in self.images.items():
            manifest[key] = chains[key].advance(image, session)
        return self._manifest_chain.advance(manifest, session)

    def changed(self, images: Mapping[str, Image]) -> Images:
        return {k: image for k, image in images.items() if image is not self.images.get(k, self)}

    def differs_from(self, values: Values) -> bool:
        return pack(self.capture(values)) != pack(self.images)


def _label(writer: str, key: str) -> str:
    return f"{writer}'s update" if key == ROOT else f"{writer}'s update[{key!r}]"


class _Mirrors(dict[str, Mirror]):
    def __init__(self, watch_limit: int | None) -> None:
        self._watch_limit = watch_limit

    def __missing__(self, key: str) -> Mirror:
        label = "state" if key == ROOT else f"state[{key!r}]"
        return self.setdefault(key, Mirror(label, self._watch_limit))
