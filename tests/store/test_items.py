"""Storing, finding and expiring items, on every kind of store."""

import asyncio
import gc
import gzip
import multiprocessing
import os
import shutil
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import aiosqlite
import psycopg
import pytest
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool

from forkpoint.errors import (
    DamagedRecordError,
    EncryptionKeyError,
    StorageError,
    StoredClassError,
    UnstorableValueError,
)
from forkpoint.storage.backends.open_store import open_store as open_threads
from forkpoint.storage.encryption import Keys
from forkpoint.store.base import GetOp, InvalidNamespaceError, PutOp, SearchOp
from forkpoint.store.memory import InMemoryStore
from forkpoint.store.postgres import AsyncPostgresStore, PostgresStore
from forkpoint.store.sqlite import AsyncSqliteStore, SqliteStore
from formats.stored_app import one_of_each
from support.durability import open_at
from support.items import is_url, keys, run_sql, store_at
from support.servers import sql

ADA = ("users", "ada")
KEY, OTHER_KEY = b"k" * 32, b"o" * 32


def test_values_come_back_exactly_and_apart_from_the_callers(store):
    value = {"all": one_of_each(), "list": [1], 7: "a key that is no string"}
    store.put(ADA, "k", value)
    expected = ascii(value)
    value["list"].append(2)
    store.get(ADA, "k").value["list"].append(3)
    assert ascii(store.get(ADA, "k").value) == ascii(store.search(())[0].value) == expected


def test_storing_again_keeps_the_creation_time(store):
    store.put(ADA, "k", {})
    first = store.get(ADA, "k")
    store.put(ADA, "k", {"n": 2})
    second = store.get(ADA, "k")
    assert first.created_at == first.updated_at == second.created_at < second.updated_at
    assert (first.value, second.value, second.created_at.utcoffset()) == ({}, {"n": 2}, timedelta())


def test_any_text_is_a_label_or_a_key(store):
    labels = ["a", "a/", "a%", "a_", "a*", "A", "a b", "'; --", "{x}", ":y", "é", "\U0010ffff"]
    long_key = os.urandom(5000).hex()
    for label in labels:
        store.put((label,), label, {})
        store.put((label, "below"), long_key, {})
    for label in labels:
        assert sorted(keys(store.search((label,)))) == sorted([label, long_key])
    assert store.list_namespaces(max_depth=1) == sorted((label,) for label in labels)
    assert store.get(("\ud800",), "\0") is None
    assert store.search(("\ud800",)) == store.list_namespaces(prefix=("\ud800",)) == []


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (PutOp(ADA, "k", {"a": [threading.Lock()]}), UnstorableValueError, r"'k'.*\['a'\]\[0\]"),
        (PutOp(ADA, "k", "secret"), ValueError, "needs a dict"),
        (PutOp(ADA, "k\0", {}), UnstorableValueError, "NUL"),
        (PutOp(("é" * 1000,), "k", {}), UnstorableValueError, "2,000 bytes"),
        (PutOp(ADA, "k", {}, ttl=timedelta(1)), ValueError, "minutes"),
        (PutOp(ADA, "k", {}, ttl=float("nan")), ValueError, "minutes"),
        (PutOp("users", "k", {}), InvalidNamespaceError, "tuple"),
        (GetOp(("ada@example.com",), "k"), InvalidNamespaceError, "label"),
        (SearchOp(ADA, limit=-1), ValueError, "limit"),
        (SearchOp(ADA, {"a": {"$in": []}}), ValueError, r"\$in"),
        ("get", ValueError, "GetOp"),
    ],
)
def test_a_batch_with_a_bad_operation_writes_nothing(bad, error, message):
    store = InMemoryStore()
    with pytest.raises(error, match=message) as raised:
        store.batch([PutOp(ADA, "good", {}), bad])
    assert "secret" not in str(raised.value)
    assert store.search(()) == []


def test_large_batches_and_deep_pages(store):
    store.batch([PutOp(("n", str(n % 2)), str(n), {"n": n}) for n in range(2100)])
    order = [item.value["n"] for item in store.search(("n",), limit=10**30)]
    oldest_first = [*range(0, 2100, 2), *range(1, 2100, 2)]
    assert order == (oldest_first if isinstance(store, InMemoryStore) else [*range(2099, -1, -1)])
    rare = store.search((), filter={"n": {"$lt": 300}}, offset=150, limit=200)
    assert [item.value["n"] for item in rare] == [n for n in order if n < 300][150:]
    assert [item.value["n"] for item in store.search((), offset=2095)] == order[2095:]


