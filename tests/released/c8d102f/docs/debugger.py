from typing import TypedDict

from forkpoint.checkpoint.sqlite import SqliteSaver
from forkpoint.func import task
from forkpoint.graph import START, StateGraph
from forkpoint.timeline import Timeline


class State(TypedDict, total=False):
    item: str
    quantity: int
    price: float
    total: float


@task
def look_up(item: str) -> float:
    return {"lamp": 20.0, "desk": 150.0}[item]


def quote(state: State) -> State:
    return {"price": look_up(state["item"]).result()}


def bill(state: State) -> State:
    if state["quantity"] < 1:
        raise ValueError("nothing was ordered")
    return {"total": state["price"] * state["quantity"]}


builder = StateGraph(State).add_node(quote).add_node(bill)
builder.add_edge(START, "quote").add_edge("quote", "bill")

with SqliteSaver.from_conn_string("shop.db") as saver:
    graph = builder.compile(checkpointer=saver)
    try:
        graph.invoke({"item": "lamp", "quantity": 0}, {"configurable": {"thread_id": "order-17"}})
    except ValueError:
        pass

timeline = Timeline("shop.db", app=builder)  # A path, a PostgreSQL URL or a saver.


(failed,) = timeline.threads(status="failed")
assert timeline.show(failed.thread_id).error.message == "nothing was ordered"
assert timeline.blame("order-17", "price").subject.origin.node == "quote"
assert [change.path for change in timeline.diff("order-17@0", "order-17@1").changes] == ["price"]
assert timeline.bisect("order-17", lambda state: state["price"] > 10).first_bad.step == 1


result = timeline.fork("order-17", "fix", set={"quantity": 2})
assert (result.status, result.nodes, result.values["total"]) == ("done", ("bill",), 40.0)
assert timeline.threads()[0].status == "failed"

assert timeline.checkout("order-17@fix") == "main"
assert timeline.threads()[0].status == "done"


same = timeline.fork("order-17@main:quote", set={"quantity": 3}, offline=True)
assert (same.calls_reused, same.calls_made) == (1, 0)

other = timeline.fork("order-17@main:quote", set={"item": "desk", "quantity": 1}, recorded=True)
assert (other.calls_reused, other.calls_made, other.values["total"]) == (0, 1, 150.0)
timeline.close()
