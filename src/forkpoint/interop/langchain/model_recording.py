"""Records chat-model calls, and answers them in a recorded replay.

LangChain's cache hook misses `.stream()`, so `wrap_models` wraps methods of BaseChatModel
instead. Outside a run that records, the wrappers only pass the call on.

Two of them are private. Where a version lacks what they need, its calls go unrecorded, and an
offline replay refuses them.
"""

from __future__ import annotations

import json
import threading
import warnings
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import aclosing, closing, contextmanager, suppress
from contextvars import ContextVar
from functools import wraps
from typing import Any

from langchain_core.language_models.chat_models import BaseChatModel
from langchain_core.messages import AIMessageChunk, BaseMessage, message_chunk_to_message
from langchain_core.messages.ai import add_ai_message_chunks
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.runnables.config import get_config_list

from forkpoint.engine.calls.recorded_calls import Call, CallSite, running
from forkpoint.errors import ForkpointWarning
from forkpoint.interop.langchain.call_sites import find_site, given_config, unknown_inputs
from forkpoint.interop.langchain.model_request import format_1_model_inputs, model_inputs

_PARSED = "parsed"
"""Where OpenAI's models put the structured output that they made from the reply's text."""
_PRIVATE = (
    "_generate_with_cache", "_agenerate_with_cache", "_should_stream", "_convert_input",
    "_identifying_params",
)  # fmt: skip
_wrapping = threading.Lock()
_TURN = "__forkpoint_turn"
"""In the config of an item of a batch: that the item before it has begun, and that it has."""
_TURN_SECONDS = 2.0
"""A subclass's `invoke` may never reach ours, so no item waits for ever."""
_begun: ContextVar[threading.Event | None] = ContextVar("forkpoint_begun", default=None)


def _begin(
    site: CallSite | None, model: Any, messages: Any, stop: Any, options: dict[str, Any]
) -> Call | None:
    given = model, messages, stop, options
    call = site and Call.begin(
        site,
        "model",
        model.get_name(),
        lambda: model_inputs(*given),
        lambda: format_1_model_inputs(*given),
    )
    if begun := _begun.get():
        begun.set()
    return call


def _end(call: Call, replies: Sequence[BaseMessage]) -> None:
    if not call.is_reused:
        usages = [getattr(reply, "usage_metadata", None) or {} for reply in replies[:1]]
        call.tokens = sum(usage.get("total_tokens", 0) for usage in usages)
    call.end([_parsed_with(json.loads, reply) for reply in replies])


def _parsed_with(parse: Callable[[str], Any], reply: BaseMessage) -> BaseMessage:
    """A structured output is stored as plain data, and made again by the schema of the day."""
    if reply.additional_kwargs.get(_PARSED) is None:
        return reply
    try:
        json.loads(reply.text)
    except ValueError:
        return reply
    extras = {**reply.additional_kwargs, _PARSED: parse(str(reply.text))}
    return reply.model_copy(update={"additional_kwargs": extras})


def _replies(result: ChatResult) -> list[BaseMessage]:
    return [generation.message for generation in result.generations]


def _recorded_result(call: Call, model: Any, options: dict[str, Any]) -> ChatResult:
    replies = call.recorded_value()
    _end(call, replies)
    schema = {**(getattr(model, "model_kwargs", None) or {}), **options}.get("response_format")
    parse = getattr(schema, "model_validate_json", json.loads)
    return ChatResult(generations=[ChatGeneration(message=_parsed_with(parse, r)) for r in replies])


def _recorded_chunk(call: Call, model: Any, options: dict[str, Any]) -> AIMessageChunk:
    reply = _replies(_recorded_result(call, model, options))[0]
    fields = {name: value for name, value in vars(reply).items() if name != "type"}
    fields["chunk_position"] = "last"  # A reply that is itself a chunk has this field already.
    return AIMessageChunk(**fields)


def _begin_stream(
    model: Any, given: Any, config: Any, options: dict[str, Any], is_async: bool
) -> Call | None:
    options = options.copy()
    stop, site = options.pop("stop", None), find_site(config)
    # A model that cannot stream goes through invoke(), which is recorded there.
    if site is None or not model._should_stream(async_api=is_async, **{**options, "stream": True}):
        return None
    return _begin(site, model, model._convert_input(given).to_messages(), stop, options)


@contextmanager
def _collecting(call: Call | None) -> Iterator[list[AIMessageChunk]]:
    """If the node stops reading early, a replay gives it as much as it had read."""
    chunks: list[AIMessageChunk] = []

    def finish() -> None:
        if call and chunks:
            read, chunks[:] = chunks[:], []
            _end(call, [message_chunk_to_message(add_ai_message_chunks(*read))])

    if call:  # A generator that is dropped may be closed only after its task is stored.
        call.at_end_of_task(finish)
    try:
        with suppress(GeneratorExit):
            yield chunks
    except BaseException:
        if call:
            call.fail()
        raise
    finish()


