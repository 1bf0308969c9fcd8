"""Opening the one database that holds both the threads and the runs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from forkpoint.errors import StorageError
from forkpoint.storage.backends.open_store import open_store
from forkpoint.storage.backends.sqlite.store import SqliteStore
from forkpoint.storage.contract import ThreadStore

if TYPE_CHECKING:
    from forkpoint.workers.run_table import RunTable


def require_postgres(url: str) -> None:
    store = open_store(url, read_only=True)  # A store connects on first use.
    store.close()
    if isinstance(store, SqliteStore):
        raise StorageError(
            "Workers need PostgreSQL, and this database is SQLite. "
            "Give a URL such as postgresql://USER@HOST/DATABASE."
        )


def open_database(url: str, schema: str | None, *, read_only: bool) -> tuple[ThreadStore, RunTable]:
    """`read_only` is about the threads. Nothing connects until it is used."""
    require_postgres(url)
    from forkpoint.storage.backends.postgres.store import PostgresStore
    from forkpoint.workers.run_table import RunTable

    return PostgresStore(url, schema=schema, read_only=read_only), RunTable(url, schema)
