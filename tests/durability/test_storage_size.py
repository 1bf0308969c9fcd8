"""A step stores what changed. The values are random bytes, so compression cannot help."""

import operator
from copy import deepcopy
from random import Random
from typing import Annotated, TypedDict

import pytest
from pydantic import BaseModel

from forkpoint.checkpoint.base import BaseCheckpointSaver
from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.graph import END, START, StateGraph
from forkpoint.types import Overwrite, Send
from support.durability import Watched, bytes_of, chain
from support.graphs import State, thread

T = thread("t")
KB = 1000
STEPS = 100


def noise(name, size=KB):
    return Random(repr(name)).randbytes(size)


def items(count):
    return [noise(("first", n)) for n in range(count)]


def merge(old, new):
    return sorted([*old, *new])


class Data(TypedDict, total=False):
    n: int
    log: Annotated[list, operator.add]
    merged: Annotated[list, merge]
    window: Annotated[list, lambda old, new: (old + new)[-50:]]
    value: object


class Note(BaseModel):
    body: bytes


class Model(BaseModel):
    n: int = 0
    notes: list[Note] = []


Wide = TypedDict("Wide", {"n": int} | {f"k{n}": bytes for n in range(200)})


def loop(saver, change, steps=STEPS, schema=Data):
    def count(state):
        return state.n if isinstance(state, BaseModel) else state["n"]

    builder = StateGraph(schema).add_edge(START, "step")
    builder.add_node("step", lambda state: {"n": count(state) + 1, **change(state, count(state))})
    builder.add_conditional_edges("step", lambda state: "step" if count(state) % steps else END)
    return builder.compile(checkpointer=saver)


def edit_middle(state, n):
    return {"value": [*state["value"][:50], noise(n), *state["value"][51:]]}


def edit_nested(state, n):
    group = state["value"][n % 10] | {n * 7 % 10: noise(n)}
    return {"value": state["value"] | {n % 10: group}}


NESTED = {a: {b: noise((a, b)) for b in range(10)} for a in range(10)}

# Each begins with about 100 kB, and changes 1 kB in each step.
CHANGES = {
    "append": ({"log": items(100)}, lambda state, n: {"log": [noise(n)]}),
    "custom reducer": ({"merged": items(100)}, lambda state, n: {"merged": [noise(n)]}),
    "sliding window": ({"window": items(100)}, lambda state, n: {"window": [noise(n)]}),
    "whole list": ({"value": items(100)}, lambda state, n: {"value": [*state["value"], noise(n)]}),
    "middle edit": ({"value": items(100)}, edit_middle),
    "in place": ({"value": items(100)}, lambda state, n: state["value"].append(noise(n)) or {}),
    "growing string": (
        {"value": noise("text", 100 * KB).hex()},
        lambda state, n: {"value": state["value"] + noise(n).hex()},
    ),
    "nested dict": ({"value": NESTED}, edit_nested),
    "overwrite": (
        {"log": items(100)},
        lambda state, n: {"log": Overwrite([*state["log"][1:], noise(n)])},
    ),
    "pydantic": (
        {"notes": [Note(body=body) for body in items(100)]},
        lambda state, n: {"notes": [*state.notes, Note(body=noise(n))]},
    ),
    "200 keys": (
        {f"k{n}": noise(("key", n), 500) for n in range(200)},
        lambda state, n: {"k7": noise(n)},
    ),
}
SCHEMAS = {"pydantic": Model, "200 keys": Wide}


