"""Sends requests to a server, again if need be, and raises only StorageError."""

from __future__ import annotations

import os
import time
from collections.abc import Callable

import psycopg

from forkpoint.errors import StorageError
from forkpoint.storage.backends.dialect import Row
from forkpoint.storage.backends.postgres.connections import OwnPool, lender_for
from forkpoint.storage.backends.postgres.conninfo import Address
from forkpoint.storage.backends.postgres.errors import READ_ONLY, diagnose, is_transient
from forkpoint.storage.backends.postgres.protocol import Request

# A server that has never answered is more often a wrong address than a restart.
_FIRST_CONTACT_SECONDS = 3.0


class RetryingClient:
    def __init__(self, source: object, pool_size: int, retry_seconds: float) -> None:
        if isinstance(source, str):
            self._lender = None
            self.address = Address.parse(source)
        else:
            self._lender = lender_for(source)
            self.address = self._lender.address()
        self.size = self._lender.size if self._lender else pool_size
        self._own = OwnPool(self.address, self.size)
        self._pid = os.getpid()
        self._retry_seconds = retry_seconds
        self._answered = self._lender is not None

    def run(self, request: Request) -> list[Row]:
        """For a request that is safe to repeat as it is."""
        return self.run_once(lambda resent: request)

    def run_once(self, build: Callable[[bool], Request]) -> list[Row]:
        """`build` is told whether an earlier attempt may have been applied."""
        failed_at: float | None = None
        delay = 0.0
        while True:
            try:
                rows = self._send(build(failed_at is not None))
            except UnicodeEncodeError:
                failure = StorageError(
                    f"The connection to {self.address.name} cannot carry some of this text. "
                    "Use the UTF8 encoding, and no lone surrogates."
                )
                break
            except psycopg.Error as error:
                failed_at = failed_at or time.monotonic()
                if error.sqlstate == READ_ONLY:
                    self._own.drain()  # After a failover the same name leads to another server.
                if not is_transient(error) or time.monotonic() - failed_at >= self._retry_limit(
                    error
                ):
                    failure = diagnose(error, self.address)
                    break
            else:
                self._answered = True
                return rows
            time.sleep(delay)
            delay = min(0.25, delay * 2 or 0.01)
        # Raised out here so that it is not chained to psycopg's error, which holds the login.
        raise failure

    def close(self) -> None:
        self._own.close()

    def _retry_limit(self, error: psycopg.Error) -> float:
        if self._answered or "the database system is" in str(error):
            return self._retry_seconds
        return min(self._retry_seconds, _FIRST_CONTACT_SECONDS)

    def _send(self, request: Request) -> list[Row]:
        if self._lender is not None and self._pid == os.getpid():
            rows = self._lender.send(request)
            if rows is not None:
                return rows
        return self._own.send(request)
