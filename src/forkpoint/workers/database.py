"""Opening the one database that holds both the threads and the runs."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from forkpoint.errors import StorageError
from forkpoint.storage.backends.open_store import open_store
from forkpoint.storage.backends.sqlite.store import SqliteStore
from forkpoint.storage.contract import ThreadStore
from forkpoint.storage.encrypted_store import EncryptedStore, backend_of, secrets_of
from forkpoint.storage.encryption import EncryptionKey, Keys
from forkpoint.storage.saver import BaseCheckpointSaver, WrapsSaver, unwrapped

if TYPE_CHECKING:
    from forkpoint.workers.run_table import RunTable

Database = str | BaseCheckpointSaver | WrapsSaver
_NEEDS_POSTGRES = "Give a URL such as postgresql://USER@HOST/DATABASE."


class Location(NamedTuple):
    """Workers and clients open connections of their own."""

    url: str
    schema: str | None
    encryption_key: EncryptionKey | None

    @classmethod
    def of(cls, database: Database, schema: str | None, key: EncryptionKey | None) -> Location:
        if not isinstance(saver := unwrapped(database), BaseCheckpointSaver):
            require_postgres(saver)
            return cls(saver, schema, key)
        store = backend_of(saver.store)
        if (url := getattr(store, "given_url", None)) is None:
            raise StorageError(
                "Workers need PostgreSQL, and this saver was not opened from a URL. "
                + _NEEDS_POSTGRES
            )
        key = secrets_of(saver.store) if key is None else key
        return cls(url, schema or getattr(store, "given_schema", None), key)

    def open(self, *, read_only: bool) -> tuple[ThreadStore, RunTable]:
        """`read_only` is about the threads. Nothing connects until it is used."""
        from forkpoint.storage.backends.postgres.store import PostgresStore
        from forkpoint.workers.run_table import RunTable

        keys = Keys.parse(self.encryption_key)
        # A client with a key may have to add it to the table of keys.
        store = PostgresStore(self.url, schema=self.schema, read_only=read_only and not keys)
        runs = RunTable(self.url, self.schema, threads=store, keys=keys)
        return EncryptedStore(store, keys) if keys else store, runs


def require_postgres(url: str) -> None:
    store = open_store(url, read_only=True)  # A store connects on first use.
    store.close()
    if isinstance(store, SqliteStore):
        raise StorageError(
            f"Workers need PostgreSQL, and this database is SQLite. {_NEEDS_POSTGRES}"
        )
