"""Cache the latest state images of recent threads, so that a run need not decode them again."""

from __future__ import annotations

import threading
from dataclasses import dataclass

from forkpoint.storage.at_fork import ForkAware
from forkpoint.storage.reader import StateImages
from forkpoint.storage.records import Checkpoint

_MOST_BYTES = 32 << 20
_ENTRY_BYTES = 4096


@dataclass(slots=True)
class _Entry:
    identity: object
    state: StateImages
    size: int


class StateCache(ForkAware):
    """Images are immutable, and an entry is used only for the checkpoint that was just read."""

    def __init__(self) -> None:
        self._reset()
        self.watch_forks()

    def after_fork_in_child(self) -> None:
        self._reset()  # A thread that the child lacks may have held the lock.

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._entries: dict[str, _Entry] = {}
        self._bytes = 0

    def get(self, thread_id: str, checkpoint: Checkpoint) -> StateImages | None:
        entry = self._find(thread_id, checkpoint)
        return entry.state if entry else None

    def put(self, thread_id: str, checkpoint: Checkpoint, state: StateImages) -> None:
        if checkpoint.nesting or self._find(thread_id, checkpoint):
            return
        costs = (v[2] if isinstance(v, list) else len(v) for v in state.manifest.values())
        entry = _Entry(_identity(checkpoint), state, _ENTRY_BYTES + sum(costs))
        with self._lock:
            self._remove(thread_id)
            self._entries[thread_id] = entry
            self._bytes += entry.size
            while self._entries and self._bytes > _MOST_BYTES:
                self._remove(next(iter(self._entries)))

    def forget(self, thread_id: str) -> None:
        with self._lock:
            self._remove(thread_id)

    def _find(self, thread_id: str, checkpoint: Checkpoint) -> _Entry | None:
        entry = self._entries.get(thread_id)
        return entry if entry and entry.identity == _identity(checkpoint) else None

    def _remove(self, thread_id: str) -> None:
        if entry := self._entries.pop(thread_id, None):
            self._bytes -= entry.size


def _identity(checkpoint: Checkpoint) -> object:
    # With the time, so that a database restored from a backup cannot repeat an identity.
    return checkpoint.tick, checkpoint.nonce, checkpoint.created_at, checkpoint.state
