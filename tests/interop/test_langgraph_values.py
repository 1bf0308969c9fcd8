"""LangGraph's own values, graphs and interrupt() inside a forkpoint graph."""

import asyncio
import operator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypedDict

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph import graph as their_graph
from langgraph import types as theirs
from langgraph.checkpoint.memory import InMemorySaver

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.errors import NodeTimeoutError
from forkpoint.func import task
from forkpoint.graph import START, StateGraph, add_messages
from forkpoint.prebuilt import ToolNode
from forkpoint.types import Command, Send, interrupt
from forkpoint.workers.payloads import Submission

CONFIG = {"configurable": {"thread_id": "t"}}
CALL = {"messages": [AIMessage("", tool_calls=[{"name": "act", "args": {}, "id": "1"}])]}


class State(TypedDict, total=False):
    log: Annotated[list, operator.add]
    messages: Annotated[list, add_messages]
    item: Any


@dataclass
class Update:
    log: Any


def build(node, **options):
    builder = StateGraph(State).add_node("a", node, **options).add_edge(START, "a")
    return builder.add_node("b", lambda state: {"log": [state.get("item", "b")]})


def app(node, **options):
    return build(node, **options).compile(MemorySaver())


def tool_node(body, **options):
    return ToolNode([tool("act", description="Acts.")(body)], **options)


def their_app(node, checkpointer=None, **options):
    builder = their_graph.StateGraph(State).add_node("inner", node).add_edge(START, "inner")
    return builder.compile(checkpointer, **options)


def ask(state):
    return {"item": theirs.interrupt("ok?")}


@pytest.mark.parametrize(
    ("result", "log"),
    [
        (theirs.Command(update={"log": ["a"]}, goto="b"), ["in", "a", "b"]),
        ([{"log": ["a"]}, theirs.Command(goto=[theirs.Send("b", {"item": 1})])], ["in", "a", 1]),
        (Command(goto=theirs.Send("b", {"item": 1})), ["in", 1]),
        (theirs.Command(goto=Send("b", {"item": 1})), ["in", 1]),
        (theirs.Send("b", {"item": 1}), ["in", 1]),
        ({"log": theirs.Overwrite(["new"])}, ["new"]),
        (Update(theirs.Overwrite(["new"])), ["new"]),
        (Command(update=[("log", theirs.Overwrite(["new"]))]), ["new"]),
    ],
)
def test_a_result_or_an_update_means_what_ours_would(result, log):
    graph = app(lambda state: result)
    assert graph.invoke({"log": ["in"]}, CONFIG)["log"] == log
    other = {"configurable": {"thread_id": "other"}}
    graph.invoke({"log": ["in"]}, other, interrupt_before=["a"])
    graph.update_state(other, result, as_node="a")
    assert graph.invoke(None, other)["log"] == log


def test_a_router_sends_and_a_command_answers():
    builder = build(lambda state: {"item": interrupt("?")})
    builder.add_conditional_edges("a", lambda state: [theirs.Send("b", state)], ["b"])
    graph = builder.compile(MemorySaver())
    graph.invoke({}, CONFIG)
    assert graph.invoke(theirs.Command(resume=False), CONFIG)["log"] == [False]


def test_a_submitted_command_is_stored_as_ours():
    given = theirs.Command(update={"log": theirs.Overwrite([])}, goto=theirs.Send("b", 1))
    submission = Submission.of(given, None, None)
    assert submission.given().goto == [Send("b", 1)]
    assert b"langgraph" not in submission.packed()


def test_a_command_reaches_the_parent_from_either_kind_of_subgraph():
    def leave(state):
        return theirs.Command(graph=theirs.Command.PARENT, update={"item": 1}, goto="b")

    for inner in build(leave).compile(), their_app(leave):
        assert app(inner).invoke({}, CONFIG)["log"] == [1]


def test_a_tool_returns_a_command():
    answer = ToolMessage("ok", tool_call_id="1")
    node = tool_node(lambda: theirs.Command(update={"messages": [answer]}, goto="b"))
    state = app(node).invoke(CALL, CONFIG)
    assert (state["log"], state["messages"][-1].content) == (["b"], "ok")


