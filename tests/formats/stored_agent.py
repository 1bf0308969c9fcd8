"""The agent whose thread, memories and cache are kept from format 2 on. Do not change it."""

from contextlib import ExitStack

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import interrupt

from forkpoint import graph as native
from forkpoint.cache.postgres import PostgresCache
from forkpoint.cache.sqlite import SqliteCache
from forkpoint.langgraph import ForkpointSaver, attach
from forkpoint.store.postgres import PostgresStore
from forkpoint.store.sqlite import SqliteStore
from forkpoint.types import CachePolicy

KEY = bytes(range(32))
THREAD = {"configurable": {"thread_id": "agent"}, "metadata": {"user": "u7"}}
USER = ("users", "u7")
ran = []


class Clerk(BaseChatModel):
    @property
    def _llm_type(self):
        return "clerk"

    def _generate(self, messages, stop=None, run_manager=None, **_):
        ran.append("model")
        last, number = messages[-1], len(messages)
        call = {"name": "refund", "args": {"amount": number}, "id": f"call-{number}"}
        reply = AIMessage(f"Done: {last.content}" if last.type == "tool" else "")
        reply.id, reply.tool_calls = f"reply-{number}", [] if last.type == "tool" else [call]
        return ChatResult(generations=[ChatGeneration(message=reply)])


@tool
def refund(amount: int) -> str:
    """Pay a refund."""
    answer = interrupt(f"Refund {amount}?")
    ran.append("refund")
    return f"{answer}, {amount} paid"


def model(state, *, store):
    tone = store.get(USER, "tone").value["text"]
    store.put(USER, "last", {"text": state["messages"][-1].content})
    return {"messages": [Clerk().invoke([("system", tone), *state["messages"]])]}


def price(state):
    ran.append("price")
    return {"total": 2 * state["count"]}


class Agent(ExitStack):
    """The agent on LangGraph's engine, and a graph with a cached node, on one database."""

    def __init__(self, location, key):
        super().__init__()
        is_file = "://" not in location
        store_class = SqliteStore if is_file else PostgresStore
        index = {"embed": lambda texts: [[len(t), 1.0] for t in texts], "dims": 2}
        self.saver = self.enter_context(ForkpointSaver(location, encryption_key=key))
        self.store = self.enter_context(
            store_class.from_conn_string(
                location, encryption_key=key, index=index if is_file else None
            )
        )
        open_cache = SqliteCache if is_file else PostgresCache
        cache = self.enter_context(open_cache(location, encryption_key=key))
        builder = StateGraph(MessagesState).add_node(model).add_node("tools", ToolNode([refund]))
        builder.add_edge(START, "model").add_edge("tools", "model")
        builder.add_conditional_edges("model", tools_condition)
        self.graph = attach(builder.compile(store=self.store), self.saver)
        pricing = native.StateGraph(dict).add_node(price, cache_policy=CachePolicy())
        self.pricing = pricing.add_edge(START, "price").compile(cache=cache)


def outline(graph):
    return [
        [
            snapshot.config["configurable"]["checkpoint_id"],
            snapshot.metadata["step"],
            list(snapshot.next),
            [[message.id, message.content] for message in snapshot.values.get("messages", ())],
            [[asked.id, asked.value] for asked in snapshot.interrupts],
        ]
        for snapshot in graph.get_state_history(THREAD)
    ]
