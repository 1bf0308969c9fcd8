"""Build a graph of nodes over a shared state, and compile it."""

from forkpoint.constants import END, START
from forkpoint.graph.message import MessagesState, add_messages
from forkpoint.graph.message_graph import MessageGraph
from forkpoint.graph.state import StateGraph

__all__ = ["END", "START", "MessageGraph", "MessagesState", "StateGraph", "add_messages"]
