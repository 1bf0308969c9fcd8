"""The PostgreSQL store whose `setup` and sweeper methods are async."""

from forkpoint.store.database import AsyncMaintenance
from forkpoint.store.postgres.base import PostgresStore

__all__ = ["AsyncPostgresStore"]


class AsyncPostgresStore(PostgresStore, AsyncMaintenance):
    """PostgresStore, except that `setup`, `sweep_ttl` and the sweeper's methods are awaited."""
