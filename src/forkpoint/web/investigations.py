"""The runs of `Timeline.why` that this server started: their progress and their results."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from forkpoint.runtime import RunControl
from forkpoint.timeline import RunSettings, to_json
from forkpoint.timeline.experiments.results import Cause, Explanation
from forkpoint.timeline.places import Place
from forkpoint.timeline.queries.blame import Origin
from forkpoint.web.actions import counted
from forkpoint.web.schemas import RequestError
from forkpoint.web.values import change_text

_REMEMBERED = 50


@dataclass(frozen=True)
class CauseView:
    """A `Cause`, with its values as text."""

    path: str
    value: str
    good: str
    origin: Origin | None


@dataclass
class InvestigationView:
    """A search for the values that a failure depends on."""

    ticket: str
    """For /api/stop-why, and for the `why` of /api/fork."""
    status: Literal["running", "stopping", "stopped", "failed", "done"] = "running"
    trials: int = 0
    note: str | None = None
    """The conclusion, or why there is none."""
    conclusion: str | None = None
    place: str | None = None
    """The checkpoint of the innermost failed step."""
    node: str | None = None
    good: str | None = None
    causes: tuple[CauseView, ...] = ()
    can_fork: bool = False


class _Stopped(Exception):
    pass


@dataclass
class _Search:
    shown: InvestigationView
    edits: dict[str, Any] = field(default_factory=dict)
    """The good values themselves, since JSON would lose their types."""


class Investigations:
    """The latest one at each checkpoint."""

    def __init__(self) -> None:
        self._entries: dict[tuple[str, str], _Search] = {}
        self._lock = threading.Lock()

    def at(self, place: Place) -> InvestigationView | None:
        entry = self._entries.get((place.thread_id, place.point.checkpoint.id))
        return entry.shown if entry else None

    def stop(self, ticket: str) -> bool:
        """It ends before its next trial. False if it has ended already."""
        shown = self._entry(ticket).shown
        with self._lock:
            if shown.status == "running":
                shown.status = "stopping"
            return shown.status == "stopping"

    def edits(self, ticket: str, place: Place) -> dict[str, Any]:
        entry, here = self._entry(ticket), f"{place.thread_id}@{place.point.checkpoint.short_id}"
        if not entry.edits or entry.shown.place != here:
            raise RequestError(409, f"That search found no values to set at {here}.", "why")
        return entry.edits

    def run(
        self, why: Callable[..., Explanation], place: Place, ticket: str, run: RunSettings
    ) -> str:
        """`why` lacks only its `progress`. Return how it ended."""
        entry, control = self._begin(place, ticket), run.get("control") or RunControl()
        shown, report = entry.shown, run.get("progress")

        def progress(node: str, trials: int) -> None:
            shown.node, shown.trials = node, trials
            if shown.status == "stopping" or control.drain_requested:
                raise _Stopped
            if report:
                report((), {})

        status: Any = "failed"
        try:
            _conclude(entry, why(progress=progress))
            status = "done"
        except _Stopped:
            status, shown.note = "stopped", f"Stopped after {counted(shown.trials, 'trial')}."
        except Exception as error:
            shown.note = str(error) or type(error).__name__
            raise
        finally:
            with self._lock:
                shown.status = status
        return f"{shown.note} The thread is unchanged."

    def _begin(self, place: Place, ticket: str) -> _Search:
        key = place.thread_id, place.point.checkpoint.id
        with self._lock:
            self._entries.pop(key, None)
            if len(self._entries) >= _REMEMBERED:
                del self._entries[next(iter(self._entries))]
            entry = self._entries[key] = _Search(InvestigationView(ticket))
        return entry

    def _entry(self, ticket: str) -> _Search:
        for entry in list(self._entries.values()):
            if entry.shown.ticket == ticket:
                return entry
        raise RequestError(404, "This server no longer has that search. Ask why again.", "why")


def _conclude(entry: _Search, found: Explanation) -> None:
    shown = entry.shown
    shown.note, shown.conclusion, shown.trials = found.note, found.conclusion, found.trials
    shown.place, shown.node, shown.good = found.place, found.node, found.good
    shown.causes = tuple(_view(cause, found.conclusion == "causes") for cause in found.causes)
    entry.edits, shown.can_fork = dict(found.edits), bool(found.edits)


def _view(cause: Cause, has_good: bool) -> CauseView:
    may_be_absent = has_good and not cause.is_settable and not cause.path.startswith("$input")
    value, good = (
        "(absent)" if each is None and may_be_absent else change_text(to_json(each))
        for each in (cause.value, cause.good)
    )
    return CauseView(cause.path, value, good, cause.origin)
