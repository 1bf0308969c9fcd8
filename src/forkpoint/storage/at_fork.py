"""Tells stores about os.fork(): a child can use neither its parent's locks nor its connections."""

from __future__ import annotations

import os
import threading
from weakref import WeakSet


class ForkAware:
    """Receives the three calls below once `watch_forks` was called."""

    def watch_forks(self) -> None:
        """Have the methods below called around each `os.fork()`."""
        with _lock:
            _watching.add(self)

    def before_fork(self) -> None:
        """Runs in the forking thread."""

    def after_fork_in_parent(self) -> None:
        """Undoes `before_fork`."""

    def after_fork_in_child(self) -> None:
        """Runs while the child has only one thread."""


_lock = threading.Lock()
_watching: WeakSet[ForkAware] = WeakSet()
_told: list[ForkAware] = []


def _before() -> None:
    _lock.acquire()
    for watcher in list(_watching):
        watcher.before_fork()
        _told.append(watcher)


def _after_in_parent() -> None:
    while _told:
        _told.pop().after_fork_in_parent()
    _lock.release()


def _after_in_child() -> None:
    while _told:
        _told.pop().after_fork_in_child()
    _lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before, after_in_parent=_after_in_parent, after_in_child=_after_in_child
    )
