"""A thread's reads and writes of the long-term store: recorded, replayed, held and applied."""

import asyncio
import random
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from langgraph.store import memory as langgraph_memory

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.errors import ForkpointWarning
from forkpoint.graph import START, StateGraph
from forkpoint.store.memory import InMemoryStore
from forkpoint.store.sqlite import SqliteStore
from forkpoint.timeline import Timeline
from forkpoint.types import Command, interrupt
from support import memories
from support.memories import (
    THREAD,
    USER,
    State,
    ask,
    chain,
    contents,
    recall,
    recall_all,
    remember,
    timeline_of,
)
from support.shell import Shell

make_store, store = memories.make_store, memories.store


def test_show_tells_what_a_step_saw_and_wrote(store):
    graph = chain(store, recall, remember, recall_all)
    graph.invoke({"drink": "tea"}, THREAD)
    timeline = Timeline(graph.checkpointer)
    [read], [write], [search] = (timeline.show(f"t@{step}").store for step in range(3))
    assert (read.node, read.operation, read.namespace, read.key) == ("recall", "get", USER, "drink")
    assert read.result[0]["value"] == {"name": "water"}
    assert (write.operation, write.value, write.held) == ("put", {"name": "tea"}, False)
    assert [item["value"] for item in search.result] == [{"name": "tea"}]
    assert timeline.value("t@1", "[0].request.value.name", section="store") == "tea"


def test_a_recorded_replay_sees_what_the_original_saw(store):
    def everything(state, *, store):
        found = store.search(USER), store.get(USER, "drink"), store.get(USER, "none")
        return {"seen": [repr(found), store.list_namespaces()]}

    graph = chain(store, recall, remember, everything)
    original = graph.invoke({"drink": "tea"}, THREAD)
    store.put(USER, "drink", {"name": "milk"})
    store.put((*USER, "later"), "none", {"name": "later"})
    before, timeline = contents(store), timeline_of(graph)

    result = timeline.replay("t@recall", recorded=True)
    assert result.values == original
    assert timeline.show(f"t@{result.branch}:0").store[0].reused
    assert timeline.fork("t@recall", "live").values["seen"][0] == "milk"
    assert contents(store) == before
    assert timeline.backtest().threads[0].outcome == "same"


def test_a_resumed_replay_goes_on_from_the_reads_that_it_has_made(store):
    def ask_and_recall(state, *, store):
        found = recall(state, store=store)
        interrupt("Go on?")
        return found

    graph = chain(store, recall, ask_and_recall)
    graph.invoke({"drink": ""}, THREAD)
    store.put(USER, "drink", {"name": "milk"})
    assert graph.invoke(Command(resume=True), THREAD)["seen"] == ["water", "milk"]
    store.delete(USER, "drink")
    timeline_of(graph).replay("t@recall", "again", recorded=True, answers="never")
    resumed = timeline_of(graph).resume("t@again", True, tools="recorded")
    assert resumed.values["seen"] == ["water", "milk"]


@pytest.mark.parametrize(("drink", "seen"), [("cocoa", ["cocoa"]), ("", ["water"])])
def test_a_recording_does_not_hide_a_changed_or_missing_write(store, drink, seen):
    graph = chain(store, recall, remember, recall_all)
    graph.invoke({"drink": "tea"}, THREAD)
    result = timeline_of(graph).fork("t@recall", set={"drink": drink}, recorded=True)
    assert result.values["seen"] == ["water", seen]


def test_a_write_under_a_made_up_key_repeats_the_original(store):
    def note(state, *, store):
        store.put(USER, str(uuid.uuid4()), {"name": state["drink"]})

    graph = chain(store, note, recall_all)
    original, timeline = graph.invoke({"drink": "tea"}, THREAD), timeline_of(graph)
    assert timeline.replay("t@note", recorded=True).values == original
    changed = timeline.fork("t@note", set={"drink": "rum"}, recorded=True)
    assert sorted(changed.values["seen"][0]) == ["rum", "water"]


