"""Runnables, callbacks, chat models and ToolNode inside running graphs."""

import threading
from typing import Generic

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.constants import TAG_NOSTREAM
from forkpoint.graph import START, MessagesState, StateGraph
from forkpoint.prebuilt import ToolNode, tools_condition
from forkpoint.timeline import Timeline
from forkpoint.types import Command, interrupt
from support.calling_styles import ask, asked, failing, mark
from support.graphs import PATIENCE
from support.programs import run_program

HELLO = {"messages": [("user", "hello")]}


def model_saying(text):
    return GenericFakeChatModel(messages=iter([text]))


def replying(rig, model):
    def reply(state):
        return {"messages": [(yield rig.inside(model, "invoke", state["messages"]))]}

    return reply


def texts(chunks):
    return [message.text for message, _ in chunks]


def test_runnables_are_nodes_and_routers_and_can_ask(rig):
    chain = RunnableLambda(lambda state: state) | RunnableLambda(ask("way"))
    builder = rig.build("START>a b", a=chain)
    thread = rig.thread(builder.add_conditional_edges("a", RunnableLambda(lambda state: "b")))
    assert asked(thread.start()) == ["way"]
    assert thread.answer("on")["trail"] == ["way=on", "b"]


class Tracer(BaseCallbackHandler):
    run_inline = True

    def __init__(self):
        self.paths, self.endings = {}, {}

    def on_chain_start(self, serialized, inputs, *, run_id, parent_run_id=None, name=None, **_):
        self.paths[run_id] = f"{self.paths.get(parent_run_id, '')}/{name}"

    def on_chat_model_start(self, serialized, messages, **details):
        self.on_chain_start(serialized, messages, **{**details, "name": "model"})

    def on_chain_end(self, outputs, *, run_id, **_):
        self.endings[self.paths[run_id]] = "ok"

    on_llm_end = on_chain_end

    def on_chain_error(self, error, *, run_id, **_):
        self.endings[self.paths[run_id]] = type(error).__name__


def test_callbacks_see_nested_runs_without_the_config_being_passed(rig):
    inner = rig.build("START>reply", MessagesState, reply=replying(rig, model_saying("hi")))
    builder = rig.build("START>inner", MessagesState, inner=inner.compile(name="child"))
    thread, tracer = rig.thread(builder, name="root"), Tracer()
    thread.invoke(HELLO, {**thread.config, "callbacks": [tracer]})
    parts = ["", "root", "inner", "child", "reply", "model"]
    assert tracer.endings == {"/".join(parts[:end]): "ok" for end in range(2, 7)}


def test_callbacks_see_a_failure_at_each_level(rig):
    thread, tracer = rig.thread(rig.build("START>a", a=failing(mark("a"))), name="root"), Tracer()
    with pytest.raises(ConnectionError):
        thread.invoke({}, {**thread.config, "callbacks": [tracer], "run_name": "named"})
    assert tracer.endings == {"/named": "ConnectionError", "/named/a": "ConnectionError"}


def test_a_model_that_is_invoked_streams_its_tokens_once(rig, saver):
    builder = rig.build("START>reply", MessagesState, reply=replying(rig, model_saying("one two")))
    thread = rig.thread(builder, saver)
    chunks = list(thread.stream(HELLO, stream_mode="messages"))
    assert texts(chunks) == ["one", " ", "two"]
    assert {metadata["langgraph_node"] for _, metadata in chunks} == {"reply"}
    stored = thread.state().values["messages"][-1]
    assert (type(stored), stored.text, stored.id) == (AIMessage, "one two", chunks[0][0].id)


def test_tokens_arrive_while_the_node_runs(rig):
    received, model = threading.Event(), model_saying("early")

    def reply(state):
        model.invoke("hello")
        return {"messages": [AIMessage(str(received.wait(PATIENCE)))]}

    thread = rig.thread(rig.build("START>reply", MessagesState, reply=rig.blocking(reply, "reply")))
    stream = thread.stream(HELLO, stream_mode="messages")
    assert texts([next(stream)]) == ["early"]
    received.set()
    assert texts(stream) == ["True"]


def test_a_model_tagged_nostream_sends_no_tokens(rig):
    quiet = model_saying("one two").with_config(tags=[TAG_NOSTREAM])
    thread = rig.thread(rig.build("START>reply", MessagesState, reply=replying(rig, quiet)))
    assert texts(thread.stream(HELLO, stream_mode="messages")) == ["one two"]


@pytest.mark.parametrize("subgraphs", [False, True])
def test_a_subgraphs_tokens_stream_only_when_asked_for(rig, subgraphs):
    inner = rig.build("START>reply", MessagesState, reply=replying(rig, model_saying("one two")))
    thread = rig.thread(rig.build("START>inner", MessagesState, inner=inner.compile()))
    parts = list(thread.stream(HELLO, stream_mode="messages", subgraphs=subgraphs, version="v2"))
    assert texts(part["data"] for part in parts) == (
        ["one", " ", "two"] if subgraphs else ["one two"]
    )
    assert {len(part["ns"]) for part in parts} == {int(subgraphs)}


def agent(rig, function, *arguments):
    calls = [{"name": function.__name__, "args": a, "id": str(n)} for n, a in enumerate(arguments)]

    def think(state):
        first = len(state["messages"]) == 1
        return {"messages": [AIMessage("", tool_calls=calls) if first else AIMessage("done")]}

    tools = ToolNode([tool(function)])
    builder = rig.build("START>think tools>think", MessagesState, think=think, tools=tools)
    return rig.thread(builder.add_conditional_edges("think", tools_condition))


