"""`Pregel`, for annotations and `isinstance`. `StateGraph` and `@entrypoint` build graphs."""

from forkpoint.graph.compiled import CompiledStateGraph

__all__ = ["Pregel"]

Pregel = CompiledStateGraph
