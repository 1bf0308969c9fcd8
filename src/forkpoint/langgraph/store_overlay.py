"""A long-term store that reads from another, and keeps its writes to itself."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from langgraph.store.base import BaseStore, GetOp, ListNamespacesOp, PutOp, SearchOp
from langgraph.store.memory import InMemoryStore

from forkpoint.engine.driver.effects import Either, Program, acomplete, complete


class StoreOverlay(BaseStore):
    def __init__(self, base: BaseStore) -> None:
        self._base, self._own = base, InMemoryStore()
        self.supports_ttl, self.ttl_config = base.supports_ttl, base.ttl_config
        self._written: set[tuple[tuple[str, ...], str]] = set()

    def batch(self, ops: Iterable[Any]) -> list[Any]:
        return complete(self._batch(ops))

    async def abatch(self, ops: Iterable[Any]) -> list[Any]:
        return await acomplete(self._batch(ops))

    def _batch(self, ops: Iterable[Any]) -> Program[list[Any]]:
        results = []
        for op in ops:
            results.append((yield from self._perform(op)))  # noqa: PERF401
        return results

    def _perform(self, op: Any) -> Program[Any]:
        if isinstance(op, PutOp):
            self._written.add((op.namespace, op.key))
        if isinstance(op, PutOp | GetOp) and (op.namespace, op.key) in self._written:
            return self._own.batch([op])[0]
        if isinstance(op, GetOp):
            return (yield from self._read(op._replace(refresh_ttl=False)))
        page = slice(op.offset, op.offset + op.limit)
        wide = op._replace(offset=0, limit=page.stop + len(self._written))
        own: Any = self._own.batch([wide])[0]
        if isinstance(op, ListNamespacesOp):
            return sorted({*own, *(yield from self._read(wide))})[page]
        assert isinstance(op, SearchOp)
        found = yield from self._read(wide._replace(refresh_ttl=False))
        return [*own, *(i for i in found if (i.namespace, i.key) not in self._written)][page]

    def _read(self, op: Any) -> Program[Any]:
        (result,) = yield Either(lambda: self._base.batch([op]), lambda: self._base.abatch([op]))
        return result
