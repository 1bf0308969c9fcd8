"""Inspect a SQLite database's files without dropping locks or creating files."""

from __future__ import annotations

import os
import sqlite3
from contextlib import closing

from forkpoint.storage.backends.sqlite.errors import primary_code

_SMALLEST_DATABASE = 512  # Bytes.


def uri(path: str, options: str) -> str:
    escaped = path.replace("%", "%25").replace("?", "%3f").replace("#", "%23")
    return f"file:{escaped}?{options}"


def belongs_to_database(path: str) -> bool:
    """Whether a file is a SQLite database, or one of the files that SQLite keeps beside it.

    Ask before opening a file that a user named. Closing any descriptor of a file drops all of this
    process's POSIX locks on it, and only SQLite knows to put that off while it holds some.
    """
    path = os.path.realpath(path)
    stem, _, suffix = path.rpartition("-")
    # In this order, since SQLite would not spare the locks of a -shm file opened as a database.
    return (suffix in ("wal", "shm", "journal") and _is_database(stem)) or _is_database(path)


def _is_database(path: str) -> bool:
    if not os.path.isfile(path) or os.path.getsize(path) < _SMALLEST_DATABASE:
        return False
    try:
        with closing(sqlite3.connect(uri(path, "mode=ro&immutable=1"), uri=True)) as connection:
            connection.execute("PRAGMA schema_version").fetchall()
    except sqlite3.Error as error:
        return primary_code(error) == sqlite3.SQLITE_CORRUPT
    return True


def is_visitor(path: str) -> bool:
    """Whether this process cannot make a -wal file, or would make one that locks out the owner."""
    if not hasattr(os, "geteuid"):
        return not os.access(path, os.W_OK) and os.path.exists(path)
    try:
        owner = os.stat(path).st_uid
    except OSError:
        return False  # Opening the file will explain it.
    effective = os.access in os.supports_effective_ids
    # SQLite gives the files that root makes to the database's owner.
    return os.geteuid() not in (0, owner) or not all(
        os.access(each, os.W_OK, effective_ids=effective) for each in (path, os.path.dirname(path))
    )


def resting_state(path: str) -> tuple[int, ...] | None:
    """Equal twice only if nobody wrote in between. None while the file is not all there is."""
    if os.path.exists(f"{path}-wal") or os.path.exists(f"{path}-journal"):
        return None
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
