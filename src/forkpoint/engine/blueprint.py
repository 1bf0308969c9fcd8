"""A compiled graph, as the engine sees it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from forkpoint.codec import Classes
from forkpoint.compat import cached_property
from forkpoint.constants import START
from forkpoint.engine.channels import Channel, Managed, Values, Write
from forkpoint.storage.records import StoredTask, TaskKind, digest
from forkpoint.types import CachePolicy, RetryPolicy, TimeoutPolicy


@dataclass(slots=True)
class Action:
    """A piece of the user's code, in the calling styles that it has."""

    name: str
    function: Callable[..., Any] | None
    coroutine: Callable[..., Awaitable[Any]] | None
    parameters: tuple[tuple[str, str], ...] = ()
    """(parameter name, what to pass for it)."""
    source: Any = None
    """The object that the user gave."""
    is_graph: bool = False


class View(NamedTuple):
    """The part of the state that a node or a router receives, and its type."""

    keys: str | tuple[str, ...]
    managed: tuple[tuple[str, Managed], ...] = ()
    build: Callable[..., Any] | None = None


class Router(NamedTuple):
    action: Action
    view: View
    path_map: Mapping[Hashable, str] | None
    is_unannotated: bool


class Join(NamedTuple):
    name: str
    sources: frozenset[str]
    target: str


@dataclass(slots=True)
class NodeSpec:
    name: str
    action: Action | None
    """None for START, whose result is the input."""
    view: View
    order: int = 0
    edges: list[str] = field(default_factory=list)
    joins: list[Join] = field(default_factory=list)
    awaited_joins: list[Join] = field(default_factory=list)
    routers: list[Router] = field(default_factory=list)
    retry: Sequence[RetryPolicy] = ()
    timeout: TimeoutPolicy | None = None
    handler: Action | None = None
    handler_retry: Sequence[RetryPolicy] = ()
    defer: bool = False
    metadata: Mapping[str, Any] = field(default_factory=dict)
    destinations: Mapping[str, str | None] = field(default_factory=dict)
    """Where its Commands may go, with labels. Only for drawing."""
    to_writes: Callable[[Any], list[Write]] | None = None
    """Set for an entrypoint, whose result is not an update."""
    callees: list[Any] | None = None
    """The compiled graphs and @task functions that it calls, found on first use."""
    cache_policy: CachePolicy[Any] | None = None
    code: bytes = b""
    """The digest of its code in its cache keys, made on first use."""
    task: PendingTask = field(init=False)
    """Its task when an edge leads to it."""
    title: str = field(init=False)
    """How messages name it."""

    def __post_init__(self) -> None:
        self.task, self.title = PendingTask(self.name), f"Node {self.name!r}"


class PendingTask(NamedTuple):
    """A node that is to run. Apart from `argument`, it is plain data."""

    node: str
    kind: int = TaskKind.EDGE
    detail: Any = None
    """A join's name, a Send's timeout, or a held task's error handler and input digest."""
    argument: Any = None

    def stored(self) -> StoredTask:
        return self.node if self.kind == TaskKind.EDGE else [self.node, self.kind, self.detail]


@dataclass(eq=False)
class Blueprint:
    name: str
    nodes: dict[str, NodeSpec]
    channels: dict[str, Channel]
    input_keys: str | tuple[str, ...]
    output_keys: str | tuple[str, ...]
    state_keys: str | tuple[str, ...]
    """What snapshots and streams show."""
    classes: Classes
    schemas: tuple[type, ...] = ()
    managed_keys: frozenset[str] = frozenset()
    input_aliases: Sequence[tuple[str, Sequence[str | int]]] = ()
    """(key, where else an input may hold its value), in order of preference."""
    entry: str = START
    renamed_nodes: Mapping[str, str] = field(default_factory=dict)
    upgrade_state: Callable[[Values], Values] | None = None
    cache_policy: CachePolicy[Any] | None = None
    """An entrypoint's, which is also that of the @task calls without their own."""
    warned_keys: set[Hashable] = field(default_factory=set)
    called: dict[int, Blueprint] = field(default_factory=dict)
    """The subgraphs that it has been seen to call, by fingerprint."""

    @cached_property
    def ephemeral_keys(self) -> tuple[str, ...]:
        return tuple(key for key, channel in self.channels.items() if channel.is_ephemeral)

    @cached_property
    def untracked_keys(self) -> frozenset[str]:
        return frozenset(key for key, channel in self.channels.items() if channel.is_untracked)

    @cached_property
    def untracked_inside(self) -> dict[str, frozenset[str]]:
        """The untracked keys of each node that is a subgraph and has some."""
        return {
            name: keys
            for name, node in self.nodes.items()
            if node.action and node.action.is_graph
            if (keys := node.action.source.blueprint.untracked_keys)
        }

    @cached_property
    def handler_names(self) -> frozenset[str]:
        return frozenset(node.handler.name for node in self.nodes.values() if node.handler)

    @cached_property
    def watches_idleness(self) -> bool:
        return any(node.timeout and node.timeout.idle_timeout for node in self.nodes.values())

    @cached_property
    def shape(self) -> dict[str, Any]:
        """The nodes and edges as plain data, for tools that do not have the code."""
        edges: list[list[Any]] = []
        for node in self.nodes.values():
            edges += [[node.name, target, "edge", None] for target in node.edges]
            edges += [[node.name, join.target, "join", None] for join in node.joins]
            edges += [[node.name, to, "route", label] for to, label in node.destinations.items()]
            for router in node.routers:
                if router.path_map is None:
                    edges.append([node.name, None, "route", None])
                for label, target in (router.path_map or {}).items():
                    edges.append(
                        [node.name, target, "route", None if label == target else str(label)]
                    )
        keys = self.state_keys
        if not isinstance(keys, str):
            keys = tuple(key for key in keys if key not in self.untracked_keys)
        return {"name": self.name, "nodes": list(self.nodes), "edges": edges, "keys": keys}

    @cached_property
    def fingerprint(self) -> int:
        return int.from_bytes(digest(ascii(self.shape), 5))

    def node_names(self) -> str:
        return node_names(self.nodes)


def node_names(nodes: Iterable[str]) -> str:
    """For a message."""
    names = [name for name in nodes if name != START]
    more = f" and {len(names) - 50} more" if len(names) > 50 else ""
    return ", ".join(map(repr, names[:50])) + more


def refuse_sync_timeout(name: str) -> ValueError:
    return ValueError(
        f"{name!r} has a timeout but is a sync function, which cannot be stopped from outside. "
        "Make it async, or remove the timeout."
    )


def task_path(node: str, kind: int, index: int) -> tuple[Any, ...]:
    return ("__pregel_push", index, False) if kind in TaskKind.SENT else ("__pregel_pull", node)


def triggers(node: NodeSpec, task: PendingTask) -> tuple[str, ...]:
    if task.kind in TaskKind.SENT:
        return ("__pregel_push",)
    if task.kind == TaskKind.INPUT:
        return (START,)
    return (f"branch:to:{task.node}", *(join.name for join in node.awaited_joins))


def has_stored_argument(task: PendingTask) -> bool:
    return task.kind in TaskKind.WITH_ARGUMENT and not (
        task.node == START and task.kind == TaskKind.INPUT
    )
