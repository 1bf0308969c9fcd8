"""The layout of langgraph-checkpoint-postgres: scalars in the checkpoint's JSON, the rest apart."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

import forkpoint.storage.backends.postgres  # noqa: F401 - it names the extra if psycopg is missing
from forkpoint.codec import Image
from forkpoint.errors import StorageError
from forkpoint.importer.decoder import Decoder
from forkpoint.importer.tables import OF_CHECKPOINT, OutlineEntry, Tables
from forkpoint.storage.backends.langgraph_check import POSTGRES_PROBE
from forkpoint.storage.backends.postgres.conninfo import Address

# isort: split
import psycopg

_BLOBS = """SELECT channel, type, blob FROM unnest(?::text[], ?::text[]) AS wanted (name, at),
LATERAL (SELECT * FROM checkpoint_blobs WHERE thread_id = ? AND checkpoint_ns = ?
         AND channel = name AND version = at LIMIT 1) AS found"""
_SIZES = {
    "checkpoints": "pg_column_size(checkpoint) + pg_column_size(metadata)",
    "checkpoint_blobs": "pg_column_size(blob)",
    "checkpoint_writes": "pg_column_size(blob)",
}


class PostgresTables(Tables):
    writes_table, value_column = "checkpoint_writes", "blob"

    def __init__(self, url: str) -> None:
        self._address = Address.parse(url)
        self.name = self._address.name
        self._last: dict[tuple[str, str, str], Image] = {}
        """The values of the last checkpoint, most of which the next one has too."""
        try:
            self._connection = self._address.connect()
        except psycopg.Error as error:
            failure = self._unreadable(error)
        else:
            self._connection.autocommit = True
            self._connection.prepare_threshold = None  # PgBouncer may be in between.
            return
        raise failure  # Out here, so that it is not chained to an error that holds the login.

    def is_langgraph(self) -> bool:
        return bool(self.number(POSTGRES_PROBE))

    def rows(self, statement: str, *values: object) -> Iterable[tuple[Any, ...]]:
        try:
            cursor = self._connection.execute(statement.replace("?", "%s"), values, binary=True)
            return cursor.fetchall() if cursor.description else []
        except psycopg.Error as error:
            failure = self._unreadable(error)
        raise failure

    def _unreadable(self, error: psycopg.Error) -> StorageError:
        cause = self._address.redact(str(error)).strip().partition("\n")[0]
        return StorageError(f"Cannot read {self.name}: {cause}")

    def begin(self) -> None:
        self._last = {}
        self.rows("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")

    def load(self, thread_id: str, entry: OutlineEntry, decoder: Decoder) -> tuple[Any, Any]:
        query = f"SELECT checkpoint::text, metadata::text FROM checkpoints {OF_CHECKPOINT}"
        [(text, metadata)] = self.rows(query, thread_id, entry.namespace, entry.id)
        fields = json.loads(text)
        keys = {
            channel: (entry.namespace, channel, str(version))
            for channel, version in fields["channel_versions"].items()
        }
        blobs = {key: self._last[key] for key in keys.values() if key in self._last}
        missing = [key for key in keys.values() if key not in blobs]
        channels, versions = [key[1] for key in missing], [key[2] for key in missing]
        for channel, encoding, data in self.rows(
            _BLOBS, channels, versions, thread_id, entry.namespace
        ):
            if encoding != "empty":
                blobs[keys[channel]] = decoder.decode(encoding, data)
        self._last = blobs
        values = {key[1]: image for key, image in blobs.items()}
        fields["channel_values"] = fields.get("channel_values", {}) | values
        return fields, metadata

    def size(self, thread_id: str) -> int:
        return sum(
            self.number(f"SELECT sum({size}) FROM {table} WHERE thread_id = ?", thread_id)
            for table, size in _SIZES.items()
        )

    def close(self) -> None:
        self._connection.close()
