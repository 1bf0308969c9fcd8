"""An agent whose tool returns a list of strings. c8d102f recorded it in `c8d102f/listing.sqlite`.

That release made the file with Python 3.11, by `python -m released.listing_app FILE` in `tests`.
"""

import sys

from langchain_core.language_models import FakeMessagesListChatModel
from langchain_core.messages import AIMessage

from forkpoint.checkpoint.sqlite import SqliteSaver
from forkpoint.graph import START, MessagesState, StateGraph
from forkpoint.prebuilt import ToolNode, tools_condition


def search():
    """Find products."""
    return ["lamp", "desk"]


def agent(saver=None):
    asking = AIMessage("", tool_calls=[{"name": "search", "args": {}, "id": "1"}])

    def model(state):
        reply = AIMessage("Two.") if len(state["messages"]) > 1 else asking
        return {"messages": FakeMessagesListChatModel(responses=[reply]).invoke(state["messages"])}

    builder = StateGraph(MessagesState).add_node(model).add_node("tools", ToolNode([search]))
    builder.add_edge(START, "model").add_edge("tools", "model")
    return builder.add_conditional_edges("model", tools_condition).compile(saver)


if __name__ == "__main__":
    with SqliteSaver.from_conn_string(sys.argv[1]) as saver:
        agent(saver).invoke({"messages": "What is there?"}, {"configurable": {"thread_id": "t"}})
