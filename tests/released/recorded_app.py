"""The agents whose calls c8d102f recorded in `c8d102f/recorded.sqlite`.

That release made the file with Python 3.11, by `python -m released.recorded_app FILE` in `tests`.
"""

import operator
import sys
from functools import reduce
from typing import Annotated

from langchain_anthropic import ChatAnthropic
from langchain_core.tools import InjectedToolCallId, tool
from langchain_openai import ChatOpenAI

from forkpoint.checkpoint.sqlite import SqliteSaver
from forkpoint.func import task
from forkpoint.graph import START, MessagesState, StateGraph
from forkpoint.prebuilt import InjectedState, ToolNode, tools_condition
from support.fake_openai import Call, FakeOpenAI

CASES = ["completions", "responses", "streamed", "anthropic"]
ran = []


@tool
def refund(
    amount: int, state: Annotated[dict, InjectedState], call_id: Annotated[str, InjectedToolCallId]
) -> str:
    """Pay a refund."""
    ran.append("refund")
    return f"money sent after {len(state['messages'])} messages"


@task
def prompt(tone):
    ran.append("prompt")
    return f"Be {tone}."


def script(request):
    return "All done." if "money sent" in str(request) else Call("refund", {"amount": 5})


def agent(case, url):
    settings = {"model": "m", "api_key": "k", "max_tokens": 9, "stop": ["END"]}
    if case == "anthropic":
        chat = ChatAnthropic(base_url=url.removesuffix("/v1"), **settings)
    else:
        settings["stop"] = None if case == "responses" else settings["stop"]
        chat = ChatOpenAI(base_url=url, use_responses_api=case == "responses", **settings)
    chat = chat.bind_tools([refund])

    def model(state):
        messages = [("system", prompt("kind").result()), *state["messages"]]
        if case == "streamed":
            return {"messages": [reduce(operator.add, chat.stream(messages))]}
        return {"messages": [chat.invoke(messages)]}

    builder = StateGraph(MessagesState).add_node(model).add_node("tools", ToolNode([refund]))
    builder.add_edge(START, "model").add_edge("tools", "model")
    return builder.add_conditional_edges("model", tools_condition)


if __name__ == "__main__":
    with FakeOpenAI(script) as server, SqliteSaver.from_conn_string(sys.argv[1]) as saver:
        for name in CASES:
            config = {"configurable": {"thread_id": name}}
            agent(name, server.url).compile(saver).invoke({"messages": ["5 back"]}, config)