@pytest.mark.parametrize("record_calls", [True, False])
def test_a_branch_keeps_its_writes_until_they_are_applied(store, record_calls):
    graph = chain(store, remember, ask, recall, record_calls=record_calls)
    graph.invoke({"drink": "tea"}, THREAD)
    assert timeline_of(graph).fork("t@remember", "fix", set={"drink": "rum"}).writes_held == 1
    graph.checkpointer.prune(["t"])

    timeline = timeline_of(graph)
    assert timeline.resume("t@fix", True).values["seen"] == ["rum"]
    assert timeline.fork("t@fix:recall", "child").values["seen"] == ["rum"]
    timeline.fork("t@fix:remember", "redone", set={"drink": ""})
    assert timeline.held_writes("t@redone") == []
    [held] = timeline.held_writes("t@fix")
    assert (held.node, held.key, held.value, held.held) == (
        "remember",
        "drink",
        {"name": "rum"},
        True,
    )

    with pytest.warns(ForkpointWarning, match="holds 1 store write"):
        timeline.checkout("t@fix")
    assert contents(store) == {(USER, "drink"): {"name": "tea"}}
    timeline.checkout("t@fix", apply_writes=True)
    assert contents(store) == {(USER, "drink"): {"name": "rum"}}

    store.put(USER, "drink", {"name": "milk"})
    timeline.checkout("t@fix", apply_writes=True)
    assert timeline.held_writes("t") == []
    assert timeline.fork("t@recall", "later").values["seen"] == ["milk"]


def test_a_later_real_write_replaces_a_held_one(store):
    graph = chain(store, remember)
    graph.invoke({"drink": "tea"}, THREAD)
    timeline = timeline_of(graph)
    timeline.fork("t@remember", "fix", set={"drink": "rum"})
    timeline.checkout("t@fix", apply_writes=False)
    graph.invoke({"drink": "milk"}, THREAD)
    assert timeline.held_writes("t") == []


def test_subgraphs_threads_and_async_nodes_are_held_too(store):
    async def forget(state, *, store):
        await store.adelete(USER, "drink")
        await store.aput(USER, "async", {"name": state["drink"]})

    def in_a_thread(state, *, store):
        with ThreadPoolExecutor() as pool:
            pool.submit(store.put, USER, "thread", {"name": state["drink"]}).result()

    inner = StateGraph(State).add_sequence([forget, in_a_thread, ask, recall_all])
    inner = inner.add_edge(START, "forget").compile()
    builder = StateGraph(State).add_node("inner", inner).add_edge(START, "inner")
    graph = builder.compile(MemorySaver(), store=store)
    asyncio.run(graph.ainvoke({"drink": "tea"}, THREAD))
    store.put(USER, "drink", {"name": "water"})
    before = contents(store)

    with timeline_of(graph) as timeline:
        timeline.fork("t@0", "fix", set={"drink": "rum"})
        assert timeline.resume("t@fix", True).values["seen"] == [["rum", "rum"]]
        assert contents(store) == before
        assert [w.key for w in timeline.held_writes("t@fix")] == ["drink", "async", "thread"]
        timeline.checkout("t@fix", apply_writes=True)
    assert contents(store) == {(USER, key): {"name": "rum"} for key in ("async", "thread")}


def test_our_store_is_held_by_whichever_route_a_node_reaches_it(engine):
    store = InMemoryStore()

    def direct(state):
        store.put(USER, "drink", {"name": state["drink"]})
        return {"seen": [store.get(USER, "drink").value["name"]]}

    graph = chain(None, direct)
    graph.invoke({"drink": "tea"}, THREAD)
    timeline = timeline_of(graph)
    assert [access.operation for access in timeline.show("t@0").store] == ["put", "get"]
    assert timeline.fork("t@0", "fix", set={"drink": "rum"}).values["seen"] == ["rum"]
    with pytest.raises(ValueError, match="not compiled with"):
        timeline.checkout("t@fix", apply_writes=True)
    assert timeline.branches("t")[0].name == "main"
    assert contents(store) == {(USER, "drink"): {"name": "tea"}}


def test_a_subclass_keeps_its_class_and_its_methods(engine):
    class Notebook(langgraph_memory.InMemoryStore):
        def put(self, namespace, key, value, *arguments, **options):
            super().put(namespace, key, value | {"signed": True}, *arguments, **options)

        def note(self, name):
            self.put(USER, "drink", {"name": name})

    def note(state, *, store):
        assert isinstance(store, Notebook)
        store.note(state["drink"])

    graph = chain(store := Notebook(), note)
    graph.invoke({"drink": "tea"}, THREAD)
    timeline = timeline_of(graph)
    timeline.fork("t@0", "fix", set={"drink": "rum"})
    assert store.get(USER, "drink").value == {"name": "tea", "signed": True}
    timeline.checkout("t@fix", apply_writes=True)
    assert store.get(USER, "drink").value == {"name": "rum", "signed": True}


