"""Seeded runs that mix in-place edits, parallel tasks, pauses, retries, cancels and closed streams.

Every checkpoint must be what the next node saw, and every edit must count exactly once.
"""

import asyncio
import operator
import random
from collections import Counter
from contextlib import aclosing, closing, suppress
from typing import Annotated, TypedDict

import pytest

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.graph import START, StateGraph
from forkpoint.types import Command, RetryPolicy, interrupt

pytestmark = pytest.mark.filterwarnings("ignore:Node .* had finished")
CONFIG = {"configurable": {"thread_id": "t"}}


def tally(counts, more):
    counts.setdefault("by", Counter()).update(more)
    return counts


class State(TypedDict):
    rows: list
    log: Annotated[list, operator.add]
    counts: Annotated[dict, tally]


def marks(state):
    return sorted(mark for row in state["rows"] for mark in row["marks"])


def summary(state):
    return marks(state), list(state["log"]), dict(state["counts"].get("by", {}))


class Program:
    """Steps of one to three nodes, each step followed by a node that only looks."""

    def __init__(self, seed, is_async):
        self.random, self.is_async = random.Random(seed), is_async
        self.size = self.random.choice([3, 3, 1500])
        self.seen, self.editors, self.names = {}, [], []
        self.cancel = None
        builder, before = StateGraph(State), START
        for step in range(self.random.randint(2, 4)):
            names = [f"n{step}{i}" for i in range(self.random.randint(1, 3))]
            for name in names:
                retries = self.random.choice([None, RetryPolicy(0, jitter=False)])
                builder.add_node(name, self.node(name, len(names) == 1), retry_policy=retries)
                builder.add_edge(before, name)
                if self.random.random() < 0.4:
                    builder.add_conditional_edges(name, self.router())
            before = f"look{step}"
            builder.add_node(before, self.looker(before)).add_edge(names, before)
            self.names += names
        self.graph = builder.compile(checkpointer=MemorySaver())

    def looker(self, name):
        return lambda state: self.seen.setdefault(name, []).append(summary(state))

    def router(self):
        failures = [ConnectionError] * (self.random.random() < 0.3)

        def route(state):
            if failures:
                raise failures.pop()
            return []

        return route

    def node(self, name, is_alone):
        chance = self.random.random
        edits, returns, asks = chance() < 0.7, is_alone and chance() < 0.5, chance() < 0.25
        mishaps = [self.random.choice(["fail", "cancel"]) for _ in range(2) if chance() < 0.25]
        row, turns = self.random.randrange(self.size), self.random.randrange(6)
        self.editors += [name] * edits

        def body(state):
            if edits:
                state["rows"][row]["marks"].append(name)
            mishap = mishaps.pop() if mishaps else None
            if mishap == "cancel" and self.cancel:
                self.cancel()
            elif mishap:
                raise ConnectionError
            if asks:
                interrupt(name)
            rows = {"rows": list(state["rows"])} if returns else {}
            return {"log": [name], "counts": {name: 1}, **rows}

        async def coroutine(state):
            for _ in range(turns):
                await asyncio.sleep(0)
            result = body(state)
            for _ in range(turns):
                await asyncio.sleep(0)
            return result

        return coroutine if self.is_async and chance() < 0.7 else body

    def run(self, given):
        """One call, which may be cut short."""
        chunks = self.random.choice([1, 2, 3, 99])
        options = {"durability": self.random.choice(["sync", "async", "exit"])}
        with suppress(ConnectionError, asyncio.CancelledError):
            if self.is_async:
                asyncio.run(self.consume(self.graph.astream(given, CONFIG, **options), chunks))
            else:
                with closing(self.graph.stream(given, CONFIG, **options)) as stream:
                    list(zip(range(chunks), stream, strict=False))

    async def consume(self, stream, chunks):
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        self.cancel = lambda: loop.call_soon_threadsafe(task.cancel)
        async with aclosing(stream):
            async for _ in stream:
                if not (chunks := chunks - 1):
                    break


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("seed", range(60))
@pytest.mark.slow
def test_every_checkpoint_is_what_the_next_node_saw(seed, is_async):
    program = Program(seed, is_async)
    graph = program.graph
    program.run({"rows": [{"id": n, "marks": []} for n in range(program.size)]})
    for _ in range(200):
        if not (state := graph.get_state(CONFIG)).next:
            break
        answers = {question.id: True for question in state.interrupts}
        program.run(Command(resume=answers) if answers else None)

    counts = dict.fromkeys(program.names, 1)
    assert summary(state.values) == (sorted(program.editors), program.names, counts)
    for snapshot in graph.get_state_history(CONFIG):
        for name in set(snapshot.next) & program.seen.keys():
            assert all(seen == summary(snapshot.values) for seen in program.seen[name])
