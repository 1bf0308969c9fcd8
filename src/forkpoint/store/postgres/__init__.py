"""Items in PostgreSQL. It needs the `postgres` extra."""

from forkpoint.store.postgres.aio import AsyncPostgresStore
from forkpoint.store.postgres.base import PoolConfig, PostgresStore

__all__ = ["AsyncPostgresStore", "PoolConfig", "PostgresStore"]
