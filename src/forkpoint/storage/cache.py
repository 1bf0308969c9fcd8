"""The images of the state that each recent thread last had or showed, to spare a run decoding."""

from __future__ import annotations

import threading

from forkpoint.storage.reading import StateImages
from forkpoint.storage.records import Checkpoint
from forkpoint.storage.stores.forks import ForkAware

_MOST_BYTES = 32 << 20
_ENTRY_BYTES = 4096


class StateCache(ForkAware):
    """Images are immutable, and an entry is used only for the checkpoint that was just read."""

    def __init__(self) -> None:
        self._reset()
        self.watch_forks()

    def after_fork_in_child(self) -> None:
        self._reset()  # A thread that the child lacks may have held the lock.

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._entries: dict[str, tuple[object, StateImages, int]] = {}
        self._bytes = 0

    def get(self, thread_id: str, checkpoint: Checkpoint) -> StateImages | None:
        entry = self._entries.get(thread_id)
        return entry[1] if entry and entry[0] == _identity(checkpoint) else None

    def put(self, thread_id: str, checkpoint: Checkpoint, state: StateImages) -> None:
        if checkpoint.nesting:
            return
        costs = (v[2] if isinstance(v, list) else len(v) for v in state.manifest.values())
        size = _ENTRY_BYTES + sum(costs)
        with self._lock:
            self._remove(thread_id)
            self._entries[thread_id] = (_identity(checkpoint), state, size)
            self._bytes += size
            while self._entries and self._bytes > _MOST_BYTES:
                self._remove(next(iter(self._entries)))

    def forget(self, thread_id: str) -> None:
        with self._lock:
            self._remove(thread_id)

    def _remove(self, thread_id: str) -> None:
        if entry := self._entries.pop(thread_id, None):
            self._bytes -= entry[2]


def _identity(checkpoint: Checkpoint) -> object:
    # With the time, so that a database restored from a backup cannot repeat an identity.
    return checkpoint.tick, checkpoint.nonce, checkpoint.created_at, checkpoint.state
