"""Ctrl-C at each call and return inside a store leaves it usable, and no change half made."""

import asyncio
import sqlite3
import sys
import threading
from contextlib import ExitStack, closing
from itertools import count

import psycopg
import pytest
from psycopg.pq import TransactionStatus
from psycopg_pool import AsyncConnectionPool, ConnectionPool

from forkpoint.storage.backends.memory import MemoryStore
from forkpoint.storage.backends.postgres.store import PostgresStore
from forkpoint.storage.backends.sqlite.store import SqliteStore
from forkpoint.storage.contract import Commit, Record, Span, Summary, ThreadQuery

# An interrupt can drop a connection that is being opened, or land in a finalizer.
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings(
        "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
    ),
]

OLD = [Record(0, 1, b"a"), Record(0, 5, b"b"), Record(1, 1, b"c")]
NEW = [Record(0, 3, b"d"), Record(0, 9, b"e"), Record(2, 0, b"f")]
BEFORE = (b"old", "done", "a", OLD, True)
COMMITTED = (b"new", "paused", None, sorted(OLD[:2] + NEW), True)


def change(name):
    return Commit(name, "a", 2, b"new", NEW, Summary("paused"), [Span(1)], release=True)


CALLS = {
    "acquire": (lambda s, t: s.acquire(t, "b", 60, "a"), (b"old", "done", "b", OLD, True)),
    "renew": (lambda s, t: s.renew([(t, "a")], 60), BEFORE),
    "commit": (lambda s, t: s.commit(change(t)), COMMITTED),
    "commit_many": (lambda s, t: s.commit_many([change(t), change("missing")]), COMMITTED),
    "delete": (lambda s, t: s.delete(t, "a"), (None, None, None, [], False)),
    "read": (lambda s, t: s.read(t, [Span(0, limit=1)]), BEFORE),
    "lanes": (lambda s, t: s.lanes(t), BEFORE),
    "thread": (lambda s, t: s.thread(t), BEFORE),
    "threads": (lambda s, t: s.threads(ThreadQuery(limit=1)), BEFORE),
    "reclaim": (lambda s, t: s.reclaim(), BEFORE),
}


def interrupted(point, call, *arguments):
    """The interrupt, whose traceback keeps all that it dropped; None if `call` ended before it."""
    events, interrupt = count(), KeyboardInterrupt()

    def profile(frame, event, argument):
        if event in ("call", "return", "c_return") and next(events) == point:
            raise interrupt

    try:
        sys.setprofile(profile)
        call(*arguments)
    except KeyboardInterrupt:
        return interrupt
    finally:
        sys.setprofile(None)
    return interrupt if next(events) > point else None


def state(store, name):
    records = [record for lane in store.read(name, [Span(0), Span(1), Span(2)]) for record in lane]
    listed = bool(store.threads(ThreadQuery(prefix=name)))
    if row := store.thread(name):
        return row.root, row.summary.status, row.lease, records, listed
    return None, None, None, records, listed


def open_async_pool(url, stack):
    loop = stack.enter_context(closing(asyncio.new_event_loop()))
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    stack.callback(thread.join)
    stack.callback(loop.call_soon_threadsafe, loop.stop)
    pool = AsyncConnectionPool(url, min_size=1, open=False)
    asyncio.run_coroutine_threadsafe(pool.open(), loop).result()
    stack.callback(lambda: asyncio.run_coroutine_threadsafe(pool.close(), loop).result())
    return pool


ON_POSTGRES = [
    pytest.param(kind, marks=pytest.mark.postgres)
    for kind in ("url", "psycopg", "pool", "async pool")
]


@pytest.fixture(params=["memory", "file", "sqlite3", *ON_POSTGRES])
def opened(request, tmp_path):
    """A store with one connection, and a test that the user's connection or pool is free."""
    kind, is_free = request.param, lambda: True
    with ExitStack() as stack:
        if kind == "memory":
            store = MemoryStore()
        elif kind == "file":
            store = SqliteStore(tmp_path / "db", busy_timeout=1)
        elif kind == "sqlite3":
            own = sqlite3.connect(tmp_path / "db", check_same_thread=False)
            stack.callback(own.close)
            own.execute("PRAGMA secure_delete = OFF").fetchall()
            store = SqliteStore(own)

            def is_free():
                setting = own.execute("PRAGMA secure_delete").fetchall()
                return not own.in_transaction and setting == [(0,)]
        else:
            source = request.getfixturevalue("postgres_url")
            if kind == "psycopg":
                source = stack.enter_context(psycopg.connect(source))

                def is_free():
                    status = source.info.transaction_status
                    return status == TransactionStatus.IDLE and not source.lock.locked()
            elif kind == "pool":
                source = stack.enter_context(ConnectionPool(source, min_size=1))
            elif kind == "async pool":
                source = open_async_pool(source, stack)
            store = PostgresStore(source, pool_size=1, retry_seconds=0)
        yield stack.enter_context(closing(store)), is_free


@pytest.mark.parametrize("method", CALLS)
def test_an_interrupted_call_is_whole_or_absent_and_the_next_one_works(opened, method):
    (store, is_free), (call, after) = opened, CALLS[method]
    name = None
    for point in count():
        if name is None:
            name = f"t{point}."
            store.acquire(name, "a", 60)
            assert store.commit(Commit(name, "a", 1, b"old", OLD, Summary("done")))
        interrupt = interrupted(point, call, store, name)
        assert is_free(), point
        # The store has one connection to write on, so this also waits for a statement in flight.
        store.renew([(name, "a")], 60)
        found = state(store, name)
        if interrupt is None:
            break
        assert found in (BEFORE, after), point
        name = name if found == BEFORE else None
    assert point > 1
    assert found == after


def test_an_interrupted_first_write_leaves_a_file_that_works(tmp_path):
    for point in count():
        with closing(SqliteStore(tmp_path / f"{point}.db", busy_timeout=1)) as store:
            interrupt = interrupted(point, store.acquire, "t", "a", 60)
            assert store.acquire("t", "a", 60).lease == "a"
        if interrupt is None:
            break
    assert point > 1
