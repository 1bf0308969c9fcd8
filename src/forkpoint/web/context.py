"""What every request of one server shares."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from importlib.util import find_spec
from itertools import count
from typing import Annotated, Any

from fastapi import Depends, Request

from forkpoint.errors import StorageError, is_invalid_resume
from forkpoint.runtime import RunControl
from forkpoint.storage.encryption import EncryptionKey
from forkpoint.timeline import RunResult, RunSettings
from forkpoint.web.schemas import BackgroundRun
from forkpoint.web.views import Reader

_REMEMBERED = 100
_SECONDS_FOR_A_REFUSAL = 1
_SECONDS_TO_DRAIN = 5


class Runs:
    def __init__(self) -> None:
        self._numbers = count(1)
        self._recent: deque[BackgroundRun] = deque(maxlen=_REMEMBERED)
        self._active: set[threading.Thread] = set()
        self._control = RunControl()

    def start(
        self,
        thread_id: str,
        branch: str,
        work: Callable[[RunSettings], RunResult],
        *,
        is_answer: bool = False,
        policy: dict[str, Any] | None = None,
    ) -> BackgroundRun:
        """Return once the run is under way. If it is refused before that, raise the reason."""
        run, begun = BackgroundRun(next(self._numbers), thread_id, branch), threading.Event()
        run.policy = policy
        refusals: list[Exception] = []

        def progress(*_: Any) -> None:
            begun.set()

        def supervise() -> None:
            try:
                run.summary = _summary(work({"progress": progress, "control": self._control}))
            except BaseException as error:
                if isinstance(error, Exception) and (
                    is_invalid_resume(error) or not begun.is_set()
                ):
                    refusals.append(error)
                run.problem = str(error) or type(error).__name__
            finally:
                run.ended = True
                self._active.discard(thread)
                begun.set()

        # A daemon, since a node that never returns must not keep the command from ending.
        thread = threading.Thread(target=supervise, name="forkpoint-ui-run", daemon=True)
        self._active.add(thread)
        thread.start()
        begun.wait()
        if is_answer:  # It is checked against its schema only once its node runs.
            thread.join(_SECONDS_FOR_A_REFUSAL)
        if refusals:
            raise refusals[0]
        self._recent.append(run)
        return run

    def of(self, thread_id: str) -> tuple[BackgroundRun, ...]:
        return tuple(run for run in list(self._recent) if run.thread_id == thread_id)

    def drain(self) -> None:
        """Let each run finish its step. One that takes too long is left stalled, to be resumed."""
        self._control.request_drain()
        deadline = time.monotonic() + _SECONDS_TO_DRAIN
        for thread in list(self._active):
            thread.join(max(0, deadline - time.monotonic()))


def _summary(result: RunResult) -> str:
    ending = {"done": "finished", "failed": "failed"}.get(result.status, "paused")
    text = f"{result.branch} {ending} after {_count(len(result.nodes), 'node')}."
    if result.calls:
        text += f" It reused {_count(result.calls_reused, 'call')} and made {result.calls_made}."
    if result.calls_stubbed:
        text += f" Stubs stood in for {result.calls_stubbed:,}."
    if result.tokens_saved:
        text += f" That saved {_count(result.tokens_saved, 'token')}."
    if result.answers_reused:
        text += f" It reused {_count(result.answers_reused, 'answer')}."
    if changed := next((answer.changed for answer in result.answers if not answer.reused), None):
        text += f" An earlier answer was withheld, since {changed} has changed."
    if result.turns_left:
        text += f" It left out {_count(result.turns_left, 'later turn')}."
    return text


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


@dataclass(frozen=True)
class Queued:
    """A run that waits for a worker, or that a worker has."""

    id: str
    thread_id: str
    graph: str
    status: str
    worker: str | None
    crashes: int
    submitted_at: datetime


class QueueStatus:
    def __init__(self, url: str | None, encryption_key: EncryptionKey | None = None) -> None:
        self._client = None
        if url is not None and find_spec("psycopg"):
            from forkpoint.workers import Client

            with suppress(StorageError):  # SQLite has no queue.
                self._client = Client(url, encryption_key=encryption_key)
        self.exists = self._client is not None

    def unfinished(self) -> list[Queued]:
        if self._client is None:
            return []
        return [
            Queued(r.id, r.thread_id, r.graph, r.status, r.worker, r.crashes, r.submitted_at)
            for r in self._client.list_runs(status=("scheduled", "queued", "running"))
        ]

    def close(self) -> None:
        if self._client is not None:
            self._client.close()


@dataclass(frozen=True)
class RunDefaults:
    """The user's code that runs get. It comes from the command, since no request may name code."""

    context: Callable[[str], Any] = lambda _: None
    """Takes the thread's id."""
    stubs: Mapping[str, Callable[..., Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class ServerContext:
    reader: Reader
    runs: Runs
    queue: QueueStatus
    database: str
    """Its name, without a password."""
    defaults: RunDefaults


async def _site(request: Request) -> ServerContext:
    site: ServerContext = request.app.state.site
    return site


Context = Annotated[ServerContext, Depends(_site)]
