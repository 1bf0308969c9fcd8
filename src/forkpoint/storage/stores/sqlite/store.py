"""The SQL store on SQLite, where a statement is a function call and loops are cheap."""

from __future__ import annotations

import os
import shlex
import time
from collections.abc import Sequence
from functools import lru_cache
from sqlite3 import Connection, Cursor
from typing import Any, Protocol

from forkpoint.storage.contract import Commit, Record, Span
from forkpoint.storage.stores import routines, schema, unimported
from forkpoint.storage.stores.sql import THREAD, Dialect, Row, SqlStore, Values
from forkpoint.storage.stores.sqlite.handles import ConnectionHandle, Handle
from forkpoint.storage.stores.sqlite.sources import open_handle

_WORDS = {
    "schema": "",
    "now": ":now",  # Every process that can open the file shares this machine's clock.
    "key": "INTEGER PRIMARY KEY",
    "real": "REAL",
    "bytes": "BLOB",
    "bytewise": "COLLATE BINARY",
}

_HAS_TABLES = "SELECT 1 FROM sqlite_master WHERE name = 'forkpoint_format'"
_KEY = "SELECT id FROM forkpoint_threads WHERE thread_id = ?"
_HELD = "SELECT id, number FROM forkpoint_threads WHERE thread_id = ? AND lease = ?"
_RENEW = "UPDATE forkpoint_threads SET expires_at = ? WHERE thread_id = ? AND lease = ?"
_ADVANCE = "UPDATE forkpoint_threads SET root = ?, number = ?, lease = ? WHERE id = ?"
_SUMMARIZE = (
    "UPDATE forkpoint_threads SET status = ?, node = ?, error = ?, updated_at = ? WHERE id = ?"
)
_INSERT = "INSERT INTO forkpoint_records (thread, lane, pos, data) VALUES (?, ?, ?, ?)"
_IN_SPAN = "FROM forkpoint_records WHERE thread = ? AND lane = ? AND pos BETWEEN ? AND ?"
_ERASE = f"DELETE {_IN_SPAN}"
_WEIGH = f"SELECT total(length(data) + 40) {_IN_SPAN}"
_WEIGH_THREAD = "SELECT 200 + total(length(data) + 40) FROM forkpoint_records WHERE thread = ?"
_READ = f"SELECT lane, pos, CAST(data AS BLOB) {_IN_SPAN} ORDER BY pos DESC LIMIT ?"


class AiosqliteConnection(Protocol):
    """An `aiosqlite.Connection`, described so that forkpoint need not import that package."""

    def execute_fetchall(self, sql: str, /) -> Any: ...


Source = str | os.PathLike[str] | Connection | AiosqliteConnection


class SqliteStore(SqlStore):
    """Threads in a SQLite database. A write waits `busy_timeout` seconds for another's lock."""

    def __init__(
        self, source: Source, *, read_only: bool = False, busy_timeout: float = 30.0
    ) -> None:
        super().__init__(_Sqlite(source, read_only, busy_timeout), read_only=read_only)


