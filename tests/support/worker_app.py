"""The graphs that the tests' workers serve. Nodes leave their traces in $WORKER_FOLDER."""

import asyncio
import logging
import operator
import os
import signal
import time
from pathlib import Path
from typing import Annotated, TypedDict

from forkpoint.func import entrypoint, task
from forkpoint.graph import END, START, StateGraph
from forkpoint.types import interrupt

STEPS = 10


class State(TypedDict, total=False):
    log: Annotated[list, operator.add]
    n: int


def folder():
    return Path(os.environ["WORKER_FOLDER"])


def note(config, what):
    with open(folder() / "effects", "a") as file:
        file.write(f"{config['configurable']['thread_id']} {what} {os.getpid()}\n")


def chain(*nodes, **options):
    made, previous = StateGraph(State), START
    for node in nodes:
        made.add_node(node).add_edge(previous, node.__name__)
        previous = node.__name__
    return made.compile(**options)


def first(state, config):
    note(config, "first")
    logging.getLogger("app").warning("Connecting to postgresql://app:hunter2@db/shop")
    return {"log": ["first"]}


def last(state, config):
    note(config, "last")
    return {"log": ["last"]}


def gate(state, config):
    note(config, "gate")
    while not (folder() / "open").exists():
        time.sleep(0.01)
    return {"log": ["gate"]}


async def sleep(state, config):
    note(config, "sleep")
    await asyncio.Event().wait()


async def block(state, config):
    return gate(state, config)


def ask(state, config):
    note(config, "ask")
    return {"log": [interrupt("Ship it?"), interrupt("Really?")]}


def fail(state, config):
    note(config, "fail")
    if not (folder() / "open").exists():
        raise ValueError("out of stock")
    return {"log": ["mended"]}


def leave(state):
    raise SystemExit(3)


def kill(state, config):
    note(config, "kill")
    while not (folder() / "fuse").exists():
        time.sleep(0.01)
    (folder() / "fuse").unlink()
    os.kill(os.getpid(), signal.SIGKILL)


def settings(state, config, runtime):
    return {"log": [config["configurable"]["model"], runtime.context]}


async def count(state, config, runtime):
    """Its note says which checkpoint it ran from, and when it began."""
    note(config, f"{runtime.execution_info.checkpoint_id}@{time.time()}")
    await asyncio.sleep(float(os.environ.get("WORKER_STEP_SECONDS", "0")))
    return {"log": [state["n"]], "n": state["n"] + 1}


@task
def double(number):
    return 2 * number


@entrypoint()
def flow(number):
    return double(number).result() + 1


plain = chain(first, last)
gated = chain(first, gate, last)
nested = StateGraph(State).add_node("inner", gated).add_edge(START, "inner").compile()
sleeping = chain(first, sleep)
blocking = chain(block)
asking = chain(first, ask, last)
stopping = chain(first, last, interrupt_before=["last"])
failing = chain(first, fail)
leaving = chain(leave)
killing = chain(first, kill)
configured = chain(settings)
counting = (
    StateGraph(State)
    .add_node(count)
    .add_edge(START, "count")
    .add_conditional_edges("count", lambda state: "count" if state["n"] < STEPS else END)
    .compile()
)

GRAPHS = {name: graph for name, graph in list(globals().items()) if hasattr(graph, "stream")}


def signal_self_at(point, number):
    """Before the ledger's call `point`, or with a "+" after it, and only the first time."""
    from forkpoint.workers.run_table import RunTable

    name = point.rstrip("+")
    real = getattr(RunTable, name)

    def call(*arguments):
        setattr(RunTable, name, real)
        result = real(*arguments) if point.endswith("+") else None
        (folder() / "signalled").touch()
        os.kill(os.getpid(), number)
        return result if point.endswith("+") else real(*arguments)

    setattr(RunTable, name, call)


if fault := os.environ.get("WORKER_FAULT"):
    signal_self_at(fault.split()[0], signal.Signals[fault.split()[1]])
