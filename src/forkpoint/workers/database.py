"""Opening the one database that holds both the threads and the runs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from forkpoint.storage.contract import Store
from forkpoint.storage.faults import StorageError
from forkpoint.storage.stores.location import open_store
from forkpoint.storage.stores.sqlite.store import SqliteStore

if TYPE_CHECKING:
    from forkpoint.workers.ledger import Ledger


def require_postgres(url: str) -> None:
    store = open_store(url, read_only=True)  # A store connects on first use.
    store.close()
    if isinstance(store, SqliteStore):
        raise StorageError(
            "Workers need PostgreSQL, and this database is SQLite. "
            "Give a URL such as postgresql://USER@HOST/DATABASE."
        )


def open_database(url: str, schema: str | None, *, read_only: bool) -> tuple[Store, Ledger]:
    """`read_only` is about the threads. Nothing connects until it is used."""
    require_postgres(url)
    from forkpoint.storage.stores.postgres.store import PostgresStore
    from forkpoint.workers.ledger import Ledger

    return PostgresStore(url, schema=schema, read_only=read_only), Ledger(url, schema)
