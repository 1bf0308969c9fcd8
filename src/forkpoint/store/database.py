"""The store on a SQL database. The in-memory, SQLite and PostgreSQL stores only open one."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from itertools import islice, takewhile
from numbers import Real
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

from forkpoint.codec import Classes, Image, freeze, thaw
from forkpoint.engine.driver.effects import Either, Program, acomplete, complete
from forkpoint.errors import StorageError, StoredClassError
from forkpoint.storage.backends.dialect import Dialect
from forkpoint.storage.backends.sql import SqlStore
from forkpoint.storage.encryption import EncryptionKey, Keys
from forkpoint.store import unimported
from forkpoint.store.base import (
    BaseStore,
    GetOp,
    IndexConfig,
    Item,
    ListNamespacesOp,
    Op,
    PutOp,
    Result,
    SearchItem,
    SearchOp,
    TTLConfig,
    validate_op_namespace,
)
from forkpoint.store.embedder import Embedder, Vector
from forkpoint.store.item_table import (
    ItemTable,
    ItemTest,
    Namespace,
    StoredItem,
    check_storable,
    describe,
    is_sendable,
    item_id,
    joined,
    moment,
)
from forkpoint.store.matching import check_filter, filter_test, matches_namespace, own_op
from forkpoint.store.ranking import MemoryRanking, Ranked, Ranking
from forkpoint.store.recording import recorded_batch
from forkpoint.store.sweeper import Sweeper

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")

_LONGEST_TTL = 1e9  # Minutes; a datetime can hold the expiry.
_MOST = 2**40  # A page may be of any size, and a database's LIMIT may not.
_LOADED_AT_ONCE = 100


class DatabaseStore(BaseStore):
    """Serves sync and async calls, and closes at the end of `with` or `async with`."""

    supports_ttl = True
    _records_itself = True  # See `recording`.

    def __init__(
        self,
        threads: SqlStore,
        ranking: type[Ranking],
        index: IndexConfig | None = None,
        ttl: TTLConfig | None = None,
        encryption_key: EncryptionKey | None = None,
    ) -> None:
        if not isinstance(ttl, Mapping | None):
            raise ValueError("A store's ttl is a dict, such as {'default_ttl': 60} for an hour.")
        _minutes((ttl or {}).get("default_ttl"), "ttl['default_ttl']")
        needs_dims = ranking is not MemoryRanking
        self._embedder = Embedder(index, needs_dims=needs_dims) if index else None
        self.embeddings = self._embedder.model if self._embedder else None
        self.index_config = index or None
        self.ttl_config = ttl
        self._table = ItemTable(threads, Keys.parse(encryption_key))
        self._table.omits_expired = bool(ttl and ttl.get("omit_expired"))
        self._ranking = ranking(self._table, index)
        self._classes = Classes()
        self._sweeper: Sweeper | None = None
        self._checked = self._closed = False
        if theirs := getattr(sys.modules.get("langgraph.store.base"), "BaseStore", None):
            theirs.register(DatabaseStore)  # Pydantic checks the class of a tool's injected store.

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self._table.dialect.name}>"

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        return complete(recorded_batch(self, ops, self._batch))

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        return await acomplete(recorded_batch(self, ops, self._batch))

    def setup(self) -> Any:
        """Create the tables now, as the first write would, and any index of the vectors."""
        self._check()
        self._table.threads.setup()
        if self._embedder:
            self._ranking.build_index(self._embedder.dims)

    def sweep_ttl(self) -> Any:
        """Delete the expired items, and return how many there were."""
        return self._sweep()

    def start_ttl_sweeper(self, sweep_interval_minutes: float | None = None) -> Any:
        """Delete expired items in the background. Returns a future; cancelling it stops them.

        Args:
            sweep_interval_minutes: The time between sweeps. By default, as the store's `ttl` says.
        """
        given = sweep_interval_minutes or (self.ttl_config or {}).get("sweep_interval_minutes")
        minutes = _minutes(given, "sweep_interval_minutes") or 5
        if minutes < 0:
            raise ValueError(f"sweep_interval_minutes must be positive, and is {given!r}.")
        if self._sweeper is None or not self._sweeper.is_running:
            self._sweeper = Sweeper(self._sweep, min(60 * minutes, 1e6))
        return self._sweeper.ended

    def stop_ttl_sweeper(self, timeout: float | None = None) -> Any:
        """Stop the sweeper, and return whether it has ended.

        Args:
            timeout: The most seconds to wait for a sweep that is under way.
        """
        return self._sweeper is None or self._sweeper.stop(timeout)

    def close(self) -> None:
        """Stop the sweeper and close the store's own connections, but never one of yours."""
        DatabaseStore.stop_ttl_sweeper(self, 5)
        self._closed = True
        self._table.threads.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._waiting_for(self.close).arun()

    def _waiting_for(self, call: Callable[[], Any]) -> Either:
        return waiting_for(self._table.dialect, call)

    def _check(self) -> None:
        if self._closed:
            raise StorageError("This store is closed. Use it inside its `with` block.")
        if not self._checked:
            unimported.check(self._table)
            if self._embedder:
                self._ranking.check()
            self._checked = True

    def _sweep(self) -> int:
        self._check()
        return self._table.sweep()

    def _batch(self, given: Iterable[Op]) -> Program[list[Result]]:
        ops = [checked_op(op) for op in given]
        puts = {(op.namespace, op.key): op for op in ops if isinstance(op, PutOp)}
        # Values are frozen before the first wait, so that the caller may go on editing them.
        drafts = [self._draft(op) for op in puts.values()]
        vectors: dict[str, Vector] = {}
        queries: dict[str, Vector] = {}
        if embedder := self._embedder:
            if not self._checked:  # Fail before the embedding model is called, which costs money.
                yield self._waiting_for(self._check)
            vectors = yield from embedder.documents([t for _, texts in drafts for t in texts])
            for op in ops:
                if isinstance(op, SearchOp) and op.query and op.query not in queries:
                    queries[op.query] = yield from embedder.query(op.query)
        writes = [item._replace(vectors=[vectors[t] for t in texts]) for item, texts in drafts]
        results = yield self._waiting_for(lambda: self._perform(ops, queries, writes))
        return cast(list[Result], results)

    def _draft(self, op: PutOp) -> tuple[StoredItem, list[str]]:
        """The item to write, and the texts to embed."""
        item = StoredItem(op.namespace, op.key, None)
        if op.value is None:
            return item, []
        what = describe(op.namespace, op.key)
        if not (isinstance(op.value, Mapping) or hasattr(type(op.value), "model_fields")):
            raise ValueError(
                f"{what} needs a dict as its value, and got a {type(op.value).__name__}. "
                "Wrap it, as in {'data': value}."
            )
        value, ttl = dict(op.value), _minutes(op.ttl, f"{what} has a ttl that")
        item = item._replace(image=freeze(value, f"{what}: value"), ttl=ttl)
        texts = self._embedder.texts(value, op.index) if self._embedder else []
        check_storable(item, len(texts))
        return item, texts

    def _perform(
        self, ops: list[Op], queries: dict[str, Vector], writes: list[StoredItem]
    ) -> list[Result]:
        self._check()
        table = self._table
        gets = [op for op in ops if isinstance(op, GetOp)]
        for namespace in [op.namespace for op in gets] + [item.namespace for item in writes]:
            self._ranking.used(namespace)
        gotten = table.load([item_id(op.namespace, op.key) for op in gets])
        results: list[Result] = []
        renewed: list[StoredItem] = []
        for op in ops:
            if isinstance(op, GetOp) and (found := gotten.get(item_id(op.namespace, op.key))):
                results.append(Item(**self._fields(found)))
                renewed += [found] * bool(op.refresh_ttl)
            elif isinstance(op, SearchOp):
                passes = filtered(op.filter, self._classes) if op.filter else None
                page = self._search(op, queries.get(op.query or ""), passes)
                results.append([SearchItem(**self._fields(i), score=score) for i, score in page])
                renewed += [item for item, _ in page if op.refresh_ttl]
            else:
                results.append(self._namespaces(op) if isinstance(op, ListNamespacesOp) else None)
        table.renew(renewed)
        if writes:
            table.write(writes)
        return results

    def _search(
        self, op: SearchOp, query: Vector | None, passes: ItemTest | None
    ) -> list[tuple[StoredItem, float | None]]:
        if not op.limit or not is_sendable(joined(op.namespace_prefix)):
            return []
        wanted = op.offset + op.limit + _LOADED_AT_ONCE * bool(passes)
        if query is None:
            ranked = _distinct(self._ranking.listed(op.namespace_prefix, wanted))
        else:
            ranked = _distinct(self._ranking.nearest(op.namespace_prefix, query, wanted))
        skipped = 0 if passes else op.offset  # These need not be read.
        ranked, start = islice(ranked, skipped, None), op.offset - skipped
        found: list[tuple[StoredItem, float | None]] = []
        while (lacking := start + op.limit - len(found)) > 0:
            size = _LOADED_AT_ONCE if passes else min(lacking, _LOADED_AT_ONCE)
            if not (scores := dict(islice(ranked, size))):
                break
            items = self._table.load(list(scores), passes)
            found += [(items[id], score) for id, score in scores.items() if id in items]
        return found[start : start + op.limit]

    def _namespaces(self, op: ListNamespacesOp) -> list[Namespace]:
        starts = [path for kind, path in op.match_conditions or () if kind == "prefix"]
        prefix = tuple(takewhile(lambda label: label != "*", starts[0])) if starts else ()
        found = self._table.namespaces(prefix) if is_sendable(joined(prefix)) else []
        cut = {n[: op.max_depth] for n in found if matches_namespace(n, op.match_conditions)}
        return sorted(cut)[op.offset : op.offset + op.limit]

    def _fields(self, item: StoredItem) -> dict[str, Any]:
        try:
            value = thaw(item.image, self._classes, strict=True)
        except StoredClassError as error:
            what = describe(item.namespace, item.key)
            raise StoredClassError(f"{what} cannot be read. {error}") from error
        times = {"created_at": moment(item.created_at), "updated_at": moment(item.updated_at)}
        return {"namespace": item.namespace, "key": item.key, "value": value, **times}


