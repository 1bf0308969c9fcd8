"""Values that change over time, stored as chains of revisions.

A revision is a full image, or the edits that turn its parent into it. A chain is kept in one
lane, so one span fetches it, and starts over with a full image once it costs more than twice
the value to read. A revision is compressed against the task results that caused it, which is
how the two share their bytes whatever the reducer did in between.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from forkpoint.codec import Image, diff, pack, patch, unpack
from forkpoint.codec.format import Op
from forkpoint.codec.limits import MOST_BYTES, MOST_PARTS, READABLE_BYTES, TOO_LARGE, size_of
from forkpoint.errors import UnstorableValueError
from forkpoint.storage.contract import Record, Span
from forkpoint.storage.framing import (
    compress,
    damaged,
    decompress,
    malformed,
    new_tuple,
    seal,
    unseal,
)
from forkpoint.storage.records import Stored, is_address

INLINE_BYTES = 192
# Costs, in bytes that could be read instead: one more record, and one more query.
_RECORD_COST = 48
_LANE_COST = 1024
_FREE_COST = 4096
_MOST_KNOWN_BYTES = 64 << 20
_MOST_CHAIN_BYTES = 4 * MOST_BYTES  # A chain starts over well before this.
_DIFFABLE = (list, dict, str, bytes)

Address = Sequence[int]
Known = tuple[Address, bytes]
"""A record and its contents, for another to be compressed against."""


class Staging(Protocol):
    def tick(self) -> int: ...
    def stage(self, record: Record) -> None: ...


class Revision(NamedTuple):
    parent: Address | None
    known: Sequence[Address]
    """The records whose contents `body` relies on."""
    form: int
    body: Any

    @property
    def compressed(self) -> bool:
        return self.form == _COMPRESSED

    @classmethod
    def read(cls, record: Record, thread_id: str) -> Revision:
        fields = unseal(record, thread_id)
        if len(fields) == len(cls._fields):  # By hand, since a history has many of these.
            parent, known, form, body = fields
            if form == _AROUND:
                sound = type(body) is list and [*map(type, body)] == [bytes, bytes]
            else:
                sound = form in (_PLAIN, _COMPRESSED) and type(body) is bytes
            if (
                sound
                and (parent is None or is_address(parent))
                and type(known) is list
                and all(map(is_address, known))
            ):
                return new_tuple(cls, fields)
        raise malformed(record, thread_id)


# How a body gives the contents: as it is, by decompressing it against the known records, or as
# the bytes that go before and after the one known record.
_PLAIN, _COMPRESSED, _AROUND = 0, 1, 2


class Chain:
    """Writes the successive values of one key."""

    __slots__ = ("_budget", "_cuts", "_known", "_lane", "_waste", "image", "latest", "stored")

    def __init__(self, image: Image = None, stored: Stored | None = None, line: int = 0) -> None:
        self.image = image
        self.stored = stored
        # Appending to another branch's lane would make each branch read the other's records.
        self._lane = stored[0] if isinstance(stored, list) and stored[0] > line else 0
        self._budget = _next_measurement(stored[2]) if isinstance(stored, list) else _FREE_COST
        self._waste = self._cuts = 0
        self._known: list[Known] = []
        self.latest: Known | None = None
        """The record that was written last."""

    def advance(self, image: Image, staging: Staging) -> Stored:
        """Make `image` the current value."""
        stored = self.stored
        if image is not self.image or stored is None:
            revised = self._revise(stored, image, staging) if type(stored) is list else None
            stored = self.stored = revised or self._restart(image, staging)
            self.image, self._waste = image, 0
        if self._known:
            self._known = []
        return stored

    def add_write(self, image: Image, staging: Staging) -> Stored:
        """Store a task's write to this key, for the next `advance` to share."""
        base, edits = self.stored, None
        if type(base) is list and _is_whole_value(image, self.image):
            edits = diff(self.image, image)
            if edits == []:
                return base
        payload = pack(image if edits is None else edits)
        if edits and len(payload) > MOST_PARTS and size_of(edits) > MOST_BYTES:
            edits, payload = None, pack(image)
        if edits is None and len(payload) <= INLINE_BYTES:
            return payload
        parent = base[:2] if edits is not None and isinstance(base, list) else None
        address = self._append(staging, parent, payload, [])
        self.share(address, payload)
        self._waste += len(payload) + _RECORD_COST
        return [*address, 0 if parent is None else len(payload)]

    def add_variant(self, image: Image, staging: Staging) -> Stored | None:
        """Store a value as edits of the current one, if it can be. The chain does not move."""
        base = self.stored
        if type(base) is not list or (edits := diff(self.image, image)) is None:
            return None
        if not edits:
            return base
        if len(payload := pack(edits)) > MOST_PARTS:
            return None
        latest, address = self.latest, self._append(staging, base[:2], payload, [])
        self.latest = latest
        return [*address, base[2] + len(payload)]

    def share(self, address: Address, payload: bytes) -> None:
        self._known.append((address, payload))

    def _revise(self, base: list[int], image: Image, staging: Staging) -> Stored | None:
        if (edits := diff(self.image, image)) is None:
            return None
        if not edits:
            return base
        payload = pack(edits)
        if len(payload) > MOST_PARTS and size_of(edits) > MOST_BYTES:
            return None
        cost = base[2] + max(len(payload), self._waste) + _RECORD_COST
        if self._lane != base[0]:
            cost += _LANE_COST
        # Measuring is linear, so it happens only when the cost has grown by a share, and at the
        # 1st, 2nd, 4th... revision that may have made the value smaller.
        is_due = cost > self._budget
        if any(edit[0] != Op.APPEND for edit in edits):
            self._cuts += 1
            is_due = is_due or (self._cuts.bit_count() == 1 and cost > _FREE_COST)
        if is_due:
            allowed = 2 * len(pack(image)) + _FREE_COST
            if cost > allowed:
                return None
            self._budget = max(allowed, _next_measurement(cost))
        return [*self._append(staging, base[:2], payload, self._known), cost]

    def _restart(self, image: Image, staging: Staging) -> Stored:
        payload = pack(image)
        # Images that were frozen one by one can be too much together, and must stay readable.
        if len(payload) > MOST_PARTS and size_of(image) > READABLE_BYTES:
            raise UnstorableValueError(f"What this step stores as one value {TOO_LARGE}")
        self._lane = 0
        if len(payload) <= INLINE_BYTES:
            return payload
        self._budget = 2 * len(payload) + _FREE_COST
        return [*self._append(staging, None, payload, self._known), len(payload)]

    def _append(
        self,
        staging: Staging,
        parent: Address | None,
        payload: bytes,
        known: list[Known],
    ) -> Address:
        position = staging.tick()
        self._lane = self._lane or position
        form, body, sources = _encode(payload, known)
        staging.stage(seal(self._lane, position, (parent, sources, form, body), False))
        address = self._lane, position
        self.latest = None if sources else (address, payload)
        return address


