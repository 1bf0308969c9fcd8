"""The tables, as one list of migrations for both databases.

A {word} is filled in by the dialect. `{schema}` is empty or ends with a dot.
"""

from __future__ import annotations

from typing import NamedTuple

from forkpoint.storage.backends import routines


class Migration(NamedTuple):
    """What takes a database from one format version to the next. Never edit a released one."""

    statements: tuple[str, ...]
    postgres_only: tuple[str, ...] = ()


FORMAT_TABLE = "CREATE TABLE IF NOT EXISTS {schema}forkpoint_format (version INTEGER PRIMARY KEY)"
STORED_VERSION = "SELECT coalesce(max(version), 0) FROM {schema}forkpoint_format"
NOTE_VERSION = "INSERT INTO {schema}forkpoint_format (version) VALUES ({version})"

# `number` is the holder's last commit. `ousted` is "<number> <lease>" of the last holder that
# lost the lease without releasing it, which may still ask whether that commit arrived.
_THREADS = """CREATE TABLE {schema}forkpoint_threads (
    id {key},
    updated_at {real} NOT NULL,
    expires_at {real} NOT NULL,
    number BIGINT NOT NULL,
    thread_id TEXT {bytewise} NOT NULL UNIQUE,
    status TEXT NOT NULL,
    lease TEXT,
    ousted TEXT,
    node TEXT,
    error TEXT,
    root {bytes}
)"""

# It covers no column that an ordinary step changes, so such a step touches no thread index.
_LISTING = "CREATE INDEX forkpoint_listing ON {schema}forkpoint_threads (status, updated_at)"

# In SQLite this keeps its rowid: WITHOUT ROWID spills 1 kB rows into mostly empty overflow pages.
_RECORDS = """CREATE TABLE {schema}forkpoint_records (
    thread BIGINT NOT NULL,
    lane BIGINT NOT NULL,
    pos BIGINT NOT NULL,
    data {bytes} NOT NULL,
    CONSTRAINT forkpoint_address PRIMARY KEY (thread, lane, pos)
)"""

MIGRATIONS = (
    Migration((_THREADS, _LISTING, _RECORDS), routines.VERSION_1),
    Migration(()),  # Records gain fields that a format 1 reader would take for damage.
)

FORMAT_VERSION = len(MIGRATIONS)