def _keep_out_of_offline_replays(name: str) -> None:
    """For a method that reaches the provider without passing the wrappers."""
    if (original := getattr(BaseChatModel, name, None)) is None:
        return

    @wraps(original)
    def guarded(model: Any, *arguments: Any, **options: Any) -> Any:
        Call.begin(find_site(), "model", model.get_name(), unknown_inputs)
        return original(model, *arguments, **options)

    setattr(BaseChatModel, name, guarded)


def _batch(model: Any, inputs: Any, config: Any = None, *, _original: Any, **options: Any) -> Any:
    """Equal prompts are told apart by the order in which they begin, so threads must keep it."""
    first = config[0] if config and isinstance(config, Sequence) else config
    if inputs and find_site(first) is not None:
        begun = [threading.Event() for _ in inputs]
        config = [
            {**each, "configurable": {**each.get("configurable", {}), _TURN: turn}}
            for each, *turn in zip(
                get_config_list(config, len(begun)), [None, *begun], begun, strict=False
            )
        ]
    return _original(model, inputs, config, **options)


def _invoke(model: Any, input: Any, config: Any = None, *, _original: Any, **options: Any) -> Any:
    configurable = (config or {}).get("configurable") or {}
    before, begun = configurable.pop(_TURN) if _TURN in configurable else (None, None)
    if before is not None:
        before.wait(_TURN_SECONDS)
    token = _begun.set(begun)
    try:
        with given_config(config):
            return _original(model, input, config, **options)
    finally:
        _begun.reset(token)
        if begun is not None:
            begun.set()


async def _ainvoke(
    model: Any, input: Any, config: Any = None, *, _original: Any, **options: Any
) -> Any:
    with given_config(config):
        return await _original(model, input, config, **options)


def _generate(
    model: Any, messages: Any, stop: Any = None, *rest: Any, _original: Any, **options: Any
) -> Any:
    if (call := _begin(find_site(), model, messages, stop, options)) is None:
        return _original(model, messages, stop, *rest, **options)
    if call.is_reused:
        return _recorded_result(call, model, options)
    with call:
        result = _original(model, messages, stop, *rest, **options)
    _end(call, _replies(result))
    return result


async def _agenerate(
    model: Any, messages: Any, stop: Any = None, *rest: Any, _original: Any, **options: Any
) -> Any:
    if (call := _begin(find_site(), model, messages, stop, options)) is None:
        return await _original(model, messages, stop, *rest, **options)
    if call.is_reused:
        return _recorded_result(call, model, options)
    with call:
        result = await _original(model, messages, stop, *rest, **options)
    _end(call, _replies(result))
    return result


def _stream(
    model: Any, input: Any, config: Any = None, *, _original: Any, **options: Any
) -> Iterator[Any]:
    call = _begin_stream(model, input, config, options, False)
    if call and call.is_reused:
        yield _recorded_chunk(call, model, options)
        return
    with _collecting(call) as chunks, closing(_original(model, input, config, **options)) as stream:
        while True:
            with running(call):
                if (chunk := next(stream, None)) is None:
                    return
            chunks.append(chunk)
            yield chunk


async def _astream(
    model: Any, input: Any, config: Any = None, *, _original: Any, **options: Any
) -> AsyncIterator[Any]:
    call = _begin_stream(model, input, config, options, True)
    if call and call.is_reused:
        yield _recorded_chunk(call, model, options)
        return
    with _collecting(call) as chunks:
        async with aclosing(_original(model, input, config, **options)) as stream:
            while True:
                with running(call):
                    if (chunk := await anext(stream, None)) is None:
                        return
                chunks.append(chunk)
                yield chunk


def wrap_models() -> None:
    with _wrapping:
        if getattr(BaseChatModel.stream, "_records_calls", False):
            return
        # These two are behind stream_events(version="v3"), in the versions that have it.
        unrecorded = ["_chat_model_stream_v3", "_achat_model_stream_v3"]
        wrappers: dict[str, Any] = {
            "_generate_with_cache": _generate,
            "_agenerate_with_cache": _agenerate,
            "stream": _stream,
            "astream": _astream,
        }
        if missing := [name for name in _PRIVATE if not hasattr(BaseChatModel, name)]:
            wrappers, unrecorded = {}, [*unrecorded, "generate", "agenerate", "stream", "astream"]
            warnings.warn(
                f"Chat-model calls are not recorded, as this langchain-core has no {missing[0]}. "
                "A replay makes them again, and an offline replay refuses them. Upgrade forkpoint.",
                ForkpointWarning,
                stacklevel=1,
            )
        wrappers.update(invoke=_invoke, ainvoke=_ainvoke, batch=_batch)
        for name, wrapper in wrappers.items():
            original = getattr(BaseChatModel, name)
            wrapper.__kwdefaults__ = {"_original": original}
            setattr(BaseChatModel, name, wraps(original)(wrapper))
        for name in unrecorded:
            _keep_out_of_offline_replays(name)
        vars(BaseChatModel.stream)["_records_calls"] = True
