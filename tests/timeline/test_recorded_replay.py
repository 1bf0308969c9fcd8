"""Unchanged model, tool and @task calls are answered from the recording."""

import asyncio
import itertools
import operator
import random
from typing import Annotated, Any, TypedDict

import pytest
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.errors import UnrecordedCallError
from forkpoint.func import task
from forkpoint.graph import START, MessagesState, StateGraph
from forkpoint.prebuilt import ToolNode, tools_condition
from forkpoint.storage.retention import all_records
from forkpoint.timeline import Timeline
from forkpoint.types import Command, RetryPolicy, Send, interrupt

pytestmark = pytest.mark.usefixtures("engine")

CHAT = {"configurable": {"thread_id": "chat"}}
USAGE = {"input_tokens": 7, "output_tokens": 3, "total_tokens": 10}


class Model(BaseChatModel):
    """Never says the same thing twice."""

    temperature: float = 0.5
    calls: int = 0
    uses_tools: bool = False
    padding: Any = None

    @property
    def _llm_type(self):
        return "counting"

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        self.calls += 1
        wanted = self.uses_tools and messages[-1].type == "human"
        tools = [{"name": "price", "args": {"item": "tea"}, "id": f"c{self.calls}"}] * wanted
        text = f"reply {self.calls}{self.padding() if self.padding else ''}"
        message = AIMessage(text, tool_calls=tools, usage_metadata=USAGE)
        return ChatResult(generations=[ChatGeneration(message=message)])

    def _stream(self, messages, stop=None, run_manager=None, **kwargs):
        self.calls += 1
        yield ChatGenerationChunk(message=AIMessageChunk("reply "))
        yield ChatGenerationChunk(message=AIMessageChunk(str(self.calls), usage_metadata=USAGE))


class State(TypedDict, total=False):
    topic: str
    said: Annotated[list, operator.add]


def compiled(*nodes, saver=None, schema=State, **options):
    builder = StateGraph(schema).add_sequence([(f"n{i}", node) for i, node in enumerate(nodes)])
    return builder.add_edge(START, "n0").compile(saver or MemorySaver(), **options)


def run(app, given):
    return asyncio.run(app.ainvoke(given, CHAT)), Timeline(app.checkpointer, app)


def speakers(model):
    async def ainvoke(state):
        return {"said": [(await model.ainvoke(state["topic"])).text]}

    async def astream(state):
        return {"said": ["".join([chunk.text async for chunk in model.astream(state["topic"])])]}

    return {
        "invoke": lambda state: {"said": [model.invoke(state["topic"]).text]},
        "stream": lambda state: {"said": ["".join(c.text for c in model.stream(state["topic"]))]},
        "batch": lambda state: {"said": [model.batch([state["topic"]])[0].text]},
        "ainvoke": ainvoke,
        "astream": astream,
    }


@pytest.mark.parametrize("style", speakers(None))
def test_a_repeated_model_call_keeps_its_own_result(style):
    model = Model()
    original, timeline = run(compiled(*[speakers(model)[style]] * 2), {"topic": "tea"})
    replay = timeline.replay("chat@0", offline=True)
    assert replay.values == original == {"topic": "tea", "said": ["reply 1", "reply 2"]}
    assert (replay.calls_reused, replay.calls_made, replay.tokens_saved) == (2, 0, 20)
    assert timeline.replay("chat@n1", offline=True).values == original
    assert timeline.replay(f"chat@{replay.branch}:n1", offline=True).values == original
    assert model.calls == 2


def test_without_the_flags_everything_runs_again(saver):
    model = Model()
    _, timeline = run(compiled(speakers(model)["invoke"], saver=saver), {"topic": "tea"})
    replay = timeline.replay("chat@0")
    assert (replay.values["said"], replay.calls_reused, replay.calls_made) == (["reply 2"], 0, 1)
    assert timeline.replay("chat@0", recorded=True).values["said"] == ["reply 1"]


def test_only_changed_calls_go_live():
    model = Model()
    app = compiled(speakers(model)["invoke"], lambda s: {"said": [model.invoke("fixed").text]})
    _, timeline = run(app, {"topic": "tea"})
    fork = timeline.fork("chat@0", set={"topic": "rice"}, recorded=True)
    assert fork.values["said"] == ["reply 3", "reply 2"]
    assert [(call.node, call.reused) for call in fork.calls] == [("n0", False), ("n1", True)]


def test_offline_names_the_changed_call_even_if_the_node_swallows_the_error():
    model = Model()

    def careful(state):
        try:
            return {"said": [model.invoke("hello").text]}
        except Exception:
            return {"said": ["sorry"]}

    _, timeline = run(compiled(careful), {})
    model.temperature = 1.0
    with pytest.raises(UnrecordedCallError, match=r"model call 'Model' in node 'n0'.*settings"):
        timeline.replay("chat@0", offline=True)
    assert model.calls == 1


def test_generated_message_ids_do_not_count():
    model = Model()
    app = compiled(
        lambda state: {"messages": [HumanMessage("and then?")]},
        lambda state: {"messages": [model.invoke(state["messages"])]},
        schema=MessagesState,
    )
    _, timeline = run(app, {"messages": [("user", "hello")]})
    assert timeline.replay("chat@-1", offline=True).values["messages"][-1].text == "reply 1"


