"""`StateGraph`: collects nodes and edges, checks them, and compiles them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self, TypeVar

from forkpoint.constants import END, START
from forkpoint.engine.blueprint import (
    Action,
    Blueprint,
    Join,
    NodeSpec,
    Router,
    View,
    refuse_sync_timeout,
)
from forkpoint.engine.channels import ROOT, Channel
from forkpoint.graph import callables
from forkpoint.graph.nodes import GraphNode
from forkpoint.graph.schemas import (
    Schema,
    annotation_of,
    input_aliases,
    read_schema,
    shared_channel,
    warn_if_stored,
)
from forkpoint.graph.validation import (
    checked_cache_policy,
    ignore_unknown,
    or_old_name,
    refuse_unsupported,
    retry_policies,
)
from forkpoint.types import All, CachePolicy, Checkpointer, RetryPolicy, TimeoutPolicy

if TYPE_CHECKING:
    from forkpoint.graph.compiled import CompiledStateGraph

__all__ = ["END", "START", "CompiledStateGraph", "StateGraph"]

StateT = TypeVar("StateT")
Timeout = float | timedelta | TimeoutPolicy | None
Retry = RetryPolicy | Sequence[RetryPolicy] | None
PathMap = Mapping[Any, str] | Sequence[str] | None


class ConditionalEdge(NamedTuple):
    """A router, and the node for each of its choices if those are known."""

    path: Any
    ends: Mapping[Hashable, str] | None


class StateGraph(Generic[StateT]):
    """Nodes that read a shared state and return updates to it, and the edges between them.

    Args:
        state_schema: A TypedDict, dataclass or Pydantic model. A key annotated as in
            `Annotated[list, operator.add]` combines its writes with that reducer.
        context_schema: The type of `runtime.context`.
        input_schema: The keys that an input may set. By default, the state's.
        output_schema: The keys that `invoke` returns. By default, the state's.

    Example:
        class State(TypedDict):
            count: int

        builder = StateGraph(State)
        builder.add_node("double", lambda state: {"count": 2 * state["count"]})
        builder.add_edge(START, "double")
        builder.compile().invoke({"count": 3})  # {"count": 6}
    """

    def __init__(
        self,
        state_schema: type[StateT] | Any,
        context_schema: type | None = None,
        *,
        input_schema: Any = None,
        output_schema: Any = None,
        **unsupported: Any,
    ) -> None:
        context_schema = or_old_name(context_schema, "config_schema", unsupported)
        input_schema = or_old_name(input_schema, "input", unsupported)
        output_schema = or_old_name(output_schema, "output", unsupported)
        ignore_unknown("StateGraph()", unsupported, StateGraph.__init__)
        self.state_schema = state_schema
        self.context_schema = context_schema
        self.input_schema = input_schema or state_schema
        self.output_schema = output_schema or state_schema
        self.nodes: dict[str, GraphNode] = {}
        self.compiled = False
        self._edges: dict[tuple[str, str], None] = {}
        self._joins: dict[str, Join] = {}
        self._routers: list[tuple[str, Action, View | None, Mapping[Hashable, str] | None]] = []
        self._schemas: dict[int, Schema] = {}
        self._channels: dict[str, Channel] = {}
        self._defaults = NodeSpec("", None, View(()))
        for schema in (state_schema, self.input_schema, self.output_schema):
            self._view(schema)

    def __class_getitem__(cls, parameters: object) -> Any:
        return cls  # Programs write from one to four type parameters.

    @property
    def edges(self) -> set[tuple[str, str]]:
        """The plain edges, as (source, target)."""
        return set(self._edges)

    @property
    def waiting_edges(self) -> set[tuple[tuple[str, ...], str]]:
        """The edges that wait for several nodes, as (sorted sources, target)."""
        return {(tuple(sorted(join.sources)), join.target) for join in self._joins.values()}

    @property
    def branches(self) -> dict[str, dict[str, ConditionalEdge]]:
        """The conditional edges, by their source and then by their router's name."""
        found: dict[str, dict[str, ConditionalEdge]] = defaultdict(dict)
        for source, router, _, targets in self._routers:
            name = "condition" if router.name == "<lambda>" else router.name
            found[source][name] = ConditionalEdge(router.source, targets)
        return found

    @property
    def channels(self) -> Mapping[str, object]:
        """The state's keys, each with an annotation from `forkpoint.channels` that describes it."""
        return {key: annotation_of(channel) for key, channel in self._channels.items()}

    def validate(self, interrupt: Sequence[str] | None = None) -> Self:
        """Check the graph as `compile` does, and return the builder.

        Args:
            interrupt: Breakpoints, which must name nodes.
        """
        self.compile(interrupt_before=interrupt)
        return self

    def _view(self, source: Any) -> View:
        """Every schema in use adds its keys to the state."""
        if id(source) not in self._schemas:
            schema = read_schema(source)
            for key, channel in schema.channels.items():
                self._channels[key] = shared_channel(key, self._channels.get(key), channel)
            self._schemas[id(source)] = schema
        return self._schemas[id(source)].view

    def _view_of(self, source: Any) -> View | None:
        inferred = None if ROOT in self._channels else callables.input_schema_of(source)
        return inferred and self._view(inferred)

    def add_node(
        self,
        node: str | Any,
        action: Any = None,
        *,
        defer: bool = False,
        metadata: Mapping[str, Any] | None = None,
        input_schema: Any = None,
        retry_policy: Retry = None,
        cache_policy: CachePolicy[Any] | None = None,
        error_handler: Any = None,
        destinations: Mapping[str, str] | Sequence[str] | None = None,
        timeout: Timeout = None,
        **unsupported: Any,
    ) -> Self:
        """Add a node, and return the builder.

        Args:
            node: Its name, or else the action, which then gives its own name.
            action: A function of the state that returns an update or a `Command`; a runnable;
                or a compiled graph.
            defer: Run it only once no other task is pending.
            metadata: Added to the metadata of its config.
            input_schema: The keys that it reads. By default, its first parameter's annotation
                or else the state.
            retry_policy: When to try again. Of several, the first that covers the error applies.
            cache_policy: Lets the graph's `cache` answer for it.
            error_handler: Runs in its place once it has failed for good.
            destinations: The nodes that its Commands go to, for drawings. A dict adds labels.
            timeout: Limits one attempt of an async node: seconds, or a `TimeoutPolicy`.
        """
        retry_policy = or_old_name(retry_policy, "retry", unsupported)
        input_schema = or_old_name(input_schema, "input", unsupported)
        ignore_unknown("add_node()", unsupported, StateGraph.add_node)
        if isinstance(node, str):
            name = _text(node)
        else:
            name, action = callables.name_of(node) or type(node).__name__, node
        if name in self.nodes:
            raise ValueError(f"The graph already has a node {name!r}. Give this one another name.")
        if name in (START, END, "") or ":" in name or "|" in name:
            raise ValueError(
                f"A node cannot be named {name!r}. A name is not empty, is not START or END, and "
                "has no ':' or '|', which separate the parts of a namespace."
            )
        made, schema = callables.make_node_action(name, action), self.state_schema
        view = self._view(input_schema) if input_schema else self._view_of(action)
        if not isinstance(destinations, Mapping):
            destinations = dict.fromkeys(destinations or callables.command_destinations(action))  # type: ignore[assignment]
        self.nodes[name] = GraphNode(
            name,
            made,
            view or self._view(schema),
            order=len(self.nodes) + 1,
            input_schema=input_schema or (view and callables.input_schema_of(action)) or schema,
            retry_policy=retry_policy,
            retry=retry_policies(retry_policy),
            timeout=TimeoutPolicy.coerce(timeout),
            handler=_handler(f"__error_handler__{name}", error_handler),
            cache_policy=checked_cache_policy(cache_policy),
            defer=defer,
            metadata=dict(metadata or {}),
            destinations={_text(to): label for to, label in dict(destinations or {}).items()},  # type: ignore[arg-type]
        )
        return self

    def add_sequence(self, nodes: Sequence[Any]) -> Self:
        """Add nodes with an edge from each to the next, and return the builder.

        Args:
            nodes: Each is an action or a (name, action) pair.
        """
        if not nodes:
            raise ValueError("add_sequence() needs at least one node.")
        for node in nodes:
            self.add_node(*node if isinstance(node, tuple) else (node,))
        for before, after in pairwise(list(self.nodes)[-len(nodes) :]):
            self.add_edge(before, after)
        return self

    def add_edge(self, start_key: str | Sequence[str], end_key: str) -> Self:
        """Add an edge, and return the builder.

        Args:
            start_key: A node or START. Given a list, the edge waits for all of them.
            end_key: The node to run next, or END.
        """
        sources = [start_key] if isinstance(start_key, str) or callable(start_key) else start_key
        sources, target = [_text(source) for source in sources], _text(end_key)
        if END in sources or target == START or not sources:
            raise ValueError(
                f"There cannot be an edge from {start_key!r} to {end_key!r}: an edge needs a "
                "source, nothing follows END, and nothing leads to START."
            )
        if isinstance(start_key, str):
            self._edges[sources[0], target] = None
        else:
            name = f"join:{'+'.join(sources)}:{target}"
            self._joins[name] = Join(name, frozenset(sources), target)
        return self

    def add_conditional_edges(self, source: str, path: Any, path_map: PathMap = None) -> Self:
        """Let a router choose what runs after a node, and return the builder.

        Args:
            source: A node or START.
            path: A function of the state that returns a node, END, a `Send`, or a list of them.
            path_map: Maps what `path` returns to nodes, or lists the nodes that it may return.
        """
        source = _text(source)
        router = callables.make_action(callables.name_of(path) or "router", path)
        if any(start == source and known.source is path for start, known, _, _ in self._routers):
            raise ValueError(f"Node {source!r} already has the router {router.name!r}.")
        choices = callables.literal_routes(path) if path_map is None else path_map
        targets = None
        if choices is not None:
            named = choices if isinstance(choices, Mapping) else {c: c for c in choices}
            targets = {choice: _text(target) for choice, target in named.items()}
        self._routers.append((source, router, self._view_of(path), targets))
        return self

    def set_entry_point(self, key: str) -> Self:
        """Start at the node `key`: the same as `add_edge(START, key)`."""
        return self.add_edge(START, key)

    def set_conditional_entry_point(self, path: Any, path_map: PathMap = None) -> Self:
        """Let a router choose the first node: `add_conditional_edges(START, path, path_map)`."""
        return self.add_conditional_edges(START, path, path_map)

    def set_finish_point(self, key: str) -> Self:
        """End after the node `key`: the same as `add_edge(key, END)`."""
        return self.add_edge(key, END)

    def set_node_defaults(
        self,
        *,
        retry_policy: Retry = None,
        cache_policy: CachePolicy[Any] | None = None,
        error_handler: Any = None,
        timeout: Timeout = None,
        **unsupported: Any,
    ) -> Self:
        """Give settings to every node that does not have its own, and return the builder.

        Error handlers get the retry policy too.

        Args:
            retry_policy: As for `add_node`.
            cache_policy: As for `add_node`.
            error_handler: As for `add_node`.
            timeout: As for `add_node`.
        """
        refuse_unsupported("set_node_defaults()", unsupported)
        old = self._defaults
        old.retry = retry_policies(retry_policy) or old.retry
        old.cache_policy = checked_cache_policy(cache_policy) or old.cache_policy
        old.handler = _handler("__default_error_handler__", error_handler) or old.handler
        old.timeout = TimeoutPolicy.coerce(timeout) or old.timeout
        return self

    def compile(
        self,
        checkpointer: Checkpointer = None,
        *,
        cache: Any = None,
        store: Any = None,
        interrupt_before: All | Sequence[str] | None = None,
        interrupt_after: All | Sequence[str] | None = None,
        debug: bool = False,
        name: str | None = None,
        renamed_nodes: Mapping[str, str] | None = None,
        upgrade_state: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
        record_calls: bool = True,
        store_context: bool | Collection[str] = False,
        **unsupported: Any,
    ) -> CompiledStateGraph:
        """Check the graph and make it runnable.

        Args:
            checkpointer: The saver that keeps its threads. For a subgraph, None uses the
                parent's, True also keeps its state between calls, and False stores nothing.
            cache: A `BaseCache`, for the nodes and tasks that have a `cache_policy`.
            store: Any object, which nodes get as `store`.
            interrupt_before: Nodes to pause before, or "*" for all.
            interrupt_after: Nodes to pause after, or "*" for all.
            debug: Print the state and the updates of each step.
            name: Shown in traces and drawings.
            renamed_nodes: Maps node names in threads that older code wrote to today's.
            upgrade_state: Turns stored values into today's when a run or an update loads them.
            record_calls: Whether model and tool calls are stored, for recorded replay.
            store_context: Store each run's context without its secrets, or only these fields of
                it, so that replays have it.
        """
        from forkpoint.graph.compiled import CompiledStateGraph

        refuse_unsupported("compile()", unsupported)
        self._validate(renamed_nodes or {})
        self.compiled = True
        blueprint = self._blueprint(name, renamed_nodes, upgrade_state)
        warn_if_stored(blueprint)
        return CompiledStateGraph(
            blueprint,
            checkpointer,
            builder=self,
            cache=cache,
            store=store,
            context_schema=self.context_schema,
            interrupt_before=interrupt_before,
            interrupt_after=interrupt_after,
            debug=debug,
            record_calls=record_calls,
            store_context=store_context,
            views=(self._view(self.state_schema), self._view(self.output_schema)),
        )

    def _blueprint(
        self, name: str | None, renamed_nodes: Mapping[str, str] | None, upgrade_state: Any
    ) -> Blueprint:
        from forkpoint.codec import Classes

        schemas = self._schemas.values()
        return Blueprint(
            name=name or "LangGraph",  # Traces and xray drawings of existing programs show it.
            nodes=self._linked_nodes(),
            channels=dict(self._channels),
            input_keys=self._view(self.input_schema).keys,
            output_keys=self._view(self.output_schema).keys,
            state_keys=ROOT if list(self._channels) == [ROOT] else tuple(self._channels),
            classes=Classes([schema.source for schema in schemas]),
            schemas=tuple(schema.source for schema in schemas),
            managed_keys=frozenset(key for s in schemas for key, _ in s.view.managed),
            input_aliases=input_aliases(self.input_schema),
            renamed_nodes=dict(renamed_nodes or {}),
            upgrade_state=upgrade_state,
        )

    def _validate(self, renamed_nodes: Mapping[str, str]) -> None:
        def check(name: str, allowed: str | None, where: str) -> None:
            if name not in self.nodes and name != allowed:
                nodes = ", ".join(map(repr, self.nodes)) or "none yet"
                raise ValueError(
                    f"{where} names {name!r}, which is not a node. The nodes are: {nodes}."
                )

        joins = [(source, join.target) for join in self._joins.values() for source in join.sources]
        for source, target in [*self._edges, *joins]:
            check(source, START, f"The edge to {target!r}")
            check(target, END, f"The edge from {source!r}")
        for source, router, _, targets in self._routers:
            check(source, START, f"The conditional edge with router {router.name!r}")
            for target in (targets or {}).values():
                check(target, END, f"The router {router.name!r} after {source!r}")
        for node in self.nodes.values():
            for target in node.destinations:
                check(target, END, f"A destination of {node.name!r}")
        for old, new in renamed_nodes.items():
            check(new, None, f"renamed_nodes[{old!r}]")
            if old in self.nodes:
                raise ValueError(f"renamed_nodes maps {old!r}, which is still the name of a node.")
        if all(edge[0] != START for edge in [*self._edges, *joins, *self._routers]):
            raise ValueError("The graph has no entry point. Add one with add_edge(START, 'node').")

    def _linked_nodes(self) -> dict[str, NodeSpec]:
        """Copies, so that later changes to the builder leave a compiled graph alone."""
        nodes: dict[str, NodeSpec] = {START: GraphNode(START, None, self._view(self.state_schema))}
        for name, node in self.nodes.items():
            nodes[name] = replace(
                node,
                edges=[],
                joins=[],
                awaited_joins=[],
                routers=[],
                retry=node.retry or self._defaults.retry,
                retry_policy=node.retry or self._defaults.retry or None,
                handler_retry=self._defaults.retry,
                timeout=node.timeout or self._defaults.timeout,
                cache_policy=node.cache_policy or self._defaults.cache_policy,
                handler=node.handler or self._defaults.handler,
            )
            if nodes[name].timeout and node.action and node.action.coroutine is None:
                raise refuse_sync_timeout(name)
        for source, target in self._edges:
            nodes[source].edges.append(target)
        for join in self._joins.values():
            if join.target != END:
                nodes[join.target].awaited_joins.append(join)
            for source in join.sources:
                nodes[source].joins.append(join)
        for source, router, view, targets in self._routers:
            nodes[source].routers.append(
                Router(router, view or nodes[source].view, targets, view is None)
            )
        return nodes


def __getattr__(name: str) -> Any:
    """Import the run loop and the backends on first use, so that building a graph stays light."""
    if name == "RunnableConfig":  # Editors offer LangGraph's module as the place to import it from.
        from forkpoint.interop.langchain.runnable import RunnableConfig

        return RunnableConfig
    if name != "CompiledStateGraph":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from forkpoint.graph.compiled import CompiledStateGraph

    return CompiledStateGraph


def _text(name: Any) -> str:
    if not isinstance(name, str):
        raise TypeError(
            f"Edges join nodes by name, and {callables.name_of(name) or name!r} is not a str."
        )
    return str.__str__(name)  # A str enum member counts as its value.


def _handler(name: str, source: Any) -> Action | None:
    return None if source is None else callables.make_action(name, source)
