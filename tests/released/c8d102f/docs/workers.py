import os
from typing import TypedDict

from forkpoint.graph import START, StateGraph
from forkpoint.types import interrupt
from forkpoint.workers import Client, Worker


class Order(TypedDict, total=False):
    cents: int
    paid: bool


def pay(state):
    return {"paid": interrupt(f"Charge {state['cents']} cents?")}


graph = StateGraph(Order).add_node(pay).add_edge(START, "pay").compile()
url = os.environ["PG_URL"]

with Worker({"orders": graph}, url), Client(url) as client:
    run = client.submit("orders", "order-1", {"cents": 500}, key="checkout-17")
    (question,) = client.wait(run.id).interrupts

    run = client.resume("orders", "order-1", True, question=question.id)
    assert [step.node for step in client.steps(run.id)] == ["pay"]
    assert client.wait(run.id).value == {"cents": 500, "paid": True}


import asyncio
from datetime import timedelta

from forkpoint.workers import AsyncClient


async def main():
    async with AsyncClient(url) as client:
        run = await client.submit("orders", "order-2", {"cents": 1}, delay=timedelta(days=1))
        assert await client.list_runs(status="scheduled") == [run]
        assert (await client.cancel(run.id)).status == "cancelled"


asyncio.run(main())
