"""Recording the real OpenAI and Anthropic models, which talk to a server on loopback."""

import asyncio
import itertools
import json
import operator
from functools import reduce
from typing import Any, TypedDict

import pytest
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langchain_openai import AzureChatOpenAI, ChatOpenAI
from pydantic import BaseModel, field_validator

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.errors import UnrecordedCallError
from forkpoint.graph import START, MessagesState, StateGraph
from forkpoint.prebuilt import ToolNode, tools_condition
from forkpoint.storage.framing import unseal
from forkpoint.storage.retention import all_records
from forkpoint.timeline import Timeline
from support.fake_openai import Call, FakeOpenAI

pytestmark = pytest.mark.usefixtures("engine")

T = {"configurable": {"thread_id": "t"}}
PAID = []


class State(TypedDict, total=False):
    out: Any


@tool
def refund(amount: int) -> str:
    """Pay a refund."""
    PAID.append(amount)
    return "money sent"


@pytest.fixture
def server():
    """No two replies have the same ids, as with a real provider."""

    def script(request):
        asked = json.dumps(request)
        (request.get("messages") or request["input"]).append({"content": str(next(numbers))})
        if "json_schema" in asked:
            return '{"city": " paris "}'
        wants_call = '"refund"' in asked and "money sent" not in asked
        return ["One moment.", Call("refund", {"amount": 5})] if wants_call else "All done."

    numbers = itertools.count()
    PAID.clear()
    with FakeOpenAI(script) as fake:
        yield fake


def chat(api, server, **settings):
    root = server.url.removesuffix("/v1")
    kind, own = {
        "completions": (ChatOpenAI, {"base_url": "{root}/v1"}),
        "responses": (ChatOpenAI, {"base_url": "{root}/v1", "use_responses_api": True}),
        "azure": (AzureChatOpenAI, {"azure_endpoint": "{root}", "api_version": "1"}),
        "anthropic": (ChatAnthropic, {"base_url": "{root}", "max_tokens": 9}),
    }[api]
    settings = {"model": "m", "api_key": "k", **own, **settings}
    port = root.rpartition(":")[2]
    filled = {k: v.format(root=root, port=port) for k, v in settings.items() if type(v) is str}
    return kind(**settings | filled)


def agent(model, style):
    def call(state):
        if style == "invoke":
            return {"messages": [model.invoke(state["messages"])]}
        return {"messages": [reduce(operator.add, model.stream(state["messages"]))]}

    async def acall(state):
        if style == "ainvoke":
            return {"messages": [await model.ainvoke(state["messages"])]}
        chunks = [chunk async for chunk in model.astream(state["messages"])]
        return {"messages": [reduce(operator.add, chunks)]}

    model = model.bind_tools([refund])
    builder = StateGraph(MessagesState).add_node("model", acall if style[0] == "a" else call)
    builder.add_node("tools", ToolNode([refund])).add_edge("tools", "model")
    return builder.add_edge(START, "model").add_conditional_edges("model", tools_condition)


def one_node(ask):
    return StateGraph(State).add_node("n", lambda state: {"out": ask()}).add_edge(START, "n")


def recorded(ask):
    saver = MemorySaver()
    one_node(ask).compile(saver).invoke({"out": None}, T)
    return saver


def is_same_call(first, second):
    timeline = Timeline(recorded(first), app=one_node(second))
    try:
        return timeline.replay("t@n", offline=True).calls_reused == 1
    except UnrecordedCallError:
        return False


@pytest.mark.parametrize("style", ["invoke", "stream", "ainvoke", "astream"])
@pytest.mark.parametrize("api", ["completions", "responses", "anthropic"])
def test_an_offline_replay_of_an_agent_makes_no_request(server, api, style):
    saver, builder = MemorySaver(), agent(chat(api, server), style)
    graph, given = builder.compile(saver), {"messages": [("system", "Be kind."), "I want 5 back."]}
    first = asyncio.run(graph.ainvoke(given, T)) if style[0] == "a" else graph.invoke(given, T)
    assert (server.count, PAID) == (2, [5])
    with Timeline(saver, app=builder) as timeline:
        replay = timeline.replay("t@0", offline=True)
    assert (replay.status, replay.calls_reused, server.count, PAID) == ("done", 3, 2, [5])
    said = [[m.text for m in run["messages"][2:]] for run in (first, replay.values)]
    assert said == [["One moment.", "money sent", "All done."]] * 2


@pytest.mark.parametrize("style", ["invoke", "stream"])
@pytest.mark.parametrize("version", ["v0", "v1", "responses/v1"])
def test_the_ids_in_an_earlier_reply_do_not_count(server, version, style):
    model = chat("responses", server, output_version=version).bind_tools([refund])

    def asking():
        reply = (
            model.invoke("hi") if style == "invoke" else reduce(operator.add, model.stream("hi"))
        )
        result = {"role": "tool", "content": "ok", "tool_call_id": reply.tool_calls[0]["id"]}
        return lambda: model.invoke(["hi", reply, result]).text

    assert is_same_call(asking(), asking())


