"""Experiments on threads that were edited, stopped or fanned out, and on graphs that hold more."""

import operator
from typing import Annotated, Any, TypedDict

import pytest
from langchain_core.tools import tool
from langgraph import graph as langgraph
from langgraph.cache.memory import InMemoryCache
from langgraph.store.memory import InMemoryStore
from langgraph.types import CachePolicy

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.checkpoint.sqlite import SqliteSaver
from forkpoint.graph import END, START, StateGraph
from forkpoint.langgraph import ForkpointSaver, attach
from forkpoint.timeline import Timeline
from forkpoint.types import Command, Send, interrupt

both = pytest.mark.usefixtures("engine")
THREAD = {"configurable": {"thread_id": "t"}}


class Order(TypedDict, total=False):
    amount: Any
    paid: Any
    note: Any


@tool
def pay(amount: int) -> int:
    """Pay."""
    return amount


def note(state):
    return {"note": "seen"}


def settle(state):
    return {"paid": pay.invoke({"amount": state["amount"]})}


def in_a_row(kind=None, /, **nodes):
    builder = (kind or StateGraph)(Order)
    return builder.add_sequence(list(nodes.items())).add_edge(START, next(iter(nodes)))


@pytest.fixture
def saver():
    return MemorySaver()


def tried(saver, app, **options):
    (thread,) = Timeline(saver, app=app).backtest(["t"], **options).threads
    return thread


@both
@pytest.mark.parametrize("edit", ["update_state", "with the answer", "checkout"])
def test_the_steps_after_an_edit_by_hand_are_tried_too(saver, edit):
    def desk(settle):
        return in_a_row(note=note, ask=lambda s: {"note": interrupt("Pay?")}, settle=settle)

    app = desk(settle).compile(saver)
    app.invoke({"amount": 1}, THREAD)
    if edit == "update_state":
        app.update_state(THREAD, {"amount": 2})
        app.invoke(None, THREAD)
    elif edit == "checkout":
        timeline = Timeline(saver, app=app)
        timeline.fork("t@1", set={"amount": 2}, name="more")
        timeline.checkout("t@more")
    update = {"amount": 2} if edit == "with the answer" else None
    assert app.invoke(Command(resume="yes", update=update), THREAD)["paid"] == 2
    same, other = tried(saver, app), tried(saver, desk(lambda s: {"paid": 0}))
    assert (same.outcome, len(same.turns)) == ("same", 1)
    assert (other.outcome, other.node) == ("changed", "settle")


@both
def test_a_task_that_finished_before_an_edit_is_not_run_with_it(saver):
    def desk(last):
        builder = in_a_row(ask=lambda s: {"note": interrupt("Sure?")}, last=last)
        return builder.add_node(settle).add_edge(START, "settle")

    app = desk(note).compile(saver)
    app.invoke({"amount": 1}, THREAD)
    app.invoke(Command(resume="yes", update={"amount": 2}), THREAD)
    assert tried(saver, app).outcome == "same"
    assert tried(saver, desk(lambda s: None)).node == "last"


@both
def test_a_trial_stops_where_the_original_was_stopped(saver):
    app = in_a_row(note=note, settle=settle).compile(saver)
    app.invoke({"amount": 1}, THREAD, interrupt_before=["settle"])
    assert tried(saver, app).outcome == "same"
    assert tried(saver, in_a_row(note=note, settle=lambda s: 1 / 0)).outcome == "same"


@both
def test_a_goto_on_a_finished_thread_is_no_change(saver):
    app = in_a_row(note=note, settle=settle).compile(saver)
    app.invoke({"amount": 1}, THREAD)
    app.invoke(Command(goto="settle", update={"amount": 2}), THREAD)
    assert tried(saver, app).difference is None


@both
def test_a_step_limit_that_the_caller_gave_is_not_a_fixed_failure(saver):
    builder = in_a_row(count=lambda s: {"amount": s["amount"] + 1})
    builder.add_conditional_edges("count", lambda s: "count" if s["amount"] < 9 else END)
    with pytest.raises(Exception, match=r"(?i)recursion.limit"):
        builder.compile(saver).invoke({"amount": 0}, THREAD | {"recursion_limit": 4})
    assert tried(saver, builder).outcome == "same"


@both
def test_breakpoints_before_the_first_node_and_in_a_subgraph_are_passed(saver):
    def desk(last):
        inner = in_a_row(note=note, last=last).compile(interrupt_before=["note", "last"])
        return in_a_row(till=inner).compile(saver, interrupt_before=["till"])

    app = desk(settle)
    for given in ({"amount": 1}, None, None, None):
        app.invoke(given, THREAD)
    assert tried(saver, app).outcome == "same"
    assert tried(saver, desk(note)).node == "till/last"


@both
def test_another_error_of_the_same_type_is_a_change_and_another_id_in_it_is_not(saver):
    def failing(text):
        def charge(state):
            raise ValueError(text)

        return in_a_row(charge=charge)

    Timeline(saver, app=failing("No card (request a-17f)")).run("t", {"amount": 1})
    assert tried(saver, failing("No card (request b-20c)")).outcome == "same"
    assert tried(saver, failing("No address")).difference.title == "another error message"


