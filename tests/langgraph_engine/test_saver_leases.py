"""The saver alone takes a brief lease, and repeats a commit that another writer got ahead of."""

import asyncio
import operator
from typing import Annotated, TypedDict

import pytest
from langgraph.graph import START, StateGraph

from forkpoint.langgraph import ForkpointSaver

CONFIG = {"configurable": {"thread_id": "t"}}


class State(TypedDict):
    log: Annotated[list, operator.add]


def chain(saver, between=lambda: None):
    def node(name):
        def run(state):
            between()
            return {"log": [name * 300]}

        return name, run

    builder = StateGraph(State).add_sequence([node(name) for name in "abc"])
    return builder.add_edge(START, "a").compile(saver)


def letters(values):
    return "".join(entry[0] for entry in values["log"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "app.db"


def test_two_savers_take_turns_on_a_thread(path):
    with ForkpointSaver(path) as one, ForkpointSaver(path) as other:
        for saver in (one, other, one, one, other):
            chain(saver).invoke({"log": ["-"]}, CONFIG)
    with ForkpointSaver(path) as fresh:
        assert letters(chain(fresh).get_state(CONFIG).values) == "-abc" * 5
        assert len(list(fresh.list(CONFIG))) == 25


@pytest.mark.parametrize("durability", ["sync", "async"])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_prune_between_any_two_steps_loses_nothing(path, durability, is_async):
    with ForkpointSaver(path) as saver, ForkpointSaver(path) as other:
        graph = chain(saver, lambda: other.prune(["t"]))
        for _ in range(2):
            if is_async:
                asyncio.run(graph.ainvoke({"log": ["-"]}, CONFIG, durability=durability))
            else:
                graph.invoke({"log": ["-"]}, CONFIG, durability=durability)
        assert letters(chain(other).get_state(CONFIG).values) == "-abc-abc"


def test_a_thread_that_was_deleted_elsewhere_starts_again(path):
    with ForkpointSaver(path) as saver, ForkpointSaver(path) as other:
        chain(saver).invoke({"log": ["1" * 300]}, CONFIG)
        other.delete_thread("t")
        chain(other).invoke({"log": ["2" * 300]}, CONFIG)
        chain(saver).invoke({"log": ["3" * 300]}, CONFIG)
        assert letters(chain(other).get_state(CONFIG).values) == "2abc3abc"
