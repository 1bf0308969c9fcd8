"""Under `attach`, owners in other processes race, die and freeze."""

import asyncio
import itertools
import os
import signal
from collections import Counter
from pathlib import Path

import pytest
from langgraph.func import task
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

from forkpoint.checkpoint.base import BaseCheckpointSaver
from forkpoint.errors import LeaseLostError, ThreadBusyError
from forkpoint.langgraph import attach
from support.attached import chain
from support.durability import (
    PROCESSES,
    PipeGate,
    Watched,
    child,
    exit_code,
    in_thread,
    open_at,
    open_store,
    says,
    status_of,
)
from support.graphs import CONFIG as T
from support.graphs import PATIENCE, State, thread

pytestmark = pytest.mark.slow


def successor(saver):
    return chain(saver, a=says("again"), b=says("b"), c=says("c"))


def send(location, who, barrier):
    with open_at(location) as saver:
        graph = chain(saver, a=lambda state: {})
        barrier.wait(PATIENCE)
        for n in range(10):
            graph.invoke({"log": [f"{who}.{n}"]}, T)


def test_racing_processes_lose_nothing(location):
    barrier = PROCESSES.Barrier(3)
    senders = [in_thread(exit_code, send, location, who, barrier) for who in range(3)]
    assert [sender.result() for sender in senders] == [0, 0, 0]
    with open_at(location) as saver:
        log = successor(saver).get_state(T).values["log"]
    assert sorted(log) == [f"{who}.{n}" for who in range(3) for n in range(10)]


def hold(location, gate):
    with open_at(location, lease_seconds=3600) as saver:
        chain(saver, a=says("a"), b=gate, c=says("old c")).invoke({"log": []}, T)


def test_a_dead_owner_reads_as_stalled_and_is_replaced_at_once(location):
    gate = PipeGate()
    with open_at(location, wait_seconds=0) as saver:
        with child(hold, location, gate):
            gate.wait()
            assert status_of(saver) == "running"
            with pytest.raises(ThreadBusyError):
                successor(saver).invoke(None, T)
        assert status_of(saver) == "stalled"
        assert successor(saver).invoke(None, T) == {"log": ["a", "b", "c"]}


def hold_without_heartbeats(location, durability, gate):
    """A heartbeat that is frozen inside a write would keep SQLite's lock."""

    def around(name, call, *arguments):
        return [] if name == "renew" else call(*arguments)

    saver = BaseCheckpointSaver(Watched(open_store(location), around), lease_seconds=0.1)
    graph = chain(saver, a=says("a"), b=gate, c=says("old c"))
    graph.invoke({"log": []}, T, interrupt_before=["b"])
    with pytest.raises(LeaseLostError):
        graph.invoke(None, T, durability=durability)


@pytest.mark.parametrize(
    ("rival", "durability"), [("run", "sync"), ("run", "exit"), ("delete", "sync")]
)
def test_a_frozen_owner_commits_nothing_after_a_take_over(location, rival, durability):
    gate = PipeGate()
    with open_at(location) as saver:
        graph = successor(saver)
        with child(hold_without_heartbeats, location, durability, gate) as process:
            gate.wait()
            os.kill(process.pid, signal.SIGSTOP)
            saver.delete_thread("t") if rival == "delete" else graph.invoke(None, T)
            before = saver.store.thread("t"), list(graph.get_state_history(T))
            gate.open()
            os.kill(process.pid, signal.SIGCONT)
            process.join(PATIENCE)
            assert process.exitcode == 0
        assert (saver.store.thread("t"), list(graph.get_state_history(T))) == before


FOLLOWERS = {
    "plan": {"fast", "inner1", "call1"},
    "inner1": {"inner2"},
    "inner2": {"pay"},
    "fast": {"pay"},
    "call1": {"pay"},
    "call2": {"pay"},
    "pay": {"report"},
}
"""Once one of these has started, the work before it is no longer in flight."""


def build(saver, diary):
    def did(name):
        with Path(diary).open("a") as file:
            print(name, file=file)
        return name

    def node(name):
        return lambda state: {"log": [did(name)]}

    def pay(state):
        answer = interrupt("pay?")
        return {"log": [f"{did('pay')}:{answer}"]}

    inner, call = chain(None, inner1=node("inner1"), inner2=node("inner2")), task(did)
    builder = StateGraph(State).add_node("pay", pay)
    builder.add_node("caller", lambda _: {"log": [call("call1").result(), call("call2").result()]})
    builder.add_node("nested", lambda _: inner.invoke({"log": []}))
    for name in ("plan", "fast", "report"):
        builder.add_node(name, node(name))
    for name in ("fast", "nested", "caller"):
        builder.add_edge("plan", name)
    builder.add_edge(START, "plan").add_edge(["fast", "nested", "caller"], "pay")
    return attach(builder.add_edge("pay", "report").compile(), saver)


def drive(graph, config, is_async=False):
    """Take the thread to its end from wherever it stands."""
    while (state := graph.get_state(config)).tasks or not state.metadata:
        given = None if state.metadata else {"log": []}
        if state.interrupts:
            given = Command(resume={state.interrupts[0].id: "yes"})
        asyncio.run(graph.ainvoke(given, config)) if is_async else graph.invoke(given, config)
    return state.values["log"]


def run_until_killed(location, diary, commit, is_async):
    commits = itertools.count()

    def around(name, call, *arguments):
        if name == "commit" and next(commits) == commit:
            os.kill(os.getpid(), signal.SIGKILL)
        return call(*arguments)

    with BaseCheckpointSaver(Watched(open_store(location), around)) as saver:
        drive(build(saver, diary), thread(commit), is_async)


@pytest.mark.parametrize("is_async", [False, True])
def test_after_a_kill_at_any_commit_only_work_in_flight_runs_again(location, tmp_path, is_async):
    # With no patience, recovery only works if the dead owner is noticed.
    with open_at(location, wait_seconds=0) as saver:
        for commit in itertools.count():
            diary = tmp_path / f"diary{commit}"
            diary.touch()
            if (code := exit_code(run_until_killed, location, diary, commit, is_async)) == 0:
                break
            assert code == -signal.SIGKILL
            before = diary.read_text().split()
            log = drive(build(saver, diary), thread(commit))
            assert log == [
                "plan",
                "call1",
                "call2",
                "fast",
                "inner1",
                "inner2",
                "pay:yes",
                "report",
            ]
            again = Counter(diary.read_text().split()[len(before) :])
            assert max(again.values(), default=1) == 1, commit
            assert not any(FOLLOWERS.get(name, set()) & set(before) for name in again), commit
            if not again:  # Only the status was still to be written.
                build(saver, diary).invoke(None, thread(commit))
            assert status_of(saver, str(commit)) == "done", commit
    assert commit >= 8
