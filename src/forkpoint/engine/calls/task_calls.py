"""@task calls: they run beside the node that makes them, and each result is recorded."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from inspect import iscoroutinefunction
from typing import Any

from forkpoint.codec import freeze
from forkpoint.compat import signature_of
from forkpoint.engine.blueprint import Action, NodeSpec
from forkpoint.engine.calls.call_key import code_digest
from forkpoint.engine.calls.call_matching import Match
from forkpoint.engine.calls.recorded_calls import Call, CallInputs
from forkpoint.engine.driver.effects import Either, Program, acomplete, complete
from forkpoint.engine.driver.node_call import Invoke
from forkpoint.engine.driver.parallel import DEFAULT_THREADS
from forkpoint.engine.frame import Scope
from forkpoint.engine.loop.task import perform, wait_to_retry
from forkpoint.engine.node_cache import CacheEntry, policy_of
from forkpoint.engine.output import chunks
from forkpoint.errors import GraphBubbleUp, GraphInterrupt, is_invalid_resume
from forkpoint.storage.fork_writer import now
from forkpoint.storage.task_log import Returned

_creating = threading.Lock()


def start_call(
    scope: Scope, node: NodeSpec, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Any:
    """Return an asyncio future on an event loop, and a concurrent future anywhere else."""
    match = Match(scope, node, (args, dict(kwargs)))
    return scope.part(Calls).start(node, _call(scope, node, match, args, kwargs))


class Calls:
    """The calls of one attempt."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._futures: list[Any] = []
        self._runners: list[Any] = []
        self._pool: ThreadPoolExecutor | None = None
        self._slots: Any = None
        scope.finalizers = [*scope.finalizers, self.settle]

    def start(self, node: NodeSpec, program: Program[Any]) -> Any:
        asyncio: Any = sys.modules.get("asyncio")
        scope, limit = self._scope, self._scope.frame.options.max_concurrency
        if scope.loop is not None and asyncio._get_running_loop() is not None:
            future = asyncio.get_running_loop().create_future()
            runner = asyncio.ensure_future(self._run_into(future, program, limit))
            future.add_done_callback(lambda done: done.cancelled() and runner.cancel())
            self._runners.append(runner)
        elif scope.loop is not None and node.action and node.action.function is None:
            future = asyncio.run_coroutine_threadsafe(self._run_async(program, limit), scope.loop)
        else:
            with _creating:
                threads = limit or DEFAULT_THREADS
                self._pool = self._pool or ThreadPoolExecutor(threads, "forkpoint-call")
            call = scope.frame.run.thread_calls.call
            future = self._pool.submit(call, copy_context().run, complete, program)
        self._futures.append(future)
        return future

    async def _run_into(self, future: Any, program: Program[Any], limit: int | None) -> None:
        """Put any error in `future`: a KeyboardInterrupt raised by a task would stop the loop."""
        try:
            value = await self._run_async(program, limit)
        except BaseException as error:
            if not future.done():
                future.set_exception(error)
        else:
            if not future.done():
                future.set_result(value)

    async def _run_async(self, program: Program[Any], limit: int | None) -> Any:
        import asyncio

        self._slots = self._slots or asyncio.Semaphore(limit or sys.maxsize)
        async with self._slots:
            return await acomplete(program)

    def settle(self, error: BaseException | None) -> Program[None]:
        """Wait for every call, so that none outlives its node, and gather their interrupts."""
        abandon = error is not None and not (
            isinstance(error, GraphBubbleUp) or is_invalid_resume(error)
        )
        is_cancelled = abandon and not isinstance(error, Exception)
        yield Either(lambda: self._wait(abandon), lambda: self._await(abandon, is_cancelled))
        ended = [f.exception() for f in self._futures if f.done() and not f.cancelled()]
        pauses = [pause for pause in (error, *ended) if isinstance(pause, GraphInterrupt)]
        if pauses and (error is None or isinstance(error, GraphInterrupt)):
            asked = {question.id: question for pause in pauses for question in pause.args[0]}
            raise GraphInterrupt(tuple(asked.values()))

    def _wait(self, abandon: bool) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=abandon)

    async def _await(self, abandon: bool, is_cancelled: bool) -> None:
        import asyncio

        if abandon:
            for future in self._futures:
                future.cancel()
        # A cancelled run does not wait for other threads. It keeps its lease until they end.
        futures = self._runners if is_cancelled else (*self._futures, *self._runners)
        if waiting := [future for future in futures if not future.done()]:
            own = [asyncio.wrap_future(f) if isinstance(f, Future) else f for f in waiting]
            await asyncio.gather(*own, return_exceptions=True)
        if self._pool:
            self._pool.shutdown(wait=False)


