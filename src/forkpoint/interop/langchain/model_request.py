"""What a chat model was asked: the settings that change its answer, without credentials."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from forkpoint.engine.calls.recorded_calls import MESSAGES, CallInputs
from forkpoint.engine.secrets import without_credentials, without_secrets

# Format 1's keys are made from these two, so they must not change.
_SETTINGS = (
    "model", "model_name", "model_id", "deployment_name", "temperature", "top_p", "top_k", "seed",
    "max_tokens", "max_output_tokens", "num_predict", "reasoning_effort", "thinking",
    "model_kwargs",
)  # fmt: skip
"""A model need not list these among its identifying parameters, but they change its answers."""
_TRANSPORT = {"stream", "streaming", "stream_options", "stream_usage", "run_manager", "config"}

_OWN_MODEL_SETTINGS = (*_SETTINGS, "stop", "stop_sequences", "base_url", "endpoint")
_DELIVERY = re.compile(
    r"timeout|retries|proxy|(^|_)client(_|$)|^http_|organization$|^ls_"
    r"|^(name|disable_streaming|require_finish_signal|validate_base_url|tiktoken_model_name)$"
)
"""Settings that say how a request travels, and not what it asks."""
_HOST, _WITHOUT_QUERY = re.compile(r"https?://[^/?#]*/?"), re.compile(r"https?://[^?#]*")
_SCHEMA_KEYS = {"function", "parameters", "input_schema", "function_declarations"}


def model_inputs(
    model: Any, messages: Sequence[Any], stop: Any, options: Mapping[str, Any]
) -> CallInputs:
    given = {**dict(_fields(model)), **model._identifying_params, **options}
    if isinstance(given.get("model_kwargs"), Mapping):
        given |= {**given.pop("model_kwargs"), **options}
    given = _asked(given if stop is None else {**given, "stop": stop})
    # A schema may name a field "password", but holds no value of one.
    schemas: dict[str, Any] = {
        key: given.pop(key) for key in ("functions", "response_format") if key in given
    }
    if isinstance(tools := given.pop("tools", None), list | tuple):
        schemas["tools"] = [tool for tool in tools if _is_schema(tool)]
        tools = [tool for tool in tools if not _is_schema(tool)]
    if tools:  # Such as an MCP server, with its address and its token.
        given["provider_tools"] = tools
    settings, left_out = without_credentials(given), list[str]()
    shown = without_secrets(_with_bare_addresses(settings, left_out), left_out)
    shown = {"class": type(model).__name__, **shown, **schemas}
    first = next((n for n, m in enumerate(messages) if m.type != "system"), len(messages))
    request = {"settings": shown, "system": messages[:first], MESSAGES: messages[first:]}
    # What only looks like a secret, or cannot be stored, may still change the answer.
    return CallInputs(request, settings if left_out else None)


def format_1_model_inputs(
    model: Any, messages: Sequence[Any], stop: Any, options: Mapping[str, Any]
) -> Any:
    fields = vars(model)
    settings = {name: fields[name] for name in _SETTINGS if name in fields}
    settings |= {**model._identifying_params, **options, "stop": stop}
    chosen = {
        k: _plain(v)
        for k, v in sorted(settings.items())
        if k not in _TRANSPORT and not k.startswith("ls_")
    }
    return type(model).__name__, chosen, messages


def _fields(model: Any) -> Iterator[tuple[str, Any]]:
    """A provider's fields are all settings. A program's own model may also count its calls."""
    values = vars(model)
    provider = next((kind for kind in type(model).__mro__ if _is_provider(kind)), None)
    declared = getattr(provider, "model_fields", {})
    yield from ((n, values[n]) for n in _OWN_MODEL_SETTINGS if n in values and n not in declared)
    for name, field in declared.items():
        # Without the defaults, a release of the provider that adds a field changes no key.
        if not field.exclude and (name in _SETTINGS or values.get(name) != field.default):
            yield name, values.get(name)
    # OpenAI's client also takes its address from a variable that no field shows.
    if address := getattr(values.get("root_client"), "base_url", None):
        yield "openai_api_base", str(address)


def _is_provider(kind: type) -> bool:
    package = kind.__module__.partition(".")[0]
    return package.startswith("langchain_") and package != "langchain_core"


def _asked(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _plain(value)
        for name, value in sorted(settings.items())
        if value is not None and name not in _TRANSPORT and not _DELIVERY.search(name)
    }


def _with_bare_addresses(value: Any, left_out: list[str], name: str = "") -> Any:
    """A query, or the path of an MCP server, may be a credential under any name."""
    if isinstance(value, dict) and name not in ("default_query", "extra_query"):
        return {key: _with_bare_addresses(item, left_out, key) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_bare_addresses(item, left_out) for item in value]
    if isinstance(value, dict):
        left_out.append(name)
        return list(value)
    pattern = _HOST if name in ("url", "server_url") else _WITHOUT_QUERY
    if isinstance(value, str) and (bare := pattern.match(value)) and bare[0] != value:
        left_out.append(name)
        return f"{bare[0]}..."
    return value


def _is_schema(tool: Any) -> bool:
    return isinstance(tool, dict) and not _SCHEMA_KEYS.isdisjoint(tool)


def _plain(setting: Any) -> Any:
    """A class given as a response format stands for its schema."""
    if isinstance(setting, type) and hasattr(setting, "model_json_schema"):
        return json.dumps(setting.model_json_schema())
    return setting
