"""Telling a thread's progress from a prune, and from a new thread with the same id."""

from __future__ import annotations

from typing import Literal, NamedTuple

from forkpoint.storage.reader import ThreadReader

Upheaval = Literal["pruned", "recreated", "replaced"]
"""Why what was read of a thread no longer holds. "replaced" is about the database's file."""


class ThreadVersion(NamedTuple):
    """Where a thread stood. Ids repeat in a new thread, but the time of its head does not."""

    file: int
    clock: int
    head: int
    created_at: int
    pruned_at: int

    @classmethod
    def of(cls, reader: ThreadReader, file: int) -> ThreadVersion:
        root = reader.root
        created_at = reader.linked("", root.head).checkpoint.created_at
        return cls(file, root.clock, root.head, created_at, root.pruned_at or 0)

    @classmethod
    def parse(cls, text: str) -> ThreadVersion:
        try:
            return cls(*map(int, text.split(".")))
        except (TypeError, ValueError):
            raise ValueError(f"{text!r} is not a version that this server gave.") from None

    def __str__(self) -> str:
        return ".".join(map(str, self))

    def upheaval(self, reader: ThreadReader, file: int) -> Upheaval | None:
        """Why this version's data is stale, or None if the thread has only grown since."""
        if file != self.file:
            return "replaced"
        root, head = reader.root, reader.at("", self.head)
        pruned_at = root.pruned_at or 0
        is_same = head.checkpoint.created_at == self.created_at if head else pruned_at >= self.head
        if not is_same or root.clock < self.clock:
            return "recreated"
        return "pruned" if pruned_at != self.pruned_at else None
