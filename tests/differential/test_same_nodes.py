"""What a node may be, what it may call, and what a program sees of it from outside."""

import asyncio
import operator
from importlib import import_module
from typing import Annotated

import pytest
from langchain_core.callbacks import BaseCallbackHandler, dispatch_custom_event
from langchain_core.language_models import FakeListChatModel, FakeMessagesListChatModel
from langchain_core.messages import AIMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.tools import tool
from typing_extensions import TypedDict

from differential.both import attempt, chain, on_both, thread
from differential.engines import OURS
from differential.test_same_runnables import State, collected, double, graph_of
from forkpoint.errors import ForkpointWarning


@on_both
def test_a_node_can_be_inspected_and_called_alone(api):
    def search():
        """Search."""

    def greet(state, config):
        return {"log": [config["configurable"]["user"]]}

    tools = import_module(f"{api.name}.prebuilt").ToolNode([search])
    builder = api.StateGraph(State).add_node(double, retry_policy=api.RetryPolicy(max_attempts=2))
    builder.add_node(greet, destinations=("double",)).add_node(tools).add_node("in", graph_of(api))
    graph = builder.set_conditional_entry_point(lambda _: "double", ["double"]).compile()
    return [
        graph.nodes["double"].invoke({"item": 2}),
        asyncio.run(graph.nodes["double"].ainvoke({"item": 3})),
        graph.nodes["greet"].invoke({}, {"configurable": {"user": "ada"}}),
        graph.nodes["in"].invoke({"item": 4}),
        [node.bound is tools for node in graph.nodes.values()],
        builder.nodes["double"].runnable.func is double,
        list(graph.nodes["tools"].bound.tools_by_name),
        [len(graph.nodes[name].subgraphs) for name in ("in", "double")],
        builder.nodes["double"].retry_policy.max_attempts,
        graph.nodes["double"].retry_policy[0].max_attempts,
        [builder.nodes["greet"].ends, builder.nodes["greet"].input_schema is State],
        [list(builder.branches[name]) for name in (api.START, "greet")],
    ]


@pytest.mark.filterwarnings("ignore:.*langchain.agents")
@pytest.mark.parametrize("version", ["v1", "v2"])
@on_both
def test_what_an_agents_tool_sees_of_the_models_input(api, version):
    prebuilt = import_module(f"{api.name}.prebuilt")

    @tool(return_direct=True)
    def look(state: Annotated[dict, prebuilt.InjectedState]):
        """Look."""
        return " ".join(sorted(state))

    def trim(state):
        return {"llm_input_messages": state["messages"][-1:]}

    reply = AIMessage("", tool_calls=[{"name": "look", "args": {}, "id": "1"}])
    model = FakeMessagesListChatModel(responses=[reply])
    agent = prebuilt.create_react_agent(
        lambda *_: model, [look], pre_model_hook=trim, version=version
    )
    return agent.invoke({"messages": "Hi"})["messages"][-1].text


@on_both
def test_channels_show_their_kind(api):
    class Kinds(TypedDict):
        plain: int
        log: Annotated[list, operator.add]
        topic: Annotated[list, api.Topic(str, accumulate=True)]
        brief: Annotated[int, api.EphemeralValue]
        client: Annotated[int, api.UntrackedValue]

    channels = chain(api, Kinds, double).channels
    kinds = [type(channels[key]).__name__ for key in Kinds.__annotations__]
    return kinds, channels["log"].operator is operator.add, channels["topic"].accumulate


@on_both
def test_a_generator_and_a_dict_are_nodes(api):
    def steps(state):
        yield {"log": ["first"]}
        yield {"log": ["last"]}

    async def asteps(state):
        yield {"log": ["async"]}

    both = "both", {"item": lambda s: s["item"] + 1, "log": lambda _: ["dict"]}
    graph = chain(api, State, steps, both, checkpointer=api.MemorySaver())
    return [
        graph.invoke({"item": 1}, thread()),
        collected(chain(api, State, asteps, both).astream_events({"item": 1}))[-1]["data"],
    ]


@on_both
def test_the_parts_of_a_chain_stream_their_events(api):
    pipe = (lambda _: "Hi") | FakeListChatModel(responses=["abc"]) | StrOutputParser()
    graph = chain(api, State, ("chat", pipe | (lambda text: {"log": [text]})))
    events = collected(graph.astream_events({"item": 1}))
    chunks = [event["data"]["chunk"] for event in events if event["event"] == "on_parser_stream"]
    return list(map(str, chunks)), events[-1]["data"]


@on_both
def test_a_custom_event_needs_no_listener(api):
    def report(state):
        dispatch_custom_event("progress", {"done": 1})
        return double(state)

    graph = chain(api, State, report)
    events = collected(graph.astream_events({"item": 1}, include_names=["progress"]))
    return graph.invoke({"item": 1}), [event["data"] for event in events]


def test_a_subgraphs_own_handler_hears_of_no_untraced_parent():
    parents = []

    class Listener(BaseCallbackHandler):
        def on_chain_start(self, *_, name, parent_run_id, **details):
            parents.extend([parent_run_id] if name == "LangGraph" else [])

    inner, traced = graph_of(OURS), {"callbacks": [Listener()]}
    nodes = [
        ("given", lambda state: inner.invoke(state, traced)),
        ("bound", lambda state, config: inner.with_config(traced).invoke(state, config)),
    ]
    chain(OURS, State, *nodes).invoke({"item": 1})
    assert parents == [None, None]


@on_both
def test_push_message_streams_and_writes(api):
    push = import_module(f"{api.name}.graph.message").push_message

    def chat(state):
        push(AIMessage("Kept", id="1"))
        push({"role": "ai", "content": "Only shown", "id": "2"}, state_key=None)
        assert isinstance(attempt(push, {"role": "ai"}), ValueError)
        return {"messages": [AIMessage("Returned", id="3")]}

    graph = chain(api, api.MessagesState, chat, checkpointer=api.MemorySaver())
    chunks = graph.stream({"messages": []}, thread(), stream_mode="messages")
    updates = list(graph.stream({"messages": []}, thread("2")))
    return [m.text for m, _ in chunks], graph.get_state(thread()).values, updates


@on_both
def test_the_default_retry_policy_reaches_a_handler(api):
    attempts = []

    def fail(state):
        raise ValueError

    def recover(state):
        attempts.append(1)
        if len(attempts) == 1:
            raise ConnectionError
        return {"item": len(attempts)}

    retry = api.RetryPolicy(initial_interval=0, jitter=False)
    builder = api.StateGraph(State).set_node_defaults(retry_policy=retry)
    builder.add_node(fail, error_handler=recover).set_entry_point("fail")
    return builder.compile(api.MemorySaver()).invoke({"item": 0}, thread())


def test_an_argument_that_langgraph_ignores_gets_a_warning():
    with pytest.warns(ForkpointWarning, match="'description'"):
        graph = chain(OURS, State, double, node_options={"description": "Doubles."})
    with pytest.warns(ForkpointWarning, match="'recursion_limit'.*config"):
        assert graph.invoke({"item": 1}, recursion_limit=1)["item"] == 2
