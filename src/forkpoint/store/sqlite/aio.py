"""The SQLite store whose upkeep is awaited."""

from forkpoint.store.database import AwaitedUpkeep
from forkpoint.store.sqlite.base import SqliteStore

__all__ = ["AsyncSqliteStore"]


class AsyncSqliteStore(SqliteStore, AwaitedUpkeep):
    """SqliteStore, except that `setup`, `sweep_ttl` and the sweeper's methods are awaited."""
