"""Namespaces, memory and control flow between a graph and its subgraphs."""

import operator
from typing import Annotated, TypedDict

import pytest

from forkpoint.graph import START, StateGraph
from forkpoint.types import Command, Send
from support.calling_styles import Shared, ask, asked


def test_a_subgraph_returns_its_whole_state(rig):
    thread = rig.thread(rig.build("START>a>inner", inner=rig.build("START>b").compile()))
    assert thread.start()["trail"] == ["a", "a", "b"]


def test_a_subgraph_has_its_own_steps_in_a_namespace_that_links_upward(rig, saver):
    inner = rig.build("START>a>gate", gate=ask("pay")).compile()
    thread = rig.thread(rig.build("START>inner", inner=inner), saver)
    thread.start()
    root = thread.state()
    (task,), root_id = root.tasks, root.config["configurable"]["checkpoint_id"]
    assert task.state == thread.where(checkpoint_ns=f"inner:{task.id}")
    child = thread.state(subgraphs=True).tasks[0].state
    assert child == thread.state(task.state)
    assert (child.values, child.next, child.interrupts) == (
        {"trail": ["a"]},
        ("gate",),
        root.interrupts,
    )
    assert child.metadata["parents"] == {"": root_id}
    assert child.config["configurable"]["checkpoint_map"][""] == root_id
    assert [s.metadata["step"] for s in thread.history(task.state)] == [1, 0, -1]


def test_a_second_call_in_one_node_gets_a_numbered_namespace(rig):
    inner = rig.build("START>a").compile()

    def twice(state):
        return (yield rig.inside(inner, "invoke", (yield rig.inside(inner, "invoke", state))))

    thread = rig.thread(rig.build("START>twice", twice=twice))
    namespaces = [namespace for namespace, _ in thread.stream({}, subgraphs=True)]
    name = f"twice:{thread.history()[1].tasks[0].id}"
    assert namespaces == [(name,), (name, "1"), ()]


def counter(rig, checkpointer, depth=1, **nodes):
    """A thread whose `item` is the length of a subgraph's private trail."""
    graph = rig.build("START>a" + ">gate" * bool(nodes), **nodes).compile(checkpointer=checkpointer)

    def count(state):
        return {"item": len((yield rig.inside(graph, "invoke", {"trail": []}))["trail"])}

    builder = rig.build("START>count", count=count)
    for _ in range(depth - 1):
        builder = rig.build("START>count", count=builder.compile())
    return rig.thread(builder)


@pytest.mark.parametrize(
    ("checkpointer", "counts"), [(None, [1, 1]), (False, [1, 1]), (True, [1, 2])]
)
@pytest.mark.parametrize("depth", [1, 2])
def test_only_checkpointer_true_remembers_across_runs(rig, checkpointer, counts, depth):
    thread = counter(rig, checkpointer, depth)
    assert [thread.start()["item"] for _ in counts] == counts


@pytest.mark.parametrize("depth", [1, 2])
def test_a_subgraphs_memory_rewinds_with_its_parent(rig, depth):
    thread = counter(rig, True, depth)
    thread.start()
    after_one = thread.state().config
    thread.start()
    before_second = thread.history()[1].config
    assert thread.start()["item"] == 3
    after_three = thread.state().config
    assert thread.resume(before_second)["item"] == 2
    assert thread.start()["item"] == 3
    assert thread.invoke({}, after_one)["item"] == 2
    assert thread.invoke({}, thread.update({"item": 0}, at=after_three))["item"] == 4


def test_a_remembering_subgraph_asks_anew_in_each_run(rig):
    thread = counter(rig, True, gate=ask("pay"))
    for length in (2, 4):
        assert asked(thread.start()) == ["pay"]
        assert thread.answer("yes")["item"] == length
    memory = thread.state(thread.where(checkpoint_ns="count"))
    assert memory.values["trail"] == ["a", "pay=yes"] * 2


def test_checkpointer_false_stores_nothing_and_starts_again_on_resume(rig):
    thread = counter(rig, False, gate=ask("pay"))
    thread.start()
    assert thread.state(subgraphs=True).tasks[0].state is None
    assert thread.answer("yes")["item"] == 2
    assert rig.ran == ["count", "a", "gate"] * 2


def test_sends_to_one_subgraph_are_answered_separately(rig):
    inner = rig.build("START>a>gate", Shared, gate=lambda state: ask(state["item"])(state))
    compiled = inner.compile()

    def each(state):
        return {"trail": (yield rig.inside(compiled, "invoke", state))["trail"]}

    builder = rig.build("each", Shared, each=each)
    builder.add_conditional_edges(START, lambda s: [Send("each", {"item": q}) for q in "xy"])
    thread = rig.thread(builder)
    thread.start()
    assert asked(thread.answer({thread.ids["y"]: 2})) == ["x"]
    assert thread.answer(1)["trail"] == ["a", "x=1", "y=2"]
    assert rig.ran.count("a") == 2


@pytest.mark.parametrize("depth", [1, 2])
def test_command_parent_goes_one_level_up(rig, depth):
    def hand_over(state):
        return Command(graph=Command.PARENT, goto="other", update=ask("pay")(state))

    inner = rig.build("START>a>skipped", Shared, a=hand_over).compile()
    builder = rig.build("START>inner other", Shared, inner=inner)
    if depth == 2:
        builder = rig.build("START>middle other", Shared, middle=builder.compile())
    thread = rig.thread(builder)
    thread.start()
    assert thread.answer("yes")["trail"] == ["pay=yes", "other"]
    assert rig.ran == ["a", "a", "other"]


def test_a_subgraphs_breakpoint_pauses_the_parent(rig):
    inner = rig.build("START>a>b", Shared).compile(interrupt_before=["b"])
    thread = rig.thread(rig.build("START>inner>c", Shared, inner=inner))
    assert thread.start() == {"trail": []}
    assert thread.state(subgraphs=True).tasks[0].state.next == ("b",)
    assert thread.resume()["trail"] == rig.ran == ["a", "b", "c"]


def test_a_graph_called_with_a_thread_of_its_own_is_a_separate_run(rig, saver):
    other = rig.thread(rig.build("START>gate", gate=ask("pay")), saver)

    def call(state):
        return {"item": asked((yield rig.inside(other.app, "invoke", {}, other.config)))}

    thread = rig.thread(rig.build("START>call", call=call), saver)
    assert thread.start()["item"] == ["pay"]
    assert (thread.status, other.status) == ("done", "paused")
    assert other.answer("yes")["trail"] == ["pay=yes"]


def test_get_subgraphs_finds_nested_graphs(rig):
    inner = rig.build("START>a").compile()
    middle = rig.build("START>inner", inner=lambda state: inner.invoke({})).compile()
    app = rig.build("START>middle", middle=middle).compile()
    found = dict(rig.iterate(app, "get_subgraphs", recurse=True))
    assert found == {"middle": middle, "middle|inner": inner}


class Tally(TypedDict):
    calls: Annotated[int, operator.add]


class Seen(TypedDict):
    seen: int


def single(schema, node, checkpointer=None):
    return StateGraph(schema).add_node("only", node).add_edge(START, "only").compile(checkpointer)


def test_the_memory_is_kept_across_a_command_to_the_parent(saver, config):
    counter = single(Tally, lambda state: {"calls": 1}, checkpointer=True)

    def hand_off(state):
        return Command(graph=Command.PARENT, update={"seen": counter.invoke({})["calls"]})

    graph = single(Seen, single(Seen, hand_off), saver)
    assert [graph.invoke({"seen": 0}, config)["seen"] for _ in range(3)] == [1, 2, 3]
