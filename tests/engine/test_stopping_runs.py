"""Cancellation, KeyboardInterrupt and drain each leave a resumable thread."""

import asyncio
import gc
import threading

import pytest
from langchain_core.tools import tool

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.errors import GraphDrained, NodeCancelledError, ThreadBusyError
from forkpoint.func import task
from forkpoint.graph import START, StateGraph
from forkpoint.prebuilt import ToolNode
from forkpoint.runtime import RunControl
from forkpoint.serialization import register_type
from support.calling_styles import Shared, Trail, ask, failing, mark
from support.graphs import PATIENCE

CALL = {"name": "charge", "args": {}, "id": "1", "type": "tool_call"}


def nested_in(rig, builder):
    return rig.build("START>inner", Shared, inner=builder.compile())


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("shape", ["alone", "parallel", "subgraph", "task"])
def test_an_exit_passes_through_and_the_thread_goes_on(rig, error, shape):
    body = failing(mark("b"), error=error)
    called = task(rig.function(body))

    def caller(state):
        return (yield rig.result(called(state)))

    edges = "START>a>b>c a>z" if shape == "parallel" else "START>a>b>c"
    builder = rig.build(edges, Shared, b=caller if shape == "task" else body)
    thread = rig.thread(nested_in(rig, builder) if shape == "subgraph" else builder)

    async def interrupted():
        # Caught inside the task, as a server would; asyncio itself stops the loop on these.
        with pytest.raises(error):
            await thread.app.ainvoke({}, thread.config)

    if rig.is_async:
        try:
            rig.runner.run(interrupted())
        except error:
            pytest.fail("The event loop was stopped before the run could clean up.")
    else:
        with pytest.raises(error):
            thread.start()
    assert thread.status == "failed"
    assert [word for word in thread.resume()["trail"] if word != "z"] == ["a", "b", "c"]
    assert rig.ran.count("a") == 1


@pytest.mark.parametrize("shape", ["alone", "parallel", "subgraph"])
def test_a_cancelled_run_stops_its_node_and_frees_the_thread(async_rig, open_saver, shape):
    rig, entered, events = async_rig, asyncio.Event(), []

    async def hang(state):
        if not entered.is_set():
            entered.set()
            try:
                await asyncio.Event().wait()
            finally:
                events.append("stopped")
        return {"trail": ["b"]}

    builder = rig.build("START>a>b a>z" if shape == "parallel" else "START>a>b", Shared, b=hang)
    builder = nested_in(rig, builder) if shape == "subgraph" else builder
    thread = rig.thread(builder, open_saver(wait_seconds=0))

    async def cancel():
        run = asyncio.create_task(thread.app.ainvoke({}, thread.config))
        await entered.wait()
        run.cancel()
        with pytest.raises(asyncio.CancelledError):
            await run
        return asyncio.all_tasks() - {asyncio.current_task()}

    assert rig.runner.run(cancel()) == set()
    assert events == ["stopped"]
    assert thread.resume()["trail"][:2] == ["a", "b"]
    assert rig.ran.count("a") == 1


def test_a_node_that_cancels_itself_is_a_failure(async_rig):
    body = failing(mark("a"), error=asyncio.CancelledError)
    thread = async_rig.thread(async_rig.build("START>a", a=body))
    with pytest.raises(NodeCancelledError, match="'a'"):
        thread.start()
    assert thread.resume()["trail"] == ["a"]


def test_subgraphs_gathered_in_one_node_do_not_outlive_its_pause(async_rig, saver):
    rig = async_rig
    quick = rig.build("START>size", size=ask("size")).compile()
    slow = rig.build("START>a>b>c>pay", pay=ask("pay")).compile()

    async def both(state):
        results = await asyncio.gather(quick.ainvoke({}), slow.ainvoke({}))
        return {"trail": [word for result in results for word in result["trail"]]}

    thread = rig.thread(rig.build("START>both", both=both), saver)

    async def pause():
        await thread.app.ainvoke({}, thread.config)
        return asyncio.all_tasks() - {asyncio.current_task()}

    assert rig.runner.run(pause()) == set()
    for _ in range(2):
        if ids := thread.ids:
            thread.answer({id: question.upper() for question, id in ids.items()})
    assert thread.trail == ["size=SIZE", "a", "b", "c", "pay=PAY"]


@pytest.mark.parametrize("nested", [False, True])
def test_a_drain_stops_between_steps(rig, saver, nested):
    def drain(state, runtime):
        runtime.control.request_drain("deploy")
        return {"trail": [runtime.drain_reason]}

    builder = rig.build("START>a>b", Shared, a=drain)
    thread = rig.thread(nested_in(rig, builder) if nested else builder, saver)
    with pytest.raises(GraphDrained) as caught:
        thread.invoke({}, control=RunControl())
    assert (caught.value.reason, thread.status, rig.ran) == ("deploy", "paused", ["a"])
    assert thread.state().tasks[0].error is None
    assert thread.resume()["trail"] == ["deploy", "b"]
    assert rig.ran == ["a", "b"]


