"""An agent that pays a supplier's invoice in ten steps. Step 3 has a bug, on purpose."""

from __future__ import annotations

import re
from collections.abc import Callable
from itertools import pairwise
from typing import Any, TypedDict

from forkpoint.demo import services
from forkpoint.graph import END, START, StateGraph


class State(TypedDict, total=False):
    email_id: str
    email: str
    invoice: dict[str, Any]
    amounts: dict[str, float]
    vendor_id: str
    order_total: float
    usd_rate: float
    account: str
    total: float
    payment: dict[str, Any]
    reply: str


def read_email(state: State) -> State:
    return {"email": services.mailbox(state["email_id"]).result()}


def extract_invoice(state: State) -> State:
    return {"invoice": services.model_extract(state["email"]).result()}


def parse_amounts(state: State) -> State:
    amounts = {}
    for item, printed in state["invoice"]["lines"].items():
        # The bug: this handles a decimal comma, but takes the dot in "1.249,00" for one too.
        number = re.findall(r"\d+(?:[.,]\d+)?", printed)[0]
        amounts[item] = float(number.replace(",", "."))
    return {"amounts": amounts}


def parse_amounts_fixed(state: State) -> State:
    lines = state["invoice"]["lines"]
    return {"amounts": {item: _euros(printed) for item, printed in lines.items()}}


def _euros(printed: str) -> float:
    return float(printed.replace(".", "").replace(",", "."))


def verify_vendor(state: State) -> State:
    return {"vendor_id": services.vendor_registry(state["invoice"]["vendor"]).result()}


def fetch_order(state: State) -> State:
    return {"order_total": services.order_system(state["invoice"]["order"]).result()}


def fetch_rate(state: State) -> State:
    return {"usd_rate": services.exchange_rates(state["invoice"]["currency"]).result()}


def choose_account(state: State) -> State:
    return {"account": services.model_classify(list(state["invoice"]["lines"])).result()}


def match_order(state: State) -> State:
    total, ordered = round(sum(state["amounts"].values()), 2), state["order_total"]
    if total != ordered:
        raise ValueError(f"the invoice adds up to {total:.2f}, but the order is for {ordered:.2f}")
    return {"total": total}


def pay_invoice(state: State) -> State:
    dollars = round(state["total"] * state["usd_rate"], 2)
    reference = services.bank(state["vendor_id"], state["invoice"]["number"], dollars).result()
    return {"payment": {"reference": reference, "usd": dollars}}


def write_reply(state: State) -> State:
    number, reference = state["invoice"]["number"], state["payment"]["reference"]
    return {"reply": services.model_write(number, reference).result()}


_NODES = (
    read_email,
    extract_invoice,
    parse_amounts,
    verify_vendor,
    fetch_order,
    fetch_rate,
    choose_account,
    match_order,
    pay_invoice,
    write_reply,
)
STEPS = tuple(node.__name__ for node in _NODES)


def build(**replaced: Callable[[State], State]) -> StateGraph[State]:
    made: StateGraph[State] = StateGraph(State)
    for node in _NODES:
        made.add_node(node.__name__, replaced.get(node.__name__, node))
    for source, target in pairwise((START, *STEPS, END)):
        made.add_edge(source, target)
    return made


def misread(state: State) -> bool:
    """For `forkpoint bisect`: whether the amounts differ from those on the invoice."""
    return state["amounts"] != parse_amounts_fixed(state)["amounts"]


builder = build()
graph = builder.compile()
fixed = build(parse_amounts=parse_amounts_fixed).compile()
