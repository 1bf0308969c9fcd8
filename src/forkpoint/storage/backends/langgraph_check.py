"""Detect a thread that is only in LangGraph's tables, so that it is not treated as new."""

from __future__ import annotations

from forkpoint.errors import UnimportedThreadError
from forkpoint.storage.contract import ThreadStore
from forkpoint.storage.records import digest

_COLUMNS = """('thread_id', 'checkpoint_ns', 'checkpoint_id', 'parent_checkpoint_id', 'type',
    'checkpoint', 'metadata')"""

# Each gives one true or false. An application may have a table of its own called checkpoints.
SQLITE_PROBE = f"""SELECT
(SELECT count(*) FROM pragma_table_info('checkpoints') WHERE name IN {_COLUMNS}) = 7
AND EXISTS (SELECT 1 FROM pragma_table_info('writes') WHERE name = 'task_id')"""
POSTGRES_PROBE = f"""SELECT count(*) = 7
AND to_regclass('checkpoint_writes') IS NOT NULL AND to_regclass('checkpoint_blobs') IS NOT NULL
FROM pg_attribute WHERE attrelid = to_regclass('checkpoints') AND attname IN {_COLUMNS}
AND has_table_privilege(attrelid, 'SELECT')"""

HAS_THREAD = "SELECT 1 FROM checkpoints WHERE thread_id = :thread_id LIMIT 1"
RECHECK_SECONDS = 60.0
"""How long the absence of the tables is trusted."""


def note_imported(store: ThreadStore, thread_id: str) -> None:
    """Leave a trace that outlives the thread, so that deleting it does not bring the old one back.

    It is a thread row with no root, which nothing lists, named by a hash of the id.
    """
    store.acquire(_trace(thread_id), "import", 1)


def was_imported(store: ThreadStore, thread_id: str) -> bool:
    return store.thread(_trace(thread_id)) is not None


def _trace(thread_id: str) -> str:
    return f"\x1fimported {digest(thread_id, 16).hex()}"


def refusal(thread_id: str, database: str, argument: str) -> UnimportedThreadError:
    return UnimportedThreadError(
        f"Thread {thread_id!r} is in LangGraph's tables in {database}, and has not been imported. "
        f"Bring it along with: forkpoint import {argument} --db {argument}"
    )
