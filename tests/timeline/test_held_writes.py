"""A trial changes no real item, and a write that it holds is neither lost nor made twice."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from langgraph.store import sqlite as langgraph_sqlite

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.config import get_store
from forkpoint.func import entrypoint, task
from forkpoint.graph import START, StateGraph
from forkpoint.langgraph import attach
from forkpoint.types import RetryPolicy, Send
from support import memories
from support.memories import (
    THREAD,
    USER,
    State,
    ask,
    chain,
    contents,
    recall,
    remember,
    timeline_of,
)

make_store, store = memories.make_store, memories.store


def test_a_write_that_two_branches_share_is_applied_once(store):
    graph = chain(store, remember, ask, recall)
    graph.invoke({"drink": "tea"}, THREAD)
    timeline = timeline_of(graph)
    timeline.fork("t@remember", "parent", set={"drink": "rum"})
    for name in ("child", "sibling"):
        timeline.fork("t@parent:ask", name)
    timeline.checkout("t@child", apply_writes=True)
    assert contents(store) == {(USER, "drink"): {"name": "rum"}}
    store.delete(USER, "drink")
    for name in ("parent", "sibling"):
        timeline.checkout(f"t@{name}", apply_writes=True)
    assert contents(store) == {}


def test_editing_what_was_read_does_not_reach_the_real_item(store):
    def extend(state, *, store):
        for item in (store.get(USER, "drink"), *store.search(USER)):
            item.value["name"] += state["drink"]

    graph = chain(store, extend)
    graph.invoke({"drink": ""}, THREAD)
    timeline_of(graph).fork("t@0", set={"drink": "melon"})
    assert contents(store) == {(USER, "drink"): {"name": "water"}}


def test_a_fork_inside_a_subgraph_keeps_the_writes_before_it(store):
    inner = StateGraph(State).add_sequence([remember, recall]).add_edge(START, "remember").compile()

    @task
    def note(drink):
        get_store().put(USER, str(uuid.uuid4()), {"name": f"{drink} note"})

    def outer(state):
        note(state["drink"]).result()
        return inner.invoke(state)

    graph = chain(store, outer)
    graph.invoke({"drink": "tea"}, THREAD)
    timeline = timeline_of(graph)

    def before_recall(place):
        [call] = timeline.show(place).subgraphs
        return next(e.place for e in timeline.log(call.place).entries if "recall" in e.next)

    assert timeline.replay(before_recall("t@0"), recorded=True).values["seen"] == ["tea"]
    timeline.fork("t@0", "fix", set={"drink": "rum"})
    for parent, name in (("fix", "child"), ("child", "grandchild")):
        assert timeline.replay(before_recall(f"t@{parent}:outer"), name).values["seen"] == ["rum"]
        held = timeline.held_writes(f"t@{name}")
        assert sorted(write.value["name"] for write in held) == ["rum", "rum note"]
    timeline.fork("t@child:outer", "redone", set={"drink": ""})
    assert [write.value["name"] for write in timeline.held_writes("t@redone")] == [" note"]


def test_parallel_retried_and_failed_tasks_keep_their_writes(store):
    attempts = []

    def work(name, *, store):
        store.put(USER, name, {"name": name})
        attempts.append(name)
        if name == "bad" or attempts.count(name) == 1:
            raise ConnectionError

    builder = StateGraph(State).add_node("plan", lambda _: None).add_edge(START, "plan")
    builder.add_node(work, retry_policy=RetryPolicy(initial_interval=0, jitter=False))
    builder.add_conditional_edges("plan", lambda s: [Send("work", n) for n in s["drink"].split()])
    graph = builder.compile(MemorySaver(), store=store)
    graph.invoke({"drink": ""}, THREAD)
    timeline = timeline_of(graph)
    for names, status in (("a b c", "done"), ("bad", "failed")):
        assert timeline.fork("t@plan", status, set={"drink": names}).status == status
        assert sorted(w.key for w in timeline.held_writes(f"t@{status}")) == names.split()
    assert contents(store) == {(USER, "drink"): {"name": "water"}}


def test_an_entrypoints_tasks(store):
    @task
    def note(drink):
        get_store().put(USER, "drink", {"name": drink})

    def flow(drink, *, store):
        note(drink).result()
        return store.get(USER, "drink").value["name"]

    if entrypoint.__module__.startswith("langgraph"):
        graph = attach(entrypoint(store=store)(flow), MemorySaver())
    else:
        graph = entrypoint(MemorySaver(), store=store)(flow)
    graph.invoke("tea", THREAD)
    store.delete(USER, "drink")
    timeline = timeline_of(graph)
    assert timeline.replay("t@flow", "live").values == "tea"
    assert timeline.replay("t@live:flow", "again", recorded=True).values == "tea"
    assert contents(store) == {}
    timeline.checkout("t@again", apply_writes=True)
    assert contents(store) == {(USER, "drink"): {"name": "tea"}}


def test_a_langgraph_store_that_a_node_closes_over_is_held(engine):
    def direct(state):
        store.put(USER, "drink", {"name": state["drink"]})
        with ThreadPoolExecutor() as outside:
            real = outside.submit(store.get, USER, "drink").result()
        return {"seen": [store.get(USER, "drink").value["name"], real.value["name"]]}

    with langgraph_sqlite.SqliteStore.from_conn_string(":memory:", ttl={"default_ttl": 9}) as store:
        store.setup()
        graph = chain(store, direct)
        graph.invoke({"drink": "tea"}, THREAD)
        attributes, timeline = set(vars(store)), timeline_of(graph)
        assert timeline.fork("t@0", "fix", set={"drink": "rum"}).values["seen"] == ["rum", "tea"]
        assert contents(store) == {(USER, "drink"): {"name": "tea"}}
        assert set(vars(store)) == attributes
        timeline.checkout("t@fix", apply_writes=True)
        assert contents(store) == {(USER, "drink"): {"name": "rum"}}


def test_pruning_keeps_the_writes_from_a_deleted_parent(store):
    graph = chain(store, remember, recall, ask)
    graph.invoke({"drink": "tea"}, THREAD)
    timeline = timeline_of(graph)
    timeline.fork("t@remember", "parent", set={"drink": "rum"})
    timeline.fork("t@parent:ask", "child")
    timeline.delete_branch("t@parent")
    graph.checkpointer.prune(["t"])
    assert [write.value for write in timeline.held_writes("t@child")] == [{"name": "rum"}]


def test_a_redacted_write_is_not_applied(store, tmp_path):
    graph = chain(store, remember)
    graph.invoke({"drink": "tea"}, THREAD)
    timeline = timeline_of(graph)
    timeline.fork("t@remember", "fix", set={"drink": "absinthe"})
    timeline.export("t", tmp_path / "t.forkpoint", redact=["drink"])
    timeline.import_file(tmp_path / "t.forkpoint", "copy")
    with pytest.raises(ValueError, match="redacted export"):
        timeline.checkout("copy@fix", apply_writes=True)
    assert contents(store) == {(USER, "drink"): {"name": "tea"}}
