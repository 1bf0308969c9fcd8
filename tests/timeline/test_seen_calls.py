"""However a node makes a call, it is recorded and an offline replay does not make it again."""

import asyncio
import itertools
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import Annotated, Any, TypedDict

import pytest
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.tools import InjectedToolCallId, StructuredTool, tool
from langgraph import func as their_func
from langgraph.store.memory import InMemoryStore

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.engine.calls.call_key import code_digest
from forkpoint.errors import UnrecordedCallError
from forkpoint.func import task
from forkpoint.graph import START, MessagesState, StateGraph
from forkpoint.langgraph import attach
from forkpoint.prebuilt import ToolNode
from forkpoint.timeline import Timeline

pytestmark = pytest.mark.usefixtures("engine")

T = {"configurable": {"thread_id": "t"}}
ENGINES = ["forkpoint", "langgraph"]
RAN = []


@pytest.fixture(autouse=True)
def _nothing_ran():
    RAN.clear()


class State(TypedDict, total=False):
    out: Any


class Model(BaseChatModel):
    """Numbers its replies. Of concurrent ones, the first to start ends last."""

    @property
    def _llm_type(self):
        return "model"

    def _generate(self, messages, stop=None, run_manager=None, **options):
        RAN.append("model")
        return ChatResult(generations=[ChatGeneration(message=AIMessage(f"reply {len(RAN)}"))])

    async def _agenerate(self, messages, stop=None, run_manager=None, **options):
        result = self._generate(messages)
        for _ in range(200 - 20 * len(RAN)):
            await asyncio.sleep(0)
        return result

    def _stream(self, messages, stop=None, run_manager=None, **options):
        RAN.append("model")
        for word in ("one", "two"):
            yield ChatGenerationChunk(message=AIMessageChunk(word))
        if messages[-1].content == "break":
            raise ConnectionError


@tool
def pay(amount: int) -> str:
    """Pay."""
    RAN.append("pay")
    return f"paid {amount}"


def one_node(node, engine=None):
    kind = import_module(f"{engine}.graph").StateGraph if engine else StateGraph
    return kind(State).add_node("n", node).add_edge(START, "n")


def recorded(node, is_async=False):
    """What the node gave, and a timeline."""
    saver = MemorySaver()
    graph, given = one_node(node).compile(saver), {"out": None}
    values = asyncio.run(graph.ainvoke(given, T)) if is_async else graph.invoke(given, T)
    RAN.clear()
    return values["out"], Timeline(saver, app=one_node(node))


def check_reused(node, count=1, is_async=False):
    out, timeline = recorded(node, is_async)
    with timeline:
        replay = timeline.replay("t@n", offline=True)
    assert (replay.values["out"], replay.calls_reused, RAN) == (out, count, [])
    return out


