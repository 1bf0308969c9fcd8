"""Workflows as plain functions: an `@entrypoint` calls `@task`s, whose results are recorded."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial, wraps
from typing import Any, Generic, ParamSpec, Protocol, TypeVar, overload

from forkpoint.active_task import current_task
from forkpoint.codec import Classes
from forkpoint.compat import annotations_of
from forkpoint.constants import END, PREVIOUS
from forkpoint.engine import node_cache
from forkpoint.engine.blueprint import Action, Blueprint, NodeSpec, View, refuse_sync_timeout
from forkpoint.engine.calls.task_calls import start_call
from forkpoint.engine.channels import Channel, Write
from forkpoint.engine.driver.effects import acomplete, complete
from forkpoint.graph import callables
from forkpoint.graph.compiled import CompiledStateGraph
from forkpoint.graph.validation import (
    checked_cache,
    checked_cache_policy,
    or_old_name,
    refuse_unsupported,
    retry_policies,
)
from forkpoint.types import CachePolicy, Checkpointer, RetryPolicy, TimeoutPolicy

__all__ = ["entrypoint", "task"]

P = ParamSpec("P")
R = TypeVar("R")
S = TypeVar("S")

_Retry = RetryPolicy | Sequence[RetryPolicy] | None
_Timeout = float | timedelta | TimeoutPolicy | None
_Cached = CachePolicy[Any] | None


class _Task(Protocol[P]):
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Any: ...
    def clear_cache(self, cache: Any) -> None: ...
    async def aclear_cache(self, cache: Any) -> None: ...


@overload
def task(function: Callable[P, Any], /) -> _Task[P]: ...
@overload
def task(
    *,
    name: str | None = None,
    retry_policy: _Retry = None,
    cache_policy: _Cached = None,
    timeout: _Timeout = None,
) -> Callable[[Callable[P, Any]], _Task[P]]: ...
def task(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    retry_policy: _Retry = None,
    cache_policy: _Cached = None,
    timeout: _Timeout = None,
    **unsupported: Any,
) -> Any:
    """Make calls of a function return a future. A finished call is not repeated on resume.

    Call it from a node or an `@entrypoint`, then use `.result()` or `await`.

    Args:
        function: A sync or async function whose result can be stored.
        name: Shown in streams and the debugger. By default, the function's.
        retry_policy: When a failed call runs again.
        cache_policy: Lets the calling graph's `cache` answer for it. The task's
            `clear_cache(cache)` and `aclear_cache(cache)` delete its entries.
        timeout: Limits one attempt of an async task: seconds, or a `TimeoutPolicy`.
    """
    retry_policy = or_old_name(retry_policy, "retry", unsupported)
    refuse_unsupported("@task", unsupported)
    if function is None:
        return partial(
            task, name=name, retry_policy=retry_policy, cache_policy=cache_policy, timeout=timeout
        )
    action = callables.make_action(name or callables.name_of(function) or "task", function)
    node = _node(action, retry_policy, timeout)
    node.cache_policy = checked_cache_policy(cache_policy)
    positions = {p.name: index for index, p in enumerate(callables.parameters_of(function))}

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        scope = current_task(f"The task {action.name!r}")
        missing = tuple(p for p in action.parameters if positions[p[0]] >= len(args))
        called = node
        if missing != action.parameters:  # The caller passed its own `config`, say.
            called = replace(node, action=replace(action, parameters=missing))
        return start_call(scope, called, args, kwargs)

    vars(call).update(_is_task=True, cache_policy=node.cache_policy, **_cache_methods(node))
    return call


def _cache_methods(node: NodeSpec) -> dict[str, Any]:
    namespaces = [node_cache.namespace_of(node, is_call=True)]

    def clear_cache(cache: Any) -> None:
        complete(node_cache.clear(checked_cache(cache), namespaces))

    async def aclear_cache(cache: Any) -> None:
        await acomplete(node_cache.clear(checked_cache(cache), namespaces))

    return {"clear_cache": clear_cache, "aclear_cache": aclear_cache}


class entrypoint:  # noqa: N801
    """Make a function of one input into a graph.

    A parameter named `previous` gets what the function's last run on the thread saved.

    Args:
        checkpointer: The saver that keeps its threads.
        store: Any object, which the function gets as `store`.
        cache: A `BaseCache`, for the results of whatever has a `cache_policy`.
        context_schema: The type of `runtime.context`.
        record_calls: Whether model and tool calls are stored, for recorded replay.
        store_context: Store each run's context without its secrets, or only these fields of
            it, so that replays have it.
        retry_policy: When the function runs again after a failure.
        cache_policy: For the function's own result, and for its tasks that have no policy.
        timeout: Limits one attempt of an async function: seconds, or a `TimeoutPolicy`.

    Example:
        @entrypoint(checkpointer=MemorySaver())
        def order(item: str) -> float:
            return look_up(item).result()  # look_up is an @task.

        order.invoke("lamp", {"configurable": {"thread_id": "order-17"}})
    """

    @dataclass(frozen=True, kw_only=True)
    class final(Generic[R, S]):  # noqa: N801
        """Return `value` to the caller, and keep `save` as the next run's `previous`."""

        value: R
        save: S

    def __init__(
        self,
        checkpointer: Checkpointer = None,
        store: Any = None,
        cache: Any = None,
        *,
        context_schema: type | None = None,
        record_calls: bool = True,
        store_context: bool | Collection[str] = False,
        retry_policy: _Retry = None,
        cache_policy: _Cached = None,
        timeout: _Timeout = None,
        **unsupported: Any,
    ) -> None:
        context_schema = or_old_name(context_schema, "config_schema", unsupported)
        retry_policy = or_old_name(retry_policy, "retry", unsupported)
        refuse_unsupported("@entrypoint", unsupported)
        if callable(checkpointer):
            raise TypeError("Write @entrypoint() with parentheses.")
        self.context_schema, self.retry_policy = context_schema, retry_policy
        self.cache, self.cache_policy = cache, checked_cache_policy(cache_policy)
        self._node = partial(_node, retry_policy=retry_policy, timeout=timeout)
        self._graph = partial(
            CompiledStateGraph,
            checkpointer=checkpointer,
            cache=cache,
            store=store,
            context_schema=context_schema,
            record_calls=record_calls,
            store_context=store_context,
        )

    def __call__(self, function: Callable[..., Any]) -> CompiledStateGraph:
        name = callables.name_of(function) or "entrypoint"
        if not callables.parameters_of(function):
            raise ValueError(f"The entrypoint {name!r} needs a parameter for its input.")
        node = self._node(callables.make_entry_action(name, function))
        node.to_writes = _result_writes
        blueprint = Blueprint(
            name="LangGraph",
            nodes={name: node},
            channels={END: Channel(), PREVIOUS: Channel()},
            input_keys=(),
            output_keys=END,
            state_keys=END,
            classes=Classes(annotations_of(function).values()),
            entry=name,
            cache_policy=self.cache_policy,
        )
        return self._graph(blueprint)


def _node(action: Action, retry_policy: _Retry, timeout: _Timeout) -> NodeSpec:
    limit = TimeoutPolicy.coerce(timeout)
    if limit and action.coroutine is None:
        raise refuse_sync_timeout(action.name)
    return NodeSpec(
        action.name, action, View(()), retry=retry_policies(retry_policy), timeout=limit
    )


def _result_writes(result: Any) -> list[Write]:
    if isinstance(result, entrypoint.final):
        return [(END, result.value), (PREVIOUS, result.save)]
    return [(END, result), (PREVIOUS, result)]
