"""A graph of LangGraph's engine, as the debugger and the workers see it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from copy import copy
from dataclasses import replace
from functools import partial
from inspect import iscoroutinefunction
from queue import SimpleQueue
from threading import Thread
from typing import Any, Self, cast

from langgraph import types as theirs
from langgraph.channels import AnyValue, EphemeralValue, LastValue
from langgraph.pregel import Pregel

from forkpoint.codec import Image
from forkpoint.constants import START
from forkpoint.engine.application import Application, RunOutcome, RunRequest
from forkpoint.engine.channels import select
from forkpoint.engine.driver.effects import Program, Settle, UseStore
from forkpoint.engine.output.streams import Chunk
from forkpoint.engine.subgraph_discovery import without_task_ids
from forkpoint.errors import GraphDrained
from forkpoint.interop.langgraph.remainder import ran_async
from forkpoint.interop.langgraph.saved import INTERRUPT
from forkpoint.langgraph.answers import without_repeats
from forkpoint.langgraph.attached import Attached, Stream, without_attachment
from forkpoint.langgraph.graphs import AnyGraph, Definition
from forkpoint.langgraph.reading import delta_histories, require_readable
from forkpoint.langgraph.runs import DRAINED, OwnedRun
from forkpoint.langgraph.saver import ForkpointSaver
from forkpoint.langgraph.values import ValueCodec
from forkpoint.storage.reader import Point, ThreadReader
from forkpoint.storage.records import Checkpoint
from forkpoint.storage.saver import BaseCheckpointSaver, thread_key
from forkpoint.storage.session import Session
from forkpoint.types import Command, Interrupt, Overwrite, Send, StateSnapshot


class LangGraphApplication(Application):
    def __init__(self, graph: AnyGraph) -> None:
        self._records_calls = graph._records_calls if isinstance(graph, Attached) else True
        self._store_context = graph._store_context if isinstance(graph, Attached) else False
        self._graph = without_attachment(graph)
        self.definition = Definition(self._graph)
        self.nodes, self.classes = graph.nodes, self.definition.classes
        self.interrupt_before = graph.interrupt_before_nodes

    @property
    def _saver(self) -> ForkpointSaver:
        return cast(ForkpointSaver, self._graph.checkpointer)

    def _codec(self) -> ValueCodec:
        if isinstance(saver := self._graph.checkpointer, ForkpointSaver):
            return replace(saver._codec, classes=self.classes)
        return ValueCodec(ForkpointSaver.serde, False, self.classes)

    def with_saver(self, saver: BaseCheckpointSaver) -> Self:
        bound = copy(self)
        bound._graph = copy(self._graph)
        bound._graph.checkpointer = ForkpointSaver(saver)._with(self._codec())
        return bound

    def stores(self) -> Mapping[str, Any]:
        return {} if self._graph.store is None else {"": self._graph.store}  # Subgraphs use it too.

    def run(self, request: RunRequest) -> Program[RunOutcome]:
        callers_guard = request.guard

        def guard(session: Session) -> None:
            if callers_guard is not None:
                callers_guard(session)
            run.request = replace(request, input=without_repeats(session, request.input))

        request = replace(request, input=_for_langgraph(request.input), guard=guard)
        config, listener = dict(request.config or {}), request.listener
        key = thread_key(config["configurable"]["thread_id"])
        run = OwnedRun(
            self._saver, self.definition, key, request, self._records_calls, self._store_context
        )
        options = {
            "durability": "sync",
            **{name: value for name, value in request.arguments.items() if value is not None},
            "stream_mode": list({"values", *(listener.modes if listener else ())}),
            "subgraphs": True,
            "output_keys": self._graph.output_channels,
        }
        values: list[Any] = [None]

        def take(chunk: Any) -> Program[None]:
            namespace, mode, data = chunk
            if mode == "values" and not namespace and not _is_bare_pause(data):
                values[0] = (
                    {k: v for k, v in data.items() if k != INTERRUPT}
                    if type(data) is dict
                    else data
                )
            if listener and mode in listener.modes and (listener.subgraphs or not namespace):
                listener.put(Chunk(namespace, mode, data))
            yield from ()

        def body(graph: AnyGraph) -> Program[None]:
            is_async = self.is_async() or (
                yield UseStore(self._saver.storage, lambda: _tip_ran_async(run.session))
            )
            kind = Stream if is_async else _ThreadStream
            if request.branch and request.input is None and self.definition.has_subgraph_memory:
                start = yield UseStore(self._saver.storage, lambda: _unstarted_tip(run.session))
                config["configurable"] = {**config["configurable"], "checkpoint_id": start}
            yield from kind(graph, run.request.input, run.with_handler(config), options).consume(
                take
            )

        error: BaseException | None = None
        try:
            yield from run.holding(self._graph, body)
        except Exception as raised:
            if run.ending is None or run.session.has_failed:
                raise
            is_drain = isinstance(raised, DRAINED)
            error = GraphDrained(getattr(raised, "reason", "shutdown")) if is_drain else raised
        return (yield from self._outcome(run, values[0], error))

    def _outcome(
        self, run: OwnedRun, values: Any, error: BaseException | None
    ) -> Program[RunOutcome]:
        if run.ending is None or run.tip is None:
            return RunOutcome("done", values, (), "")
        point = Point(run.tip.checkpoint, run.tip.log)
        questions = yield UseStore(
            self._saver.storage, lambda: self._questions(run.session.reader(), point)
        )
        status = "paused" if run.ending.status == "running" else run.ending.status
        return RunOutcome(status, values, questions, point.checkpoint.id, error)

    def _questions(self, reader: ThreadReader, point: Point) -> tuple[Interrupt, ...]:
        found, codec = list(point.log.open_questions().values()), self._codec()
        reader.values.fetch([value for q in found for value in (q.value, q.schema)])
        image = reader.values.image
        return tuple(
            Interrupt(codec.thaw(image(q.value)), q.id, codec.thaw(q.schema and image(q.schema)))
            for q in found
        )

    def is_async(self) -> bool:
        """Async middleware does not show. `ran_async` covers it once a thread has run."""
        return any(getattr(part, "func", True) is None for part in _runnables(self.definition))

    def ran_async(self, reader: ThreadReader, checkpoint: Checkpoint) -> bool:
        return ran_async(reader, checkpoint)

    def check_engine(self, thread_id: str, point: Point) -> None:
        require_readable(thread_id, point)

    def computed_state(self, reader: ThreadReader, checkpoint: Checkpoint) -> dict[str, Image]:
        known = self.definition.at(without_task_ids(checkpoint.namespace))
        if known is None or not checkpoint.delta_keys:
            return {}
        point = reader.linked(checkpoint.namespace, checkpoint.tick)
        histories = delta_histories(reader, point, checkpoint.delta_keys)
        values = {
            k: known.delta_value(k, history, self._codec()) for k, history in histories.items()
        }
        return {key: value.image() for key, value in values.items() if value is not None}

    def inner_nodes(self) -> Collection[str]:
        return {name for inner in self.definition.subgraphs.values() for name in inner.graph.nodes}

    def snapshot(self, reader: ThreadReader, point: Point, is_head: bool) -> StateSnapshot:
        id = None if is_head else point.checkpoint.id
        found = self._graph.get_state(
            {"configurable": {"thread_id": reader.thread_id, "checkpoint_id": id}}
        )
        fields: Any = {name: getattr(found, name) for name in StateSnapshot._fields}
        return StateSnapshot(**fields)._replace(interrupts=self._questions(reader, point))

    def output(self, values: Any) -> Any:
        keys = self._graph.output_channels
        return values if isinstance(self._graph.stream_channels_asis, str) else select(values, keys)

    def schema_at(self, reader: ThreadReader, checkpoint: Checkpoint) -> Any:
        known = self.definition.at(without_task_ids(checkpoint.namespace))
        return known and known.state_schema

    def has_reducer(self, reader: ThreadReader, checkpoint: Checkpoint, key: str) -> bool | None:
        known = self.definition.at(without_task_ids(checkpoint.namespace))
        channel = known.graph.channels.get(key) if known else None
        replaces = isinstance(channel, LastValue | AnyValue | EphemeralValue)
        return None if channel is None else not replaces

    def stopping_at(self, names: Collection[str]) -> Self:
        stops = copy(self)
        stops._graph = _stopping_at(self._graph, names)
        return stops


class _ThreadStream(Stream):
    """Runs the sync `stream` for an async caller, since sync middleware refuses `astream`."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._wanted: SimpleQueue[Future[Any] | None] = SimpleQueue()
        self._last: Future[Any] = Future()
        self._closed: Future[None] = Future()
        self._thread = Thread(target=copy_context().run, args=[self._serve], daemon=True)

    def consume(self, take: Callable[[Any], Program[None]]) -> Program[None]:
        try:
            yield from super().consume(take)
        finally:
            self._wanted.put(None)

    def _serve(self) -> None:
        try:
            while (future := self._wanted.get()) is not None:
                try:
                    future.set_result(self._next())
                except BaseException as error:
                    future.set_exception(error)
            # The error that ends the run is already on its way to the caller.
            with suppress(Exception):
                self._close()
        finally:
            self._closed.set_result(None)

    async def _anext(self) -> Any:
        if self._thread.ident is None:
            self._thread.start()
        self._last = Future()
        self._last.set_running_or_notify_cancel()
        self._wanted.put(self._last)
        return await asyncio.wrap_future(self._last)

    async def _aclose(self) -> None:
        """A sync node cannot be stopped. It is left behind, and its run can write nothing more."""
        self._wanted.put(None)
        if self._last.done():
            await Settle(self._closed).arun()


