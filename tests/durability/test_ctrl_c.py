"""Ctrl-C at any call or return leaves a thread whole, free and resumable."""

import inspect
import itertools
import operator
import sys
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated, TypedDict

import pytest

import forkpoint
from forkpoint.func import task
from forkpoint.graph import START, StateGraph
from forkpoint.types import Command, interrupt

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
]
PACKAGE = str(Path(forkpoint.__file__).parent)


class State(TypedDict):
    log: Annotated[list, operator.add]


class Inner(TypedDict):
    word: str


def says(name):
    return lambda state: {"log": [name * 200]}  # Long enough to be stored as a revision.


def build(saver, shape):
    inner = StateGraph(Inner).add_node("x", lambda state: {"word": "b" * 200})
    inner = inner.add_edge(START, "x").compile()
    called = task(says("b"))
    middle = {
        "subgraph": lambda state: {"log": [inner.invoke({"word": ""})["word"]]},
        "task": lambda state: called(state).result(),
        "answer": lambda state: {"log": [interrupt("which?") * 200]},
    }.get(shape, says("b"))
    builder = StateGraph(State).add_sequence([("a", says("a")), ("b", middle)])
    builder.add_edge(START, "a").add_conditional_edges("b", lambda state: [])
    if shape == "parallel":
        builder.add_node("c", says("c")).add_edge("a", "c")
    return builder.compile(checkpointer=saver)


def interrupted_at(point, work):
    """Raise KeyboardInterrupt at this call or return in our code. Tell whether it was reached."""
    left = point

    def profile(frame, event, _):
        nonlocal left
        code = frame.f_code
        # Python handles no signal as a generator yields, nor before it has resumed one.
        is_generator = code.co_flags & inspect.CO_GENERATOR and event != "c_return"
        counts = event in ("call", "return", "c_return") and not is_generator
        if counts and code.co_filename.startswith(PACKAGE) and (left := left - 1) < 0:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        work()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return left < 0


def check_every_point(saver, shape, work, stride):
    graph, end = build(saver, shape), [name * 200 for name in "abc"[: 2 + (shape == "parallel")]]
    for point in itertools.count(0, stride):
        config = {"configurable": {"thread_id": str(point)}}
        if shape == "answer":
            graph.invoke({"log": []}, config)
        given = Command(resume="b") if shape == "answer" else {"log": []}
        if not interrupted_at(point, lambda: work(graph, given, config)):  # noqa: B023
            break
        row = saver.store.thread(str(point))
        if shape not in ("parallel", "task"):  # There, a thread may be finishing its node.
            assert row is None or row.lease is None, point
        history = [snapshot.values["log"] for snapshot in graph.get_state_history(config)]
        assert all(log == end[: len(log)] for log in history), point
        again = given if shape == "answer" or not history else None
        assert graph.invoke(again, config)["log"] == end, point
    assert point > 300


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_in_a_run_on_each_saver(saver, durability):
    def run(graph, given, config):
        graph.invoke(given, config, durability=durability)

    check_every_point(saver, "chain", run, stride=7 if saver.store.blocking else 1)


@pytest.mark.parametrize("durability", ["sync", "exit"])
@pytest.mark.parametrize("shape", ["parallel", "subgraph", "task", "answer"])
@pytest.mark.parametrize("open_saver", ["memory"], indirect=True)
def test_in_each_kind_of_step(saver, shape, durability):
    def run(graph, given, config):
        graph.invoke(given, config, durability=durability)

    check_every_point(saver, shape, run, stride=3)


@pytest.mark.parametrize("durability", ["sync", "exit"])
@pytest.mark.parametrize("open_saver", ["memory"], indirect=True)
def test_in_a_stream_that_is_closed_early(saver, durability):
    def peek(graph, given, config):
        with closing(graph.stream(given, config, durability=durability)) as stream:
            next(stream)

    check_every_point(saver, "chain", peek, stride=1)


@pytest.mark.parametrize("open_saver", ["memory"], indirect=True)
def test_no_finished_step_is_lost_when_only_the_end_commits(saver):
    ran = []
    nodes = [(name, lambda state, name=name: ran.append(name)) for name in "abc"]
    graph = StateGraph(State).add_sequence(nodes).add_edge(START, "a").compile(saver)
    for point in itertools.count():
        config = {"configurable": {"thread_id": str(point)}}
        ran.clear()
        if not interrupted_at(point, lambda: graph.invoke({}, config, durability="exit")):  # noqa: B023
            break
        if ran:
            graph.invoke(None, config)
            assert ran in (list(order) for order in ("abc", "aabc", "abbc", "abcc")), point


@pytest.mark.parametrize("operation", ["update", "prune", "copy", "delete"])
@pytest.mark.parametrize("open_saver", ["memory"], indirect=True)
def test_in_an_operation_on_a_thread(saver, operation):
    graph = build(saver, "chain")
    for point in itertools.count():
        name, config = str(point), {"configurable": {"thread_id": str(point)}}
        end = graph.invoke({"log": []}, config)["log"]
        work = {
            "update": lambda: graph.update_state(config, {"log": []}),  # noqa: B023
            "prune": lambda: saver.prune([name]),  # noqa: B023
            "copy": lambda: saver.copy_thread(name, f"copy {name}"),  # noqa: B023
            "delete": lambda: saver.delete_thread(name),  # noqa: B023
        }[operation]
        if not interrupted_at(point, work):
            break
        for thread_id in (name, f"copy {name}"):
            with suppress(AttributeError):  # There is no such thread.
                assert saver.store.thread(thread_id).lease is None, point
                values = graph.get_state({"configurable": {"thread_id": thread_id}}).values
                assert values["log"] == end, point
    assert point > 20
