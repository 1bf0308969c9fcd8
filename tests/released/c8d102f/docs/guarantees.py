from typing import TypedDict

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.graph import START, StateGraph
from forkpoint.types import Command, interrupt

charges = {}  # Stands for a payment service that ignores a key it has seen.


class Order(TypedDict, total=False):
    cents: int
    paid: bool


def pay(state, runtime):
    if approved := interrupt(f"Charge {state['cents']} cents?"):
        charges.setdefault(runtime.idempotency_key, state["cents"])
    return {"paid": approved}


builder = StateGraph(Order).add_node("pay", pay).add_edge(START, "pay")
saver = MemorySaver()
graph = builder.compile(checkpointer=saver)
config = {"configurable": {"thread_id": "order-1"}}

(question,) = graph.invoke({"cents": 500}, config)["__interrupt__"]
for _ in range(2):
    assert graph.invoke(Command(resume={question.id: True}), config)["paid"]
assert list(charges.values()) == [500]


class Invoice(TypedDict, total=False):
    euros: float
    paid: bool


def upgrade(values):
    if "cents" in values:
        values["euros"] = values.pop("cents") / 100
    return values


config = {"configurable": {"thread_id": "order-2"}}
(question,) = graph.invoke({"cents": 250}, config)["__interrupt__"]

builder = StateGraph(Invoice).add_node("settle", lambda state: {"paid": interrupt("Charge?")})
deployed = builder.add_edge(START, "settle").compile(
    checkpointer=saver, renamed_nodes={"pay": "settle"}, upgrade_state=upgrade
)
assert deployed.invoke(Command(resume={question.id: True}), config) == {"euros": 2.5, "paid": True}
