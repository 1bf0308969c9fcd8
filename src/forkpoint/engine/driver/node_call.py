"""The effect that calls the user's code."""

from __future__ import annotations

import sys
import time
from collections.abc import Awaitable, Mapping
from contextvars import copy_context
from types import CoroutineType
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from forkpoint.engine.blueprint import Action, refuse_sync_timeout
from forkpoint.engine.frame import Scope
from forkpoint.errors import NodeCancelledError, NodeTimeoutError
from forkpoint.types import TimeoutPolicy

if TYPE_CHECKING:
    import asyncio


class Invoke:
    __slots__ = ("action", "arguments", "keywords", "scope", "timeout")

    def __init__(
        self,
        scope: Scope,
        action: Action,
        arguments: tuple[Any, ...],
        keywords: Mapping[str, Any] | None = None,
        timeout: TimeoutPolicy | None = None,
    ) -> None:
        self.scope = scope
        self.action = action
        self.arguments = arguments
        self.keywords = keywords
        self.timeout = timeout

    def run(self) -> Any:
        if self.action.function is None:
            raise self._needs_async()
        result = copy_context().run(self._call, self.action.function)
        if type(result) is CoroutineType:
            result.close()
            raise self._needs_async()
        return result

    async def arun(self) -> Any:
        import asyncio

        action, loop = self.action, asyncio.get_running_loop()
        self.scope.loop = loop
        if action.coroutine is not None:
            task = loop.create_task(self._await())
            return _unwrapped(
                await (self._within_timeout(task, self.timeout) if self.timeout else task)
            )
        if self.timeout:
            raise refuse_sync_timeout(self.scope.name)
        calls = self.scope.frame.run.thread_calls
        result = await loop.run_in_executor(None, calls.call, copy_context().run, self._call_sync)
        if type(result) is CoroutineType:
            return _unwrapped(await loop.create_task(self._await(result)))
        return result

    def _call(self, function: Any) -> Any:
        self.scope.activate()
        try:
            if self.action.parameters or self.keywords:
                extras = self.scope.provide(self.action.parameters)
                return function(*self.arguments, **{**extras, **(self.keywords or {})})
            return function(*self.arguments)
        except BaseException as error:
            if self._looks_like_cancellation(error):
                raise NodeCancelledError(self.scope.name) from error
            raise

    def _looks_like_cancellation(self, error: BaseException) -> bool:
        """Whether the node itself raised a CancelledError. asyncio converts a thread pool's too."""
        modules = ("asyncio", "concurrent.futures") if self.scope.loop else ("asyncio",)
        kinds = (getattr(sys.modules.get(name), "CancelledError", ()) for name in modules)
        return isinstance(error, tuple(kinds))

    def _call_sync(self) -> Any:
        try:
            return self._call(self.action.function)
        except StopIteration as error:  # It cannot travel through a future.
            raise RuntimeError(f"{self.action.name!r} raised StopIteration") from error

    async def _await(self, started: Awaitable[Any] | None = None) -> Any:
        import asyncio

        if started is not None:
            self.scope.activate()
        try:
            return await (started or self._call(self.action.coroutine))
        except asyncio.CancelledError as error:
            if cast("asyncio.Task[Any]", asyncio.current_task()).cancelling():
                raise
            raise NodeCancelledError(self.scope.name) from error
        except (KeyboardInterrupt, SystemExit) as error:
            # Raised in a task, these would stop the event loop before the run could clean up.
            return _Escaped(error)

    async def _within_timeout(self, task: asyncio.Task[Any], policy: TimeoutPolicy) -> Any:
        import asyncio

        scope = self.scope
        run_limit, idle_limit = cast("tuple[Any, Any]", (policy.run_timeout, policy.idle_timeout))
        start = scope.last_heartbeat = scope.last_activity = time.monotonic()
        try:
            while not task.done():
                seen = scope.last_activity if policy.refresh_on == "auto" else scope.last_heartbeat
                ends: list[tuple[float, Any]] = [(start + run_limit, "run")] if run_limit else []
                ends += [(seen + idle_limit, "idle")] if idle_limit else []
                end, kind = min(ends)
                now = time.monotonic()
                if now >= end:
                    raise NodeTimeoutError(
                        scope.name,
                        now - start,
                        kind=kind,
                        idle_timeout=idle_limit,
                        run_timeout=run_limit,
                    )
                await asyncio.wait([task], timeout=end - now)
        except BaseException:
            task.cancel()
            # A subgraph must finish recording first, but a node that ignores the cancel is left.
            await asyncio.wait([task], timeout=1)
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
            raise
        return task.result()

    def _needs_async(self) -> TypeError:
        return TypeError(
            f"{self.action.name!r} is async, and the graph was called in the sync style. "
            "Use ainvoke(), astream() or aupdate_state()."
        )


def _unwrapped(result: Any) -> Any:
    if type(result) is _Escaped:
        raise result.error
    return result


class _Escaped(NamedTuple):
    error: BaseException
