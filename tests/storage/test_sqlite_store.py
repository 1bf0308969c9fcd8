"""SQLite files: set-up, space, faults, processes, and connections that users bring."""

import asyncio
import os
import resource
import signal
import sqlite3
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import aiosqlite
import pytest

from forkpoint.errors import DamagedRecordError, FormatVersionError, StorageError
from forkpoint.storage.backends.sql import listing
from forkpoint.storage.backends.sqlite.connections import LOG_LIMIT
from forkpoint.storage.backends.sqlite.store import SqliteStore
from forkpoint.storage.contract import Commit, Record, ThreadQuery
from support.stores import fork, got, put, race, remove


@pytest.fixture
def path(tmp_path):
    return tmp_path / "threads.db"


@pytest.fixture
def store(path):
    with closing(SqliteStore(path, busy_timeout=0.05)) as store:
        yield store


@pytest.fixture
def connection(path):
    with closing(sqlite3.connect(path, check_same_thread=False)) as connection:
        yield connection


def on_disk(path):
    """The bytes of the database and its log. Another process reads them, to keep our locks."""
    with tempfile.TemporaryFile() as copy:
        files = [file for file in (path, Path(f"{path}-wal")) if file.exists()]
        actions = [(os.POSIX_SPAWN_DUP2, copy.fileno(), 1)]
        os.waitpid(os.posix_spawnp("cat", ["cat", *files], os.environ, file_actions=actions), 0)
        copy.seek(0)
        return copy.read()


def test_reading_creates_no_file_and_sees_a_later_writer(store, path):
    assert (store.thread("t"), store.threads(ThreadQuery()), got(store, "t")) == (None, [], [])
    store.reclaim()
    assert list(path.parent.iterdir()) == []
    with closing(SqliteStore(path)) as writer:
        put(writer, "t", b"x")
    assert got(store, "t") == [b"x"]


def test_reading_leaves_an_application_database_untouched(store, path, connection):
    connection.execute("CREATE TABLE mine (x)")
    before = on_disk(path)
    assert store.threads(ThreadQuery()) == []
    assert on_disk(path) == before


def test_a_newer_format_is_refused_untouched(store, path, connection):
    connection.executescript("CREATE TABLE forkpoint_format AS SELECT 99 AS version")
    before = on_disk(path)
    for call in (store.setup, store.reclaim, lambda: got(store, "t"), lambda: put(store, "t")):
        with pytest.raises(FormatVersionError, match=r"version 99.*Upgrade"):
            call()
    assert on_disk(path) == before


def test_read_only_reads_and_refuses_writes(store, path):
    put(store, "t", b"x")
    with closing(SqliteStore(path, read_only=True)) as reader:
        assert got(reader, "t") == [b"x"]
        for call in (reader.setup, reader.reclaim, lambda: put(reader, "u")):
            with pytest.raises(StorageError, match="opened read-only"):
                call()


def test_a_call_after_close_is_an_error(store, path):
    put(store, "t")
    store.close()
    for call in (store.setup, lambda: got(store, "t"), lambda: put(store, "t")):
        with pytest.raises(StorageError, match="is closed"):
            call()
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("query", "index"),
    [
        (ThreadQuery(), "forkpoint_listing (status=?"),
        (ThreadQuery(status="failed", after=(1.0, "t")), "(status=? AND updated_at<?"),
        (ThreadQuery(older_than=5), "(status=? AND updated_at<?"),
        (ThreadQuery(prefix="a"), "(thread_id>? AND thread_id<?"),
    ],
)
def test_listing_uses_an_index(store, connection, query, index):
    store.setup()
    statement, values = listing(query)
    explain = "EXPLAIN QUERY PLAN " + statement.format(schema="", now="0")
    steps = [row[3] for row in connection.execute(explain, values) if "forkpoint_threads" in row[3]]
    assert steps
    assert all(index in step for step in steps)


def test_deleted_bytes_do_not_linger(store, path):
    put(store, "secret-id", b"secret" * 5000, b"secret")
    put(store, "kept", b"x")
    store.close()
    with closing(SqliteStore(path)) as reopened:
        put(reopened, "secret-too", b"secret")
        remove(reopened, "secret-id")
        remove(reopened, "secret-too")
        assert b"secret" not in on_disk(path)
        assert got(reopened, "kept") == [b"x"]


