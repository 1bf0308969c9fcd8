"""Factories of every kind, to copy into a folder. They note what happens to them in events.txt."""

import asyncio
import functools
import os
import sys
import threading
from contextlib import asynccontextmanager, contextmanager
from typing import TypedDict

import anyio

from forkpoint.graph import START, StateGraph


class State(TypedDict, total=False):
    text: str
    reply: str


def note(event):
    with open("events.txt", "a") as file:
        print(event, file=file)


def graph_of(answer):
    return StateGraph(State).add_node("answer", answer).add_edge(START, "answer")


def shout(state):
    note("node")
    if state["text"] == "fail" and not os.path.exists("fixed"):
        raise ValueError("not yet")
    if state["text"] == "hang":
        print("waiting", file=sys.stderr, flush=True)
        threading.Event().wait()
    return {"reply": state["text"].upper()}


def plain():
    return graph_of(shout).compile()


async def awaited():
    await asyncio.sleep(0)
    return graph_of(shout)


def with_defaults(checkpointer=None, *, debug=False):
    return graph_of(shout).compile(checkpointer=checkpointer)


@contextmanager
def managed():
    note("open")
    yield plain()
    note("close")


@asynccontextmanager
async def session():
    """Like an MCP session: a task group whose background task serves the nodes."""
    requests = asyncio.Queue()

    async def serve():
        while True:
            state, reply = await requests.get()
            reply.set_result(state)

    async def answer(state):
        assert asyncio.get_running_loop() is loop
        await requests.put((state, reply := loop.create_future()))
        return await asyncio.to_thread(shout, await reply)

    loop = asyncio.get_running_loop()
    async with anyio.create_task_group() as group:
        group.start_soon(serve)
        note("open")
        yield graph_of(answer)
        group.cancel_scope.cancel()
    note("close")


@asynccontextmanager
async def bridged():
    """Its sync node hands work to the factory's loop."""
    loop = asyncio.get_running_loop()

    def answer(state):
        return shout(asyncio.run_coroutine_threadsafe(asyncio.sleep(0, state), loop).result())

    note("open")
    yield graph_of(answer)
    note("close")


def returns_session():
    return session()


async def awaits_session():
    return session()


async def awaits_managed():
    return managed()


def configured(config):
    settings = config["configurable"]
    note(f"{settings.get('thread_id')} {settings.get('tone')}")
    return graph_of(lambda state: {"reply": settings["tone"]})


async def keyword_config(retries=1, *, config=None):
    return configured(config)


def needs_more(model, config, tools):
    return plain()


partial = functools.partial(needs_more, "small", tools=[])


def raises():
    raise KeyError("API_KEY")


@asynccontextmanager
async def raises_in_group():
    async with anyio.create_task_group():
        yield raises()


async def exits():
    sys.exit("no key")


@asynccontextmanager
async def slow_to_open():
    try:
        print("waiting", file=sys.stderr, flush=True)
        yield await asyncio.Event().wait()
    finally:
        note("close")


@contextmanager
def fails_to_close():
    yield plain()
    raise OSError("already gone")


@contextmanager
def yields_nothing():
    yield
    note("close")


async def undecorated():
    yield plain()
