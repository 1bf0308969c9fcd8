"""Running several programs at once: on threads in a sync run, as tasks in an async one."""

from __future__ import annotations

import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import copy_context
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from forkpoint.engine.driving.effects import Effect, Either, Program, acomplete, complete, waker

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")

DEFAULT_THREADS = 32


class Job(NamedTuple, Generic[T]):
    program: Program[T]
    cancellable: bool
    """False for sync code, which cannot be stopped, so its result may as well be kept."""


class Crew(Generic[T]):
    def __init__(self, jobs: Sequence[Job[T]], limit: int | None) -> None:
        self._queue = deque(jobs)
        self._limit = limit
        self._results: deque[T] = deque()
        self._lock = threading.Lock()
        self._working = 0
        self._signal = threading.Event()
        self._wake_task: Callable[[], None] | None = None
        self._threads: list[threading.Thread] = []
        self._tasks: dict[asyncio.Task[None], Job[T]] = {}
        self._stopped = False
        self.escaped: BaseException | None = None
        """What a program raised, such as SystemExit."""

    @property
    def is_idle(self) -> bool:
        return not self._working

    def start(self) -> Effect:
        return Either(self._start_threads, self._start_tasks)

    def wait(self, seconds: float | None = None) -> Effect:
        """Wait for news or for `wake`."""
        return Either(lambda: self._block(seconds), lambda: self._suspend(seconds))

    def finish(self) -> Program[None]:
        """Run all the jobs to their end."""
        yield self.start()
        try:
            while not self.is_idle:
                yield self.wait()
        except BaseException:
            if cancelled := (yield from self.wind_down()):
                raise cancelled from None
            raise
        if self.escaped:
            raise self.escaped

    def wind_down(self, patience: float | None = None) -> Program[BaseException | None]:
        """Stop everything and wait. A cancellation meanwhile is passed on, and then returned."""
        cancelled = None
        self.stop(everything=True)
        while not self.is_idle:
            try:
                yield self.wait(patience)
            except BaseException as error:
                asyncio = sys.modules.get("asyncio")
                if not (asyncio and isinstance(error, asyncio.CancelledError)):
                    raise  # A second Ctrl-C means now.
                cancelled = error
                self.stop(everything=True)
            if patience:
                break
        return cancelled

    def take(self) -> list[T]:
        return [self._results.popleft() for _ in range(len(self._results))]

    def wake(self) -> None:
        if not self._signal.is_set():
            self._signal.set()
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

    def _first_jobs(self, limit: int) -> list[Job[T]]:
        first = [self._queue.popleft() for _ in range(min(limit, len(self._queue)))]
        self._working = len(first)
        return first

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
        first = self._first_jobs(self._limit or DEFAULT_THREADS)
        try:
            for job in first:
                work = (self._work, job)
                thread = threading.Thread(
                    None, copy_context().run, "forkpoint-task", work, daemon=True
                )
                thread.start()
                self._threads.append(thread)
        finally:
            for _ in first[len(self._threads) :]:
                self._leave()

    def _work(self, job: Job[T] | None) -> None:
        try:
            while job:
                self._results.append(complete(job.program))
                if job := self._next_job():
                    self.wake()
        except BaseException as error:
            self.escaped = error
        finally:
            self._leave()

    def _block(self, seconds: float | None) -> None:
        if self._working:
            self._signal.wait(seconds)
            self._signal.clear()
        if not self._working:
            for thread in self._threads:
                thread.join()

    async def _start_tasks(self) -> None:
        import asyncio

        for job in self._first_jobs(self._limit or len(self._queue)):
            task = asyncio.create_task(self._awork(job))
            task.add_done_callback(lambda _: self._leave())
            self._tasks[task] = job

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

    async def _suspend(self, seconds: float | None) -> None:
        import asyncio

        loop = asyncio.get_running_loop()
        woken = loop.create_future()
        self._wake_task = wake = waker(woken)
        timer = None if seconds is None else loop.call_later(seconds, wake)
        try:
            if self._working and not self._signal.is_set():
                await woken
        finally:
            self._signal.clear()
            self._wake_task = None
            if timer:
                timer.cancel()
