"""A long-term store as a trial sees it: its own writes, over a recording or the real items.

A read starts from the recorded result, or else from the store. *Changes* are then laid over that:
the items which the trial has left different, with None for one that is gone.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from math import inf
from typing import Any, NamedTuple, TypeAlias

from forkpoint.codec import Classes, Image, freeze, thaw
from forkpoint.engine.calls.recorded_calls import CallSite
from forkpoint.engine.driver.effects import Program
from forkpoint.errors import UnstorableValueError
from forkpoint.store.base import GetOp, ListNamespacesOp, Op, PutOp, SearchOp
from forkpoint.store.embedder import Embedder, cosine
from forkpoint.store.matching import check_filter, matches_filter, matches_namespace
from forkpoint.store.operations import Address, Fields, address_of, peek, request_of
from forkpoint.store.recorded_line import LoggedAccess, RecordedLine, signature

Changes: TypeAlias = Mapping[Address, Fields | None]

UNKNOWN_STORE = "?"
"""The name of a store that the app was not compiled with."""


class _ItemWrite(NamedTuple):
    request: Image
    """None if it cannot be stored, and then `unstored_value` is what was put."""
    index: Any
    at: datetime
    step: float = inf
    """The tick of its root checkpoint, if an earlier run of the branch made it."""
    unstored_value: Any = None


class Overlay:
    """Holds one trial branch's store writes and answers its reads, for as long as it runs."""

    def __init__(
        self,
        stores: Mapping[str, Any],
        classes: Classes,
        earlier: Iterable[LoggedAccess],
        recorded: RecordedLine,
    ) -> None:
        """`earlier` are the writes of the branch's own line so far."""
        self._names: dict[int, str] = {id(s): name for name, s in reversed([*stores.items()])}
        self._classes, self._recorded = classes, recorded
        self._lock = threading.Lock()
        self._held: dict[str, dict[Address, _ItemWrite]] = {}
        """The writes that were kept from each store, by that store's name."""
        self._real: dict[Address, _ItemWrite] = {}
        """The line's writes that the store already has. They matter only beside a recording."""
        self.count = 0
        """The number of writes that it has held in this run."""
        for write in earlier:
            if write.accessed.held is not None or write.step >= recorded.start:
                self._take_logged(write, write.step)

    def name_of(self, store: Any) -> str:
        return self._names.get(id(store), UNKNOWN_STORE)

    def write(self, store: Any, op: PutOp) -> None:
        write = _ItemWrite(None, op.index, datetime.now(UTC))
        try:
            write = write._replace(request=freeze(request_of(op), f"the item {op.key!r}"))
        except UnstorableValueError:
            if getattr(store, "_records_itself", False):  # Other stores may take any object.
                raise
            write = write._replace(unstored_value=op.value)
        with self._lock:
            self._take(self.name_of(store), (tuple(op.namespace), op.key), write)
            self.count += 1

    def repeat_writes(self, call_started: int) -> list[LoggedAccess]:
        """Count the writes of a reused call as this line's, and return them to be logged.

        One that was held is held again. One that the store has got is not made a second time.
        """
        writes = self._recorded.writes_of_call(call_started)
        with self._lock:
            for write in writes:
                self._take_logged(write, inf)
                self.count += write.accessed.held is not None
        return writes

    def read(self, store: Any, op: Op, site: CallSite | None) -> Program[tuple[list[Any], bool]]:
        """What `plain_result` would give, and whether the recording is behind it."""
        if isinstance(op, SearchOp):
            check_filter(op.filter)
        with self._lock:
            writes = dict(self._held.get(self.name_of(store), {}))
            if recorded := self._recorded_read(op, site):
                writes = self._real | writes
        changes = self._changes_since(recorded, writes) if recorded else self._items(writes)
        changes = {address: item for address, item in changes.items() if _concerns(op, address)}
        if isinstance(op, GetOp) and changes:
            return [item for item in changes.values() if item], False
        if recorded:
            found = thaw(recorded.image["result"], self._classes, strict=True)
        elif isinstance(op, SearchOp | ListNamespacesOp) and changes:
            wide = op._replace(offset=0, limit=op.offset + op.limit + len(changes))
            found = yield from peek(store, wide)
        else:
            found = yield from peek(store, op)
        if not changes or isinstance(op, GetOp | PutOp):
            return found, bool(recorded)
        if isinstance(op, SearchOp):
            found = yield from _merged(store, op, found, changes, writes)
        else:
            found = yield from _merged_namespaces(store, op, found, changes)
        return found[0 if recorded else op.offset :][: op.limit], bool(recorded)

    def _take_logged(self, logged: LoggedAccess, step: float) -> None:
        if logged.accessed.is_whole:
            request = logged.image["request"]
            at = datetime.fromtimestamp(logged.accessed.started / 1e6, UTC)
            write = _ItemWrite(request, thaw(request["index"], self._classes), at, step)
            self._take(logged.accessed.held, logged.address, write)

    def _take(self, held_from: str | None, address: Address, write: _ItemWrite) -> None:
        """Make it the item's last write, and the newest of all."""
        held = self._held.setdefault(held_from or "", {})
        held.pop(address, None)
        self._real.pop(address, None)
        (self._real if held_from is None else held)[address] = write

    def _recorded_read(self, op: Op, site: CallSite | None) -> LoggedAccess | None:
        task = (site.node, site.task, site.path) if site else None
        try:
            return self._recorded.take_read(freeze(request_of(op), "the request"), task)
        except UnstorableValueError:
            return None

    def _changes_since(self, read: LoggedAccess, ours: Mapping[Address, _ItemWrite]) -> Changes:
        """Where this line's writes differ from those that a recorded read came after."""
        theirs = self._recorded.writes_before(read)
        made = {signature(write.request) for write in ours.values() if write.request}
        not_made = {
            address: thaw(self._recorded.item_before_writes(address), self._classes, strict=True)
            for address, write in theirs.items()
            if not (
                write.is_abandoned or address in ours or signature(write.image["request"]) in made
            )
        }
        different = {a: write for a, write in ours.items() if self._differs(write, theirs.get(a))}
        return {**not_made, **self._items(different)}

    def _differs(self, write: _ItemWrite, theirs: LoggedAccess | None) -> bool:
        """Whether a recorded read lacks a write. `theirs` is the one that the item had by then."""
        if write.request is None:
            return True
        if theirs:
            return signature(write.request) != signature(theirs.image["request"])
        is_shared = write.step < self._recorded.start
        return not (is_shared or self._recorded.has_written(write.request))

    def _items(self, writes: Mapping[Address, _ItemWrite]) -> Changes:
        items: dict[Address, Fields | None] = {}
        for (namespace, key), write in writes.items():
            value = write.unstored_value
            if write.request:
                value = thaw(write.request["value"], self._classes, strict=True)
            item = {"namespace": list(namespace), "key": key, "value": value}
            times = {"created_at": write.at, "updated_at": write.at}
            items[namespace, key] = None if value is None else item | times
        return items