class AsyncMaintenance(DatabaseStore):
    """Async `setup` and sweeper methods for the `aio` stores, as LangGraph's have."""

    async def setup(self) -> None:
        """Create the tables now, as the first write would, and any index of the vectors."""
        await self._waiting_for(super().setup).arun()

    async def sweep_ttl(self) -> int:
        """Delete the expired items, and return how many there were."""
        return int(await self._waiting_for(self._sweep).arun())

    async def start_ttl_sweeper(
        self, sweep_interval_minutes: float | None = None
    ) -> asyncio.Future[None]:
        """Delete expired items in the background. Returns a future; cancelling it stops them.

        Args:
            sweep_interval_minutes: The time between sweeps. By default, as the store's `ttl` says.
        """
        import asyncio

        ended: Future[None] = super().start_ttl_sweeper(sweep_interval_minutes)
        return asyncio.wrap_future(ended)

    async def stop_ttl_sweeper(self, timeout: float | None = None) -> bool:
        """Stop the sweeper, and return whether it has ended.

        Args:
            timeout: The most seconds to wait for a sweep that is under way.
        """
        stop = super().stop_ttl_sweeper
        return bool(await self._waiting_for(lambda: stop(timeout)).arun())


def filtered(filter: Mapping[str, Any], classes: Classes | None) -> ItemTest:
    fields = {*filter, *(str(name).partition(".")[0] for name in filter)}
    matches = filter_test(filter)

    def passes(key: str, image: Image) -> bool:
        # Not strict: an item of another program's classes matters only if it is returned.
        if type(image) is dict:
            return matches({name: thaw(image[name], classes) for name in fields if name in image})
        return isinstance(value := thaw(image, classes), Mapping) and matches(value)

    return passes