@pytest.mark.parametrize("turns", [1, STEPS])
@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.slow
def test_storage_is_proportional_to_the_change(name, turns):
    """The encoding is the same on every saver. With many turns, each step reloads the thread."""
    (given, change), store = CHANGES[name], MemorySaver().store
    for turn in range(turns):
        graph = loop(BaseCheckpointSaver(store), change, STEPS // turns, SCHEMAS.get(name, Data))
        graph.invoke({"n": turn} | ({} if turn else deepcopy(given)), T)
    # A value is written whole again each time that it has been replaced about once over.
    assert bytes_of(store) < 1.8 * (100 + STEPS) * KB


def test_an_unchanged_value_is_stored_once(saver):
    graph = loop(saver, lambda state, n: {"value": state["value"]} if n % 2 else {})
    graph.invoke({"n": 0, "value": noise("big", 100 * KB)}, T)
    graph.invoke({"n": 0, "value": noise("big", 100 * KB)}, T)
    assert bytes_of(saver.store) < 100 * KB + 2 * STEPS * 200


def test_500_messages_take_under_a_megabyte(saver):
    graph = loop(saver, lambda state, n: {"log": [{"role": "ai", "content": noise(n)}]}, 500)
    graph.invoke({"n": 0}, T)
    assert 500 * KB < bytes_of(saver.store) < 700 * KB


def test_parallel_results_are_stored_once():
    saver = MemorySaver()
    builder = StateGraph(State).add_node("work", lambda n: {"log": [noise(n, 5 * KB)]})
    builder.add_conditional_edges(START, lambda state: [Send("work", n) for n in range(50)])
    builder.compile(checkpointer=saver).invoke({"log": []}, T)
    assert bytes_of(saver.store) < 1.1 * 250 * KB


def test_sends_that_carry_the_same_large_value_share_it():
    saver = MemorySaver()
    builder = StateGraph(State).add_node("work", lambda given: {"log": [given["n"]]})
    builder.add_conditional_edges(
        START, lambda state: [Send("work", {"n": n, "doc": state["value"]}) for n in range(30)]
    )
    builder.compile(checkpointer=saver).invoke({"value": noise("doc", 100 * KB)}, T)
    assert bytes_of(saver.store) < 2.2 * 100 * KB


def test_forks_share_their_past():
    saver = MemorySaver()
    graph = loop(saver, lambda state, n: {"log": [noise(n)]}, 3)
    graph.invoke({"n": 0, "log": items(100)}, T)
    past, before = list(graph.get_state_history(T))[1].config, bytes_of(saver.store)
    for n in range(20):
        graph.invoke(None, graph.update_state(past, {"log": [noise(("fork", n))]}))
        graph.invoke(None, past)
    assert bytes_of(saver.store) - before < 1.5 * 60 * KB


@pytest.mark.parametrize("memory", [None, True])
def test_a_subgraph_on_every_turn_shares_the_conversation(memory):
    class Chat(TypedDict):
        log: Annotated[list, lambda old, new: list(dict.fromkeys(old + new))]

    saver = MemorySaver()
    inner = chain(memory, Chat, reply=lambda state: {"log": [noise(len(state["log"]))]})
    graph = chain(saver, Chat, agent=inner)
    for turn in range(STEPS):
        graph.invoke({"log": [noise(("user", turn))]}, T)
    assert bytes_of(saver.store) < 2.8 * 2 * STEPS * KB


@pytest.mark.parametrize("name", ["sliding window", "middle edit", "nested dict", "200 keys"])
@pytest.mark.slow
def test_reading_the_head_does_not_grow_with_history(name):
    (given, change), store, fetched = CHANGES[name], MemorySaver().store, []

    def around(method, call, *arguments):
        result = call(*arguments)
        if method == "read":
            fetched.append([len(record.data) for found in result for record in found])
        return result

    schema, costs = SCHEMAS.get(name, Data), []
    graph = loop(BaseCheckpointSaver(store), change, 37, schema)
    viewer = loop(BaseCheckpointSaver(Watched(store, around)), change, 37, schema)
    for turn in range(30):
        graph.invoke({"n": 37 * turn} | ({} if turn else deepcopy(given)), T)
        fetched.clear()
        viewer.get_state(T)
        costs.append((len(fetched), sum(map(len, fetched)), sum(map(sum, fetched))))
    queries, records, size = map(max, zip(*costs, strict=True))
    assert queries <= 6
    assert records < (550 if name == "200 keys" else 120)
    assert size < 250 * KB


@pytest.mark.parametrize("appends", [0, 3], ids=["in a new run", "later in a run"])
def test_a_trimmed_value_is_read_without_what_it_lost(appends):
    class Trimmed(TypedDict):
        log: list

    nodes = {f"add{n}": lambda state: {"log": [*state["log"], b"x"]} for n in range(appends)}
    saver, fetched = MemorySaver(), []
    chain(saver, Trimmed, keep=lambda state: None).invoke({"log": items(1100)}, T)
    chain(saver, Trimmed, **nodes, trim=lambda state: {"log": state["log"][-8:]}).invoke({}, T)

    def around(method, call, *arguments):
        result = call(*arguments)
        if method == "read":
            fetched.extend(record for found in result for record in found)
        return result

    viewer = chain(
        BaseCheckpointSaver(Watched(saver.store, around)), Trimmed, trim=lambda state: None
    )
    assert len(viewer.get_state(T).values["log"]) == 8
    assert sum(len(record.data) for record in fetched) < 25 * KB
