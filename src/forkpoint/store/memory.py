"""The store that keeps items in this process."""

from __future__ import annotations

import weakref

from forkpoint.storage.backends.sqlite.store import SqliteStore
from forkpoint.storage.encryption import EncryptionKey
from forkpoint.store.base import IndexConfig, TTLConfig
from forkpoint.store.database import DatabaseStore
from forkpoint.store.ranking import MemoryRanking

__all__ = ["InMemoryStore"]


class InMemoryStore(DatabaseStore):
    """Keeps items until the process ends, for sync and async calls. It needs no extension.

    Args:
        index: Turns on semantic search.
        ttl: How items expire.
        encryption_key: Encrypts the values, as it does for a saver.

    Example:
        store = InMemoryStore()
        store.put(("users", "ada"), "diet", {"avoids": "nuts"})
        graph = builder.compile(store=store)
    """

    def __init__(
        self,
        *,
        index: IndexConfig | None = None,
        ttl: TTLConfig | None = None,
        encryption_key: EncryptionKey | None = None,
    ) -> None:
        super().__init__(memory_database(self), MemoryRanking, index, ttl, encryption_key)


def memory_database(owner: object) -> SqliteStore:
    database = SqliteStore(":memory:")
    # Nobody closes the owner, and Python warns of a connection that is dropped while open.
    weakref.finalize(owner, database.close).atexit = False
    return database
