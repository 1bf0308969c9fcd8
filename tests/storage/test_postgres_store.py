"""PostgreSQL: set-up, schemas, roles, secrets, space, and connections that users bring."""

import asyncio
import logging
import os
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest
from psycopg_pool import AsyncConnectionPool, ConnectionPool

from forkpoint.checkpoint.postgres import PostgresSaver
from forkpoint.errors import FormatVersionError, StorageError
from forkpoint.storage.backends.open_store import open_store
from forkpoint.storage.backends.postgres import connections
from forkpoint.storage.backends.postgres.store import PostgresStore
from forkpoint.storage.contract import Commit, Record, ThreadQuery
from support.servers import free_port, sql
from support.stores import fork, got, put, race, remove

SCHEMAS = "SELECT schemaname FROM pg_tables WHERE tablename = 'forkpoint_threads'"
OTHERS = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"


@pytest.fixture
def store(postgres_url):
    with closing(PostgresStore(postgres_url)) as store:
        yield store


def test_reading_creates_nothing_and_read_only_never_writes(store, postgres_url):
    with closing(open_store(postgres_url, read_only=True)) as reader:
        assert (reader.threads(ThreadQuery()), got(store, "t")) == ([], [])
        with pytest.raises(StorageError, match="opened read-only"):
            put(reader, "t")
        assert sql(postgres_url, SCHEMAS) == []
        put(store, "t", b"x")
        assert got(reader, "t") == [b"x"]


def test_a_newer_format_is_refused_untouched(store, postgres_url):
    sql(postgres_url, "CREATE TABLE forkpoint_format AS SELECT 99 AS version")
    for call in (store.setup, lambda: got(store, "t"), lambda: put(store, "t")):
        with pytest.raises(FormatVersionError, match="version 99"):
            call()
    assert sql(postgres_url, SCHEMAS) == []


def test_a_call_after_close_is_an_error(store):
    put(store, "t")
    store.close()
    with pytest.raises(StorageError, match="is closed"):
        got(store, "t")


@pytest.mark.parametrize("schema", [None, "fresh"])
def test_many_processes_set_up_at_once(postgres_url, schema):
    assert race(lambda n: put(PostgresStore(postgres_url, schema=schema), f"t{n}"), 8)
    assert sql(postgres_url, f"SELECT count(*) FROM {schema or 'public'}.forkpoint_threads") == [
        (8,)
    ]


def test_a_schema_may_have_any_name_and_keeps_its_threads_apart(store, postgres_url):
    name = 'Odd "name"; $$ :x {y} %s'
    with closing(PostgresStore(postgres_url, schema=name)) as other:
        put(other, "t", b"x")
        other.reclaim()
        assert (got(other, "t"), got(store, "t")) == ([b"x"], [])
    assert sql(postgres_url, SCHEMAS) == [(name,)]


def test_the_search_path_chooses_the_schema(postgres_url):
    with closing(PostgresStore(f"{postgres_url}?options=-csearch_path%3Dapp")) as store:
        assert got(store, "t") == []
        with pytest.raises(StorageError, match="names no schema that exists"):
            put(store, "t")
        sql(postgres_url, "CREATE SCHEMA app")
        put(store, "t")
    assert sql(postgres_url, SCHEMAS) == [("app",)]


