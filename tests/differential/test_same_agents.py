"""`create_react_agent` and `ToolNode`, on both engines."""

import asyncio
import warnings
from dataclasses import dataclass
from typing import Annotated, Any, TypedDict

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import tool
from pydantic import BaseModel

from differential.agents import Scripted, compare, create, plain, prebuilt
from differential.both import attempt, chain, on_both, thread

HELLO = {"messages": ["hello"]}


def add(a: int, b: int):
    """Add."""
    return a + b


def call(name, id="1", **args):
    """A tool call."""
    return {"name": name, "args": args, "id": id, "type": "tool_call"}


def asking(*calls, **state):
    return {"messages": [AIMessage("", tool_calls=list(calls))], **state}


def adding():
    return Scripted(script=[[("add", {"a": 1, "b": 2})]], asked=[])


@pytest.mark.parametrize("seed", range(30))
def test_generated_agents(seed):
    assert not compare(seed)


@on_both
def test_what_an_agent_refuses(api):
    class Bare(TypedDict):
        messages: list

    async def choose(state, runtime):
        return adding()

    async def prompt(state):
        return state["messages"]

    builds = [
        lambda: create(api, adding(), [add], version="v3"),
        lambda: create(api, adding(), [add], state_modifier="old"),
        lambda: create(api, adding(), [add], state_schema=Bare),
        lambda: create(api, adding(), [add], prompt=7),
        lambda: create(api, adding().bind_tools([add]), []),
        lambda: create(api, adding().bind_tools([call]), [add]),
        lambda: create(api, adding(), [add]).invoke(asking(call("add"))),
        lambda: create(api, choose, [add]).invoke(HELLO),
        lambda: create(api, adding(), [add], prompt=prompt).invoke(HELLO),
    ]
    awaited = create(api, choose, [add], prompt=prompt).ainvoke(HELLO)
    return [attempt(build) for build in builds], plain(asyncio.run(awaited))


@on_both
def test_deprecation_warnings(api):
    module = prebuilt(api, ".chat_agent_executor")
    uses = [
        lambda: module.create_react_agent(adding(), [add]),
        lambda: module.create_tool_calling_executor(adding(), [], config_schema=dict),
        lambda: module.AgentStatePydantic(messages=[]),
        lambda: module.AgentState(messages=[]),
        lambda: prebuilt(api, ".interrupt").ActionRequest(action="pay", args={}),
        lambda: prebuilt(api).ValidationNode([add]),
        lambda: setattr(prebuilt(api, ".tool_node").ToolCallRequest(1, 2, 3, 4), "state", 5),
    ]
    seen = []
    for use in uses:
        with warnings.catch_warnings(record=True, action="always") as caught:
            use()
        seen.append([(w.category.__name__, str(w.message).split()[:3]) for w in caught])
    return seen


@on_both
def test_a_providers_own_tools_are_offered_and_not_run(api):
    model = Scripted(script=[], asked=[])
    search = {"type": "function", "function": {"name": "web_search"}}
    agent = create(api, model, [search])
    return plain(agent.invoke(HELLO)), model.asked, list(agent.get_graph().nodes)


@on_both
def test_the_names_in_a_trace(api):
    class Names(BaseCallbackHandler):
        def on_chain_start(self, serialized, inputs, name=None, **rest):
            names.append(name)

    names = []
    create(api, adding(), [add], prompt="Hi.").invoke(HELLO, {"callbacks": [Names()]})
    return names


@on_both
def test_a_tool_call_is_edited_at_a_breakpoint(api):
    options = {"checkpointer": api.MemorySaver(), "interrupt_before": ["tools"]}
    agent = create(api, adding(), [add], **options)
    reply = agent.invoke(HELLO, thread())["messages"][-1]
    reply.tool_calls[0]["args"]["b"] = 41
    agent.update_state(thread(), {"messages": [reply]})
    return plain(agent.invoke(None, thread()))


