import operator
from typing import Annotated, TypedDict

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.graph import END, START, StateGraph


class Order(TypedDict):
    amount: str
    log: Annotated[list[str], operator.add]


def reserve(state):
    return {"log": ["reserved"]}


def charge(state):
    return {"log": [f"charged {float(state['amount'])}"]}


builder = StateGraph(Order).add_sequence([reserve, charge])
builder.add_edge(START, "reserve").add_edge("charge", END)
graph = builder.compile(checkpointer=MemorySaver())
config = {"configurable": {"thread_id": "order-1"}}

try:
    graph.invoke({"amount": "1,200"}, config)
except ValueError:
    failed = graph.get_state(config)

assert failed.next == ("charge",)
assert failed.values == {"amount": "1,200", "log": ["reserved"]}
assert failed.tasks[0].error.type == "ValueError"  # It also has .message and .traceback.


fixed = graph.update_state(failed.config, {"amount": "1200"})
assert graph.invoke(None, fixed)["log"] == ["reserved", "charged 1200.0"]

history = list(graph.get_state_history(config))
assert [s.metadata["source"] for s in history] == ["loop", "update", "loop", "loop", "input"]
assert graph.get_state(failed.config).values == failed.values


from forkpoint.types import Command, interrupt

builder = StateGraph(Order).add_node("approve", lambda s: {"log": [interrupt(s["amount"])]})
approval = builder.add_edge(START, "approve").compile(checkpointer=MemorySaver())

(question,) = approval.invoke({"amount": "90"}, config)["__interrupt__"]
assert approval.invoke(Command(resume={question.id: "yes"}), config)["log"] == ["yes"]


from forkpoint.func import entrypoint, task

fetched = []


@task
def fetch(page):
    fetched.append(page)
    return f"text of {page}"


@entrypoint(checkpointer=MemorySaver())
def review(pages):
    texts = [future.result() for future in [fetch(page) for page in pages]]
    return texts if interrupt("Keep them?") else []


review.invoke(["a"], config)
assert review.invoke(Command(resume=True), config) == ["text of a"]
assert fetched == ["a"]


chunks = list(graph.stream({"amount": "5"}, {"configurable": {"thread_id": "order-2"}}))
assert chunks == [{"reserve": {"log": ["reserved"]}}, {"charge": {"log": ["charged 5.0"]}}]


assert "reserve --> charge" in graph.get_graph().draw_mermaid()