@both
def test_a_check_that_raises_is_a_finding(saver):
    app = in_a_row(note=note).compile(saver)
    app.invoke({"amount": 1}, THREAD)
    thread = tried(saver, app, check=lambda old, new: new["paid"])
    assert (thread.outcome, thread.difference.detail) == ("changed", "KeyError: 'paid'")


@both
def test_a_graph_with_a_thread_of_its_own_is_not_run(saver, tmp_path):
    with SqliteSaver(tmp_path / "own.db") as own:
        inner, diary = in_a_row(note=note).compile(own), {"configurable": {"thread_id": "diary"}}
        app = in_a_row(ask=lambda state: inner.invoke(state, diary)).compile(saver)
        app.invoke({"amount": 1}, THREAD)
        before, thread = len(list(inner.get_state_history(diary))), tried(saver, app)
        assert len(list(inner.get_state_history(diary))) == before
    assert (thread.outcome, "'diary'" in thread.reason) == ("skipped", True)


def test_a_graph_with_the_saver_alone_does_not_write_to_its_thread(saver, tmp_path):
    with ForkpointSaver(tmp_path / "own.db") as own:
        inner = in_a_row(langgraph.StateGraph, note=note).compile(own)
        outer = in_a_row(langgraph.StateGraph, ask=lambda state: inner.invoke(state, THREAD))
        app = attach(outer.compile(), saver)
        app.invoke({"amount": 1}, THREAD)
        before = list(inner.get_state_history(THREAD))
        assert tried(saver, app).outcome == "skipped"
        assert list(inner.get_state_history(THREAD)) == before


def test_a_subgraphs_own_store_gets_an_overlay(saver):
    def remember(state, runtime):
        runtime.store.put(("orders",), "last", {"amount": state["amount"]})

    store = InMemoryStore()
    app = in_a_row(till=in_a_row(remember=remember).compile(store=store)).compile(saver)
    app.invoke({"amount": 1}, THREAD)
    store.delete(("orders",), "last")
    assert (tried(saver, app).outcome, store.get(("orders",), "last")) == ("same", None)


def test_a_node_cache_neither_hides_a_change_nor_keeps_a_trials_result(saver):
    cache, rate = InMemoryCache(), [1]
    builder = langgraph.StateGraph(Order).add_edge(START, "price")
    builder.add_node("price", lambda s: {"paid": rate[0]}, cache_policy=CachePolicy())
    app = attach(builder.compile(cache=cache), saver)
    app.invoke({"amount": 1}, THREAD)
    rate[0] = 2
    assert tried(saver, app).outcome == "changed"
    assert app.invoke({"amount": 1}, {"configurable": {"thread_id": "next"}})["paid"] == 1


def test_a_call_that_the_saver_alone_could_not_record_is_no_change(saver):
    app = in_a_row(langgraph.StateGraph, settle=settle).compile(ForkpointSaver(saver))
    app.invoke({"amount": 1}, THREAD)
    thread = tried(saver, app)
    assert (thread.outcome, "attach()" in thread.reason) == ("skipped", True)
    assert tried(saver, app, stubs={"pay": lambda amount: amount}).outcome == "same"


def explained(builder, good, failing, **options):
    timeline = Timeline(MemorySaver(), app=builder)
    timeline.run("good", {"amount": good})
    timeline.run("failing", {"amount": failing})
    return timeline.why("failing", **options)


@both
def test_why_is_not_misled_by_a_second_send_that_fails():
    builder = StateGraph(Order).add_node("parse", lambda s: int(s["amount"]) and None)
    builder.add_conditional_edges(
        START, lambda s: [Send("parse", {"amount": one}) for one in s["amount"]]
    )
    (cause,) = explained(builder, [1], [1, "x", "y"]).causes
    assert (cause.path, cause.value in "xy") == ("$input.amount", True)


@both
def test_why_explains_a_reducers_error():
    class Basket(TypedDict):
        amount: Any
        total: Annotated[int, operator.add]

    builder = StateGraph(Basket).add_node("add", lambda s: {"total": s["amount"]})
    found = explained(builder.add_edge(START, "add"), 1, "1")
    assert (found.node, [cause.path for cause in found.causes]) == ("add", ["amount"])


@both
def test_why_names_the_parallel_node_that_made_the_state_bad():
    builder = in_a_row(note=note).add_node("pay", lambda s: {"paid": s["amount"]})
    found = explained(builder.add_edge(START, "pay"), 1, -1, bad=lambda s: s["paid"] < 0)
    assert (found.node, [cause.path for cause in found.causes]) == ("pay", ["amount"])


@both
def test_why_looks_inside_a_tool_that_runs_a_graph_and_not_at_its_later_steps():
    inner = in_a_row(parse=lambda s: {"amount": int(s["amount"]) + 1}, settle=settle).compile()

    @tool
    def delegate(amount: str) -> int:
        """Hand the order on."""
        return inner.invoke({"amount": amount})["paid"]

    builder = in_a_row(desk=lambda s: {"paid": delegate.invoke({"amount": s["amount"]})})
    found = explained(builder, "1", "x")
    assert (found.node, [(c.path, c.good) for c in found.causes]) == ("parse", [("amount", "1")])
