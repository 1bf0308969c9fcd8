"""What every request of one server shares."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any

from fastapi import Depends, Request

from forkpoint.errors import StorageError
from forkpoint.web.actions import Actions
from forkpoint.web.backtests import SavedBacktest
from forkpoint.web.investigations import Investigations
from forkpoint.web.queue import QueueStatus
from forkpoint.web.views import Reader

_SECONDS_FOR_THE_DATABASE = 1.5


@dataclass(frozen=True)
class RunDefaults:
    """The user's code that runs get. It comes from the command, since no request may name code."""

    context: Callable[[str], Any] = lambda _: None
    """Takes the thread's id."""
    stubs: Mapping[str, Callable[..., Any]] = field(default_factory=dict)


class DatabaseProbe:
    """Says quickly whether the database answers, although a store retries for half a minute."""

    def __init__(self, read: Callable[[], object]) -> None:
        self._read = read
        self._latest: Future[str | None] | None = None

    async def problem(self) -> str | None:
        # One read at a time, on a thread of its own: waiting requests may fill the server's pool.
        if self._latest is None or self._latest.done():
            self._latest = Future()
            self._latest.set_running_or_notify_cancel()
            threading.Thread(target=self._probe, args=[self._latest], daemon=True).start()
        with suppress(TimeoutError):
            answer = asyncio.wrap_future(self._latest)
            return await asyncio.wait_for(answer, _SECONDS_FOR_THE_DATABASE)
        return "The database does not answer."

    def _probe(self, result: Future[str | None]) -> None:
        problem = None
        try:
            self._read()
        except StorageError as error:
            problem = str(error)
        finally:
            result.set_result(problem)


@dataclass(frozen=True)
class ServerContext:
    reader: Reader
    actions: Actions
    queue: QueueStatus
    probe: DatabaseProbe
    database: str
    """Its name, without a password."""
    defaults: RunDefaults
    investigations: Investigations = field(default_factory=Investigations)
    backtest: SavedBacktest = field(default_factory=SavedBacktest)


async def _site(request: Request) -> ServerContext:
    site: ServerContext = request.app.state.site
    return site


Context = Annotated[ServerContext, Depends(_site)]
