"""From the arguments of invoke or stream to a run of the engine, and back to what callers get."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import is_dataclass, replace
from functools import cache, partial
from typing import Any, Self, cast, get_args

from forkpoint.constants import INTERRUPT, START
from forkpoint.engine.application import RunArguments, RunOutcome, RunRequest
from forkpoint.engine.blueprint import Blueprint, View
from forkpoint.engine.calls.isolation import check_own_thread, trial_overlay
from forkpoint.engine.calls.recorded_calls import CallSite, current_site, note_graph
from forkpoint.engine.driver.effects import Program
from forkpoint.engine.frame import (
    DEFAULT_RECURSION_LIMIT,
    Frame,
    Observer,
    Options,
    RunContext,
    Scope,
)
from forkpoint.engine.langgraph_values import native
from forkpoint.engine.loop.run import run_graph
from forkpoint.engine.output.streams import Chunk, Sink, Streams
from forkpoint.engine.stored_context import StoreContext, check_store_context, stored_context
from forkpoint.engine.subgraph_discovery import calls_tasks, subgraphs_of
from forkpoint.graph import config_dict
from forkpoint.graph.config_dict import Config
from forkpoint.graph.validation import breakpoints, checked_cache, ignore_unknown, or_old_name
from forkpoint.interop.langchain.hooks import before_call
from forkpoint.runtime import RunControl
from forkpoint.storage.records import CONTEXT_KEY
from forkpoint.storage.saver import BaseCheckpointSaver, unwrapped
from forkpoint.types import All, CachePolicy, Checkpointer, Durability, GraphOutput, StreamMode

_CALLBACK_MODES = frozenset({"messages", "tools"})
_IN_METADATA = ("checkpoint_id", "checkpoint_ns", "task_id", "run_id", "assistant_id", "graph_id")
"""Keys of `configurable` that nodes, tracers and the `messages` stream see as metadata too."""
_TRACING_SWITCHES = ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING_V2")


class GraphSettings:
    """What a graph was compiled with. Programs may change these between runs."""

    def __init__(
        self,
        blueprint: Blueprint,
        checkpointer: Checkpointer,
        *,
        builder: Any = None,
        cache: Any = None,
        store: Any = None,
        context_schema: Any = None,
        interrupt_before: All | Sequence[str] | None = None,
        interrupt_after: All | Sequence[str] | None = None,
        debug: bool = False,
        record_calls: bool = True,
        store_context: StoreContext = False,
        views: tuple[View, View] | None = None,
    ) -> None:
        checkpointer = checked_saver(checkpointer)
        breakpoints(blueprint, "interrupt_before", interrupt_before)
        breakpoints(blueprint, "interrupt_after", interrupt_after)
        self.blueprint = blueprint
        self.views = views
        self.name = blueprint.name
        self.builder = builder
        self.checkpointer = checkpointer
        self.cache = checked_cache(cache)
        self.store = store
        self.context_schema = context_schema
        self.interrupt_before_nodes = interrupt_before or []
        self.interrupt_after_nodes = interrupt_after or []
        self.debug = debug
        self.record_calls = record_calls
        self.store_context = check_store_context(store_context, context_schema)
        self.config: Config = {}
        self.stream_mode: StreamMode = "updates"
        self.step_timeout: float | None = None

    @property
    def cache_policy(self) -> CachePolicy[Any] | None:
        """An entrypoint's policy. The nodes of a `StateGraph` each have their own."""
        return self.blueprint.cache_policy

    def get_subgraphs(
        self, *, namespace: str | None = None, recurse: bool = False
    ) -> Iterator[tuple[str, Self]]:
        """The compiled graphs that nodes are, or call by name, each with its node's name.

        Args:
            namespace: Give only the one at this path of node names, joined by "|".
            recurse: Give their subgraphs too.
        """
        for name, node in self.blueprint.nodes.items():
            for graph in [g for g in subgraphs_of(node) if g.blueprint is not self.blueprint][:1]:
                inner = graph.get_subgraphs(recurse=True) if recurse else ()
                found = [(name, graph), *((f"{name}|{path}", g) for path, g in inner)]
                yield from (pair for pair in found if namespace in (None, pair[0]))


def checked_saver(checkpointer: Checkpointer) -> Checkpointer:
    checkpointer = unwrapped(checkpointer)
    if not isinstance(checkpointer, BaseCheckpointSaver | bool | None):
        kind = type(checkpointer)
        raise TypeError(
            "checkpointer is a saver from forkpoint.checkpoint, None, True or False, "
            f"not {kind.__module__}.{kind.__name__}."
        )
    return checkpointer


