from typing import TypedDict

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.graph import START, StateGraph
from forkpoint.timeline import Timeline


class State(TypedDict, total=False):
    api_key: str
    request: str


def prepare(state: State) -> State:
    return {"request": f"GET /orders?key={state['api_key']}"}


saver = MemorySaver()
graph = StateGraph(State).add_node(prepare).add_edge(START, "prepare").compile(checkpointer=saver)
graph.invoke({"api_key": "sk-51f0c2"}, {"configurable": {"thread_id": "order-17"}})

Timeline(saver).export("order-17", "order-17.forkpoint", redact=["api_key"])

elsewhere = Timeline(MemorySaver())
elsewhere.import_file("order-17.forkpoint", thread="report")
assert elsewhere.show("report").state == {
    "api_key": "[redacted]",
    "request": "GET /orders?key=[redacted]",
}
