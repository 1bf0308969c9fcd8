"""Small graphs on LangGraph's engine, under `attach`."""

from langgraph.graph import START, StateGraph

from forkpoint.langgraph import attach
from support.durability import says
from support.graphs import State


def sequence(**nodes):
    builder, last = StateGraph(State), START
    for name, node in nodes.items():
        builder.add_node(name, node).add_edge(last, name)
        last = name
    return builder


def chain(saver, options=None, **nodes):
    """Like `support.durability.chain`. Without a saver it is a plain subgraph."""
    graph = sequence(**nodes).compile(**(options or {}))
    return graph if saver is None else attach(graph, saver)


def three(saver):
    return chain(saver, a=says("a"), b=says("b"), c=says("c"))


def is_free(saver, thread_id="t"):
    row = saver.store.thread(thread_id)
    return row is None or row.lease is None
