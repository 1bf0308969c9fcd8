"""An UntrackedValue reaches the nodes of its run, and by no route the store."""

import operator
import threading
from dataclasses import dataclass
from typing import Annotated, Any, TypedDict

import pydantic
import pytest
from langchain_core.messages import AIMessage
from langchain_core.tools import tool

from forkpoint.channels import DeltaChannel, EphemeralValue, Topic, UntrackedValue
from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.errors import ForkpointError, ForkpointWarning
from forkpoint.func import task
from forkpoint.graph import START, MessagesState, StateGraph
from forkpoint.prebuilt import InjectedState, ToolNode
from forkpoint.storage import framing
from forkpoint.timeline import Timeline
from forkpoint.types import Command, Send, StateUpdate, interrupt
from support.calling_styles import AT_ONCE, ask, failing, node
from support.durability import records_of
from support.graphs import CONFIG, in_sequence

SECRET = "pw-hunter2"


class Job(TypedDict, total=False):
    trail: Annotated[list, operator.add]
    client: Annotated[Any, UntrackedValue]


class Tracking(TypedDict, total=False):
    trail: Annotated[list, operator.add]
    client: Any


@dataclass
class JobObject:
    trail: list
    client: Any = None


class JobModel(pydantic.BaseModel):
    trail: list
    client: Any


@pytest.fixture(params=["unstorable", "text", "list"])
def client(request):
    """Storing the first would raise. The others would show in the records."""
    return {"unstorable": threading.Lock(), "text": SECRET, "list": [SECRET]}[request.param]


def is_stored(thread, text=SECRET):
    records = records_of(thread.app.checkpointer.store, thread.id)
    return any(text.encode() in record.data or text in _opened(record) for record in records)


def _opened(record):
    try:
        return repr(framing.unseal(record, ""))
    except ForkpointError:
        return ""


def sees(client):
    return lambda state: {"trail": [state.get("client") is client]}


def test_a_tracked_value_would_be_found(rig):
    thread = rig.thread(rig.build("START>a", Tracking))
    thread.start(client=SECRET)
    assert is_stored(thread)


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@pytest.mark.parametrize("source", ["input", "node"])
def test_it_lasts_until_the_run_stops(rig, client, source, durability):
    made = {"client": client}
    nodes = {"a": lambda state: made if source == "node" else {}, "gate": ask("go")}
    builder = rig.build(
        "START>a>b>gate>c START>z", Job, b=sees(client), c=sees(client), z=lambda s: {}, **nodes
    )
    thread = rig.thread(builder)
    paused = thread.invoke(made if source == "input" else {}, durability=durability)
    assert paused["client"] is client
    assert "client" not in thread.state().values
    assert thread.answer(1) == {"trail": [True, "go=1", False]}
    assert not is_stored(thread)


def test_a_result_beside_a_pause_is_stored_without_it(rig, client):
    nodes = {"a": lambda state: {"client": client, "trail": ["a"]}, "gate": ask("go")}
    thread = rig.thread(rig.build("START>a START>gate", Job, **nodes))
    thread.start()
    assert thread.answer(1) == {"trail": ["a", "go=1"]}
    assert rig.ran.count("a") == 1
    assert not is_stored(thread)