CALLS = {
    "model": lambda config: Model().invoke("hi", config).text,
    "stream": lambda config: "".join(chunk.text for chunk in Model().stream("hi", config)),
    "chain": lambda config: (ChatPromptTemplate(["hi"]) | Model()).invoke({}, config).text,
    "async": lambda config: asyncio.run(Model().ainvoke("hi", config)).text,
    "tool": lambda config: pay.invoke({"amount": 5}, config),
    "async-tool": lambda config: asyncio.run(pay.ainvoke({"amount": 5}, config)),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_call_that_a_node_makes_itself(call):
    check_reused(lambda state: {"out": CALLS[call](None)})


@pytest.mark.parametrize("call", CALLS)
def test_a_call_on_a_thread_pool_with_the_nodes_config(call):
    def node(state, config):
        with ThreadPoolExecutor(1) as pool:
            return {"out": pool.submit(CALLS[call], config).result()}

    check_reused(node)


LAZY = """
import sys
from forkpoint.checkpoint.sqlite import SqliteSaver
from forkpoint.graph import START, StateGraph
from forkpoint.timeline import Timeline

def ask(state):
    from langchain_core.language_models.fake_chat_models import FakeListChatModel
    FakeListChatModel(responses=["paid for"]).invoke("hi")

def use(state):
    from langchain_core.tools import tool
    tool("echo", description="Echo.")(lambda text: text).invoke("hi")

builder = StateGraph(dict).add_node(ask).add_node(use).add_edge(START, "ask").add_edge(START, "use")
assert "langchain_core" not in sys.modules
if sys.argv[1] == "run":
    graph = builder.compile(SqliteSaver.from_conn_string("t.db"))
    graph.invoke({}, {"configurable": {"thread_id": "t"}})
else:
    print(Timeline("t.db", app=builder).replay("t@0", offline=True).calls_reused)
"""


@pytest.mark.own_engine("LangGraph imports LangChain itself")
def test_a_model_and_a_tool_that_parallel_nodes_import(tmp_path):
    for step in ("run", "replay"):
        command = [sys.executable, "-c", LAZY, step]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert done.stderr == ""
    assert done.stdout == "2\n"


@pytest.mark.parametrize("model", [Model(), Model().bind(stop=["."])], ids=["bare", "bound"])
def test_an_astream_that_is_left_early(model):
    async def node(state):
        async for chunk in model.astream("hi"):
            return {"out": chunk.text}
        return None

    assert check_reused(node, is_async=True) == "one"


def test_a_stream_that_broke_off_is_not_reused():
    def node(state):
        try:
            return {"out": [chunk.text for chunk in Model().stream("break")]}
        except ConnectionError:
            return {"out": "broke"}

    with pytest.raises(UnrecordedCallError, match="no stored result"):
        recorded(node)[1].replay("t@n", offline=True)


def test_equal_concurrent_prompts_come_back_in_their_own_order():
    async def node(state):
        replies = await asyncio.gather(*(Model().ainvoke("hi") for _ in range(5)))
        return {"out": [reply.text for reply in replies]}

    assert check_reused(node, 5, is_async=True) == [f"reply {n}" for n in range(1, 6)]


def test_equal_prompts_of_a_batch_come_back_in_their_own_order():
    numbers, all_started = itertools.count(), threading.Barrier(8, timeout=30)

    class Together(Model):
        def _generate(self, messages, stop=None, run_manager=None, **options):
            all_started.wait()
            return ChatResult(generations=[ChatGeneration(message=AIMessage(str(next(numbers))))])

    def node(state):
        return {"out": [m.text for m in Together().batch(["hi"] * 8, {"max_concurrency": 8})]}

    for _ in range(5):
        check_reused(node, 8)


def test_a_setting_that_cannot_be_stored_matches_nothing():
    _, timeline = recorded(lambda state: {"out": Model().invoke("hi", grammar=object()).text})
    with pytest.raises(UnrecordedCallError, match="cannot be hashed"):
        timeline.replay("t@n", offline=True)


def with_own_thread(builder, engine):
    saver = MemorySaver()
    return builder.compile(saver) if engine == "forkpoint" else attach(builder.compile(), saver)


@pytest.mark.parametrize("has_thread", [True, False])
@pytest.mark.parametrize("inner", ENGINES)
def test_the_calls_of_a_separate_run_are_judged(inner, has_thread):
    prompts, threads = ["hi"], itertools.count()
    builder = one_node(lambda state: {"out": Model().invoke(prompts[-1]).text}, inner)
    other = with_own_thread(builder, inner) if has_thread else builder.compile()

    def node(state):
        config = {"configurable": {"thread_id": f"o{next(threads)}"}}
        return other.invoke({"out": None}, config if has_thread else None)

    out, timeline = recorded(node)
    assert timeline.replay("t@n", offline=True).values["out"] == out
    if has_thread:
        assert Timeline(other.checkpointer, app=builder).replay("o0@n", offline=True).calls_reused
    prompts.append("bye")
    with pytest.raises(UnrecordedCallError, match="bye"):
        timeline.replay("t@main:n", offline=True)
    assert RAN == []


@pytest.mark.parametrize("inner", ENGINES)
def test_a_tool_that_ran_a_graph_is_entered_again(inner):
    answers = ["old"]
    helper = one_node(lambda state: {"out": answers[-1]}, inner).compile()
    ask = tool("ask", description="Ask.")(lambda text: helper.invoke({"out": text})["out"])
    _, timeline = recorded(lambda state: {"out": ask.invoke("hi")})
    answers.append("new")
    assert timeline.replay("t@n", offline=True).values["out"] == "new"


@pytest.mark.parametrize("inner", ENGINES)
def test_a_tool_that_wrote_to_another_thread_is_not(inner):
    other = with_own_thread(one_node(lambda state: RAN.append("other"), inner), inner)

    @tool
    def note(text: str) -> str:
        """Note."""
        return other.invoke({"out": text}, {"configurable": {"thread_id": "notes"}})["out"]

    check_reused(lambda state: {"out": note.invoke("hi")})


def test_a_tool_that_called_a_model_a_tool_and_a_task_is_not():
    ask = task(lambda: Model().invoke("hi").text)

    @tool
    def busy(text: str) -> str:
        """Do much."""
        RAN.append("busy")
        return Model().invoke(text).text + pay.invoke({"amount": 1}) + ask().result()

    check_reused(lambda state: {"out": busy.invoke("hi")})


@pytest.mark.parametrize("is_async", [False, True])
def test_a_task_of_langgraphs_runs_offline_only_if_it_is_named(is_async):
    @their_func.task
    def charge():
        RAN.append("charge")
        return Model().invoke("hi").text

    async def pending(given):
        return await charge()

    async def anode(state):
        return {"out": await their_func.entrypoint()(pending).ainvoke(1)}

    flow = their_func.entrypoint()(lambda given: charge().result())
    out, timeline = recorded(anode if is_async else lambda state: {"out": flow.invoke(1)}, is_async)
    for policy in ({"offline": True}, {"recorded": True, "stubs": {"charge": str}}):
        with pytest.raises(UnrecordedCallError, match="--live charge"):
            timeline.replay("t@main:n", **policy)
    assert (RAN, timeline.live_in_test("t@main:n")) == ([], ["charge"])
    replay = timeline.replay("t@main:n", offline=True, live=["charge"])
    assert (replay.values["out"], RAN) == (out, ["charge"])
    timeline.close()
    assert [(c.name, c.source) for c in replay.calls] == [("Model", "recorded"), ("charge", "live")]


class Remote(StructuredTool):
    def invoke(self, input, config=None, **options):
        RAN.append("remote")
        return pay.invoke({**input, "args": {"amount": 1}})


def test_a_tool_node_reuses_a_call_whose_id_and_store_are_new(engine):
    ids, injected = itertools.count(), import_module(f"{engine}.prebuilt").InjectedStore

    @tool
    def email(call_id: Annotated[str, InjectedToolCallId], store: Annotated[Any, injected]) -> str:
        """Send an email."""
        RAN.append("email")
        return "sent"

    remote = Remote.from_function(lambda: None, name="remote", description="Never reaches run.")

    def model(state):
        calls = [{"name": name, "args": {}, "id": f"c{next(ids)}"} for name in ("email", "remote")]
        return {"messages": AIMessage("", tool_calls=calls[: 2 if engine == "forkpoint" else 1])}

    builder = StateGraph(MessagesState).add_sequence([model, ("tools", ToolNode([email, remote]))])
    builder.add_edge(START, "model")
    saver = MemorySaver()
    builder.compile(saver, store=InMemoryStore()).invoke({"messages": ["hi"]}, T)
    RAN.clear()
    timeline = Timeline(saver, app=builder.compile(saver, store=InMemoryStore()))
    _, asked, *answers = timeline.replay("t@model", offline=True).values["messages"]
    assert ([m.tool_call_id for m in answers], RAN) == ([c["id"] for c in asked.tool_calls], [])


@pytest.mark.own_engine("No graph runs")
def test_the_line_of_a_local_class_does_not_count():
    def digest(comment, size):
        names = {}
        exec(f"def f():\n{comment}    class Box:\n        size = {size}\n", names)
        return code_digest(names["f"], class_lines=False)

    assert digest("", 2) == digest("    # A comment.\n", 2) != digest("", 3)