@pytest.mark.parametrize("borrowed", [False, True])
def test_reclaim_shrinks_the_files(store, path, connection, borrowed):
    store = SqliteStore(connection) if borrowed else store
    put(store, "big", *[os.urandom(1000)] * 3000)
    put(store, "kept", b"x")
    remove(store, "big")
    store.reclaim()
    assert len(on_disk(path)) < 100_000  # Each empty table and index takes a page.
    assert got(store, "kept") == [b"x"]


def test_the_log_stays_small(store, path):
    for n in range(100):
        put(store, f"t{n}", os.urandom(50_000))
        assert os.path.getsize(f"{path}-wal") < LOG_LIMIT + 200_000


def test_many_processes_set_up_and_write_at_once(store, path):
    def write(n):
        with closing(SqliteStore(path)) as own:
            for step in range(30):
                put(own, f"{n}-{step}", bytes(40_000))

    assert race(write, 6)
    assert len(store.threads(ThreadQuery(limit=1000))) == 180
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert connection.execute("PRAGMA journal_mode").fetchall() == [("wal",)]


def test_a_forked_child_keeps_its_commits_when_the_parent_closes(store, path):
    (child_reads, parent_writes), (parent_reads, child_writes) = os.pipe(), os.pipe()

    def child():
        put(store, "early", b"1")
        os.write(child_writes, b".")
        os.read(child_reads, 1)
        put(store, "late", b"2")

    put(store, "parent", b"0")
    succeeded = fork(child)
    os.close(child_writes)
    os.read(parent_reads, 1)
    assert got(store, "early") == [b"1"]
    store.close()
    os.write(parent_writes, b".")
    assert succeeded()
    for end in (child_reads, parent_writes, parent_reads):
        os.close(end)
    with closing(SqliteStore(path)) as reopened:
        assert got(reopened, "late") == [b"2"]


# Faults


def test_a_locked_file_is_named_and_does_not_stop_readers(store, connection):
    put(store, "t", b"x")
    connection.execute("BEGIN IMMEDIATE")
    with pytest.raises(StorageError, match="is locked"):
        put(store, "u")
    assert got(store, "t") == [b"x"]
    connection.rollback()
    put(store, "u")


def test_a_file_that_cannot_grow_keeps_what_it_had(store):
    def child():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        usual = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, usual[1]))
        with pytest.raises(StorageError, match="disk is full"):
            put(store, "big", bytes(500_000))
        assert (got(store, "t"), got(store, "big")) == ([b"x"], [])
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        put(store, "big", bytes(500_000))

    put(store, "t", b"x")
    assert fork(child)()
    assert got(store, "big") == [bytes(500_000)]


def test_a_full_database_is_named(connection):
    store = SqliteStore(connection)
    put(store, "t", b"x")
    connection.execute("PRAGMA max_page_count = 20")
    with pytest.raises(StorageError, match="disk is full"):
        put(store, "big", bytes(500_000))
    connection.execute("PRAGMA max_page_count = 2000")
    put(store, "big", bytes(500_000))
    assert got(store, "t") == [b"x"]


def test_a_read_only_file_is_named_and_works_once_writable():
    def child():
        if os.geteuid() == 0:
            os.setuid(65534)  # Root ignores permissions.
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "threads.db")
            with closing(SqliteStore(path)) as store:
                put(store, "t", b"x")
            path.chmod(0o444)
            with closing(SqliteStore(path)) as store:
                with pytest.raises(StorageError, match="is read-only"):
                    put(store, "u")
                assert got(store, "t") == [b"x"]
                for file in path.parent.iterdir():
                    file.chmod(0o644)
                put(store, "u")

    assert fork(child)()


def test_a_file_that_is_no_database_is_left_alone(store, path):
    path.write_text("my notes\n" * 100)
    for call in (lambda: got(store, "t"), lambda: put(store, "t")):
        with pytest.raises(StorageError, match="is not a database"):
            call()
    assert path.read_text() == "my notes\n" * 100
    path.unlink()
    put(store, "t")


