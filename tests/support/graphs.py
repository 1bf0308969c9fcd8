"""The state, the thread and the straight graph that most tests start from."""

import operator
from typing import Annotated, Any, TypedDict

from forkpoint.graph import START, StateGraph

PATIENCE = 60
"""Seconds to wait for an event. Only a failing test uses them up."""


class State(TypedDict, total=False):
    log: Annotated[list, operator.add]
    value: Any


def thread(thread_id):
    return {"configurable": {"thread_id": thread_id}}


CONFIG = thread("t")


def in_sequence(schema, nodes):
    """A builder that runs the nodes of a dict one after another."""
    builder, last = StateGraph(schema), START
    for name, node in nodes.items():
        builder.add_node(name, node).add_edge(last, name)
        last = name
    return builder
