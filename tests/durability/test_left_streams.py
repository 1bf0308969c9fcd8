"""Streams that are suspended, closed, dropped or cancelled never keep a thread."""

import asyncio
import gc
import itertools

import pytest

from forkpoint.checkpoint.base import BaseCheckpointSaver
from forkpoint.errors import LeaseLostError, ThreadBusyError
from forkpoint.graph import START, StateGraph
from forkpoint.types import Command, interrupt
from support.durability import Watched, chain, in_thread, queueing, says, status_of
from support.graphs import PATIENCE, State, thread

T = thread("t")
END = {"log": ["a", "b", "c"]}


def three(saver):
    return chain(saver, a=says("a"), b=says("b"), c=says("c"))


def test_a_caller_takes_over_its_own_suspended_stream(open_saver):
    graph = three(open_saver(wait_seconds=0))
    stream = graph.stream({"log": []}, T)
    assert next(stream) == {"a": {"log": ["a"]}}
    with pytest.raises(ThreadBusyError, match="in use"):
        in_thread(graph.invoke, None, T).result(PATIENCE)
    assert graph.invoke(None, T) == END
    with pytest.raises(LeaseLostError):
        next(stream)
    assert (graph.get_state(T).values, status_of(graph.checkpointer)) == (END, "done")


def test_a_task_takes_over_its_own_suspended_stream(open_saver):
    graph = three(open_saver(wait_seconds=0))

    async def main():
        stream = graph.astream({"log": []}, T)
        await anext(stream)
        with pytest.raises(ThreadBusyError, match="in use"):
            await asyncio.create_task(graph.ainvoke(None, T))
        await graph.checkpointer.aprune(["t"])
        assert await graph.ainvoke(None, T) == END
        with pytest.raises(LeaseLostError):
            await anext(stream)

    asyncio.run(main())
    assert status_of(graph.checkpointer) == "done"


def test_another_caller_waits_for_a_suspended_stream(saver):
    other, refused = queueing(saver)
    stream = three(saver).stream({"log": []}, T)
    next(stream)
    second = in_thread(three(other).invoke, {"log": ["then"]}, T)
    assert refused.wait(PATIENCE)
    assert len(list(stream)) == 2
    assert second.result(PATIENCE) == {"log": [*"abc", "then", *"abc"]}


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_closing_a_stream_pauses_the_thread(saver, durability):
    graph = three(saver)
    for _ in graph.stream({"log": []}, T, durability=durability):
        break
    assert (saver.store.thread("t").lease, status_of(saver)) == (None, "paused")
    assert graph.get_state(T).next == ("b",)
    assert graph.invoke(None, T) == END


def test_a_stream_whose_thread_has_ended_is_taken_over(saver):
    graph = three(saver)
    stream = graph.stream({"log": []}, T)
    in_thread(next, stream).result(PATIENCE)
    assert graph.invoke(None, T) == END
    stream.close()
    assert status_of(saver) == "done"


def test_a_stream_whose_task_has_ended_is_taken_over(saver):
    graph = three(saver)

    async def main():
        stream = graph.astream({"log": []}, T)
        await asyncio.ensure_future(anext(stream))
        assert await graph.ainvoke(None, T) == END
        await stream.aclose()

    asyncio.run(main())
    assert status_of(saver) == "done"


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


def test_an_async_stream_that_is_dropped_or_outlived_by_its_loop_frees_the_thread(saver):
    graph, kept = three(saver), []

    async def main():
        async for _ in graph.astream({"log": []}, T):
            break
        assert await asyncio.create_task(graph.ainvoke(None, T)) == END
        kept.append(graph.astream({"log": []}, thread("u")))
        await anext(kept[0])

    asyncio.run(main())
    assert (saver.store.thread("u").lease, status_of(saver, "u")) == (None, "paused")


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("mode", ["updates", "values"])
def test_resuming_from_inside_the_loop(open_saver, mode, nested):
    def ask(state):
        return {"log": [interrupt("go?")]}

    builder = StateGraph(State).add_node("ask", chain(None, ask=ask) if nested else ask)
    builder.add_node("side", says("side")).add_edge(START, "ask").add_edge(START, "side")
    graph = builder.compile(checkpointer=open_saver(wait_seconds=0))
    results = []
    for _, chunk in graph.stream({"log": []}, T, stream_mode=mode, subgraphs=True):
        if "__interrupt__" in chunk and not results:
            # From another thread, which could not take over a lease that was still held.
            results.append(in_thread(graph.invoke, Command(resume="yes"), T).result(PATIENCE))

    async def main():
        config = thread("u")
        async for _, chunk in graph.astream({"log": []}, config, stream_mode=mode, subgraphs=True):
            if "__interrupt__" in chunk and len(results) == 1:
                answering = graph.ainvoke(Command(resume="yes"), config)
                results.append(await asyncio.create_task(answering))

    asyncio.run(main())
    assert results == [{"log": ["yes", "side"]}] * 2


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
    return builder.add_edge(["b", "nested"], "c").compile(checkpointer=saver)


@pytest.mark.parametrize("repeats", [1, 3])
@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@pytest.mark.slow
def test_cancellation_at_any_await_frees_the_thread(saver, durability, repeats):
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
        run = asyncio.create_task(graph.ainvoke({"log": []}, thread(chosen), durability=durability))
        await asyncio.wait([run])
        assert asyncio.all_tasks() == {asyncio.current_task()}
        return run.cancelled() or not run.result()

    graph = cancellable(saver, lambda: None)
    for chosen in itertools.takewhile(lambda n: asyncio.run(cancel_at(n)), itertools.count()):
        row = saver.store.thread(str(chosen))
        assert row is None or (row.lease is None and row.summary.status != "running")
        result = asyncio.run(graph.ainvoke(None if row else {"log": []}, thread(chosen)))
        assert result == {"log": [*"abxyc"]}
    assert chosen >= 3


def test_a_cancelled_waiter_leaves_the_owner_alone(saver):
    other, refused = queueing(saver)
    stream = three(saver).stream({"log": []}, T)
    next(stream)

    async def main():
        waiter = asyncio.create_task(three(other).ainvoke({"log": ["lost"]}, T))
        assert await asyncio.to_thread(refused.wait, PATIENCE)
        waiter.cancel()
        await asyncio.wait([waiter])

    asyncio.run(main())
    assert len(list(stream)) == 2
    assert three(saver).get_state(T).values == END


def test_a_cancelled_deletion_that_was_waiting_never_happens(saver):
    other, refused = queueing(saver)
    stream = three(saver).stream({"log": []}, T)
    next(stream)

    async def main():
        waiter = asyncio.create_task(other.adelete_thread("t"))
        assert await asyncio.to_thread(refused.wait, PATIENCE)
        waiter.cancel()
        await asyncio.wait([waiter])
        assert waiter.cancelled()
        assert len(list(stream)) == 2

    asyncio.run(main())
    assert three(saver).get_state(T).values == END