def test_a_limited_role_is_told_what_to_do_and_then_works(store, postgres_url, caplog):
    sql(postgres_url, "CREATE ROLE limited LOGIN PASSWORD 'hunter2'")
    sql(postgres_url, "REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    with closing(PostgresStore(postgres_url.replace("postgres@", "limited:hunter2@"))) as limited:
        with pytest.raises(StorageError, match=r"cannot create.*setup\(\) once"):
            put(limited, "t")
        store.setup()
        with pytest.raises(StorageError, match="GRANT"):
            put(limited, "t")
        rights = "SELECT, INSERT, UPDATE, DELETE"
        sql(postgres_url, f"GRANT {rights} ON ALL TABLES IN SCHEMA public TO limited")
        put(limited, "t", b"x")
        put(limited, "u")
        remove(limited, "u")
        limited.reclaim()
        assert got(limited, "t") == [b"x"]
    assert "Only its owner can shrink" in caplog.text


def test_a_read_only_server_is_named(store, postgres_url):
    put(store, "t", b"x")
    url = f"{postgres_url}?options=-cdefault_transaction_read_only%3Don"
    with closing(PostgresStore(url)) as standby:
        assert got(standby, "t") == [b"x"]
        with pytest.raises(StorageError, match="is read-only"):
            put(standby, "u")


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("postgresql://stranger:{secret}@{server}/postgres", "password authentication failed"),
        ("postgresql://postgres:{secret}@{server}/missing", '"missing" does not exist'),
        ("postgresql://u:a@{secret}@{server}/postgres", "malformed"),
        ("postgresql://u:{secret}/a@{server}/postgres", "malformed"),
        ("postgresql://u:1/{secret}@{server}/postgres", "malformed"),
        ("postgresql://u:{secret}%zz@{server}/postgres", "malformed"),
        ("postgresql://u:{secret}@[::1/postgres", "malformed"),
        ("postgresql://{server}/postgres?password=a&{secret}", "malformed"),
        ("postgresql+psycopg://u:{secret}@{server}/postgres", "malformed"),
        ("postgres:/u:{secret}@{server}/postgres", "malformed"),
        ("host=127.0.0.1 password=a {secret}", "malformed"),
        ("postgrse://u:{secret}@{server}/postgres", "not by a URL"),
    ],
)
def test_a_bad_login_fails_once_and_shows_no_password(postgres_server, caplog, template, cause):
    caplog.set_level(logging.DEBUG)
    url = template.format(secret="hunter2", server=f"127.0.0.1:{postgres_server.port}")
    with pytest.raises(StorageError, match=cause) as caught:
        open_store(url).setup()
    assert caught.value.__context__ is None
    assert "hunter2" not in "".join(traceback.format_exception(caught.value)) + caplog.text
    assert caplog.text.count("connection attempt") <= 1


def test_an_absent_server_is_given_up_on():
    store = PostgresStore(f"postgresql://u:hunter2@127.0.0.1:{free_port()}/db", retry_seconds=0.1)
    with pytest.raises(StorageError, match="could not be reached") as caught:
        store.setup()
    assert "hunter2" not in f"{caught.value} {store!r}"


def test_reclaim_shrinks_the_table(store, postgres_url):
    put(store, "big", *[os.urandom(1000)] * 3000, os.urandom(1_000_000))
    put(store, "kept", b"x")
    remove(store, "big")
    store.reclaim()
    assert sql(postgres_url, "SELECT pg_total_relation_size('forkpoint_records') < 1e5") == [
        (True,)
    ]
    assert got(store, "kept") == [b"x"]


def test_reclaim_gives_way_to_a_long_reader(store, postgres_url):
    put(store, "t", b"x")
    with psycopg.connect(postgres_url) as reader:
        reader.execute("SELECT * FROM forkpoint_records")
        store.reclaim()
        assert got(store, "t") == [b"x"]


def test_old_receipts_are_swept(store, postgres_url):
    store.acquire("t", "a", 60)
    sql(postgres_url, "INSERT INTO forkpoint_receipts SELECT generate_series(1, 9), 0")
    sql(postgres_url, "SELECT forkpoint_delete(false, 64, 't', 'a')")
    assert sql(postgres_url, "SELECT receipt FROM forkpoint_receipts") == [(64,)]


def test_steps_do_not_grow_the_thread_indexes(store, postgres_url):
    store.acquire("t", "a", 60)
    size = "SELECT pg_indexes_size('forkpoint_threads')"
    before = sql(postgres_url, size)
    for number in range(1, 800):
        store.commit(Commit("t", "a", number, os.urandom(60)))
    assert sql(postgres_url, size) == before


def test_renew_and_commit_many_never_deadlock(store, postgres_url):
    names = [f"{start}{n}" for start in "bBa\xe9" for n in range(10)]
    for name in names:
        store.acquire(name, "a", 60)
    with closing(PostgresStore(postgres_url, retry_seconds=0)) as never_retries:
        leases = [(name, "a") for name in reversed(names)]
        with ThreadPoolExecutor(2) as pool:
            renewals = [pool.submit(never_retries.renew, leases, 60) for _ in range(200)]
            for number in range(1, 60):
                assert all(never_retries.commit_many([Commit(n, "a", number, b"") for n in names]))
        assert [renewal.result() for renewal in renewals] == [[]] * 200
        assert sql(postgres_url, f"SELECT count(*) > 2 {OTHERS}") == [(True,)]


