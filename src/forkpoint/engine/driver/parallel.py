"""Running several programs at once: on threads in a sync run, as tasks in an async one."""

from __future__ import annotations

import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import copy_context
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from forkpoint.engine.driver.effects import Effect, Either, Program, acomplete, complete, waker
from forkpoint.errors import GraphDrained

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")

DEFAULT_THREADS = 32


class ThreadCalls:
    """The calls that a run has in progress on other threads, where nothing can stop them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._count = 0
        self._is_closed = False
        self._then: Callable[[], None] | None = None

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Count a call while it runs. The thread that makes the call must call this."""
        self.begin()
        try:
            return function(*arguments)
        finally:
            self.end()

    def begin(self) -> None:
        with self._lock:
            if self._is_closed:
                raise GraphDrained("its caller stopped")
            self._count += 1

    def end(self) -> None:
        with self._lock:
            self._count -= 1
            then = None if self._count else self._then
            self._is_closed = then is not None
        if then:
            then()

    @property
    def is_awaited(self) -> bool:
        """Whether `close` found calls in progress, so that its `then` is theirs to call."""
        return self._then is not None

    def close(self, then: Callable[[], None]) -> bool:
        """Return True if none is in progress. Otherwise the last one to end calls `then`."""
        with self._lock:
            self._then, self._is_closed = then if self._count else None, not self._count
            return self._is_closed


class Job(NamedTuple, Generic[T]):
    program: Program[T]
    cancellable: bool
    """False for sync code, which cannot be stopped, so its result may as well be kept."""


class JobPool(Generic[T]):
    """Runs jobs concurrently. It uses no Event or Condition, whose locks Ctrl-C can leave held."""

    def __init__(
        self, jobs: Sequence[Job[T]], limit: int | None, calls: ThreadCalls | None = None
    ) -> None:
        self._calls = calls or ThreadCalls()
        self._queue = deque(jobs)
        self._limit = limit
        self._results: deque[T] = deque()
        self._lock = threading.Lock()
        self._working = 0
        self._is_woken = False
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._wake_task: Callable[[], None] | None = None
        self._threads: list[threading.Thread] = []
        self._tasks: dict[asyncio.Task[None], Job[T]] = {}
        self._stopped = False
        self.escaped: BaseException | None = None
        """What a program raised, such as SystemExit."""

    @property
    def is_idle(self) -> bool:
        with self._lock:
            return not self._working and not self._queue

    def start(self) -> Effect:
        return Either(self._start_threads, self._start_tasks)

    def wait(self, seconds: float | None = None) -> Effect:
        """Wait until a job ends or `wake` is called."""
        return Either(lambda: self._block(seconds), lambda: self._suspend(seconds))

    def finish(self) -> Program[None]:
        """Run all the jobs to their end."""
        try:
            yield self.start()
            while not self.is_idle:
                yield self.wait()
        except BaseException:
            if cancelled := (yield from self.wind_down()):
                raise cancelled from None
            raise
        if self.escaped:
            raise self.escaped

    def wind_down(self, timeout: float | None = None) -> Program[BaseException | None]:
        """Stop everything and wait. A cancellation meanwhile is passed on, and then returned."""
        cancelled = None
        self.stop(everything=True)
        while not self.is_idle:
            try:
                yield self.wait(timeout)
            except BaseException as error:
                asyncio = sys.modules.get("asyncio")
                if not (asyncio and isinstance(error, asyncio.CancelledError)):
                    raise  # A second Ctrl-C skips the wait.
                cancelled = error
                self.stop(everything=True)
            if timeout:
                break
        return cancelled

    def take(self) -> list[T]:
        return [self._results.popleft() for _ in range(len(self._results))]

    def wake(self) -> None:
        if not self._is_woken:
            self._is_woken = True
            self._wakeups.put(None)
            if wake_task := self._wake_task:
                wake_task()

    def stop(self, *, everything: bool) -> None:
        """Start nothing more, and cancel what can be cancelled."""
        self._queue.clear()
        for task, job in self._tasks.items():
            if everything or (job.cancellable and not self._stopped):
                # Through the loop, so that a task that has not begun yet gets its first turn.
                task.get_loop().call_soon(task.cancel)
        self._stopped = True

    def _next_job(self) -> Job[T] | None:
        try:
            return self._queue.popleft()
        except IndexError:
            return None

    def _leave(self) -> None:
        with self._lock:
            self._working -= 1
        self.wake()

    def _start_threads(self) -> None:
        for _ in range(min(self._limit or DEFAULT_THREADS, len(self._queue))):
            thread = threading.Thread(None, copy_context().run, "forkpoint-task", (self._work,))
            thread.daemon = True
            thread.start()
            self._threads.append(thread)

    def _work(self) -> None:
        # The thread counts itself: after Ctrl-C in Thread.start(), no one else knows that it began.
        with self._lock:
            self._working += 1
        try:
            while job := self._next_job():
                self._results.append(self._calls.call(complete, job.program))
                if self._queue:
                    self.wake()
        except BaseException as error:
            self.escaped = error
            self._queue.clear()
        finally:
            self._leave()

    def _block(self, seconds: float | None) -> None:
        with suppress(Empty):
            self._wakeups.get(not (self._is_woken or self.is_idle), seconds)
        self._is_woken = False
        if self.is_idle:
            for thread in self._threads:
                thread.join()

    async def _start_tasks(self) -> None:
        import asyncio

        for _ in range(min(self._limit or sys.maxsize, len(self._queue))):
            job = self._queue.popleft()
            task = asyncio.create_task(self._awork(job))
            task.add_done_callback(lambda _: self._leave())
            self._tasks[task], self._working = job, self._working + 1

    async def _awork(self, job: Job[T] | None) -> None:
        import asyncio

        task: Any = asyncio.current_task()
        try:
            while job:
                self._tasks[task] = job
                self._results.append(await acomplete(job.program))
                if job := self._next_job():
                    self.wake()
        except BaseException as error:
            if not (self._stopped and isinstance(error, asyncio.CancelledError)):
                self.escaped = error
            self._queue.clear()

    async def _suspend(self, seconds: float | None) -> None:
        import asyncio

        loop = asyncio.get_running_loop()
        woken = loop.create_future()
        self._wake_task = wake = waker(woken)
        timer = None if seconds is None else loop.call_later(seconds, wake)
        try:
            if self._working and not self._is_woken:
                await woken
        finally:
            self._is_woken, self._wake_task = False, None
            if timer:
                timer.cancel()
