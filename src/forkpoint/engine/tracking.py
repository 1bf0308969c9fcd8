"""Follows the live state through a run, so that each step stores only what changed."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from forkpoint.engine.channels import ROOT, Values, Write, WriteFailure
from forkpoint.engine.journal import FrozenWrite, unwrap
from forkpoint.errors import UnstorableValueError
from forkpoint.storage.reading import Manifest, StateImages
from forkpoint.storage.records import Checkpoint, Stored
from forkpoint.storage.revisions import Chain, ValueReader
from forkpoint.storage.session import Session
from forkpoint.storage.values import Classes, Image, Mirror, pack

Images = dict[str, Image]


class TrackedState:
    def __init__(self, session: Session, classes: Classes, watch_limit: int | None) -> None:
        self._session = session
        self._classes = classes
        self._watch_limit = watch_limit
        self._mirrors: dict[str, Mirror] = {}
        self._chains: dict[str, Chain] = {}
        self._manifest_chain = Chain()
        self._lock = threading.RLock()  # A parallel task that retries undoes its edits itself.
        self.images: Images = {}
        """The state at the current checkpoint."""
        self.manifest: Manifest = {}
        """The state at the last checkpoint that was stored."""

    def load(self, checkpoint: Checkpoint, state: StateImages, line: int) -> Values:
        self.manifest, self.images = state
        self._manifest_chain = Chain(state.manifest, checkpoint.state, line)
        self._chains = {
            k: Chain(self.images[k], stored, line) for k, stored in self.manifest.items()
        }
        return {key: self.restore(key, image) for key, image in self.images.items()}

    def restore(self, key: str, image: Image) -> Any:
        return self._mirror(key).load(image, self._classes)

    def capture(self, values: Values, writes: Iterable[Write] = ()) -> Images:
        """Images of `values` as they are now, in-place edits included."""
        key = ""
        try:
            with self._lock:
                for key, value in writes:
                    self._mirror(key).distrust(value)
                images = {}
                for key, value in values.items():
                    images[key] = self._mirror(key).capture(value)
                return images
        except UnstorableValueError as error:
            raise WriteFailure(key, error) from None

    def freeze_writes(
        self, node: str, writes: Iterable[Write], checked: set[str], after: Values | None = None
    ) -> list[FrozenWrite]:
        """`checked` holds the keys whose in-place edits are known; `after` is a captured state."""
        frozen = []
        with self._lock:
            for key, write in writes:
                value, overwrite = unwrap(write)
                mirror = self._mirror(key)
                if after is not None and after[key] is value:
                    image = mirror.image
                else:
                    if after is None:
                        mirror.distrust(value)
                    label = f"{node}'s update" if key == ROOT else f"{node}'s update[{key!r}]"
                    image = mirror.peek(value, label, checked=after is not None or key in checked)
                    checked.add(key)
                frozen.append(FrozenWrite(key, image, overwrite))
        return frozen

    def undo_edits(self, values: Values) -> dict[str, Any]:
        """Put fresh copies in place of the values that were edited in place, and return those."""
        with self._lock:
            edited = {k: values[k] for k in self.images if k in values and self._mirror(k).edited()}
            for key in edited:
                values[key] = self.restore(key, self.images[key])
            return edited

    def missed_edits(self, values: Values) -> list[str]:
        """The keys, past the watch limit, with an edit that no step has noticed."""
        with self._lock:
            return [
                k for k, mirror in self._mirrors.items() if k in values and mirror.audit(values[k])
            ]

    def store_write(self, key: str, image: Image) -> Stored:
        chain = self._chain(key)
        if image is self.images.get(key, self) and image is not chain.image:
            return chain.advance(image, self._session)  # The write is the new value itself.
        return chain.add_write(image, self._session)

    def store_writes(self, writes: Sequence[FrozenWrite]) -> list[list[Any]]:
        return [
            [key, self.store_write(key, image), mark]
            if mark
            else [key, self.store_write(key, image)]
            for key, image, mark in writes
        ]

    def store_input(
        self, writes: Sequence[FrozenWrite], parent: TrackedState | None
    ) -> list[list[Any]]:
        """A subgraph's input is mostly its parent's state, so it is stored as a change to that."""
        result = []
        for write in writes:
            above = parent and parent._chains.get(write.key)
            if (
                above
                and isinstance(above.stored, list)
                and not isinstance(self.manifest.get(write.key), list)
            ):
                chain = self._chains[write.key] = Chain(
                    above.image, above.stored, self._session.clock
                )
                stored = chain.advance(write.image, self._session)
                result.append([write.key, stored, *([write.overwrite] if write.overwrite else ())])
            else:
                result += self.store_writes([write])
        return result

    def share_writes(self, writes: Iterable[Sequence[Any]], reader: ValueReader) -> None:
        """Let the next checkpoint share the bytes of writes that an earlier run stored."""
        for key, stored, *_ in writes:
            if isinstance(stored, list) and not reader.revisions[stored[1]].known:
                self._chain(key).share(stored[:2], reader.payload(stored[1]))

    def store(self) -> Stored:
        """Stage `images`, and return what a checkpoint needs to find them."""
        session = self._session
        self.manifest = {
            k: self._chain(k).advance(image, session) for k, image in self.images.items()
        }
        return self._manifest_chain.advance(self.manifest, session)

    def changed(self, images: Mapping[str, Image]) -> Images:
        return {k: image for k, image in images.items() if image is not self.images.get(k, self)}

    def differs_from(self, values: Values) -> bool:
        return pack(self.capture(values)) != pack(self.images)

    def _mirror(self, key: str) -> Mirror:
        if (mirror := self._mirrors.get(key)) is None:
            label = "state" if key == ROOT else f"state[{key!r}]"
            mirror = self._mirrors[key] = Mirror(label, self._watch_limit)
        return mirror

    def _chain(self, key: str) -> Chain:
        if (chain := self._chains.get(key)) is None:
            chain = self._chains[key] = Chain()
        return chain
