"""An attached graph works wherever its own class does, and its threads say how they stand."""

import asyncio
import itertools

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import EmptyInputError, GraphRecursionError, InvalidUpdateError
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.types import Command, RetryPolicy, interrupt

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.langgraph import ForkpointSaver, attach
from forkpoint.timeline import Timeline
from support.attached import chain, is_free, sequence, three
from support.durability import says, status_of
from support.graphs import CONFIG as T
from support.graphs import State, thread

END = {"log": ["a", "b", "c"]}


@pytest.fixture
def saver():
    return MemorySaver(wait_seconds=0)


def standing(saver):
    return [(info.status, info.node, info.reason) for info in saver.list_threads()]


def watching(saver, thread_id="t"):
    """A node that says whether its thread is held."""
    return lambda state: {"log": ["free" if is_free(saver, thread_id) else "held"]}


@pytest.mark.parametrize("where", [{"interrupt_before": ["b"]}, {"interrupt_after": ["a"]}])
def test_a_breakpoint_is_a_pause(saver, where):
    graph = three(saver)
    graph.invoke({}, T, **where)
    assert standing(saver) == [("paused", "b", None)]
    graph.update_state(T, {"value": 1})
    assert standing(saver) == [("paused", "b", None)]
    graph.invoke(None, T)
    assert standing(saver) == [("done", "c", None)]


def test_the_recursion_limit_is_a_failure(saver):
    graph = three(saver)
    with pytest.raises(GraphRecursionError):
        graph.invoke({}, {**T, "recursion_limit": 2})
    assert standing(saver) == [("failed", "c", "error")]
    assert "GraphRecursionError" in Timeline(saver).show("t").error.type
    assert (graph.invoke(None, T), status_of(saver)) == (END, "done")


def test_a_cancel_is_a_failure_with_its_reason(saver):
    async def main():
        async def cancel(state):
            run.cancel()
            await asyncio.Event().wait()

        run = asyncio.create_task(chain(saver, a=says("a"), b=cancel).ainvoke({}, T))
        await asyncio.wait([run])

    asyncio.run(main())
    assert standing(saver) == [("failed", "b", "cancelled")]


def test_refused_input_leaves_the_thread_as_it_stood(saver):
    graph = three(saver)
    with pytest.raises(EmptyInputError):
        graph.invoke(None, T)
    assert saver.store.thread("t") is None
    graph.invoke({}, T, interrupt_before=["b"])
    with pytest.raises(InvalidUpdateError, match="nobody"):
        graph.update_state(T, {}, "nobody")
    with pytest.raises(ValueError, match="recursion_limit"):
        graph.invoke(None, {**T, "recursion_limit": -1})
    assert (standing(saver), is_free(saver)) == ([("paused", "b", None)], True)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_task_has_its_timing_and_attempts(saver, is_async, monkeypatch):
    clock, attempts = [10**15], itertools.count(1)
    monkeypatch.setattr("forkpoint.langgraph.runs.now", lambda: clock[0])

    def flaky(state):
        clock[0] += 2_000_000
        if next(attempts) < 3:
            raise ConnectionError

    retry = RetryPolicy(initial_interval=0, jitter=False)
    builder = StateGraph(State).add_node(flaky, retry_policy=retry).add_edge(START, "flaky")
    graph = attach(builder.compile(), saver)
    asyncio.run(graph.ainvoke({}, T)) if is_async else graph.invoke({}, T)
    (ran,) = Timeline(saver).show("t@0").tasks
    assert (ran.attempts, ran.seconds) == (3, 6)


def test_each_step_is_committed_before_the_next_starts(saver):
    graph = chain(saver, a=says("a"), b=lambda _: {"value": Timeline(saver).value("t", "log")})
    assert graph.invoke({}, T)["value"] == ["a"]


