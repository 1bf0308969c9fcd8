"""Owners in other processes: racing, dead, frozen, slow, or with the wrong time."""

import os
import signal
import sys
import threading
import time

import pytest

from forkpoint.checkpoint.base import BaseCheckpointSaver
from forkpoint.errors import LeaseLostError, ThreadBusyError
from support.durability import (
    PROCESSES,
    Gate,
    PipeGate,
    Watched,
    chain,
    child,
    exit_code,
    in_thread,
    open_at,
    open_store,
    says,
    status_of,
)
from support.graphs import PATIENCE, thread
from support.programs import run_program

T = thread("t")


def hold(location, gate, skew=0):
    skew_clock(skew)
    with open_at(location, lease_seconds=3600) as saver:
        chain(saver, a=says("a"), b=gate, c=says("old c")).invoke({"log": []}, T)


def skew_clock(seconds):
    real = time.time_ns
    time.time_ns = lambda: real() + seconds * 10**9
    time.time = lambda: time.time_ns() / 1e9


def successor(saver):
    return chain(saver, a=says("again"), b=says("b"), c=says("c"))


def send(location, who, barrier):
    with open_at(location) as saver:
        graph = chain(saver, a=lambda state: {})
        barrier.wait(PATIENCE)
        for n in range(10):
            graph.invoke({"log": [(who, n)]}, T)


def test_racing_processes_lose_nothing(location):
    barrier = PROCESSES.Barrier(3)
    senders = [in_thread(exit_code, send, location, who, barrier) for who in range(3)]
    assert [sender.result() for sender in senders] == [0, 0, 0]
    with open_at(location) as saver:
        log = successor(saver).get_state(T).values["log"]
    assert sorted(log) == [(who, n) for who in range(3) for n in range(10)]


def test_a_dead_owner_reads_as_stalled_and_is_replaced_at_once(location):
    gate = PipeGate()
    with open_at(location, wait_seconds=0) as saver:
        with child(hold, location, gate):
            gate.wait()
            assert status_of(saver) == "running"
            assert list(saver.list_threads(status="stalled")) == []
            with pytest.raises(ThreadBusyError):
                successor(saver).invoke(None, T)
        assert [(i.thread_id, i.status) for i in saver.list_threads(status="stalled")] == [
            ("t", "stalled")
        ]
        assert list(saver.list_threads(status="running")) == []
        assert successor(saver).invoke(None, T) == {"log": ["a", "b", "c"]}


def outlive_a_zombie(location):
    if (pid := os.fork()) == 0:
        hold(location, lambda state: os.kill(os.getpid(), signal.SIGKILL))
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    os.kill(pid, 0)  # It still has its id.
    with open_at(location, wait_seconds=0) as saver:
        assert status_of(saver) == "stalled"
        assert successor(saver).invoke(None, T) == {"log": ["a", "b", "c"]}


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_an_uncollected_zombie_is_replaced_at_once(location):
    assert exit_code(outlive_a_zombie, location) == 0


def test_an_owner_on_another_machine_is_replaced_only_when_its_lease_runs_out(location):
    with open_at(location, wait_seconds=0) as saver, open_at(location) as patient:
        foreign = "another-machine/4194305/1/00"
        saver.store.acquire("t", foreign, 3600)
        with pytest.raises(ThreadBusyError):
            successor(saver).invoke({"log": []}, T)
        saver.store.renew([("t", foreign)], 0.05)
        assert successor(patient).invoke({"log": []}, T) == {"log": ["again", "b", "c"]}


def hold_without_heartbeats(location, durability, gate):
    """A heartbeat that is frozen inside a write would keep SQLite's lock."""

    def around(name, call, *arguments):
        return [] if name == "renew" else call(*arguments)

    saver = BaseCheckpointSaver(Watched(open_store(location), around), lease_seconds=0.1)
    graph = chain(saver, a=says("a"), b=gate, c=says("old c"))
    graph.invoke({"log": []}, T, interrupt_before=["b"])
    with pytest.raises(LeaseLostError, match="took over"):
        graph.invoke(None, T, durability=durability)


