"""Each record of a paused thread is damaged in turn, and no wrong value comes back."""

from contextlib import suppress
from random import Random
from uuid import uuid4

import pytest

from forkpoint.checkpoint.base import Commit
from forkpoint.errors import DamagedRecordError
from forkpoint.func import task
from forkpoint.graph import START, StateGraph
from forkpoint.types import Command, interrupt
from support.durability import chain, records_of
from support.graphs import State, thread

HARMS = {
    "flipped": lambda data, at: data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :],
    "shortened": lambda data, at: data[:at] + data[at + 1 :],
    "emptied": lambda data, at: b"",
    "missing": lambda data, at: None,
}


def build(saver, ran):
    def node(name):
        return lambda state: ran.append(name) or {"log": [Random(name).randbytes(300).hex()]}

    def ask(state):
        return {"log": [*task(node("call"))(state).result()["log"], interrupt("go?" * 100)]}

    inner = chain(None, x=node("x"), y=node("y"), ask=ask)
    builder = StateGraph(State).add_node("inner", inner)
    for name in ("a", "b", "side"):
        builder.add_node(name, node(name))
    builder.add_edge(START, "a").add_edge("a", "b").add_edge("b", "inner").add_edge("b", "side")
    return builder.compile(checkpointer=saver)


def kind_of(record):
    if record.lane >= 2:
        return "shape" if record.lane == 2 else "value"
    return "log" if record.lane % 2 else "checkpoint"


def seen(snapshot):
    return snapshot.values, [(task.result, task.interrupts) for task in snapshot.tasks]


def plant(store, thread_id, row, root, records):
    lease = str(uuid4())
    store.acquire(thread_id, lease, 60)
    assert store.commit(Commit(thread_id, lease, 1, root, records, row.summary, release=True))


@pytest.mark.parametrize("kind", ["value", "checkpoint", "log", "shape"])
def test_damage_never_gives_a_wrong_value(open_saver, kind):
    ran, saver, random = [], open_saver(), Random(0)
    graph = build(saver, ran)
    graph.invoke({"log": []}, thread("t"))
    row, records = saver.store.thread("t"), records_of(saver.store)
    history = {s.metadata["step"]: seen(s) for s in graph.get_state_history(thread("t"))}
    end = graph.invoke(Command(resume="yes"), thread("t"))
    victims, unnoticed = [record for record in records if kind_of(record) == kind], []
    assert victims
    for victim in victims:
        for harm, change in HARMS.items():
            name = f"{harm} {victim.lane} {victim.position}"
            data = change(victim.data, random.randrange(len(victim.data)))
            harmed = [] if data is None else [victim._replace(data=data)]
            plant(saver.store, name, row, row.root, [r for r in records if r != victim] + harmed)
            with suppress(DamagedRecordError):
                snapshots = graph.get_state_history(thread(name))
                found = {snapshot.metadata["step"]: seen(snapshot) for snapshot in snapshots}
                assert found == history, name
            ran.clear()
            with suppress(DamagedRecordError):
                assert graph.invoke(Command(resume="yes"), thread(name)) == end
            if ran:
                unnoticed.append((name, list(ran)))
    assert unnoticed == []


@pytest.mark.parametrize("harm", ["flipped", "shortened", "emptied"])
def test_a_thread_with_a_damaged_root_is_refused_and_can_be_deleted(saver, harm):
    graph = build(saver, [])
    graph.invoke({"log": []}, thread("t"))
    row = saver.store.thread("t")
    plant(saver.store, "bad", row, HARMS[harm](row.root, 3), records_of(saver.store))
    for use in (graph.get_state, lambda config: graph.invoke({"log": []}, config)):
        with pytest.raises(DamagedRecordError, match="'bad'"):
            use(thread("bad"))
    saver.delete_thread("bad")
    assert [info.thread_id for info in saver.list_threads()] == ["t"]


def test_a_run_resumes_once_the_record_is_restored(open_saver):
    saver, ran = open_saver(), []
    build(saver, []).invoke({"log": []}, thread("t"))
    row, records = saver.store.thread("t"), records_of(saver.store)
    lost = next(record for record in records if kind_of(record) == "value")
    plant(saver.store, "u", row, row.root, [record for record in records if record != lost])
    graph = build(saver, ran)
    with pytest.raises(DamagedRecordError, match="backup"):
        graph.invoke(Command(resume="yes"), thread("u"))
    assert saver.store.thread("u").root == row.root
    plant(saver.store, "u", row, row.root, [lost])
    assert graph.invoke(Command(resume="yes"), thread("u"))["log"][-2] == "yes"
    assert ran == []


@pytest.mark.parametrize("pruned", [False, True])
@pytest.mark.parametrize("limit", [None, 1])
def test_a_history_whose_head_is_lost_is_refused(open_saver, pruned, limit):
    saver = open_saver()
    graph = build(saver, [])
    graph.invoke({"log": []}, thread("t"))
    if pruned:
        saver.prune(["t"])
    row, records = saver.store.thread("t"), records_of(saver.store)
    head = max(record for record in records if record.lane == 0)
    plant(saver.store, "u", row, row.root, [record for record in records if record != head])
    with pytest.raises(DamagedRecordError, match=f"'u'.*{head.position} is missing"):
        list(graph.get_state_history(thread("u"), limit=limit))


def test_a_paused_subgraphs_history_whose_head_is_lost_is_refused(open_saver):
    saver = open_saver()
    graph = build(saver, [])
    graph.invoke({"log": []}, thread("t"))
    (inner,) = (task.state for task in graph.get_state(thread("t")).tasks if task.state)
    row, records = saver.store.thread("t"), records_of(saver.store)
    head = max(r for r in records if r.lane < 0 and kind_of(r) == "checkpoint")
    plant(saver.store, "u", row, row.root, [record for record in records if record != head])
    config = {"configurable": {**inner["configurable"], "thread_id": "u"}}
    with pytest.raises(DamagedRecordError, match=f"'u'.*{head.position} is missing"):
        list(graph.get_state_history(config))
