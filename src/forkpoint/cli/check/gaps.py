"""The way round each part of LangGraph's API that forkpoint's engine lacks.

Names are without the leading `langgraph.`. A module's entry covers all that is in it, and a more
exact entry wins. Nothing is reported as lacking while our modules have it.
"""

from __future__ import annotations

from typing import NamedTuple

from forkpoint.cli.check import offered
from forkpoint.cli.check.offered import BUILDER, GRAPH, SAVER


class WayRound(NamedTuple):
    advice: str
    is_edit: bool = True
    """Whether a small edit does it. If not, the program should stay on LangGraph's engine."""


def _each(way: WayRound, names: str, module: str = "") -> dict[str, WayRound]:
    return {f"{module}.{name}".lstrip("."): way for name in names.split()}


_INTERNAL = WayRound("It belongs to the inside of LangGraph's engine.", False)
_ANNOTATION = WayRound("It is only a type. Annotate with typing.Any.")
_STORE = WayRound("Keep importing it from langgraph: compile(store=) takes any store.")
_TRACE = WayRound("Leave it out, and hide inputs and outputs in the tracer's own settings.")
_EVENTS = WayRound('Use stream(version="v2"), or astream_events(version="v2").')
_SERDE = WayRound(
    "Leave it out. forkpoint.serialization.register_type stores your own types, and a saver's "
    "encryption_key= encrypts."
)
_OWN_SAVER = WayRound(
    "Only LangGraph's engine writes through put(). Use a saver of forkpoint.checkpoint, or write "
    "a ThreadStore (docs/custom-savers.md)."
)
_SAVER_TABLES = WayRound("The tables differ. Use the saver's list_threads, list and delete_thread.")
_SHALLOW = WayRound("Use PostgresSaver, and its prune() to drop old checkpoints.")
_BY_HAND = WayRound("Build the graph with StateGraph or @entrypoint.", False)
_CHANNEL = WayRound("Use a reducer function or, to wait for nodes, add_edge([...], node).")
_MANAGED = WayRound("Use RemainingSteps or IsLastStep, or compute the value in the node.")
_SERVER = WayRound("Only LangGraph's server gives it a value.", False)

PRIVATE = WayRound("It is private to LangGraph, or not in LangGraph 1.3.6.", False)
OTHER_SAVER = WayRound("Use forkpoint's SQLite or PostgreSQL saver, or see docs/custom-savers.md.")
SUBCLASSED_SAVER, BUILT_BY_HAND, EVENTS_V3 = _OWN_SAVER, _BY_HAND, _EVENTS

NAMES: dict[str, WayRound] = {
    "cache.redis": WayRound("Keep importing it from langgraph: compile(cache=) takes any cache."),
    "callbacks": WayRound('Look for "__interrupt__" in the result or the stream instead.'),
    **_each(
        _CHANNEL,
        "BaseChannel LastValueAfterFinish NamedBarrierValue NamedBarrierValueAfterFinish base "
        "last_value.LastValueAfterFinish named_barrier_value transcript",
        "channels",
    ),
    **_each(_OWN_SAVER, "base.id postgres.base sqlite.utils", "checkpoint"),
    **_each(
        _OWN_SAVER,
        "DeltaChannelHistory EXCLUDED_METADATA_KEYS LATEST_VERSION TranscriptConflictError "
        "WRITES_IDX_MAP copy_checkpoint create_checkpoint empty_checkpoint get_checkpoint_metadata "
        "get_serializable_checkpoint_metadata writes_sort_key",
        "checkpoint.base",
    ),
    "checkpoint.conformance": WayRound("Test a ThreadStore with forkpoint.testing."),
    "checkpoint.memory.PersistentDict": WayRound("Use SqliteSaver to keep threads in a file."),
    "checkpoint.postgres.BasePostgresSaver": _OWN_SAVER,
    **_each(_ANNOTATION, "Conn aio.Conn", "checkpoint.postgres"),
    **_each(
        _SHALLOW,
        "shallow ShallowPostgresSaver aio.AsyncShallowPostgresSaver",
        "checkpoint.postgres",
    ),
    "checkpoint.serde": _SERDE,
    **_each(_INTERNAL, "CONFIG_KEY_CHECKPOINTER TASKS", "constants"),
    "graph.message.input_message_id": _INTERNAL,
    "graph.ui": WayRound("Send the event with get_stream_writer(), and return it as an update."),
    **_each(
        _MANAGED,
        "base is_last_step.IsLastStepManager is_last_step.RemainingStepsManager",
        "managed",
    ),
    "prebuilt.ToolCallTransformer": WayRound('Use stream_mode="tools".'),
    "prebuilt.tool_node.TOOL_EXECUTION_ERROR_TEMPLATE": WayRound("Write the text yourself."),
    **_each(_BY_HAND, "NodeBuilder main.NodeBuilder", "pregel"),
    **_each(_INTERNAL, "debug protocol.StreamProtocol", "pregel"),
    "pregel.remote": WayRound("Keep importing it from langgraph, and call it inside a node."),
    "pregel.types": WayRound("Import it from forkpoint.types."),
    **_each(_SERVER, "BaseUser ServerInfo", "runtime"),
    "store.base.batch": _STORE,
    **_each(
        WayRound("Use ANNIndexConfig, which has the keys of both."),
        "HNSWConfig IVFFlatConfig",
        "store.postgres.base",
    ),
    **_each(
        WayRound(
            "The store's tables differ. Use its methods, and `forkpoint import` for old items."
        ),
        "postgres.base.BasePostgresStore postgres.base.MIGRATIONS postgres.base.Migration "
        "postgres.base.PLACEHOLDER postgres.base.Row postgres.base.VECTOR_MIGRATIONS "
        "postgres.base.get_distance_operator sqlite.base.BaseSqliteStore sqlite.base.MIGRATIONS "
        "sqlite.base.NS_MATCH_FUNCTION sqlite.base.PreparedGetQuery sqlite.base.VECTOR_MIGRATIONS",
        "store",
    ),
    "stream": _EVENTS,
    **_each(_TRACE, "TracePolicy omit_payload", "types"),
    "types.PregelExecutableTask": _INTERNAL,
    "types.ensure_valid_checkpointer": WayRound("Leave it out: compile() checks its checkpointer."),
    "utils": WayRound(
        "Use forkpoint.config, and langchain-core's ensure_config and RunnableLambda."
    ),
}