@pytest.mark.parametrize("rival", ["run", "delete", "delete and run"])
@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_a_frozen_owner_commits_nothing_after_a_take_over(location, rival, durability):
    gate = PipeGate()
    with open_at(location) as saver:
        graph = successor(saver)
        with child(hold_without_heartbeats, location, durability, gate) as process:
            gate.wait()
            os.kill(process.pid, signal.SIGSTOP)
            if "delete" in rival:
                saver.delete_thread("t")
            if "run" in rival:
                graph.invoke({"log": []} if "delete" in rival else None, T)
            before = saver.store.thread("t"), list(graph.get_state_history(T))
            gate.open()
            os.kill(process.pid, signal.SIGCONT)
            process.join(PATIENCE)
            assert process.exitcode == 0
        assert (saver.store.thread("t"), list(graph.get_state_history(T))) == before


def test_heartbeats_carry_a_lease_through_a_long_node(location):
    beats, gate = threading.Semaphore(0), Gate()

    def around(name, call, *arguments):
        if name == "acquire":
            return call(*arguments[:2], 0.001)
        if name != "renew":
            return call(*arguments)
        # Only the heartbeat gives a lasting lease, so the test needs no timing.
        beats.release()
        if not failed:
            failed.append(True)
            raise OSError("one failure must not end the heartbeat")
        return call(arguments[0], 3600)

    failed = []
    with BaseCheckpointSaver(Watched(open_store(location), around), lease_seconds=0.04) as owner:
        run = in_thread(chain(owner, a=gate).invoke, {"log": []}, T)
        gate.wait()
        assert all(beats.acquire(timeout=PATIENCE) for _ in range(6))
        with open_at(location, wait_seconds=0) as rival, pytest.raises(ThreadBusyError):
            rival.delete_thread("t")
        gate.opened.set()
        assert run.result(PATIENCE) == {"log": ["gate"]}


def be_refused(location, skew):
    skew_clock(skew)
    with open_at(location, wait_seconds=0) as saver:
        assert status_of(saver) == "running"
        with pytest.raises(ThreadBusyError):
            successor(saver).invoke(None, T)


@pytest.mark.parametrize("skew", [-86400, 86400])
def test_the_clocks_of_machines_need_not_agree(postgres_url, skew):
    location, gate = postgres_url, PipeGate()
    with child(hold, location, gate, skew) as process:
        gate.wait()
        assert exit_code(be_refused, location, -skew) == 0
        gate.open()
        process.join(PATIENCE)
    with open_at(location) as saver:
        graph = successor(saver)
        graph.invoke({"log": []}, T)
        assert [s.metadata["step"] for s in graph.get_state_history(T)] == list(range(8, -2, -1))


FORKING = """
import os, signal, sys
from support.graphs import CONFIG, State
from forkpoint.checkpoint.sqlite import SqliteSaver
from forkpoint.errors import LeaseLostError
from forkpoint.graph import START, StateGraph

def node(state):
    if state["value"] != "fork":
        return {}
    with saver._cache._lock:  # As if another thread were inside the cache.
        child = os.fork()
        if not child:
            signal.alarm(60)
            graph.invoke({"value": "own"}, {"configurable": {"thread_id": "child"}})
            return {"log": ["child"]}
    assert os.waitpid(child, 0)[1] == 0
    return {"log": ["parent"]}

saver, parent = SqliteSaver.from_conn_string(sys.argv[1]), os.getpid()
graph = StateGraph(State).add_node(node).add_edge(START, "node").compile(checkpointer=saver)
try:
    graph.invoke({"value": "fork"}, CONFIG)
except LeaseLostError:
    sys.exit(os.getpid() == parent)
assert os.getpid() == parent
assert graph.get_state(CONFIG).values["log"] == ["parent"]
"""


def test_a_forked_child_runs_its_own_threads_but_not_its_parents_run(tmp_path):
    run_program(FORKING, tmp_path / "threads.db")
