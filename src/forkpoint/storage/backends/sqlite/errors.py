"""Turns SQLite's errors into ones that name the cause and the way out."""

from __future__ import annotations

import os
import sqlite3
from sqlite3 import Cursor, DatabaseError

from forkpoint.errors import DamagedRecordError, StorageError
from forkpoint.storage.backends import errors
from forkpoint.storage.contract import Record, Span
from forkpoint.storage.framing import new_tuple

_THREADS = "forkpoint_threads"

# The id and the name come from the index, and all else from the row that it points to.
_FIND = f"""SELECT entry.id, +own.thread_id IS :thread_id
FROM {_THREADS} entry LEFT JOIN {_THREADS} own ON own.id = entry.id
WHERE entry.thread_id = :thread_id"""

# A search that a damaged entry misled ends beside that entry. A page that hides its last
# cells leaves the newest row without an entry, or records without a row.
_IS_ABSENT = f"""SELECT NOT EXISTS (
    SELECT 1 FROM (
        SELECT * FROM (SELECT id, thread_id FROM {_THREADS} WHERE thread_id < :thread_id
                       ORDER BY thread_id DESC LIMIT 1)
        UNION ALL
        SELECT * FROM (SELECT id, thread_id FROM {_THREADS} WHERE thread_id >= :thread_id
                       ORDER BY thread_id LIMIT 1)
    ) entry LEFT JOIN {_THREADS} own ON own.id = entry.id
    WHERE entry.thread_id IS NOT own.thread_id OR entry.thread_id IS :thread_id
) AND NOT EXISTS (
    SELECT 1 FROM (SELECT id, thread_id FROM {_THREADS} ORDER BY id DESC LIMIT 1) own
    WHERE own.id IS NOT (SELECT id FROM {_THREADS} WHERE thread_id = own.thread_id)
) AND coalesce((SELECT max(thread) FROM forkpoint_records), 0)
    <= coalesce((SELECT max(id) FROM {_THREADS}), 0)"""

# Each entry of the index, and whether the row that it points to has the same address.
_ENTRIES = """SELECT entry.thread, entry.lane, entry.pos,
    +own.thread = entry.thread AND +own.lane = entry.lane AND +own.pos = entry.pos, {}
FROM forkpoint_records entry LEFT JOIN forkpoint_records own ON own.rowid = entry.rowid
WHERE (entry.thread, entry.lane, entry.pos) {} (?1, ?2, ?3)
ORDER BY entry.thread {order}, entry.lane {order}, entry.pos {order} LIMIT {}"""
_DATA = """CASE WHEN entry.thread = ?1 AND entry.lane = ?2 AND entry.pos >= ?4
    THEN CAST(own.data AS BLOB) END"""
_DOWN_FROM = _ENTRIES.format(_DATA, "<=", "?5", order="DESC")
_UP_FROM = _ENTRIES.format("NULL", ">=", "?4", order="ASC")
# Unlike a comparison of whole addresses, this counts an entry that has a NULL in it.
_COUNT = """SELECT count(*) FROM forkpoint_records
WHERE thread = ? AND lane = ? AND pos BETWEEN ? AND ?"""


class InconsistentError(DatabaseError):
    """The file contradicts itself."""


def require(sound: object) -> None:
    if not sound:
        raise InconsistentError


def thread_key(cursor: Cursor, thread_id: str) -> int | None:
    """The id of a thread's row. A damaged thread must pass neither for a new one nor another."""
    values = {"thread_id": thread_id}
    for key, sound in cursor.execute(_FIND, values).fetchall():
        require(sound and type(key) is int)
        return int(key)
    require(cursor.execute(_IS_ABSENT, values).fetchall()[0][0])
    return None


def records_in(cursor: Cursor, key: int, span: Span) -> list[Record]:
    """Walks the span both ways and one entry beyond, to meet any whose address was damaged.

    SQLite skips an entry that has become too high on the way down, and too low on the way up.
    """
    lane, first, last, limit = span
    found: list[Record] = []
    highest = last
    cursor.execute(_DOWN_FROM, (key, lane, last, first, -1 if limit is None else limit))
    for thread, in_lane, position, sound, data in cursor:
        require(sound and type(thread) is type(in_lane) is type(position) is int)
        require((thread, in_lane, position) <= (key, lane, highest))
        if (thread, in_lane, position) < (key, lane, first):
            break
        require(data is not None)
        found.append(new_tuple(Record, (lane, position, data)))
        highest = position - 1
    found.reverse()
    lowest = found[0].position if found and len(found) == limit else first
    if limit != 0 and len(found) <= last - lowest:  # Otherwise there is no gap to hide one in.
        rows = cursor.execute(_UP_FROM, (key, lane, lowest, len(found) + 1)).fetchall()
        require(all(row[3] for row in rows))
        inside = [row[2] for row in rows if row[:2] == (key, lane) and row[2] <= last]
        require(inside == [record.position for record in found])
        require(cursor.execute(_COUNT, (key, lane, lowest, last)).fetchall()[0][0] == len(found))
    return found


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
