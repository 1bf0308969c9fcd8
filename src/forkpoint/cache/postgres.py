"""The cache that keeps entries in a PostgreSQL database, which may hold the threads too."""

from __future__ import annotations

from forkpoint.cache.base import ValueT
from forkpoint.cache.database import DatabaseCache
from forkpoint.storage.backends.postgres import store as backend
from forkpoint.storage.encryption import EncryptionKey

__all__ = ["PostgresCache"]


class PostgresCache(DatabaseCache[ValueT]):
    """Keeps entries in PostgreSQL, for sync and async calls. It connects on first use.

    Args:
        conn: A URL or connection string, or a psycopg connection or pool, which it never closes.
        serde: Not supported. Use `register_type` for your own types.
        schema: The PostgreSQL schema that holds the tables.
        pool_size: The most connections that the cache opens itself.
        encryption_key: Encrypts the values. Give the key that the database's saver has.

    Example:
        with PostgresCache("postgresql://localhost/agents") as cache:
            graph = builder.compile(checkpointer=saver, cache=cache)
    """

    def __init__(
        self,
        conn: backend.Source,
        *,
        serde: None = None,
        schema: str | None = None,
        pool_size: int = 8,
        encryption_key: EncryptionKey | None = None,
    ) -> None:
        database = backend.PostgresStore(conn, schema=schema, pool_size=pool_size)
        super().__init__(database, serde, encryption_key)
