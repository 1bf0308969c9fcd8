"""The store that keeps items in a PostgreSQL database, which may hold the threads too."""

from __future__ import annotations

from typing import Any, Literal, Self, TypedDict

from forkpoint.storage.backends.errors import LEAVE_OUT, refuse_unsupported
from forkpoint.storage.backends.postgres import store as backend
from forkpoint.storage.backends.postgres.conninfo import Address
from forkpoint.storage.encryption import EncryptionKey
from forkpoint.store.base import IndexConfig, TTLConfig
from forkpoint.store.database import DatabaseStore
from forkpoint.store.ranking import PgvectorRanking

__all__ = ["ANNIndexConfig", "PoolConfig", "PostgresIndexConfig", "PostgresStore"]

_POOL_SIZE = 8


class PoolConfig(TypedDict, total=False):
    """The pool of a store that connects by itself."""

    min_size: int
    """Has no effect: connections open on demand."""
    max_size: int | None
    """The most connections."""
    kwargs: dict[str, Any]
    """More connection parameters, such as `sslmode`."""


class ANNIndexConfig(TypedDict, total=False):
    """An approximate index of the vectors, which `setup` builds."""

    kind: Literal["hnsw", "ivfflat", "flat"]
    """HNSW by default. "flat" is no index."""
    vector_type: Literal["vector", "halfvec"]
    m: int
    ef_construction: int
    nlist: int


class PostgresIndexConfig(IndexConfig, total=False):
    """How items are embedded and ranked with pgvector."""

    distance_type: Literal["cosine", "l2", "inner_product"]
    """Cosine by default."""
    ann_index_config: ANNIndexConfig
    """Without it, the ranking is exact."""


class PostgresStore(DatabaseStore):
    """Keeps items in PostgreSQL, for sync and async calls.

    Args:
        conn: A psycopg connection or pool, sync or async. The store never closes it.
        pipe: Not supported: a write is already one round trip.
        deserializer: Not supported. Use `register_type` for your own types.
        index: Turns on semantic search, which needs pgvector on the server.
        ttl: How items expire.
        schema: The PostgreSQL schema that holds the tables.
        pool_size: The most connections that the store opens itself.
        encryption_key: Encrypts the values. Give the key that the database's saver has.

    Example:
        with PostgresStore.from_conn_string("postgresql://localhost/agents") as store:
            graph = builder.compile(checkpointer=saver, store=store)
    """

    def __init__(
        self,
        conn: backend.Source,
        *,
        pipe: None = None,
        deserializer: None = None,
        index: PostgresIndexConfig | None = None,
        ttl: TTLConfig | None = None,
        schema: str | None = None,
        pool_size: int = _POOL_SIZE,
        encryption_key: EncryptionKey | None = None,
    ) -> None:
        refuse_unsupported(self, LEAVE_OUT, pipe=pipe, deserializer=deserializer)
        database = backend.PostgresStore(conn, schema=schema, pool_size=pool_size)
        super().__init__(database, PgvectorRanking, index, ttl, encryption_key)

    @classmethod
    def from_conn_string(
        cls,
        conn_string: str,
        *,
        pipeline: bool = False,
        pool_config: PoolConfig | None = None,
        index: PostgresIndexConfig | None = None,
        ttl: TTLConfig | None = None,
        schema: str | None = None,
        encryption_key: EncryptionKey | None = None,
    ) -> Self:
        """Open a store with a pool of its own, which connects on first use.

        Args:
            conn_string: A PostgreSQL URL or connection string.
            pipeline: Has no effect: a write is always one round trip.
            pool_config: The size of the pool, and more connection parameters.
            index: Turns on semantic search, which needs pgvector on the server.
            ttl: How items expire.
            schema: The PostgreSQL schema that holds the tables.
            encryption_key: Encrypts the values. Give the key that the database's saver has.
        """
        pool = pool_config or {}
        if parameters := pool.get("kwargs"):
            conn_string = Address.parse(conn_string, parameters).conninfo()
        size = pool.get("max_size") or _POOL_SIZE
        return cls(
            conn_string,
            index=index,
            ttl=ttl,
            schema=schema,
            pool_size=size,
            encryption_key=encryption_key,
        )
