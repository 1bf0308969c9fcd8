"""Time travel of the store with agents whose tools keep memories and whose prompt lists them."""

import asyncio
import uuid
from typing import Annotated, Any

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import dynamic_prompt
from langchain.tools import InjectedStore, ToolRuntime, tool
from langchain_openai import ChatOpenAI
from langgraph.store.memory import InMemoryStore
from langgraph.store.sqlite.aio import AsyncSqliteStore

from forkpoint import prebuilt
from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.config import get_store
from forkpoint.langgraph import attach
from forkpoint.store import memory
from forkpoint.timeline import Timeline
from support.fake_openai import Call, FakeOpenAI, text_of
from support.real_agents import says

pytestmark = pytest.mark.filterwarnings("ignore:create_react_agent has been moved")

THREAD = {"configurable": {"thread_id": "t"}}
USER = ("users", "7")


def script(request):
    """Calls the tool that a message starts with, for each other word. Then repeats its prompt."""
    first, *_, last = request["messages"]
    name, *words = text_of(last).split()
    if last["role"] == "user" and words:
        return [Call(name, {"text": word}) for word in words]
    return text_of(first)


@pytest.fixture(scope="module")
def server():
    with FakeOpenAI(script) as made:
        yield made


def model_of(server):
    return ChatOpenAI(model="fake", base_url=server.url, api_key="none", max_retries=0)


def listed(items):
    return f"Known: {' '.join(sorted(item.value['text'] for item in items))}"


def on_langgraph(server, store):
    @tool
    def save(text: str, runtime: ToolRuntime) -> str:
        """Keep a memory."""
        runtime.store.put(USER, str(uuid.uuid4()), {"text": text})
        return "saved"

    @tool
    def forget(text: str, store: Annotated[Any, InjectedStore()]) -> str:
        """Drop a memory."""
        store.delete(USER, text)
        return "gone"

    prompt = dynamic_prompt(lambda request: listed(request.runtime.store.search(USER)))
    agent = create_agent(model_of(server), [save, forget], middleware=[prompt], store=store)
    return attach(agent, MemorySaver())


def on_forkpoint(server, store):
    @tool
    def save(text: str) -> str:
        """Keep a memory."""
        get_store().put(USER, str(uuid.uuid4()), {"text": text})
        return "saved"

    @tool
    def forget(text: str, store: Annotated[Any, prebuilt.InjectedStore()]) -> str:
        """Drop a memory."""
        store.delete(USER, text)
        return "gone"

    def prompt(state, *, store):
        return [("system", listed(store.search(USER))), *state["messages"]]

    return prebuilt.create_react_agent(
        model_of(server), [save, forget], prompt=prompt, store=store, checkpointer=MemorySaver()
    )


@pytest.fixture(params=["langgraph", "forkpoint"])
def agent(request, server):
    is_ours = request.param == "forkpoint"
    store = memory.InMemoryStore() if is_ours else InMemoryStore()
    store.put(USER, "old", {"text": "old"})
    return (on_forkpoint if is_ours else on_langgraph)(server, store)


def last_reply(result):
    return result.values["messages"][-1].content


def test_a_reused_tool_stands_for_its_writes_and_does_not_make_them_again(agent):
    for text in ("save tea cat", "forget old", "hello"):
        agent.invoke(says(text), THREAD)
    agent.store.put(USER, "late", {"text": "late"})
    timeline = Timeline(agent.checkpointer, agent)
    for place, name in (("t@0", "again"), ("t@again:0", "twice")):
        result = timeline.replay(place, name, offline=True, turns="all")
        assert (last_reply(result), result.writes_held) == ("Known: cat tea", 0)
    timeline.replay("t@0", "parts", offline=True)
    later = Timeline(agent.checkpointer, agent)
    result = later.resume("t@parts", models="offline", tools="offline", turns="all")
    assert (last_reply(result), result.turns_left) == ("Known: cat tea", 0)
    timeline.checkout("t@twice", apply_writes=True)
    assert listed(agent.store.search(USER)) == "Known: cat late tea"
    assert timeline.backtest().threads[0].outcome == "same"


def test_a_memory_is_gone_from_a_replay_that_does_not_save_it(agent):
    agent.invoke(says("save tea"), THREAD)
    timeline = Timeline(agent.checkpointer, agent)
    other = timeline.fork("t@0", set={"messages[0].content": "save rum"}, recorded=True)
    assert last_reply(other) == "Known: old rum"
    stubbed = timeline.replay("t@0", recorded=True, stubs={"save": lambda text: "saved"})
    assert last_reply(stubbed) == "Known: old"


def test_a_replay_of_a_branch_holds_what_its_reused_tools_held(agent):
    agent.invoke(says("hello"), THREAD)
    timeline = Timeline(agent.checkpointer, agent)
    timeline.fork("t@0", "fix", set={"messages[0].content": "save rum gin"})
    child = timeline.replay("t@fix:0", "child", offline=True)
    assert (last_reply(child), child.writes_held, child.calls_made) == ("Known: gin old rum", 2, 0)
    assert listed(agent.store.search(USER)) == "Known: old"
    timeline.delete_branch("t@fix")
    timeline.checkout("t@child", apply_writes=True)
    assert listed(agent.store.search(USER)) == "Known: gin old rum"
    assert timeline.replay("t@0", offline=True).writes_held == 0


def test_a_store_that_is_bound_to_the_callers_loop(server):
    async def main():
        async with AsyncSqliteStore.from_conn_string(":memory:") as store:
            await store.setup()

            @tool
            async def save(text: str, runtime: ToolRuntime) -> str:
                """Keep a memory."""
                await runtime.store.aput(USER, text, {"text": text})
                return "saved"

            agent = create_agent(model_of(server), [save], system_prompt="Hi", store=store)
            agent = attach(agent, MemorySaver())
            await agent.ainvoke(says("save tea"), THREAD)
            timeline = Timeline(agent.checkpointer, agent)
            await timeline.afork("t@0", "fix", set={"messages[0].content": "save rum gin"})
            assert listed(await store.asearch(USER)) == "Known: tea"
            assert await timeline.acheckout("t@fix", apply_writes=True) == "main"
            assert listed(await store.asearch(USER)) == "Known: gin rum tea"

    asyncio.run(main())
