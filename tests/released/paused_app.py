"""Workflows that pause after calls whose order or arguments differ when they run again.

With a release on PYTHONPATH, `python -m released.paused_app FILE` stores one thread of each.
"""

import asyncio
import sys
from datetime import UTC, datetime
from typing import TypedDict

from forkpoint.checkpoint.sqlite import SqliteSaver
from forkpoint.func import entrypoint, task
from forkpoint.graph import START, StateGraph
from forkpoint.types import interrupt

NAMES = ["alice", "bob"]
ran = []


class Order(TypedDict, total=False):
    name: str
    at: datetime
    quote: str


def quote_for(name):
    ran.append(name)
    return f"quote for {name}"


@task
async def price(name, at=None):
    return quote_for(name)


async def price_order(state):
    return {"quote": quote_for(state["name"])}


pricing = StateGraph(Order).add_node(price_order).add_edge(START, "price_order").compile()


async def by_subgraph(name, **more):
    return (await pricing.ainvoke({"name": name, **more}))["quote"]


async def out_of_order(call):
    """Bob's fetch ends first. On a resume both are stored, so Alice's call comes first."""
    bob_is_priced = asyncio.Event()

    @task
    async def fetch(name):
        if name == "alice":
            await bob_is_priced.wait()
        return name

    async def flow(name):
        quote = await call(await fetch(name))
        bob_is_priced.set()
        return quote

    return await asyncio.gather(*map(flow, NAMES))


async def together(call):
    return await asyncio.gather(*map(call, NAMES))


async def in_turn(call):
    return [await call(name) for name in NAMES]


def stamped(call):
    return lambda name: call(name, at=datetime.now(UTC))


CASES = {
    "tasks-out-of-order": (out_of_order, price),
    "tasks-with-timestamps": (together, stamped(price)),
    "subgraphs-together": (together, by_subgraph),
    "subgraphs-out-of-order": (out_of_order, by_subgraph),
    "subgraphs-in-turn-with-timestamps": (in_turn, stamped(by_subgraph)),
    "subgraphs-together-with-timestamps": (together, stamped(by_subgraph)),
}


def run(saver, case, given):
    @entrypoint(checkpointer=saver)
    async def main(case):
        schedule, call = CASES[case]
        quotes = dict(zip(NAMES, await schedule(call), strict=True))
        interrupt(quotes)
        return quotes

    return asyncio.run(main.ainvoke(given, {"configurable": {"thread_id": case}}))


if __name__ == "__main__":
    with SqliteSaver.from_conn_string(sys.argv[1]) as saver:
        for case in CASES:
            print(case, run(saver, case, case))
