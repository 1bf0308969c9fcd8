"""A capped subprocess, and a thread that uses every kind of record."""

import inspect
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hypothesis import HealthCheck, settings

from forkpoint.checkpoint.base import BaseCheckpointSaver
from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.func import task
from forkpoint.graph import START, StateGraph
from forkpoint.storage.contract import Commit, Summary
from forkpoint.storage.retention import all_records
from forkpoint.types import Send, interrupt
from support.graphs import CONFIG, State

PROSE = " ".join(str(n * n) for n in range(120))


def seeded(examples):
    """Set FUZZ_FACTOR to make the runs that many times longer."""
    return settings(
        max_examples=examples * int(os.environ.get("FUZZ_FACTOR", "1")),
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def run_capped(function, megabytes=768):
    """Call a test module's function in a process whose address space is limited."""
    program = (
        f"import resource; resource.setrlimit(resource.RLIMIT_AS, ({megabytes << 20},) * 2)\n"
        f"from {function.__module__} import {function.__name__} as function; function()"
    )
    # Each thread of these would reserve address space of its own.
    lean = {**os.environ, "OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}
    lean["PYTHONPATH"] = str(Path(__file__).parents[1])
    command, here = [sys.executable, "-c", program], Path(inspect.getfile(function)).parent
    done = subprocess.run(command, cwd=here, env=lean, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]


@dataclass
class Pair:
    left: Any
    right: Any


@task
def fetch():
    return PROSE


def busy_graph(saver):
    inner = StateGraph(State).add_node("ask", lambda state: {"value": interrupt(PROSE)})
    builder = StateGraph(State)
    builder.add_node("write", lambda state: {"log": [PROSE[::-1]], "value": Pair({1}, (2,))})
    builder.add_node("sent", lambda text: {"log": [text]})
    builder.add_node("call", lambda state: {"log": [fetch().result(), interrupt("more?")]})
    builder.add_node("inner", inner.add_edge(START, "ask").compile())
    builder.add_node("last", lambda state: {"log": ["end"]})
    builder.add_edge(START, "write").add_edge("write", "call").add_edge("write", "inner")
    builder.add_conditional_edges("write", lambda state: Send("sent", PROSE))
    builder.add_conditional_edges("sent", lambda state: "last")
    builder.add_edge(["write", "call"], "last")
    return builder.compile(checkpointer=saver)


def paused_thread():
    """The root and the records of a thread that waits on two questions."""
    saver = MemorySaver()
    settings = {**CONFIG, "metadata": {"who": "me"}, "max_concurrency": 1}
    busy_graph(saver).invoke({"log": [PROSE]}, settings)
    return saver.store.thread("t").root, sorted(all_records(saver.store, "t"))


def saver_holding(root, records):
    store = MemorySaver().store
    store.acquire("t", "rig", 1)
    store.commit(Commit("t", "rig", 1, root, records, Summary("paused"), release=True))
    return BaseCheckpointSaver(store, wait_seconds=0)
