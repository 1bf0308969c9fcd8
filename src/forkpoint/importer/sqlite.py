"""The layout of langgraph-checkpoint-sqlite: a checkpoint is one row, with all its values."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from forkpoint.errors import StorageError
from forkpoint.importer.decoder import Decoder
from forkpoint.importer.tables import OF_CHECKPOINT, OutlineEntry, Tables
from forkpoint.storage.backends.langgraph_check import SQLITE_PROBE

MAGIC = b"SQLite format 3\0"
_HAS_PATHS = "SELECT count(*) FROM pragma_table_info('writes') WHERE name = 'task_path'"


class SqliteTables(Tables):
    writes_table, value_column = "writes", "value"

    def __init__(self, path: str) -> None:
        self.name = path
        file = Path(path).resolve()
        # Reading a database in WAL mode creates two files beside it. Where that is impossible,
        # as in a mounted backup, nobody can be writing to it either.
        frozen = not os.access(file.parent, os.W_OK) and not os.path.exists(f"{file}-wal")
        uri = f"{file.as_uri()}?mode=ro&immutable={frozen:d}"
        try:
            self._connection = sqlite3.connect(uri, uri=True, timeout=30, isolation_level=None)
        except sqlite3.Error as error:
            raise self._unreadable(error) from error

    def is_langgraph(self) -> bool:
        if not self.number(_HAS_PATHS):
            self.path_column = "''"
        return bool(self.number(SQLITE_PROBE))

    def rows(self, statement: str, *values: object) -> Iterable[tuple[Any, ...]]:
        try:
            return self._fetched(self._connection.execute(statement, values))
        except sqlite3.Error as error:
            raise self._unreadable(error) from error

    def _fetched(self, cursor: sqlite3.Cursor) -> Iterator[tuple[Any, ...]]:
        try:
            yield from cursor
        except sqlite3.Error as error:
            raise self._unreadable(error) from error

    def _unreadable(self, error: sqlite3.Error) -> StorageError:
        return StorageError(f"Cannot read {self.name}: {error}.")

    def begin(self) -> None:
        self.rows("BEGIN")

    def load(self, thread_id: str, entry: OutlineEntry, decoder: Decoder) -> tuple[Any, Any]:
        query = f"SELECT type, checkpoint, metadata FROM checkpoints {OF_CHECKPOINT}"
        [(encoding, data, metadata)] = self.rows(query, thread_id, entry.namespace, entry.id)
        return decoder.decode(encoding, data), metadata

    def size(self, thread_id: str) -> int:
        sums = {"checkpoints": "length(checkpoint) + length(metadata)", "writes": "length(value)"}
        return sum(
            self.number(f"SELECT sum({size}) FROM {table} WHERE thread_id = ?", thread_id)
            for table, size in sums.items()
        )

    def close(self) -> None:
        self._connection.close()
