"""Threads that older code wrote, continued by newer code."""

from typing import TypedDict

import pytest

from forkpoint.errors import ForkpointWarning, UnknownNodeError
from forkpoint.graph import START, StateGraph
from forkpoint.types import Command, Send, interrupt
from support.durability import chain, records_of, says
from support.graphs import State, thread

T = thread("t")


def asks(state):
    return {"log": [interrupt("go?")]}


def everything(saver):
    row = saver.store.thread("t")
    return row.root, row.summary, row.lease, records_of(saver.store)


def diamond(saver, old=None, **options):
    """Pauses with a half-finished join, a deferred node, a finished task and its Send."""

    def name(node):
        return f"old {node}" if node == old else node

    builder = StateGraph(State)
    for node in ("early", "before", "join", "sent"):
        builder.add_node(name(node), says(node))
    builder.add_node(name("ask"), asks).add_node(name("late"), says("late"), defer=True)
    builder.add_node(name("sender"), lambda state: Command(goto=Send(name("sent"), {})))
    edges = [(START, "early"), (START, "before"), ("before", "ask"), ("before", "sender")]
    for source, target in [*edges, ("early", "late")]:
        builder.add_edge(name(source), name(target))
    builder.add_edge([name("early"), name("ask")], name("join"))
    return builder.compile(checkpointer=saver, **options)


@pytest.mark.parametrize("node", ["ask", "join", "late", "sent", "sender", "early"])
def test_a_missing_node_changes_nothing_and_a_rename_continues(saver, node):
    diamond(saver, old=node).invoke({"log": []}, T)
    before, graph = everything(saver), diamond(saver)
    for given in (Command(resume="yes"), None):
        with pytest.raises(UnknownNodeError, match=f"'old {node}'.*renamed_nodes"):
            graph.invoke(given, T)
    assert everything(saver) == before
    assert len(list(graph.get_state_history(T))) == 3

    result = diamond(saver, renamed_nodes={f"old {node}": node}).invoke(Command(resume="yes"), T)
    assert result["log"] == ["before", "early", "yes", "join", "sent", "late"]


def test_a_join_that_gained_a_source_still_fires(saver):
    def build(sources):
        builder = StateGraph(State).add_node("early", says("early")).add_node("ask", asks)
        for node in ("before", "extra", "join"):
            builder.add_node(node, says(node))
        builder.add_edge(START, "early").add_edge(START, "before").add_edge("before", "ask")
        builder.add_edge("ask", "extra").add_edge(sources, "join")
        return builder.compile(checkpointer=saver)

    build(["early", "ask"]).invoke({"log": []}, T)
    result = build(["early", "ask", "extra"]).invoke(Command(resume="yes"), T)
    assert result["log"][-3:] == ["yes", "extra", "join"]


def test_a_removed_node_can_be_skipped_as_the_error_says(saver):
    chain(saver, a=says("a"), gone=asks, z=says("z")).invoke({"log": []}, T)
    graph = chain(saver, a=says("a"), z=says("z"))
    graph.update_state(T, None, as_node="a")
    assert graph.invoke(None, T) == {"log": ["a", "z"]}


@pytest.mark.parametrize("memory", [None, True])
def test_renames_around_and_inside_a_paused_subgraph(saver, memory):
    ran = []

    def first(state):
        ran.append("first")
        return {"log": ["first"]}

    chain(saver, old=chain(memory, first=first, before=asks)).invoke({"log": []}, T)
    outer = {"renamed_nodes": {"old": "new"}}
    graph = chain(saver, options=outer, new=chain(memory, first=first, after=asks))
    with pytest.raises(UnknownNodeError, match="'before'"):
        graph.invoke(Command(resume="yes"), T)

    inner = chain(memory, options={"renamed_nodes": {"before": "after"}}, first=first, after=asks)
    result = chain(saver, options=outer, new=inner).invoke(Command(resume="yes"), T)
    assert (result, ran) == ({"log": ["first", "yes"]}, ["first"])


def test_a_renamed_subgraph_keeps_its_memory(saver):
    def count(state):
        return {"value": state.get("value", 0) + 1}

    def node(inner):
        return lambda state: {"log": [inner.invoke({"log": []})["value"]]}

    chain(saver, old=node(chain(True, count=count))).invoke({"log": []}, T)
    options = {"renamed_nodes": {"old": "new"}}
    graph = chain(saver, options=options, new=node(chain(True, count=count)))
    assert graph.invoke({"log": []}, T) == {"log": [1, 2]}
    assert graph.invoke({"log": []}, T) == {"log": [1, 2, 3]}


class Old(TypedDict, total=False):
    euros: int
    note: str


class New(TypedDict, total=False):
    cents: int
    note: str


def upgrade(values):
    if "euros" in values:
        values["cents"] = values.pop("euros") * 100
    return values


def bill(state):
    return {"note": f"{interrupt('pay?')} {state.get('cents')}"}


@pytest.mark.parametrize("nested", [False, True])
def test_upgrade_state_continues_a_paused_thread_and_leaves_history_alone(saver, nested):
    def build(schema, **options):
        if nested:
            return chain(saver, schema, options, inner=chain(None, schema, options, bill=bill))
        return chain(saver, schema, options, bill=bill)

    old = build(Old)
    id = old.invoke({"euros": 3}, T)["__interrupt__"][0].id
    paused, new = old.get_state(T).config, build(New, upgrade_state=upgrade)
    assert new.invoke(None, T)["__interrupt__"][0].id == id
    assert new.invoke(Command(resume={id: "yes"}), T) == {"cents": 300, "note": "yes 300"}
    assert new.get_state(T).values == {"cents": 300, "note": "yes 300"}
    assert old.get_state(paused).values == {"euros": 3}


def test_upgrade_state_serves_new_input_and_updates(saver):
    for name in ("input", "update"):
        chain(saver, Old, a=lambda state: {}).invoke({"euros": 3}, thread(name))
    new = chain(saver, New, {"upgrade_state": upgrade}, a=lambda state: {})
    new.invoke({"note": "x"}, thread("input"))
    new.update_state(thread("update"), {"note": "x"})
    for name in ("input", "update"):
        assert new.get_state(thread(name)).values == {"cents": 300, "note": "x"}


def test_a_finished_task_that_wrote_a_dropped_key_runs_again_with_a_warning(saver):
    def build(schema, price, **options):
        builder = StateGraph(schema).add_node("bill", bill).add_node("price", lambda state: price)
        builder.add_edge(START, "bill").add_edge(START, "price")
        return builder.compile(checkpointer=saver, **options)

    build(Old, {"euros": 5}).invoke({"euros": 3}, T)
    graph = build(New, {"cents": 500}, upgrade_state=upgrade)
    with pytest.warns(ForkpointWarning, match="'price'"):
        assert graph.invoke(Command(resume="yes"), T)["cents"] == 500


def test_a_failing_upgrade_changes_nothing(saver):
    chain(saver, Old, bill=bill).invoke({"euros": 3}, T)
    before = everything(saver)
    graph = chain(saver, New, {"upgrade_state": lambda values: values["cents"]}, bill=bill)
    with pytest.raises(KeyError):
        graph.invoke(Command(resume="yes"), T)
    assert everything(saver) == before
