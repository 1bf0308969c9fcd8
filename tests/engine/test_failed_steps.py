"""Every failure is recorded, leaves history readable, and can be resumed."""

import operator
from typing import Annotated, TypedDict

import pytest

from forkpoint.errors import (
    EmptyInputError,
    GraphRecursionError,
    InvalidUpdateError,
    UnknownCheckpointError,
    UnknownNodeError,
)
from forkpoint.graph import START
from forkpoint.managed import IsLastStep, RemainingSteps
from forkpoint.types import Command, Overwrite, Send
from support.calling_styles import ask, failing, mark


def recorded_error(thread, index=0):
    error = thread.state().tasks[index].error
    assert thread.status == "failed"
    assert "Traceback" in error.traceback
    assert all(tuple(snapshot) for snapshot in thread.history())
    return error


def test_a_failure_is_recorded_and_only_its_node_runs_again(rig, saver):
    thread = rig.thread(rig.build("START>a>b>c", b=failing(mark("b"))), saver)
    with pytest.raises(ConnectionError):
        thread.start()
    error, failed = recorded_error(thread), thread.state()
    assert error == "ConnectionError('the service is down')"
    assert (error.type, error.message) == ("ConnectionError", "the service is down")
    assert "in flaky" in error.traceback
    assert thread.resume()["trail"] == ["a", "b", "c"]
    assert rig.ran == ["a", "b", "b", "c"]
    assert thread.state(failed.config).tasks[0].error == error


def test_a_finished_sibling_is_kept_and_streamed_again_as_cached(rig, saver):
    builder = rig.build("START>a START>b", a=rig.blocking(mark("a"), "a"), b=failing(mark("b")))
    thread = rig.thread(builder, saver)
    with pytest.raises(ConnectionError):
        thread.start()
    head = thread.state()
    assert (head.values["trail"], head.next) == (["a"], ("b",))
    by_id = thread.state(head.config)
    assert (by_id.values["trail"], by_id.next) == ([], ("a", "b"))
    assert list(thread.stream(None)) == [
        {"a": {"trail": ["a"]}, "__metadata__": {"cached": True}},
        {"b": {"trail": ["b"]}},
    ]
    assert rig.ran.count("a") == 1


def test_a_failure_beside_a_question_loses_neither(rig):
    builder = rig.build("START>a START>b", a=rig.blocking(ask("pay"), "a"), b=failing(mark("b")))
    thread = rig.thread(builder)
    with pytest.raises(ConnectionError):
        thread.start()
    assert thread.questions == ["pay"]
    assert thread.answer("yes")["trail"] == ["pay=yes", "b"]


@pytest.mark.parametrize(
    "write", [{"item": 1}, {"trail": Overwrite([])}], ids=["plain", "overwrite"]
)
def test_a_write_conflict_is_recorded_and_fixed_code_resumes(rig, write):
    thread = rig.thread(rig.build("START>a START>b", a=lambda s: write, b=lambda s: write))
    with pytest.raises(InvalidUpdateError, match=next(iter(write))):
        thread.start()
    assert "InvalidUpdateError" in recorded_error(thread)
    assert thread.state().next == ("a", "b")
    assert thread.under(rig.build("START>a START>b")).resume()["trail"] == ["a", "b"]


def test_a_new_reducer_settles_a_conflict_without_repeating_the_work(rig):
    class Summed(TypedDict):
        item: Annotated[int, operator.add]

    nodes = {"a": lambda state: {"item": 1}, "b": lambda state: {"item": 2}}
    thread = rig.thread(rig.build("START>a>c START>b", **nodes))
    with pytest.raises(InvalidUpdateError):
        thread.start()
    rig.ran.clear()
    fixed = thread.under(rig.build("START>a>c START>b", Summed, c=lambda state: None, **nodes))
    assert (fixed.resume(), rig.ran) == ({"item": 3}, ["c"])


@pytest.mark.parametrize("routed", [False, True])
def test_a_reducer_failure_is_recorded_and_fixed_code_resumes(rig, routed):
    def build(write):
        builder = rig.build(
            "START>a>b c" if routed else "START>a>b>c", b=lambda s: {"trail": write}
        )
        return builder.add_conditional_edges("b", lambda state: "c") if routed else builder

    thread = rig.thread(build("not a list"))
    with pytest.raises(TypeError):
        thread.start()
    assert "reducer of state key 'trail'" in recorded_error(thread).traceback
    assert (thread.trail, thread.state().next) == (["a"], ("b",))
    assert thread.under(build(["b"])).resume()["trail"] == ["a", "b", "c"]


def test_an_input_that_a_reducer_refuses_can_be_replaced(rig):
    thread = rig.thread(rig.build("START>a"))
    thread.start()
    with pytest.raises(TypeError):
        thread.invoke({"trail": "not a list"})
    assert thread.trail == ["a"]
    assert thread.start()["trail"] == ["a", "a"]


@pytest.mark.parametrize("edges", ["START>a b", "START>a START>z b"], ids=["alone", "parallel"])
def test_a_router_failure_is_recorded_and_only_the_router_runs_again(rig, saver, edges):
    builder = rig.build(edges).add_conditional_edges("a", failing(lambda state: "b"))
    thread = rig.thread(builder, saver)
    with pytest.raises(ConnectionError):
        thread.start()
    assert "router after 'a'" in recorded_error(thread).traceback
    assert "a" in thread.state().next
    assert [word for word in thread.resume()["trail"] if word != "z"] == ["a", "b"]
    assert rig.ran.count("a") == 1


