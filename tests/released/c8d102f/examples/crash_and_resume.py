"""One process dies in the middle of an order, and another goes on from the same step."""

import multiprocessing
import operator
import os
import tempfile
from pathlib import Path
from typing import Annotated, TypedDict

from forkpoint.checkpoint.sqlite import SqliteSaver
from forkpoint.graph import START, StateGraph

STEPS = ["reserve", "charge", "pack", "ship"]
THREAD = {"configurable": {"thread_id": "order-17"}}


class Order(TypedDict):
    done: Annotated[list[str], operator.add]


def build(crash_in: str | None = None):
    def step(name):
        def run(state: Order):
            print(f"running {name}", flush=True)
            if name == crash_in:
                os._exit(1)  # Like a kill: no exception, and no clean-up.
            return {"done": [name]}

        return name, run

    return StateGraph(Order).add_sequence([step(name) for name in STEPS]).add_edge(START, STEPS[0])


def start_and_crash(database: Path):
    with SqliteSaver.from_conn_string(database) as saver:
        build(crash_in="pack").compile(checkpointer=saver).invoke({"done": []}, THREAD)


def resume(database: Path):
    with SqliteSaver.from_conn_string(database) as saver:
        graph = build().compile(checkpointer=saver)
        print("crashed before finishing:", *graph.get_state(THREAD).next)
        print("done:", *graph.invoke(None, THREAD)["done"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        database = Path(folder) / "orders.db"
        first = multiprocessing.Process(target=start_and_crash, args=(database,))
        first.start()
        first.join()
        resume(database)