def test_commit_many_is_one_transaction(store, postgres_url):
    names = [f"t{n}" for n in range(300)]
    for name in names:
        store.acquire(name, "a", 60)
    assert all(store.commit_many([Commit(name, "a", 1, b"") for name in names]))
    assert sql(postgres_url, "SELECT count(DISTINCT xmin::text) FROM forkpoint_threads") == [(1,)]


@pytest.mark.parametrize("open_source", [str, psycopg.connect, ConnectionPool])
def test_a_forked_child_has_its_own_connection(postgres_url, open_source):
    options = {"min_size": 1, "open": True} if open_source is ConnectionPool else {}
    source = open_source(postgres_url, **options)
    with closing(PostgresStore(source, retry_seconds=0)) as store:
        put(store, "parent")
        parents = set(sql(postgres_url, f"SELECT pid {OTHERS}"))

        def child():
            put(store, "child", b"x")
            assert set(sql(postgres_url, f"SELECT pid {OTHERS}")) - parents
            store.close()

        assert fork(child)()
        assert got(store, "child") == [b"x"]
    if open_source is not str:
        source.close()


def test_a_commit_is_durable_while_the_users_transaction_stays_open(postgres_url):
    sql(postgres_url, "CREATE SCHEMA app")
    with psycopg.connect(postgres_url) as connection, closing(PostgresStore(connection)) as store:
        connection.execute("SET search_path = app")
        connection.execute("CREATE TABLE mine ()")
        put(store, "t")
        assert sql(postgres_url, "SELECT thread_id FROM app.forkpoint_threads") == [("t",)]
        assert sql(postgres_url, "SELECT to_regclass('app.mine')") == [(None,)]
        assert connection.execute("SELECT * FROM mine").fetchall() == []


def test_the_users_dead_connection_is_replaced(postgres_url):
    sql(postgres_url, "CREATE SCHEMA app")
    with (
        closing(psycopg.connect(postgres_url, autocommit=True)) as connection,
        closing(PostgresStore(connection)) as store,
    ):
        connection.execute("SET search_path = app")
        put(store, "t", b"x")
        sql(postgres_url, f"SELECT pg_terminate_backend(pid) {OTHERS}")
        put(store, "u")
        assert got(store, "t") == [b"x"]


def test_the_users_connection_is_left_open_and_a_closed_one_is_named(postgres_url):
    with psycopg.connect(postgres_url) as connection:
        with closing(PostgresStore(connection)) as store:
            put(store, "t")
        assert (connection.closed, connection.autocommit) == (False, False)
        store = PostgresStore(connection)
    with pytest.raises(StorageError, match="connection was closed"):
        got(store, "t")


def test_a_pool_that_is_not_open_is_named(postgres_url):
    for pool in (ConnectionPool, AsyncConnectionPool):
        with pytest.raises(StorageError, match=r"pool.*open"):
            PostgresStore(pool(postgres_url, open=False)).setup()


def test_blocking_the_connections_loop_is_an_error_and_no_deadlock(postgres_url, monkeypatch):
    monkeypatch.setattr(connections, "LOOP_PATIENCE", 0.1)

    async def main():
        async with await psycopg.AsyncConnection.connect(postgres_url) as connection:
            store = PostgresStore(connection)
            with pytest.raises(StorageError, match="use the async methods"):
                store.thread("t")
            with ThreadPoolExecutor(1) as pool, pytest.raises(StorageError, match="is blocked"):
                pool.submit(store.thread, "t").result()
            monkeypatch.undo()
            assert await asyncio.to_thread(store.thread, "t") is None

    asyncio.run(main())


def test_postgres_gets_no_statement_past_its_size_limit(postgres_url, monkeypatch):
    monkeypatch.setattr("forkpoint.storage.backends.postgres.protocol.MOST_REQUEST_BYTES", 1000)
    monkeypatch.setattr("forkpoint.storage.backends.postgres.store._BYTES_PER_STATEMENT", 1000)
    commits = [Commit(id, id, 1, b"root", [Record(0, 0, bytes(400))]) for id in "cab"]
    with PostgresSaver.from_conn_string(postgres_url) as saver:
        for id in "ac":
            saver.store.acquire(id, id, 60)
        assert saver.store.commit_many(commits) == [True, True, False]
        with pytest.raises(StorageError, match="at most 1,000 bytes"):
            saver.store.commit(Commit("a", "a", 2, b"new", [Record(0, 1, bytes(2000))]))
        assert saver.store.thread("a").root == b"root"
