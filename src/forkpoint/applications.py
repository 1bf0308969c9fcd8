"""Finds the Application for a user's graph."""

from __future__ import annotations

import sys
from typing import Any, Protocol

from forkpoint.engine.application import Application
from forkpoint.graph.application import NativeApplication
from forkpoint.graph.compiled import CompiledStateGraph


class CompiledGraph(Protocol):
    """A compiled graph or an @entrypoint, of forkpoint or of LangGraph."""

    def get_state(self, config: Any) -> Any: ...


class Builder(Protocol):
    """A StateGraph of forkpoint or of LangGraph."""

    def compile(self) -> CompiledGraph: ...


App = CompiledGraph | Builder


def is_langgraph(value: Any) -> bool:
    """A program that has not loaded LangGraph holds none of its graphs."""
    return isinstance(value, getattr(sys.modules.get("langgraph.pregel"), "Pregel", ()))


def is_graph(value: Any) -> bool:
    return isinstance(value, CompiledStateGraph) or is_langgraph(value)


def is_builder(value: Any) -> bool:
    """Whether it is a StateGraph, of either engine."""
    return any(kind.__name__ == "StateGraph" for kind in type(value).__mro__)


def compiled(app: Any) -> Any:
    """Compile a StateGraph. Anything else stays as it is."""
    return app.compile() if is_builder(app) else app


def application_of(graph: Any) -> Application:
    if is_langgraph(graph):
        from forkpoint.langgraph.application import LangGraphApplication

        return LangGraphApplication(graph)
    if not is_graph(graph):
        raise TypeError(
            f"The app is a {type(graph).__name__}. Give a compiled graph or an @entrypoint."
        )
    return NativeApplication(graph)
