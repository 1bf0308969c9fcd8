"""The `messages` stream: chat models' tokens, and the messages that nodes return."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any
from uuid import UUID, uuid4

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import BaseMessage, convert_to_messages
from langchain_core.outputs import LLMResult

from forkpoint.constants import TAG_HIDDEN, TAG_NOSTREAM
from forkpoint.engine.frame import Scope
from forkpoint.engine.output.streams import Chunk, Sink
from forkpoint.types import Command, Send


class MessageStreamer(BaseCallbackHandler):
    run_inline = True  # Keeps tokens in order.

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._scopes: dict[str, Scope] = {}
        self._models: dict[UUID, tuple[Scope, dict[str, Any]]] = {}
        self._seen: set[str | None] = set()

    # Having these two is what makes a chat model stream even when it is called with invoke().
    def tap_output_iter(self, run_id: UUID, output: Any) -> Any:
        return output

    def tap_output_aiter(self, run_id: UUID, output: Any) -> Any:
        return output

    def task_started(self, scope: Scope, given: Any) -> None:
        # What a subgraph that is not streamed has seen is still new when its node returns it.
        if self._sink in scope.frame.streams.sinks:
            self._scopes[scope.namespace] = scope
            if not scope.is_routing:
                self._seen.update(m.id for m in _messages(given) if m.id is not None)

    def task_ended(self, scope: Scope, output: Any) -> None:
        is_streamed = self._scopes.pop(scope.namespace, None) and not scope.is_routing
        if is_streamed and TAG_HIDDEN not in scope.config.get("tags", ()):
            for message in _messages(output):
                self._send_once(scope, message, scope.config["metadata"])

    def on_chat_model_start(
        self,
        serialized: dict[str, Any],
        messages: list[list[BaseMessage]],
        *,
        run_id: UUID,
        tags: list[str] | None = None,
        metadata: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        scope = self._scopes.get((metadata or {}).get("langgraph_checkpoint_ns", ""))
        if scope is not None and metadata and TAG_NOSTREAM not in (tags or ()):
            own = [tag for tag in tags or () if not tag.startswith("seq:step:")]
            self._models[run_id] = scope, {**metadata, "tags": own} if own else metadata

    def on_llm_new_token(
        self, token: Any, *, chunk: Any = None, run_id: UUID, **kwargs: Any
    ) -> None:
        if run_id in self._models and (message := getattr(chunk, "message", None)) is not None:
            scope, metadata = self._models[run_id]
            self._send(scope, message, metadata)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **kwargs: Any) -> None:
        if (model := self._models.pop(run_id, None)) and any(response.generations[:1]):
            for message in _messages(getattr(response.generations[0][0], "message", None)):
                self._send_once(model[0], message, model[1])

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        self._models.pop(run_id, None)

    def push(self, scope: Scope, message: BaseMessage) -> None:
        if scope.namespace in self._scopes:
            self._send(scope, message, scope.config["metadata"])

    def _send_once(self, scope: Scope, message: BaseMessage, metadata: dict[str, Any]) -> None:
        if message.id not in self._seen:
            self._send(scope, message, metadata)

    def _send(self, scope: Scope, message: BaseMessage, metadata: dict[str, Any]) -> None:
        if message.id is None:
            message.id = str(uuid4())
        self._seen.add(message.id)
        namespace = scope.frame.nesting.namespace
        self._sink.put(
            Chunk(tuple(namespace.split("|")) if namespace else (), "messages", (message, metadata))
        )


def push(scope: Scope, given: Any) -> BaseMessage:
    """Send a message-like item to the `messages` streams that a task is part of."""
    [message] = convert_to_messages([given])
    if message.id is None:
        raise ValueError("Message ID is required by push_message(). Give the message an id.")
    for handler in getattr(scope.callbacks, "handlers", ()):
        if isinstance(handler, MessageStreamer):
            handler.push(scope, message)
    return message


def _messages(value: Any, depth: int = 4) -> Iterator[BaseMessage]:
    if isinstance(value, BaseMessage):
        yield value
    elif depth:
        for part in _parts(value):
            yield from _messages(part, depth - 1)


def _parts(value: Any) -> Any:
    if isinstance(value, Command):
        return [value.update]
    if isinstance(value, Mapping):
        return list(value.values())
    if isinstance(value, list | tuple):
        return value
    if is_dataclass(value) and not isinstance(value, type | Send):
        return [getattr(value, field.name, None) for field in fields(value)]
    return list(vars(value).values()) if hasattr(type(value), "model_fields") else ()
