"""`attach`: a graph of LangGraph's whose runs each hold their thread."""

from __future__ import annotations

import sys
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping
from contextlib import aclosing
from dataclasses import replace
from typing import Any, ClassVar, TypeVar, Unpack, cast, get_args

from langchain_core.runnables.config import var_child_runnable_config
from langgraph.channels import Topic
from langgraph.errors import GraphInterrupt
from langgraph.pregel import Pregel

from forkpoint.engine.application import RunRequest
from forkpoint.engine.driver.effects import (
    Either,
    Emit,
    Program,
    acomplete,
    aiterate,
    complete,
    iterate,
)
from forkpoint.engine.stored_context import StoreContext, check_store_context
from forkpoint.interop.langgraph.saved import INTERRUPT
from forkpoint.langgraph.graphs import AnyGraph, Definition
from forkpoint.langgraph.runs import OwnedRun
from forkpoint.langgraph.saver import Database, ForkpointSaver
from forkpoint.storage.leases import current_caller
from forkpoint.storage.saver import SaverSettings, thread_key
from forkpoint.types import Durability

G = TypeVar("G", bound=AnyGraph)

END_OF_STREAM: Any = object()
_AS_EVENTS = "_forkpoint_as_events"
"""An option that `astream_events` passes to `astream`, since it holds interrupts back itself."""


def attach(
    graph: G,
    database: ForkpointSaver | Database,
    *,
    durability: Durability = "sync",
    record_calls: bool = True,
    store_context: bool | Collection[str] = False,
    **settings: Unpack[SaverSettings],
) -> G:
    """Return a copy of a LangGraph graph that keeps its threads in forkpoint, one run at a time.

    The copy is a subclass of the graph's own class. Besides what `ForkpointSaver` stores, it
    records the graph's shape, each task's timing, and model and tool calls.

    Args:
        graph: A graph that LangGraph compiled, such as `create_agent(...)` or an @entrypoint.
        database: A SQLite path, a PostgreSQL URL, a `ForkpointSaver` or a forkpoint saver. It
            replaces the graph's own checkpointer.
        durability: For the runs that name none. "sync" commits each step before the next starts.
        record_calls: Store the results of model and tool calls, for recorded replays.
        store_context: Store each run's context without its secrets, or only these fields of it,
            so that replays have it.
        **settings: `encryption_key`, `lease_seconds` and `wait_seconds`, as every saver has them.

    Example:
        agent = attach(create_agent(model, tools), "app.db")
        agent.invoke({"messages": ["hello"]}, {"configurable": {"thread_id": "1"}})
    """
    if not isinstance(graph, Pregel):
        raise TypeError(
            f"attach takes a graph that LangGraph compiled, not a {type(graph).__name__}. Call "
            "compile() first. A forkpoint graph needs only compile(checkpointer=...)."
        )
    if durability not in get_args(Durability):
        raise ValueError(f"There is no durability {durability!r}. Use 'sync', 'async' or 'exit'.")
    if isinstance(database, ForkpointSaver) and settings:
        raise TypeError(f"Give {next(iter(settings))} to the saver that is passed in.")
    saver = (
        database if isinstance(database, ForkpointSaver) else ForkpointSaver(database, **settings)
    )
    plain = without_attachment(graph)
    definition = Definition(plain)
    for each in (plain, *(inner for _, inner in plain.get_subgraphs(recurse=True))):
        _copy_topics(each)
    # On the class, since `with_config` builds its copy by passing every attribute to __init__.
    options = {
        "_definition": definition,
        "_durability": durability,
        "_records_calls": record_calls,
        "_store_context": check_store_context(store_context, graph.context_schema),
    }
    attached = _copy_as(type(type(plain).__name__, (Attached, type(plain)), options), graph)
    attached.checkpointer = saver
    if saver is not database:
        saver._codec = replace(saver._codec, classes=definition.classes)
    return cast(G, attached)


