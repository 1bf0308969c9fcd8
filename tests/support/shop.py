"""An app with what the debugger has to show: messages, tools, objects, a subgraph, a question."""

import operator
import os
import random
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Annotated, TypedDict

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool

from forkpoint.graph import START, StateGraph
from forkpoint.graph.message import add_messages
from forkpoint.prebuilt import ToolNode
from forkpoint.types import interrupt


@dataclass
class Item:
    name: str
    price: Decimal


class State(TypedDict, total=False):
    messages: Annotated[list, add_messages]
    items: list
    tags: set
    size: tuple
    notes: Annotated[list, operator.add]
    total: float
    token: str
    approved: object


def note_live(call):
    with Path("live.txt").open("a") as file:
        print(call, file=file)


class Model(BaseChatModel):
    @property
    def _llm_type(self):
        return "scripted"

    def _generate(self, messages, stop=None, run_manager=None, **options):
        note_live("model")
        usage = {"input_tokens": 30, "output_tokens": 12, "total_tokens": 42}
        call = {"name": "stock", "args": {"item": messages[-1].content}, "id": "call-1"}
        reply = AIMessage("Let me look.", tool_calls=[call], usage_metadata=usage)
        return ChatResult(generations=[ChatGeneration(message=reply)])


@tool
def stock(item: str) -> str:
    """How many are left."""
    note_live("tool")
    return f"3 of {item}"


def plan(state):
    return {"messages": [Model().invoke(state["messages"])], "tags": {"b", "a"}, "size": (1,)}


def pick(state):
    return {"items": [Item("lamp", Decimal("9.90"))]}


def add_up(state):
    return {"total": -1 if not os.path.exists("fixed") else 9.9}


def charge(state):
    if state["total"] < 0:
        raise ValueError("a negative total")
    return {"notes": ["charged"]}


def approve(state):
    return {"approved": interrupt({"ship": state["total"]})}


def roll(state):
    return {"total": random.random()}


def copy(state):
    return {"notes": [state["total"]]}


def settings(state, config, runtime):
    return {"notes": [config["configurable"].get("model"), runtime.context]}


def negative(state):
    return state["total"] < 0


def never(state):
    return False


def broken(state):
    return 1 / 0


def chain(**nodes):
    made, previous = StateGraph(State), START
    for name, node in nodes.items():
        made.add_node(name, node).add_edge(previous, name)
        previous = name
    return made


pricing = chain(pick=pick, add_up=add_up).compile()
graph = chain(plan=plan, tools=ToolNode([stock]), pricing=pricing, charge=charge, approve=approve)
dice = chain(pick=pick, roll=roll, copy=copy)
configured = chain(settings=settings)
