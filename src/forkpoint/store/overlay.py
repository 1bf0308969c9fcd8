"""A long-term store as a trial sees it: its own writes, over a recording or the real items.

Operations and results are plain dicts here, as they are logged, whichever class the store has.
"""

from __future__ import annotations

import re
import sys
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple, TypeAlias

from forkpoint.codec import Classes, Image, freeze, pack, thaw
from forkpoint.engine.calls.recorded_calls import CallSite
from forkpoint.engine.driver.effects import Either, Program
from forkpoint.errors import UnstorableValueError
from forkpoint.storage.task_log import Accessed, StoreOperation
from forkpoint.store import base
from forkpoint.store.base import GetOp, ListNamespacesOp, Op, PutOp, SearchOp
from forkpoint.store.embedder import Embedder, cosine
from forkpoint.store.matching import check_filter, matches_filter, matches_namespace

Fields: TypeAlias = dict[str, Any]
Address: TypeAlias = tuple[tuple[str, ...], str]

UNKNOWN_STORE = "?"
"""The name of a store that the app was not compiled with."""

_GENERATED = re.compile("[0-9a-f-]{32,36}")
_ITEM = ("namespace", "key", "value", "created_at", "updated_at", "score")


class LoggedAccess(NamedTuple):
    accessed: Accessed
    image: Image
    node: str
    step: int
    """The tick of the root graph's checkpoint that it was made at."""
    namespace: str
    checkpoint: int
    is_spare: bool = False
    """Made by an attempt that was abandoned."""

    def precedes(self, other: LoggedAccess) -> bool:
        """Whether that is certain. Parallel tasks may take turns in any order."""
        if self.step != other.step or self.namespace != other.namespace:
            return self.step < other.step
        if self.checkpoint != other.checkpoint or self.accessed[:2] != other.accessed[:2]:
            return self.checkpoint < other.checkpoint
        return self.accessed.started < other.accessed.started


class _HeldWrite(NamedTuple):
    value: Any
    """None deletes."""
    index: Any
    image: Image
    """Of the request, or None if that cannot be stored."""
    at: datetime
    step: float


def operation_of(op: Op) -> StoreOperation:
    if isinstance(op, PutOp):
        return "delete" if op.value is None else "put"
    return (
        "get" if isinstance(op, GetOp) else "search" if type(op) is SearchOp else "list_namespaces"
    )


def request_of(op: Op) -> Fields:
    """Equal for two operations that do the same."""
    if isinstance(op, ListNamespacesOp):
        conditions = [[kind, list(path)] for kind, path in op.match_conditions or ()]
        return op._asdict() | {"match_conditions": conditions}
    fields = {k: v for k, v in zip(op._fields[1:], op[1:], strict=True) if k != "refresh_ttl"}
    if isinstance(op, PutOp) and op.value is not None:
        fields["value"] = dict(op.value)
    return {"namespace": list(op[0]), **fields}


def plain_result(op: Op, result: Any) -> list[Any]:
    """The items or the namespaces that a read found."""
    if isinstance(op, ListNamespacesOp):
        return [list(namespace) for namespace in result]
    return [
        {name: getattr(item, name) for name in _ITEM if hasattr(item, name)}
        | {"namespace": list(item.namespace)}
        for item in (result if isinstance(op, SearchOp) else [result])
        if item is not None
    ]


def api_of(store: Any) -> Any:
    """The module with the classes that a store takes and gives. None if it is no known store."""
    modules = (base, sys.modules.get("langgraph.store.base"))
    return next((api for api in modules if api and api.BaseStore in store.__class__.__mro__), None)


def call(store: Any, method: str, *arguments: Any, **options: Any) -> Program[Any]:
    """A store's own methods are used, and not `batch`, since some stores override them."""
    return (
        yield Either(
            lambda: getattr(store, method)(*arguments, **options),
            lambda: getattr(store, f"a{method}")(*arguments, **options),
        )
    )


def apply(store: Any, request: Fields) -> Program[None]:
    """Make a write that a trial held."""
    address = _address(request)
    if request["value"] is None:
        yield from call(store, "delete", *address)
    else:
        yield from call(
            store, "put", *address, request["value"], request["index"], ttl=request["ttl"]
        )


