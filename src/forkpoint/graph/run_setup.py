"""From the arguments of invoke or stream to a frame that the engine can run."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from dataclasses import is_dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Literal, TypedDict, get_args

from forkpoint.constants import START
from forkpoint.engine.frame import DEFAULT_RECURSION_LIMIT, Frame, Options, Run, Scope
from forkpoint.engine.output.chunks import INTERRUPT
from forkpoint.engine.output.streams import Chunk, Sink, Streams
from forkpoint.engine.subgraph_discovery import calls_tasks
from forkpoint.graph import config_dict
from forkpoint.graph.validation import breakpoints, refuse_unsupported
from forkpoint.runtime import RunControl
from forkpoint.storage.saver import BaseCheckpointSaver
from forkpoint.types import All, Durability, GraphOutput, StreamMode

if TYPE_CHECKING:
    from forkpoint.graph.compiled import CompiledStateGraph

_TRACING_SWITCHES = ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING_V2")


class RunArguments(TypedDict, total=False):
    """The keyword arguments of invoke, stream and their async forms."""

    context: Any
    stream_mode: StreamMode | Sequence[StreamMode] | None
    print_mode: StreamMode | Sequence[StreamMode]
    output_keys: str | Sequence[str] | None
    interrupt_before: All | Sequence[str] | None
    interrupt_after: All | Sequence[str] | None
    durability: Durability | None
    control: RunControl | None
    subgraphs: bool
    debug: bool | None
    version: Literal["v1", "v2"]


def launch(
    graph: CompiledStateGraph,
    given: config_dict.Config | None,
    arguments: RunArguments,
    streaming: bool,
) -> Frame:
    if unknown := arguments.keys() - RunArguments.__annotations__.keys():
        refuse_unsupported("A run", {name: arguments.get(name) for name in unknown})
    _choice("version", arguments.get("version", "v1"), ("v1", "v2"))
    config, around, caller = config_dict.resolve(graph.config, given, graph.checkpointer)
    run = caller.frame.run if caller else _new_run(graph, config, arguments, around)
    frame = Frame(graph._blueprint, run, _options(graph, config, arguments, around), caller)
    if not streaming and not arguments.get("output_keys"):
        frame.options.output_keys = graph._blueprint.output_keys
    frame.records_calls = graph.record_calls and (caller is None or caller.frame.records_calls)
    if caller is not None:
        frame.remembers, frame.is_stateless = (
            graph.checkpointer is True,
            graph.checkpointer is False,
        )
        caller.frame.blueprint.called[graph._blueprint.fingerprint] = graph._blueprint
    frame.streams = _streams(graph, frame, arguments, streaming)
    own = frame.streams.own
    wants_messages = own is not None and "messages" in own.modes
    if (
        wants_messages
        or config.get("callbacks")
        or "langchain_core.callbacks.manager" in sys.modules
        or _tracing_is_on()
    ):
        from forkpoint.interop.langchain.callbacks import trace_for

        frame.trace = trace_for(frame, config, own if wants_messages else None)
    for key in ("run_name", "run_id", "callbacks"):
        config.pop(key, None)
    return frame


@cache
def _tracing_is_on() -> bool:
    """Read once, as LangSmith's own client does."""
    return any(os.environ.get(name, "").lower() == "true" for name in _TRACING_SWITCHES)


def _new_run(
    graph: CompiledStateGraph, config: dict[str, Any], arguments: RunArguments, around: Scope | None
) -> Run:
    durability = _choice("durability", arguments.get("durability") or "sync", get_args(Durability))
    saver = graph.checkpointer
    if around is not None and saver in (None, True):
        saver = around.frame.run.saver
    if saver is True:
        raise RuntimeError("checkpointer=True is for subgraphs. Give a root graph a saver.")
    if not isinstance(saver, BaseCheckpointSaver):
        return Run(None, config["configurable"].get("thread_id"))
    return Run(saver, config_dict.thread_id_of(config), durability, config_dict.position_of(config))


