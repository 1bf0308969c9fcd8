"""Four refund desks, built with LangGraph's agent libraries and the real ChatOpenAI.

Serve `script` with FakeOpenAI, and set the variables of `environment`. Each factory can be an
`--app`. "Refund 40 for order A1" appends a line to the ledger, and an amount such as 1,200 makes
the tool raise until `mend` is called. Any other message gets a greeting. This file imports nothing
from the tests, so it also works as a copy in another folder.
"""

import os
import re
from pathlib import Path

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, SummarizationMiddleware
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

URL_VARIABLE = "FAKE_OPENAI_URL"
LEDGER_VARIABLE = "REFUND_LEDGER"
APPROVE = {"decisions": [{"type": "approve"}]}
"""The resume value for the interrupt of `approving`."""
FACTORIES = ("approving", "deep", "supervised", "swarm")

_REQUEST = re.compile(r"Refund (\S+) for order (\w+)")
_SUMMARIZE = "Summarize this conversation."


def environment(server, ledger):
    return {
        URL_VARIABLE: server.url,
        LEDGER_VARIABLE: str(ledger),
        "LANGSMITH_TRACING": "false",
        "LANGSMITH_TRACING_V2": "false",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


def says(text):
    return {"messages": [{"role": "user", "content": text}]}


def mend(ledger):
    """Make the tool accept thousands separators, in every process that uses this ledger."""
    Path(f"{ledger}.mended").touch()


@tool
def refund(order: str, amount: str) -> str:
    """Pay an amount back for an order."""
    ledger = os.environ[LEDGER_VARIABLE]
    if os.path.exists(f"{ledger}.mended"):
        amount = amount.replace(",", "")
    line = f"{order} {float(amount):.2f}"
    with open(ledger, "a") as file:
        print(line, file=file)
    return f"Refunded {line}"


def approving(checkpointer=None):
    """Each refund waits for approval, and a long conversation is summarized."""
    summarizing = SummarizationMiddleware(
        _model(),
        trigger=("messages", 8),
        keep=("messages", 4),
        summary_prompt=_SUMMARIZE + "\n{messages}",
    )
    middleware = [HumanInTheLoopMiddleware({"refund": True}), summarizing]
    return create_agent(_model(), [refund], middleware=middleware, checkpointer=checkpointer)


def deep(checkpointer=None):
    """The main agent gives each refund to a sub-agent, through its `task` tool."""
    from deepagents import create_deep_agent

    billing = {
        "name": "billing",
        "description": "Makes refunds.",
        "system_prompt": "You make refunds.",
        "tools": [refund],
    }
    return create_deep_agent(_model(), subagents=[billing], checkpointer=checkpointer)


def supervised(checkpointer=None):
    """A supervisor hands each refund to the billing agent, which hands back."""
    from langgraph_supervisor import create_supervisor

    billing = create_agent(_model(), [refund], name="billing")
    return create_supervisor([billing], model=_model()).compile(checkpointer=checkpointer)


def swarm(checkpointer=None):
    """The front desk hands the first refund to the billing agent, which then stays active."""
    from langgraph_swarm import create_handoff_tool, create_swarm

    desk = create_agent(_model(), [create_handoff_tool(agent_name="billing")], name="desk")
    billing = create_agent(_model(), [refund], name="billing")
    team = create_swarm([desk, billing], default_active_agent="desk")
    return team.compile(checkpointer=checkpointer)


def _model():
    # Without the variable this raises, so the provider's own address is never the fallback.
    url = os.environ[URL_VARIABLE]
    return ChatOpenAI(model="fake", base_url=url, api_key="none", max_retries=0, stream_usage=True)


def script(request):
    """The model of every agent here. It acts on the last user message, with the tools it has."""
    from support.fake_openai import Call, text_of

    messages = request["messages"]
    last = max(index for index, message in enumerate(messages) if message["role"] == "user")
    asked, since = text_of(messages[last]), [text_of(message) for message in messages[last + 1 :]]
    tools = {entry["function"]["name"] for entry in request.get("tools", ())}
    if asked.startswith(_SUMMARIZE):
        return "The customer has been asking for refunds."
    if (wanted := _REQUEST.search(asked)) is None:
        return "Hello. How can I help?"
    if results := [text for text in since if "Refunded" in text]:
        return f"Done. {results[-1].removeprefix('Done. ')}"
    called = {c["function"]["name"] for m in messages[last:] for c in m.get("tool_calls", ())}
    for call in (
        Call("refund", {"order": wanted[2], "amount": wanted[1]}),
        Call("task", {"subagent_type": "billing", "description": wanted[0]}),
        Call("transfer_to_billing", {}),
    ):
        if call.name in tools - called:
            return call
    return "The refund was not made."