@on_both
def test_an_agent_hands_off_to_its_parent(api):
    def transfer(runtime: prebuilt(api).ToolRuntime):
        """Hand over."""
        messages = [
            *runtime.state["messages"],
            ToolMessage("ok", tool_call_id=runtime.tool_call_id),
        ]
        return api.Command(graph=api.Command.PARENT, goto="clerk", update={"messages": messages})

    desk = create(api, Scripted(script=[[("transfer", {})]], asked=[]), [transfer], name="desk")
    clerk = create(api, Scripted(script=[], asked=[]), [add], name="clerk")
    team = api.StateGraph(api.MessagesState).add_node(desk).add_node(clerk).set_entry_point("desk")
    return plain(team.compile(api.MemorySaver()).invoke(HELLO, thread()))


@pytest.mark.parametrize("form", ["bare", "with context", "inside a node"])
@on_both
def test_the_state_of_a_call_that_comes_alone(api, form):
    @dataclass
    class State:
        messages: Annotated[list, api.add_messages]
        user: str = "ada"

    def who(state: Annotated[Any, prebuilt(api).InjectedState]):
        """Describe the state."""
        return f"{type(state).__name__} {state['user'] if type(state) is dict else state.user}"

    node, sent = prebuilt(api).ToolNode([who]), [call("who")]
    if form == "with context":
        sent = {"__type": "tool_call_with_context", "tool_call": sent[0], "state": {"user": "eve"}}
    builder = api.StateGraph(State)
    if form == "inside a node":
        builder.add_node("tools", lambda state: node.invoke(sent)).set_entry_point("tools")
    else:
        builder.add_node(node).set_conditional_entry_point(lambda state: [api.Send("tools", sent)])
    return plain(builder.compile().invoke({"messages": [], "user": "bob"}))


@pytest.mark.parametrize("setting", ["default", True, False, KeyError, "Sorry."])
@on_both
def test_what_a_wrapper_can_do(api, setting):
    def user(runtime):
        """Name the user."""
        return runtime.state["user"]

    def wrap(request, execute):
        name = request.tool_call["name"]
        if name == "late":
            return execute(request.override(tool=tool(user), state={"user": "eve"}))
        if name == "leave":
            return api.Command(update={"messages": [ToolMessage("left", tool_call_id="1")]})
        if name == "ask":
            api.interrupt("Sure?")
        if name == "broken":
            raise ValueError("in the wrapper")
        return execute(request)

    errors = {} if setting == "default" else {"handle_tool_errors": setting}
    node = prebuilt(api).ToolNode([add], wrap_tool_call=wrap, **errors)
    graph = chain(api, api.MessagesState, ("tools", node))
    names = "late", "leave", "ask", "broken", "unknown"
    return [plain(attempt(graph.invoke, asking(call(name)))) for name in names]


@pytest.mark.parametrize("subgraphs", [False, True])
@on_both
def test_the_tools_stream(api, subgraphs):
    def fail():
        """Fail."""
        raise ValueError("broken")

    def tools(*functions):
        return prebuilt(api).ToolNode(functions, handle_tool_errors=True)

    def own(state):
        tool(add).invoke({"a": 1, "b": 1})
        tool(add).invoke({"a": 2, "b": 2}, {"tags": [api.TAG_NOSTREAM]})

    inner = chain(api, api.MessagesState, ("tools", tools(fail)))
    graph = chain(api, api.MessagesState, ("inner", inner), own)
    options = {"stream_mode": "tools", "subgraphs": subgraphs, "version": "v2"}
    return plain(list(graph.stream(asking(call("fail")), **options)))


@on_both
def test_an_invalid_resume_value_is_not_a_tools_failure(api):
    def ask():
        """Ask for a number."""
        return api.interrupt("How many?", response_schema=int)

    node = prebuilt(api).ToolNode([ask], handle_tool_errors=True)
    graph = chain(api, api.MessagesState, ("tools", node), checkpointer=api.MemorySaver())
    graph.invoke(asking(call("ask")), thread())
    return [plain(attempt(graph.invoke, api.Command(resume=v), thread())) for v in ("many", 3)]


@on_both
def test_a_validation_node(api):
    class Pick(BaseModel):
        number: int

    with warnings.catch_warnings(action="ignore"):
        node = prebuilt(api).ValidationNode([Pick, add], format_error=lambda e, c, s: c["name"])
    state = asking(call("Pick", number="7"), call("add", "2", a=1))
    answers = node.invoke(state)["messages"] + node.invoke(state["messages"])
    return plain(answers), [m.additional_kwargs for m in answers], attempt(node.invoke, HELLO)
