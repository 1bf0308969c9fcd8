"""The SQLite store whose `setup` and sweeper methods are async."""

from forkpoint.store.database import AsyncMaintenance
from forkpoint.store.sqlite.base import SqliteStore

__all__ = ["AsyncSqliteStore"]


class AsyncSqliteStore(SqliteStore, AsyncMaintenance):
    """SqliteStore, except that `setup`, `sweep_ttl` and the sweeper's methods are awaited."""
