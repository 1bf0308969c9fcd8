"""The `tools` stream: each tool call's start, the parts of its output, and its end."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler

from forkpoint.constants import TAG_NOSTREAM
from forkpoint.engine.frame import Scope
from forkpoint.engine.output.streams import Chunk, Sink
from forkpoint.errors import GraphDrained, GraphInterrupt

_TASK = "langgraph_checkpoint_ns"


class _StreamedCall(NamedTuple):
    scope: Scope
    id: str


class ToolStreamer(BaseCallbackHandler):
    run_inline = True  # Keeps a call's events in order.

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._scopes: dict[str, Scope] = {}
        self._calls: dict[UUID, _StreamedCall] = {}

    def task_started(self, scope: Scope, given: Any) -> None:
        if self._sink in scope.frame.streams.sinks:
            self._scopes[scope.namespace] = scope

    def task_ended(self, scope: Scope, output: Any) -> None:
        self._scopes.pop(scope.namespace, None)

    def on_tool_start(
        self,
        serialized: dict[str, Any],
        input_str: str,
        *,
        run_id: UUID,
        tags: list[str] | None = None,
        metadata: dict[str, Any] | None = None,
        inputs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        scope = self._scopes.get((metadata or {}).get(_TASK, ""))
        if scope is None or TAG_NOSTREAM in (tags or ()):
            return
        call = self._calls[run_id] = _StreamedCall(scope, kwargs.get("tool_call_id") or str(run_id))
        name = (serialized or {}).get("name") or kwargs.get("name") or ""
        given = {} if inputs is None else {"input": inputs}
        self._send(call, "tool-started", tool_name=name, **given)

    def on_tool_end(self, output: Any, *, run_id: UUID, **kwargs: Any) -> None:
        if call := self._calls.pop(run_id, None):
            self._send(call, "tool-finished", output=output)

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        call = self._calls.pop(run_id, None)
        if call and not isinstance(error, GraphInterrupt | GraphDrained):
            self._send(call, "tool-error", message=str(error))

    def delta(self, task: str | None, call_id: str | None, delta: Any) -> None:
        for call in self._calls.copy().values():
            if call.id == call_id and call.scope.namespace == task:
                call.scope.show_activity()
                return self._send(call, "tool-output-delta", delta=delta)
        return None

    def _send(self, call: _StreamedCall, event: str, **details: Any) -> None:
        namespace = call.scope.frame.nesting.namespace
        data = {"event": event, "tool_call_id": call.id, **details}
        self._sink.put(Chunk(tuple(namespace.split("|")) if namespace else (), "tools", data))


def emit_delta(config: Mapping[str, Any], call_id: str | None, delta: Any) -> None:
    """The streams are found through the call's config, so this works on any thread."""
    for handler in getattr(config.get("callbacks"), "handlers", ()):
        if isinstance(handler, ToolStreamer):
            handler.delta(config.get("metadata", {}).get(_TASK), call_id, delta)
