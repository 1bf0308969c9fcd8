"""Checks of arguments that several parts of the public API share."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import Any

from forkpoint.engine.blueprint import Blueprint
from forkpoint.engine.langgraph_values import native
from forkpoint.types import RetryPolicy

_RENAMED = {
    "retry": "retry_policy",
    "input": "input_schema",
    "output": "output_schema",
    "config_schema": "context_schema",
    "checkpoint_during": "durability",
}
_OUT_OF_SCOPE = {"cache", "cache_policy", "trace_policy", "transformers"}


def refuse_unsupported(where: str, arguments: Mapping[str, Any]) -> None:
    for name, value in arguments.items():
        if name in _RENAMED:
            raise TypeError(f"{where} does not take {name!r}, an old name. Use {_RENAMED[name]!r}.")
        if name not in _OUT_OF_SCOPE:
            raise TypeError(f"{where} has no argument {name!r}.")
        if value is not None:
            raise TypeError(f"{where}: forkpoint does not support {name!r}. Leave it out.")


def retry_policies(given: RetryPolicy | Sequence[RetryPolicy] | None) -> tuple[RetryPolicy, ...]:
    given = native(given)
    policies = (given,) if isinstance(given, RetryPolicy) else tuple(map(native, given or ()))
    if not all(isinstance(policy, RetryPolicy) for policy in policies):
        raise TypeError("retry_policy is a forkpoint.types.RetryPolicy, or a list of them.")
    return policies


def breakpoints(
    blueprint: Blueprint, argument: str, names: str | Sequence[str] | None
) -> Container[str]:
    if names == "*":
        return blueprint.nodes
    chosen = [names] if isinstance(names, str) else list(names or ())
    for name in chosen:
        if name not in blueprint.nodes:
            raise ValueError(
                f"{argument} names {name!r}, which is not a node. "
                f"The nodes are: {blueprint.node_names()}."
            )
    return frozenset(chosen)