class _CopiedTopic(Topic[Any]):
    """`Topic` extends the very list that it gave to a checkpoint, which may not be saved yet."""

    __slots__ = ()

    def checkpoint(self) -> list[Any]:
        return list(super().checkpoint())

    def from_checkpoint(self, checkpoint: Any) -> Any:
        return super().from_checkpoint(list(checkpoint) if type(checkpoint) is list else checkpoint)


def _copy_topics(graph: Any) -> None:
    """Done in place, since a node may hold a subgraph in any way. Its runs stay the same."""
    for key, channel in getattr(graph, "channels", {}).items():
        if type(channel) is Topic and channel.accumulate:
            graph.channels[key] = _CopiedTopic(channel.typ, accumulate=True)
            graph.channels[key].key = channel.key


def without_attachment(graph: AnyGraph) -> AnyGraph:
    return _copy_as(type(graph._definition.graph), graph) if isinstance(graph, Attached) else graph


def _copy_as(cls: type[Any], graph: AnyGraph) -> AnyGraph:
    twin: AnyGraph = object.__new__(cls)
    vars(twin).update(vars(graph))
    return twin


class Attached:
    """`invoke`, `astream_events` and the rest go through the stream and bulk update methods."""

    _definition: ClassVar[Definition]
    _durability: ClassVar[Durability]
    _records_calls: ClassVar[bool]
    _store_context: ClassVar[StoreContext]

    def stream(self, input: Any, config: Any = None, **options: Any) -> Iterator[Any]:
        return iterate(self._stream(input, config, options))

    def astream(self, input: Any, config: Any = None, **options: Any) -> AsyncIterator[Any]:
        return aiterate(self._stream(input, config, options))

    def astream_events(self, *arguments: Any, **options: Any) -> Any:
        events = cast(Any, super()).astream_events
        if options.get("version", "v2") != "v2":
            return events(*arguments, **options)
        # LangChain drops a chunk that comes after the graph's last callback.
        return _interrupts_last(events(*arguments, **options, **{_AS_EVENTS: True}))

    def bulk_update_state(self, config: Any, supersteps: Any) -> Any:
        return complete(self._update(config, supersteps))

    async def abulk_update_state(self, config: Any, supersteps: Any) -> Any:
        return await acomplete(self._update(config, supersteps))

    def _owned_run(
        self, graph: AnyGraph, input: Any, config: Any, context: Any = None
    ) -> OwnedRun | None:
        """None where it is not ours to hold the thread: in a subgraph, or with another saver."""
        saver = graph.checkpointer
        given = {**_configurable(graph.config), **(config or {}), **_configurable(config)}
        around = config if given.get("thread_id") else var_child_runnable_config.get()
        given = {**_configurable(around), **given}
        is_nested = _is_task_config(around)
        if not isinstance(saver, ForkpointSaver) or is_nested or given.get("thread_id") is None:
            return None
        request, key = (
            RunRequest(input, config, {"context": context}),
            thread_key(given["thread_id"]),
        )
        return OwnedRun(
            saver, self._definition, key, request, self._records_calls, self._store_context
        )

    def _update(self, config: Any, supersteps: Any) -> Program[Any]:
        def update(graph: AnyGraph) -> Program[Any]:
            return (
                yield Either(
                    lambda: graph.bulk_update_state(config, supersteps),
                    lambda: graph.abulk_update_state(config, supersteps),
                )
            )

        graph = without_attachment(cast(AnyGraph, self))
        run = self._owned_run(graph, supersteps, config)
        return (yield from (run.holding(graph, update) if run else update(graph)))

    def _stream(self, input: Any, config: Any, options: dict[str, Any]) -> Program[None]:
        graph, held = without_attachment(cast(AnyGraph, self)), list[Any]()
        holds_back = not options.pop(_AS_EVENTS, False)
        if (run := self._owned_run(graph, input, config, options.get("context"))) is None:
            return (yield from Stream(graph, input, config, options).consume(_emit))
        if options.get("durability") is None and options.get("checkpoint_during") is None:
            options["durability"] = self._durability
        lease, config = run.lease, run.with_handler(config)

        def emit(chunk: Any) -> Program[None]:
            # Whoever sees a question may answer at once, so the thread is freed first.
            if held or (holds_back and _holds_interrupt(chunk)):
                return held.append(chunk)
            lease.suspended = current_caller(), time.monotonic()
            try:
                yield Emit(chunk)
            finally:
                lease.suspended = None
            return lease.check()

        failure = None
        try:
            yield from run.holding(graph, lambda g: Stream(g, input, config, options).consume(emit))
        except Exception as error:
            failure = error
        for chunk in held:
            yield Emit(chunk)
        if failure is not None:
            raise failure
        return None


