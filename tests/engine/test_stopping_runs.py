"""Cancellation, KeyboardInterrupt and drain each leave a resumable thread."""

import asyncio

import pytest

from engine.rig import Shared, ask, failing, mark
from forkpoint.errors import GraphDrained, NodeCancelledError
from forkpoint.func import task
from forkpoint.runtime import RunControl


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
