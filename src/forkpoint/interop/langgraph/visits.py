"""A checkpoint of LangGraph's while it is converted, and the calls that link it to subgraphs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from forkpoint.codec import Image
from forkpoint.compat import cached_property
from forkpoint.constants import END, START
from forkpoint.engine.blueprint import Blueprint
from forkpoint.engine.calls.recorded_calls import RequestStaging
from forkpoint.engine.channels import ROOT
from forkpoint.interop.langgraph.channels import JOIN, join_target
from forkpoint.interop.langgraph.saved import Saved
from forkpoint.interop.langgraph.task_ids import Roster, WriteSite
from forkpoint.storage.contract import Record
from forkpoint.storage.records import Checkpoint, StoredWrite
from forkpoint.storage.revisions import Chain
from forkpoint.storage.task_log import Entered, Event, Log, StoredQuestion


class Destination(RequestStaging, Protocol):
    """The part of a `Session` that a conversion writes to."""

    answered: int

    def replace(self, record: Record) -> None: ...
    def label(self, metadata: Mapping[str, Image]) -> None: ...
    def stage_checkpoint(self, checkpoint: Checkpoint) -> None: ...
    def stage_log(self, checkpoint: Checkpoint, events: Sequence[Event]) -> int: ...


class GraphInfo:
    """What is known of one graph or subgraph. Without its code, that is what it was seen to do."""

    def __init__(self, number: int, app: Blueprint | None = None) -> None:
        self.number = number
        """Its index in the thread's shapes."""
        self.app = app
        self.entry: str | None = None
        """The node that takes the input: START, or an entrypoint's name."""
        nodes = app.nodes.values() if app else ()
        self.joins = {join.name for node in nodes for join in node.joins}
        self.nodes: dict[str, None] = {}
        self._keys: dict[str, None] = {}
        self._edges: dict[tuple[str, str, str], None] = {}

    @property
    def size(self) -> int:
        """A number that grows whenever the shape changes."""
        return len(self.nodes) + len(self._keys) + len(self._edges)

    def saw_checkpoint(
        self, nodes: Iterable[str], keys: Iterable[str], channels: Iterable[str]
    ) -> None:
        self.nodes.update(dict.fromkeys(nodes))
        self._keys.update(dict.fromkeys(keys))
        self.joins.update([channel for channel in channels if channel.startswith(JOIN)])

    def saw_task(self, node: str, targets: Iterable[str], channels: Iterable[str]) -> None:
        # History shows that a way was taken, but not that it always is.
        edges = [(node, target, "route") for target in targets]
        edges += [(node, join_target(c), "join") for c in channels if c.startswith(JOIN)]
        self._edges.update(dict.fromkeys(edges))
        self.nodes.update({target: None for _, target, _ in edges if target != END})

    def saw_shape(self, shape: Mapping[str, Any]) -> None:
        """Go on from what `shape()` returned earlier."""
        keys = shape["keys"]
        self.saw_checkpoint(shape["nodes"], [keys] if isinstance(keys, str) else keys, ())
        self._edges.update({(source, to, kind): None for source, to, kind, _ in shape["edges"]})

    def shape(self) -> dict[str, Any]:
        keys: str | list[str] = ROOT if ROOT in self._keys else list(self._keys)
        return {
            "name": "LangGraph",
            "nodes": list(self.nodes),
            "edges": [[*edge, None] for edge in self._edges],
            "keys": keys if self.entry in (START, None) else END,
        }


class Chains:
    """The values of one namespace. Each stores a change to whatever came last, on any branch."""

    def __init__(self, state: Mapping[str, Chain]) -> None:
        self.state = defaultdict[str, Chain](Chain, state)
        self.manifests, self.arguments, self.metadata = Chain(), Chain(), Chain()
        self.remainders, self.routes, self.sends = Chain(), Chain(), Chain()


@dataclass(slots=True, eq=False)
class SubgraphVisit:
    caller: Visit | None
    """None until the calling checkpoint is stored, which LangGraph may do later or never."""
    entered: Entered
    latest: Visit | None = None


@dataclass(slots=True, eq=False)
class SiteState:
    """How far a task, an @task call or an error handler has got with its interrupts."""

    task_id: str
    interrupts: Sequence[Image] = ()
    answers: Sequence[Image] = ()
    has_ended: bool = False
    has_failed: bool = False
    is_fresh: bool = False
    """Its interrupts have changed since the log last took them."""


@dataclass(eq=False)
class Visit:
    checkpoint: Checkpoint
    graph: GraphInfo
    call: SubgraphVisit | None
    """None in the root graph."""
    log: Log = field(default_factory=Log)
    calls: dict[str, SubgraphVisit] = field(default_factory=dict)
    """By namespace."""
    links: dict[int, dict[str, int]] = field(default_factory=dict)
    """For each task, where it left the subgraphs that have a memory."""
    numbers: dict[str, set[int]] = field(default_factory=dict)
    """For each task id, the writes that are stored."""
    sites: dict[int, dict[WriteSite, SiteState]] = field(default_factory=dict)
    """By task. Only the sites that have paused or failed."""
    input: Mapping[str, tuple[Image, StoredWrite]] = field(default_factory=dict)
    """START writes these again, and they need not be stored twice."""
    unnamed: Saved | None = None
    """Kept while it is unknown whether START or an @entrypoint takes its input."""
    joins: Mapping[str, tuple[Any, Image]] | None = None
    """The version and value of each join's channel. None until they have been read."""
    has_child: bool = False
    has_stray_pause: bool = False
    """A task paused that the checkpoint does not list, such as that of a Command's goto."""

    @cached_property
    def roster(self) -> Roster:
        return Roster(self.checkpoint, self.graph.joins)

    def append(self, destination: Destination, events: Sequence[Event]) -> None:
        if events:
            self.log.add(destination.stage_log(self.checkpoint, events), events)

    def path(self, site: WriteSite) -> str:
        nesting = self.checkpoint.nesting
        if self.call is None or nesting is None:
            return site.place
        return f"{self.call.entered.path}/{nesting.slot}.{site.task}{site.place}"

    def root(self, task: int) -> tuple[Visit, int]:
        """The outermost checkpoint above this task, and the task there."""
        call = self.call
        return call.caller.root(call.entered.task) if call and call.caller else (self, task)

    def open_questions(self) -> list[StoredQuestion]:
        return [
            question
            for (task, path), question in self.log.open_questions().items()
            for root, root_task in [self.root(task)]
            if (root_task, path) not in root.log.answers
        ]

    def remember(self) -> None:
        """Tell the callers where this subgraph stands, if it has a memory."""
        call, (namespace, tick) = self.call, (self.checkpoint.namespace, self.checkpoint.tick)
        while call and call.caller and ":" not in namespace:
            call.caller.links.setdefault(call.entered.task, {})[namespace] = tick
            call = call.caller.call