def test_the_id_of_a_file_does_count(server):
    model = chat("completions", server)

    def asking(id):
        return lambda: model.invoke([AIMessage([{"type": "file", "id": id}]), "hi"]).text

    assert not is_same_call(asking("a"), asking("b"))


def mcp(url="https://a.example/mcp", token="t"):
    return {"mcp_servers": [{"type": "url", "name": "a", "url": url, "authorization_token": token}]}


CHANGES = [
    ("completions", {}, {"stop": ["\n"]}),
    ("completions", {}, {"base_url": "{root}/other"}),
    ("completions", {}, {"use_responses_api": True}),
    ("completions", {}, {"output_version": "v1"}),
    ("completions", {"extra_body": {"routing_key": "a"}}, {"extra_body": {"routing_key": "b"}}),
    ("responses", {}, {"truncation": "auto"}),
    ("azure", {}, {"azure_endpoint": "{root}/other"}),
    ("azure", {"azure_deployment": "a"}, {"azure_deployment": "b"}),
    ("azure", {}, {"api_version": "2"}),
    ("anthropic", {}, {"stop": ["\n"]}),
    ("anthropic", {}, {"base_url": "{root}/other"}),
    ("anthropic", {}, {"betas": ["new"]}),
    ("anthropic", mcp(), mcp("https://b.example/mcp")),
]
DELIVERY = {"timeout": 30, "max_retries": 5, "api_key": "new", "default_headers": {"a": "b"}}
NO_CHANGES = [
    *((api, {}, DELIVERY) for api in ("completions", "responses", "azure", "anthropic")),
    ("completions", {}, {"base_url": "http://ann:new@127.0.0.1:{port}/v1"}),
    ("completions", {}, {"model_kwargs": {"extra_headers": {"a": "b"}}}),
    ("anthropic", mcp(), mcp(token="new")),
]


@pytest.mark.parametrize(("api", "before", "after"), CHANGES + NO_CHANGES, ids=str)
def test_a_setting_counts_if_it_can_change_the_reply(server, api, before, after):
    first, second = chat(api, server, **before), chat(api, server, **after)
    is_same = is_same_call(lambda: first.invoke("hi").text, lambda: second.invoke("hi").text)
    assert (is_same, server.count) == ((api, before, after) in NO_CHANGES, 1)


def test_an_address_from_the_environment_counts(server, monkeypatch):
    def asking(path):
        monkeypatch.setenv("OPENAI_BASE_URL", server.url + path)
        model = ChatOpenAI(model="m", api_key="k")
        return lambda: model.invoke("hi").text

    assert not is_same_call(asking("/a"), asking("/b"))


def test_no_credential_is_stored(server):
    common = {"api_key": "MARK1", "default_headers": {"x-gateway": "MARK2"}}
    remote = {
        "type": "mcp",
        "server_label": "a",
        "server_url": "https://ann:MARK3@a.example/mcp?api_key=MARK4&sig=MARK5",
        "authorization": "MARK6",
        "headers": {"x-team": "MARK7"},
    }
    models = [
        chat(
            "completions",
            server,
            **common,
            base_url="http://ann:MARK8@127.0.0.1:{port}/v1",
            default_query={"key": "MARK9", "code": "MARK10"},
            extra_body={"api_key": "MARK11", "vault": {"token": "MARK12"}},
        ).bind(extra_headers={"x-user": "MARK13"}, extra_query={"code": "MARK14"}),
        chat("responses", server, **common).bind_tools([remote, refund]),
        chat("azure", server, api_key=None, azure_ad_token="MARK15"),
        chat("azure", server, api_key=None, azure_ad_token_provider=lambda: "MARK16"),
        chat("anthropic", server, **common, **mcp("https://a.example/s/MARK17/mcp", "MARK18")),
    ]

    @tool
    def look_up(city: str, api_key: str) -> str:
        """Look a city up."""
        return city

    def ask():
        look_up.invoke({"city": "Oslo", "api_key": "MARK19"})
        return [model.invoke("hi").text for model in models]

    saver = recorded(ask)
    timeline = Timeline(saver, app=one_node(ask))
    shown = [call.request for call in timeline.show("t@n").calls]
    stored = repr([shown, *(unseal(record, "t") for record in all_records(saver.store, "t"))])
    assert ("Oslo" in stored, "a.example" in stored, "Pay a refund" in stored) == (True,) * 3
    assert "MARK" not in stored
    assert timeline.replay("t@n", offline=True).calls_reused == 6


@pytest.mark.parametrize("api", ["completions", "responses"])
def test_a_structured_output_is_parsed_again(server, api):
    def asking(clean):
        class Answer(BaseModel):
            city: str
            _clean = field_validator("city")(lambda cls, city: clean(city))

        return lambda: chat(api, server).with_structured_output(Answer).invoke("hi").city

    timeline = Timeline(recorded(asking(str.upper)), app=one_node(asking(str.strip)))
    assert (timeline.replay("t@n", offline=True).values["out"], server.count) == ("paris", 1)
