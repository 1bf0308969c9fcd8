import copy
import itertools
import random
from typing import TypedDict

import pytest
from langchain_core.messages import AIMessage, RemoveMessage

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.errors import UnknownPlaceError
from forkpoint.graph import START, StateGraph
from forkpoint.timeline import Timeline
from forkpoint.timeline.inspector import Inspector
from forkpoint.types import Command, Overwrite, Send
from support.histories import Item, State, chain, history_of, loop, on, parallel

pytestmark = pytest.mark.usefixtures("engine")


def origin(saver, path, place="t"):
    return Inspector(saver).blame(place, path).subject.origin


def nodes(saver, path):
    return [line.origin.node for line in Inspector(saver).blame("t", path).lines]


def test_each_key_goes_to_its_last_change(saver, engine):
    graph = chain(saver, a={"n": 1}, b={"log": ["b"]}, same={"n": 1})
    graph.invoke({"n": 0, "token": "x"}, on())
    found = {line.path: line.origin for line in Inspector(saver).blame("t").lines}
    assert (found["n"].kind, found["n"].node, found["n"].step) == ("node", "a", 1)
    assert (found["log"].node, found["token"].kind) == ("b", "input")
    if engine == "forkpoint":  # LangGraph stores no key that was never written.
        assert found["total"].kind == "initial"
    assert Inspector(saver).show(found["n"].place).state["n"] == 1
    with pytest.raises(UnknownPlaceError, match="Did you mean 'token'"):
        Inspector(saver).blame("t", "tokne")


def test_a_nested_path_follows_its_item():
    tea, jam = Item("tea", 3), Item("jam", 5)
    values = [[tea], [Item("tea", 4)], [jam, Item("tea", 4)], [jam, Item("green tea", 4)]]
    inspector = history_of(values)
    blame = inspector.blame("t", "value[-1]")
    assert (blame.subject.path, blame.subject.origin.step) == ("value[1]", 3)
    steps = [(line.path, line.origin.step) for line in blame.lines]
    assert steps == [("value[1].name", 3), ("value[1].price", 1)]
    page = inspector.blame("t", "value", -1, 5)
    assert (page.offset, page.total, [line.path for line in page.lines]) == (1, 2, ["value[1]"])


def test_messages_keep_their_blame_through_edits_and_removals(saver):
    graph = chain(
        saver,
        draft={"messages": [AIMessage("draft " * 50, id="d"), AIMessage("aside", id="x")]},
        trim={"messages": [RemoveMessage(id="q")]},
        polish={"messages": [AIMessage("final", id="d")]},
    )
    graph.invoke({"messages": [{"role": "user", "content": "hi", "id": "q"}]}, on())
    assert nodes(saver, "messages") == ["polish", "draft"]
    assert origin(saver, "messages[0].id").node == "draft"


def test_parallel_writers_each_get_their_own(saver):
    graph = parallel(
        saver,
        b={"log": ["same", "b"], "facts": {"b": 1, "both": 2}, "total": 1, "messages": "from b"},
        a={"log": ["same"], "facts": {"a": 1, "both": 1}, "total": 2, "messages": [("ai", "a")]},
        c={"log": [], "n": 7},
    )
    graph.invoke({"log": ["same"]}, on())
    assert nodes(saver, "log") == [None, "a", "b", "b"]
    assert nodes(saver, "facts") == ["a", "b", "b"]
    assert nodes(saver, "messages") == ["a", "b"]
    assert origin(saver, "n").node == "c"
    for key in ("total", "log"):
        assert (origin(saver, key).node, origin(saver, key).others) == ("b", ("a",))


def test_an_overwrite_wins_its_step():
    saver = MemorySaver()
    parallel(saver, a={"log": Overwrite(["x"])}, b={"log": ["x"]}).invoke({"n": 0}, on())
    assert nodes(saver, "log") == ["a"]


