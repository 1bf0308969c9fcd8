"""A graph of our own engine, as the debugger and the workers see it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from copy import copy
from dataclasses import replace
from typing import Any, Self

from forkpoint.engine.application import Application, RunOutcome, RunRequest
from forkpoint.engine.blueprint import Blueprint
from forkpoint.engine.channels import select
from forkpoint.engine.driver.effects import Program
from forkpoint.engine.loop.restore import require_whole_state
from forkpoint.engine.subgraph_discovery import needs_async
from forkpoint.graph.compiled import CompiledStateGraph
from forkpoint.graph.run_setup import run
from forkpoint.storage.reader import Point, ThreadReader
from forkpoint.storage.records import Checkpoint
from forkpoint.storage.saver import BaseCheckpointSaver
from forkpoint.types import StateSnapshot


class NativeApplication(Application):
    def __init__(self, graph: CompiledStateGraph) -> None:
        self._graph = graph
        self.nodes, self.classes = graph.blueprint.nodes, graph.blueprint.classes
        self.renamed_nodes = graph.blueprint.renamed_nodes
        self.interrupt_before = graph.interrupt_before_nodes

    def with_saver(self, saver: BaseCheckpointSaver) -> Self:
        bound = copy(self._graph)
        bound.checkpointer = saver
        return type(self)(bound)

    def stores(self) -> Mapping[str, Any]:
        graphs = [("", self._graph), *self._graph.get_subgraphs(recurse=True)]
        return {name: graph.store for name, graph in graphs if graph.store is not None}

    def run(self, request: RunRequest) -> Program[RunOutcome]:
        return run(self._graph, request)

    def is_async(self) -> bool:
        return needs_async(self._graph.blueprint)

    def check_engine(self, thread_id: str, point: Point) -> None:
        require_whole_state(thread_id, point)

    def inner_nodes(self) -> Collection[str]:
        return {
            name for _, graph in self._graph.get_subgraphs(recurse=True) for name in graph.nodes
        }

    def snapshot(self, reader: ThreadReader, point: Point, is_head: bool) -> StateSnapshot:
        saver = self._graph.checkpointer
        assert isinstance(saver, BaseCheckpointSaver)
        viewer = self._graph._viewer(saver, {"configurable": {"thread_id": reader.thread_id}})
        return viewer.snapshot(point, is_head, subgraphs=False)

    def output(self, values: Any) -> Any:
        blueprint = self._graph.blueprint
        is_bare = isinstance(blueprint.state_keys, str)
        return values if is_bare else select(values, blueprint.output_keys)

    def schema_at(self, reader: ThreadReader, checkpoint: Checkpoint) -> Any:
        found = self._blueprint_at(reader, checkpoint)
        return next(iter(found.schemas), None) if found else None

    def has_reducer(self, reader: ThreadReader, checkpoint: Checkpoint, key: str) -> bool | None:
        found = self._blueprint_at(reader, checkpoint)
        channel = found.channels.get(key) if found else None
        return channel.reducer is not None if channel else None

    def _blueprint_at(self, reader: ThreadReader, checkpoint: Checkpoint) -> Blueprint | None:
        graph = self._graph
        return graph._find_subgraph(reader, checkpoint) if checkpoint.nesting else graph.blueprint

    def stopping_at(self, names: Collection[str]) -> Self:
        return type(self)(_stopping_at(self._graph, names))


def _stopping_at(graph: CompiledStateGraph, names: Collection[str]) -> CompiledStateGraph:
    from forkpoint.engine.pdb_hooks import stopping

    nodes = {}
    for name, node in graph.blueprint.nodes.items():
        action = node.action
        if action is not None and action.is_graph:
            inner = _stopping_at(action.source, action.source.nodes if name in names else names)
            action = replace(action, function=inner.invoke, coroutine=inner.ainvoke, source=inner)
        elif action is not None and name in names:
            function = action.function and stopping(action.function, is_async=False)
            coroutine = action.coroutine and stopping(action.coroutine, is_async=True)
            action = replace(action, function=function, coroutine=coroutine)
        nodes[name] = replace(node, action=action, timeout=None)  # A person needs time to look.
    stops = copy(graph)
    stops.blueprint, stops.step_timeout = replace(graph.blueprint, nodes=nodes), None
    return stops
