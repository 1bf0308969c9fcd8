"""Under `attach`, a stream that is left, cancelled or interrupted never keeps its thread."""

import asyncio
import gc
import itertools
import os
import signal
import threading

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

from forkpoint.checkpoint.base import BaseCheckpointSaver
from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.errors import LeaseLostError, ThreadBusyError
from forkpoint.langgraph import attach
from support.attached import chain, is_free, three
from support.durability import Watched, in_thread, says, status_of
from support.graphs import CONFIG as T
from support.graphs import PATIENCE, State, thread

END = {"log": ["a", "b", "c"]}
MODES = ["values", "updates", "tasks", "debug", ["updates", "messages", "custom"]]


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_breaking_off_a_stream_pauses_the_thread(saver, durability):
    graph = three(saver)
    for _ in graph.stream({"log": []}, T, durability=durability):
        break
    assert (is_free(saver), status_of(saver)) == (True, "paused")
    assert graph.invoke(None, T) == END


def test_a_caller_takes_over_its_own_suspended_stream(open_saver):
    saver = open_saver(wait_seconds=0)
    graph = three(saver)
    stream = graph.stream({"log": []}, T)
    next(stream)
    with pytest.raises(ThreadBusyError, match="in use"):
        in_thread(graph.invoke, None, T).result(PATIENCE)
    assert graph.invoke(None, T) == END
    with pytest.raises(LeaseLostError):
        next(stream)
    assert (graph.get_state(T).values, status_of(saver)) == (END, "done")


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_stream_dropped_in_a_reference_cycle_is_collected(saver):
    graph = three(saver)
    gc.disable()
    try:
        cycle = [graph.stream({"log": []}, T)]
        cycle.append(cycle)
        next(cycle[0])
        del cycle
        assert in_thread(graph.invoke, None, T).result(PATIENCE) == END
    finally:
        gc.enable()


def test_an_async_stream_that_is_dropped_or_outlived_by_its_loop_frees_the_thread(saver, caplog):
    graph, kept = three(saver), []

    async def main():
        async for _ in graph.astream({"log": []}, T):
            break
        assert await asyncio.create_task(graph.ainvoke(None, T)) == END
        kept.append(graph.astream({"log": []}, thread("u")))
        await anext(kept[0])

    asyncio.run(main())
    assert (is_free(saver, "u"), status_of(saver, "u")) == (True, "paused")
    assert graph.invoke(None, thread("u")) == END
    assert not caplog.records


def test_leaving_astream_events_frees_the_thread(saver):
    async def main():
        reached = asyncio.Event()

        async def wait(state):
            reached.set()
            await asyncio.Event().wait()

        events = chain(saver, a=says("a"), b=wait).astream_events({"log": []}, T, version="v2")
        await anext(events)
        await reached.wait()
        await events.aclose()
        assert await three(saver).ainvoke(None, T) == END

    asyncio.run(main())


def cancellable(saver, point):
    def node(name):
        async def run(state):
            point()
            await asyncio.sleep(0)
            return {"log": [name]}

        return run

    inner = chain(None, x=node("x"), y=node("y"))

    async def nested(state):
        return await inner.ainvoke({"log": []})

    builder = StateGraph(State).add_node("nested", nested)
    for name in "abc":
        builder.add_node(name, node(name))
    builder.add_edge(START, "a").add_edge("a", "b").add_edge("a", "nested")
    return attach(builder.add_edge(["b", "nested"], "c").compile(), saver)


