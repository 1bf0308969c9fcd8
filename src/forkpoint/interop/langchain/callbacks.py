"""LangChain callbacks: a graph and each of its tasks show up as nested runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from forkpoint.errors import MissingExtraError

try:
    from langchain_core.callbacks import (
        AsyncCallbackManager,
        BaseCallbackHandler,
        BaseCallbackManager,
        CallbackManager,
    )
except ImportError as error:
    raise MissingExtraError.of("Tracing, callbacks or the messages stream", "langchain") from error

from forkpoint.constants import INTERRUPT
from forkpoint.engine.application import RunOutcome
from forkpoint.engine.driver.effects import Either, Program
from forkpoint.engine.frame import Frame, Scope
from forkpoint.engine.output.streams import Sink
from forkpoint.interop.langchain.langgraph_pauses import unwatched
from forkpoint.interop.langchain.token_stream import MessageStreamer
from forkpoint.interop.langchain.tool_stream import ToolStreamer

_STREAMERS: dict[str, type] = {"messages": MessageStreamer, "tools": ToolStreamer}
_IN_NODE = "seq:step:1"
"""LangGraph's tag for a run that a node's own code starts."""


def merge_callbacks(first: Any, second: Any) -> Any:
    """Each is a list of handlers or a manager. The later manager keeps its place in the trace."""
    for one, other in (first, second), (second, first):
        if isinstance(one, BaseCallbackManager) and not unwatched(one).handlers:
            return other  # `one` is an untraced task's, whose run no handler has heard of.
    if isinstance(second, BaseCallbackManager):
        first, second = second, first
    handlers = second.inheritable_handlers if isinstance(second, BaseCallbackManager) else second
    if not isinstance(first, BaseCallbackManager):
        return [*first, *(handler for handler in handlers if handler not in first)]
    merged = first.copy()
    for handler in handlers:
        merged.add_handler(handler)
    return merged


def event_streams(callbacks: Any) -> list[Any]:
    """The handlers of `astream_events` and `astream_log` among a manager's."""
    handlers = getattr(callbacks, "handlers", ())
    return [h for h in handlers if hasattr(h, "tap_output_iter") and type(h) is not MessageStreamer]


def trace_for(
    frame: Frame, config: Mapping[str, Any], sink: Sink | None
) -> CallbackObserver | None:
    """None if nobody is listening."""
    callbacks = unwatched(config.get("callbacks"))
    if sink is not None:
        streamers = [kind(sink) for mode, kind in _STREAMERS.items() if mode in sink.modes]
        callbacks = merge_callbacks(callbacks or [], streamers)
    if not CallbackManager.configure(callbacks).handlers and not frame.blueprint.watches_idleness:
        return None
    name = config.get("run_name") or frame.blueprint.name
    return CallbackObserver(
        callbacks, name, config.get("tags"), config.get("metadata"), config.get("run_id")
    )


class CallbackObserver:
    """One run in a trace. A sync run uses LangChain's sync manager, and an async run its twin."""

    def __init__(
        self, callbacks: Any, name: str, tags: Any, metadata: Any, run_id: Any = None
    ) -> None:
        self._settings = {
            "inheritable_callbacks": callbacks,
            "inheritable_tags": tags,
            "inheritable_metadata": metadata,
        }
        self._name = name
        self._run_id = run_id
        self._run: Any = None
        self._scope: Scope | None = None

    def start(
        self, name: str, given: Any, frame: Frame, scope: Scope | None
    ) -> Program[CallbackObserver]:
        if scope is None:
            return (yield from self._begin(given))
        callbacks = scope.callbacks or (scope.outer and scope.outer.callbacks)
        if callbacks is None:
            callbacks = self._run.get_child(f"graph:step:{frame.position.step + 1}")
        trace = yield from CallbackObserver(callbacks, name, None, scope.config["metadata"])._begin(
            given
        )
        trace._scope = scope
        scope.callbacks = scope.config["callbacks"] = trace._run.get_child(
            None if scope.is_routing else _IN_NODE
        )
        if frame.blueprint.watches_idleness:
            scope.callbacks.add_handler(_Activity(scope))
        for streamer in trace._streamers():
            streamer.task_started(scope, given)
        return trace

    def _begin(self, given: Any) -> Program[CallbackObserver]:
        def start(manager: Any) -> Callable[[], Any]:
            return lambda: manager.configure(**self._settings).on_chain_start(
                None, given, self._run_id, name=self._name
            )

        self._run = yield Either(start(CallbackManager), start(AsyncCallbackManager))
        return self

    def activate(self) -> None:
        """What the task calls finds this run through the task's config."""

    def end(self, output: Any, error: BaseException | None) -> Program[None]:
        if isinstance(outcome := output, RunOutcome):
            output, error = outcome.value, outcome.error
            # `astream_events` ends with the state alone, as on LangGraph.
            if outcome.interrupts and isinstance(output, dict) and not event_streams(self._run):
                output = {**output, INTERRUPT: outcome.interrupts}
        for streamer in self._streamers():
            streamer.task_ended(self._scope, output)
        run = self._run
        if self._scope and not (error or self._scope.is_routing):
            _show_as_chunk(run, output)
        notify = partial(run.on_chain_error, error) if error else partial(run.on_chain_end, output)
        yield Either(notify, notify)

    def _streamers(self) -> list[Any]:
        handlers = self._run.handlers if self._scope else ()
        return [handler for handler in handlers if type(handler) in _STREAMERS.values()]


def _show_as_chunk(run: Any, output: Any) -> None:
    """`astream_events` and `astream_log` get a node's result as its one chunk."""
    for handler in event_streams(run):
        list(handler.tap_output_iter(run.run_id, iter([output])))


class _Activity(BaseCallbackHandler):
    """Counts what models and tools do as progress, for idle timeouts."""

    run_inline = True

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    def _note(self, *args: Any, **kwargs: Any) -> None:
        self._scope.show_activity()

    on_llm_start = on_chat_model_start = on_llm_new_token = on_llm_end = _note
    on_tool_start = on_tool_end = on_chain_start = on_chain_end = _note
    on_retriever_start = on_retriever_end = on_custom_event = _note