def test_blame_goes_through_subgraphs(saver):
    deep = parallel(left={"messages": [("ai", "left")]}, right={"messages": [("ai", "right")]})
    middle = chain(first={"value": {"a": 1, "b": 1}}, deep=deep, last={"value": {"a": 1, "b": 2}})
    chain(saver, middle=middle).invoke({"messages": ["hi"], "n": 0}, on())
    assert nodes(saver, "messages") == [None, "left", "right"]
    assert nodes(saver, "value") == ["first", "last"]
    found = origin(saver, "messages[1].content")
    assert (found.via, found.step, origin(saver, "n").kind) == (("middle", "deep"), 1, "input")
    assert "|deep:" in Inspector(saver).show(found.inner_place).namespace


def test_a_wrapped_subgraph_is_blamed_only_for_what_it_made():
    saver, inner = MemorySaver(), chain(think={"token": "the answer", "n": 1})
    wrap = lambda state: {"value": inner.invoke({"n": 0})["token"], "n": 2}  # noqa: E731
    chain(saver, wrap=wrap).invoke({"n": 0}, on())
    assert (origin(saver, "value").node, origin(saver, "value").via) == ("think", ("wrap",))
    assert (origin(saver, "n").node, origin(saver, "n").via) == ("wrap", ())


def test_each_sent_subgraph_and_a_command_to_the_parent():
    saver, graph = MemorySaver(), StateGraph(State)
    inner = chain(note=lambda state: {"log": [state["value"]]})
    graph.add_node("work", lambda given: {"log": inner.invoke(given)["log"]})
    graph.add_node("leave", chain(hand=lambda s: Command(graph=Command.PARENT, update={"n": 9})))
    graph.add_conditional_edges(START, lambda state: [Send("work", {"value": v}) for v in "xy"])
    graph.add_edge("work", "leave").compile(checkpointer=saver).invoke({"n": 0}, on())
    inspector = Inspector(saver)
    places = [line.origin.inner_place for line in inspector.blame("t", "log").lines]
    assert [inspector.show(place).state["value"] for place in places] == ["x", "y"]
    assert (origin(saver, "n").node, origin(saver, "n").via) == ("hand", ("leave",))


def test_manual_edits_are_marked(saver, engine):
    graph = chain(saver, a={"n": 1, "log": ["a"]}, inner=chain(x={"value": 1}, y={}))
    graph.invoke({"n": 0}, on())
    Timeline(saver, graph).fork("t@inner", "outer", set={"n": 5})
    Timeline(saver, graph).fork("t@y", "deep", set={"value": 6})
    graph.update_state(on(), {"token": "by hand"}, as_node="a")
    author = "a" if engine == "forkpoint" else None  # LangGraph does not tell its saver.
    assert (origin(saver, "token").kind, origin(saver, "token").node) == ("edit", author)
    assert (origin(saver, "n", "t@outer").kind, origin(saver, "n", "t@outer").node) == (
        "edit",
        None,
    )
    assert origin(saver, "log[0]", "t@outer").node == "a"
    inside = origin(saver, "value", "t@deep")
    assert (inside.kind, inside.via) == ("edit", ("inner",))


def test_in_place_edits_are_marked():
    saver, sneak = MemorySaver(), lambda state: state["value"].append(1)
    chain(saver, sneak=sneak, idle={}).invoke({"value": []}, on())
    assert (origin(saver, "value[0]").kind, origin(saver, "value[0]").node) == ("in_place", "sneak")
    parallel(saver, sneak=sneak, idle={}).invoke({"value": []}, on("u"))
    unsure = origin(saver, "value", "u")
    assert (unsure.kind, unsure.node, set(unsure.others)) == ("in_place", None, {"sneak", "idle"})


