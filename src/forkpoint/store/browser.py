"""A database's items for the command line, which has none of the application's classes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from forkpoint.codec import Image
from forkpoint.engine.driver.effects import acomplete
from forkpoint.storage.backends.sql import SqlStore
from forkpoint.storage.backends.sqlite.store import SqliteStore
from forkpoint.storage.encryption import EncryptionKey
from forkpoint.store.base import IndexConfig, SearchOp
from forkpoint.store.database import DatabaseStore, checked_op, filtered
from forkpoint.store.embedder import Vector
from forkpoint.store.item_table import Namespace, StoredItem, item_id
from forkpoint.store.ranking import PgvectorRanking, SqliteVecRanking


class ItemBrowser(DatabaseStore):
    """Reads items as they are stored, without restarting their time to live."""

    def __init__(
        self, threads: SqlStore, key: EncryptionKey | None, index: IndexConfig | None = None
    ) -> None:
        ranking = SqliteVecRanking if isinstance(threads, SqliteStore) else PgvectorRanking
        super().__init__(threads, ranking, index, None, key)

    async def embed(self, query: str) -> Vector:
        assert self._embedder is not None
        return await acomplete(self._embedder.query(query))

    def one(self, namespace: Namespace, key: str) -> StoredItem | None:
        self._check()
        return self._table.load([id := item_id(namespace, key)]).get(id)

    def keys(self, prefix: Namespace) -> list[tuple[Namespace, str]]:
        """The place of each item at or below `prefix`. No value is read, so none can be damaged."""
        self._check()
        return self._table.places(prefix)

    def find(
        self,
        prefix: Namespace,
        limit: int,
        filter: dict[str, Any] | None = None,
        text: str = "",
        query: Vector | None = None,
    ) -> list[tuple[StoredItem, float | None]]:
        """`text` is looked for in the key and in each string of the value, in any case."""
        op = checked_op(SearchOp(prefix, filter, limit))
        assert isinstance(op, SearchOp)
        matches, needle = filtered(filter or {}, None), text.casefold()

        def passes(key: str, image: Image) -> bool:
            texts = (each.casefold() for each in _strings([key, image]))
            return matches(key, image) and (not needle or any(needle in each for each in texts))

        self._check()
        return self._search(op, query, passes if filter or needle else None)


def _strings(image: Image) -> Iterator[str]:
    pending = [image]
    while pending:
        part = pending.pop()
        if isinstance(part, str):
            yield part
        elif type(part) in (list, dict):
            pending += part.values() if isinstance(part, Mapping) else part
