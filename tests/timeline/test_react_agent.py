"""A `create_react_agent` agent with the real ChatOpenAI, in the debugger."""

import asyncio
import itertools
import json
from dataclasses import dataclass
from typing import Annotated, TypedDict

import langchain.tools
import langgraph.prebuilt
import langgraph.types
import pytest
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableConfig
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

import forkpoint.prebuilt
from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.checkpoint.sqlite import SqliteSaver
from forkpoint.errors import UnrecordedCallError
from forkpoint.graph import add_messages
from forkpoint.langgraph import attach
from forkpoint.prebuilt import ToolNode, ToolRuntime, create_react_agent
from forkpoint.prebuilt.chat_agent_executor import AgentState
from forkpoint.store.base import BaseStore
from forkpoint.store.memory import InMemoryStore
from forkpoint.timeline import Timeline
from forkpoint.types import Command, interrupt
from support.fake_openai import Call, FakeOpenAI

pytestmark = pytest.mark.filterwarnings("ignore::forkpoint.warnings.LangGraphDeprecatedSinceV10")

T = {"configurable": {"thread_id": "t"}}
ASK = {"messages": ["I want 5 back."], "user": "ada"}
PAID = []


class Desk(AgentState):
    user: str


class Outcome(BaseModel):
    is_paid: bool


@dataclass
class Shop:
    currency: str


@pytest.fixture
def server():
    """No two replies have the same ids, as with a real provider."""

    def script(request):
        last = request["messages"][-1]
        request["messages"].append({"content": str(next(numbers))})
        if "json_schema" in json.dumps(request):
            return '{"is_paid": true}'
        return Call("refund", {"amount": 5}) if last["role"] == "user" else f"So: {last['content']}"

    numbers = itertools.count()
    PAID.clear()
    with FakeOpenAI(script) as fake:
        yield fake


def chat(server):
    return ChatOpenAI(model="m", base_url=server.url, api_key="k", max_retries=0)


def refund(amount: int, runtime: ToolRuntime):
    """Pay a refund."""
    PAID.append((runtime.state["user"], amount))
    return f"paid {runtime.state['user']}"


def refunds(names):
    """The same tool, with each way of being given the state."""

    def by_runtime(amount: int, runtime: names.ToolRuntime):
        runtime.store.put(("paid",), runtime.tool_call_id, {})
        runtime.emit_output_delta("paying")
        return refund(amount, runtime)

    def by_name(amount: int, runtime):
        return refund(amount, runtime)

    def by_marks(
        amount: int,
        state: Annotated[dict, names.InjectedState],
        store: Annotated[BaseStore, names.InjectedStore()],
        config: RunnableConfig,
    ):
        store.put(("paid",), config["metadata"]["lc_tool_call_id"], {})
        PAID.append((state["user"], amount))
        return f"paid {state['user']}"

    return {"runtime": by_runtime, "name": by_name, "marks": by_marks}


def desk(server, function, saver=None, **options):
    tools = [langchain.tools.tool("refund", description="Pay a refund.")(function)]
    options |= {"state_schema": Desk, "store": InMemoryStore(), "checkpointer": saver}
    return create_react_agent(chat(server), tools, **options)


@pytest.mark.parametrize("version", ["v1", "v2"])
@pytest.mark.parametrize(
    ("names", "way"),
    [
        (forkpoint.prebuilt, "runtime"),
        (forkpoint.prebuilt, "marks"),
        (forkpoint.prebuilt, "name"),
        (langgraph.prebuilt, "runtime"),
        (langchain.tools, "marks"),
    ],
)
def test_of_what_is_injected_only_the_state_tells_calls_apart(server, names, way, version):
    saver, function = MemorySaver(), refunds(names)[way]
    first = desk(server, function, saver, version=version).invoke(ASK, T)
    assert (first["messages"][-1].text, PAID) == ("So: paid ada", [("ada", 5)])
    # This app has another store, and each trial has its own config, writer and remaining steps.
    with Timeline(saver, app=desk(server, function, version=version)) as timeline:
        assert timeline.replay("t@0", offline=True).calls_reused == 3
        assert timeline.replay("t@tools", offline=True).calls_reused == 2
        assert (server.count, len(PAID)) == (2, 1)
        # A live model gives the call a new id.
        live = timeline.replay("t@0", models="live", tools="offline").values["messages"]
        assert live[2].tool_call_id == live[1].tool_calls[0]["id"]
        assert live[2].tool_call_id != first["messages"][2].tool_call_id
        assert (live[-1].text, len(PAID)) == ("So: paid ada", 1)
        with pytest.raises(UnrecordedCallError):
            timeline.fork("t@tools", set={"user": "bob"}, offline=True)
        fork = timeline.fork("t@tools", set={"user": "bob"}, recorded=True)
    assert (fork.values["messages"][-1].text, PAID[1:]) == ("So: paid bob", [("bob", 5)])


