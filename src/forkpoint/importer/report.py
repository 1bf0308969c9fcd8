"""What an import reports."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Outcome = Literal["imported", "updated", "unchanged", "deleted", "refused"]


class NotImportable(Exception):
    """A thread cannot be carried over exactly. The message says why, and holds no state value."""


class ThreadImport(NamedTuple):
    """What became of one thread."""

    thread_id: str
    outcome: Outcome
    """Both "unchanged" and "deleted" leave the thread as it is here."""
    checkpoints: int = 0
    bytes_before: int = 0
    bytes_after: int = 0
    reason: str | None = None
    """Why it was refused."""
    notes: tuple[str, ...] = ()
    """Details of its past that were left out. None of them changes how it goes on."""


class ImportProgress(NamedTuple):
    """How far an import has got.

    Attributes:
        threads_done: How many threads are finished.
        threads: How many there are in all.
        thread_id: The thread in progress.
        checkpoints_done: How many of its checkpoints are finished.
    """

    threads_done: int
    threads: int
    thread_id: str
    checkpoints_done: int
    checkpoints: int
    """Of this thread."""


@dataclass
class ImportReport:
    """Counts of threads by outcome. Checkpoints and bytes are those of the threads written."""

    imported: int = 0
    updated: int = 0
    unchanged: int = 0
    deleted: int = 0
    checkpoints: int = 0
    bytes_before: int = 0
    bytes_after: int = 0
    refused: dict[str, str] = field(default_factory=dict)
    """The reason, by thread id."""
    notes: dict[str, list[str]] = field(default_factory=dict)
    """For each note, the threads that it applies to."""
    items_imported: int = 0
    """The items of LangGraph's store that were written."""
    items_skipped: int = 0
    """The items that are unchanged, newer here, or deleted here."""
    items_refused: dict[str, str] = field(default_factory=dict)
    """Why each refused item was refused, by its namespace and key."""

    def add(self, result: ThreadImport) -> None:
        """Count the `result` of one thread's import."""
        if result.outcome == "refused":
            self.refused[result.thread_id] = result.reason or ""
        else:
            setattr(self, result.outcome, getattr(self, result.outcome) + 1)
        self.checkpoints += result.checkpoints
        self.bytes_before += result.bytes_before
        self.bytes_after += result.bytes_after
        for note in result.notes:
            self.notes.setdefault(note, []).append(result.thread_id)
