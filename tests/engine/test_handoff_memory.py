"""A subgraph's memory outlives a node that ends by handing off to its parent graph."""

import operator
from typing import Annotated, TypedDict

from forkpoint.graph import START, StateGraph
from forkpoint.types import Command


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
