"""Listing, deleting, copying and pruning threads."""

import asyncio
import enum
import time
import uuid
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from random import Random

import pytest

from forkpoint.checkpoint.base import BaseCheckpointSaver
from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.errors import ThreadBusyError, UnknownCheckpointError, UnknownThreadError
from forkpoint.graph import START, StateGraph
from forkpoint.storage.records import Branch, tick_of
from forkpoint.types import Command, interrupt
from support.durability import (
    Gate,
    Watched,
    bytes_of,
    chain,
    in_thread,
    open_at,
    records_of,
    says,
    status_of,
)
from support.graphs import PATIENCE, State, thread
from support.servers import sql

T = thread("t")


def three(saver):
    return chain(saver, a=says("a"), b=says("b"), c=says("c"))


def steps(graph, config=T):
    return [snapshot.metadata["step"] for snapshot in graph.get_state_history(config)]


def ids(threads):
    return [info.thread_id for info in threads]


def test_list_threads_filters_and_describes(saver):
    def fail(state):
        raise ValueError("no luck\0\nsecond line")

    three(saver).invoke({"log": []}, thread("a_1"))
    chain(saver, ask=lambda state: interrupt("?")).invoke({"log": []}, thread("a%2"))
    with pytest.raises(ValueError, match="no luck"):
        chain(saver, bad=fail).invoke({"log": []}, thread("b"))
    assert [info[:4] for info in saver.list_threads()] == [
        ("b", "failed", "bad", "ValueError: no luck\\0"),
        ("a%2", "paused", "ask", None),
        ("a_1", "done", "c", None),
    ]
    assert ids(saver.list_threads(status="paused")) == ["a%2"]
    assert ids(saver.list_threads(prefix="a_")) == ["a_1"]
    assert ids(saver.list_threads(prefix="a", limit=1)) == ["a%2"]
    assert ids(saver.list_threads(older_than=timedelta(hours=1))) == []
    assert len(ids(saver.list_threads(older_than=timedelta(0)))) == 3
    for bad in ({"status": "busy"}, {"older_than": 30}, {"limit": -1}):
        with pytest.raises(ValueError, match=next(iter(bad))):
            saver.list_threads(**bad)


def test_threads_can_be_deleted_while_a_long_list_is_read(saver):
    graph = chain(saver, a=says("a"))
    for n in range(105):
        graph.invoke({"log": []}, thread(n), durability="exit")
    seen = []
    for info in saver.list_threads():
        seen.append(info.thread_id)
        if len(seen) == 100:
            saver.delete_thread(info.thread_id)
    assert sorted(map(int, seen)) == list(range(105))


def test_delete_removes_everything_and_only_that(saver):
    graph = chain(saver, inner=three(True))
    for name in ("t", "t2"):
        graph.invoke({"log": []}, thread(name))
    saver.delete_thread("t")
    saver.delete_thread("never existed")
    assert (saver.store.thread("t"), records_of(saver.store)) == (None, [])
    assert saver.store.thread("never existed") is None
    assert graph.invoke({"log": []}, T) == graph.get_state(thread("t2")).values


def test_a_copy_has_every_branch_and_its_own_future(saver):
    graph = chain(saver, a=says("a"), inner=chain(None, ask=lambda s: {"value": interrupt("?")}))
    graph.invoke({"log": []}, T)
    graph.invoke({"log": ["again"]}, list(graph.get_state_history(T))[1].config)
    saver.copy_thread("t", "copy")
    assert sorted(records_of(saver.store, "copy")) == sorted(records_of(saver.store))
    assert status_of(saver, "copy") == "paused"
    assert graph.invoke(Command(resume=1), T)["value"] == 1
    saver.delete_thread("t")
    assert graph.invoke(Command(resume=2), thread("copy"))["value"] == 2


def test_copy_refuses_a_missing_source_or_a_used_target(saver):
    for name in "tu":
        three(saver).invoke({"log": [name]}, thread(name))
    with pytest.raises(UnknownThreadError):
        saver.copy_thread("missing", "new")
    for target in "tu":
        with pytest.raises(ValueError, match="already exists"):
            saver.copy_thread("t", target)
    assert [saver.store.thread(name) for name in ("missing", "new")] == [None, None]
    assert [saver.store.thread(name).lease for name in "tu"] == [None, None]
    assert three(saver).get_state(thread("u")).values["log"][0] == "u"


def test_prune_by_count_and_its_dry_run(saver):
    graph = three(saver)
    graph.invoke({"log": []}, T)
    oldest, size = list(graph.get_state_history(T))[-1], bytes_of(saver.store)
    planned = saver.prune(["t"], keep=2, dry_run=True)
    assert bytes_of(saver.store) == size
    assert saver.prune(["t"], keep=2) == planned == (1, 3, size - bytes_of(saver.store))
    assert steps(graph) == [3, 2]
    assert saver.prune(["t", "missing"], keep=2) == (0, 0, 0)
    with pytest.raises(UnknownCheckpointError, match="pruned"):
        graph.invoke(None, oldest.config)
    assert saver.prune(strategy="keep_latest").checkpoints == 1
    assert graph.invoke({"log": []}, T) == {"log": [*"abcabc"]}
    assert saver.prune(["t"], strategy="delete").checkpoints == 6
    assert [saver.store.thread(name) for name in ("t", "missing")] == [None, None]


