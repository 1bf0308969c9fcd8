"""Remakes the pictures in docs/images from real runs: `make screenshots`.

With a folder as its argument, it writes every page there instead, in both themes and two widths.
"""

import os
import shutil
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from playwright.sync_api import sync_playwright

from forkpoint.checkpoint.sqlite import SqliteSaver
from forkpoint.demo import agent as invoices
from forkpoint.graph import END, START, MessagesState, StateGraph
from forkpoint.prebuilt import ToolNode
from forkpoint.timeline import Timeline
from forkpoint.types import interrupt
from forkpoint.web.server import Server

IMAGES = Path(__file__).parent.parent / "docs/images"
LAPTOP, NARROW = {"width": 1366, "height": 820}, {"width": 400, "height": 800}
TALL = {"width": 1400, "height": 930}


@tool
def find_order(number: str) -> dict:
    """Look up an order."""
    return {"item": "desk lamp", "paid": 89.0, "delivered": "9 days ago"}


@tool
def return_policy(item: str) -> str:
    """Look up the terms for a return."""
    return "Damaged goods are refunded in full for 30 days after delivery."


class Scripted(BaseChatModel):
    """Stands in for a model: it calls both tools, and then answers."""

    _llm_type = "scripted"

    def _generate(self, messages, *_, **__):
        calls = [
            {"name": "find_order", "args": {"number": "A-1042"}, "id": "call-1"},
            {"name": "return_policy", "args": {"item": "desk lamp"}, "id": "call-2"},
        ]
        usage = {"input_tokens": 380, "output_tokens": 42, "total_tokens": 422}
        if messages[-1].type == "human":
            reply = AIMessage("Let me check the order and our terms.", tool_calls=calls)
        else:
            reply = AIMessage("It arrived 9 days ago, so you can have a full refund of $89.00.")
        reply.usage_metadata = usage
        return ChatResult(generations=[ChatGeneration(message=reply)])


class Ticket(MessagesState):
    refund: dict
    risk: float


def issue_refund(state):
    if state["refund"]["amount"] > 500:
        raise ValueError(f"a refund of {state['refund']['amount']:.2f} exceeds the 89.00 paid")
    return {"messages": [AIMessage("Done. The refund is on its way to your card.")]}


def support_graph():
    def approve(state):
        answer = interrupt({"question": "Send this refund?", "amount": state["refund"]["amount"]})
        return {"refund": {**state["refund"], "approved": answer}}

    refund = StateGraph(Ticket)
    refund.add_node("price", lambda _: {"refund": {"order": "A-1042", "amount": 8900.0}})
    refund.add_node("check_fraud", lambda _: {"risk": 0.04})
    refund.add_edge(START, "price").add_edge(START, "check_fraud")
    refund.add_edge("price", END).add_edge("check_fraud", END)
    graph = StateGraph(Ticket)
    graph.add_node("agent", lambda state: {"messages": [Scripted().invoke(state["messages"])]})
    graph.add_node("tools", ToolNode([find_order, return_policy]))
    graph.add_node("prepare_refund", refund.compile()).add_node(approve).add_node(issue_refund)
    graph.add_edge(START, "agent").add_edge("tools", "agent")
    graph.add_conditional_edges(
        "agent",
        lambda state: "tools" if state["messages"][-1].tool_calls else "prepare_refund",
        ["tools", "prepare_refund"],
    )
    graph.add_edge("prepare_refund", "approve").add_edge("approve", "issue_refund")
    return graph.add_edge("issue_refund", END)


def populate(saver):
    paying, support = invoices.builder.compile(saver), support_graph().compile(saver)
    for thread, email in (("invoice-2208", "msg-2"), ("invoice-2207", "msg-1")):
        with suppress(ValueError):
            paying.invoke({"email_id": email}, {"configurable": {"thread_id": thread}})
    Timeline(saver, paying).fork("invoice-2207", "fixed", set={'amounts["Rack server"]': 1249.0})
    for thread in ("ticket-4811", "ticket-4812"):
        complaint = "My desk lamp from order A-1042 came with a cracked base. Can I get a refund?"
        support.invoke({"messages": [("user", complaint)]}, {"configurable": {"thread_id": thread}})
    timeline = Timeline(saver, support)
    timeline.resume("ticket-4812", True)
    timeline.fork("ticket-4812@approve", "half-refund", set={"refund.amount": 44.5})
    timeline.fork("ticket-4812@issue_refund", "right-amount", set={"refund.amount": 89.0})
    return support


@contextmanager
def serving():
    with TemporaryDirectory() as folder, SqliteSaver.from_conn_string(f"{folder}/s.db") as saver:
        server = Server(saver, populate(saver), port=0, name="forkpoint.db")
        thread = threading.Thread(target=server.run)
        thread.start()
        try:
            yield server.link()
        finally:
            server.stop()
            thread.join()


def blamed(path, *keys):
    def act(page):
        page.locator(f"button.pick[data-key='{path}']").click()
        page.locator("#blame .primary").wait_for()
        for key in keys:
            page.keyboard.press(key)

    return act


def pressing(key):
    return lambda page: page.keyboard.press(key)


SCENES = {
    "debugger": ("thread?id=ticket-4812", blamed("refund.amount")),
    "demo": ("thread?id=invoice-2207", blamed('amounts["Rack server"]')),
    "fork": ("thread?id=invoice-2207", blamed('amounts["Rack server"]', "f")),
    "question": ("thread?id=ticket-4811", pressing("3")),
    "tools": ("thread?id=ticket-4812&at=2", None),
    "subgraph": ("thread?id=ticket-4812&at=price", pressing("End")),
    "compare": ("compare?a=ticket-4812@half-refund&b=ticket-4812@right-amount", None),
    "threads": ("", None),
    "api": ("api", None),
    "missing": ("thread?id=ticket-481", None),
}


def shoot(browser, link, scene, theme, viewport, file, scale=1):
    path, act = SCENES[scene]
    options = {"viewport": viewport, "color_scheme": theme, "device_scale_factor": scale}
    with browser.new_context(**options) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: print(scene, error.stack, file=sys.stderr))
        page.goto(link + path)
        page.locator(".tree, .changes, .list, .reference, .empty :is(h1, h2)").first.wait_for()
        if act:
            act(page)
        page.mouse.move(0, 0)
        page.wait_for_timeout(500)
        page.screenshot(path=file)


def main(folder=None):
    program = os.environ.get("CHROMIUM", "chromium")
    with serving() as link, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which(program))
        if folder is None:
            shoot(browser, link, "debugger", "light", TALL, IMAGES / "debugger.png", 1.5)
            shoot(browser, link, "compare", "dark", LAPTOP, IMAGES / "compare.png")
            return
        for scene in SCENES:
            for theme in ("light", "dark"):
                for width, viewport in (("laptop", LAPTOP), ("narrow", NARROW)):
                    file = Path(folder, f"{scene}-{theme}-{width}.png")
                    shoot(browser, link, scene, theme, viewport, file)


if __name__ == "__main__":
    main(*sys.argv[1:])
