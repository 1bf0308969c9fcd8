"""The contract suite, on every store and every kind of connection."""

import asyncio
import sqlite3
import threading
from contextlib import closing, contextmanager
from itertools import count

import psycopg
import pytest
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool, ConnectionPool

from forkpoint.errors import StorageError
from forkpoint.storage.backends.memory import MemoryStore
from forkpoint.storage.backends.postgres.store import PostgresStore
from forkpoint.storage.backends.sqlite.store import SqliteStore
from forkpoint.storage.contract import Commit, Record, Span, ThreadQuery
from forkpoint.testing import StoreContract

schemas = (f"contract_{n}" for n in count())


class ShippedStore(StoreContract):
    """What forkpoint's own stores promise beyond the contract."""

    def test_a_repeated_commit_never_rolls_the_root_back(self, store):
        store.acquire("t", "a", 60)
        first = Commit("t", "a", 1, b"1", [Record(0, 1, b"x")])
        store.commit(first)
        store.commit(Commit("t", "a", 2, b"2"))
        store.acquire("t", "b", 60)
        store.acquire("t", "a", 60)
        assert store.commit(first) is True
        assert store.thread("t").root == b"2"

    def test_writing_an_address_twice_is_refused_whole(self, store):
        store.acquire("t", "a", 60)
        kept = [Record(0, 1, b"x"), Record(1, 1, b"y")]
        store.commit(Commit("t", "a", 1, b"1", kept))
        with pytest.raises(StorageError, match="already holds a record"):
            store.commit(Commit("t", "a", 2, b"2", [Record(2, 0, b""), kept[0]], erase=[Span(1)]))
        assert store.thread("t").root == b"1"
        assert store.read("t", [Span(0), Span(1), Span(2)]) == [kept[:1], kept[1:], []]

    def test_a_prefix_that_no_id_can_have_matches_nothing(self, store):
        store.acquire("t", "a", 60)
        store.commit(Commit("t", "a", 1, b""))
        assert store.threads(ThreadQuery(prefix="t\0")) == []
        assert store.threads(ThreadQuery(prefix="\ud800")) == []


class TestMemory(ShippedStore):
    @pytest.fixture
    def store(self):
        return MemoryStore()


class TestSqlite(ShippedStore):
    @pytest.fixture(params=["file", ":memory:"])
    def store(self, request, tmp_path):
        path = tmp_path / "odd ?#%41.db" if request.param == "file" else request.param
        with closing(SqliteStore(path)) as store:
            yield store


class TestSqliteConnection(ShippedStore):
    @pytest.fixture
    def store(self, tmp_path):
        with closing(sqlite3.connect(tmp_path / "app.db", check_same_thread=False)) as connection:
            connection.row_factory = lambda cursor, row: {"row": row}
            connection.text_factory = bytes
            yield SqliteStore(connection)


@contextmanager
def background_loop():
    """Yields a function that runs a coroutine on a loop in another thread."""
    with closing(asyncio.new_event_loop()) as loop:
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        try:
            yield lambda work: asyncio.run_coroutine_threadsafe(work, loop).result()
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()


@pytest.fixture(scope="module")
def url(postgres_server):
    """One database, where each test takes a schema. Its collation is not bytewise."""
    options = ""
    with psycopg.connect(postgres_server.url) as connection:
        icu = connection.execute("SELECT 1 FROM pg_collation WHERE collprovider = 'i'").fetchone()
        if icu and connection.info.server_version >= 150000:
            options = "TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'en'"
    return postgres_server.new_database(options)


class TestPostgres(ShippedStore):
    @pytest.fixture
    def store(self, url):
        with closing(PostgresStore(url, schema=next(schemas))) as store:
            yield store


class TestPgBouncer(ShippedStore):
    @pytest.fixture
    def store(self, url, pgbouncer):
        with closing(PostgresStore(pgbouncer.url_for(url), schema=next(schemas))) as store:
            yield store


class TestPostgresConnection(ShippedStore):
    @pytest.fixture
    def store(self, url):
        with psycopg.connect(url, row_factory=dict_row, prepare_threshold=0) as connection:
            yield PostgresStore(connection, schema=next(schemas))


class TestPostgresPool(ShippedStore):
    @pytest.fixture
    def store(self, url):
        kwargs = {"autocommit": True, "options": "-c default_transaction_isolation=serializable"}
        with ConnectionPool(url, min_size=2, kwargs=kwargs) as pool:
            yield PostgresStore(pool, schema=next(schemas))


class TestPostgresAsync(ShippedStore):
    @pytest.fixture(params=["connection", "pool"])
    def store(self, request, url):
        async def connect():
            if request.param == "connection":
                source = await psycopg.AsyncConnection.connect(url, row_factory=dict_row)
            else:
                source = AsyncConnectionPool(url, min_size=2, open=False)
                await source.open()
            return source, PostgresStore(source, schema=next(schemas))

        with background_loop() as run:
            source, store = run(connect())
            yield store
            run(source.close())
