"""The SQLite dialect of the SQL store, and opening it from a path or a user's connection."""

from __future__ import annotations

import os
import re
import shlex
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import lru_cache
from sqlite3 import Connection, Cursor
from typing import Any, Protocol, TypeVar

from forkpoint.errors import StorageError
from forkpoint.storage.backends import langgraph_check, schema
from forkpoint.storage.backends.dialect import THREAD, Dialect, Row, Values
from forkpoint.storage.backends.sql import SqlStore
from forkpoint.storage.backends.sqlite.connections import ConnectionHandle, FileHandle, Handle
from forkpoint.storage.backends.sqlite.errors import diagnose, records_in, require, thread_key
from forkpoint.storage.contract import Commit, Record, Span

_WORDS = {
    "schema": "",
    "now": ":now",  # Every process that can open the file shares this machine's clock.
    "key": "INTEGER PRIMARY KEY",
    "real": "REAL",
    "bytes": "BLOB",
    "vector": "BLOB",
    "bytewise": "COLLATE BINARY",
}

_OUR_TABLES = frozenset(
    re.findall(
        r"\{schema\}(\w+)",
        " ".join([schema.FORMAT_TABLE, *(s for m in schema.MIGRATIONS for s in m.statements)]),
    )
)
_TABLES = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT GLOB 'sqlite_*'"
_HAS_TABLE = "SELECT 1 FROM sqlite_master WHERE name = ?"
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
_HAS_RECORDS = "SELECT 1 FROM forkpoint_records WHERE thread = ? LIMIT 1"


T = TypeVar("T")

_FILES = "PRAGMA database_list"
_OLDEST = (3, 24)  # The first with ON CONFLICT DO UPDATE. Python accepts far older ones.


class AiosqliteConnection(Protocol):
    """An `aiosqlite.Connection`, described so that forkpoint need not import that package."""

    def execute_fetchall(self, sql: str, /) -> Any: ...


Source = str | os.PathLike[str] | Connection | AiosqliteConnection


class SqliteStore(SqlStore):
    """Threads in a SQLite database. A write waits `busy_timeout` seconds for another's lock."""

    def __init__(
        self, source: Source, *, read_only: bool = False, busy_timeout: float = 30.0
    ) -> None:
        self._sqlite = _Sqlite(source, read_only, busy_timeout)
        super().__init__(self._sqlite, read_only=read_only)

    def _follow_file(self) -> int:
        """Go on with the file that is at the path now, for a reader that outlives its database.

        Return a number that tells this file from the one before it, or 0 if there is no file.
        """
        if not isinstance(handle := self._sqlite._handle, FileHandle):
            return 0
        inode, has_changed = handle.follow_file()
        if has_changed:
            self._current = False
            self.use_keys(self._keys)
        return inode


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

    def exists(self) -> bool:
        return self._handle.exists()

    def has_langgraph_tables(self) -> bool:
        return self._handle.exists() and bool(self.select(langgraph_check.SQLITE_PROBE, {})[0][0])

    def migrate(self) -> None:
        self._handle.write(_migrate)

    def select(self, statement: str, values: Values) -> list[Row]:
        return self._handle.read(lambda cursor: _run(cursor, statement, values))

    def change(self, changes: Sequence[tuple[str, Values]]) -> None:
        handle = self._handle
        write = handle.erase if type(handle) is ConnectionHandle else handle.write
        write(lambda cursor: [_run(cursor, *each) for each in changes])

    def has_table(self, name: str) -> bool:
        return bool(
            self._handle.read(lambda cursor: cursor.execute(_HAS_TABLE, (name,)).fetchall())
        )

    def thread(self, thread_id: str) -> Row | None:
        return self._handle.read(lambda cursor: _thread(cursor, {"thread_id": thread_id}))

    def acquire(self, values: Values) -> Row:
        def change(cursor: Cursor) -> Row:
            thread_key(cursor, str(values["thread_id"]))  # Before a new row can hide a lost one.
            # One reading of the clock, so that even the shortest lease is reported as taken.
            timed = {**values, "now": time.time()}
            _run(cursor, schema.ACQUIRE, timed)
            row = _thread(cursor, timed)
            require(row)
            return row or ()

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
        handle = self._handle
        # The store's own connections overwrite what they delete in every write.
        erases = type(handle) is ConnectionHandle and any(each.erase for each in commits)
        write = handle.erase if erases else handle.write
        return write(lambda cursor: [self._apply(cursor, each) for each in commits])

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
            key = thread_key(cursor, thread_id)
            return [[] if key is None else records_in(cursor, key, span) for span in spans]

        return self._handle.read(fetch)

    def size(self) -> int:
        pragmas = "pragma_page_size, pragma_page_count, pragma_freelist_count"
        [(page, pages, free)] = self.select(f"SELECT * FROM {pragmas}", {})
        if self.removed:  # Free pages also count what other processes deleted.
            self.removed = max(self.removed, page * free)
        return int(page * pages)

    def reclaim(self) -> None:
        # VACUUM renumbers the rows of every table, and needs every table's collations.
        if all(name in _OUR_TABLES for (name,) in self.select(_TABLES, {})):
            self._handle.vacuum()
        self._handle.empty_log()

    def close(self) -> None:
        self._handle.close()

    def _apply(self, cursor: Cursor, commit: Commit) -> bool:
        thread_id, lease, number, root, records, summary, erase, release = commit
        held = cursor.execute(_HELD, (thread_id, lease)).fetchall()
        if not held:
            return False
        key, applied = held[0]
        require(type(applied) is int)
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