def test_prune_keeps_the_tip_of_a_named_branch(saver):
    graph = three(saver)
    graph.invoke({"log": []}, T)
    past = list(graph.get_state_history(T))[2]
    with saver._session("t") as session:
        tip = tick_of(past.config["configurable"]["checkpoint_id"])
        session.branches["idea"] = Branch(
            id=session.tick(), tip=tip, base=0, visible=False, status="paused"
        )
    assert saver.prune(["t"]).checkpoints == 3
    assert graph.get_state(past.config).values == past.values == {"log": ["a"]}


def test_prune_by_age(saver, monkeypatch):
    graph, real = three(saver), time.time_ns
    with monkeypatch.context() as patch:
        patch.setattr(time, "time_ns", lambda: real() - 3 * 86400 * 10**9)
        for name in "tu":
            graph.invoke({"log": []}, thread(name))
    graph.invoke({"log": []}, T)
    assert saver.prune(older_than=timedelta(days=4)).checkpoints == 0
    saver.prune(["t"], older_than=timedelta(days=2), keep=6)
    assert steps(graph) == [8, 7, 6, 5, 4, 3]
    saver.prune(older_than=timedelta(days=2))
    assert (steps(graph), steps(graph, thread("u"))) == ([8, 7, 6, 5, 4], [3])


@pytest.mark.parametrize(
    "options",
    [
        {"keep": 0},
        {"strategy": "all"},
        {"strategy": "delete"},
        {"thread_ids": ["t"], "strategy": "delete", "older_than": timedelta(0)},
        {"older_than": timedelta(days=-1)},
        {"thread_ids": ["t", ""]},
        {"thread_ids": b"t"},
    ],
)
def test_prune_refuses_bad_arguments_before_it_removes_anything(options):
    saver = MemorySaver()
    three(saver).invoke({"log": []}, T)
    with pytest.raises(ValueError, match=r"keep|strategy|older_than|thread_id"):
        saver.prune(**options)
    assert len(steps(three(saver))) == 5


def test_a_busy_thread_does_not_stop_the_pruning_of_others(open_saver):
    saver, gate = open_saver(wait_seconds=0), Gate()
    three(saver).invoke({"log": []}, thread("idle"))
    run = in_thread(chain(saver, a=gate).invoke, {"log": []}, T)
    gate.wait()
    with pytest.raises(ThreadBusyError, match=r"skipped: \['t'\]"):
        saver.prune()
    gate.opened.set()
    run.result(PATIENCE)
    assert (steps(three(saver), thread("idle")), steps(three(saver))) == ([3], [1, 0, -1])


def nested(saver, ran, memory, stop):
    def node(name):
        return lambda state: ran.append(name) or {"value": Random(len(ran)).randbytes(400)}

    deepest = chain(memory, x=node("x"), stop=stop, y=node("y"))
    middle = chain(memory, before=node("before"), deepest=deepest)
    builder = StateGraph(State).add_node("first", node("first")).add_node("middle", middle)
    builder.add_node("side", lambda state: ran.append("side") or {"log": ["side" * 100]})
    builder.add_edge(START, "first").add_edge("first", "middle").add_edge("first", "side")
    return builder.compile(checkpointer=saver)


@pytest.mark.parametrize("memory", [None, True])
@pytest.mark.parametrize("status", ["paused", "failed"])
def test_a_pruned_run_with_subgraphs_still_resumes(open_saver, status, memory):
    ran, saver = [], open_saver()
    nested(saver, ran, memory, says("earlier")).invoke({"log": []}, T)
    stop = (lambda state: interrupt("?")) if status == "paused" else (lambda state: 1 / 0)
    with suppress(ZeroDivisionError):
        nested(saver, ran, memory, stop).invoke({"log": []}, T)
    saver.copy_thread("t", "unpruned")
    assert saver.prune(["t"]).checkpoints > 5
    assert status_of(saver) == status

    results, given = [], Command(resume="yes") if status == "paused" else None
    stop = (lambda state: {"log": [interrupt("?")]}) if given else says("fixed")
    for config in (T, thread("unpruned")):
        ran = []
        results.append(nested(open_saver(), ran, memory, stop).invoke(given, config))
        assert ran == ["y"]
    assert results[0] == results[1]


