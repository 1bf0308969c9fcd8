"""The cache that keeps entries in a SQLite database, which may hold the threads too."""

from __future__ import annotations

from forkpoint.cache.base import ValueT
from forkpoint.cache.database import DatabaseCache
from forkpoint.storage.backends.sqlite import store as backend
from forkpoint.storage.encryption import EncryptionKey

__all__ = ["SqliteCache"]


class SqliteCache(DatabaseCache[ValueT]):
    """Keeps entries in SQLite, for sync and async calls. The first write creates the file.

    Args:
        path: The database file, or a sqlite3 or aiosqlite connection, which it never closes.
        serde: Not supported. Use `register_type` for your own types.
        encryption_key: Encrypts the values. Give the key that the database's saver has.

    Example:
        graph = builder.compile(checkpointer=saver, cache=SqliteCache(path="agent.db"))
    """

    def __init__(
        self,
        path: backend.Source,
        *,
        serde: None = None,
        encryption_key: EncryptionKey | None = None,
    ) -> None:
        super().__init__(backend.SqliteStore(path), serde, encryption_key)
