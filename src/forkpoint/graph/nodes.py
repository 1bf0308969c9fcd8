"""The values of `builder.nodes` and `graph.nodes`, which programs inspect and call in tests."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from forkpoint.engine.blueprint import Action, NodeSpec
from forkpoint.engine.subgraph_discovery import subgraphs_of
from forkpoint.types import RetryPolicy

if TYPE_CHECKING:
    from forkpoint.graph.config_dict import Config


class NodeFunction:
    """A node's function, to call outside a run. It gets a runtime with no context or store."""

    def __init__(self, action: Action) -> None:
        self.name, self.func, self.afunc = action.name, action.function, action.coroutine
        self._parameters = action.parameters

    def invoke(self, input: Any, config: Config | None = None, **given: Any) -> Any:
        """Call it with the state `input`. `given` holds other arguments, such as `runtime`."""
        if self.func is None:
            raise TypeError(f"Node {self.name!r} is async. Use ainvoke().")
        return self.func(input, **self._arguments(config) | given)

    async def ainvoke(self, input: Any, config: Config | None = None, **given: Any) -> Any:
        """The async form of `invoke`."""
        if self.afunc is not None:
            return await self.afunc(input, **self._arguments(config) | given)
        import asyncio

        return await asyncio.to_thread(self.invoke, input, config, **given)

    def _arguments(self, config: Config | None) -> dict[str, Any]:
        # Here, so that building a graph does not load the run loop.
        from forkpoint.graph import config_dict
        from forkpoint.runtime import Runtime

        runtime = Runtime[Any]()
        known = {
            "config": config_dict.merge({"metadata": {}}, config),
            "runtime": runtime,
            "write": runtime.stream_writer,
        }
        return {name: known.get(what) for name, what in self._parameters}


@dataclass(slots=True)
class GraphNode(NodeSpec):
    """A node, with the attributes that LangGraph's builder and its compiled graph give one."""

    input_schema: Any = None
    retry_policy: RetryPolicy | Sequence[RetryPolicy] | None = None
    """As it was given in a builder, and as a tuple in a compiled graph."""

    @property
    def bound(self) -> Any:
        """The runnable or the graph that the node is, or else its `NodeFunction`."""
        if self.action is None:  # START passes the input on.
            return NodeFunction(Action(self.name, lambda input: input, None))
        source = self.action.source
        is_function = source is self.action.function or source is self.action.coroutine
        return NodeFunction(self.action) if is_function else source

    runnable = bound

    @property
    def ends(self) -> Any:
        """Where its Commands may go: the names or, if they have labels, a dict."""
        has_labels = any(self.destinations.values())
        return dict(self.destinations) if has_labels else tuple(self.destinations)

    @property
    def subgraphs(self) -> list[Any]:
        """The compiled graphs that it is, or calls by name."""
        return subgraphs_of(self)

    def invoke(self, input: Any, config: Config | None = None, **given: Any) -> Any:
        """Run this node alone on the state `input`, and return its update. Nothing is stored."""
        return self.bound.invoke(input, config, **given)

    async def ainvoke(self, input: Any, config: Config | None = None, **given: Any) -> Any:
        """The async form of `invoke`."""
        return await self.bound.ainvoke(input, config, **given)