def test_missing_history_is_said_plainly(saver):
    graph = loop(saver, lambda state: {"log": [state["n"]]}, 5)
    graph.invoke({"n": 0}, on())
    saver.prune(keep=2)
    found = [line.origin for line in Inspector(saver).blame("t", "log").lines]
    assert [(o.kind, o.step) for o in found] == [("pruned", 4)] * 4 + [("node", 5)]
    assert "pruned" in found[0].note
    graph.invoke({"n": 0}, on("u"), durability="exit")
    assert (origin(saver, "n", "u").kind, origin(saver, "n", "u").node) == ("unrecorded", None)


def random_history(dice, steps, with_ids):
    """The model: every item and field carries the step that last changed it."""
    numbers, items, values, truths = itertools.count(), [], [], []

    def new(step):
        number = next(numbers)
        item = {"id" if with_ids else "name": number, "price": -number, "text": f"{number:>60}"}
        return item, {"item": step, "price": step, "text": step}

    for step in range(steps):
        action = dice.choice(["add", "add", "slide", "insert", "drop", "price", "move", "rest"])
        at = dice.randrange(len(items) or 1)
        if action == "add" or len(items) < 3:
            items = [*items, new(step), new(step)]
        elif action == "slide":
            items = [*items[: at % 2], *items[at % 2 + 1 :], new(step)]
        elif action == "insert":
            items = [*items[:at], new(step), *items[at:]]
        elif action == "drop":
            items = [*items[:at], *items[at + 1 :]]
        elif action == "move":
            items = [items[at], *items[:at], *items[at + 1 :]]
        elif action == "price":
            item, truth = items[at]
            edited = item | {"price": 1000 + step}, truth | {"item": step, "price": step}
            items = [*items[:at], edited, *items[at + 1 :]]
        values.append([item for item, _ in items])
        truths.append([truth for _, truth in items])
    return values, truths


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.slow
def test_blame_agrees_with_a_model(seed):
    dice = random.Random(seed)
    values, truths = random_history(dice, 60, with_ids=seed % 2)
    if seed % 3 == 0:
        values = [copy.deepcopy(value) for value in values]
    wrap, path = [
        (lambda value: value, "value"),
        (lambda value: {"other": len(value), "rows": tuple(value)}, "value.rows"),
        (lambda value: [0, Item("box", value)], "value[1].price"),
        (lambda value: {7: value}, "value[7]"),
    ][seed // 6]
    inspector = history_of([wrap(value) for value in values])
    for step in (59, dice.randrange(59)):
        blame = inspector.blame(f"t@{step}", path)
        assert [line.origin.step for line in blame.lines] == [t["item"] for t in truths[step]]
        changed = [at for at in range(step + 1) if not at or values[at] != values[at - 1]]
        assert blame.subject.origin.step == changed[-1]
        for at in dice.sample(range(len(truths[step])), 2):
            (alone,) = inspector.blame(f"t@{step}", path, at, 1).lines
            assert alone == blame.lines[at]
            _, price, text = inspector.blame(f"t@{step}", f"{path}[{at}]").lines
            truth = truths[step][at]
            assert (price.origin.step, text.origin.step) == (truth["price"], truth["text"])


class Trimmed(TypedDict):
    found: list


def test_an_origin_says_where_a_moved_item_was():
    inner = StateGraph(Trimmed).add_node("find", lambda state: {"found": ["x"]})
    inner = inner.add_edge(START, "find").compile()
    builder = StateGraph(Trimmed).add_sequence(
        [
            ("wrap", lambda state: {"found": [*state["found"], *inner.invoke({})["found"]]}),
            ("trim", lambda state: {"found": state["found"][1:]}),
        ]
    )
    saver = MemorySaver()
    graph = builder.add_edge(START, "wrap").compile(saver)
    graph.invoke({"found": ["a", "b"]}, {"configurable": {"thread_id": "t"}})
    origin = Timeline(saver).blame("t", "found[1]").subject.origin
    assert (origin.node, origin.path, origin.inner_path) == ("find", "found[2]", "found[0]")
