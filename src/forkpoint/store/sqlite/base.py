"""The store that keeps items in a SQLite database, which may hold the threads too."""

from __future__ import annotations

import os
from typing import Literal, Self

from forkpoint.storage.backends.errors import LEAVE_OUT, refuse_unsupported
from forkpoint.storage.backends.sqlite import store as backend
from forkpoint.storage.encryption import EncryptionKey
from forkpoint.store.base import IndexConfig, TTLConfig
from forkpoint.store.database import DatabaseStore
from forkpoint.store.ranking import SqliteVecRanking

__all__ = ["SqliteIndexConfig", "SqliteStore"]


class SqliteIndexConfig(IndexConfig, total=False):
    """How items are embedded and ranked with sqlite-vec."""

    distance_type: Literal["cosine", "l2"]
    """Cosine by default."""


class SqliteStore(DatabaseStore):
    """Keeps items in SQLite, for sync and async calls. It never closes your connection.

    Args:
        conn: A sqlite3 or aiosqlite connection, or a path.
        deserializer: Not supported. Use `register_type` for your own types.
        index: Turns on semantic search, which needs the `sqlite-vec` extra.
        ttl: How items expire.
        encryption_key: Encrypts the values. Give the key that the database's saver has.

    Example:
        with SqliteStore.from_conn_string("agent.db") as store:
            graph = builder.compile(checkpointer=saver, store=store)
    """

    def __init__(
        self,
        conn: backend.Source,
        *,
        deserializer: None = None,
        index: SqliteIndexConfig | None = None,
        ttl: TTLConfig | None = None,
        encryption_key: EncryptionKey | None = None,
    ) -> None:
        refuse_unsupported(self, LEAVE_OUT, deserializer=deserializer)
        super().__init__(backend.SqliteStore(conn), SqliteVecRanking, index, ttl, encryption_key)

    @classmethod
    def from_conn_string(
        cls,
        conn_string: str | os.PathLike[str],
        *,
        index: SqliteIndexConfig | None = None,
        ttl: TTLConfig | None = None,
        encryption_key: EncryptionKey | None = None,
    ) -> Self:
        """Open a store with connections of its own. The first write creates the file.

        Args:
            conn_string: The path of the database file, or ":memory:".
            index: Turns on semantic search, which needs the `sqlite-vec` extra.
            ttl: How items expire.
            encryption_key: Encrypts the values. Give the key that the database's saver has.
        """
        return cls(conn_string, index=index, ttl=ttl, encryption_key=encryption_key)
