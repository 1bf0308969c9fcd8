"""A failing database stops a run with a clear error, and the run resumes afterwards."""

import asyncio
import itertools
import resource
import signal
import sqlite3
from contextlib import closing
from random import Random

import pytest

from forkpoint.checkpoint.base import BaseCheckpointSaver
from forkpoint.checkpoint.sqlite import SqliteSaver
from forkpoint.errors import FormatVersionError, StorageError
from forkpoint.func import task
from forkpoint.graph import START, StateGraph
from forkpoint.types import Command, RetryPolicy, interrupt
from support.durability import Watched, chain, exit_code, open_at, open_store, says, status_of
from support.graphs import State, thread
from support.servers import PostgresServer, sql

T = thread("t")
END = {"log": ["a", "b", "c"]}


def breaking(saver, ran, fault):
    """The first run of b causes the fault."""

    def node(name):
        def run(state):
            ran.append(name)
            if ran == ["a", "b"]:
                fault()
            return {"log": [name]}

        return run

    return chain(saver, **{name: node(name) for name in "abc"})


def assert_stops_then_resumes(saver, fault, repair, message):
    ran = []
    graph = breaking(saver, ran, fault)
    with pytest.raises(StorageError, match=message):
        graph.invoke({"log": []}, T)
    assert ran == ["a", "b"]
    repair()
    assert status_of(saver) == "stalled"
    assert graph.invoke(None, T) == END
    assert ran == ["a", "b", "b", "c"]


def test_a_full_disk(tmp_path):
    with closing(sqlite3.connect(tmp_path / "db", check_same_thread=False)) as connection:
        big = Random(0).randbytes(500_000)
        graph = chain(SqliteSaver(connection), a=says("a"), b=lambda state: {"value": big})
        connection.execute("PRAGMA max_page_count = 40")
        with pytest.raises(StorageError, match="full"):
            graph.invoke({"log": []}, T)
        assert graph.get_state(T).next == ("b",)
        connection.execute("PRAGMA max_page_count = 10000")
        assert graph.invoke(None, T) == {"log": ["a"], "value": big}


def run_into_a_file_size_limit(path):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with open_at(path) as saver:
        assert_stops_then_resumes(
            saver,
            lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1, limits[1])),
            lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limits),
            "disk",
        )


def test_a_write_that_the_system_refuses(tmp_path):
    assert exit_code(run_into_a_file_size_limit, tmp_path / "db") == 0


def test_a_locked_file(tmp_path):
    store = open_store(tmp_path / "db", busy_timeout=0.02)
    with BaseCheckpointSaver(store) as saver, closing(sqlite3.connect(tmp_path / "db")) as other:
        assert_stops_then_resumes(
            saver, lambda: other.execute("BEGIN IMMEDIATE"), other.rollback, "lock"
        )


def test_a_database_that_becomes_read_only(tmp_path):
    with closing(sqlite3.connect(tmp_path / "db", check_same_thread=False)) as connection:
        assert_stops_then_resumes(
            SqliteSaver(connection),
            lambda: connection.execute("PRAGMA query_only = 1"),
            lambda: connection.execute("PRAGMA query_only = 0"),
            "read-?only",
        )


def test_a_read_only_store_reads_and_runs_nothing(location):
    ran = []
    with open_at(location) as saver:
        breaking(saver, [], lambda: None).invoke({"log": []}, T, interrupt_before=["c"])
        with BaseCheckpointSaver(open_store(location, read_only=True)) as viewer:
            graph = breaking(viewer, ran, None)
            with pytest.raises(StorageError, match=r"read-?only"):
                graph.invoke(None, T)
            assert (graph.get_state(T).next, ran) == (("c",), [])
        assert breaking(saver, ran, None).invoke(None, T) == END


def test_a_file_that_is_not_a_database(tmp_path):
    path, ran = tmp_path / "notes.txt", []
    path.write_text("my notes\n" * 200)
    with open_at(path) as saver:
        graph = breaking(saver, ran, lambda: None)
        with pytest.raises(StorageError, match=r"not a.* database"):
            graph.invoke({"log": []}, T)
        assert (path.read_text(), ran) == ("my notes\n" * 200, [])
        path.unlink()
        assert graph.invoke({"log": []}, T) == END


