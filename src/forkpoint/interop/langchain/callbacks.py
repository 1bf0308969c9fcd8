"""LangChain callbacks: a graph and each of its tasks show up as nested runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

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

from forkpoint.engine.driver.effects import Either, Program
from forkpoint.engine.output.streams import Sink
from forkpoint.interop.langchain.langgraph_pauses import unwatched
from forkpoint.interop.langchain.token_stream import MessageStreamer

if TYPE_CHECKING:
    from forkpoint.engine.frame import Frame, Scope


def merge_callbacks(first: Any, second: Any) -> Any:
    """Each is a list of handlers or a manager. The later manager keeps its place in the trace."""
    if isinstance(second, BaseCallbackManager):
        first, second = second, first
    handlers = second.inheritable_handlers if isinstance(second, BaseCallbackManager) else second
    if not isinstance(first, BaseCallbackManager):
        return [*first, *(handler for handler in handlers if handler not in first)]
    merged = first.copy()
    for handler in handlers:
        merged.add_handler(handler)
    return merged


def trace_for(frame: Frame, config: Mapping[str, Any], messages: Sink | None) -> Trace | None:
    """None if nobody is listening."""
    callbacks = unwatched(config.get("callbacks"))
    if messages is not None:
        callbacks = merge_callbacks(callbacks or [], [MessageStreamer(messages)])
    if not CallbackManager.configure(callbacks).handlers and not frame.blueprint.watches_idleness:
        return None
    name = config.get("run_name") or frame.blueprint.name
    return Trace(callbacks, name, config.get("tags"), config.get("metadata"), config.get("run_id"))


class Trace:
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

    def begin(self, given: Any) -> Program[Trace]:
        def start(manager: Any) -> Callable[[], Any]:
            return lambda: manager.configure(**self._settings).on_chain_start(
                None, given, self._run_id, name=self._name
            )

        self._run = yield Either(start(CallbackManager), start(AsyncCallbackManager))
        return self

    def enter(self, scope: Scope, name: str, given: Any) -> Program[Trace]:
        """Start the run of a task, and make it the parent of whatever the task calls."""
        callbacks = scope.callbacks or (scope.outer and scope.outer.callbacks)
        if callbacks is None:
            callbacks = self._run.get_child(f"graph:step:{scope.frame.position.step + 1}")
        trace = yield from Trace(callbacks, name, None, scope.config["metadata"]).begin(given)
        trace._scope = scope
        scope.callbacks = scope.config["callbacks"] = trace._run.get_child()
        if scope.frame.blueprint.watches_idleness:
            scope.callbacks.add_handler(_Activity(scope))
        for streamer in trace._streamers():
            streamer.task_started(scope, given)
        return trace

    def end(self, output: Any) -> Program[None]:
        for streamer in self._streamers():
            streamer.task_ended(self._scope, output)
        yield from self._notify(lambda: self._run.on_chain_end(output))

    def fail(self, error: BaseException) -> Program[None]:
        for streamer in self._streamers():
            streamer.task_ended(self._scope, None)
        yield from self._notify(lambda: self._run.on_chain_error(error))

    def _streamers(self) -> list[Any]:
        handlers = self._run.handlers if self._scope else ()
        return [handler for handler in handlers if isinstance(handler, MessageStreamer)]

    @staticmethod
    def _notify(call: Callable[[], Any]) -> Program[None]:
        yield Either(call, call)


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