def run(graph: GraphSettings, request: RunRequest) -> Program[RunOutcome]:
    """The entry point of our engine."""
    if "checkpoint_during" in request.arguments:
        request = replace(request, arguments=_with_durability(request.arguments))
    arguments = request.arguments
    if unknown := arguments.keys() - RunArguments.__annotations__.keys():
        ignore_unknown("A run", {name: arguments.get(name) for name in unknown}, RunArguments)
    _choice("version", arguments.get("version", "v1"), ("v1", "v2"))
    config, around, caller = config_dict.resolve(graph.config, request.config, graph.checkpointer)
    shared = caller.frame.run if caller else _new_run(graph, config, request, around)
    if caller is None and shared.saver is not None:
        check_own_thread(current_site(), shared.saver.store, shared.thread_id)
    note_graph(has_own_thread=caller is None and shared.saver is not None)
    frame = Frame(graph.blueprint, shared, _options(graph, config, request, around, caller), caller)
    if caller is not None:
        caller.frame.blueprint.called[graph.blueprint.fingerprint] = graph.blueprint
    frame.streams = _streams(graph, frame, request)
    frame.observers = _observers(frame, config)
    for key in ("run_name", "run_id", "callbacks"):
        config.pop(key, None)
    return (yield from run_graph(frame, native(request.input)))


def _with_durability(given: RunArguments) -> RunArguments:
    """Translate the old argument `checkpoint_during`."""
    arguments: dict[str, Any] = dict(given)
    if arguments["checkpoint_during"] is None:
        del arguments["checkpoint_during"]
        return cast(RunArguments, arguments)
    if arguments.get("durability") is not None:
        raise ValueError("Cannot use both `checkpoint_during` and `durability`. Keep the latter.")
    every_step = or_old_name(None, "checkpoint_during", arguments)
    return cast(RunArguments, {**arguments, "durability": "async" if every_step else "exit"})


def _observers(frame: Frame, config: dict[str, Any]) -> list[Observer]:
    """Each library is left alone until the program has loaded it or asks for it."""
    observers: list[Observer] = []
    if "opentelemetry.trace" in sys.modules:
        from forkpoint.interop import opentelemetry

        observers += [opentelemetry.SpanObserver()] if opentelemetry.has_provider() else []
    own = frame.streams.own
    sink = own if own is not None and own.modes & _CALLBACK_MODES else None
    is_loaded = "langchain_core.callbacks.manager" in sys.modules
    if sink or config.get("callbacks") or is_loaded or _tracing_is_on():
        from forkpoint.interop.langchain.callbacks import trace_for

        observers += filter(None, [trace_for(frame, config, sink)])
    return observers


@cache
def _tracing_is_on() -> bool:
    """Read once, as LangSmith's own client does."""
    return any(os.environ.get(name, "").lower() == "true" for name in _TRACING_SWITCHES)


def _new_run(
    graph: GraphSettings, config: dict[str, Any], request: RunRequest, around: Scope | None
) -> RunContext:
    arguments = request.arguments
    durability = _choice("durability", arguments.get("durability") or "sync", get_args(Durability))
    saver = graph.checkpointer
    if around is not None and saver in (None, True):
        saver = around.frame.run.saver
    if saver is True:
        raise RuntimeError("checkpointer=True is for subgraphs. Give a root graph a saver.")
    if not isinstance(saver, BaseCheckpointSaver):
        return RunContext(request, None, config["configurable"].get("thread_id"))
    thread_id, start = config_dict.thread_id_of(config), config_dict.position_of(config)
    return RunContext(request, saver, thread_id, durability, start)


def _options(
    graph: GraphSettings,
    config: dict[str, Any],
    request: RunRequest,
    around: Scope | None,
    caller: Scope | None,
) -> Options:
    arguments = request.arguments
    blueprint, above = graph.blueprint, around and around.frame.options
    shown = blueprint.state_keys if request.is_streamed else blueprint.output_keys
    keys = arguments.get("output_keys") or shown
    if arguments.get("output_keys"):
        for key in [keys] if isinstance(keys, str) else keys:
            _choice("output_keys", key, tuple(blueprint.channels))
    context, schema = arguments.get("context"), graph.context_schema
    if isinstance(context, dict) and (is_dataclass(schema) or hasattr(schema, "model_fields")):
        context = schema(**context)
    metadata, kept = config_dict.stored_metadata(config), request.stored_context
    if kept is None and context is not None and (above or graph.checkpointer):
        kept = stored_context(context, graph.store_context)
    if kept is not None and caller is None:
        metadata[CONTEXT_KEY] = kept.image()
    if (thread_id := config["configurable"].get("thread_id")) is not None:
        config["metadata"] = {**config.get("metadata", {}), "thread_id": thread_id}
    if ids := {key: id for key in _IN_METADATA if (id := config["configurable"].get(key))}:
        config["metadata"] = ids | config.get("metadata", {})
    if above and around:
        config.setdefault("metadata", {})["checkpoint_ns"] = around.namespace
    if run_id := config.get("run_id"):
        config["configurable"]["__run_id"] = run_id
    before = arguments.get("interrupt_before") or graph.interrupt_before_nodes
    after = arguments.get("interrupt_after") or graph.interrupt_after_nodes
    store = above.store if above and graph.store is None else graph.store
    return Options(
        config=config,
        output_keys=keys if isinstance(keys, str) else tuple(keys),
        metadata=metadata,
        context=above.context if context is None and above else context,
        context_digest=kept.digest if kept else above.context_digest if above else b"",
        cache=None if graph.cache is None or _is_trial(request, around) else graph.cache,
        store=store,
        task_store=None if store is None else _task_store,
        control=arguments.get("control") or (above.control if above else RunControl()),
        recursion_limit=config_dict.positive(config, "recursion_limit") or DEFAULT_RECURSION_LIMIT,
        max_concurrency=config_dict.positive(config, "max_concurrency"),
        step_timeout=graph.step_timeout,
        interrupt_before=breakpoints(blueprint, "interrupt_before", before) if before else (),
        interrupt_after=breakpoints(blueprint, "interrupt_after", after) if after else (),
        records_calls=graph.record_calls and (not caller or caller.frame.options.records_calls),
        remembers=caller is not None and graph.checkpointer is True,
        is_stateless=caller is not None and graph.checkpointer is False,
        before_call=before_call,
    )