def test_with_config_keeps_the_attachment_and_every_callback(saver):
    class Names(BaseCallbackHandler):
        def __init__(self):
            self.names = []

        def on_chain_start(self, *_, name, **__):
            self.names.append(name)

    plain, bound, given = sequence(a=watching(saver)).compile(), Names(), Names()
    graph = attach(plain, saver).with_config(callbacks=[bound], configurable={"thread_id": "t"})
    assert graph.invoke({}, {"callbacks": [given]}) == {"log": ["held"]}
    assert bound.names == given.names == ["LangGraph", "a"]
    assert Timeline(saver).show("t@0").tasks[0].attempts == 1
    assert (isinstance(graph, type(plain)), plain.checkpointer) == (True, None)


def test_a_batch_may_name_one_thread_twice():
    graph = chain(MemorySaver(), a=says("a"))
    configs = [T, T, thread("u")]
    graph.batch([{}] * 3, configs)
    asyncio.run(graph.abatch([{}] * 3, configs))
    assert [len(graph.get_state(config).values["log"]) for config in configs] == [4, 4, 2]


@pytest.mark.parametrize("way", ["node", "call", "call with config", "tool", "tool with metadata"])
def test_inside_another_graph_it_is_a_subgraph(saver, way):
    own = MemorySaver()
    inner = chain(own, a=says("a"), ask=lambda state: {"log": [interrupt("go?")]})
    as_tool = tool("inner", description="Runs it.")(lambda: inner.invoke({}))
    node = {
        "node": inner,
        "call": lambda state: inner.invoke({}),
        "call with config": lambda state, config: inner.invoke({}, config),
        "tool": lambda state: as_tool.invoke({}),
        "tool with metadata": lambda state: as_tool.invoke({}, {"metadata": {"a": 1}}),
    }[way]
    graph = chain(saver, inner=node)
    graph.invoke({}, T)
    assert standing(saver) == [("paused", "inner", None)]
    assert graph.invoke(Command(resume="yes"), T) == {"log": ["a", "yes"]}
    assert standing(own) == []


def test_attaching_again_replaces_the_database(saver):
    first = MemorySaver()
    graph = attach(chain(first, a=watching(saver)), saver)
    assert graph.invoke({}, T) == {"log": ["held"]}
    assert (standing(first), standing(saver)) == ([], [("done", "a", None)])


def test_an_entrypoint(saver):
    doubled = []

    @task
    def double(number):
        doubled.append(is_free(saver))
        return 2 * number

    @entrypoint()
    def flow(number, *, previous=None):
        return double(number).result() + interrupt("add?") + (previous or 0)

    graph = attach(flow, saver)
    for total in (7, 14):
        graph.invoke(3, T)
        assert standing(saver) == [("paused", "flow", None)]
        assert graph.invoke(Command(resume=1), T) == total
    assert (doubled, status_of(saver)) == ([False, False], "done")


@pytest.mark.parametrize("way", ["copy", "config"])
def test_a_server_may_replace_the_checkpointer(saver, way):
    theirs, graph, config = InMemorySaver(), three(saver), T
    if way == "copy":
        graph = graph.copy({"checkpointer": theirs})
    else:
        config = {"configurable": {"thread_id": "t", "__pregel_checkpointer": theirs}}
    assert graph.invoke({}, config) == END
    assert theirs.get(T)["channel_values"]["log"] == END["log"]
    assert saver.store.thread("t") is None


def test_a_server_may_put_in_another_forkpoint_saver(saver):
    graph = chain(MemorySaver(), a=watching(saver)).copy({"checkpointer": ForkpointSaver(saver)})
    assert graph.invoke({}, T) == {"log": ["held"]}


def test_what_cannot_be_attached_is_refused(saver):
    with pytest.raises(TypeError, match=r"compile\(\) first"):
        attach(sequence(a=says("a")), saver)
    with pytest.raises(ValueError, match="no durability 'later'"):
        attach(three(saver), saver, durability="later")
    with pytest.raises(TypeError, match="wait_seconds"):
        attach(three(saver), saver, wait_seconds=1)
    with pytest.raises(ValueError, match="thread_id"):
        three(saver).invoke({})