def shop(model, tool, saver):
    builder = StateGraph(MessagesState).add_node("tools", ToolNode([tool]))
    builder.add_node("agent", lambda state: {"messages": [model.invoke(state["messages"])]})
    builder.add_edge(START, "agent").add_edge("tools", "agent")
    return builder.add_conditional_edges("agent", tools_condition).compile(saver)


def test_a_tool_is_reused_until_its_code_changes():
    model, saver, ran = Model(uses_tools=True), MemorySaver(), []

    def price(item: str):
        """Look up a price."""
        ran.append("old")
        return 1

    _, timeline = run(shop(model, price, saver), {"messages": [("user", "tea?")]})
    assert timeline.replay("chat@0", offline=True).calls_reused == 3
    changed = timeline.fork("chat@0", set={"messages[0].content": "more tea?"}, recorded=True)
    asked, answered = changed.values["messages"][1:3]
    assert answered.tool_call_id == asked.tool_calls[0]["id"] == "c3"

    def price(item: str):
        """Look up a price."""
        ran.append("new")
        return 2

    fixed = Timeline(saver, shop(model, price, saver)).replay("chat@0", recorded=True)
    assert [call.reused for call in fixed.calls] == [True, False, False]
    assert ran == ["old", "new"]


@pytest.mark.own_engine("LangGraph's @task calls are not recorded")
def test_a_task_runs_again_when_a_function_that_it_calls_has_changed():
    def build(helper, saver):
        double = task(lambda number: int(helper(number)))
        return compiled(lambda state: {"said": [double(4).result()]}, saver=saver)

    saver = MemorySaver()
    run(build(lambda number: number + 2, saver), {})
    same = Timeline(saver, build(lambda number: number + 2, saver)).replay("chat@0", recorded=True)
    fixed = Timeline(saver, build(lambda number: number * 2, saver)).replay("chat@0", recorded=True)
    assert (same.values["said"], same.calls_reused) == ([6], 1)
    assert (fixed.values["said"], fixed.calls_reused) == ([8], 0)


@pytest.mark.own_engine("LangGraph's @task calls are not recorded")
def test_a_reused_task_saves_the_tokens_of_the_model_inside_it():
    model = Model()
    ask = task(lambda topic: model.invoke(topic).text)
    _, timeline = run(compiled(lambda state: {"said": [ask("tea").result()]}), {})
    replay = timeline.replay("chat@0", offline=True)
    assert (replay.calls_reused, replay.tokens_saved, model.calls) == (1, 10, 1)


@pytest.mark.own_engine("LangGraph's @task calls are not recorded")
def test_a_call_whose_inputs_cannot_be_hashed_runs_live():
    dice = itertools.count()
    roll = task(lambda client: next(dice))
    _, timeline = run(compiled(lambda state: {"said": [roll(object()).result()]}), {})
    assert timeline.replay("chat@0", recorded=True).values["said"] == [1]
    with pytest.raises(UnrecordedCallError, match="cannot be hashed"):
        timeline.replay("chat@0", offline=True)


@pytest.mark.own_engine("LangGraph's @task calls are not recorded")
def test_parallel_tasks_with_the_same_call_keep_their_own_results():
    dice = itertools.count()
    roll = task(lambda: next(dice))
    builder = StateGraph(State).add_node("roll", lambda _: {"said": [roll().result()]})
    builder.add_conditional_edges(START, lambda state: [Send("roll", None)] * 12)
    original, timeline = run(builder.compile(MemorySaver()), {})
    assert timeline.replay("chat@0", offline=True).values == original


def test_the_attempt_that_succeeded_is_the_one_that_is_replayed():
    model, outage = Model(), [ConnectionError()]

    def flaky(state):
        said = model.invoke("hello").text
        if outage:
            raise outage.pop()
        return {"said": [said]}

    policy = RetryPolicy(initial_interval=0, jitter=False)
    builder = StateGraph(State).add_node(flaky, retry_policy=policy).add_edge(START, "flaky")
    _, timeline = run(builder.compile(MemorySaver()), {})
    assert timeline.replay("chat@0", offline=True).values["said"] == ["reply 2"]


def test_an_unchanged_question_gets_its_answer_and_a_changed_one_is_asked():
    model = Model()

    def approve(state):
        draft = model.invoke(state["topic"]).text
        return {"said": [draft, interrupt(f"Send {draft}?")]}

    app = compiled(compiled(approve, saver=True))
    app.invoke({"topic": "tea"}, CHAT)
    original, timeline = run(app, Command(resume="yes"))
    replay = timeline.replay("chat@0", offline=True)
    assert (replay.values, replay.answers_reused) == (original, 1)
    fork = timeline.fork("chat@0", set={"topic": "rice"}, recorded=True)
    assert [question.value for question in fork.questions] == ["Send reply 3?"]


def test_recording_can_be_turned_off():
    _, timeline = run(compiled(speakers(Model())["invoke"], record_calls=False), {"topic": "tea"})
    with pytest.raises(UnrecordedCallError, match="did not make it"):
        timeline.replay("chat@0", offline=True)


def test_a_recorded_reply_shares_its_bytes_with_the_state():
    def size(record_calls):
        noise = random.Random(0)
        model = Model(padding=lambda: noise.randbytes(2000).hex())
        nodes = [lambda state: {"messages": [model.invoke("hello")]}] * 20
        app = compiled(*nodes, schema=MessagesState, record_calls=record_calls)
        app.invoke({"messages": []}, CHAT)
        return sum(
            len(record.data)
            for record in all_records(Timeline(app.checkpointer).saver.store, "chat")
        )

    assert size(True) < 1.15 * size(False)
