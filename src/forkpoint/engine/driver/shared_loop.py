"""An event loop that stays open between calls, for clients and sessions that are bound to it."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Coroutine, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from contextvars import Context, copy_context
from typing import TYPE_CHECKING, Any, Self, TypeVar

if TYPE_CHECKING:
    import asyncio  # Imported on first use, since commands that only read need none of it.

T = TypeVar("T")

_SECONDS_BETWEEN_WAKES = 0.2
_SECONDS_BETWEEN_TURNS = 0.01
_SYNC_NODES = 32  # What a run has in a sync invoke. Threads start only when needed.


class SharedLoop:
    """Runs coroutines for blocking callers, on any number of threads. It opens on first use.

    The loop has no thread of its own: one of the callers runs it, and the others wait. So a lone
    caller's async nodes stay on its thread, with its thread-bound objects and its Ctrl-C.
    """

    def __init__(self) -> None:
        self.has_resources = False
        """Whether something was opened by `entered`, which may need the loop during any run."""
        self._runner: asyncio.Runner | None = None
        self._opening = threading.Lock()
        self._turn = threading.Lock()

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Return the coroutine's result. Ctrl-C cancels it, and is raised once it has ended."""
        import asyncio
        from concurrent.futures import Future, ThreadPoolExecutor, wait

        runner, running = self._open(), asyncio._get_running_loop()
        loop = runner.get_loop()
        if running is loop:  # A node is calling, so this loop is blocked until we return.
            with SharedLoop() as other:
                return other.run(coroutine)
        started: Future[asyncio.Task[T]] = Future()
        ended: Future[None] = Future()

        def start() -> None:
            started.set_result(task := loop.create_task(coroutine))
            task.add_done_callback(lambda _: ended.set_result(None))

        async def join() -> None:
            if own := asyncio.current_task():  # Else asyncio logs a SystemExit as unretrieved.
                own.add_done_callback(lambda task: task.cancelled() or task.exception())
            await started.result()

        def finish() -> None:
            while not ended.done():
                if not self._turn.acquire(blocking=False):
                    wait([ended], _SECONDS_BETWEEN_TURNS)
                    continue
                try:
                    runner.run(join())
                finally:
                    self._turn.release()

        loop.call_soon_threadsafe(start, context=Context() if running else copy_context())
        with ThreadPoolExecutor(1) as thread:

            def until_ended() -> None:
                if not running:
                    return finish()
                # A thread that runs another loop, as in a notebook, cannot run this one.
                finished = thread.submit(finish)
                while not finished.done():  # A Ctrl-C just before a wait does not end that wait.
                    wait([finished], _SECONDS_BETWEEN_WAKES)
                return finished.result()

            try:
                until_ended()
            except (KeyboardInterrupt, SystemExit):
                # After a second Ctrl-C the task is already being cancelled, and is left behind.
                if not (started.done() and started.result().cancelling()):
                    loop.call_soon_threadsafe(lambda: started.result().cancel())
                    with suppress(asyncio.CancelledError, Exception, SystemExit):
                        until_ended()
                raise
        return started.result().result()

    @contextmanager
    def entered(self, manager: AbstractAsyncContextManager[T]) -> Iterator[T]:
        """Hold an async context manager open. It is not told of an exception in the block."""
        import asyncio
        from concurrent.futures import Future

        opened: Future[T] = Future()
        is_released = asyncio.Event()

        # One task enters and exits, as task groups and anyio's cancel scopes require.
        async def hold() -> None:
            async with manager as value:
                opened.set_result(value)
                await is_released.wait()

        async def enter() -> asyncio.Task[None]:
            holder = asyncio.create_task(hold())
            try:
                either: list[asyncio.Future[Any]] = [holder, asyncio.wrap_future(opened)]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            except asyncio.CancelledError:
                holder.cancel()
                await asyncio.wait([holder])
                raise
            if holder.done():
                holder.result()
            return holder

        async def leave() -> None:
            is_released.set()
            await holder

        self.has_resources = True
        holder = self.run(enter())
        try:
            yield opened.result()
        finally:
            self.run(leave())

    @contextmanager
    def kept_running(self) -> Iterator[None]:
        """Run the loop between calls too, so that open sessions answer their servers' pings."""
        import asyncio
        from concurrent.futures import Future

        stop: Future[None] = Future()

        async def idle() -> None:
            await asyncio.wrap_future(stop)

        thread = threading.Thread(target=self.run, args=[idle()], name="forkpoint-loop")
        thread.daemon = True  # A node that blocks the loop must not keep the process alive.
        thread.start()
        try:
            yield
        finally:
            stop.set_result(None)
            thread.join(_SECONDS_BETWEEN_WAKES)

    def close(self) -> None:
        """Cancel what is left on the loop and close it, unless a caller is still running it."""
        runner = self._runner
        # Closing waits for sync nodes, which Ctrl-C cannot stop.
        if runner is None or isinstance(sys.exception(), KeyboardInterrupt):
            return
        import asyncio
        from concurrent.futures import ThreadPoolExecutor

        if not self._turn.acquire(blocking=False):
            return
        try:
            self._runner = None
            if asyncio._get_running_loop() is None:
                runner.close()
            else:
                with ThreadPoolExecutor(1) as thread:
                    thread.submit(runner.close).result()
        finally:
            self._turn.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> asyncio.Runner:
        import asyncio
        from concurrent.futures import ThreadPoolExecutor

        with self._opening:
            if self._runner is None:
                # Without a factory, a Runner replaces and then unsets the program's own loop.
                self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
                _keep_waking(loop := self._runner.get_loop())
                loop.set_default_executor(ThreadPoolExecutor(_SYNC_NODES, "forkpoint-node"))
                weakref.finalize(self, _discard, loop)
            return self._runner


def _keep_waking(loop: asyncio.AbstractEventLoop) -> None:
    # A Ctrl-C that comes just as the loop goes to sleep is noticed only when it next wakes.
    loop.call_later(_SECONDS_BETWEEN_WAKES, _keep_waking, loop, context=Context())


def _discard(loop: asyncio.AbstractEventLoop) -> None:
    if not loop.is_running():
        loop.close()
