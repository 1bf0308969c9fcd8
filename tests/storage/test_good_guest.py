"""A store shares its file, its server and its host name with others."""

import os
import platform
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.checkpoint.sqlite import SqliteSaver, SqliteStore
from forkpoint.errors import StorageError
from forkpoint.graph import START, StateGraph
from forkpoint.migrate import import_threads
from forkpoint.storage import leases
from forkpoint.timeline import Timeline
from support.stores import fork, got, put

CONFIG = {"configurable": {"thread_id": "t"}}
OWNER, VISITOR = 60001, 60002
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="changes user")

NULL_POOL = """
import asyncio, sys, psycopg_pool
from forkpoint.checkpoint.postgres import PostgresSaver
from forkpoint.errors import StorageError
from forkpoint.graph import START, StateGraph
builder = StateGraph(dict).add_node("n", lambda state: {"n": 1}).add_edge(START, "n")
async def run(pool):
    graph = builder.compile(PostgresSaver(pool))
    print(await graph.ainvoke({}, {"configurable": {"thread_id": "t"}}))
async def main():
    async with psycopg_pool.AsyncNullConnectionPool(sys.argv[1], open=False) as pool:
        await run(pool)
    with psycopg_pool.NullConnectionPool(sys.argv[1], open=False) as pool:
        await run(pool)
asyncio.run(main())
"""


def run(saver):
    builder = StateGraph(dict).add_node("n", lambda state: {"n": 1}).add_edge(START, "n")
    builder.compile(checkpointer=saver).invoke({}, CONFIG)


@pytest.mark.parametrize("borrowed", [False, True])
def test_the_applications_tables_are_never_rewritten(tmp_path, caplog, borrowed):
    with closing(sqlite3.connect(tmp_path / "app.db", check_same_thread=False)) as app:
        app.create_collation("fold", lambda a, b: (a > b) - (a < b))
        app.executescript("""
            CREATE TABLE users (name TEXT COLLATE fold UNIQUE);
            CREATE TABLE forkpoint_notes (body TEXT);
            INSERT INTO forkpoint_notes VALUES ('ann'), ('bob');
            DELETE FROM forkpoint_notes WHERE body = 'ann';""")
        with SqliteSaver(app if borrowed else tmp_path / "app.db") as saver:
            run(saver)
            assert saver.prune().threads == 1
            saver.delete_thread("t")
        assert app.execute("SELECT rowid, body FROM forkpoint_notes").fetchall() == [(2, "bob")]
    assert caplog.text == ""


def test_a_failure_to_reclaim_fails_no_removal(monkeypatch, caplog):
    saver = MemorySaver()
    monkeypatch.setattr(saver.store, "reclaim", lambda: 1 / 0)
    run(saver)
    assert saver.prune().threads == 1
    saver.delete_thread("t")
    assert list(saver.list_threads()) == []
    assert caplog.text.count("space was not given back") == 2


def as_user(uid, work):
    return fork(lambda: (os.setgid(uid), os.setuid(uid), work()))()


@needs_root
@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize("mode", [0o755, 0o777])
def test_another_user_reads_leaves_nothing_and_sees_later_writes(mode, read_only):
    def write(name):
        with closing(SqliteStore(path)) as store:
            put(store, name, b"x")

    def visit():
        with closing(SqliteStore(path, read_only=read_only)) as store:
            os.seteuid(VISITOR)
            assert (got(store, "t"), got(store, "u")) == ([b"x"], [])
            assert os.listdir(folder) == ["db"]
            os.seteuid(0)
            assert as_user(OWNER, lambda: write("u"))
            os.seteuid(VISITOR)
            assert got(store, "u") == [b"x"]

    def look():
        with closing(SqliteStore(path, read_only=read_only)) as store:
            assert got(store, "live") == [b"x"]

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "db")
        os.chown(folder, OWNER, OWNER)
        os.chmod(folder, mode)
        assert as_user(OWNER, lambda: write("t"))
        assert fork(visit)()
        assert os.listdir(folder) == ["db"]
        with closing(sqlite3.connect(path)) as keeps_the_log:
            keeps_the_log.execute("SELECT * FROM forkpoint_format").fetchall()
            write("live")
            assert as_user(VISITOR, look)


def is_locked(path):
    probe = "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'r+'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    done = subprocess.run([sys.executable, "-c", probe, path], capture_output=True, check=False)
    return b"BlockingIOError" in done.stderr


@pytest.mark.parametrize("suffix", ["", "-shm", "-wal"])
def test_naming_the_open_database_as_an_export_keeps_its_locks(tmp_path, suffix):
    with SqliteSaver.from_conn_string(tmp_path / "db") as saver:
        run(saver)
        (named := tmp_path / "link").symlink_to(tmp_path / f"db{suffix}")
        with pytest.raises(ValueError, match="not an exported thread"):
            Timeline(saver).export("t", named)
        with pytest.raises(ValueError, match="not an exported thread"):
            Timeline(saver).import_file(named)
        with pytest.raises(StorageError, match="no LangGraph"):
            import_threads(tmp_path / "db", saver)
        assert is_locked(tmp_path / "db")
        assert is_locked(tmp_path / "db-shm")


def test_async_runs_work_on_null_pools(postgres_url):
    # In a child, since a run that waits for a connection for ever cannot be cancelled.
    command = [sys.executable, "-c", NULL_POOL, postgres_url]
    assert subprocess.check_output(command, text=True, timeout=60) == "{'n': 1}\n" * 2


@pytest.mark.parametrize("system", ["win32", "darwin", "freebsd14"])
def test_a_host_name_does_not_identify_a_machine(monkeypatch, system):
    if sys.platform == system:
        pytest.skip("This system names its boot.")
    monkeypatch.setattr(platform, "node", lambda: "localhost")
    monkeypatch.setattr(sys, "platform", system)
    assert leases._machine.__wrapped__() != leases._machine.__wrapped__()