def test_an_unknown_class_fails_only_the_reads_that_return_it(store):
    from forkpoint.codec.class_lookup import written

    @dataclass
    class Gone:
        n: int

    store.batch([PutOp(ADA, "old", {"it": Gone(1)}), PutOp(ADA, "new", {"ok": True})])
    assert store.get(ADA, "old").value == {"it": Gone(1)}
    del written[next(name for name, cls in written.items() if cls is Gone)]
    assert keys(store.search(ADA, filter={"ok": True})) == ["new"]
    with pytest.raises(StoredClassError, match=r"'old'.*Gone"):
        store.get(ADA, "old")


def expiries(store):
    return {
        item.key: item.expires_at for item in store._table.load(store._table.newest((), 9)).values()
    }


def test_reads_renew_lifetimes_and_a_sweep_deletes_the_expired(open_store):
    store = open_store(ttl={"default_ttl": 10})
    store.put(ADA, "default", {"a": 1})
    store.put(ADA, "searched", {"a": 2}, ttl=0.5)
    store.put(ADA, "never", {}, ttl=None)
    store.put(ADA, "expired", {}, ttl=-1)
    before = expiries(store)
    assert before["default"] - store.get(ADA, "default").updated_at.timestamp() == pytest.approx(
        600, abs=0.01
    )
    assert store.get(ADA, "searched", refresh_ttl=False)
    assert [key for key, at in expiries(store).items() if at != before[key]] == ["default"]
    store.search(ADA, filter={"a": 2})
    assert expiries(store)["searched"] > before["searched"]
    assert store.get(ADA, "expired")
    assert (store.sweep_ttl(), store.sweep_ttl()) == (1, 0)
    assert sorted(keys(store.search(ADA))) == ["default", "never", "searched"]


def test_expired_items_can_be_hidden_before_a_sweep(open_store):
    store = open_store(ttl={"omit_expired": True, "refresh_on_read": False})
    store.batch([PutOp(("gone",), str(n), {}, ttl=-1) for n in range(600)])
    store.put(ADA, "kept", {}, ttl=5)
    before = expiries(store)
    assert store.get(("gone",), "0") is None
    assert (keys(store.search((), limit=1)), store.list_namespaces()) == (["kept"], [ADA])
    assert (expiries(store), store.sweep_ttl()) == (before, 600)


def test_the_sweeper_sweeps_until_it_is_stopped_or_its_store_is_dropped():
    store = InMemoryStore(ttl={"sweep_interval_minutes": 0.0001})
    store.put(ADA, "k", {}, ttl=0)
    ended = store.start_ttl_sweeper()
    assert store.start_ttl_sweeper() is ended
    while store.get(ADA, "k", refresh_ttl=False):
        time.sleep(0.005)
    assert store.stop_ttl_sweeper() is True
    assert ended.result() is None
    ended = store.start_ttl_sweeper(60)
    del store
    gc.collect()
    assert ended.result(30) is None


async def use(store):
    await store.setup()
    sweeping = await store.start_ttl_sweeper()
    await asyncio.gather(*(store.aput(ADA, str(n), {"n": n}, ttl=n or -1) for n in range(20)))
    await store.adelete(ADA, "1")
    assert (await store.sweep_ttl(), (await store.aget(ADA, "2")).value) == (1, {"n": 2})
    assert len(await store.asearch(ADA, limit=99)) == 18
    assert await store.alist_namespaces(suffix=("ada",)) == [ADA]
    assert await store.stop_ttl_sweeper()
    await sweeping


def test_async_stores_from_a_string_and_from_the_users_connection(location):
    async def main():
        kind = AsyncPostgresStore if is_url(location) else AsyncSqliteStore
        async with kind.from_conn_string(location) as store:
            await use(store)
        with pytest.raises(StorageError, match="store is closed"):
            await store.aget(ADA, "2")
        if not is_url(location):
            async with aiosqlite.connect(location) as connection:
                return await use(kind(connection))
        async with AsyncConnectionPool(location, min_size=1, open=False) as pool:
            return await use(kind(pool))

    asyncio.run(main())


def test_a_saver_and_a_store_share_the_users_connection(tmp_path):
    from forkpoint.checkpoint.sqlite import SqliteSaver

    with closing(sqlite3.connect(tmp_path / "a.db", check_same_thread=False)) as connection:
        connection.execute("PRAGMA foreign_keys = ON")
        SqliteSaver(connection).setup()
        with SqliteStore(connection) as store:
            store.put(ADA, "k", {})
        assert keys(SqliteStore(connection).search(())) == ["k"]