def _options(
    graph: CompiledStateGraph, config: dict[str, Any], arguments: RunArguments, around: Scope | None
) -> Options:
    blueprint, above = graph._blueprint, around and around.frame.options
    keys = arguments.get("output_keys") or blueprint.state_keys
    if arguments.get("output_keys"):
        for key in [keys] if isinstance(keys, str) else keys:
            _choice("output_keys", key, tuple(blueprint.channels))
    context, schema = arguments.get("context"), graph.context_schema
    if isinstance(context, dict) and (is_dataclass(schema) or hasattr(schema, "model_fields")):
        context = schema(**context)
    metadata = config_dict.stored_metadata(config)
    if (thread_id := config["configurable"].get("thread_id")) is not None:
        config["metadata"] = {**config.get("metadata", {}), "thread_id": thread_id}
    if above and around:
        config.setdefault("metadata", {})["checkpoint_ns"] = around.namespace
    if run_id := config.get("run_id"):
        config["configurable"]["__run_id"] = run_id
    before = arguments.get("interrupt_before") or graph.interrupt_before_nodes
    after = arguments.get("interrupt_after") or graph.interrupt_after_nodes
    return Options(
        config,
        keys if isinstance(keys, str) else tuple(keys),
        metadata,
        above.context if context is None and above else context,
        above.store if graph.store is None and above else graph.store,
        arguments.get("control") or (above.control if above else RunControl()),
        config_dict.positive(config, "recursion_limit") or DEFAULT_RECURSION_LIMIT,
        config_dict.positive(config, "max_concurrency"),
        graph.step_timeout,
        breakpoints(blueprint, "interrupt_before", before) if before else (),
        breakpoints(blueprint, "interrupt_after", after) if after else (),
    )


def _streams(
    graph: CompiledStateGraph, frame: Frame, arguments: RunArguments, streaming: bool
) -> Streams:
    caller, subgraphs = frame.caller, arguments.get("subgraphs", False)
    sinks = [sink for sink in caller.frame.streams.sinks if sink.subgraphs] if caller else []
    debug = graph.debug if (debug := arguments.get("debug")) is None else debug
    if printed := _modes(("values", "updates") if debug else arguments.get("print_mode", ())):
        sinks.append(Sink(printed, subgraphs, _print))
    if not streaming:
        return Streams(sinks) if sinks else frame.streams
    mode = arguments.get("stream_mode") or ("values" if caller else graph.stream_mode)
    own = Sink(_modes(mode), subgraphs)
    if arguments.get("version") == "v2":
        present = partial(_as_v2, graph, frame)
    else:
        present = partial(_as_v1, subgraphs, not isinstance(mode, str))
    streams = Streams([*sinks, own], own, present)
    streams.live = subgraphs or bool(own.modes & {"custom", "messages"}) or _streams_calls(graph)
    return streams


def _streams_calls(graph: CompiledStateGraph) -> bool:
    """The result of an @task is a chunk. The search is spared to programs that define none."""
    blueprint = graph._blueprint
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


def _as_v2(graph: CompiledStateGraph, frame: Frame, chunk: Chunk) -> dict[str, Any]:
    part = {"type": chunk.mode, "ns": chunk.namespace, "data": chunk.data}
    is_own = "|".join(chunk.namespace) == frame.namespace
    if chunk.mode == "values":
        data = chunk.data.copy() if type(chunk.data) is dict else chunk.data
        interrupts = data.pop(INTERRUPT, ()) if type(data) is dict else ()
        part.update(data=_typed(graph, 0, data) if is_own else data, interrupts=interrupts)
    elif chunk.mode == "checkpoints" and is_own:
        part["data"] = {**chunk.data, "values": _typed(graph, 0, chunk.data["values"])}
    return part


def _typed(graph: CompiledStateGraph, which: int, values: Any) -> Any:
    """Values as an instance of the state's or the output's class, if they make a whole one."""
    view = graph._views[which] if graph._views else None
    if view is None or view.build is None or not isinstance(values, dict):
        return values
    try:
        return view.build(**{key: values[key] for key in view.keys if key in values})
    except (TypeError, ValueError):
        if which:
            raise
        return values  # A state is often incomplete before its first step.


def present_output(
    graph: CompiledStateGraph, output: GraphOutput[Any], arguments: RunArguments
) -> Any:
    value, interrupts = output.value, output.interrupts
    if arguments.get("version") == "v2":
        return GraphOutput(
            value if arguments.get("output_keys") else _typed(graph, 1, value), interrupts
        )
    if not interrupts:
        return value
    return {**(value if isinstance(value, dict) else {}), INTERRUPT: list(interrupts)}
