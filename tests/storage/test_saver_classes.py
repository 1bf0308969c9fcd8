"""The public savers: how they open, what they refuse, and what they import."""

import asyncio
import sqlite3
import subprocess
import sys
from contextlib import closing

import aiosqlite
import pytest
from psycopg_pool import AsyncConnectionPool

from forkpoint.checkpoint.memory import InMemorySaver, MemorySaver
from forkpoint.checkpoint.postgres import PostgresSaver
from forkpoint.checkpoint.postgres.aio import AsyncPostgresSaver
from forkpoint.checkpoint.sqlite import SqliteSaver
from forkpoint.checkpoint.sqlite.aio import AsyncSqliteSaver
from forkpoint.errors import StorageError
from forkpoint.storage.backends.open_store import open_store
from support.servers import sql
from support.stores import got, put


@pytest.fixture(params=["sqlite", "postgres"])
def kind(request, tmp_path):
    if request.param == "sqlite":
        return SqliteSaver, AsyncSqliteSaver, tmp_path / "threads.db"
    return PostgresSaver, AsyncPostgresSaver, request.getfixturevalue("postgres_url")


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)


def test_with_closes_the_saver_and_open_store_finds_its_threads(kind):
    sync_class, _, where = kind
    with sync_class.from_conn_string(where) as saver:
        saver.setup()
        put(saver.store, "t", b"x")
    with pytest.raises(StorageError, match="is closed"):
        got(saver.store, "t")
    with closing(open_store(where, read_only=True)) as store:
        assert got(store, "t") == [b"x"]


def test_async_with_awaits_setup_and_closes(kind):
    _, async_class, where = kind

    async def main():
        async with async_class.from_conn_string(where) as saver:
            await saver.setup()
            assert type(saver) is async_class
        return saver

    with pytest.raises(StorageError, match="is closed"):
        asyncio.run(main()).store.thread("t")


def test_small_deletions_add_up_before_a_big_database_is_rewritten(kind):
    sync_class, _, where = kind
    size = "SELECT pg_total_relation_size('forkpoint_records')"

    def on_disk():
        if sync_class is PostgresSaver:
            return sql(where, size)[0][0]
        return where.stat().st_size

    with sync_class.from_conn_string(where) as saver:
        for n in range(30):
            put(saver.store, f"t{n}", bytes(100_000))
        saver.store.reclaim()
        full = on_disk()
        saver.delete_thread("t0")
        assert on_disk() == full
        for n in range(1, 5):
            saver.delete_thread(f"t{n}")
        assert on_disk() < 0.92 * full


def test_langgraphs_harmless_arguments_are_accepted_without_connecting():
    assert MemorySaver is InMemorySaver
    assert not InMemorySaver(serde=None).store.shared
    saver = PostgresSaver.from_conn_string("postgresql://127.0.0.1/unused", pipeline=False)
    assert saver.store.connections > 1


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: InMemorySaver(serde=object()), "serde"),
        (lambda: InMemorySaver(factory=dict), "factory"),
        (lambda: SqliteSaver(":memory:", serde=object()), "serde"),
        (lambda: PostgresSaver("", object()), "pipe"),
        (lambda: AsyncPostgresSaver.from_conn_string("", serde=object()), "serde"),
    ],
)
def test_unsupported_arguments_are_refused_by_name(make, name):
    with pytest.raises(TypeError, match=f"does not support {name}="):
        make()


@pytest.mark.parametrize("saver_class", [SqliteSaver, PostgresSaver])
def test_something_that_is_no_connection_is_refused(saver_class):
    with pytest.raises(TypeError, match=r"needs a .* not NoneType"):
        saver_class(None)


def test_the_local_savers_import_nothing_heavy():
    done = python(
        "import sys, forkpoint.checkpoint.memory, forkpoint.checkpoint.sqlite.aio\n"
        "print({'asyncio', 'psycopg', 'aiosqlite', 'pydantic', 'numpy'} & set(sys.modules))"
    )
    assert done.stdout == "set()\n", done.stderr


def test_postgres_without_psycopg_names_the_extra():
    done = python("import sys; sys.modules['psycopg'] = None; import forkpoint.checkpoint.postgres")
    assert "pip install 'forkpoint[postgres]'" in done.stderr


def test_an_old_sqlite_is_named(monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 22, 0))
    with pytest.raises(StorageError, match=r"needs 3\.24"):
        SqliteSaver.from_conn_string(":memory:")


def test_an_unopened_aiosqlite_connection_that_hides_its_file_is_refused():
    connection = aiosqlite.connect(":memory:")
    del connection._connector
    with pytest.raises(StorageError, match="Await it first"):
        SqliteSaver(connection)


def test_a_pool_that_hides_its_loop_is_refused(postgres_url):
    pool = AsyncConnectionPool(postgres_url, open=False)
    del pool._workers
    with pytest.raises(StorageError, match="which event loop"):
        PostgresSaver(pool).setup()