def execute(location, statement):
    if location.startswith("postgresql://"):
        return sql(location, statement)
    with closing(sqlite3.connect(location, isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


def test_a_newer_format(location):
    ran = []
    with open_at(location) as saver:
        breaking(saver, ran, lambda: None).invoke({"log": []}, T, interrupt_before=["c"])
    execute(location, "UPDATE forkpoint_format SET version = version + 10")
    before = execute(location, "SELECT * FROM forkpoint_threads")
    with open_at(location) as saver:
        graph = breaking(saver, ran, None)
        for use in (graph.get_state, lambda config: graph.invoke(None, config)):
            with pytest.raises(FormatVersionError):
                use(T)
        assert execute(location, "SELECT * FROM forkpoint_threads") == before
        execute(location, "UPDATE forkpoint_format SET version = version - 10")
        assert graph.invoke(None, T) == END
    assert ran == ["a", "b", "c"]


def busy_graph(saver, ran, **policies):
    def node(name):
        return lambda state: ran.append(name) or {"log": [name]}

    inner = chain(None, x=node("x"), y=node("y"))
    builder = StateGraph(State).add_node("a", node("a")).add_node("z", node("z"))
    builder.add_node("nested", lambda state: inner.invoke({"log": []}), **policies)
    builder.add_node("calls", lambda state: task(node("call"))(state).result(), **policies)
    builder.add_edge(START, "a").add_edge("a", "nested").add_edge("nested", "calls")
    return builder.add_edge("calls", "z").compile(checkpointer=saver)


@pytest.mark.parametrize("applied", [False, True])
@pytest.mark.parametrize("durability", ["sync", "async"])
@pytest.mark.slow
def test_any_commit_may_fail_or_lose_its_answer(saver, durability, applied):
    for number in itertools.count(1):

        def around(name, call, *arguments, number=number):
            if name != "commit" or arguments[0].number != number:
                return call(*arguments)
            if applied:
                call(*arguments)
            raise StorageError("the disk is on fire")

        ran, config = [], thread(number)
        graph = busy_graph(BaseCheckpointSaver(Watched(saver.store, around)), ran)
        try:
            asyncio.run(graph.ainvoke({"log": []}, config, durability=durability))
            break
        except StorageError:
            graph = busy_graph(saver, ran)
        given = None if graph.get_state(config).metadata else {"log": []}
        assert graph.invoke(given, config) == {"log": ["a", "x", "y", "call", "z"]}
        if durability == "sync":
            assert len(ran) <= (5 if applied else 6)
    assert number > 3


@pytest.mark.parametrize("policy", ["retry_policy", "error_handler"])
def test_a_failed_commit_is_neither_retried_nor_handled_as_a_failure_of_the_node(saver, policy):
    """Nothing that runs after it could be stored."""
    ran = []

    def around(name, call, *arguments):
        if name == "commit" and "call" in ran:
            raise StorageError("the disk is on fire")
        return call(*arguments)

    policies = {
        "retry_policy": RetryPolicy(initial_interval=0, jitter=False),
        "error_handler": lambda state: ran.append("handler"),
    }
    failing = BaseCheckpointSaver(Watched(saver.store, around))
    with pytest.raises(StorageError, match="on fire"):
        busy_graph(failing, ran, **{policy: policies[policy]}).invoke({"log": []}, T)
    assert ran == ["a", "x", "y", "call"]


@pytest.mark.postgres
def test_a_run_rides_out_restarts_of_postgres():
    with PostgresServer() as server, open_at(server.url) as saver:
        for mode in ("fast", "immediate"):
            ran = []
            graph = breaking(saver, ran, lambda mode=mode: server.restart(mode))
            assert graph.invoke({"log": []}, thread(mode)) == END
            assert ran == ["a", "b", "c"]
        with BaseCheckpointSaver(open_store(server.url, retry_seconds=0.1)) as hasty:
            assert_stops_then_resumes(hasty, server.stop, server.start, "PostgreSQL")


def test_a_run_rides_out_dropped_connections(postgres_url):
    def drop(state):
        sql(
            postgres_url,
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
            "WHERE datname = current_database() AND pid <> pg_backend_pid()",
        )
        return {"log": ["dropped"]}

    with open_at(postgres_url) as saver:
        graph = chain(saver, a=drop, b=drop)
        graph.invoke({"log": []}, T)
        drop(None)
        assert asyncio.run(graph.ainvoke({"log": []}, T)) == {"log": ["dropped"] * 4}


def test_runs_behind_pgbouncer(pgbouncer, postgres_url):
    async def converse(graph, n):
        await graph.ainvoke({"log": [n]}, thread(n))
        await graph.checkpointer.aprune([n])
        return await graph.ainvoke(Command(resume=-n), thread(n))

    async def main():
        async with open_at(pgbouncer.url_for(postgres_url)) as saver:
            graph = chain(saver, a=says("a"), b=lambda state: {"log": [interrupt("?")]})
            return await asyncio.gather(*(converse(graph, n) for n in range(8)))

    assert asyncio.run(main()) == [{"log": [n, "a", -n]} for n in range(8)]