def test_a_missing_folder_is_named(tmp_path):
    with closing(SqliteStore(tmp_path / "missing" / "threads.db")) as store:
        with pytest.raises(StorageError, match="missing' does not exist"):
            put(store, "t")
        (tmp_path / "missing").mkdir()
        put(store, "t")


def test_a_folder_is_not_an_empty_database(tmp_path):
    with pytest.raises(StorageError, match="it is a folder"):
        SqliteStore(tmp_path).thread("t")


def test_a_corrupt_file_is_damage_and_a_restored_one_works(store, path):
    with closing(SqliteStore(path)) as writer:
        put(writer, "t", b"x")
    backup = path.read_bytes()
    path.write_bytes(backup[:2048].ljust(len(backup), b"\xff"))
    with pytest.raises(DamagedRecordError, match="is corrupt"):
        got(store, "t")
    path.write_bytes(backup)
    assert got(store, "t") == [b"x"]


def test_a_senseless_row_is_damage(store, connection):
    put(store, "t")
    connection.executescript("UPDATE forkpoint_threads SET status = 'dune'")
    with pytest.raises(DamagedRecordError, match="thread 't'"):
        store.thread("t")


def test_files_deleted_under_a_writer_are_noticed(store, path):
    store.acquire("t", "a", 60)
    for file in path.parent.iterdir():
        file.unlink()
    with pytest.raises(StorageError, match="deleted or moved"):
        store.commit(Commit("t", "a", 1, b"", [Record(0, 0, b"lost")]))


# The user's connection


def test_an_open_transaction_is_neither_committed_nor_rolled_back(connection):
    store = SqliteStore(connection)
    put(store, "t", b"x")
    connection.execute("CREATE TABLE mine (x)")
    connection.execute("INSERT INTO mine VALUES (1)")
    assert got(store, "t") == [b"x"]
    with pytest.raises(StorageError, match="has a transaction open"):
        put(store, "u")
    store.close()
    assert connection.execute("SELECT * FROM mine").fetchall() == [(1,)]
    connection.rollback()
    assert connection.execute("SELECT * FROM mine").fetchall() == []


def test_two_stores_can_share_a_connection(connection):
    stores = [SqliteStore(connection), SqliteStore(connection)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: put(stores[n % 2], f"t{n}"), range(60)))
    assert len(stores[0].threads(ThreadQuery())) == 60


def test_a_thread_bound_connection_to_a_file_serves_other_threads(path):
    with closing(sqlite3.connect(path)) as bound, closing(SqliteStore(bound)) as store:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(put, store, "t").result()
        assert bound.execute("SELECT thread_id FROM forkpoint_threads").fetchall() == [("t",)]


def test_a_thread_bound_connection_to_memory_says_what_to_change():
    with closing(sqlite3.connect(":memory:")) as bound, ThreadPoolExecutor(1) as pool:
        store = SqliteStore(bound)
        put(store, "t")
        assert not store.shared
        with pytest.raises(StorageError, match="check_same_thread=False"):
            pool.submit(got, store, "t").result()


def test_a_closed_connection_is_named(connection):
    store = SqliteStore(connection)
    connection.close()
    with pytest.raises(StorageError, match="was closed"):
        put(store, "t")


def test_a_forked_child_does_not_use_the_users_connection(connection):
    store = SqliteStore(connection)
    put(store, "parent")
    statements = []
    connection.set_trace_callback(statements.append)

    def child():
        put(store, "child", b"x")
        assert statements == []

    assert fork(child)()
    assert got(store, "child") == [b"x"]


def test_an_aiosqlite_connection_lends_its_file(path):
    async def main():
        async with aiosqlite.connect(path) as connection:
            connection.row_factory = lambda cursor, row: {"first": row[0]}
            with closing(SqliteStore(connection)) as store:
                put(store, "t", b"x")
            return await connection.execute_fetchall("SELECT thread_id FROM forkpoint_threads")

    assert asyncio.run(main()) == [{"first": "t"}]
    with closing(SqliteStore(aiosqlite.connect(path))) as never_awaited:
        assert got(never_awaited, "t") == [b"x"]