def checked_op(given: Any) -> Op:
    op = own_op(given)
    validate_op_namespace(op)
    if isinstance(op, GetOp | PutOp):
        return op._replace(namespace=tuple(op.namespace), key=str(op.key))
    numbers = {
        "limit": op.limit,
        "offset": op.offset,
        "max_depth": getattr(op, "max_depth", 0) or 0,
    }
    for name, number in numbers.items():
        if not hasattr(number, "__index__") or number < 0:
            raise ValueError(f"{name} must be a whole number of 0 or more, and is {number!r}.")
    op = op._replace(limit=min(int(op.limit), _MOST), offset=min(int(op.offset), _MOST))
    if isinstance(op, ListNamespacesOp):
        return op
    check_filter(op.filter)
    if not isinstance(op.query, str | None):
        raise ValueError(f"A query is a string, and got a {type(op.query).__name__}.")
    return op._replace(namespace_prefix=tuple(op.namespace_prefix))


def _minutes(given: Any, subject: str) -> float | None:
    if given is None:
        return None
    if not isinstance(given, Real) or not abs(float(given)) <= _LONGEST_TTL:
        raise ValueError(
            f"{subject} must be None or a number of minutes up to {_LONGEST_TTL:,.0f}, "
            f"and is {given!r}."
        )
    return float(given)


def _distinct(ranked: Ranked) -> Iterator[tuple[str, float | None]]:
    seen: set[str] = set()
    for id, score in ranked:
        if id not in seen:
            seen.add(id)
            yield id, score


def waiting_for(dialect: Dialect, call: Callable[[], Any]) -> Either:
    """A call of the database, which an event loop leaves to a thread if it may block."""

    async def elsewhere() -> Any:
        import asyncio

        return await asyncio.to_thread(call) if dialect.blocking else call()

    return Either(call, elsewhere)
