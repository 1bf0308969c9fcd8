"""What a graph that LangGraph compiled tells about itself: its shape, classes and reducers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from langgraph.pregel import Pregel

from forkpoint.codec import Image, Mirror
from forkpoint.compat import cached_property
from forkpoint.constants import START
from forkpoint.langgraph.reading import DeltaHistory
from forkpoint.langgraph.values import LangGraphClasses, ValueCodec
from forkpoint.storage.records import digest

AnyGraph = Pregel[Any, Any, Any, Any]


class Definition:
    """Worked out once for a graph, and shared by its runs."""

    def __init__(self, graph: AnyGraph) -> None:
        self.graph = graph
        self.entry = next((n for n, node in graph.nodes.items() if START in node.triggers), None)
        self._builder = getattr(graph, "builder", None)
        self.state_schema = getattr(self._builder, "state_schema", None)

    @cached_property
    def subgraphs(self) -> dict[str, Definition]:
        """By namespace without task ids. It lacks a graph that a tool calls."""
        found = self.graph.get_subgraphs(recurse=True)
        return {name: Definition(graph) for name, graph in found if isinstance(graph, Pregel)}

    def at(self, name: str) -> Definition | None:
        return self.subgraphs.get(name) if name else self

    @cached_property
    def has_subgraph_memory(self) -> bool:
        return any(inner.graph.checkpointer is True for inner in self.subgraphs.values())

    @cached_property
    def cached_nodes(self) -> frozenset[str]:
        """The nodes that a cache may answer for, in this graph and its subgraphs."""
        graphs = (own.graph for own in (self, *self.subgraphs.values()))
        return frozenset(
            name
            for graph in graphs
            for name, node in graph.nodes.items()
            if graph.cache is not None and name != START
            if node.cache_policy or graph.cache_policy
        )

    @cached_property
    def schemas(self) -> list[Any]:
        builders = (graph._builder for graph in (self, *self.subgraphs.values()))
        return [schema for builder in builders for schema in getattr(builder, "schemas", ())]

    @cached_property
    def functions(self) -> list[Any]:
        """What the nodes run, in this graph and its subgraphs."""
        graphs = (self, *self.subgraphs.values())
        actions = [node.bound for own in graphs for node in own.graph.nodes.values()]
        return [
            getattr(a, "afunc" if getattr(a, "func", None) is None else "func", a) for a in actions
        ]

    @cached_property
    def classes(self) -> LangGraphClasses:
        return LangGraphClasses(self.schemas)

    @cached_property
    def shape(self) -> dict[str, Any]:
        keys = self.graph.stream_channels_asis
        return {
            "name": self.graph.get_name(),
            "nodes": list(self.graph.nodes),
            "edges": list(self._edges()),
            "keys": keys if isinstance(keys, str) else list(keys),
        }

    @cached_property
    def fingerprint(self) -> int:
        return int.from_bytes(digest(ascii(self.shape), 5))

    def _edges(self) -> Iterator[list[Any]]:
        if (builder := self._builder) is None:
            return
        yield from ([source, target, "edge", None] for source, target in sorted(builder.edges))
        for sources, target in sorted(builder.waiting_edges):
            yield from ([source, target, "join", None] for source in sources)
        for source, node in builder.nodes.items():
            labels = node.ends if isinstance(node.ends, dict) else dict.fromkeys(node.ends or ())
            yield from ([source, target, "route", label] for target, label in labels.items())
        for source, routers in builder.branches.items():
            for router in routers.values():
                for label, target in (router.ends or {None: None}).items():
                    yield [source, target, "route", None if label == target else str(label)]

    def delta_value(self, key: str, history: DeltaHistory, codec: ValueCodec) -> DeltaValue | None:
        """None if this graph has no such DeltaChannel."""
        spec: Any = self.graph.channels.get(key)
        if not hasattr(spec, "replay_writes"):
            return None
        mirror = Mirror(f"state[{key!r}]")
        seed = codec.thaw(history.seed.channels[key], mirror) if history.seed else spec.checkpoint()
        value = DeltaValue(spec.from_checkpoint(seed), mirror, codec)
        value.advance(history.writes)
        return value


class DeltaValue:
    """A DeltaChannel key's whole value, made as LangGraph makes it when it loads a checkpoint."""

    def __init__(self, channel: Any, mirror: Mirror, codec: ValueCodec) -> None:
        self._channel, self._mirror, self._codec = channel, mirror, codec

    def advance(self, writes: list[tuple[str, str, Image]]) -> None:
        self._channel.replay_writes([(*write[:2], self._codec.thaw(write[2])) for write in writes])

    def image(self) -> Image:
        return self._mirror.capture(self._channel.get())
