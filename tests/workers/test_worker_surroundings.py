"""Workers under defaults that are not the usual ones."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from forkpoint.graph import START, StateGraph
from forkpoint.workers import Client, Worker
from forkpoint.workers.queue import Queue
from support.graphs import PATIENCE
from support.servers import sql
from support.workers import until

WAITING = "SELECT 1 FROM pg_locks WHERE NOT granted"


def graph_of(node):
    return StateGraph(dict).add_node("n", node).add_edge(START, "n").compile()


@pytest.mark.parametrize("level", ["repeatable read", "serializable"])
def test_a_run_submitted_while_the_one_before_it_ends_is_started(postgres_url, level):
    [(name,)] = sql(postgres_url, "SELECT current_database()")
    sql(postgres_url, f"ALTER DATABASE {name} SET default_transaction_isolation = '{level}'")
    began, may_end = threading.Event(), threading.Event()
    graph = graph_of(lambda state: {"out": began.set() or may_end.wait(PATIENCE)})
    with (
        Worker({"g": graph}, postgres_url),
        Client(postgres_url) as client,
        ThreadPoolExecutor() as pool,
    ):
        first = client.submit("g", "t", {})
        assert began.wait(PATIENCE)
        with psycopg.connect(postgres_url) as other:
            other.execute("LOCK TABLE forkpoint_graphs")  # Holds up a submit after its snapshot.
            second = pool.submit(client.submit, "g", "t", {})
            until(lambda: sql(postgres_url, WAITING))
            may_end.set()
            client.wait(first.id, timeout=PATIENCE)
        assert client.wait(second.result().id, timeout=PATIENCE).run.status == "done"


def test_the_queue_has_a_selector_loop_whatever_the_default(postgres_url, monkeypatch):
    class DefaultLoop(asyncio.SelectorEventLoop):
        """Stands for the default of Windows."""

    loops, serve = [], Queue.serve

    async def watched(queue):
        loops.append(type(asyncio.get_running_loop()))
        await serve(queue)

    monkeypatch.setattr(asyncio.events, "new_event_loop", DefaultLoop)
    monkeypatch.setattr(Queue, "serve", watched)
    with Worker({"g": graph_of(lambda state: {})}, postgres_url):
        until(lambda: loops)
    assert loops == [asyncio.SelectorEventLoop]
