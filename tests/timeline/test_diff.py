import copy
import random

import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.codec import freeze
from forkpoint.graph import START, StateGraph
from forkpoint.timeline import Timeline
from forkpoint.timeline.inspector import Inspector
from forkpoint.timeline.paths import parse_path
from forkpoint.timeline.queries.diff import diff_images
from support.histories import Item, State, chain, loop, on

pytestmark = pytest.mark.usefixtures("engine")


def changes(a, b):
    return diff_images(freeze({"v": a}, "a"), freeze({"v": b}, "b"))


def brief(a, b):
    return [(change.kind, change.path) for change in changes(a, b)]


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}, []),
        (1, True, [("changed", "v")]),
        ([1], (1,), [("changed", "v")]),
        ({"a b": 1}, {"c": None}, [("added", "v.c"), ("removed", 'v["a b"]')]),
        ([Item("tea", 3)], [Item("tea", 4)], [("changed", "v[0].price")]),
        ({1: [0]}, {1: [0, 2]}, [("added", "v[1][1]")]),
        ({1, 2}, {2, 3}, [("removed", "v"), ("added", "v")]),
        ([0, 0, 1], [0, 1, 2], [("removed", "v[0]"), ("added", "v[2]")]),
        (list("abcd"), list("dabc"), [("moved", "v[0]")]),
        ([{"id": 1}], [{"id": 2}], [("removed", "v[0]"), ("added", "v[0]")]),
        (
            [Item("tea", 3)],
            [Item("jam", 9), Item("tea", 4)],
            [("added", "v[0]"), ("changed", "v[1].price")],
        ),
    ],
)
def test_differences(a, b, expected):
    assert brief(a, b) == expected


def conversation(run, city="Oslo"):
    call = {"name": "weather", "args": {"city": city}, "id": f"call-{run}"}
    return [
        HumanMessage("Weather?", id=f"{run}1"),
        AIMessage("", tool_calls=[call], id=f"{run}2", response_metadata={"created": run}),
        ToolMessage("Rain", tool_call_id=call["id"], id=f"{run}3"),
    ]


def test_generated_ids_are_no_difference():
    assert changes(conversation("a"), conversation("b")) == []
    (change,) = changes(conversation("a"), conversation("b", "Rome"))
    assert (change.path, change.message) == ("v[1].tool_calls[0].args.city", "AIMessage")
    assert (change.before, change.after) == ("Oslo", "Rome")


def test_messages_are_matched_by_id_before_position():
    old = [HumanMessage("one", id="1"), HumanMessage("two", id="2")]
    removed, edited = changes(old, [HumanMessage("three", id="2")])
    assert (removed.kind, removed.before.data["content"]) == ("removed", "one")
    assert (edited.path, edited.old_path, edited.before) == ("v[0].content", "v[1].content", "two")


def random_value(dice, depth=3):
    kind = dice.choice("ldaa" if depth else "a")
    if kind == "a":
        return dice.choice([None, 0, 2, "x", "y", 2.5])
    items = [random_value(dice, depth - 1) for _ in range(dice.randrange(6))]
    return items if kind == "l" else dict(zip(dice.sample("abcdef", 6), items, strict=False))


def mutated(dice, value):
    if isinstance(value, dict):
        kept = {key: mutated(dice, item) for key, item in value.items() if dice.random() < 0.9}
        return kept | ({"g": random_value(dice, 1)} if dice.random() < 0.2 else {})
    if isinstance(value, list):
        items = [mutated(dice, item) for item in value if dice.random() < 0.9]
        if dice.random() < 0.3:
            items.insert(dice.randint(0, len(items)), random_value(dice, 1))
        return dice.sample(items, len(items)) if dice.random() < 0.1 else items
    return random_value(dice, 1) if dice.random() < 0.1 else value


