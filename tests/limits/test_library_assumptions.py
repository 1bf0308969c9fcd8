"""After a fork, and where a library lacks what is relied on, nothing goes wrong silently."""

import sqlite3
import subprocess
import sys
from pathlib import Path

import aiosqlite
import pytest
from psycopg_pool import AsyncConnectionPool

from forkpoint.checkpoint.postgres import PostgresSaver
from forkpoint.checkpoint.sqlite import SqliteSaver
from forkpoint.errors import StorageError
from forkpoint.storage.backends.postgres import protocol, store
from forkpoint.storage.contract import Commit, Record

FORKING = """
import os, signal, sys
from support.graphs import CONFIG, State
from forkpoint.checkpoint.sqlite import SqliteSaver
from forkpoint.errors import LeaseLostError
from forkpoint.graph import START, StateGraph

def node(state):
    if state["value"] != "fork":
        return {}
    with saver._cache._lock:  # As if another thread were inside the cache.
        child = os.fork()
        if not child:
            signal.alarm(60)
            graph.invoke({"value": "own"}, {"configurable": {"thread_id": "child"}})
            return {"log": ["child"]}
    assert os.waitpid(child, 0)[1] == 0
    return {"log": ["parent"]}

saver, parent = SqliteSaver.from_conn_string(sys.argv[1]), os.getpid()
graph = StateGraph(State).add_node(node).add_edge(START, "node").compile(checkpointer=saver)
try:
    graph.invoke({"value": "fork"}, CONFIG)
except LeaseLostError:
    sys.exit(os.getpid() == parent)
assert os.getpid() == parent
assert graph.get_state(CONFIG).values["log"] == ["parent"]
"""

MODEL_CALL = """
import warnings
from langchain_core.language_models import BaseChatModel, FakeListChatModel
from support.graphs import CONFIG, State
from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.engine.calls.recorded import Call
from forkpoint.graph import START, StateGraph

del BaseChatModel._agenerate_with_cache
model, keys, begin = FakeListChatModel(responses=["hi"]), [], Call.__init__
Call.__init__ = lambda *arguments: (keys.append(arguments[-1]), begin(*arguments))[1]
builder = StateGraph(State).add_node("ask", lambda state: {"value": model.invoke("?").content})
graph = builder.add_edge(START, "ask").compile(checkpointer=MemorySaver())
with warnings.catch_warnings(record=True) as caught:
    assert graph.invoke({}, CONFIG)["value"] == "hi"
assert any("not recorded" in str(warning.message) for warning in caught)
assert keys == [None]  # An offline replay refuses a call that has no key.
"""


def run(program, *arguments):
    command, here = [sys.executable, "-c", program, *arguments], Path(__file__).parents[1]
    done = subprocess.run(command, cwd=here, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_a_forked_child_runs_its_own_threads_but_not_its_parents_run(tmp_path):
    run(FORKING, tmp_path / "threads.db")


def test_models_still_answer_when_a_private_method_is_gone():
    run(MODEL_CALL)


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


def test_postgres_gets_no_statement_past_its_size_limit(postgres_url, monkeypatch):
    monkeypatch.setattr(protocol, "MOST_REQUEST_BYTES", 1000)
    monkeypatch.setattr(store, "_BYTES_PER_STATEMENT", 1000)
    commits = [Commit(id, id, 1, b"root", [Record(0, 0, bytes(400))]) for id in "cab"]
    assert list(store._batches(commits, [1, 2, 0])) == [[1, 2], [0]]
    with PostgresSaver.from_conn_string(postgres_url) as saver:
        for id in "ac":
            saver.store.acquire(id, id, 60)
        assert saver.store.commit_many(commits) == [True, True, False]
        with pytest.raises(StorageError, match="at most 1,000 bytes"):
            saver.store.commit(Commit("a", "a", 2, b"new", [Record(0, 1, bytes(2000))]))
        assert saver.store.thread("a").root == b"root"
