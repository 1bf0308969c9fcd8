"""A thread's new records, none of which can be seen before the last commit."""

from __future__ import annotations

from collections.abc import Sequence

from forkpoint.storage.contract import Record, Summary
from forkpoint.storage.records import Checkpoint
from forkpoint.storage.session import Session
from forkpoint.storage.task_log import Event, log_record

BATCH_BYTES = 8 << 20


class Draft:
    """Values, which are most of the bytes, go out in batches: nothing leads to them yet."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._unsent = 0
        self.held: list[Record] = []
        self.size = 0
        self.answered = 0
        self.notes: dict[str, None] = {}

    def tick(self) -> int:
        return self._session.tick()

    def stage(self, record: Record) -> None:
        self._session.stage(record)
        self.size += len(record.data)
        self._unsent += len(record.data) + 200
        if self._unsent > BATCH_BYTES:
            if not self._session.head:
                self._session.report(Summary("running"))  # A kill then leaves it as stalled.
            self._session.commit()
            self._unsent = 0

    def hold(self, record: Record) -> None:
        self.held.append(record)
        self.size += len(record.data)

    def log(self, checkpoint: Checkpoint, events: Sequence[Event]) -> None:
        if events:
            self.hold(log_record(checkpoint.namespace, checkpoint.tick, self.tick(), events))

    def note(self, text: str) -> None:
        self.notes[text] = None
