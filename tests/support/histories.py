"""Small graphs for the tests of the debugger's reading half."""

import operator
from dataclasses import dataclass
from typing import Annotated, Any, TypedDict

import pytest

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.graph import END, START, StateGraph
from forkpoint.graph.message import add_messages
from forkpoint.timeline.inspector import Inspector
from support.graphs import in_sequence


class State(TypedDict, total=False):
    n: int
    value: Any
    token: Any
    log: Annotated[list, operator.add]
    total: Annotated[int, operator.add]
    facts: Annotated[dict, operator.or_]
    messages: Annotated[list, add_messages]


@dataclass
class Item:
    name: str
    price: int


def on(thread="t", **more):
    return {"configurable": {"thread_id": thread}, **more}


def as_node(action):
    return (lambda state: action) if isinstance(action, dict) else action


def chain(saver=None, **nodes):
    """The nodes one after another. A dict is a node that returns it."""
    actions = {name: as_node(action) for name, action in nodes.items()}
    return in_sequence(State, actions).compile(checkpointer=saver)


def parallel(saver=None, **nodes):
    graph = StateGraph(State)
    for name, action in nodes.items():
        graph.add_node(name, as_node(action)).add_edge(START, name)
    return graph.compile(checkpointer=saver)


def loop(saver, action, steps):
    """Runs `action` with n from 0 to steps - 1, so that step k is the one that saw n = k - 1."""
    graph = StateGraph(State).add_edge(START, "work")
    graph.add_node("work", lambda state: {**action(state), "n": state["n"] + 1})
    graph.add_conditional_edges("work", lambda state: "work" if state["n"] < steps else END)
    return graph.compile(checkpointer=saver)


def history_of(values):
    """An inspector whose thread has `values[k]` as its value at step k."""
    saver = MemorySaver()
    graph = loop(saver, lambda state: {"value": values[state["n"] + 1]}, len(values) - 1)
    graph.invoke({"n": 0, "value": values[0]}, on())
    return Inspector(saver)


def at_step(graph, step, thread="t"):
    history = graph.get_state_history(on(thread))
    return next(snapshot.config for snapshot in history if snapshot.metadata["step"] == step)


def fails(state):
    raise KeyError("no such customer")


def run_to_failure(graph, given, thread="t"):
    with pytest.raises(KeyError):
        graph.invoke(given, on(thread))
