"""Measurements with no twin on LangGraph: the bare commit, DBOS, and reading the head."""

from __future__ import annotations

import sqlite3
import statistics
from contextlib import closing

from workloads import SYNC, kind_of, thread, timed

STEPS = 2000


def bare_commit(e):
    """As many durable one-row transactions as `loop` has steps: the limit of any engine."""
    if e.kind == "sqlite":
        connection, mark = sqlite3.connect(e.db, isolation_level=None), "?"
        connection.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL")
    else:
        import psycopg

        connection, mark = psycopg.connect(e.db, autocommit=True), "%s"
    with closing(connection):
        connection.execute("CREATE TABLE steps (n integer PRIMARY KEY, state text)")
        insert = f"INSERT INTO steps VALUES ({mark}, {mark})"
        return timed(lambda: [connection.execute(insert, (n, "x" * 60)) for n in range(STEPS)])[0]


def dbos_loop(e):
    """`loop` as a DBOS workflow of steps, with its default settings."""
    from dbos import DBOS

    url = f"sqlite:///{e.db}" if kind_of(e.db) == "sqlite" else e.db
    DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR"})

    @DBOS.step()
    def work(state):
        return {"n": state["n"] + 1}

    @DBOS.workflow()
    def count(state):
        while state["n"] < STEPS:
            state = work(state)
        return state

    DBOS.launch()
    try:
        seconds, result = timed(lambda: count({"n": 0}))
    finally:
        DBOS.destroy()
    assert result["n"] == STEPS
    return seconds


def head_after_steps(e):
    """One get_state on a thread of `scale` steps."""
    with e.saver() as saver:
        app = e.looping(lambda s: {"n": s["n"] + 1}, e.scale).compile(checkpointer=saver)
        app.invoke({"n": 0}, thread(), **SYNC)
        return _read_head(app, "t")


def head_among_threads(e):
    """One get_state among `scale` threads."""
    import asyncio

    with e.saver() as saver:

        async def work(state):
            return {"n": 1}

        builder = e.builder(n=int).add_node(work).add_edge(e.graph.START, "work")
        app = builder.compile(checkpointer=saver)
        for start in range(0, e.scale, 100):
            configs = [thread(f"t{n}") for n in range(start, start + 100)]
            asyncio.run(app.abatch([{"n": 0}] * 100, configs))
        return _read_head(app, f"t{e.scale // 2}")


def _read_head(app, name):
    assert app.get_state(thread(name)).values
    return statistics.median(timed(lambda: app.get_state(thread(name)))[0] for _ in range(300))


YARDSTICKS = {f.__name__: f for f in (bare_commit, dbos_loop, head_after_steps, head_among_threads)}
