"""The application whose threads the kept files hold. Changing it would change what they prove."""

import dataclasses
import datetime
import decimal
import enum
import operator
import uuid
import zoneinfo
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import PurePosixPath
from typing import Annotated, Any, NamedTuple, TypedDict

import pydantic
from langchain_core.messages import AIMessage

from forkpoint.func import task
from forkpoint.graph import START, StateGraph, add_messages
from forkpoint.types import Send, interrupt

ran = []


class Size(enum.Enum):
    LARGE = "large"


class Point(NamedTuple):
    x: int
    y: int


@dataclasses.dataclass
class Parcel:
    grams: int
    size: Size


class Customer(pydantic.BaseModel):
    number: int
    notes: list[str] = []


def one_of_each():
    paris = zoneinfo.ZoneInfo("Europe/Paris")
    return [
        *(None, True, 10**30, -0.0, 1 + 2j, "é\0\ud800", b"\xff", bytearray(b"a")),
        *((1, 2), {1}, frozenset({2}), {(1, 2): "a"}, deque([1], maxlen=2), range(3)),
        *(OrderedDict(b=1, a=2), Counter("aab"), defaultdict(list, a=[1])),
        *(decimal.Decimal("1.10"), uuid.UUID(int=7), PurePosixPath("a/b"), datetime.timedelta(1)),
        datetime.datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=paris),
        *(Point(1, 2), Parcel(750, Size.LARGE), Customer(number=4)),
    ]


class Order(TypedDict, total=False):
    amount: str
    values: Any
    lines: Annotated[list, operator.add]
    messages: Annotated[list, add_messages]
    approved: Any
    total: float


class Review(TypedDict, total=False):
    amount: str
    approved: Any
    reviews: Annotated[int, operator.add]


@task
def quote(number):
    ran.append(f"quote {number}")
    return f"line {number}: " + "word " * 80


def say(text):
    def node(state):
        ran.append(text)
        return {"messages": [AIMessage(f"{text} " * 100, id=f"{text}-{len(state['messages'])}")]}

    return node


def ask(state):
    return {"approved": (interrupt(f"Pay {state['amount']}?"), interrupt("Sure?"))}


def count(state):
    ran.append("count")
    return {"reviews": 1}


def add_up(state):
    return {"total": float(state["amount"])}


def build(saver):
    review = StateGraph(Review).add_sequence([count, ask]).add_edge(START, "count")
    builder = StateGraph(Order)
    builder.add_node("greet", say("greet")).add_edge(START, "greet")
    builder.add_node("price", lambda number: {"lines": [quote(number).result()]})
    builder.add_conditional_edges("greet", lambda state: [Send("price", n) for n in range(3)])
    builder.add_node("review", review.compile(checkpointer=True)).add_edge("price", "review")
    builder.add_node("notify", say("notify")).add_edge("price", "notify")
    builder.add_node(add_up).add_edge(["greet", "review", "notify"], "add_up")
    return builder.compile(checkpointer=saver)


def thread(name):
    return {"configurable": {"thread_id": name, "region": "eu"}}


def plain(values):
    """Messages by their own fields, since their repr belongs to another package."""
    values = dict(values or {})
    said = [[m.id, m.type, len(m.content)] for m in values.pop("messages", ())]
    # An OrderedDict prints in another way from Python 3.12.
    return [ascii(values).replace("{'b': 1, 'a': 2}", "[('b', 1), ('a', 2)]"), said]


def outline(graph, name):
    """A thread's history as plain data, to compare with what its writer saw."""

    def describe(snapshot):
        tasks = [
            [
                task.id,
                task.name,
                task.error,
                [[q.id, q.value] for q in task.interrupts],
                plain(task.result),
            ]
            for task in snapshot.tasks
        ]
        inside = [
            [describe(inner) for inner in graph.get_state_history(task.state)]
            for task in snapshot.tasks
            if task.state
        ]
        where = snapshot.config["configurable"]["checkpoint_id"]
        return [
            where,
            snapshot.metadata,
            snapshot.created_at,
            plain(snapshot.values),
            tasks,
            inside,
        ]

    return [describe(snapshot) for snapshot in graph.get_state_history(thread(name))]
