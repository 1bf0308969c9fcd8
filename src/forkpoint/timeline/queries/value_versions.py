"""Neighbouring versions of a value, each for about the cost of its own edits."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from forkpoint.codec import Image, patch, unpack
from forkpoint.storage.framing import damaged
from forkpoint.storage.reader import Manifest, ThreadReader
from forkpoint.storage.records import Checkpoint, Stored

_STRIDE = 32
_KEPT = 256


class Versions:
    """Decodes one chain, forwards or backwards. Versions share their unchanged parts.

    On the way to a version it keeps a landmark every so often. Once a second version is asked
    for near one, it keeps all those in between, since a walk backwards will want them next.
    """

    def __init__(self, reader: ThreadReader) -> None:
        self._reader = reader
        self._values = reader.values
        self._images: OrderedDict[int, Image] = OrderedDict()
        self._payloads: dict[int, Any] = {}

    def image(self, stored: Stored) -> Image:
        if isinstance(stored, bytes):
            return unpack(stored)
        self._fetch(stored)
        position, trail = stored[1], []
        while position not in self._images and (parent := self._values.revisions[position].parent):
            if parent[1] >= position:
                raise damaged(
                    self._reader.thread_id, f"record {position} descends from a later one"
                )
            trail.append(position)
            position = parent[1]
        is_near = position in self._images and len(trail) <= _STRIDE
        image = self._images[position] if position in self._images else self._payload(position)
        self._keep(position, image)
        trail.reverse()
        stride = 1 if is_near else _STRIDE
        for start in range(0, len(trail), stride):
            group = trail[start : start + stride]
            image = patch(image, map(self._payload, group))
            self._keep(group[-1], image)
        return image

    def edits(self, old: Stored | None, new: Stored) -> list[Any] | None:
        """The edits from `old` to `new`, if that is how `new` is stored."""
        return self._payload(new[1]) if self.revises(old, new) else None

    def revises(self, old: Stored | None, new: Stored) -> bool:
        if type(old) is not list or type(new) is not list:
            return False
        self._fetch(new)
        parent = self._values.revisions[new[1]].parent
        return parent is not None and parent[1] == old[1]

    def _fetch(self, stored: list[int]) -> None:
        if stored[1] not in self._values.revisions:
            self._values.fetch([stored])

    def _payload(self, position: int) -> Any:
        if position not in self._payloads:
            if len(self._payloads) > 1 << 16:
                self._payloads.clear()
            self._payloads[position] = unpack(self._values.payload(position))
        payload = self._payloads[position]
        if self._values.revisions[position].parent is None:
            del self._payloads[position]  # A full value is kept, for a while, among the images.
        return payload

    def _keep(self, position: int, image: Image) -> None:
        self._images[position] = image
        self._images.move_to_end(position)
        if len(self._images) > _KEPT:
            self._images.popitem(last=False)


def with_manifests(
    reader: ThreadReader, line: Iterable[Checkpoint]
) -> Iterator[tuple[Checkpoint, Manifest]]:
    versions, rest, size = Versions(reader), iter(line), 8
    while page := list(islice(rest, size)):
        reader.values.fetch([checkpoint.state for checkpoint in page])
        for checkpoint in page:
            yield checkpoint, versions.image(checkpoint.state)
        size = min(4 * size, 512)


def with_values(
    reader: ThreadReader, line: Iterable[Checkpoint]
) -> Iterator[tuple[Checkpoint, Manifest]]:
    """For a walk forwards. Each fetch reads its chains from their start, so pages keep growing."""
    rest, size = with_manifests(reader, line), 32
    while page := list(islice(rest, size)):
        reader.values.fetch([stored for _, manifest in page for stored in manifest.values()])
        yield from page
        size *= 8
