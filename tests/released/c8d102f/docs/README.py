from typing import TypedDict

from forkpoint.checkpoint.sqlite import SqliteSaver
from forkpoint.graph import START, StateGraph


class State(TypedDict, total=False):
    text: str
    total: float


def extract(state):
    return {"text": "1,200"}  # Imagine a slow, paid model call.


def add_up(state):
    return {"total": float(state["text"])}


builder = StateGraph(State).add_sequence([extract, add_up]).add_edge(START, "extract")
graph = builder.compile(checkpointer=SqliteSaver.from_conn_string("forkpoint.db"))

if __name__ == "__main__":
    config = {"configurable": {"thread_id": "invoice-1"}}
    try:
        graph.invoke({}, config)
    except ValueError:
        fork = graph.update_state(config, {"text": "1200"})
        assert graph.invoke(None, fork)["total"] == 1200  # extract did not run again.