class _Sqlite(Dialect):
    def __init__(self, source: Source, read_only: bool, busy_timeout: float) -> None:
        self._options: dict[str, Any] = {"read_only": read_only, "busy_timeout": busy_timeout}
        self._opened = open_handle(source, **self._options)
        self._pid = os.getpid()
        self._inherited: Handle | None = None
        self.name = self._opened.name
        self.argument = shlex.quote(self._opened.path or "FILE")
        self.blocking = self.shared = self._opened.path is not None

    @property
    def _handle(self) -> Handle:
        handle = self._opened
        if type(handle) is ConnectionHandle and handle.path and self._pid != os.getpid():
            self._inherited = handle  # Kept, because collecting it would close the connection.
            self._opened = handle = open_handle(handle.path, **self._options)
        return handle

    def version(self) -> int:
        return self._handle.read(_version) if self._handle.exists() else 0

    def has_langgraph_tables(self) -> bool:
        return self._handle.exists() and bool(self.select(unimported.SQLITE_PROBE, {})[0][0])

    def migrate(self) -> None:
        self._handle.write(_migrate)

    def select(self, statement: str, values: Values) -> list[Row]:
        return self._handle.read(lambda cursor: _run(cursor, statement, values))

    def acquire(self, values: Values) -> Row:
        def change(cursor: Cursor) -> Row:
            # One reading of the clock, so that even the shortest lease is reported as taken.
            timed = {**values, "now": time.time()}
            _run(cursor, routines.ACQUIRE, timed)
            return _run(cursor, THREAD, timed)[0]

        return self._handle.write(change)

    def renew(self, leases: Sequence[tuple[str, str]], seconds: float) -> list[str]:
        def extend(cursor: Cursor) -> list[str]:
            until = time.time() + seconds
            return [
                lease
                for thread_id, lease in leases
                if not cursor.execute(_RENEW, (until, thread_id, lease)).rowcount
            ]

        return self._handle.write(extend)

    def commit(self, commits: Sequence[Commit]) -> list[bool]:
        return self._handle.write(lambda cursor: [self._apply(cursor, each) for each in commits])

    def delete(self, thread_id: str, lease: str) -> bool:
        def remove(cursor: Cursor) -> bool:
            held = cursor.execute(_HELD, (thread_id, lease)).fetchall()
            for key, _ in held:
                self.removed += int(cursor.execute(_WEIGH_THREAD, (key,)).fetchall()[0][0])
                cursor.execute("DELETE FROM forkpoint_records WHERE thread = ?", (key,))
                cursor.execute("DELETE FROM forkpoint_threads WHERE id = ?", (key,))
            return bool(held)

        return self._handle.erase(remove)

    def read(self, thread_id: str, spans: Sequence[Span]) -> list[list[Record]]:
        def fetch(cursor: Cursor) -> list[list[Record]]:
            keys = cursor.execute(_KEY, (thread_id,)).fetchall()
            key = keys[0][0] if keys else None
            found = []
            for lane, first, last, limit in spans:
                cursor.execute(_READ, (key, lane, first, last, -1 if limit is None else limit))
                found.append(list(map(Record._make, reversed(cursor.fetchall()))))
            return found

        return self._handle.read(fetch)

    def size(self) -> int:
        pragmas = "pragma_page_size, pragma_page_count, pragma_freelist_count"
        [(page, pages, free)] = self.select(f"SELECT * FROM {pragmas}", {})
        if self.removed:  # Free pages also count what other processes deleted.
            self.removed = max(self.removed, page * free)
        return int(page * pages)

    def reclaim(self) -> None:
        self._handle.vacuum()

    def close(self) -> None:
        self._handle.close()

    def _apply(self, cursor: Cursor, commit: Commit) -> bool:
        thread_id, lease, number, root, records, summary, erase, release = commit
        held = cursor.execute(_HELD, (thread_id, lease)).fetchall()
        if not held:
            return False
        key, applied = held[0]
        if number <= applied:
            return True
        cursor.execute(_ADVANCE, (root, number, None if release else lease, key))
        if summary is not None:
            cursor.execute(_SUMMARIZE, (*summary, time.time(), key))
        for span in erase:
            self.removed += int(cursor.execute(_WEIGH, (key, *span[:3])).fetchall()[0][0])
            cursor.execute(_ERASE, (key, *span[:3]))
        if records:
            cursor.executemany(_INSERT, [(key, *record) for record in records])
        return True


@lru_cache(maxsize=128)
def _render(statement: str) -> str:
    return statement.format_map(_WORDS)


def _run(cursor: Cursor, statement: str, values: Values) -> list[Row]:
    connection = cursor.connection
    theirs, connection.text_factory = connection.text_factory, str
    try:
        return cursor.execute(_render(statement), {"now": time.time(), **values}).fetchall()
    finally:
        connection.text_factory = theirs


def _version(cursor: Cursor) -> int:
    if not cursor.execute(_HAS_TABLES).fetchall():
        return 0
    return int(_run(cursor, schema.STORED_VERSION, {})[0][0])


def _migrate(cursor: Cursor) -> None:
    cursor.execute(_render(schema.FORMAT_TABLE))
    stored = _version(cursor)
    for version, migration in enumerate(schema.MIGRATIONS[stored:], stored + 1):
        for statement in (*migration.statements, schema.NOTE_VERSION):
            cursor.execute(statement.format(**_WORDS, version=version))
