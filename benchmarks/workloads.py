"""The programs that the benchmark times. Each runs unchanged on forkpoint and on LangGraph."""

from __future__ import annotations

import asyncio
import operator
import os
import random
import time
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Annotated, TypedDict

SYNC = {"durability": "sync"}

_letters = random.Random(0)
_WORDS = [
    "".join(_letters.choices("etaoinshrdlucmfwypvbg", k=_letters.randint(3, 9)))
    for _ in range(3000)
]


def prose(seed, size):
    """Seeded text that compresses about as well as English."""
    return " ".join(random.Random(seed).choices(_WORDS, k=size // 4))[:size]


def thread(name="t"):
    return {"configurable": {"thread_id": name}, "recursion_limit": 1_000_000}


def kind_of(db):
    return "memory" if db == "memory" else "postgres" if "://" in db else "sqlite"


def timed(work):
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


@dataclass
class Engine:
    package: str
    db: str
    delta: bool = False
    """Use LangGraph's opt-in DeltaChannel for keys with a reducer."""
    scale: int = 1
    encrypted: bool = False
    plugged: bool = False
    """Use ForkpointSaver in place of LangGraph's own."""

    def __post_init__(self):
        self.graph = import_module(f"{self.package}.graph")
        self.types = import_module(f"{self.package}.types")
        self.memory = import_module(f"{self.package}.checkpoint.memory").MemorySaver()
        self.kind = kind_of(self.db)

    @contextmanager
    def saver(self):
        if self.kind == "memory":
            yield self.memory
            return
        if self.plugged:
            with import_module("forkpoint.langgraph").ForkpointSaver(self.db) as saver:
                saver.setup()
                yield saver
            return
        module = import_module(f"{self.package}.checkpoint.{self.kind}")
        saver_class = getattr(module, f"{self.kind.title()}Saver")
        settings = {"encryption_key": os.urandom(32)} if self.encrypted else {}
        with saver_class.from_conn_string(self.db, **settings) as saver:
            saver.setup()
            yield saver

    @asynccontextmanager
    async def async_saver(self):
        if self.kind == "memory" or self.plugged:
            with self.saver() as saver:
                yield saver
            return
        module = import_module(f"{self.package}.checkpoint.{self.kind}.aio")
        saver_class = getattr(module, f"Async{self.kind.title()}Saver")
        async with saver_class.from_conn_string(self.db) as saver:
            await saver.setup()
            yield saver

    def builder(self, **keys):
        return self.graph.StateGraph(TypedDict("State", keys))

    def reduced(self, kind, reducer):
        if not self.delta:
            return Annotated[kind, reducer]

        def batch(value, writes):
            for write in writes:
                value = reducer(value, write)
            return value

        def batch_of_messages(value, writes):
            return reducer(value, [message for write in writes for message in write])

        channel = import_module("langgraph.channels.delta").DeltaChannel
        is_messages = reducer is self.graph.add_messages
        return Annotated[kind, channel(batch_of_messages if is_messages else batch)]

    def messages(self):
        return self.reduced(list, self.graph.add_messages)

    def looping(self, node, steps, schema=None, **keys):
        builder = self.graph.StateGraph(schema) if schema else self.builder(n=int, **keys)
        count = operator.attrgetter("n") if schema else operator.itemgetter("n")
        builder.add_node("work", node).add_edge(self.graph.START, "work")
        end = self.graph.END
        return builder.add_conditional_edges("work", lambda s: "work" if count(s) < steps else end)

    def agent(self, steps, window=None):
        from langchain_core.messages import AIMessage, RemoveMessage

        texts = [prose(i, 1000) for i in range(steps)]

        def reply(state):
            n = state["n"]
            dropped = [RemoveMessage(f"m{n - window}")] if window and n >= window else []
            return {"n": n + 1, "messages": [*dropped, AIMessage(texts[n], id=f"m{n}")]}

        return self.looping(reply, steps, messages=self.messages())

    def time_run(self, builder, given):
        """Seconds for one invoke, and its result, which must also be what was stored."""
        with self.saver() as saver:
            app = builder.compile(checkpointer=saver)
            seconds, result = timed(lambda: app.invoke(given, thread(), **SYNC))
            assert app.get_state(thread()).values == result
        return seconds, result


def loop(e):
    """2,000 steps of one node over a tiny state"""
    steps = 2000 * e.scale
    seconds, result = e.time_run(e.looping(lambda s: {"n": s["n"] + 1}, steps), {"n": 0})
    assert result["n"] == steps
    return seconds


def chain(e):
    """300 different nodes in a row"""
    names = [f"n{i}" for i in range(300 * e.scale)]
    builder = e.builder(n=int)
    for before, name in zip([e.graph.START, *names], names, strict=False):
        builder.add_node(name, lambda s: {"n": s["n"] + 1}).add_edge(before, name)
    seconds, result = e.time_run(builder, {"n": 0})
    assert result["n"] == len(names)
    return seconds


def agent(e):
    """500 steps that each add a 1 kB message"""
    steps = 500 * e.scale
    seconds, result = e.time_run(e.agent(steps), {"n": 0, "messages": []})
    assert len(result["messages"]) == steps
    return seconds


def chat(e, through_subgraph=False):
    """150 turns on one thread, 1 kB in and 1 kB out"""
    from langchain_core.messages import AIMessage, HumanMessage

    texts = [prose(i, 1000) for i in range(300 * e.scale // (3 if through_subgraph else 1))]
    builder = e.builder(messages=e.messages())
    builder.add_node("bot", lambda s: {"messages": [AIMessage(texts[len(s["messages"])])]})
    builder.add_edge(e.graph.START, "bot")
    if through_subgraph:
        inner, builder = builder.compile(), e.builder(messages=e.messages())
        builder.add_node("team", inner).add_edge(e.graph.START, "team")
    with e.saver() as saver:
        app = builder.compile(checkpointer=saver)

        def talk():
            for text in texts[::2]:
                app.invoke({"messages": [HumanMessage(text)]}, thread(), **SYNC)

        seconds, _ = timed(talk)
        assert [m.content for m in app.get_state(thread()).values["messages"]] == texts
    return seconds


def document(e):
    """300 steps that each rewrite one line of a 200 kB document"""
    steps = 300 * e.scale
    start = {f"s{i}": prose(i, 200) for i in range(1000)}
    lines = [prose(-i - 1, 200) for i in range(steps)]

    def edit(state):
        n = state["n"]
        return {"n": n + 1, "doc": {**state["doc"], f"s{n * 37 % 1000}": lines[n]}}

    seconds, result = e.time_run(e.looping(edit, steps, doc=dict), {"n": 0, "doc": start})
    assert result["doc"] != start
    return seconds


def fanout(e):
    """One step of 1,000 parallel Send tasks"""
    width = 1000 * e.scale
    builder = e.builder(out=Annotated[list, operator.add])
    builder.add_node("square", lambda x: {"out": [x * x]})
    builder.add_conditional_edges(
        e.graph.START, lambda s: [e.types.Send("square", i) for i in range(width)]
    )
    seconds, result = e.time_run(builder, {"out": []})
    assert result["out"] == [i * i for i in range(width)]
    return seconds


def concurrent(e):
    """100 threads of 20 async steps at once"""

    async def work(state):
        await asyncio.sleep(0)
        return {"n": state["n"] + 1}

    async def serve():
        async with e.async_saver() as saver:
            app = e.looping(work, 20).compile(checkpointer=saver)
            start = time.perf_counter()
            runs = (app.ainvoke({"n": 0}, thread(f"t{i}"), **SYNC) for i in range(100 * e.scale))
            assert all(result["n"] == 20 for result in await asyncio.gather(*runs))
            return time.perf_counter() - start

    return asyncio.run(serve())


def rewind(e):
    """Reopen a 300-step agent run, find the step at 80%, fork it and finish"""
    steps = 300 * e.scale
    builder, at = e.agent(steps), steps * 8 // 10
    with e.saver() as saver:
        builder.compile(checkpointer=saver).invoke({"n": 0, "messages": []}, thread(), **SYNC)
    with e.saver() as saver:
        app = builder.compile(checkpointer=saver)

        def travel():
            history = list(app.get_state_history(thread()))
            past = next(s for s in history if s.metadata["step"] == at)
            assert len(past.values["messages"]) == at
            return app.invoke(None, app.update_state(past.config, {"n": steps - 1}), **SYNC)

        seconds, result = timed(travel)
        assert len(result["messages"]) == at + 1
    return seconds


def reducer(e):
    """500 steps that each merge a record into a dict, with a custom reducer"""
    steps = 500 * e.scale
    notes = [prose(i, 300) for i in range(steps)]

    def find(state):
        n = state["n"]
        return {"n": n + 1, "found": {f"k{n}": {"note": notes[n], "tags": [n]}}}

    found = e.reduced(dict, lambda old, new: {**old, **new})
    seconds, result = e.time_run(e.looping(find, steps, found=found), {"n": 0})
    assert len(result["found"]) == steps
    return seconds


def window(e):
    """500 steps that each add a 1 kB message and keep the last 50"""
    seconds, result = e.time_run(e.agent(500 * e.scale, window=50), {"n": 0, "messages": []})
    assert len(result["messages"]) == 50
    return seconds


def pydantic(e):
    """300 steps that each add a model to a list in a Pydantic state"""
    from pydantic import BaseModel, create_model

    # At module level, where LangGraph looks for it when it reads.
    finding = create_model("Finding", __module__=__name__, text=(str, ...), score=(float, ...))
    globals()["Finding"] = finding
    findings = (e.reduced(list[finding], operator.add), [])
    schema: type[BaseModel] = create_model("State", n=(int, 0), findings=findings)
    steps = 300 * e.scale
    texts = [prose(i, 300) for i in range(steps)]

    def find(state):
        return {"n": state.n + 1, "findings": [finding(text=texts[state.n], score=0.5)]}

    seconds, result = e.time_run(e.looping(find, steps, schema), {"n": 0})
    assert len(result["findings"]) == steps
    return seconds


def subgraph(e):
    """50 chat turns, each answered by a subgraph"""
    return chat(e, through_subgraph=True)


def streaming(e):
    """1,000 steps, each streaming an update and five custom chunks"""
    steps, writer = 1000 * e.scale, import_module(f"{e.package}.config").get_stream_writer

    def work(state):
        for part in range(5):
            writer()(part)
        return {"n": state["n"] + 1}

    with e.saver() as saver:
        app = e.looping(work, steps).compile(checkpointer=saver)
        stream = app.stream({"n": 0}, thread(), stream_mode=["updates", "custom"], **SYNC)
        seconds, chunks = timed(lambda: list(stream))
        assert len(chunks) == 6 * steps
    return seconds


_ALL = (loop, chain, agent, chat, document, fanout, concurrent, rewind)
_ALL += (reducer, window, pydantic, subgraph, streaming)
WORKLOADS = {workload.__name__: workload for workload in _ALL}
CAN_USE_DELTA = {"agent", "chat", "rewind", "reducer", "window", "pydantic", "subgraph"}
