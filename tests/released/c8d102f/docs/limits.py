from typing import TypedDict

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.errors import UnstorableValueError
from forkpoint.graph import START, StateGraph


class State(TypedDict, total=False):
    tree: list


def grow(state: State) -> State:
    tree: list = []
    for _ in range(60):
        tree = [tree, tree]
    return {"tree": tree}


graph = StateGraph(State).add_node(grow).add_edge(START, "grow").compile(checkpointer=MemorySaver())
config = {"configurable": {"thread_id": "1"}}
try:
    graph.invoke({"tree": []}, config)
except UnstorableValueError as error:
    assert "['tree']" in str(error)
assert graph.get_state(config).next == ("grow",)
