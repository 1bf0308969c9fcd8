"""Items in SQLite."""

from forkpoint.store.sqlite.aio import AsyncSqliteStore
from forkpoint.store.sqlite.base import SqliteStore

__all__ = ["AsyncSqliteStore", "SqliteStore"]