@pytest.mark.slow
@pytest.mark.parametrize("repeats", [1, 3])
def test_cancellation_at_any_await_frees_the_thread(saver, repeats):
    async def cancel_at(chosen):
        """Cancel at one store call or node, and with `repeats` at the next ones too."""
        loop, points = asyncio.get_running_loop(), itertools.count()

        def point():
            if chosen <= next(points) < chosen + repeats:
                loop.call_soon_threadsafe(run.cancel)

        def around(name, call, *arguments):
            point()
            return call(*arguments)

        graph = cancellable(BaseCheckpointSaver(Watched(saver.store, around)), point)
        run = asyncio.create_task(graph.ainvoke({"log": []}, thread(chosen)))
        await asyncio.wait([run])
        return run.cancelled() or not run.result()

    graph = cancellable(saver, lambda: None)
    for chosen in itertools.takewhile(lambda n: asyncio.run(cancel_at(n)), itertools.count()):
        row = saver.store.thread(str(chosen))
        assert row is None or (row.lease is None and row.summary.status != "running"), chosen
        result = asyncio.run(graph.ainvoke(None if row else {"log": []}, thread(chosen)))
        assert result == {"log": [*"abxyc"]}, chosen
    assert chosen >= 3


@pytest.mark.parametrize("is_async", [False, True])
def test_ctrl_c_frees_the_thread_and_keeps_the_finished_steps(saver, is_async):
    def press(state):
        os.kill(os.getpid(), signal.SIGINT)
        threading.Event().wait(PATIENCE)

    async def apress(state):
        os.kill(os.getpid(), signal.SIGINT)
        await asyncio.sleep(PATIENCE)

    graph = chain(saver, a=says("a"), b=apress if is_async else press, c=says("c"))
    with pytest.raises(KeyboardInterrupt):
        asyncio.run(graph.ainvoke({"log": []}, T)) if is_async else graph.invoke({"log": []}, T)
    (info,) = saver.list_threads()
    assert (is_free(saver), info.status, info.reason, info.node) == (
        True,
        "failed",
        "cancelled",
        "b",
    )
    assert chain(saver, a=says("again"), b=says("b"), c=says("c")).invoke(None, T) == END


def ask(state):
    return {"log": [interrupt("the question")]}


def asking(saver, nested):
    builder = StateGraph(State).add_node("ask", chain(None, ask=ask) if nested else ask)
    builder.add_node("side", says("side")).add_edge(START, "ask").add_edge(START, "side")
    return attach(builder.compile(), saver)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("version", ["v1", "v2"])
@pytest.mark.parametrize("mode", MODES, ids=str)
def test_the_thread_is_free_when_an_interrupt_is_yielded(mode, version, nested):
    saver = MemorySaver(wait_seconds=0)
    graph = asking(saver, nested)
    options = {"stream_mode": mode, "version": version, "subgraphs": nested}
    free = [is_free(saver) for c in graph.stream({}, T, **options) if "the question" in repr(c)]

    async def main():
        chunks = graph.astream({}, thread("u"), **options)
        return [is_free(saver, "u") async for c in chunks if "the question" in repr(c)]

    assert set(free) == set(asyncio.run(main())) == {True}
    assert graph.invoke(Command(resume="yes"), T) == {"log": ["yes", "side"]}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("version", ["v1", "v2", "v3"])
def test_astream_events_holds_the_thread_and_frees_it_for_an_answer(version):
    saver, held, free = MemorySaver(wait_seconds=0), [], []
    graph = chain(saver, a=lambda state: held.append(not is_free(saver)), b=ask)

    async def main():
        events = graph.astream_events({}, T, version=version)
        async for event in await events if version == "v3" else events:
            if "Interrupt(value='the question'" in repr(event):
                free.append(is_free(saver))

    asyncio.run(main())
    assert (held, set(free), status_of(saver)) == ([True], {True}, "paused")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_astream_events_gives_the_events_of_the_plain_graph(version):
    async def events(graph):
        found = graph.astream_events({}, T, version=version)
        return [(e["event"], e["name"], "the question" in repr(e["data"])) async for e in found]

    plain = chain(None, {"checkpointer": InMemorySaver()}, ask=ask)
    assert asyncio.run(events(attach(plain, MemorySaver()))) == asyncio.run(events(plain))