def test_a_drain_before_the_first_step_keeps_the_input(rig):
    thread, control = rig.thread(rig.build("START>a")), RunControl()
    control.request_drain()
    with pytest.raises(GraphDrained):
        thread.invoke({"trail": ["input"]}, control=control)
    assert thread.resume()["trail"] == ["input", "a"]


def test_a_drain_in_the_last_step_lets_the_run_finish(rig):
    control = RunControl()
    thread = rig.thread(rig.build("START>a", a=lambda state: control.request_drain()))
    thread.invoke({}, control=control)
    assert thread.status == "done"


def test_a_drain_does_not_hide_a_breakpoint(rig):
    """A caller continues a drained run without a second look, which would pass the breakpoint."""
    control = RunControl()
    builder = rig.build("START>a>refund", a=lambda state: control.request_drain())
    thread = rig.thread(builder, interrupt_before=["refund"])
    try:
        thread.invoke({}, control=control)
    except GraphDrained:
        thread.resume()
    assert thread.state().next == ("refund",)


@pytest.mark.parametrize("shape", ["alone", "parallel", "subgraph", "task", "router", "tool"])
def test_a_cancelled_run_keeps_its_lease_until_its_sync_code_ends(async_rig, open_saver, shape):
    rig, entered, may_end = async_rig, threading.Event(), threading.Event()

    def charge(state):
        entered.set()
        assert may_end.wait(PATIENCE)
        return [] if shape == "router" else {"trail": ["b"]}

    async def caller(state):
        return await task(charge)(state)

    async def call_tool(state):
        await ToolNode([tool("charge", description="Pay")(lambda: charge(state))]).ainvoke([CALL])
        return {"trail": ["b"]}

    action = {"task": caller, "router": None, "tool": call_tool}.get(
        shape, rig.blocking(charge, "b")
    )
    builder = rig.build("START>b START>z" if shape == "parallel" else "START>b", Shared, b=action)
    if shape == "router":
        builder.add_conditional_edges("b", charge)
    builder = nested_in(rig, builder) if shape == "subgraph" else builder
    thread = rig.thread(builder, open_saver(wait_seconds=0))

    async def cancel():
        run = asyncio.create_task(thread.app.ainvoke({}, thread.config))
        await asyncio.to_thread(entered.wait, PATIENCE)
        run.cancel()
        await asyncio.wait([run])

    rig.runner.run(cancel())
    assert thread.status == "failed"
    with pytest.raises(ThreadBusyError):
        thread.resume()
    may_end.set()
    thread.app.checkpointer = open_saver()
    assert thread.resume()["trail"][0] == "b"


def test_a_step_that_timed_out_keeps_its_lease_until_its_sync_node_ends(rig):
    may_end = threading.Event()
    builder = rig.build("START>a", a=rig.blocking(lambda state: may_end.wait(PATIENCE) and {}, "a"))
    thread = rig.thread(builder, MemorySaver(wait_seconds=0))
    thread.app.step_timeout = 0.05
    with pytest.raises(TimeoutError):
        thread.start()
    with pytest.raises(ThreadBusyError):
        thread.resume()
    may_end.set()


def test_a_stream_leaves_the_garbage_collector_as_it_was(rig):
    before, seen = (gc.callbacks[:], gc.isenabled()), []
    register_type(Probe, encode=lambda probe: 0, decode=lambda _: seen.append(gc.isenabled()))
    thread = rig.thread(rig.build("START>a"))
    thread.start(item=Probe())
    list(thread.stream({}))
    assert (gc.callbacks, gc.isenabled()) == before
    assert set(seen) == {True}


class Probe:
    pass


def test_a_sync_router_never_runs_on_the_event_loop(async_rig):
    threads = []

    def router(state):
        threads.append(threading.current_thread())
        return "a" if len(threads) < 50 else []

    async_rig.thread(async_rig.build("START>a").add_conditional_edges("a", router)).start()
    assert threading.current_thread() not in threads


def test_no_task_outlives_a_run_that_is_cancelled_twice():
    async def main():
        started, cleaning, ended = asyncio.Barrier(3), asyncio.Barrier(3), []

        async def work(state):
            try:
                await started.wait()
                await asyncio.Event().wait()
            finally:
                try:
                    await cleaning.wait()
                    await asyncio.Event().wait()
                finally:
                    ended.append(True)

        builder = StateGraph(Trail).add_node("a", work).add_node("b", work)
        graph = builder.add_edge(START, "a").add_edge(START, "b").compile()
        run = asyncio.create_task(graph.ainvoke({}))
        for barrier in (started, cleaning):
            await barrier.wait()
            run.cancel()
        await asyncio.wait([run])
        assert (run.cancelled(), ended) == (True, [True, True])
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(main())