@pytest.mark.parametrize("memory", [None, True])
@pytest.mark.parametrize("keep", [1, 2, 5])
@pytest.mark.slow
def test_kept_subgraph_checkpoints_still_replay(saver, keep, memory):
    graph = chain(saver, first=says("first"), inner=three(memory))
    for _ in range(3):
        graph.invoke({"log": []}, T)
    namespaces = {
        task.state["configurable"]["checkpoint_ns"]
        for snapshot in graph.get_state_history(T)
        for task in snapshot.tasks
        if task.state
    }
    saver.copy_thread("t", "unpruned")
    saver.prune(["t"], keep=keep)
    kept = [
        snapshot.config["configurable"]
        for namespace in namespaces
        for snapshot in graph.get_state_history(
            {"configurable": {"thread_id": "t", "checkpoint_ns": namespace}}
        )
    ]
    roots = {s.config["configurable"]["checkpoint_id"] for s in graph.get_state_history(T)}
    replayable = [place for place in kept if place["checkpoint_map"][""] in roots]
    assert len({place["checkpoint_id"] for place in replayable}) == (5 if keep > 1 else 0)
    for place in [place for place in kept if place not in replayable]:
        # Kept only as the subgraph's memory: the step that called it is gone.
        assert memory
        assert graph.get_state({"configurable": place}).values["log"][-1] == "c"
        with pytest.raises(UnknownCheckpointError, match="pruned"):
            graph.invoke(None, {"configurable": place})
    for place in replayable:
        expected = graph.invoke(None, {"configurable": place | {"thread_id": "unpruned"}})
        assert graph.invoke(None, {"configurable": place}) == expected


@pytest.mark.parametrize("memory", [None, True])
@pytest.mark.parametrize("change", ["update_state", "Command"])
def test_a_paused_subgraph_can_be_edited_after_an_update_and_a_prune(saver, change, memory):
    inner = chain(memory, x=says("x"), ask=lambda state: {"log": [interrupt("?")]})
    graph = chain(saver, first=lambda state: {}, inner=inner)
    graph.invoke({"log": []}, T)
    if change == "Command":
        graph.invoke(Command(update={"value": 1}), T)
    else:
        graph.invoke(None, graph.update_state(T, {"value": 1}))
    saver.copy_thread("t", "unpruned")
    assert saver.prune(["t"]).checkpoints
    results = []
    for config in (thread("unpruned"), T):
        graph.update_state(graph.get_state(config).tasks[0].state, {"log": ["edit"]})
        results.append(graph.invoke(Command(resume="yes"), config))
    assert results[0] == results[1]
    assert results[0]["log"][-2:] == ["edit", "yes"]


def test_a_reader_that_races_a_prune_is_not_told_of_damage(saver):
    graph = chain(saver, a=lambda state: {"value": Random(len(state["log"])).randbytes(9000)})
    graph.invoke({"log": [1]}, T)
    raced = []

    def around(name, call, *arguments):
        if name == "read" and not raced:
            raced.append(graph.invoke({"log": [2]}, T))
            saver.prune(["t"])
        return call(*arguments)

    viewer = chain(BaseCheckpointSaver(Watched(saver.store, around)), a=says("a"))
    assert viewer.get_state(T).values == raced[0]


def disk_use(location):
    if location.startswith("postgresql://"):
        return sql(location, "SELECT pg_total_relation_size('forkpoint_records')")[0][0]
    return sum(file.stat().st_size for file in Path(location).parent.glob("threads.db*"))


def test_space_really_comes_back(location):
    random = Random(0)
    with open_at(location) as saver:
        graph = chain(saver, a=lambda state: {"value": random.randbytes(300_000)})
        for _ in range(12):
            graph.invoke({"log": []}, T)
        assert disk_use(location) > 3_600_000
        saver.prune()
        assert 300_000 < disk_use(location) < 500_000
        saver.delete_thread("t")
        assert disk_use(location) < 150_000


def test_the_async_forms(saver):
    async def main():
        await three(saver).ainvoke({"log": []}, thread(7))
        await saver.acopy_thread(7, "u")
        assert (await saver.aprune(7, keep=2)).checkpoints == 3
        await saver.adelete_thread(7)
        with pytest.raises(UnknownThreadError):
            await saver.acopy_thread(7, 8)
        return [info.thread_id async for info in saver.alist_threads(status="done")]

    assert asyncio.run(main()) == ["u"]


def test_bad_thread_ids_get_one_error_everywhere(saver):
    graph = three(saver)
    uses = [
        lambda id: graph.invoke({"log": []}, thread(id)),
        lambda id: graph.get_state(thread(id)),
        lambda id: list(graph.get_state_history(thread(id))),
        lambda id: graph.update_state(thread(id), {"log": []}),
        lambda id: saver.copy_thread("t", id),
        lambda id: saver.prune([id]),
        saver.delete_thread,
    ]
    problems = {
        "": "is empty",
        "x" * 256: "256 characters",
        "a\0b": "NUL",
        "a\ud800": "surrogate",
        1.5: "not float",
        True: "not bool",
    }
    for id, problem in problems.items():
        for use in uses:
            with pytest.raises(ValueError, match=problem):
                use(id)
    assert list(saver.list_threads()) == []


def test_unusual_thread_ids_are_kept_apart(saver):
    name, key = enum.StrEnum("Name", ["alice"]).alice, uuid.uuid4()
    given = [0, key, name, "🙂" * 255, "a", "A", "a ", "é", "e\u0301", "'; --", "../a"]
    for n, id in enumerate(given):
        three(saver).invoke({"log": [n]}, thread(id), durability="exit")
    assert sorted(ids(saver.list_threads())) == sorted(map(str, given))
    firsts = [three(saver).get_state(thread(str(id))).values["log"][0] for id in given]
    assert firsts == list(range(len(given)))
