"""The ways to reach a server: the store's own pool, or a connection or pool of the user's."""

from __future__ import annotations

import asyncio
import inspect
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

import psycopg
from psycopg.pq import PipelineStatus, TransactionStatus

from forkpoint.errors import StorageError
from forkpoint.storage.at_fork import ForkAware
from forkpoint.storage.backends import errors
from forkpoint.storage.backends.ctrl_c import shielded, take_into
from forkpoint.storage.backends.dialect import Row
from forkpoint.storage.backends.postgres.conninfo import Address
from forkpoint.storage.backends.postgres.protocol import Request, exchange

T = TypeVar("T")

LOOP_PATIENCE = 30.0
_UNLIMITED_POOL_SIZE = 8


class OwnPool(ForkAware):
    """Connections opened on demand by the calling thread.

    psycopg_pool connects in the background, where a wrong password shows only as a timeout.
    """

    def __init__(self, address: Address, size: int) -> None:
        self.address = address
        self.size = size
        self._slots = _slots(size)
        self._idle: list[psycopg.Connection[Any]] = []
        self._inherited: list[psycopg.Connection[Any]] = []
        self._closed = False
        self.watch_forks()

    def __del__(self) -> None:
        self.drain()

    def send(self, request: Request) -> list[Row]:
        slots = self._slots
        taken: list[None] = []
        try:
            take_into(taken, slots.get)
            return self._send(request)
        finally:
            if taken:
                slots.put(None)

    def drain(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def close(self) -> None:
        self._closed = True
        self.drain()

    def after_fork_in_child(self) -> None:
        self._inherited += self._idle  # Closing them would end the parent's sessions.
        self._idle = []
        self._slots = _slots(self.size)

    def _send(self, request: Request) -> list[Row]:
        if self._closed:
            raise errors.closed()
        held: list[psycopg.Connection[Any]] = []
        try:
            with suppress(IndexError):
                take_into(held, self._idle.pop)
            if not held:
                held.append(self.address.connect())
            return held[0].wait(exchange(held[0].pgconn, "utf-8", request))
        finally:
            if held and _is_idle(held[0]):
                self._idle += held
            elif held:
                held[0].close()
                self.drain()  # Whatever broke this one has probably broken the others.
            if self._closed:
                self.drain()


def _slots(count: int) -> SimpleQueue[None]:
    """A semaphore. That of `threading` is written in Python, so Ctrl-C can leave it locked."""
    slots: SimpleQueue[None] = SimpleQueue()
    for _ in range(count):
        slots.put(None)
    return slots


class Lender(ABC):
    """A connection or a pool of the user's. It is never closed or reconfigured."""

    size = 1

    @abstractmethod
    def address(self) -> Address: ...

    @abstractmethod
    def send(self, request: Request) -> list[Row] | None:
        """None if it cannot take the request now, so that the store's own pool must."""


class _Connection(Lender):
    def __init__(self, connection: Any) -> None:
        if connection.closed:
            raise _closed_by_user()
        self._connection = connection
        self._address = Address.of(connection)

    def address(self) -> Address:
        return self._address

    def send(self, request: Request) -> list[Row] | None:
        connection, lock = self._connection, self._connection.lock
        locked: list[bool] = []
        try:
            # A long query of the user's must not keep leases from being renewed.
            take_into(locked, partial(lock.acquire, timeout=1))
            if locked[0] and _is_free(connection, request):
                return _send(connection, request)
            return None
        finally:
            if locked == [True]:
                lock.release()


class _AsyncConnection(_Connection):
    def __init__(self, connection: Any) -> None:
        super().__init__(connection)
        loop = _running_loop()
        if loop is None:
            raise StorageError(
                "A saver on an AsyncConnection must be created inside that connection's event "
                "loop. Create it there, or use from_conn_string()."
            )
        self._loop = loop

    def send(self, request: Request) -> list[Row] | None:
        return (
            _run_on(self._loop, partial(self._send, request)) if self._loop.is_running() else None
        )

    async def _send(self, request: Request) -> list[Row] | None:
        connection = self._connection
        try:
            async with asyncio.timeout(1):
                await connection.lock.acquire()
        except TimeoutError:
            return None
        try:
            return await _send_async(connection, request) if _is_free(connection, request) else None
        finally:
            connection.lock.release()


class _UnknownAddress(Address):
    def connect(self) -> psycopg.Connection[Any]:
        raise StorageError(
            "A forked process cannot use its parent's pool, and only that pool knows how to "
            "connect. Create the pool and the saver after the fork."
        )


class _Pool(Lender):
    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self.size = pool.max_size or _UNLIMITED_POOL_SIZE  # A null pool has 0 for no limit.

    def address(self) -> Address:
        conninfo, overrides = self._pool.conninfo, self._pool.kwargs
        if callable(conninfo) or callable(overrides):
            return _UnknownAddress({})
        return Address.parse(conninfo or "", overrides)

    def send(self, request: Request) -> list[Row] | None:
        return shielded(partial(self._borrow, request))

    def _borrow(self, request: Request) -> list[Row]:
        connection = self._pool.getconn()
        try:
            return _send(connection, request)
        finally:
            self._pool.putconn(connection)


class _AsyncPool(_Pool):
    def __init__(self, pool: Any) -> None:
        super().__init__(pool)
        self._made_in = _running_loop()

    def send(self, request: Request) -> list[Row] | None:
        # A saver is often made before its pool's loop exists, and nothing public names that loop.
        workers = getattr(self._pool, "_workers", None)
        loop = workers[0].get_loop() if workers else self._made_in
        if loop is None and workers is None:
            raise StorageError(
                "This version of psycopg-pool does not show which event loop your pool runs on. "
                "Make the saver inside that loop, or with from_conn_string()."
            )
        if loop is None or self._pool.closed:
            raise StorageError("Your connection pool is not open. Call `await pool.open()` first.")
        return _run_on(loop, partial(self._send, request))

    async def _send(self, request: Request) -> list[Row]:
        connection = await self._pool.getconn()
        try:
            return await _send_async(connection, request)
        finally:
            await self._pool.putconn(connection)


def lender_for(source: Any) -> Lender:
    if isinstance(source, psycopg.Connection):
        return _Connection(source)
    if isinstance(source, psycopg.AsyncConnection):
        return _AsyncConnection(source)
    if hasattr(source, "getconn") and hasattr(source, "max_size"):
        return _AsyncPool(source) if inspect.iscoroutinefunction(source.getconn) else _Pool(source)
    raise TypeError(
        "A PostgreSQL saver needs a psycopg 3 connection or pool, or a connection string, "
        f"not {type(source).__name__}."
    )


def _send(connection: psycopg.Connection[Any], request: Request) -> list[Row]:
    pgconn = connection.pgconn
    try:
        return connection.wait(exchange(pgconn, connection.info.encoding, request))
    except BaseException:
        # An interrupt can leave the answer unread, and the connection then takes no other request.
        while pgconn.transaction_status == TransactionStatus.ACTIVE and pgconn.get_result():
            pass
        raise


async def _send_async(connection: psycopg.AsyncConnection[Any], request: Request) -> list[Row]:
    return await connection.wait(exchange(connection.pgconn, connection.info.encoding, request))


def _is_idle(connection: psycopg.BaseConnection[Any]) -> bool:
    pgconn = connection.pgconn
    return (
        pgconn.transaction_status == TransactionStatus.IDLE
        and pgconn.pipeline_status == PipelineStatus.OFF
    )


def _is_free(connection: psycopg.BaseConnection[Any], request: Request) -> bool:
    if connection.closed and not connection.broken:
        raise _closed_by_user()
    status = connection.pgconn.transaction_status
    return connection.pgconn.pipeline_status == PipelineStatus.OFF and (
        status == TransactionStatus.IDLE
        or (status == TransactionStatus.INTRANS and request.harmless)
    )


def _closed_by_user() -> StorageError:
    return StorageError(
        "Your PostgreSQL connection was closed. Keep it open for as long as the saver is in "
        "use, or use from_conn_string()."
    )


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def _run_on(loop: asyncio.AbstractEventLoop, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Run `work` on the user's loop and wait here, for as long as that loop keeps turning."""
    if _running_loop() is loop or not loop.is_running():
        raise _loop_is_stuck()
    return shielded(lambda: _outcome(loop, asyncio.run_coroutine_threadsafe(work(), loop)))


def _outcome(loop: asyncio.AbstractEventLoop, future: Future[T]) -> T:
    turned_at = [time.monotonic()]
    while not wait([future], timeout=min(1, LOOP_PATIENCE / 4)).done:
        if not loop.is_running() or time.monotonic() - turned_at[-1] > LOOP_PATIENCE:
            future.cancel()
            break
        loop.call_soon_threadsafe(lambda: turned_at.append(time.monotonic()))
    if future.cancelled():
        raise _loop_is_stuck()
    return future.result()


def _loop_is_stuck() -> StorageError:
    return StorageError(
        "This saver uses an async connection or pool, whose event loop has stopped or is blocked, "
        "perhaps by this very call. Inside that loop use the async methods (ainvoke, aget_state), "
        "or make the saver with from_conn_string(), which serves both styles."
    )