SHAPES = {
    "state": (lambda c: {"trail": ["kept"], "client": c}, lambda a: (a["trail"], a.get("client"))),
    "nested": (
        lambda c: {"jobs": [{"trail": ["kept"], "client": c}]},
        lambda a: (a["jobs"][0]["trail"], a["jobs"][0].get("client")),
    ),
    "dataclass": (lambda c: JobObject(["kept"], c), lambda a: (a.trail, a.client)),
    "model": (lambda c: JobModel(trail=["kept"], client=c), lambda a: (a.trail, a.client)),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_send_carries_it_through_a_retry_but_not_through_a_pause(rig, client, shape):
    wrap, unwrap = SHAPES[shape]
    seen = []

    def work(argument):
        trail, given = unwrap(argument)
        seen.append((trail, given is client))
        if len(seen) == 1:
            raise ConnectionError
        interrupt("go")

    def plan(state):
        return Command(update={"client": client}, goto=Send("work", wrap(client)))

    nodes = {"plan": plan, "work": node(work, retry_policy=AT_ONCE)}
    thread = rig.thread(rig.build("START>plan START>other", Job, **nodes))
    thread.start()
    thread.answer(1)
    assert seen == [(["kept"], True), (["kept"], True), (["kept"], False)]
    assert not is_stored(thread)


def test_a_namesake_inside_a_send_is_kept(rig):
    sent = {"row": {"client": "Acme"}}
    nodes = {"plan": lambda s: Send("work", sent), "work": lambda given: {"trail": [given]}}
    thread = rig.thread(rig.build("START>plan", Job, **nodes), interrupt_before=["work"])
    thread.start(client=SECRET)
    assert thread.resume()["trail"] == [sent]


@pytest.mark.parametrize("schema", [Job, Tracking])
@pytest.mark.parametrize("use", ["node", "call"])
def test_a_subgraph_gets_it_also_when_its_node_is_retried(rig, client, schema, use):
    inner = rig.build("START>x", schema, x=failing(sees(client))).compile()

    def call(state):
        return (yield rig.inside(inner, "invoke", state))

    action = node(inner if use == "node" else call, retry_policy=AT_ONCE)
    thread = rig.thread(rig.build("START>inner", Job, inner=action))
    assert thread.start(client=client) == {"trail": [True], "client": client}
    assert not is_stored(thread)


def test_a_subgraph_hands_it_up(rig, client):
    inner = rig.build("START>x", Job, x=lambda state: {"client": client}).compile()
    thread = rig.thread(rig.build("START>inner>b", Job, inner=inner, b=sees(client)))
    assert thread.start()["trail"] == [True]
    assert not is_stored(thread)
    with pytest.warns(ForkpointWarning, match="'client' is an UntrackedValue in subgraph 'inner'"):
        rig.build("START>inner", Tracking, inner=inner).compile()


def test_no_update_stores_it(rig, client):
    inner = rig.build("START>gate", Tracking, gate=ask("go")).compile()
    builder = rig.build("START>inner work", Job, inner=inner, work=lambda state: {})
    builder.add_conditional_edges("inner", lambda state: Send("work", {"state": state}))
    thread, update = rig.thread(builder), {"client": client}
    thread.start()
    thread.update(update, at=thread.state().tasks[0].state)
    thread.update(update, "inner")
    steps = [[StateUpdate(update, "__input__")], [StateUpdate(update, START)]]
    rig.call(thread.app, "bulk_update_state", thread.config, steps)
    assert "client" not in thread.state().values
    assert not is_stored(thread)


def test_a_resume_can_bring_it_back_and_the_error_says_so(rig, client):
    nodes = {"gate": ask("go"), "use": lambda state: {"trail": [state["client"] is client]}}
    thread = rig.thread(rig.build("START>gate>use", Job, **nodes))
    thread.start(client=client)
    with pytest.raises(KeyError, match="'client' is an UntrackedValue"):
        thread.answer(1)
    assert thread.invoke(Command(update={"client": client}))["trail"] == ["go=1", True]
    assert not is_stored(thread)


def test_a_key_that_was_tracked_before_is_left_behind(rig):
    thread = rig.thread(rig.build("START>a>gate", Tracking, gate=ask("go")))
    thread.start(client=["old"])
    now = thread.under(rig.build("START>a>gate START>b", Job, gate=ask("go")))
    assert now.answer(1) == {"trail": ["a", "go=1"]}
    assert now.start(client=[SECRET])["client"] == [SECRET]
    assert not is_stored(now)


def test_calls_that_got_the_state_are_matched_without_it(client):
    ran = []

    @task
    def fetch(state, page):
        ran.append(page)
        return page

    def caller(state):
        pages = [1, 2] if "client" in state else [2, 1]
        return {"trail": [*(fetch(state, page).result() for page in pages), interrupt("go")]}

    graph = in_sequence(Job, {"caller": caller}).compile(MemorySaver())
    graph.invoke({"client": client}, CONFIG)
    assert graph.invoke(Command(resume="yes"), CONFIG) == {"trail": [2, 1, "yes"]}
    assert ran == [1, 2]


def test_a_recorded_replay_reuses_a_tool_call_that_got_it(client):
    class Chat(MessagesState):
        client: Annotated[Any, UntrackedValue]

    paid = []

    @tool
    def pay(amount: int, state: Annotated[dict, InjectedState]) -> str:
        """Pay."""
        paid.append(state["client"])
        return "paid"

    call = {"name": "pay", "args": {"amount": 5}, "id": "c1"}
    nodes = {"agent": lambda s: {"messages": AIMessage("", tool_calls=[call])}}
    graph = in_sequence(Chat, {**nodes, "tools": ToolNode([pay])}).compile(MemorySaver())
    graph.invoke({"messages": [], "client": client}, CONFIG)
    Timeline(graph.checkpointer, graph).replay("t@0", offline=True)
    assert paid == [client]


def test_the_debugger_works_with_every_kind():
    class Kinds(TypedDict, total=False):
        client: Annotated[Any, UntrackedValue]
        hint: Annotated[str, EphemeralValue]
        news: Annotated[list, Topic(str)]
        total: Annotated[int, DeltaChannel(lambda old, new: old + sum(new))]

    def first(state):
        return {"client": threading.Lock(), "hint": "ab", "news": "n", "total": 1}

    builder = StateGraph(Kinds).add_edge(START, "first")
    builder.add_sequence([first, ("second", lambda state: {"total": len(state["hint"])})])
    graph = builder.compile(MemorySaver())
    assert graph.invoke({}, CONFIG)["total"] == 3
    timeline = Timeline(graph.checkpointer, graph)
    assert timeline.value("t@1") == {"hint": "ab", "news": ["n"], "total": 1}
    assert timeline.replay("t@0", "again").values == {"total": 3}
    assert timeline.fork("t@1", "longer", set={"hint": "abcd"}).values == {"total": 5}
    assert [line.origin.node for line in timeline.blame("t").lines] == ["second"]
    with pytest.raises(ForkpointError, match="no key 'client'"):
        timeline.fork("t@1", set={"client": SECRET})