def _thread(cursor: Cursor, values: Values) -> Row | None:
    key = thread_key(cursor, str(values["thread_id"]))
    if key is None:
        return None
    rows = _run(cursor, THREAD, values)
    require(rows)
    # Records without a root would pass for a new thread, and be deleted with it.
    require(rows[0][1] is not None or not cursor.execute(_HAS_RECORDS, (key,)).fetchall())
    return rows[0]


def _version(cursor: Cursor) -> int:
    version = 0
    if cursor.execute(_HAS_TABLE, ("forkpoint_format",)).fetchall():
        [(version,)] = _run(cursor, schema.STORED_VERSION, {})
    require(type(version) is int and version >= 0)
    require(version or not cursor.execute(_HAS_TABLE, ("forkpoint_records",)).fetchall())
    return version


def _migrate(cursor: Cursor) -> None:
    cursor.execute(_render(schema.FORMAT_TABLE))
    stored = _version(cursor)
    for version, migration in enumerate(schema.MIGRATIONS[stored:], stored + 1):
        for statement in (*migration.statements, schema.NOTE_VERSION):
            cursor.execute(statement.format(**_WORDS, version=version))


def open_handle(source: object, *, read_only: bool, busy_timeout: float) -> Handle:
    if sqlite3.sqlite_version_info < _OLDEST:
        raise StorageError(
            f"This Python uses SQLite {sqlite3.sqlite_version}, and forkpoint needs 3.24 or later. "
            "Upgrade SQLite or Python, or use PostgreSQL."
        )
    try:
        path = _path_of(source)
    except sqlite3.Error as error:
        raise diagnose(error, "the SQLite database", None) from error
    if isinstance(source, sqlite3.Connection) and (path is None or _can_share(source)):
        return ConnectionHandle(source, path, owned=False, busy_timeout=busy_timeout)
    if path is not None:
        return FileHandle(path, read_only=read_only, busy_timeout=busy_timeout)
    connection = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
    return ConnectionHandle(connection, None, owned=True, busy_timeout=busy_timeout)


def _path_of(source: object) -> str | None:
    """The database's file, or None if it has none."""
    if isinstance(source, str | os.PathLike):
        return _checked_path(os.fsdecode(source))
    if isinstance(source, sqlite3.Connection):
        return _file_of(source)
    if hasattr(source, "execute_fetchall"):
        return _in_another_thread(lambda: _file_of_aiosqlite(source))
    raise TypeError(
        "A SQLite saver needs a sqlite3 or aiosqlite connection, or a path, "
        f"not {type(source).__name__}."
    )


def _checked_path(text: str) -> str | None:
    if not text or "\0" in text or re.search(r"^file:|\w\w://|(^|\s)password\s*=", text):
        # The text is not repeated, since a URL may hold a password.
        raise StorageError(
            "A SQLite database is named by the path of its file or by ':memory:', "
            "not by a URL, an empty string or text with a NUL."
        )
    return None if text == ":memory:" else os.path.expanduser(text)


def _file_of(connection: sqlite3.Connection) -> str | None:
    cursor = connection.cursor()
    cursor.row_factory = None
    return os.fsdecode(cursor.execute(_FILES).fetchall()[0][2]) or None


def _file_of_aiosqlite(connection: Any) -> str | None:
    import asyncio  # Here, so that sync programs never load it.

    async def ask() -> str | None:
        async with connection.cursor() as cursor:
            cursor.row_factory = None
            await cursor.execute(_FILES)
            return os.fsdecode((await cursor.fetchall())[0][2]) or None

    try:
        return asyncio.run(ask())
    except ValueError:
        # Not awaited yet. Starting it would leave a thread that keeps the program from exiting.
        if (connect := getattr(connection, "_connector", None)) is None:
            raise StorageError(
                "This aiosqlite connection is not open, and does not show which file it is for. "
                "Await it first, or use from_conn_string()."
            ) from None
        with closing(connect()) as twin:
            return _file_of(twin)


def _can_share(connection: sqlite3.Connection) -> bool:
    """Whether worker threads can run their own transactions on this connection."""
    if getattr(connection, "autocommit", None) is False:  # It is always inside a transaction.
        return False
    try:
        _in_another_thread(lambda: connection.cursor().close())
    except sqlite3.ProgrammingError:
        return False
    return True


def _in_another_thread(call: Callable[[], T]) -> T:
    results: list[T] = []
    errors: list[Exception] = []

    def run() -> None:
        try:
            results.append(call())
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=run, name="forkpoint-sqlite-probe")
    thread.start()
    thread.join()
    if errors:
        raise errors[0]
    return results[0]
