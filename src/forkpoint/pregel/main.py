"""LangGraph's longer path to `Pregel`."""

from forkpoint.pregel import Pregel

__all__ = ["Pregel"]
