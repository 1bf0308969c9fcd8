"""Turns SQLite's errors into ones that name the cause and the way out."""

from __future__ import annotations

import os
import sqlite3

from forkpoint.storage.backends import errors
from forkpoint.storage.backends.sqlite.damage import InconsistentError
from forkpoint.storage.faults import DamagedRecordError, StorageError

FAILURES = (sqlite3.Error, UnicodeDecodeError)
"""Python raises the second when SQLite's message quotes damaged text."""

_LOCKED = (
    "is locked: another connection kept a transaction open for too long. "
    "End that transaction, or the process that holds it, then run again."
)
_ADVICE = {
    sqlite3.SQLITE_BUSY: _LOCKED,
    sqlite3.SQLITE_LOCKED: _LOCKED,
    sqlite3.SQLITE_FULL: "cannot grow: the disk is full. Free some space, then run again.",
    sqlite3.SQLITE_IOERR: (
        "could not be read or written: the disk is full, over a quota or failing. "
        "Free some space or check the disk, then run again."
    ),
    sqlite3.SQLITE_READONLY: (
        "is read-only. Make the file, its -wal and -shm files and its folder writable, "
        "then run again."
    ),
    sqlite3.SQLITE_NOTADB: (
        "is not a database: the file holds something else, or is encrypted. "
        "Check the path, or move that file away."
    ),
    sqlite3.SQLITE_TOOBIG: (
        "cannot hold a value this large. Keep it outside the state and store a reference to it."
    ),
}


def primary_code(error: Exception) -> int:
    """The result code without its extension; 0 for an error that Python's module raised itself."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def diagnose(error: Exception, name: str, path: str | None) -> StorageError:
    code, text = primary_code(error), str(error)
    if (
        code == sqlite3.SQLITE_CORRUPT
        or isinstance(error, InconsistentError | UnicodeDecodeError)
        or text.startswith("Could not decode")
    ):
        return DamagedRecordError(
            f"{name} is corrupt. Restore it from a backup, or salvage it with "
            "the .recover command of the sqlite3 program."
        )
    if code == sqlite3.SQLITE_CONSTRAINT and "UNIQUE" in text:
        return errors.written_twice()
    if code == sqlite3.SQLITE_CANTOPEN and path is not None:
        return StorageError(f"{name} cannot be opened: {_why_unopenable(path)}")
    if code in _ADVICE:
        return StorageError(f"{name} {_ADVICE[code]} (SQLite: {text})")
    if "same thread" in text:
        return StorageError(
            f"The connection to {name} is bound to another thread. "
            "Open it with check_same_thread=False, or use SqliteSaver.from_conn_string()."
        )
    if "closed database" in text:
        return StorageError(
            f"The connection to {name} was closed. Keep it open for as long as the saver "
            "is in use, or use SqliteSaver.from_conn_string()."
        )
    return StorageError(f"{name} failed: {text}")


def _why_unopenable(path: str) -> str:
    folder = os.path.dirname(path)
    if os.path.isdir(path):
        return "it is a folder. Give the path of a file."
    if not os.path.isdir(folder):
        return f"the folder {folder!r} does not exist. Create it, or correct the path."
    return (
        "the file or its folder is read-only or unreadable, or too many files are open. "
        "Check their permissions and the limit on open files."
    )