def rebuilt(value, old, new, found):
    """The model: what a reader of the changes would take the second value to be."""
    if new in found["changed"]:
        assert found["changed"][new].before == value
        return found["changed"][new].after
    added = {path[-1]: change.after for path, change in found["added"].items() if path[:-1] == new}
    if isinstance(value, dict):
        kept = [key for key in value if (*old, key) not in found["removed"]]
        return {key: rebuilt(value[key], (*old, key), (*new, key), found) for key in kept} | added
    if not isinstance(value, list):
        return value
    moves = [(path, change) for path, change in found["moved"].items() if path[:-1] == new]
    moved = {path[-1]: parse_path(change.old_path or change.path)[-1] for path, change in moves}
    kept = [at for at in range(len(value)) if (*old, at) not in found["removed"]]
    steady, items = iter(at for at in kept if at not in moved.values()), []
    for at in range(len(kept) + len(added)):
        if at in added:
            items.append(added[at])
        else:
            source = moved[at] if at in moved else next(steady)
            items.append(rebuilt(value[source], (*old, source), (*new, at), found))
    return items


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.slow
def test_the_changes_lead_from_one_value_to_the_other(seed):
    dice = random.Random(seed)
    for _ in range(100):
        a = [random_value(dice) for _ in range(dice.choice([3, 3, 50]))]
        b = [*copy.deepcopy(a[:40]), *mutated(dice, a[40:])] if len(a) > 3 else mutated(dice, a)
        found = {kind: {} for kind in ("added", "removed", "changed", "moved")}
        for change in changes(a, b):
            found[change.kind][parse_path(change.path)] = change
        assert rebuilt(a, ("v",), ("v",), found) == b
        assert any(found.values()) == (a != b)


def test_a_line_does_not_diverge_from_its_own_past(saver):
    chain(saver, a={"n": 1}, b={"log": ["b"]}).invoke({"n": 0, "log": []}, on())
    diff = Inspector(saver).diff("t@0", "t")
    assert ({change.path for change in diff.changes}, diff.divergence) == ({"n", "log[0]"}, None)


def test_a_replay_diverges_at_the_step_that_came_out_differently(saver):
    draws = iter([1, 2])
    talk = lambda state: {"messages": [("ai", "hello " * 50)]}  # noqa: E731
    graph = chain(saver, a=talk, b=talk, c=lambda state: {"n": next(draws)}, d={"n": 0})
    graph.invoke({"n": 0}, on())
    timeline = Timeline(saver, graph)
    timeline.fork("t@a", "again")
    diff = timeline.diff("t", "t@again")
    found = diff.divergence
    assert (diff.changes, found.base) == ((), timeline.show("t@a").place)
    assert (found.reason, found.agreed, found.first.a.nodes) == ("state", 2, ("c",))
    assert [(c.path, c.before, c.after) for c in found.changes] == [("n", 1, 2)]
    assert [(p.a.nodes, p.b.nodes) for p in found.steps] == [((n,), (n,)) for n in "abcd"]


def test_lines_are_aligned_by_node_around_an_edit_and_a_detour():
    saver, graph = MemorySaver(), StateGraph(State)
    for name in ("check", "review", "pay"):
        graph.add_node(name, lambda state: {})
    graph.add_edge(START, "check").add_edge("review", "pay")
    graph.add_conditional_edges("check", lambda state: "review" if state["n"] else "pay")
    timeline = Timeline(saver, graph.compile(checkpointer=saver))
    timeline.app.invoke({"n": 0}, on())
    timeline.fork("t@check", "large", set={"n": 1})
    found = timeline.diff("t", "t@large").divergence
    assert (found.reason, found.first.a, found.first.b.source) == ("edit", None, "update")
    assert [(pair.a and pair.a.nodes, pair.b.nodes) for pair in found.steps] == [
        (None, ()),
        (("check",), ("check",)),
        (None, ("review",)),
        (("pay",), ("pay",)),
    ]


def test_two_threads_are_compared_from_their_beginnings():
    saver = MemorySaver()
    for thread, steps in (("a", 40), ("b", 40), ("c", 400)):
        loop(saver, lambda state: {"log": ["entry " * 9]}, steps).invoke({"n": 0}, on(thread))
    same, longer = (Inspector(saver).diff("a", other).divergence for other in "bc")
    assert (same.base, same.first, same.reason) == (None, None, None)
    assert (longer.reason, longer.first.b.step, longer.truncated) == ("length", 41, True)


def test_a_branch_that_only_continues_another_parts_from_it():
    saver = MemorySaver()
    graph = chain(saver, a={"n": 1}, b={"n": 2})
    graph.invoke({"n": 0}, on(), interrupt_before=["b"])
    timeline = Timeline(saver, graph)
    timeline.fork("t", "edited", set={"n": 9})
    timeline.replay("t", "further")
    found = timeline.diff("t", "t@edited").divergence
    assert (found.reason, found.first.a, found.first.b.step) == ("edit", None, 1)
    assert [(c.path, c.before, c.after) for c in found.changes] == [("n", 1, 9)]
    found = timeline.diff("t@further", "t").divergence
    assert (found.reason, found.first.a.nodes, found.first.b) == ("length", ("b",), None)
    for earlier, later in (("t@0", "t"), ("t@0", "t@edited"), ("t", "t")):
        assert timeline.diff(earlier, later).divergence is None