def test_a_failure_of_the_entry_router_keeps_the_input(rig):
    thread = rig.thread(rig.build("a").add_conditional_edges(START, failing(lambda state: "a")))
    with pytest.raises(ConnectionError):
        thread.invoke({"trail": ["input"]})
    assert "service is down" in recorded_error(thread)
    assert thread.resume()["trail"] == ["input", "a"]


@pytest.mark.parametrize("target", ["shipp", Send("shipp", 1), None], ids=repr)
def test_an_unknown_route_is_an_error_that_lists_the_nodes(rig, target):
    thread = rig.thread(rig.build("START>a ship").add_conditional_edges("a", lambda s: target))
    with pytest.raises(UnknownNodeError, match=r"('shipp'|None).*'a', 'ship'"):
        thread.start()
    fixed = rig.build("START>a ship").add_conditional_edges("a", lambda state: "ship")
    assert thread.under(fixed).resume()["trail"] == ["a", "ship"]


def test_a_route_that_the_path_map_lacks_is_a_key_error(rig):
    builder = rig.build("START>a b").add_conditional_edges("a", lambda s: "maybe", {"yes": "b"})
    with pytest.raises(KeyError, match=r"'maybe'.*'yes'"):
        rig.thread(builder).start()


def test_an_unknown_goto_is_an_error_and_its_update_is_not_applied(rig):
    command = Command(goto="shipp", update={"item": 1})
    thread = rig.thread(rig.build("START>a ship", a=lambda state: command))
    with pytest.raises(UnknownNodeError, match=r"'shipp'.*'a', 'ship'"):
        thread.start()
    history = thread.history()
    with pytest.raises(UnknownNodeError, match="'shipp'"):
        thread.invoke(command)
    assert (thread.history(), thread.state().values) == (history, {"trail": []})


@pytest.mark.parametrize("given", [None, {"trail": []}, Command(resume="yes")], ids=repr)
@pytest.mark.parametrize("exists", [False, True])
def test_an_unknown_checkpoint_id_is_an_error_and_changes_nothing(rig, given, exists):
    other, thread = rig.thread(rig.build("START>a")), rig.thread(rig.build("START>a"))
    other.start()
    if exists:
        thread.start()
    history, status = thread.history(), thread.status
    for id in ("no-such-id", other.state().config["configurable"]["checkpoint_id"]):
        with pytest.raises(UnknownCheckpointError, match=id):
            thread.invoke(given, thread.where(checkpoint_id=id))
    assert (thread.history(), thread.status) == (history, status)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("given", [None, Command(resume="yes")], ids=repr)
def test_a_pending_node_that_is_gone_is_an_error_and_a_rollback_goes_on(rig, given, nested):
    def build(name):
        builder = rig.build(f"START>{name}", **{name: ask("pay")})
        return rig.build("START>inner", inner=builder.compile()) if nested else builder

    thread = rig.thread(build("gate"))
    thread.start()
    with pytest.raises(UnknownNodeError, match="'gate'"):
        thread.under(build("approval")).invoke(given)
    assert thread.status == ("failed" if nested else "paused")
    assert thread.answer("yes")["trail"] == ["pay=yes"]


def test_there_is_nothing_to_continue_on_an_empty_thread(rig):
    thread = rig.thread(rig.build("START>a"))
    with pytest.raises(EmptyInputError, match=thread.id):
        thread.resume()
    assert thread.status is None


def test_a_result_that_is_no_update_names_the_node(rig):
    thread = rig.thread(rig.build("START>a", a=lambda state: 7))
    with pytest.raises(InvalidUpdateError, match=r"'a'.*int"):
        thread.start()
    assert "InvalidUpdateError" in recorded_error(thread)


def test_the_recursion_limit_is_recorded_and_the_run_can_go_on(rig, saver):
    thread = rig.thread(rig.build("START>a>b>c>d"), saver)
    with pytest.raises(GraphRecursionError, match="2 steps"):
        thread.invoke({}, {**thread.config, "recursion_limit": 2})
    assert "GraphRecursionError" in recorded_error(thread)
    assert thread.resume()["trail"] == rig.ran == ["a", "b", "c", "d"]


def test_a_chain_needs_a_limit_of_one_more_than_its_length(rig):
    thread = rig.thread(rig.build("START>a>b"))
    with pytest.raises(GraphRecursionError):
        thread.invoke({}, {**thread.config, "recursion_limit": 2})
    assert (thread.resume()["trail"], thread.status) == (["a", "b"], "done")
    assert thread.invoke({}, {**thread.config, "recursion_limit": 3})["trail"] == ["a", "b"] * 2


def test_nodes_can_read_how_many_steps_are_left(rig):
    class State(TypedDict):
        trail: Annotated[list, operator.add]
        left: RemainingSteps
        last: IsLastStep

    def count(state):
        return {"trail": [(state["left"], state["last"])]}

    thread = rig.thread(rig.build("START>a>b", State, a=count, b=count))
    result = thread.invoke({}, {**thread.config, "recursion_limit": 3})
    assert result == {"trail": [(2, False), (1, True)]}


def test_a_thread_that_hit_the_recursion_limit_can_pause_next(rig):
    thread = rig.thread(rig.build("START>a>b", b=ask("pay")))
    with pytest.raises(GraphRecursionError):
        thread.invoke({}, {**thread.config, "recursion_limit": 1})
    thread.resume()
    assert (thread.status, thread.questions) == ("paused", ["pay"])
