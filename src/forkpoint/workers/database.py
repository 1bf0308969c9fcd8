"""Opening the one database that holds both the threads and the runs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from forkpoint.errors import StorageError
from forkpoint.storage.backends.open_store import open_store
from forkpoint.storage.backends.sqlite.store import SqliteStore
from forkpoint.storage.contract import ThreadStore
from forkpoint.storage.saver import BaseCheckpointSaver, WrapsSaver, unwrapped

if TYPE_CHECKING:
    from forkpoint.workers.run_table import RunTable

Database = str | BaseCheckpointSaver | WrapsSaver
_NEEDS_POSTGRES = "Give a URL such as postgresql://USER@HOST/DATABASE."


def location(database: Database, schema: str | None) -> tuple[str, str | None]:
    """The URL and the schema. Workers and clients open connections of their own."""
    if not isinstance(saver := unwrapped(database), BaseCheckpointSaver):
        return saver, schema
    if (url := getattr(saver.store, "given_url", None)) is None:
        raise StorageError(
            f"Workers need PostgreSQL, and this saver was not opened from a URL. {_NEEDS_POSTGRES}"
        )
    return url, schema or getattr(saver.store, "given_schema", None)


def require_postgres(url: str) -> None:
    store = open_store(url, read_only=True)  # A store connects on first use.
    store.close()
    if isinstance(store, SqliteStore):
        raise StorageError(
            f"Workers need PostgreSQL, and this database is SQLite. {_NEEDS_POSTGRES}"
        )


def open_database(url: str, schema: str | None, *, read_only: bool) -> tuple[ThreadStore, RunTable]:
    """`read_only` is about the threads. Nothing connects until it is used."""
    require_postgres(url)
    from forkpoint.storage.backends.postgres.store import PostgresStore
    from forkpoint.workers.run_table import RunTable

    return PostgresStore(url, schema=schema, read_only=read_only), RunTable(url, schema)