class Stream:
    """A graph's `stream` or `astream`, whichever the driver calls for."""

    def __init__(
        self, graph: AnyGraph, input: Any, config: Any, options: Mapping[str, Any]
    ) -> None:
        self._graph, self._arguments, self._options = graph, (input, config), options
        self._chunks: Any = None

    def consume(self, take: Callable[[Any], Program[None]]) -> Program[None]:
        try:
            while (chunk := (yield Either(self._next, self._anext))) is not END_OF_STREAM:
                yield from take(chunk)
        except BaseException:
            if self._chunks is not None:
                yield Either(self._close, self._aclose)
            raise

    def _next(self) -> Any:
        self._chunks = self._chunks or self._graph.stream(*self._arguments, **self._options)
        return next(self._chunks, END_OF_STREAM)

    async def _anext(self) -> Any:
        if self._chunks is not None:
            return await anext(self._chunks, END_OF_STREAM)
        # Only `consume` closes it. A loop that shuts down would do so too, at the same time.
        hooks = sys.get_asyncgen_hooks()
        try:
            sys.set_asyncgen_hooks(None, None)
            self._chunks = self._graph.astream(*self._arguments, **self._options)
            first = self._chunks.__anext__()
        finally:
            sys.set_asyncgen_hooks(*hooks)
        try:
            return await first
        except StopAsyncIteration:
            return END_OF_STREAM

    def _close(self) -> None:
        self._chunks.close()

    async def _aclose(self) -> None:
        await self._chunks.aclose()


async def _interrupts_last(events: Any) -> AsyncIterator[Any]:
    """From the first event that shows a question, events wait until the thread is free."""
    held, failure = list[Any](), None
    try:
        async with aclosing(events):
            async for event in events:
                data = event.get("data") if event["event"].startswith("on_chain") else {}
                is_pause = isinstance(data.get("error"), GraphInterrupt)
                if held or is_pause or _holds_interrupt(data.get("chunk")):
                    held.append(event)
                else:
                    yield event
    except Exception as error:
        failure = error
    for event in held:
        yield event
    if failure is not None:
        raise failure


def _emit(chunk: Any) -> Program[None]:
    yield Emit(chunk)


def _configurable(config: Any) -> Mapping[str, Any]:
    return (config or {}).get("configurable") or {}


def _is_task_config(config: Any) -> bool:
    """Whether it is the config that LangGraph gave a node, so that a graph runs as its subgraph."""
    namespace = ((config or {}).get("metadata") or {}).get("langgraph_checkpoint_ns")
    return bool(namespace) and _configurable(config).get("checkpoint_ns") == namespace


def _holds_interrupt(chunk: Any) -> bool:
    """In any stream mode and version. A task's or a debug event has its own "interrupts"."""
    part = chunk[-1] if type(chunk) is tuple else chunk
    for _ in range(3):
        if not isinstance(part, dict):
            break
        if INTERRUPT in part or (part.get("interrupts") and ("ns" in part or "result" in part)):
            return True
        part = part.get("data" if "ns" in part else "payload")
    return False
