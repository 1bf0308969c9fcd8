"""LangGraph's name for anything that runs like a graph. Here, that is a compiled graph."""

from forkpoint.pregel import Pregel

__all__ = ["PregelProtocol"]

PregelProtocol = Pregel
