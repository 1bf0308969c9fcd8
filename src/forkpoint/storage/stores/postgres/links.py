"""The ways to reach a server: the store's own pool, or a connection or pool of the user's."""

from __future__ import annotations

import asyncio
import inspect
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from concurrent.futures import wait
from contextlib import suppress
from typing import Any, TypeVar

import psycopg
from psycopg.pq import PipelineStatus, TransactionStatus

from forkpoint.storage.faults import StorageError
from forkpoint.storage.stores import refusals
from forkpoint.storage.stores.forks import ForkAware
from forkpoint.storage.stores.postgres.address import Address
from forkpoint.storage.stores.postgres.wire import Request, exchange
from forkpoint.storage.stores.sql import Row

T = TypeVar("T")

LOOP_PATIENCE = 30.0


class OwnPool(ForkAware):
    """Connections opened on demand by the calling thread.

    psycopg_pool connects in the background, where a wrong password shows only as a timeout.
    """

    def __init__(self, address: Address, size: int) -> None:
        self.address = address
        self.size = size
        self._slots = threading.Semaphore(size)
        self._idle: list[psycopg.Connection[Any]] = []
        self._inherited: list[psycopg.Connection[Any]] = []
        self._closed = False
        self.watch_forks()

    def __del__(self) -> None:
        self.drain()

    def send(self, request: Request) -> list[Row]:
        with self._slots:
            connection = self._take()
            try:
                return connection.wait(exchange(connection.pgconn, "utf-8", request))
            finally:
                if connection.pgconn.transaction_status == TransactionStatus.IDLE:
                    self._idle.append(connection)
                else:
                    connection.close()
                    self.drain()  # Whatever broke this one has probably broken the others.
                if self._closed:
                    self.drain()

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
        self._slots = threading.Semaphore(self.size)

    def _take(self) -> psycopg.Connection[Any]:
        if self._closed:
            raise refusals.closed()
        with suppress(IndexError):
            return self._idle.pop()
        return self.address.connect()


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
        # A long query of the user's must not keep leases from being renewed.
        if not self._connection.lock.acquire(timeout=1):
            return None
        try:
            return _send(self._connection, request) if _is_free(self._connection, request) else None
        finally:
            self._connection.lock.release()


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
        return _run_on(self._loop, self._send(request)) if self._loop.is_running() else None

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
        self.size = pool.max_size

    def address(self) -> Address:
        conninfo, overrides = self._pool.conninfo, self._pool.kwargs
        if callable(conninfo) or callable(overrides):
            return _UnknownAddress({})
        return Address.parse(conninfo or "", overrides)

    def send(self, request: Request) -> list[Row] | None:
        connection = self._pool.getconn()
        try:
            return _send(connection, request)
        finally:
            self._pool.putconn(connection)


class _AsyncPool(_Pool):
    def send(self, request: Request) -> list[Row] | None:
        # A pool is often made before its loop exists, and only its workers know which that is.
        workers = getattr(self._pool, "_workers", None)
        if workers is None:
            raise StorageError(
                "This version of psycopg-pool does not show which event loop your pool runs on. "
                "Make the saver with from_conn_string(), or upgrade forkpoint."
            )
        if self._pool.closed or not workers:
            raise StorageError("Your connection pool is not open. Call `await pool.open()` first.")
        return _run_on(workers[0].get_loop(), self._send(request))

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
    return connection.wait(exchange(connection.pgconn, connection.info.encoding, request))


async def _send_async(connection: psycopg.AsyncConnection[Any], request: Request) -> list[Row]:
    return await connection.wait(exchange(connection.pgconn, connection.info.encoding, request))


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


def _run_on(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> T:
    """Run `work` on the user's loop and wait here, for as long as that loop keeps turning."""
    if _running_loop() is loop or not loop.is_running():
        work.close()
        raise _loop_is_stuck()
    future = asyncio.run_coroutine_threadsafe(work, loop)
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