def test_langgraphs_runtime_streams_its_deltas(server):
    agent = desk(server, refunds(langgraph.prebuilt)["runtime"])
    events = list(agent.stream(ASK, stream_mode="tools"))
    assert [event.get("delta") for event in events] == [None, "paying", None]
    assert events[0]["input"] == {"amount": 5}


def test_an_async_agent_with_approvals_is_replayed_and_backtested(server, tmp_path):
    async def approve(request, execute):
        assert interrupt(f"Pay in {request.runtime.context.currency}?")
        return await execute(request)

    def build(saver=None, prompt="Be kind."):
        tools = ToolNode([pay], awrap_tool_call=approve)
        options = {"response_format": Outcome, "context_schema": Shop, "checkpointer": saver}
        return create_react_agent(chat(server), tools, prompt=prompt, **options)

    @langchain.tools.tool("refund")
    def pay(amount: int, runtime: ToolRuntime[Shop]):
        """Pay a refund."""
        PAID.append((runtime.context.currency, amount))
        return "paid"

    async def converse(agent):
        for _ in range(2):
            paused = await agent.ainvoke({"messages": ["5 back."]}, T, context=Shop("EUR"))
            assert paused["__interrupt__"][0].value == "Pay in EUR?"
            stream = agent.astream(Command(resume=True), T, context=Shop("EUR"), **tokens)
            said = [
                chunk.text async for chunk, about in stream if about["langgraph_node"] == "agent"
            ]
            assert [text for text in said if text] == ["So: ", "paid"]

    tokens, context = {"stream_mode": "messages"}, {"context": Shop("EUR")}
    with SqliteSaver.from_conn_string(str(tmp_path / "app.db")) as saver:
        asyncio.run(converse(build(saver)))
        assert build(saver).get_state(T).values["structured_response"] == Outcome(is_paid=True)
        with Timeline(saver, app=build()) as timeline:
            replay = timeline.replay("t@0", offline=True, **context)
            assert replay.values["structured_response"] == Outcome(is_paid=True)
            assert not timeline.backtest(**context).groups
        with Timeline(saver, app=build(prompt="Be brief.")) as timeline:
            assert [group.node for group in timeline.backtest(**context).groups] == ["agent"]
    assert (server.count, PAID) == (6, [("EUR", 5)] * 2)


def test_a_model_is_given_by_name(server, monkeypatch):
    for name in "OPENAI_BASE_URL", "OPENAI_API_BASE":
        monkeypatch.setenv(name, server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "k")
    result = create_react_agent("openai:m", [refund], state_schema=Desk).invoke(ASK)
    assert (result["messages"][-1].text, server.requests[0]["model"]) == ("So: paid ada", "m")


def test_a_structured_response_of_a_local_class_is_read_as_that_class(server):
    def build():
        class Local(BaseModel):
            is_paid: bool

        return Local, create_react_agent(
            chat(server), [], response_format=Local, checkpointer=saver
        )

    saver = MemorySaver()
    build()[1].invoke({"messages": [AIMessage("Hello.")]}, T)
    made_again, agent = build()
    assert agent.get_state(T).values["structured_response"] == made_again(is_paid=True)


def test_a_sent_call_does_not_store_the_state_again(server):
    agent = desk(server, refund, MemorySaver())
    tasks = [t for t in agent.stream(ASK, T, stream_mode="tasks") if t["name"] == "tools"]
    assert [call["args"] for call in tasks[0]["input"]] == [{"amount": 5}]


@pytest.mark.filterwarnings("ignore::langgraph.warnings.LangGraphDeprecatedSinceV10")
def test_a_thread_that_paused_on_langgraphs_engine_goes_on(server):
    def build(names, ask):
        def approved(amount: int, runtime: names.ToolRuntime):
            assert ask("May I?")
            return refund(amount, runtime)

        tools = [langchain.tools.tool("refund", description="Pay a refund.")(approved)]
        state = {"messages": Annotated[list, add_messages], "remaining_steps": int, "user": str}
        return names.create_react_agent(chat(server), tools, state_schema=TypedDict("S", state))

    saver = MemorySaver()
    attach(build(langgraph.prebuilt, langgraph.types.interrupt), saver).invoke(ASK, T)
    ours = build(forkpoint.prebuilt, interrupt).builder.compile(saver)
    assert ours.invoke(Command(resume=True), T)["messages"][-1].text == "So: paid ada"
    assert (server.count, PAID) == (2, [("ada", 5)])
