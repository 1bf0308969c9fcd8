"""`why` finds the values that a failure depends on, on both engines."""

import itertools
import random
import threading
from typing import Any, TypedDict

import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.tools import tool

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.codec import equal, freeze
from forkpoint.errors import ForkpointError, UnknownPlaceError, UnrecordedCallError
from forkpoint.graph import START, MessagesState, StateGraph
from forkpoint.prebuilt import ToolNode
from forkpoint.storage.retention import all_records
from forkpoint.timeline import Timeline
from forkpoint.timeline.experiments.state_edits import applied, edits_between, smallest
from forkpoint.types import Send

both = pytest.mark.usefixtures("engine")


class Order(TypedDict, total=False):
    item: str
    lines: Any
    total: Any
    note: Any


def in_a_row(**nodes):
    return StateGraph(Order).add_sequence(list(nodes.items())).add_edge(START, next(iter(nodes)))


def shop(charge, nested=False):
    prices = {"tea": 4, "cake": "6,50", "pie": 5}
    return in_a_row(
        price=lambda s: {"lines": [{"name": s["item"], "price": prices[s["item"]]}]},
        describe=lambda s: {"note": f"one {s['item']}"},
        **({"till": in_a_row(charge=charge).compile()} if nested else {"charge": charge}),
        after=lambda s: {"note": 1 / 0} if s["item"] == "cake" else None,
    )


def add_up(state):
    return {"total": sum(line["price"] for line in state["lines"])}


def run(builder, **threads):
    timeline = Timeline(MemorySaver(), app=builder)
    for thread, given in threads.items():
        timeline.run(thread, {"item": given} if isinstance(given, str) else given)
    return timeline


@both
@pytest.mark.parametrize("nested", [False, True])
def test_it_names_the_nested_value_and_who_wrote_it_and_writes_nothing(nested):
    timeline = run(shop(add_up, nested), good="tea", bad="cake")
    before = list(all_records(timeline.saver.store, "bad"))
    found = timeline.why("bad")
    (cause,) = found.causes
    assert (found.conclusion, found.node, found.differences) == ("causes", "charge", 4)
    assert (cause.path, cause.value, cause.good) == ("lines[0].price", "6,50", 4)
    assert nested or cause.origin.node == "price"
    assert list(all_records(timeline.saver.store, "bad")) == before
    assert timeline.fork(found.place, set={cause.path: cause.good}).values["total"] == 4


@both
def test_a_good_place_may_be_named_and_bad_defines_a_quiet_failure():
    timeline = run(shop(add_up), tea="tea", pie="pie", cake="cake")
    assert timeline.why("cake", good="pie").causes[0].good == 5
    found = timeline.why("pie", bad=lambda state: state["total"] > 4)
    assert (found.node, [(c.path, c.good) for c in found.causes]) == (
        "charge",
        [("lines[0].price", 4)],
    )
    with pytest.raises(UnknownPlaceError, match="No node failed"):
        timeline.why("pie")
    with pytest.raises(UnknownPlaceError, match="did not succeed at the good place"):
        timeline.why("cake", good="cake")


@both
@pytest.mark.parametrize(
    ("fails_later", "conclusion"),
    [([False], "not_repeated"), ([True, False], "not_repeated"), ([True], "outside_state")],
)
def test_a_cause_outside_the_state_is_said_to_be(fails_later, conclusion):
    outages = itertools.chain([False, True], itertools.cycle(fails_later))

    def charge(state):
        if next(outages):
            raise OSError("the bank is down")

    found = run(shop(charge), good="tea", bad="pie").why("bad")
    assert (found.conclusion, found.causes) == (conclusion, ())


@both
def test_with_no_good_state_the_failing_one_is_shrunk():
    lines = [{"name": "tea", "price": n} for n in range(20)]
    lines[13]["price"] = "6,50"
    found = run(in_a_row(charge=add_up), bad={"item": "x", "note": "y", "lines": lines}).why("bad")
    assert (found.conclusion, [c.path for c in found.causes]) == ("shrunk", ["lines[13].price"])


PAID = []


@tool
def refund(amount: str, reason: str) -> str:
    """Pay a refund."""
    PAID.append(float(amount))
    return "paid"


@both
def test_it_goes_into_tool_arguments_and_a_failed_tool_needs_leave_to_run():
    def asking(amount, *before):
        call = {
            "name": "refund",
            "args": {"amount": amount, "reason": f"for {amount}"},
            "id": amount,
        }
        return {"messages": [*map(HumanMessage, before), AIMessage("", tool_calls=[call])]}

    builder = (
        StateGraph(MessagesState).add_node("tools", ToolNode([refund])).add_edge(START, "tools")
    )
    timeline = run(builder, good=asking("5"), bad=asking("1,200", "hello", "refund please"))
    PAID.clear()
    with pytest.raises(UnrecordedCallError, match="--live refund"):
        timeline.why("bad")
    found = timeline.why("bad", stubs={"refund": lambda amount, reason: float(amount)})
    assert ([c.path for c in found.causes], PAID) == (["messages[2].tool_calls[0].args.amount"], [])


@both
def test_what_a_send_gave_the_node_counts_as_its_input():
    builder = in_a_row(split=lambda state: None).add_node(
        "parse", lambda job: int(job["text"]) and None
    )
    builder.add_conditional_edges(
        "split", lambda s: [Send("parse", {"text": s["item"], "n": s["item"]})]
    )
    (cause,) = run(builder, good="1", bad="x").why("bad").causes
    assert (cause.path, cause.origin.node, cause.is_settable) == ("$input.text", "split", False)


@both
def test_trials_are_limited_in_number_and_time():
    release, hangs = threading.Event(), []

    def charge(state):
        return release.wait() and None if hangs else add_up(state)

    timeline, seen = run(shop(charge), good="tea", bad="cake"), []
    found = timeline.why("bad", max_trials=3, progress=lambda *given: seen.append(given))
    assert (found.conclusion, found.trials, seen[0]) == ("unresolved", 3, ("charge", 0))
    hangs.append(True)
    try:
        with pytest.raises(ForkpointError, match="trial_seconds"):
            timeline.why("bad", trial_seconds=0.05)
    finally:
        release.set()


def tree(rng, depth=3):
    kind = rng.randrange(6 if depth else 2)
    if kind < 2:
        return rng.choice([0, 1, "a", None, {1}])
    items = [tree(rng, depth - 1) for _ in range(rng.randrange(4))]
    messages = [AIMessage(repr(item)) for item in items]
    return [dict(zip(rng.sample("abcd", 4), items, strict=False)), items, tuple(items), messages][
        kind - 2
    ]


@pytest.mark.parametrize("seed", range(3))
def test_all_edits_together_make_one_state_the_other(seed):
    rng = random.Random(seed)
    for _ in range(300):
        old, new = (freeze({"key": tree(rng)}, "") for _ in range(2))
        edits, untouched = list(edits_between(old, new)), repr(old)
        applied(old, rng.sample(edits, len(edits) // 2))
        assert list(edits_between(applied(old, edits), new)) == []
        assert repr(old) == untouched
        assert edits or equal(old, new) or old == new


@pytest.mark.parametrize("seed", range(20))
def test_the_smallest_set_is_found_in_few_trials(seed):
    rng, trials = random.Random(seed), []
    planted = set(rng.sample(range(200), rng.randint(1, 3)))
    found = smallest(range(200), lambda chosen: trials.append(1) or planted <= set(chosen))
    assert (set(found), len(trials) <= 10 * len(planted)) == (planted, True)
