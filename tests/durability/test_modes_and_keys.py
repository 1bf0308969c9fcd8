"""What each durability mode has stored when a node starts, and idempotency keys."""

import asyncio
import threading

import pytest

from forkpoint.checkpoint.base import BaseCheckpointSaver
from forkpoint.func import task
from forkpoint.graph import START, StateGraph
from forkpoint.runtime import get_runtime
from forkpoint.types import Command, RetryPolicy, Send, interrupt
from support.durability import Watched, chain, open_store, says, status_of
from support.graphs import PATIENCE, State, thread

T = thread("t")


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("durability", "lags", "checkpoints"), [("sync", {0}, 7), ("async", {0, 1}, 7), ("exit", (), 1)]
)
def test_what_is_stored_when_a_node_starts(open_saver, durability, lags, checkpoints, is_async):
    viewer, seen = chain(open_saver(), a=says("a")), []

    def node(state):
        seen.append(viewer.get_state(T).values.get("log"))
        return {"log": [len(state["log"])]}

    graph = chain(open_saver(), **dict.fromkeys("abcde", node))
    if is_async:
        asyncio.run(graph.ainvoke({"log": []}, T, durability=durability))
    else:
        graph.invoke({"log": []}, T, durability=durability)
    if durability == "exit":
        assert seen == [None] * 5
    else:
        assert {step - len(log or ()) for step, log in enumerate(seen)} <= lags
    assert viewer.get_state(T).values == {"log": [0, 1, 2, 3, 4]}
    assert len(list(viewer.get_state_history(T))) == checkpoints


def test_async_durability_runs_a_node_while_a_commit_is_on_its_way(location):
    started = threading.Event()

    def around(name, call, *arguments):
        if name == "commit" and arguments[0].number == 2:
            assert started.wait(PATIENCE)
        return call(*arguments)

    with BaseCheckpointSaver(Watched(open_store(location), around)) as saver:
        graph = chain(saver, a=says("a"), b=lambda state: started.set(), c=says("c"))
        assert graph.invoke({"log": []}, T, durability="async") == {"log": ["a", "c"]}


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_every_mode_stores_a_failure_and_a_pause_with_finished_work(saver, durability):
    ran = []

    def once(name):
        return lambda state: ran.append(name) or {"log": [name]}

    def fragile(state):
        if "failed" not in ran:
            ran.append("failed")
            raise ValueError("once")
        return {"log": [interrupt("go?")]}

    inner = chain(None, first=once("first"), fragile=fragile)
    builder = StateGraph(State).add_node("inner", inner).add_node("side", once("side"))
    graph = builder.add_edge(START, "inner").add_edge(START, "side").compile(checkpointer=saver)
    with pytest.raises(ValueError, match="once"):
        graph.invoke({"log": []}, T, durability=durability)
    assert status_of(saver) == "failed"
    graph.invoke(None, T, durability=durability)
    assert status_of(saver) == "paused"
    result = graph.invoke(Command(resume="yes"), T, durability=durability)
    assert result == {"log": ["first", "yes", "side"]}
    assert sorted(ran) == ["failed", "first", "side"]


def paying(saver, keys, place):
    """Its payment is retried, then fails, then pauses, then works."""

    def pay(state):
        keys.append(get_runtime().idempotency_key)
        if len(keys) <= 2:
            raise ConnectionError
        return {"log": [interrupt("pay?")]}

    node = {
        "node": pay,
        "subgraph": chain(None, before=says("before"), pay=pay),
        "task": lambda state: task(pay)(state).result(),
    }[place]
    retry = RetryPolicy(max_attempts=2, initial_interval=0, jitter=False)
    builder = StateGraph(State).add_node("pay", node, retry_policy=retry)
    return builder.add_edge(START, "pay").compile(checkpointer=saver)


@pytest.mark.parametrize("place", ["node", "subgraph", "task"])
def test_a_key_survives_retries_and_resumes_and_differs_on_a_fork(saver, place):
    keys = []
    graph = paying(saver, keys, place)
    with pytest.raises(ConnectionError):
        graph.invoke({"log": []}, T)
    graph.invoke(None, T)
    paused = graph.get_state(T).config
    saver.copy_thread("t", "copy")
    graph.invoke(Command(resume="yes", update={"value": 1}), T)
    assert keys == [keys[0]] * 4

    graph.invoke(None, paused)
    graph.invoke(None, paused)
    graph.invoke(None, graph.update_state(paused, {"value": 2}, as_node=START))
    graph.invoke({"log": []}, T)
    graph.invoke(Command(resume="yes"), thread("copy"))
    saver.delete_thread("t")
    graph.invoke({"log": []}, T)
    assert len(set(keys[3:])) == len(keys[3:]) == 7


def test_every_task_and_call_has_its_own_key(saver):
    @task
    def call():
        return get_runtime().idempotency_key

    inner = chain(None, a=lambda state: {"log": [get_runtime().idempotency_key]})

    def work(state, runtime):
        nested = [inner.invoke({"log": []})["log"][0] for _ in range(2)]
        return {"log": [runtime.idempotency_key, call().result(), call().result(), *nested]}

    def spread(state):
        return [Send("work", {}), Send("work", {})] if len(state["log"]) < 20 else []

    builder = StateGraph(State).add_node("work", work).add_node("plan", lambda state: {})
    builder.add_edge(START, "plan").add_conditional_edges("plan", spread).add_edge("work", "plan")
    keys = builder.compile(checkpointer=saver).invoke({"log": []}, T)["log"]
    assert len(set(keys)) == len(keys) == 20