class Overlay:
    """Of one branch, for as long as it runs."""

    def __init__(
        self,
        stores: Mapping[str, Any],
        classes: Classes,
        held: Iterable[LoggedAccess] = (),
        recorded: Sequence[LoggedAccess] = (),
        recorded_from: int = 0,
    ) -> None:
        """`recorded` is what another line did from the step at the tick `recorded_from`."""
        self._names: dict[int, str] = {
            id(store): name for name, store in reversed([*stores.items()])
        }
        self._classes, self._recorded_from = classes, recorded_from
        self._lock = threading.Lock()
        self._writes: dict[str, dict[Address, _HeldWrite]] = {}
        self.count = 0
        """Of the writes that it has taken."""
        for write in (each for each in held if each.accessed.is_whole):
            request = write.image["request"]
            at = datetime.fromtimestamp(write.accessed.started / 1e6, UTC)
            self._writes.setdefault(write.accessed.held or "", {})[_address(request)] = _HeldWrite(
                None, thaw(request["index"], classes), request, at, write.step
            )
        usable = [each for each in recorded if each.accessed.is_whole]
        self._their_writes = [each for each in usable if each.accessed.is_write]
        self._repeats = {_signature(each.image["request"]) for each in self._their_writes}
        self._reads: dict[bytes, list[LoggedAccess]] = {}
        for read in (each for each in usable if not each.accessed.is_write):
            self._reads.setdefault(pack(read.image["request"]), []).append(read)
        self._taken: set[int] = set()

    def name_of(self, store: Any) -> str:
        return self._names.get(id(store), UNKNOWN_STORE)

    def write(self, store: Any, op: PutOp) -> None:
        image, value = None, op.value
        try:
            image, value = freeze(request_of(op), f"the item {op.key!r}"), None
        except UnstorableValueError:
            if getattr(store, "_records_itself", False):  # Other stores may take any object.
                raise
        write = _HeldWrite(value, op.index, image, datetime.now(UTC), float("inf"))
        with self._lock:
            writes = self._writes.setdefault(self.name_of(store), {})
            writes.pop(address := (tuple(op.namespace), op.key), None)
            writes[address] = write
            self.count += 1

    def read(self, store: Any, op: Op, site: CallSite | None) -> Program[tuple[list[Any], bool]]:
        """What `plain_result` would give, and whether the recording is behind it."""
        if isinstance(op, SearchOp):
            check_filter(op.filter)
        with self._lock:
            writes = dict(self._writes.get(self.name_of(store), {}))
            recorded = self._take(op, site)
        changes = self._changes(writes, recorded) if recorded else self._items(writes)
        changes = {address: item for address, item in changes.items() if _concerns(op, address)}
        if isinstance(op, GetOp) and changes:
            return [item for item in changes.values() if item], False
        if recorded:
            found = thaw(recorded.image["result"], self._classes, strict=True)
        elif isinstance(op, SearchOp | ListNamespacesOp) and changes:
            wide = op._replace(offset=0, limit=op.offset + op.limit + len(changes))
            found = yield from _read(store, wide)
        else:
            found = yield from _read(store, op)
        if not changes or isinstance(op, GetOp | PutOp):
            return found, bool(recorded)
        if isinstance(op, SearchOp):
            found = yield from _merged(store, op, found, changes, writes)
        else:
            found = yield from _merged_namespaces(store, op, found, changes)
        return found[0 if recorded else op.offset :][: op.limit], bool(recorded)

    def _take(self, op: Op, site: CallSite | None) -> LoggedAccess | None:
        """The next equal read, by this task if there is one. The last serves any further ones."""
        same: Sequence[LoggedAccess] = ()
        with suppress(UnstorableValueError):
            same = self._reads.get(pack(freeze(request_of(op), "the request")), ())
        left = [read for read in same if id(read) not in self._taken]
        task = site and (site.node, site.task, site.path)
        own = (read for read in left if (read.node, *read.accessed[:2]) == task)
        used = (read for read in reversed(same) if not read.is_spare)
        if found := next(own, None) or next(iter(left), None) or next(used, None):
            self._taken.add(id(found))
        return found

    def _changes(
        self, ours: Mapping[Address, _HeldWrite], read: LoggedAccess
    ) -> dict[Address, Fields | None]:
        """Where this line's writes differ from those that a recorded read came after."""
        theirs = {_address(w.image["request"]): w for w in self._their_writes if w.precedes(read)}
        made = {_signature(write.image) for write in ours.values() if write.image}
        changed = {}
        for address, write in ours.items():
            signature, other = write.image and _signature(write.image), theirs.get(address)
            if other and not other.accessed.nested:
                is_same = signature == _signature(other.image["request"])
            else:
                is_same = write.step < self._recorded_from or signature in self._repeats
            if not is_same:
                changed[address] = write
        # A call that is reused does not repeat its writes, and yet stands for them.
        skipped = {
            address: self._first_seen(address, write)
            for address, write in theirs.items()
            if not (write.accessed.nested or write.is_spare or address in ours)
            and _signature(write.image["request"]) not in made
        }
        return skipped | self._items(changed)

    def _first_seen(self, address: Address, write: LoggedAccess) -> Fields | None:
        """The item before the other line wrote it, if that line had read it."""
        first = next(w for w in self._their_writes if _address(w.image["request"]) == address)
        for read in (read for same in self._reads.values() for read in same):
            if read.accessed.operation != "list_namespaces" and read.precedes(first):
                for item in read.image["result"]:
                    if _address(item) == address:
                        return dict(thaw(item, self._classes, strict=True))
        return None

    def _items(self, writes: Mapping[Address, _HeldWrite]) -> dict[Address, Fields | None]:
        items: dict[Address, Fields | None] = {}
        for (namespace, key), write in writes.items():
            image = write.image
            value = thaw(image["value"], self._classes, strict=True) if image else write.value
            fields = list(namespace), key, value, write.at, write.at
            items[namespace, key] = (
                None if value is None else dict(zip(_ITEM, fields, strict=False))
            )
        return items


