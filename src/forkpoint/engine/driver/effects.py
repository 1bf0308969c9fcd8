"""What the engine asks for when it has to wait, and the two drivers that provide it.

The engine is written once, as generators ("programs") that yield effects. The sync driver
performs an effect with `run` and the async driver with `arun`. asyncio is imported only by async
runs, because it is slow to load.
"""

from __future__ import annotations

import _thread
import sys
import time
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias, TypeVar, cast

from forkpoint.storage.saver import BaseCheckpointSaver
from forkpoint.storage.session import Session

if TYPE_CHECKING:
    import asyncio
    from concurrent.futures import Future

T = TypeVar("T")


class Effect(Protocol):
    def run(self) -> Any: ...
    def arun(self) -> Awaitable[Any]: ...


class Emit(NamedTuple):
    """Hand a chunk to whoever is iterating."""

    chunk: Any


Program: TypeAlias = Generator[Effect | Emit, Any, T]


class StreamClosed(BaseException):
    """The consumer has left. Unlike GeneratorExit, this lets a program wait while it cleans up."""


class Either(NamedTuple):
    """An effect given as its two forms."""

    run: Callable[[], Any]
    arun: Callable[[], Awaitable[Any]]


class Sleep(NamedTuple):
    seconds: float

    def run(self) -> None:
        time.sleep(self.seconds)

    async def arun(self) -> None:
        import asyncio

        await asyncio.sleep(self.seconds)


class UseStore(NamedTuple):
    """Call a function that may block on the saver's store."""

    saver: BaseCheckpointSaver
    function: Callable[[], Any]

    def run(self) -> Any:
        return self.function()

    async def arun(self) -> Any:
        if not self.saver.store.blocking:
            return self.function()
        return await Settle(self.saver._background().call(self.function)).arun()


class CommitSession(NamedTuple):
    saver: BaseCheckpointSaver
    session: Session

    def run(self) -> None:
        self.session.commit()

    async def arun(self) -> None:
        if not self.saver.store.blocking:
            return self.session.commit()
        group = self.saver._background().commit_in_group(self.session)
        await _despite_cancel(group.ended.is_set, group.ended.wait)
        if group.error is not None:
            raise group.error
        return self.session.check()


class Settle(NamedTuple):
    """Wait for a storage call."""

    future: Future[Any]

    def run(self) -> Any:
        return self.future.result()

    async def arun(self) -> Any:
        await _despite_cancel(self.future.done, lambda: completion(self.future))
        return self.future.result()


async def _despite_cancel(is_done: Callable[[], bool], wait: Callable[[], Awaitable[Any]]) -> None:
    """A cancelled run still waits for its storage call, to know what it has to release."""
    import asyncio

    cancelled = None
    while not is_done():
        try:
            await wait()
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        raise cancelled


def completion(future: Future[Any]) -> asyncio.Future[None]:
    """An asyncio future that is done when `future` is. Cancelling it leaves `future` alone."""
    import asyncio

    woken = asyncio.get_running_loop().create_future()
    future.add_done_callback(waker(woken))
    return woken


def waker(woken: Any) -> Callable[..., None]:
    """A function that completes an asyncio future from any thread."""

    def complete() -> None:
        if not woken.done():
            woken.set_result(None)

    def wake(*_: object) -> None:
        if not woken.done():
            with suppress(RuntimeError):  # The loop has closed.
                woken.get_loop().call_soon_threadsafe(complete)

    return wake


def is_suspended(program: Program[Any]) -> bool:
    """Whether it has begun and not ended."""
    return bool(cast(Any, program).gi_suspended)


def complete(program: Program[T]) -> T:
    """Run a program that emits nothing. Whatever is raised meanwhile, Ctrl-C too, goes to it."""
    send: Callable[[Any], Any] = program.send
    resume: Callable[[Any], Any] = send
    value: Any = None
    while True:
        try:
            while True:
                resume, value = send, resume(value).run()
        except BaseException as error:
            resume, value = program.throw, error
            if not program.gi_suspended:  # type: ignore[attr-defined]  # Ctrl-C can land in a call.
                value = None  # The error's traceback holds this frame: a cycle.
                if type(error) is StopIteration:
                    return cast(T, error.value)
                raise


async def acomplete(program: Program[T]) -> T:
    send: Callable[[Any], Any] = program.send
    resume: Callable[[Any], Any] = send
    value: Any = None
    while True:
        try:
            while True:
                resume, value = send, await resume(value).arun()
        except BaseException as error:
            resume, value = program.throw, error
            if not program.gi_suspended:  # type: ignore[attr-defined]
                value = None  # The error's traceback holds this frame: a cycle.
                if type(error) is StopIteration:
                    return cast(T, error.value)
                raise


def until_chunk(program: Program[Any], closing: bool = False) -> Program[Emit | None]:
    """The part of `program` up to its next chunk, or up to its end."""
    resume: Callable[[Any], Any] = program.throw if closing else program.send
    value: Any = StreamClosed() if closing else None
    while True:
        try:
            while type(effect := resume(value)) is not Emit:
                resume, value = program.send, (yield effect)
            return effect
        except BaseException as error:
            resume, value = program.throw, error
            if not program.gi_suspended:  # type: ignore[attr-defined]
                value = None  # The error's traceback holds this frame: a cycle.
                if isinstance(error, StopIteration | StreamClosed):
                    return None
                raise


_streaming: set[Program[Any]] = set()
"""Keeps a dropped stream's program from the collector, which would close it with no clean-up."""


def iterate(program: Program[Any]) -> Generator[Any, None, None]:
    """Yield a program's chunks, and let it clean up if the consumer leaves early."""
    # The cycle collector clears weak references to its garbage before it closes a generator.
    local: set[None] = set()
    reachable = weakref.ref(local, id)
    try:
        try:
            _streaming.add(program)
            while emitted := complete(until_chunk(program)):
                yield emitted.chunk
        except GeneratorExit:
            _close(program, in_collector=reachable() is None)
    except BaseException:
        _close(program, in_collector=False)
        raise
    finally:
        _streaming.discard(program)


def _close(program: Program[Any], in_collector: bool) -> None:
    # At exit the program's threads are gone, and others will see that this process has died.
    if is_suspended(program) and not sys.is_finalizing():
        closing = until_chunk(program, closing=True)
        if in_collector:  # It may have stopped this thread inside the store, with a lock held.
            _thread.start_new_thread(complete, (closing,))
        else:
            complete(closing)


async def aiterate(program: Program[Any]) -> AsyncGenerator[Any, None]:
    try:
        _streaming.add(program)
        while emitted := await acomplete(until_chunk(program)):
            yield emitted.chunk
    except BaseException:
        if is_suspended(program):
            await acomplete(until_chunk(program, closing=True))
        raise
    finally:
        _streaming.discard(program)


def collect(program: Program[Any]) -> Program[list[Any]]:
    """Run a program, and return all its chunks."""
    chunks = []
    try:
        while emitted := (yield from until_chunk(program)):
            chunks.append(emitted.chunk)
    except BaseException:
        if is_suspended(program):
            yield from until_chunk(program, closing=True)
        raise
    return chunks
