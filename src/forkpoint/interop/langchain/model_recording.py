"""Records chat-model calls, and answers them in a recorded replay.

LangChain's cache hook misses `.stream()`, so `wrap_models` wraps four methods of BaseChatModel
instead. Outside a run that records, the wrappers only pass the call on.

Two of the four are private. Where a version lacks what they need, its calls go unrecorded, and an
offline replay refuses them.
"""

from __future__ import annotations

import json
import threading
import warnings
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from functools import wraps
from typing import Any

from langchain_core.language_models.chat_models import BaseChatModel
from langchain_core.messages import AIMessageChunk, BaseMessage, message_chunk_to_message
from langchain_core.messages.ai import add_ai_message_chunks
from langchain_core.outputs import ChatGeneration, ChatResult

from forkpoint.engine.calls.recorded_calls import MESSAGES, Call, CallInputs
from forkpoint.engine.secrets import without_secrets
from forkpoint.errors import ForkpointWarning, UnstorableValueError
from forkpoint.interop.langchain.call_sites import find_site

# A model need not list these among its identifying parameters, but they change its answers.
_SETTINGS = (
    "model", "model_name", "model_id", "deployment_name", "temperature", "top_p", "top_k", "seed",
    "max_tokens", "max_output_tokens", "num_predict", "reasoning_effort", "thinking",
    "model_kwargs",
)  # fmt: skip
_SCHEMAS = ("tools", "functions", "response_format")
"""These name fields such as "password", and hold no value of one."""
_TRANSPORT = {"stream", "streaming", "stream_options", "stream_usage", "run_manager", "config"}
_PRIVATE = (
    "_generate_with_cache", "_agenerate_with_cache", "_should_stream", "_convert_input",
    "_identifying_params",
)  # fmt: skip
_wrapping = threading.Lock()


def _begin(
    model: Any, messages: Callable[[], Any], stop: Any, options: dict[str, Any]
) -> Call | None:
    def format_1_inputs() -> Any:
        fields = vars(model)
        settings = {name: fields[name] for name in _SETTINGS if name in fields}
        settings |= {**model._identifying_params, **options, "stop": stop}
        chosen = {
            k: _plain(v)
            for k, v in sorted(settings.items())
            if k not in _TRANSPORT and not k.startswith("ls_")
        }
        return type(model).__name__, chosen, messages()

    def inputs() -> CallInputs:
        name, chosen, given = format_1_inputs()
        schemas = {key: chosen.pop(key) for key in _SCHEMAS if key in chosen}
        settings = {"class": name, **without_secrets(chosen, []), **schemas}
        first = next((n for n, message in enumerate(given) if message.type != "system"), len(given))
        return CallInputs({"settings": settings, "system": given[:first], MESSAGES: given[first:]})

    return Call.begin(find_site(), "model", model.get_name(), inputs, format_1_inputs)


def _plain(setting: Any) -> Any:
    """A class given as a response format stands for its schema."""
    if isinstance(setting, type) and hasattr(setting, "model_json_schema"):
        return json.dumps(setting.model_json_schema())
    return setting


def _end(call: Call, replies: Sequence[BaseMessage]) -> None:
    if not call.is_reused:
        usages = [getattr(reply, "usage_metadata", None) or {} for reply in replies[:1]]
        call.tokens = sum(usage.get("total_tokens", 0) for usage in usages)
    call.end(list(replies))


def _replies(result: ChatResult) -> list[BaseMessage]:
    return [generation.message for generation in result.generations]


def _recorded_result(call: Call) -> ChatResult:
    replies = call.recorded_value()
    _end(call, replies)
    return ChatResult(generations=[ChatGeneration(message=reply) for reply in replies])


def _recorded_chunk(call: Call) -> AIMessageChunk:
    reply = _replies(_recorded_result(call))[0]
    fields = {name: value for name, value in vars(reply).items() if name != "type"}
    fields["chunk_position"] = "last"  # A reply that is itself a chunk has this field already.
    return AIMessageChunk(**fields)


def _begin_stream(model: Any, given: Any, options: dict[str, Any], is_async: bool) -> Call | None:
    options = options.copy()
    stop = options.pop("stop", None)
    # A model that cannot stream goes through invoke(), which is recorded there.
    if find_site() is None or not model._should_stream(
        async_api=is_async, **{**options, "stream": True}
    ):
        return None
    return _begin(model, lambda: model._convert_input(given).to_messages(), stop, options)


def _end_stream(call: Call, chunks: list[AIMessageChunk]) -> None:
    if chunks:
        _end(call, [message_chunk_to_message(add_ai_message_chunks(*chunks))])


def _unknown_inputs() -> Any:
    raise UnstorableValueError("The call cannot be recorded.")


def _keep_out_of_offline_replays(name: str) -> None:
    """For a method that reaches the provider without passing the wrappers."""
    if (original := getattr(BaseChatModel, name, None)) is None:
        return

    @wraps(original)
    def guarded(model: Any, *arguments: Any, **options: Any) -> Any:
        Call.begin(find_site(), "model", model.get_name(), _unknown_inputs)
        return original(model, *arguments, **options)

    setattr(BaseChatModel, name, guarded)


def _generate(
    model: Any, messages: Any, stop: Any = None, *rest: Any, _original: Any, **options: Any
) -> Any:
    if (call := _begin(model, lambda: messages, stop, options)) is None:
        return _original(model, messages, stop, *rest, **options)
    if call.is_reused:
        return _recorded_result(call)
    with call:
        result = _original(model, messages, stop, *rest, **options)
    _end(call, _replies(result))
    return result


async def _agenerate(
    model: Any, messages: Any, stop: Any = None, *rest: Any, _original: Any, **options: Any
) -> Any:
    if (call := _begin(model, lambda: messages, stop, options)) is None:
        return await _original(model, messages, stop, *rest, **options)
    if call.is_reused:
        return _recorded_result(call)
    with call:
        result = await _original(model, messages, stop, *rest, **options)
    _end(call, _replies(result))
    return result


def _stream(
    model: Any, input: Any, config: Any = None, *, _original: Any, **options: Any
) -> Iterator[Any]:
    call, chunks = _begin_stream(model, input, options, False), []
    if call and call.is_reused:
        yield _recorded_chunk(call)
        return
    try:
        for chunk in _original(model, input, config, **options):
            chunks.append(chunk)
            yield chunk
    except GeneratorExit:
        pass  # The node had read enough, and that much is what a replay gives it.
    if call:
        _end_stream(call, chunks)


async def _astream(
    model: Any, input: Any, config: Any = None, *, _original: Any, **options: Any
) -> AsyncIterator[Any]:
    call, chunks = _begin_stream(model, input, options, True), []
    if call and call.is_reused:
        yield _recorded_chunk(call)
        return
    async for chunk in _original(model, input, config, **options):
        chunks.append(chunk)
        yield chunk
    if call:
        _end_stream(call, chunks)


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
        for name, wrapper in wrappers.items():
            original = getattr(BaseChatModel, name)
            wrapper.__kwdefaults__ = {"_original": original}
            setattr(BaseChatModel, name, wraps(original)(wrapper))
        for name in unrecorded:
            _keep_out_of_offline_replays(name)
        vars(BaseChatModel.stream)["_records_calls"] = True
