"""LangGraph's config dict, which exists only at the edge: merging it and reading it."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from forkpoint.active_task import active_task
from forkpoint.engine.frame import SCOPE_KEY, Scope
from forkpoint.engine.secrets import holds_secret, is_secret_name
from forkpoint.storage.saver import thread_key

Config = Mapping[str, Any]

_TOP_LEVEL = frozenset(
    [
        "tags",
        "metadata",
        "callbacks",
        "run_name",
        "run_id",
        "max_concurrency",
        "recursion_limit",
        "configurable",
    ]
)
_POSITION = ("checkpoint_ns", "checkpoint_id", "checkpoint_map")
_NOT_STORED = frozenset({"thread_id", "run_id", "source", "step", "parents", *_POSITION})
_OPAQUE = re.compile(r"[A-Za-z0-9+/]{16}|^(sk|pk|rk)[-_]")
"""Part of a value that looks like a credential."""


def merge(*configs: Config | None) -> dict[str, Any]:
    merged: dict[str, Any] = {"configurable": {}}
    for config in configs:
        if config is not None and not isinstance(config, Mapping):
            raise TypeError(
                "A config is a dict, such as {'configurable': {'thread_id': '1'}}, "
                f"not {type(config).__name__}."
            )
        for key, value in (config or {}).items():
            if value is None:
                continue
            if key in ("configurable", "metadata"):
                merged[key] = {**merged.get(key, {}), **value}
            elif key == "tags":
                merged[key] = list(dict.fromkeys([*merged.get(key, ()), *value]))
            elif key == "callbacks" and merged.get(key):
                from forkpoint.interop.langchain.callbacks import merge_callbacks

                merged[key] = merge_callbacks(merged[key], value)
            else:
                (merged if key in _TOP_LEVEL else merged["configurable"])[key] = value
    return merged


def resolve(
    bound: Config, given: Config | None, own_saver: object
) -> tuple[dict[str, Any], Scope | None, Scope | None]:
    """The config of a call, the task that makes it, and that task again if this is its subgraph."""
    config = merge(bound, given)
    explicit = config["configurable"]
    scope: Scope | None = explicit.get(SCOPE_KEY) or active_task.get()
    runnables = sys.modules.get("langchain_core.runnables.config")
    ambient = (runnables and runnables.var_child_runnable_config.get()) or (scope and scope.config)
    if ambient:
        inherited = {k: v for k, v in ambient.items() if k not in ("run_name", "run_id")}
        config = merge(inherited, config)
    if scope is None:
        return config, None, None
    if not scope.ended and not _has_own_thread(explicit, scope, own_saver):
        return config, scope, scope
    # A separate run, such as one that a node left behind: its caller's position does not apply.
    for key in (SCOPE_KEY, *_POSITION):
        if key not in explicit or SCOPE_KEY in explicit:
            config["configurable"].pop(key, None)
    return config, None if scope.ended else scope, None


def _has_own_thread(explicit: Config, scope: Scope, own_saver: object) -> bool:
    run, thread_id = scope.frame.run, explicit.get("thread_id")
    if thread_id is None:
        return False
    if own_saver not in (None, True, False, run.saver) and SCOPE_KEY not in explicit:
        return True
    return thread_id != run.thread_id and str(thread_id) != str(run.thread_id)


def thread_id_of(config: Config) -> Any:
    thread_id = config["configurable"].get("thread_id")
    if thread_id is None:
        raise ValueError(
            "A graph with a checkpointer needs a thread_id: pass the config "
            "{'configurable': {'thread_id': ...}}."
        )
    thread_key(thread_id)
    return thread_id


def position_of(config: Config) -> tuple[str, str | None]:
    configurable = config["configurable"]
    checkpoint_id = configurable.get("checkpoint_id")
    return configurable.get("checkpoint_ns") or "", str(checkpoint_id) if checkpoint_id else None


def stored_metadata(config: Config) -> dict[str, Any]:
    """The scalars of a config that go into each checkpoint. What looks secret is left out."""
    return {
        key: value
        for source in (config["configurable"], config.get("metadata", {}))
        for key, value in source.items()
        if isinstance(key, str)
        and type(value) in (str, int, float, bool)
        and _is_stored(key)
        and not (type(value) is str and holds_secret(value))
    }


def is_kept_for_langgraph(key: str, value: Any) -> bool:
    """Looser than `stored_metadata`, since programs on LangGraph find checkpoints by these."""
    name = key.removeprefix("langgraph_")
    if type(value) is bool or key == "run_id" or (name != key and name.endswith("_id")):
        name = "id"
    elif name.lower().endswith("key") and not _OPAQUE.search(str(value)):
        name += "_name"  # That lets `user_key` pass, and not `api_key`.
    return bool(stored_metadata({"configurable": {name: value}}))


@lru_cache(maxsize=1024)
def _is_stored(key: str) -> bool:
    if key in _NOT_STORED or key.startswith(("__", "langgraph_")):
        return False
    return not is_secret_name(key)


def positive(config: Config, key: str) -> int | None:
    value = config.get(key)
    if value is not None and (not isinstance(value, int | float) or value < 1):
        raise ValueError(f"config[{key!r}] must be a number that is at least 1, not {value!r}.")
    return None if value is None else int(min(value, sys.maxsize))
