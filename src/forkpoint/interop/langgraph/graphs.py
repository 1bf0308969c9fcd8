"""What is known of one graph of a thread: the root graph, or a subgraph across all its calls."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from forkpoint.constants import END, START
from forkpoint.engine.blueprint import Blueprint
from forkpoint.engine.channels import ROOT
from forkpoint.interop.langgraph.channels import JOIN, join_target
from forkpoint.storage.records import digest
from forkpoint.storage.revisions import Chain


class Graph:
    def __init__(self, number: int, app: Blueprint | None) -> None:
        self.number = number
        """Its index in the thread's shapes."""
        self.app = app
        self.entry: str | None = None
        """The node that takes the input: START, or an entrypoint's name."""
        # One chain serves every branch and call. It stores a change to whatever came last,
        # which keeps a single state in memory however the thread has forked.
        self.chains: defaultdict[str, Chain] = defaultdict(Chain)
        self.manifests, self.arguments, self.metadata = Chain(), Chain(), Chain()
        nodes = app.nodes.values() if app else ()
        self.joins = {join.name for node in nodes for join in node.joins}
        self._nodes: dict[str, None] = {}
        self._keys: dict[str, None] = {}
        self._edges: dict[tuple[str, str, str], None] = {}

    def saw_checkpoint(
        self, nodes: Iterable[str], keys: Iterable[str], channels: Iterable[str]
    ) -> None:
        self._nodes.update(dict.fromkeys(nodes))
        self._keys.update(dict.fromkeys(keys))
        self.joins.update(channel for channel in channels if channel.startswith(JOIN))

    def saw_task(self, node: str, targets: Iterable[str], channels: Iterable[str]) -> None:
        # History shows that a way was taken, but not that it always is.
        edges = [(node, target, "route") for target in targets]
        edges += [(node, join_target(c), "join") for c in channels if c.startswith(JOIN)]
        self._edges.update(dict.fromkeys(edges))
        self._nodes.update({target: None for _, target, _ in edges if target != END})

    def shape(self) -> tuple[int, dict[str, Any]]:
        """The fingerprint and the shape: the app's, unless another graph wrote this thread."""
        if self.app and self._nodes.keys() <= self.app.nodes.keys():
            return self.app.fingerprint, self.app.shape
        keys: str | list[str] = [ROOT] if ROOT in self._keys else list(self._keys)
        if self.entry not in (START, None):
            keys = END
        shape = {
            "name": "LangGraph",
            "nodes": list(self._nodes),
            "edges": [[*edge, None] for edge in self._edges],
            "keys": ROOT if keys == [ROOT] else keys,
        }
        return int.from_bytes(digest(json.dumps(shape), 5)), shape
