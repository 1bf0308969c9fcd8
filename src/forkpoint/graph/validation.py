"""Checks of arguments that several parts of the public API share."""

from __future__ import annotations

import warnings
from collections.abc import Container, Mapping, Sequence
from typing import Any

from forkpoint.engine.blueprint import Blueprint
from forkpoint.engine.langgraph_values import native
from forkpoint.errors import ForkpointWarning
from forkpoint.types import CachePolicy, RetryPolicy
from forkpoint.warnings import (
    LangGraphDeprecatedSinceV05,
    LangGraphDeprecatedSinceV10,
    warn_deprecated,
)

_RENAMED = {
    "retry": ("retry_policy", LangGraphDeprecatedSinceV05),
    "input": ("input_schema", LangGraphDeprecatedSinceV05),
    "output": ("output_schema", LangGraphDeprecatedSinceV05),
    "config_schema": ("context_schema", LangGraphDeprecatedSinceV10),
    "checkpoint_during": ("durability", LangGraphDeprecatedSinceV10),
}
_OUT_OF_SCOPE = {"trace_policy", "transformers"}


def or_old_name(value: Any, old: str, arguments: dict[str, Any]) -> Any:
    """`value` or, if that is None, the argument under its old name, which is taken out."""
    if old not in arguments:
        return value
    new, category = _RENAMED[old]
    warn_deprecated(
        f"`{old}` is deprecated and will be removed. Please use `{new}` instead.", category
    )
    given = arguments.pop(old)
    return given if value is None else value


def refuse_unsupported(where: str, arguments: Mapping[str, Any]) -> None:
    for name, value in arguments.items():
        if name not in _OUT_OF_SCOPE:
            raise TypeError(f"{where} has no argument {name!r}.")
        if value is not None:
            raise TypeError(f"{where}: forkpoint does not support {name!r}. Leave it out.")


def ignore_unknown(where: str, arguments: Mapping[str, Any], known: Any) -> None:
    """Ignore unknown arguments as LangGraph does, unless one looks like a misspelling.

    `known` is the function or the TypedDict whose annotations name the real arguments.
    """
    for name, value in arguments.items():
        from difflib import get_close_matches

        if name in _OUT_OF_SCOPE:
            refuse_unsupported(where, {name: value})
        elif meant := get_close_matches(name, known.__annotations__, 1, 0.85):
            raise TypeError(f"{where} has no argument {name!r}. Did you mean {meant[0]!r}?")
        else:
            text = f"{where} has no argument {name!r}, so it has no effect. Leave it out"
            hint = ", or put it in the config." if where == "A run" else "."
            warnings.warn(text + hint, ForkpointWarning, stacklevel=3)


def retry_policies(given: RetryPolicy | Sequence[RetryPolicy] | None) -> tuple[RetryPolicy, ...]:
    given = native(given)
    policies = (given,) if isinstance(given, RetryPolicy) else tuple(map(native, given or ()))
    if not all(isinstance(policy, RetryPolicy) for policy in policies):
        raise TypeError("retry_policy is a forkpoint.types.RetryPolicy, or a list of them.")
    return policies


def checked_cache_policy(given: CachePolicy[Any] | None) -> CachePolicy[Any] | None:
    given = native(given)
    if not isinstance(given, CachePolicy | None):
        raise TypeError("cache_policy is a forkpoint.types.CachePolicy, as in CachePolicy(ttl=60).")
    return given


def checked_cache(cache: Any) -> Any:
    """Return `cache` if it is None or has a cache's methods, as LangGraph's caches do."""
    methods = ("get", "aget", "set", "aset", "clear", "aclear")
    is_cache = not isinstance(cache, type) and all(hasattr(cache, name) for name in methods)
    if cache is not None and not is_cache:
        raise TypeError(
            "cache is an instance of forkpoint.cache.base.BaseCache, such as InMemoryCache(), "
            f"not a {type(cache).__name__}."
        )
    return cache


def breakpoints(
    blueprint: Blueprint, argument: str, names: str | Sequence[str] | None
) -> Container[str]:
    if names == "*":
        return blueprint.nodes
    chosen = [names] if isinstance(names, str) else list(names or ())
    for name in chosen:
        if name in blueprint.handler_names:
            if argument == "interrupt_before" and name not in blueprint.warned_keys:
                blueprint.warned_keys.add(name)
                warnings.warn(
                    f"interrupt_before names the error handler {name!r}, which starts within its "
                    "node's step, so the run will not pause. Call interrupt() in the handler.",
                    ForkpointWarning,
                    stacklevel=2,
                )
        elif name not in blueprint.nodes:
            raise ValueError(
                f"{argument} names {name!r}, which is not a node. "
                f"The nodes are: {blueprint.node_names()}."
            )
    return frozenset(chosen)