def test_a_search_by_meaning_ranks_the_branchs_own_items(make_store):
    def embed(texts):
        return [[text.count("a") + 0.1, text.count("e"), text.count("o")] for text in texts]

    def nearest(state, *, store):
        return {"seen": [[item.value["name"] for item in store.search(USER, query="oo", limit=2)]]}

    store = make_store(index={"embed": embed, "dims": 3, "fields": ["name"]})
    for name in ("water", "cocoa"):
        store.put(USER, name, {"name": name})
    graph = chain(store, remember, nearest)
    graph.invoke({"drink": "beer"}, THREAD)
    result = timeline_of(graph).fork("t@0", set={"drink": "ouzo"})
    assert result.values["seen"] == [["ouzo", "cocoa"]]


def random_operations(chance, store):
    def namespace():
        return tuple(chance.choices("ab", k=chance.randint(1, 3)))

    for _ in range(12):
        kind, key, page = chance.random(), chance.choice("xy"), chance.choice([1, 3, 50])
        if kind < 0.3:
            store.put(namespace(), key, {"n": chance.randrange(3)})
        elif kind < 0.5:
            store.delete(namespace(), key)
        elif kind < 0.65:
            yield (item := store.get(namespace(), key)) and item.value
        elif kind < 0.85:
            wanted, offset = chance.choice([None, {"n": {"$gt": 0}}]), chance.randrange(2)
            found = store.search(namespace()[:2], filter=wanted, limit=page, offset=offset)
            yield [(item.namespace, item.key, item.value) for item in found]
        else:
            depth = chance.choice([None, 1, 2])
            yield store.list_namespaces(prefix=namespace()[:1], max_depth=depth, limit=page)


@pytest.mark.parametrize("seed", range(40))
def test_a_branch_sees_what_a_real_run_would(seed):
    def work(state, *, store):
        return {"seen": list(random_operations(random.Random(state["drink"]), store))}

    def prepared():
        graph = chain(SqliteStore(":memory:"), work, ask)
        for turn in range(3):
            graph.invoke({"drink": f"{seed} {turn}"}, {"configurable": {"thread_id": turn}})
        return graph

    real, tried = prepared(), prepared()
    expected = real.invoke({"drink": str(seed)}, THREAD)["seen"]
    tried.invoke({"drink": ""}, THREAD, interrupt_before=["work"])
    timeline = timeline_of(tried)
    assert timeline.fork("t@0", "fix", set={"drink": str(seed)}).values["seen"] == expected
    timeline.checkout("t@fix", apply_writes=True)
    assert contents(tried.store) == contents(real.store)


def test_a_redacted_export_has_no_secret_of_a_memory(store, tmp_path):
    graph = chain(store, remember, ask, recall_all)
    graph.invoke({"drink": "absinthe"}, THREAD)
    graph.invoke(Command(resume=True), THREAD)
    timeline_of(graph).export("t", tmp_path / "t.forkpoint", redact=["drink"])
    elsewhere = Timeline(MemorySaver())
    elsewhere.import_file(tmp_path / "t.forkpoint")
    shown = [access for step in range(3) for access in elsewhere.show(f"t@{step}").store]
    assert len(shown) == 2
    assert "absinthe" not in repr(shown)


APP = """
from forkpoint.graph import START, StateGraph
from forkpoint.store.sqlite import SqliteStore
from typing import TypedDict

class State(TypedDict):
    drink: str

def remember(state, *, store):
    store.search(("users",), filter={"name": "tea"})
    store.put(("users", "7"), "drink", {"name": state["drink"]})
    store.get(("users", "7"), "drink")
    store.list_namespaces()

builder = StateGraph(State).add_node(remember).add_edge(START, "remember")
graph = builder.compile(store=SqliteStore("forkpoint.db"))
"""


def test_the_commands(tmp_path, engine):
    shell = Shell(tmp_path, engine)
    (tmp_path / "memo.py").write_text(engine.source(APP))
    shell("run", "memo:graph", "--thread", "t", "--input", '{"drink": "tea"}')
    shown = " ".join(shell("show", "t@0").stdout.split())
    assert "search users in remember, filter {'name': 'tea'}, nothing found" in shown
    assert "put users.7 drink in remember" in shown
    forked = shell("fork", "t@0", "--name", "fix", "--set", 'drink="rum"', "--app", "memo:graph")
    assert "held: 1 write to the store" in forked.stdout
    listed = shell("checkout", "t@fix", "--app", "memo:graph")
    assert "It holds 1 write" in listed.stdout
    with SqliteStore(tmp_path / "forkpoint.db") as store:
        assert store.get(USER, "drink").value == {"name": "tea"}
        assert "Applied 1 write" in shell(*shell.offered(listed)[0]).stdout
        assert store.get(USER, "drink").value == {"name": "rum"}