def _concerns(op: Op, address: Address) -> bool:
    if isinstance(op, SearchOp):
        return address[0][: len(op.namespace_prefix)] == tuple(op.namespace_prefix)
    if isinstance(op, ListNamespacesOp):
        return matches_namespace(address[0], op.match_conditions)
    return address == (tuple(op.namespace), op.key)


def _merged(
    store: Any,
    op: SearchOp,
    found: list[Fields],
    changes: Changes,
    writes: Mapping[Address, _ItemWrite],
) -> Program[list[Fields]]:
    own = {
        a: item for a, item in changes.items() if item and matches_filter(item["value"], op.filter)
    }
    if op.query and (index := getattr(store, "index_config", None)):
        scores = yield from _scores(index, op.query, own, writes)
        items = [item for item in found if address_of(item) not in changes]
        items += [item | {"score": scores.get(address)} for address, item in own.items()]
        return sorted(
            items, key=lambda item: (item.get("score") is None, -(item.get("score") or 0))
        )
    # The stores in memory list items as they were first put, and the others the newest first.
    if not any(kind.__name__ == "InMemoryStore" for kind in type(store).__mro__):
        return [*reversed(own.values()), *(i for i in found if address_of(i) not in changes)]
    items_in_order = {address_of(item): item for item in found} | own
    return [item for at, item in items_in_order.items() if at in own or at not in changes]


def _scores(
    index: Any, query: str, items: Mapping[Address, Fields], writes: Mapping[Address, _ItemWrite]
) -> Program[dict[Address, float | None]]:
    """The cosine similarity of each item's nearest text. These few are in no database."""
    embedder = Embedder(index, needs_dims=False)
    texts = {
        address: embedder.texts(item["value"], writes[address].index if address in writes else None)
        for address, item in items.items()
    }
    if not any(texts.values()):
        return {}
    vectors = yield from embedder.documents([text for each in texts.values() for text in each])
    wanted = yield from embedder.query(query)
    return {
        address: max((cosine(wanted, vectors[text]) for text in each), default=None)
        for address, each in texts.items()
    }


def _merged_namespaces(
    store: Any, op: ListNamespacesOp, found: list[Any], changes: Changes
) -> Program[list[Any]]:
    depth = op.max_depth
    names = {tuple(name) for name in found}
    for name in {address[0][:depth] for address, item in changes.items() if item is None} & names:
        limit = len(changes) + 1
        inside = yield from peek(store, SearchOp(name, limit=limit))
        left = [at for at in map(address_of, inside) if at not in changes and at[0][:depth] == name]
        if not left and len(inside) < limit:  # It held nothing but what this line has deleted.
            names.remove(name)
    names |= {address[0][:depth] for address, item in changes.items() if item}
    return [list(name) for name in sorted(names)]
