"""The one way in which a request changes a thread.

An action waits for the thread's lease, and can be cancelled until it holds it. It is then checked
once more, since the thread may have moved meanwhile, and goes on in the background.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from itertools import count
from typing import Any, NamedTuple

from forkpoint.errors import is_invalid_resume
from forkpoint.runtime import RunControl
from forkpoint.storage.leases import lease_guard
from forkpoint.timeline import RunResult, RunSettings
from forkpoint.web.schemas import BackgroundRun, RequestError

_REMEMBERED = 100
_TICKETS = 1000
_SECONDS_FOR_A_REFUSAL = 1
_SECONDS_TO_DRAIN = 5


class PageAction(NamedTuple):
    name: str
    thread_id: str
    branch: str
    work: Callable[[RunSettings], RunResult | str]
    """Passes the settings on to what runs nodes. If nothing runs, it says what it did."""
    check: Callable[[], None]
    """Raises to refuse. It is called at once, and again under the lease."""
    policy: dict[str, Any] | None = None
    is_answer: bool = False


class _Ticket:
    """One request's action. It is either started or cancelled, whichever comes first."""

    def __init__(self) -> None:
        self.run: BackgroundRun | None = None
        self.refusal: Exception | None = None
        self.answered = threading.Event()
        self._lock = threading.Lock()
        self.is_started = self.is_cancelled = False

    def cancel(self) -> bool:
        with self._lock:
            self.is_cancelled = not self.is_started or self.refusal is not None
        if self.is_cancelled:
            self.answered.set()
        return self.is_cancelled

    def guard(self, check: Callable[[], None], is_held: bool) -> None:
        if is_held and not self.is_started:
            check()
        with self._lock:
            self.raise_if_cancelled()
            self.is_started |= is_held

    def raise_if_cancelled(self) -> None:
        if self.is_cancelled:
            raise RequestError(409, "This was cancelled before it started. Nothing has changed.")


class Actions:
    def __init__(self) -> None:
        self._numbers = count(1)
        self._recent: deque[BackgroundRun] = deque(maxlen=_REMEMBERED)
        self._tickets: dict[str, _Ticket] = {}
        self._lock = threading.Lock()
        self._active: dict[threading.Thread, _Ticket] = {}
        self._control = RunControl()

    def start(self, action: PageAction, name: str | None) -> BackgroundRun:
        """Return once it is under way, or raise why it is not. A ticket's name acts only once."""
        ticket = self._ticket(name)
        with self._lock:
            is_new = ticket.run is None
            run = ticket.run = ticket.run or BackgroundRun(
                next(self._numbers), action.thread_id, action.branch, ticket=name
            )
        # A daemon, since a node that never returns must not keep the command from ending.
        thread = threading.Thread(
            None, self._supervise, "forkpoint-ui-run", (action, ticket, run), daemon=True
        )
        if is_new:
            run.action, run.policy = action.name, action.policy
            self._active[thread] = ticket
            thread.start()
        ticket.answered.wait()
        ticket.raise_if_cancelled()
        if is_new and action.is_answer:  # It is checked against its schema only once its node runs.
            thread.join(_SECONDS_FOR_A_REFUSAL)
        if ticket.refusal:
            raise ticket.refusal
        if is_new:
            self._recent.append(run)
        return run

    def cancel(self, name: str) -> bool:
        """False if it is too late. A cancellation may overtake the request that it is for."""
        return self._ticket(name).cancel()

    def of(self, thread_id: str) -> tuple[BackgroundRun, ...]:
        return tuple(run for run in list(self._recent) if run.thread_id == thread_id)

    def in_progress(self) -> list[str]:
        """The names of the actions that wait or run, on any thread."""
        runs = (ticket.run for ticket in self._active.copy().values())
        return [run.action for run in runs if run and not run.ended]

    def drain(self) -> None:
        """Let each run finish its step. One that takes too long is left stalled, to be resumed."""
        self._control.request_drain()
        deadline = time.monotonic() + _SECONDS_TO_DRAIN
        for thread, ticket in self._active.copy().items():
            if not ticket.cancel():
                thread.join(max(0, deadline - time.monotonic()))

    def _ticket(self, name: str | None) -> _Ticket:
        if name is None:
            return _Ticket()
        with self._lock:
            if len(self._tickets) > _TICKETS:
                del self._tickets[next(iter(self._tickets))]
            return self._tickets.setdefault(name, _Ticket())

    def _supervise(self, action: PageAction, ticket: _Ticket, run: BackgroundRun) -> None:
        def guard(is_held: bool) -> None:
            try:
                ticket.guard(action.check, is_held)
            except Exception as error:
                ticket.refusal = error  # A run may take it for the failure of the run before it.
                raise

        def progress(*_: Any) -> None:
            ticket.answered.set()

        lease_guard.set(guard)
        try:
            action.check()
            result = action.work({"progress": progress, "control": self._control})
            if isinstance(result, str):
                run.status, run.summary = "done", result
            else:
                run.status, run.summary = result.status, _summary(result)
        except BaseException as error:
            is_early = is_invalid_resume(error) or not ticket.answered.is_set()
            if isinstance(error, Exception) and is_early:
                ticket.refusal = error
            run.status, run.problem = "failed", str(error) or type(error).__name__
        finally:
            run.ended = True
            del self._active[threading.current_thread()]
            ticket.answered.set()


def _summary(result: RunResult) -> str:
    ending = {"done": "finished", "failed": "failed"}.get(result.status, "paused")
    text = f"{result.branch} {ending} after {counted(len(result.nodes), 'node')}."
    if result.error:
        first_line = f"{result.error.type}: {result.error.message}".partition("\n")[0]
        text += f" {first_line[:200].removesuffix('.')}{'…' if len(first_line) > 200 else '.'}"
    if result.calls:
        text += f" It reused {counted(result.calls_reused, 'call')} and made {result.calls_made}."
    if result.calls_stubbed:
        text += f" Stubs stood in for {result.calls_stubbed:,}."
    if result.tokens_saved:
        text += f" That saved {counted(result.tokens_saved, 'token')}."
    if result.answers_reused:
        text += f" It reused {counted(result.answers_reused, 'answer')}."
    if changed := next((answer.changed for answer in result.answers if not answer.reused), None):
        text += f" An earlier answer was withheld, since {changed} has changed."
    if result.turns_left:
        text += f" It left out {counted(result.turns_left, 'later turn')}."
    if result.writes_held:
        text += f" It holds {counted(result.writes_held, 'write')} back from the store."
    return text


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
