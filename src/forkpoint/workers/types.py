"""What a client learns about runs, and the errors that it can meet."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, Literal, NamedTuple

from forkpoint.engine.recorder.stored_errors import describe
from forkpoint.errors import ForkpointError
from forkpoint.storage.saver import storable_text
from forkpoint.types import Interrupt

RunStatus = Literal["scheduled", "queued", "running", "done", "paused", "failed", "cancelled"]

OPEN: tuple[RunStatus, ...] = ("scheduled", "queued", "running")

_LONGEST_MESSAGE, _LONGEST_TRACEBACK = 2_000, 20_000


class Run(NamedTuple):
    """A submitted run and its status. Times are by the database's clock.

    Attributes:
        id: The run's id.
        thread_id: The thread's id.
        graph: The name under which workers serve the graph.
        status: Where it stands.
        key: The idempotency key that it was submitted with.
        crashes: How often its worker died, froze or could not commit.
        worker: The last worker to take it, as host:pid.
        error: The type and message of what made it fail.
        submitted_at: When it was submitted.
        due_at: When its delay ends.
        started_at: When a worker started it.
        ended_at: When it ended.
    """

    id: str
    thread_id: str
    graph: str
    status: RunStatus
    key: str | None
    crashes: int
    worker: str | None
    error: str | None
    submitted_at: datetime
    due_at: datetime
    started_at: datetime | None
    ended_at: datetime | None

    @property
    def has_ended(self) -> bool:
        """Whether it is done, paused, failed or cancelled."""
        return self.status not in OPEN


class Result(NamedTuple):
    """A run that is done or paused.

    Attributes:
        run: The run's record.
        value: What `invoke` would have returned, without the interrupts.
        interrupts: The interrupts that wait for a resume value, if it is paused.
    """

    run: Run
    value: Any
    interrupts: tuple[Interrupt, ...]


class StepUpdate(NamedTuple):
    """One task of a committed step.

    Attributes:
        step: The step's number.
        node: The node's name.
        update: The task's writes, by state key.
        checkpoint_id: The checkpoint that the step led to.
    """

    step: int
    node: str
    update: Mapping[str, Any]
    checkpoint_id: str


class ServedGraph(NamedTuple):
    """A graph that runs can be submitted to.

    Attributes:
        name: The name that `submit` takes.
        seen_at: When a worker last reported that it serves the graph.
        is_served: Whether a worker with this graph has reported in the last half minute.
    """

    name: str
    seen_at: datetime
    is_served: bool


class RunEnding(NamedTuple):
    """How a worker ends a run."""

    status: RunStatus
    result: bytes | None = None
    error: str | None = None
    traceback: str | None = None

    @classmethod
    def failure(cls, error: BaseException) -> RunEnding:
        text = f"{type(error).__name__}: {describe(error, str)}".removesuffix(": ")
        return cls("failed", None, text, "".join(traceback.format_exception(error)))

    def storable(self, redact: Callable[[str], str]) -> RunEnding:
        return self._replace(
            error=self.error and storable_text(redact(self.error)[:_LONGEST_MESSAGE]),
            traceback=self.traceback
            and storable_text(redact(self.traceback)[-_LONGEST_TRACEBACK:]),
        )


class UnknownGraphError(ForkpointError, ValueError):
    """No worker of this database has served a graph of this name. Nothing was submitted."""


class UnknownRunError(ForkpointError, ValueError):
    """No run has this id."""


class RunFailedError(ForkpointError):
    """The run that was waited for failed or was cancelled.

    Args:
        run: The run's record.
        traceback: The worker's traceback, if an exception ended the run.
    """

    def __init__(self, run: Run, traceback: str | None = None) -> None:
        super().__init__(run, traceback)
        self.run = run
        self.traceback = traceback
        """From the worker, if an exception ended the run."""

    def __str__(self) -> str:
        fate = "was cancelled." if self.run.status == "cancelled" else f"failed: {self.run.error}"
        return f"Run {self.run.id} on thread {self.run.thread_id!r} {fate}"