def _address(fields: Fields) -> Address:
    return tuple(fields["namespace"]), fields["key"]


def _signature(request: Image) -> bytes:
    """Equal for a write and its repeat, which has a key of its own if the node made one up."""
    is_generated = request["value"] is not None and _GENERATED.fullmatch(request["key"])
    return pack([request["namespace"], "" if is_generated else request["key"], request["value"]])


def _concerns(op: Op, address: Address) -> bool:
    if isinstance(op, SearchOp):
        return address[0][: len(op.namespace_prefix)] == tuple(op.namespace_prefix)
    if isinstance(op, ListNamespacesOp):
        return matches_namespace(address[0], op.match_conditions)
    return address == (tuple(op.namespace), op.key)


def _read(store: Any, op: Op) -> Program[list[Any]]:
    """A trial's read does not put off an item's expiry."""
    if isinstance(op, GetOp):
        found = yield from call(store, "get", op.namespace, op.key, refresh_ttl=False)
    elif isinstance(op, SearchOp):
        options = dict(zip(op._fields[1:], op._replace(refresh_ttl=False)[1:], strict=True))
        found = yield from call(store, "search", op.namespace_prefix, **options)
    else:
        [found] = yield from call(store, "batch", [api_of(store).ListNamespacesOp(*op)])
    return plain_result(op, found)


def _merged(
    store: Any,
    op: SearchOp,
    found: list[Fields],
    changes: Mapping[Address, Fields | None],
    writes: Mapping[Address, _HeldWrite],
) -> Program[list[Fields]]:
    own = {
        a: item for a, item in changes.items() if item and matches_filter(item["value"], op.filter)
    }
    if op.query and (index := getattr(store, "index_config", None)):
        scores = yield from _scores(index, op.query, own, writes)
        items = [item for item in found if _address(item) not in changes]
        items += [item | {"score": scores.get(address)} for address, item in own.items()]
        return sorted(
            items, key=lambda item: (item.get("score") is None, -(item.get("score") or 0))
        )
    # The stores in memory list items as they were first put, and the others the newest first.
    if not any(kind.__name__ == "InMemoryStore" for kind in type(store).__mro__):
        return [*reversed(own.values()), *(i for i in found if _address(i) not in changes)]
    items_in_order = {_address(item): item for item in found} | own
    return [item for at, item in items_in_order.items() if at in own or at not in changes]


def _scores(
    index: Any, query: str, items: Mapping[Address, Fields], writes: Mapping[Address, _HeldWrite]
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
    store: Any, op: ListNamespacesOp, found: list[Any], changes: Mapping[Address, Fields | None]
) -> Program[list[Any]]:
    depth = op.max_depth
    names = {tuple(name) for name in found}
    for name in {address[0][:depth] for address, item in changes.items() if item is None} & names:
        limit = len(changes) + 1
        inside = yield from _read(store, SearchOp(name, limit=limit))
        left = [at for at in map(_address, inside) if at not in changes and at[0][:depth] == name]
        if not left and len(inside) < limit:  # It held nothing but what this line has deleted.
            names.remove(name)
    names |= {address[0][:depth] for address, item in changes.items() if item}
    return [list(name) for name in sorted(names)]
