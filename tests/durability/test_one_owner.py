"""Writers of one process take turns on a thread."""

import asyncio
import threading

import pytest

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.errors import ThreadBusyError
from support.durability import Gate, chain, in_thread, queueing, says, status_of
from support.graphs import PATIENCE, thread

T = thread("t")

WRITERS = {
    "run": lambda graph: graph.invoke({"log": ["second"]}, T),
    "async run": lambda graph: asyncio.run(graph.ainvoke({"log": ["second"]}, T)),
    "update": lambda graph: graph.update_state(T, {"log": ["second"]}, as_node="a"),
    "delete": lambda graph: graph.checkpointer.delete_thread("t"),
    "async delete": lambda graph: asyncio.run(graph.checkpointer.adelete_thread("t")),
    "prune": lambda graph: graph.checkpointer.prune(["t"]),
    "copy": lambda graph: graph.checkpointer.copy_thread("t", "u"),
}


def test_every_writer_is_refused_during_a_run_and_readers_are_not(open_saver):
    gate = Gate()
    run = in_thread(chain(open_saver(), a=says("a"), b=gate).invoke, {"log": []}, T)
    gate.wait()
    impatient = open_saver(wait_seconds=0.01)
    graph = chain(impatient, a=says("a"), b=says("b"))
    for write in WRITERS.values():
        with pytest.raises(ThreadBusyError, match=r"'t'.*wait_seconds"):
            write(graph)
    assert graph.get_state(T).next == ("b",)
    assert impatient.prune(["t"], dry_run=True).checkpoints == 2
    assert [(info.thread_id, info.status) for info in impatient.list_threads()] == [
        ("t", "running")
    ]
    assert graph.invoke({"log": []}, thread("other")) == {"log": ["a", "b"]}
    gate.opened.set()
    assert run.result(PATIENCE) == {"log": ["a", "gate"]}
    assert len(list(graph.get_state_history(T))) == 4


@pytest.mark.parametrize(
    ("writer", "log", "checkpoints"),
    [
        ("run", ["gate", "second", "a"], 6),
        ("async run", ["gate", "second", "a"], 6),
        ("update", ["gate", "second"], 4),
        ("delete", None, 0),
        ("prune", ["gate"], 1),
    ],
)
def test_a_second_writer_waits_its_turn(saver, writer, log, checkpoints):
    gate = Gate()
    run = in_thread(chain(saver, a=gate).invoke, {"log": []}, T)
    gate.wait()
    second, refused = queueing(saver)
    graph = chain(second, a=says("a"))
    write = in_thread(WRITERS[writer], graph)
    assert refused.wait(PATIENCE)
    gate.opened.set()
    assert run.result(PATIENCE) == {"log": ["gate"]}
    write.result(PATIENCE)
    assert graph.get_state(T).values.get("log") == log
    assert len(list(graph.get_state_history(T))) == checkpoints


def test_racing_threads_and_tasks_lose_nothing(open_saver):
    shared, barrier = open_saver(), threading.Barrier(4)

    def send(who, saver):
        graph = chain(saver, a=lambda state: {})
        barrier.wait(PATIENCE)
        for n in range(8):
            graph.invoke({"log": [(who, n)]}, T)

    async def send_together(who):
        graph = chain(shared, a=lambda state: {})
        barrier.wait(PATIENCE)
        await asyncio.gather(*(graph.ainvoke({"log": [(who, n)]}, T) for n in range(8)))

    senders = [in_thread(send, *job) for job in enumerate([shared, shared, open_saver()])]
    for sender in [*senders, in_thread(asyncio.run, send_together(3))]:
        sender.result(PATIENCE)
    log = chain(shared, a=says("a")).get_state(T).values["log"]
    assert sorted(log) == [(who, n) for who in range(4) for n in range(8)]


def test_a_writer_inside_its_own_node_fails_at_once(open_saver):
    saver, tried = open_saver(wait_seconds=10**6), []
    other = chain(saver, a=says("a"))

    def node(state):
        for name in ("update", "delete", "async delete", "prune", "copy"):
            with pytest.raises(ThreadBusyError, match="this node belongs to"):
                WRITERS[name](other)
            tried.append(name)
        return other.invoke({"log": []}, thread("separate"))

    assert chain(saver, a=node).invoke({"log": []}, T) == {"log": ["a"]}
    assert len(tried) == 5
    assert other.get_state(thread("separate")).values == {"log": ["a"]}


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt, SystemExit])
def test_a_run_that_raises_frees_the_thread(saver, error):
    def fail(state):
        raise error

    with pytest.raises(error):
        chain(saver, a=says("a"), b=fail).invoke({"log": []}, T)
    assert saver.store.thread("t").lease is None
    assert status_of(saver) == "failed"
    assert chain(saver, a=says("again"), b=says("b")).invoke(None, T) == {"log": ["a", "b"]}


@pytest.mark.parametrize("settings", [{"lease_seconds": 0}, {"wait_seconds": -1}])
def test_impossible_settings_are_refused(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        MemorySaver(**settings)
