"""For programs on LangGraph's engine: run one on InMemorySaver and on ours, and compare."""

import functools
import inspect

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph

from differential.labels import Labels, differences
from forkpoint.checkpoint.base import BaseCheckpointSaver
from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.langgraph import ForkpointSaver

THREAD = {"configurable": {"thread_id": "t"}}


def savers(way):
    """A function that gives the saver for the next call. A cold one has seen nothing before."""
    if way == "cold":
        store = MemorySaver().store
        return lambda: ForkpointSaver(BaseCheckpointSaver(store))
    saver = InMemorySaver() if way == "reference" else ForkpointSaver(MemorySaver())
    return lambda: saver


def like_in_memory(program):
    """Make a test of a generator that takes such a function and yields what it sees."""

    @pytest.mark.parametrize("way", ["warm", "cold"])
    @functools.wraps(program)
    def test(way, **parameters):
        reference, ours = (
            [Labels().plain(seen) for seen in program(savers(name), **parameters)]
            for name in ("reference", way)
        )
        assert reference, "the program observed nothing"
        found = [
            f"at {at}: {theirs} != {mine}" for at, theirs, mine in differences(reference, ours)
        ]
        assert not found, "\n".join(found[:4])

    signature = inspect.signature(program)
    way = inspect.Parameter("way", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    test.__signature__ = signature.replace(
        parameters=[way, *list(signature.parameters.values())[1:]]
    )
    return test


def in_a_row(schema, *nodes):
    """A builder. Each node is a function, or a pair of a name and an action."""
    builder, previous = StateGraph(schema), START
    for node in nodes:
        name, action = node if isinstance(node, tuple) else (node.__name__, node)
        builder.add_node(name, action).add_edge(previous, name)
        previous = name
    return builder


def on(graph, saver):
    return graph.copy({"checkpointer": saver})


def history(graph, config=THREAD):
    return list(graph.get_state_history(config))