def test_postgres_settings(postgres_url, pgbouncer):
    pool = {
        "max_size": 2,
        "kwargs": {"autocommit": True, "row_factory": dict_row, "sslmode": "disable"},
    }
    through = pgbouncer.url_for(postgres_url)
    with PostgresStore.from_conn_string(through, pool_config=pool, schema="my app") as store:
        store.put(ADA, "k", {}, ttl=1)
    with psycopg.connect(postgres_url, row_factory=dict_row) as connection:
        assert keys(PostgresStore(connection, schema="my app").search(ADA)) == ["k"]
        assert PostgresStore(connection).search(ADA) == []


def test_reading_creates_nothing(tmp_path):
    with store_at(tmp_path / "none.db") as store:
        found = store.get(ADA, "k"), store.search(()), store.list_namespaces(), store.sweep_ttl()
    assert (found, list(tmp_path.iterdir())) == ((None, [], [], 0), [])


def write_many(location, name):
    with store_at(location) as store:
        for n in range(25):
            pair = [PutOp(ADA, key, {"by": name, "n": n}) for key in ("left", "right")]
            store.batch([*pair[:: 1 if n % 2 else -1], PutOp((name,), str(n), {})])
            left, right = store.batch([GetOp(ADA, "left"), GetOp(ADA, "right")])
            assert left.value == right.value


@pytest.mark.slow
def test_processes_and_threads_write_whole_batches_to_a_new_database(location):
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=write_many, args=(location, f"p{n}")) for n in range(3)]
    for process in processes:
        process.start()
    with ThreadPoolExecutor() as pool:
        list(pool.map(write_many, [location] * 2, ["t0", "t1"]))
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0, 0]
    with store_at(location) as store:
        assert len(store.search((), limit=999)) == 2 + 5 * 25


def test_format_1_reads_as_empty_and_the_first_item_migrates_it(location):
    folder = Path(__file__).parents[1] / "formats" / "1"
    if is_url(location):
        sql(location, gzip.decompress((folder / "postgres.sql.gz").read_bytes()).decode())
    else:
        shutil.copy(folder / "threads.sqlite", location)
    version = "SELECT max(version) FROM forkpoint_format"
    with store_at(location) as store, open_at(location) as saver:
        assert (store.search(()), store.get(ADA, "k")) == ([], None)
        assert run_sql(location, version) == [(1,)]
        store.put(ADA, "k", {})
        assert (keys(store.search(())), run_sql(location, version)) == (["k"], [(2,)])
        saver.delete_thread("failed")
        saver.store.reclaim()
        assert [info.thread_id for info in saver.list_threads()] == ["paused"]
        assert keys(store.search(())) == ["k"]


@pytest.mark.parametrize("key", [None, KEY])
def test_a_changed_or_moved_value_is_detected_and_can_be_deleted(location, key):
    with store_at(location, encryption_key=key) as store:
        store.batch([PutOp(ADA, name, {"name": name}) for name in ("a", "b", "c")])
        moved = "(SELECT value FROM forkpoint_items WHERE key = 'b')"
        run_sql(location, f"UPDATE forkpoint_items SET value = {moved} WHERE key = 'a'")
        run_sql(location, "UPDATE forkpoint_items SET value = substr(value, 1, 9) WHERE key = 'b'")
        for name in "ab":
            with pytest.raises(DamagedRecordError, match=f"Item '{name}'"):
                store.get(ADA, name)
            store.delete(ADA, name)
        assert keys(store.search(ADA)) == ["c"]


def test_values_are_encrypted_and_follow_a_new_key(location, monkeypatch):
    monkeypatch.setattr("forkpoint.storage.backends.key_table.RECHECK_SECONDS", 0)

    def rekey(*given):
        with closing(open_threads(location)) as threads:
            threads.use_keys(Keys.parse(given))
            threads.rekey(lambda _: None)

    with store_at(location) as store:
        store.put(ADA, "old", {"diet": "MARKER"})
    rekey(KEY)
    with store_at(location, encryption_key=KEY) as store:
        store.put(ADA, "new", {"diet": "MARKER"})
    assert b"MARKER" not in b"".join(
        v for (v,) in run_sql(location, "SELECT value FROM forkpoint_items")
    )
    assert is_url(location) or b"MARKER" not in Path(location).read_bytes()
    rekey(OTHER_KEY, KEY)
    for wrong in (None, KEY):
        with store_at(location, encryption_key=wrong) as store:
            for call in (lambda: store.put(ADA, "k", {}), lambda: store.search(ADA)):
                with pytest.raises(EncryptionKeyError):
                    call()
    with store_at(location, encryption_key=OTHER_KEY) as store:
        assert keys(store.search(ADA, filter={"diet": "MARKER"})) == ["new", "old"]