def _task_store(store: Any, site: CallSite | None) -> Any:
    from forkpoint.store.recording import for_task

    return for_task(store, site)


def _is_trial(request: RunRequest, around: Scope | None) -> bool:
    """A cache would hide a change from a trial, and hand the trial's results to real runs."""
    site = around.call_site() if around else current_site()
    return bool(request.tape and request.tape.overlay) or trial_overlay(site) is not None


def _streams(graph: GraphSettings, frame: Frame, request: RunRequest) -> Streams:
    arguments = request.arguments
    caller, subgraphs = frame.caller, arguments.get("subgraphs", False)
    sinks = [sink for sink in caller.frame.streams.sinks if sink.subgraphs] if caller else []
    debug = graph.debug if (debug := arguments.get("debug")) is None else debug
    if printed := _modes(("values", "updates") if debug else arguments.get("print_mode", ())):
        sinks.append(Sink(printed, subgraphs, _print))
    sinks += filter(None, [request.listener])
    if not request.is_streamed:
        return Streams(sinks) if sinks else frame.streams
    mode = arguments.get("stream_mode") or ("values" if caller else graph.stream_mode)
    own = Sink(_modes(mode), subgraphs)
    if arguments.get("version") == "v2":
        present = partial(_as_v2, graph, frame)
    else:
        present = partial(_as_v1, subgraphs, not isinstance(mode, str))
    streams = Streams([*sinks, own], own, present)
    is_live = bool(own.modes & {"custom", *_CALLBACK_MODES})
    streams.live = subgraphs or is_live or _streams_calls(graph)
    return streams


def _streams_calls(graph: GraphSettings) -> bool:
    """Whether @task results may come as chunks. No task exists until forkpoint.func is imported."""
    blueprint = graph.blueprint
    return "forkpoint.func" in sys.modules and (blueprint.entry != START or calls_tasks(blueprint))


def _modes(given: str | Sequence[str]) -> list[str]:
    modes = [given] if isinstance(given, str) else given
    return [_choice("A stream mode", mode, get_args(StreamMode)) for mode in modes]


def _choice(what: str, value: Any, choices: Sequence[Any]) -> Any:
    if value not in choices:
        raise ValueError(f"{what} is one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def _print(chunk: Chunk) -> None:
    where = f"[graph={chunk.namespace}]" if chunk.namespace else ""
    print(f"[{chunk.mode}]{where} {chunk.data!r}")


def _as_v1(subgraphs: bool, several_modes: bool, chunk: Chunk) -> Any:
    if subgraphs:
        return tuple(chunk) if several_modes else (chunk.namespace, chunk.data)
    return (chunk.mode, chunk.data) if several_modes else chunk.data


def _as_v2(graph: GraphSettings, frame: Frame, chunk: Chunk) -> dict[str, Any]:
    part = {"type": chunk.mode, "ns": chunk.namespace, "data": chunk.data}
    is_own = "|".join(chunk.namespace) == frame.nesting.namespace
    if chunk.mode == "values":
        data = chunk.data.copy() if type(chunk.data) is dict else chunk.data
        interrupts = data.pop(INTERRUPT, ()) if type(data) is dict else ()
        part.update(data=_typed(graph, 0, data) if is_own else data, interrupts=interrupts)
    elif chunk.mode == "checkpoints" and is_own:
        part["data"] = {**chunk.data, "values": _typed(graph, 0, chunk.data["values"])}
    return part


def _typed(graph: GraphSettings, which: int, values: Any) -> Any:
    """Values as an instance of the state's or the output's class, if they make a whole one."""
    view = graph.views[which] if graph.views else None
    if view is None or view.build is None or not isinstance(values, dict):
        return values
    try:
        return view.build(**{key: values[key] for key in view.keys if key in values})
    except (TypeError, ValueError):
        if which:
            raise
        return values  # A state is often incomplete before its first step.


def present_output(graph: GraphSettings, output: RunOutcome, arguments: RunArguments) -> Any:
    value, interrupts = output.value, output.interrupts
    if arguments.get("version") == "v2":
        return GraphOutput(
            value if arguments.get("output_keys") else _typed(graph, 1, value), interrupts
        )
    if not interrupts:
        return value
    return {**(value if isinstance(value, dict) else {}), INTERRUPT: list(interrupts)}