def _call(
    outer: Scope, node: NodeSpec, match: Match, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Program[Any]:
    frame = outer.frame
    place, number = yield from match.wait()
    place = frame.run.questions.imported.name(outer.place_in_root, f"#{number}", place)
    scope = outer.within(node, place)
    scope.call_number = number
    assert node.action is not None
    if chunks.wants_tasks(frame):
        chunks.task_started(scope, (args, kwargs))
    if (key := (outer.index, scope.path)) in frame.progress.returned:
        read, links = frame.progress.returned[key]
        outer.remember(links)
        return read()
    if match.is_new:  # After a crash, this call and no other must get its idempotency key.
        yield from frame.run.save()
    if frame.run.session is not None:
        frame.run.session.check()  # Do not start a call whose result cannot be stored.
    source = node.action.source
    site = scope.call_site()

    def inputs(class_lines: bool = True) -> Any:
        given = code_digest(source, class_lines), args, dict(kwargs)
        return frame.untracked.without(given, frame.position.values) if frame.untracked else given

    call = Call.begin(site, "task", node.name, lambda: CallInputs({}, inputs(False)), inputs)
    if call and call.stub:
        scope = outer.within(_stubbed(node, call.stub), place)
        scope.call_number = number
    cached = False
    if call and call.is_reused:
        value = call.recorded_value()
    else:
        try:
            with call or nullcontext():
                scope, value, cached = yield from _result(scope, args, kwargs)
        except Exception as error:
            if chunks.wants_tasks(frame) and not isinstance(error, GraphBubbleUp):
                chunks.task_ended(frame, scope.id, node.name, {}, error)
            raise
    if frame.recorder:
        image = freeze(value, f"the result of task {node.name!r}")
        returned = Returned(scope.index, scope.path, node.name, b"", scope.links, cached)
        frame.recorder.log.returned(returned, image, call.frozen(image) if call else None)
        yield from frame.run.save()
        frame.progress.returned[key] = partial(frame.recorder.thaw, image), scope.links
    else:
        frame.progress.returned[key] = lambda: value, scope.links
        if call:
            call.end(value)
    outer.remember(scope.links)
    scope.show_activity()
    _report(scope, value, cached)
    return value


def _report(scope: Scope, value: Any, cached: bool) -> None:
    frame, mark = scope.frame, {"__metadata__": {"cached": True}} if cached else {}
    frame.streams.emit(frame.nesting.namespace, "updates", {scope.name: value, **mark})
    if cached:
        chunks.cache_hit(frame, scope.id, scope.name, {"__return__": value})
    elif chunks.wants_tasks(frame):
        chunks.task_ended(frame, scope.id, scope.name, {"__return__": value})


def _result(
    scope: Scope, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Program[tuple[Scope, Any, bool]]:
    """The last attempt's scope, the result, and whether the cache gave it."""
    entry = None
    if scope.frame.options.cache is not None and (policy := policy_of(scope)):
        entry = CacheEntry(scope, policy, (args, kwargs))
        yield from entry.look_up()
        if entry.is_hit:
            return scope, entry.value, True
        entry.watch(scope)
    scope, value = yield from _attempts(scope, args, kwargs)
    if entry:
        entry.capture(value)
        entry.drop_if_uncacheable(scope)
        yield from entry.write()
    return scope, value, False


def _stubbed(node: NodeSpec, stub: Callable[..., Any]) -> NodeSpec:
    function, coroutine = (None, stub) if iscoroutinefunction(stub) else (stub, None)
    return replace(node, action=Action(node.name, function, coroutine, source=stub), timeout=None)


def _attempts(
    scope: Scope, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Program[tuple[Scope, Any]]:
    node, outer, started = scope.node, scope.outer, now()
    assert node.action is not None
    assert outer is not None
    while True:
        scope.started = started
        try:
            invoke = Invoke(scope, node.action, args, kwargs, node.timeout)
            given = _by_name(node.action.source, args, kwargs) if scope.frame.observers else args
            return scope, (yield from perform(scope, invoke, given))
        except Exception as error:
            if not (yield from wait_to_retry(scope, error)):
                raise
            failed, scope = scope, outer.within(node, scope.place)
            scope.attempt, scope.call_number = failed.attempt + 1, failed.call_number


def _by_name(function: Any, args: Any, kwargs: Any) -> Any:
    """A call's arguments as a trace shows them."""
    try:
        bound = signature_of(function).bind_partial(*args, **kwargs)
    except (TypeError, ValueError):
        return args  # The call itself will say what is wrong.
    bound.apply_defaults()
    return {name: value for name, value in bound.arguments.items() if name not in ("self", "cls")}