def _tip_ran_async(session: Session) -> bool:
    reader = session.reader()
    tip = reader.at("", session.tip)
    return tip is not None and ran_async(reader, tip.checkpoint)


def _unstarted_tip(session: Session) -> str | None:
    """The id of the checkpoint to go on from, unless some of its step has been done.

    Unless LangGraph is told the id, it takes a subgraph's memory for the call in progress, and so
    skips the subgraph.
    """
    checkpoint, log = session.reader().linked("", session.tip)
    return None if log.calls() or log.finished or log.answers else checkpoint.id


def _is_bare_pause(values: Any) -> bool:
    return type(values) is dict and list(values) == [INTERRUPT]


def _for_langgraph(value: Any) -> Any:
    """An input, with forkpoint's value types turned into LangGraph's."""
    if isinstance(value, Command):
        parts = {name: _for_langgraph(getattr(value, name)) for name in ("update", "goto")}
        return theirs.Command(graph=value.graph, resume=value.resume, **parts)
    if isinstance(value, Send):
        return theirs.Send(value.node, value.arg)
    if isinstance(value, Overwrite):
        return theirs.Overwrite(value.value)
    if type(value) is dict:
        return {k: _for_langgraph(v) if isinstance(v, Overwrite) else v for k, v in value.items()}
    is_routes = type(value) in (list, tuple) and any(isinstance(item, Send) for item in value)
    return list(map(_for_langgraph, value)) if is_routes else value