ATTRIBUTES: dict[str, WayRound] = {
    **_each(_INTERNAL, "managed schemas", BUILDER),
    **_each(_EVENTS, "stream_events stream_transformers", GRAPH),
    **_each(_BY_HAND, "attach_branch attach_edge attach_node", GRAPH),
    **_each(
        _INTERNAL,
        "input_channels node_error_handler_map schema_to_mapper stream_eager trigger_to_nodes",
        GRAPH,
    ),
    f"{GRAPH}.retry_policy": WayRound("Use the builder's set_node_defaults(retry_policy=)."),
    **_each(
        _OWN_SAVER,
        "aget_delta_channel_history aget_transcript aput aput_writes config_specs "
        "get_delta_channel_history get_next_version get_transcript put put_writes",
        SAVER,
    ),
    **_each(WayRound("Use delete_thread or prune."), "adelete_for_runs delete_for_runs", SAVER),
    **_each(_SERDE, "serde with_allowlist", SAVER),
    **_each(
        _SAVER_TABLES, "blobs conn cursor storage transcript_entries transcripts writes", SAVER
    ),
}

ARGUMENTS: dict[str, WayRound] = {
    "trace_policy": _TRACE,
    "transformers": _EVENTS,
    "serde": _SERDE,
    "pipe": WayRound("Leave it out: a step is already one round trip."),
}
"""By name alone, since each means the same wherever LangGraph takes it."""

_LANGCHAIN_NAMES = {
    **dict.fromkeys(("Runnable", "RunnableConfig"), "runnables"),
    **dict.fromkeys(("AnyMessage", "BaseMessage", "RemoveMessage", "ToolMessage"), "messages"),
}


def listed(name: str) -> WayRound | None:
    """The way round a name that we lack, if one is known."""
    if name in NAMES:
        return NAMES[name]
    if home := offered.other_home(name):
        return WayRound(f"Import it from forkpoint.{home}.")
    if home := _LANGCHAIN_NAMES.get(name.rpartition(".")[2]):
        return WayRound(f"Import it from langchain_core.{home}.")
    while name := name.rpartition(".")[0]:
        if name in NAMES:
            return NAMES[name]
    return None


def way_round(name: str) -> WayRound:
    """The same for any name, such as one that another package adds to `langgraph`."""
    if way := listed(name):
        return way
    package, _, rest = name.partition(".")
    if not rest.startswith("_") and not offered.has_module(f"{package}.{rest.partition('.')[0]}"):
        return {"checkpoint": OTHER_SAVER, "store": _STORE}.get(package, PRIVATE)
    return PRIVATE
