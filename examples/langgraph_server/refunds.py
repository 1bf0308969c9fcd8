"""A graph for LangGraph's server, which keeps its threads in forkpoint. See langgraph.json."""

import os
from typing import TypedDict

from langgraph.graph import START, StateGraph
from langgraph.types import interrupt

from forkpoint.langgraph import ForkpointSaver


class State(TypedDict, total=False):
    amount: str
    approved: bool
    paid: float


def approve(state: State) -> State:
    return {"approved": interrupt(f"Refund {state['amount']}?")}


def pay(state: State) -> State:
    return {"paid": float(state["amount"]) if state["approved"] else 0.0}


graph = StateGraph(State).add_sequence([approve, pay]).add_edge(START, "approve").compile()


def open_saver() -> ForkpointSaver:
    """The server enters the saver as a context manager, and so closes it."""
    return ForkpointSaver(os.environ.get("FORKPOINT_DB", "forkpoint.db"))
