"""Chooses the handle for what a user passed: a path, or a sqlite3 or aiosqlite connection."""

from __future__ import annotations

import os
import re
import sqlite3
import threading
from collections.abc import Callable
from contextlib import closing
from typing import Any, TypeVar

from forkpoint.errors import StorageError
from forkpoint.storage.backends.sqlite.connections import ConnectionHandle, FileHandle, Handle
from forkpoint.storage.backends.sqlite.errors import diagnose

T = TypeVar("T")

_FILES = "PRAGMA database_list"
_OLDEST = (3, 24)  # The first with ON CONFLICT DO UPDATE. Python accepts far older ones.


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