def _runnables(definition: Definition) -> Iterator[Any]:
    """The nodes, routers and tools. One that can only be awaited has None as its `func`."""
    for graph in (inner.graph for inner in (definition, *definition.subgraphs.values())):
        for node in graph.nodes.values():
            yield node.bound
            yield from getattr(node.bound, "tools_by_name", {}).values()
        for routers in getattr(getattr(graph, "builder", None), "branches", {}).values():
            yield from (router.path for router in routers.values())


def _stopping_at(graph: AnyGraph, names: Collection[str]) -> AnyGraph:
    from forkpoint.engine.pdb_hooks import stopping

    stops = copy(graph)
    stops.nodes, stops.step_timeout = dict(graph.nodes), None  # A person needs time to look.
    for name, node in graph.nodes.items():
        bound: Any = copy(node.bound)
        if isinstance(bound, Pregel):
            bound = _stopping_at(bound, bound.nodes.keys() - {START} if name in names else names)
        elif name in names and name != START and hasattr(bound, "afunc"):
            if bound.func is not None:
                bound.func = stopping(bound.func, is_async=False)
            if not isinstance(bound.afunc, partial) and iscoroutinefunction(bound.afunc):
                bound.afunc = stopping(bound.afunc, is_async=True)
            elif isinstance(bound.afunc, partial):  # It runs the sync function on a thread.
                bound.afunc = partial(bound.afunc.func, *bound.afunc.args[:-1], bound.func)
        else:
            continue
        stops.nodes[name] = node.copy({"bound": bound})
    return stops
