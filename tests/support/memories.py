"""Small graphs that use the long-term store, and fixtures for each kind of store."""

import operator
from typing import Annotated, TypedDict

import pytest
from langgraph.store import memory as langgraph_memory

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.graph import START, StateGraph
from forkpoint.store.memory import InMemoryStore
from forkpoint.store.sqlite import SqliteStore
from forkpoint.timeline import Timeline
from forkpoint.types import interrupt

THREAD = {"configurable": {"thread_id": "t"}}
USER = ("users", "7")


class State(TypedDict, total=False):
    drink: str
    seen: Annotated[list, operator.add]


def chain(store, *nodes, saver=None, **options):
    builder = StateGraph(State).add_sequence(nodes).add_edge(START, nodes[0].__name__)
    return builder.compile(saver or MemorySaver(), store=store, **options)


def timeline_of(graph):
    return Timeline(graph.checkpointer, graph)


def contents(store):
    return {(i.namespace, i.key): i.value for i in store.search((), limit=1000)}


def recall(state, *, store):
    item = store.get(USER, "drink")
    return {"seen": [item and item.value["name"]]}


def remember(state, *, store):
    if state["drink"]:
        store.put(USER, "drink", {"name": state["drink"]})


def recall_all(state, *, store):
    return {"seen": [[item.value["name"] for item in store.search(USER)]]}


def ask(state):
    interrupt("Go on?")


@pytest.fixture(params=["ours", "theirs"])
def make_store(request, engine):
    if request.param == "ours":
        return InMemoryStore
    if engine == "forkpoint":  # There a real run hands it to the nodes as it is.
        return lambda **options: SqliteStore(":memory:", **options)
    return langgraph_memory.InMemoryStore


@pytest.fixture
def store(make_store):
    made = make_store()
    made.put(USER, "drink", {"name": "water"})
    return made
