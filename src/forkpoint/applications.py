"""Finds the Application for a user's graph."""

from __future__ import annotations

import sys
from typing import Any

from forkpoint.engine.application import Application
from forkpoint.graph.application import NativeApplication
from forkpoint.graph.compiled import CompiledStateGraph


def is_langgraph(value: Any) -> bool:
    """A program that has not loaded LangGraph holds none of its graphs."""
    return isinstance(value, getattr(sys.modules.get("langgraph.pregel"), "Pregel", ()))


def is_graph(value: Any) -> bool:
    return isinstance(value, CompiledStateGraph) or is_langgraph(value)


def application_of(graph: Any) -> Application:
    if is_langgraph(graph):
        from forkpoint.langgraph.application import LangGraphApplication

        return LangGraphApplication(graph)
    if not is_graph(graph):
        raise TypeError(
            f"The app is a {type(graph).__name__}. Give a compiled graph or an @entrypoint."
        )
    return NativeApplication(graph)