def tool_results(state):
    return [message for message in state["messages"] if message.type == "tool"]


def test_each_of_several_tool_calls_gets_the_answer_to_its_own_question(rig):
    first_may_ask = threading.Event()

    def pay(euros: int):
        """Pay."""
        # The second call asks first, and on later attempts the first does not wait for it.
        if euros == 1:
            first_may_ask.wait(PATIENCE)
        try:
            return f"{euros}: {interrupt(euros)}"
        finally:
            first_may_ask.set()

    thread = agent(rig, pay, {"euros": 1}, {"euros": 2})
    result = thread.invoke(HELLO)
    for _ in range(2):
        if questions := result.get("__interrupt__"):
            result = thread.answer({q.id: f"approved {q.value}" for q in questions})
    assert [message.text for message in tool_results(result)] == ["1: approved 1", "2: approved 2"]


def test_bad_arguments_become_a_message_and_a_tools_own_failure_is_resumable(rig):
    outage = failing(str)

    def fetch(order: int):
        """Fetch."""
        return outage(order)

    thread = agent(rig, fetch, {"order": "many"}, {"order": 17})
    with pytest.raises(ConnectionError):
        thread.invoke(HELLO)
    assert thread.state().next == ("tools",)
    assert [message.status for message in tool_results(thread.resume())] == ["error", "success"]


def test_tool_calls_that_run_subgraphs_each_resume_their_own(rig):
    inner = rig.build(
        "START>gate", gate=rig.blocking(lambda s: ask(s["item"])(s), "gate")
    ).compile()
    second_has_begun = threading.Event()

    def delegate(topic: str):
        """Delegate."""
        if topic == "x":
            second_has_begun.wait(PATIENCE)
        try:
            return inner.invoke({"item": topic})["trail"][0]
        finally:
            second_has_begun.set()

    thread = agent(rig, delegate, {"topic": "x"}, {"topic": "y"})
    result = thread.invoke(HELLO)
    for _ in range(2):
        if questions := result.get("__interrupt__"):
            result = thread.answer({q.id: q.value * 2 for q in questions})
    assert [message.text for message in tool_results(result)] == ["x=xx", "y=yy"]


WITHOUT_A_PRIVATE_METHOD = """
import warnings
import pytest
from langchain_core.language_models import BaseChatModel, FakeListChatModel
from forkpoint.errors import UnrecordedCallError
from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.timeline import Timeline
from support.graphs import CONFIG, State, in_sequence

del BaseChatModel._agenerate_with_cache
model, saver = FakeListChatModel(responses=["hi", "live", "last"]), MemorySaver()
nodes = {"ask": lambda state: {"value": model.invoke("?").content}}
with warnings.catch_warnings(record=True) as caught:
    graph = in_sequence(State, nodes).compile(checkpointer=saver)
    assert graph.invoke({}, CONFIG)["value"] == "hi"
assert any("not recorded" in str(warning.message) for warning in caught)
with pytest.raises(UnrecordedCallError):
    Timeline(saver, graph).replay("t@0", offline=True)
assert model.i == 1
"""


def test_models_still_answer_when_a_private_method_is_gone():
    run_program(WITHOUT_A_PRIVATE_METHOD)


@pytest.mark.parametrize("method", ["fork", "replay"])
def test_an_agent_with_async_tools_and_sync_nodes_runs_again(method):
    @tool
    async def price(item: str) -> str:
        """Look a price up."""
        return f"{item}: 20"

    def model(state):
        calls = [{"name": "price", "args": {"item": "lamp"}, "id": "1"}]
        return {"messages": [AIMessage("", tool_calls=calls)]}

    builder = StateGraph(MessagesState).add_sequence([model, ToolNode([price])])
    timeline = Timeline(MemorySaver(), builder.add_edge(START, "model"))
    timeline.run("order", HELLO)
    result = getattr(timeline, method)("order@model")
    assert (result.status, result.nodes) == ("done", ("model", "tools"))
    assert result.values["messages"][-1].text == "lamp: 20"


PATCHES_ONLY_TO_RECORD = """
from langchain_core.language_models import BaseChatModel, GenericFakeChatModel

original = dict(vars(BaseChatModel))

import forkpoint.prebuilt
from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.graph import START, MessagesState, StateGraph

def reply(state):
    return {"messages": GenericFakeChatModel(messages=iter(["hi"])).invoke(state["messages"])}

builder = StateGraph(MessagesState).add_node(reply).add_edge(START, "reply")
for record_calls in (False, True):
    graph = builder.compile(MemorySaver(), record_calls=record_calls)
    graph.invoke({"messages": "hello"}, {"configurable": {"thread_id": "chat"}})
    is_patched = any(vars(BaseChatModel)[name] is not old for name, old in original.items())
    assert is_patched == record_calls
"""


def test_chat_models_are_not_patched_unless_calls_are_recorded():
    run_program(PATCHES_ONLY_TO_RECORD)


def test_a_tool_returns_a_command_whose_bases_never_change():
    @tool
    def hand_off() -> Command:
        """Pass the conversation on."""
        return Command(goto="billing")

    result = hand_off.invoke({"type": "tool_call", "name": "hand_off", "args": {}, "id": "1"})
    assert type(result) is Command
    assert result == Command(goto="billing")
    assert Command.__bases__ == (Generic,)
