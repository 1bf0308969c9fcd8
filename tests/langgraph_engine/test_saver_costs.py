"""What a step on LangGraph's engine costs in bytes and commits, and where an async one waits."""

import asyncio
import gc
import operator
import threading
import weakref
from typing import Annotated, TypedDict

import pytest
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, interrupt

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.langgraph import ForkpointSaver, attach
from forkpoint.storage.contract import Span
from forkpoint.storage.leases import Lease
from forkpoint.storage.records import ALIASES_LANE
from forkpoint.storage.session import Session

CONFIG = {"configurable": {"thread_id": "t"}, "recursion_limit": 100}
UUID = "1f203785-7e21-6bba-83e8-7aedf2ef17a5"


class State(TypedDict):
    log: Annotated[list, operator.add]


def says(text):
    return lambda state: {"log": [text]}


def test_a_small_step_takes_three_small_records():
    builder = StateGraph(TypedDict("Count", {"n": int})).add_edge(START, "work")
    builder.add_node("work", lambda state: {"n": state["n"] + 1})
    builder.add_conditional_edges("work", lambda state: "work" if state["n"] < 50 else END)
    store = (storage := MemorySaver()).store
    builder.compile(ForkpointSaver(storage)).invoke({"n": 0}, CONFIG, durability="sync")
    assert store.lanes("t") == [0, 1, 2, ALIASES_LANE]
    lanes = store.read("t", [Span(lane) for lane in store.lanes("t")])
    assert sum(len(record.data) for lane in lanes for record in lane) < 52 * 260


@pytest.mark.parametrize(
    "id", [UUID, UUID.upper(), UUID.replace("-", ""), UUID + "\n", "16 bytes of text"]
)
def test_an_id_comes_back_as_it_was_spelled(id):
    saver = ForkpointSaver(MemorySaver())
    first = saver.put(CONFIG, {**empty_checkpoint(), "id": id}, {}, {})
    second = saver.put(first, {**empty_checkpoint(), "id": "z"}, {}, {})
    saver.put_writes(second, [("n", 1)], id)
    found = saver.get_tuple(second)
    assert found.pending_writes == [(id, "n", 1)]
    assert saver.get_tuple(found.parent_config).checkpoint["id"] == id


@pytest.mark.parametrize("nodes", [3, 60])
def test_versions_that_the_caller_edits_in_place_are_stored_as_they_were(nodes):
    saver, config, wanted = ForkpointSaver(MemorySaver()), CONFIG, []
    versions = {f"branch:to:{n}": 1 for n in range(nodes)}
    seen = {str(n): {f"branch:to:{n}": 1} for n in range(nodes)}
    for step in range(6):
        seen[str(step % 3)][f"branch:to:{step % 3}"] = versions["branch:to:0"] = step + 2
        checkpoint = {**empty_checkpoint(), "channel_versions": versions, "versions_seen": seen}
        config = saver.put(config, checkpoint, {}, {})
        wanted.append(repr((versions, seen)))
    stored = [found.checkpoint for found in saver.list(CONFIG)][::-1]
    assert [repr((c["channel_versions"], c["versions_seen"])) for c in stored] == wanted


def test_a_caller_whose_records_are_stored_leaves_later_ones_to_their_own_callers():
    storage = MemorySaver()
    lease = Lease(storage._leases, "t", object())
    assert lease.attempt() is None
    session, counts = Session(storage.store, lease), []
    for number in (1, 1, 2):
        session.stage_shape(len(counts), {})
        session.commit(number)
        counts.append(len(storage.store.read("t", [Span(2)])[0]))
    session.close()
    assert counts == [1, 1, 3]


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@pytest.mark.parametrize("is_attached", [False, True], ids=["saver", "attach"])
def test_an_async_run_never_uses_the_database_on_its_loop(
    tmp_path, monkeypatch, is_attached, durability
):
    inner = StateGraph(State).add_node("ask", lambda state: {"log": [interrupt("?")]})
    builder = StateGraph(State).add_node("a", says("a" * 300)).add_node("b", says("b"))
    builder.add_node("inner", inner.add_edge(START, "ask").compile()).add_node("c", says("c"))
    builder.add_edge(START, "a").add_edge(START, "b").add_edge(["a", "b"], "inner")
    builder.add_edge("inner", "c")
    users = set()

    def noting(method):
        def noted(*arguments):
            users.add(threading.current_thread())
            return method(*arguments)

        return noted

    def graph_with(saver):
        store = saver.storage.store
        for name in ("acquire", "commit", "commit_many", "read", "thread"):
            monkeypatch.setattr(store, name, noting(getattr(store, name)))
        return attach(builder.compile(), saver) if is_attached else builder.compile(saver)

    async def talk(one, other):
        for asks, answers in [(one, one), (one, other), (other, other)]:
            await asks.ainvoke({"log": []}, CONFIG, durability=durability)
            await answers.ainvoke(Command(resume="yes"), CONFIG, durability=durability)
        past = [snapshot async for snapshot in one.aget_state_history(CONFIG)][1]
        fork = await one.aupdate_state(past.config, {"log": ["edit"]}, as_node="inner")
        return await one.ainvoke(None, fork, durability=durability)

    with ForkpointSaver(tmp_path / "app.db") as one, ForkpointSaver(tmp_path / "app.db") as other:
        assert asyncio.run(talk(graph_with(one), graph_with(other)))["log"][-2:] == ["edit", "c"]
        assert users
        assert threading.current_thread() not in users


def test_a_call_leaves_no_cycle_that_holds_its_result():
    saver = ForkpointSaver(MemorySaver())
    config = saver.put(CONFIG, {**empty_checkpoint(), "channel_values": {"tags": {1}}}, {}, {})
    gc.collect()
    gc.disable()
    try:
        tags = weakref.ref(saver.get_tuple(config).checkpoint["channel_values"]["tags"])
        assert tags() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
def test_writes_wait_only_for_a_checkpoint_that_can_come(tmp_path, monkeypatch, is_async):
    monkeypatch.setattr("forkpoint.langgraph.writing._SHARING_SECONDS", 3600)
    builder = StateGraph(State).add_sequence([("a", says("a")), ("b", says("b"))])
    with ForkpointSaver(tmp_path / "app.db") as saver:
        graph = builder.add_edge(START, "a").compile(saver)
        for _turn in range(20):
            invoke = graph.ainvoke if is_async else graph.invoke
            result = invoke({"log": []}, CONFIG, durability="sync")
            result = asyncio.run(result) if is_async else result
    assert result == {"log": ["a", "b"] * 20}
