"""Finds the Application for a user's graph."""

from __future__ import annotations

from typing import Any

from forkpoint.engine.application import Application
from forkpoint.graph.application import NativeApplication
from forkpoint.graph.compiled import CompiledStateGraph


def is_graph(value: Any) -> bool:
    return isinstance(value, CompiledStateGraph)


def application_of(graph: Any) -> Application:
    if not is_graph(graph):
        raise TypeError(
            f"The app is a {type(graph).__name__}. Give a compiled graph or an @entrypoint."
        )
    return NativeApplication(graph)