def test_policies_and_annotations():
    attempts = []

    async def slow(state) -> theirs.Command[Literal["b"]]:
        attempts.append(1)
        await asyncio.Event().wait()

    retry = theirs.RetryPolicy(initial_interval=0, jitter=False, max_attempts=2)
    graph = app(slow, retry_policy=retry, timeout=theirs.TimeoutPolicy(run_timeout=0.05))
    with pytest.raises(NodeTimeoutError):
        asyncio.run(graph.ainvoke({}, CONFIG))
    assert len(attempts) == 2
    assert list(graph.nodes["a"].destinations) == ["b"]


def dropping(graph):
    return lambda state: graph.invoke({}) and None


WAYS_IN = {
    "node": lambda graph: graph,
    "called": dropping,
    "streamed": lambda graph: lambda state: list(graph.stream({})) and None,
    "runnable": lambda graph: RunnableLambda(dropping(graph)),
    "tool": lambda graph: tool_node(lambda: str(graph.invoke({})), handle_tool_errors=True),
    "task": lambda graph: lambda state: task(dropping(graph))(1).result(),
    "subgraph": lambda graph: build(dropping(graph)).compile(),
}


@pytest.mark.parametrize("callbacks", [None, [BaseCallbackHandler()]], ids=["plain", "traced"])
@pytest.mark.parametrize("way", WAYS_IN)
def test_a_langgraph_graph_may_run_but_not_pause(way, callbacks):
    config = {**CONFIG, "callbacks": callbacks}
    ran = []
    app(WAYS_IN[way](their_app(lambda state: ran.append(1)))).invoke(CALL, config)
    assert ran == [1]
    for paused in their_app(ask), their_app(ask, InMemorySaver(), interrupt_before=["inner"]):
        graph = app(WAYS_IN[way](paused))
        with pytest.raises(RuntimeError, match=r"paused.*forkpoint\.langgraph\.attach"):
            graph.invoke(CALL, config)
        with pytest.raises(RuntimeError, match="paused"):
            asyncio.run(graph.ainvoke(None, config))
        assert next(graph.checkpointer.list_threads()).status == "failed"


def test_a_node_may_deal_with_a_pause_itself():
    inner, own = their_app(ask, InMemorySaver()), {"configurable": {"thread_id": "own"}}

    def report(state):
        return {"item": inner.invoke({}, own)["__interrupt__"][0].value}

    async def report_from_a_runnable(state):
        return await RunnableLambda(same_id).ainvoke({})

    async def same_id(_):
        return {"item": (await inner.ainvoke({}, CONFIG))["__interrupt__"][0].value}

    def answer(state):
        inner.invoke({}, own)
        return {"item": inner.invoke(theirs.Command(resume="yes"), own)["item"]}

    assert app(report).invoke({}, CONFIG)["item"] == "ok?"
    assert asyncio.run(app(report_from_a_runnable).ainvoke({}, CONFIG))["item"] == "ok?"
    assert app(answer).invoke({}, CONFIG)["item"] == "yes"
    with pytest.raises(RuntimeError, match="'a' ran a graph"):
        app(lambda state: inner.invoke({}, own)).invoke({}, CONFIG)


@pytest.mark.parametrize("node", [ask, tool_node(lambda: ask({}), handle_tool_errors=True)])
def test_langgraphs_interrupt_is_refused(node):
    with pytest.raises(RuntimeError, match=r"'a' called LangGraph's own interrupt\(\)"):
        app(node).invoke(CALL, CONFIG)


def test_parallel_hand_offs_keep_every_update_and_goto():
    def hand_off(name, goto):
        command = Command(graph=Command.PARENT, update={"log": [name]}, goto=goto)
        return tool(name, description="Hands off.")(lambda: command)

    tools = [hand_off("x", [Send("b", {"item": 1})]), hand_off("y", Send("b", {"item": 2}))]
    graph = app(build(ToolNode([*tools, hand_off("z", "b")])).compile())
    calls = [{"name": name, "args": {}, "id": name} for name in "xyz"]
    state = graph.invoke({"messages": [AIMessage("", tool_calls=calls)]}, CONFIG)
    assert state["log"] == ["x", "y", "z", "b", 1, 2]