def _next_measurement(cost: int) -> int:
    """A round number at most an eighth higher, so that short runs need not measure each time."""
    step = 1 << max(0, cost.bit_length() - 4)
    return max(_FREE_COST, (cost // step + 1) * step)


def _encode(payload: bytes, known: list[Known]) -> tuple[int, Any, list[Address]]:
    text = b""
    if known:
        text = b"".join([data for _, data in known])
        if len(known) == 1 and 0 <= len(payload) - len(text) <= INLINE_BYTES:
            if payload.endswith(text):  # An append, as a rule, and far quicker than a search.
                return _AROUND, (payload[: -len(text)], b""), [known[0][0]]
            before, found, after = payload.partition(text)
            if found:
                return _AROUND, (before, after), [known[0][0]]
        if len(text) > min(_MOST_KNOWN_BYTES, 8 * len(payload)):
            known, text = [], b""  # Reading would fetch far more than sharing saves.
    if (body := compress(payload, text)) is None:
        return _PLAIN, payload, []
    return _COMPRESSED, body, [address for address, _ in known]


def store_alone(image: Image, staging: Staging, known: Iterable[Known] = ()) -> Stored:
    chain = Chain()
    for address, payload in known:
        chain.share(address, payload)
    return chain.advance(image, staging)


def _is_whole_value(write: Any, current: Any) -> bool:
    """Whether a write looks like a new version of the value, and not like a few items for it."""
    kind = type(write)
    return kind is type(current) and kind in _DIFFABLE and 2 * len(write) >= len(current)


class ValueReader:
    """Fetches revisions once, and then decodes them on demand without the store."""

    def __init__(
        self, thread_id: str, read: Callable[[str, Sequence[Span]], list[list[Record]]]
    ) -> None:
        self._thread_id = thread_id
        self._read = read
        self._records: dict[int, Record] = {}
        self._decoded: dict[int, Any] = {}
        self._spent = 0  # About the bytes that decoding the current value has taken.
        self.revisions: dict[int, Revision] = {}
        """By position: every revision that the fetched values are made of."""

    def fetch(self, values: Iterable[Stored | None]) -> None:
        # A write that stands alone has no cost, and needs nothing before it in its lane.
        have = self.revisions
        wanted = [(v[0], v[1], v[2] > 0) for v in values if type(v) is list and v[1] not in have]
        while missing := self._follow(wanted):
            spans: dict[int, Span] = {}
            for lane, position, chained in missing:
                old = spans.get(lane) or Span(lane, position, position)
                first = 0 if chained else min(old.first, position)
                spans[lane] = Span(lane, first, max(old.last, position))
            for records in self._read(self._thread_id, list(spans.values())):
                self._records.update({record.position: record for record in records})
            for lane, position, _ in missing:
                if position not in self._records:
                    self._forget_incomplete()
                    raise damaged(self._thread_id, f"record {position} of lane {lane} is missing")
            wanted = missing

    def _forget_incomplete(self) -> None:
        """Keep the invariant that every revision in memory has its dependencies in memory."""
        for position in sorted(self.revisions):
            parent, known, *_ = self.revisions[position]
            if any(
                address[1] not in self.revisions for address in [*known, *filter(None, [parent])]
            ):
                del self.revisions[position]

    def _follow(self, wanted: list[tuple[int, int, bool]]) -> list[tuple[int, int, bool]]:
        """Follow the dependencies of `wanted`, and return those that are not fetched yet."""
        missing = []
        while wanted:
            item = wanted.pop()
            position = item[1]
            if position in self.revisions:
                continue
            if position not in self._records:
                missing.append(item)
                continue
            revision = Revision.read(self._records.pop(position), self._thread_id)
            self.revisions[position] = revision
            for lane, known in revision.known:
                wanted.append((lane, known, False))
            if parent := revision.parent:
                wanted.append((parent[0], parent[1], True))
        return missing

    def image(self, stored: Stored) -> Image:
        if isinstance(stored, bytes):
            return unpack(stored)
        position, edit_lists = stored[1], []
        self._spent = 0
        while parent := self.revisions[position].parent:
            if parent[1] >= position:
                raise damaged(self._thread_id, f"record {position} descends from a later one")
            edit_lists.append(self._decode(position))
            if self._spent > _MOST_CHAIN_BYTES:
                raise damaged(self._thread_id, f"record {stored[1]} is past the size limit")
            position = parent[1]
        base = self._decode(position)
        return patch(base, edit_lists[::-1]) if edit_lists else base

    def payload(self, position: int) -> bytes:
        _, sources, form, body = self.revisions[position]
        if form == _PLAIN:
            return bytes(body)
        parts, size = [], 0
        for _, source in sources:
            # A source stands alone, or a few records could multiply each other without end.
            if source >= position or self.revisions[source].known:
                raise damaged(self._thread_id, f"record {position} cannot rely on {source}")
            parts.append(self.payload(source))
            if (size := size + len(parts[-1])) > MOST_BYTES:
                raise damaged(self._thread_id, f"record {position} is past the size limit")
        self._spent += size // 8
        known = b"".join(parts)
        try:
            return known.join(body) if form == _AROUND else decompress(body, known)
        except ValueError as error:
            raise damaged(self._thread_id, f"record {position} cannot be decoded") from error

    def _decode(self, position: int) -> Any:
        if position not in self._decoded:
            payload = self.payload(position)
            decoded = self._decoded[position] = unpack(payload)
            # Bytes are a fair measure of memory only while there are few.
            self._spent += len(payload)
            if self._spent > MOST_PARTS:
                self._spent += max(0, size_of(decoded) // 4 - len(payload))
        return self._decoded[position]
