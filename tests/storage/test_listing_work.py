"""Listing by prefix costs in proportion to the threads."""

import sqlite3
import sys
from contextlib import closing
from itertools import count

import psycopg
import pytest

from forkpoint.checkpoint.base import BaseCheckpointSaver
from forkpoint.storage.backends import sql
from forkpoint.storage.backends.memory import MemoryStore
from forkpoint.storage.backends.postgres.store import PostgresStore
from forkpoint.storage.backends.sqlite.store import SqliteStore
from forkpoint.storage.contract import Commit, Summary

# Every other thread has another prefix, and a status that no thread with ours has.
FILL = """WITH RECURSIVE numbers (n) AS (SELECT {} UNION ALL SELECT n + 1 FROM numbers WHERE n < {})
INSERT INTO forkpoint_threads (thread_id, status, updated_at, expires_at, number, root)
SELECT CASE n % 2 WHEN 0 THEN 'ours-' ELSE 'other-' END || n,
    CASE n % 2 WHEN 0 THEN 'done' ELSE 'failed' END, n, 0, 0, {} FROM numbers"""
SIZES = [(1, 2000), (2001, 8000)]


@pytest.fixture(autouse=True)
def few_are_sorted(monkeypatch):
    monkeypatch.setattr(sql, "_MOST_SORTED", 200)


def list_ours(store, size):
    names = [info.thread_id for info in BaseCheckpointSaver(store).list_threads(prefix="ours-")]
    assert names == [f"ours-{n}" for n in range(size, 0, -2)]


def test_on_sqlite():
    work = []
    with closing(sqlite3.connect(":memory:")) as connection:
        store = SqliteStore(connection)
        store.setup()
        for first, last in SIZES:
            connection.executescript(FILL.format(first, last, "x'00'"))
            steps = count()
            connection.set_progress_handler(lambda steps=steps: next(steps) < 0, 100)
            list_ours(store, last)
            work.append(next(steps))
    assert work[1] < 5 * work[0]


def test_on_postgres(postgres_url):
    work, plans = [], []
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        store = PostgresStore(connection)
        store.setup()
        connection.add_notice_handler(lambda notice: plans.append(notice.message_primary))
        connection.execute("LOAD 'auto_explain'")
        for setting in ("min_duration = 0", "analyze = on", "buffers = on", "level = notice"):
            connection.execute(f"SET auto_explain.log_{setting}")
        connection.execute("SET auto_explain.log_format = json")
        for first, last in SIZES:
            connection.execute(FILL.format(first, last, "''") + "; ANALYZE forkpoint_threads")
            plans.clear()
            list_ours(store, last)
            rows = [line for plan in plans for line in plan.splitlines() if is_row_count(line)]
            work.append(sum(float(line.split(":")[1].strip(" ,")) for line in rows))
    assert 0 < work[1] < 5 * work[0]


def is_row_count(line):
    return line.strip().startswith(('"Actual Rows"', '"Rows Removed by Filter"'))


def test_in_memory():
    work, store = [], MemoryStore()
    for first, last in SIZES:
        for n in range(first, last + 1):
            name = f"other-{n}" if n % 2 else f"ours-{n}"
            store.acquire(name, "a", 60)
            store.commit(Commit(name, "a", 1, b"", summary=Summary("done"), release=True))
        calls = count()
        sys.setprofile(lambda *_, calls=calls: next(calls))
        try:
            found = list(BaseCheckpointSaver(store).list_threads(prefix="ours-"))
        finally:
            sys.setprofile(None)
        assert len(found) == last // 2
        work.append(next(calls))
    assert work[1] < 5 * work[0]
