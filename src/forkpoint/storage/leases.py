"""One writer per thread: taking a lease, waiting for it and keeping it alive."""

from __future__ import annotations

import gc
import sys
import threading
import time
from contextvars import ContextVar
from typing import Any

from forkpoint.storage import owners
from forkpoint.storage.contract import Store, ThreadRow
from forkpoint.storage.faults import LeaseLostError, StorageError, ThreadBusyError
from forkpoint.storage.stores.forks import ForkAware

# A wrapper such as asyncio.wait_for advances a live stream from a new task each time.
_ABANDONED_AFTER = 0.5

_live: dict[str, Lease] = {}
"""This process's leases. One that a store still shows, but that is not here, has ended."""

active_task: ContextVar[Any] = ContextVar("forkpoint_task", default=None)
"""The task whose code is executing. Storage needs only its `leases`."""


def enclosing_leases() -> tuple[str, ...]:
    """The leases of the runs whose node is executing here."""
    task = active_task.get()
    return () if task is None else task.leases


def current_caller() -> Any:
    """The asyncio task that is running, or else the OS thread."""
    asyncio = sys.modules.get("asyncio")
    loop = asyncio and asyncio._get_running_loop()
    return (asyncio and loop and asyncio.current_task(loop)) or threading.current_thread()


def has_ended(holder: str) -> bool:
    """Whether the lease that a store shows is certain to have no run behind it."""
    if owners.is_from_this_process(holder):
        return holder not in _live
    return owners.owner_has_died(holder)


class Lease:
    def __init__(self, keeper: LeaseKeeper, thread_id: str, caller: Any) -> None:
        self.id = owners.new_lease_id()
        self.thread_id = thread_id
        self.lost = False
        self.inherited = False
        """True in a forked child, where a commit would pass for the parent's."""
        self.row: ThreadRow | None = None
        """The thread as it was when the lease was taken; None until then."""
        self.first_refusal: ThreadRow | None = None
        self.suspended: tuple[Any, float] | None = None
        """Who holds the run's stream at a yield, and since when."""
        self._keeper = keeper
        self._caller = caller
        self._enclosing = enclosing_leases()
        self._deadline = time.monotonic() + keeper.wait_seconds
        self._delay = 0.001
        self._collected = False

    def attempt(self) -> float | None:
        """Try once. Return None when the lease is held, or else how long to wait."""
        store, seconds = self._keeper.store, self._keeper.lease_seconds
        _live[self.id] = self
        row = store.acquire(self.thread_id, self.id, seconds)
        if row.lease != self.id and (row.lease is None or self._may_replace(row.lease)):
            row = store.acquire(self.thread_id, self.id, seconds, row.lease)
        if row.lease == self.id:
            self.row = row
            self._keeper.keep(self)
            return None
        self.first_refusal = self.first_refusal or row
        if row.lease in self._enclosing:
            raise ThreadBusyError(
                f"Thread {self.thread_id!r} is held by the run that this node belongs to. "
                "Return an update from the node, or use another thread_id."
            )
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise ThreadBusyError(
                f"Thread {self.thread_id!r} is in use by another run, and stayed so for "
                f"{self._keeper.wait_seconds:g} s. Try again later, or raise the saver's "
                "wait_seconds."
            )
        self._delay = min(self._delay * 1.5, 0.05)
        return min(left, self._delay)

    def _may_replace(self, holder: str) -> bool:
        other = _live.get(holder) if owners.is_from_this_process(holder) else None
        if other is None:
            return has_ended(holder)
        suspended = other.suspended
        if suspended and (suspended[0] is self._caller or other.is_abandoned()):
            other.lost = True
            return True
        if suspended and not self._collected and time.monotonic() - suspended[1] > 0.1:
            self._collected = True
            gc.collect()  # A dropped stream that sits in a reference cycle closes only now.
        return False

    def is_abandoned(self) -> bool:
        suspended = self.suspended
        if suspended is None or time.monotonic() - suspended[1] < _ABANDONED_AFTER:
            return False
        caller = suspended[0]
        return bool(not caller.is_alive() if hasattr(caller, "is_alive") else caller.done())

    def check(self) -> None:
        if self.lost:
            raise LeaseLostError(
                f"Another run took over thread {self.thread_id!r}, so this one has stopped and "
                "writes nothing more. Read the thread again to see where it stands."
            )

    def end(self) -> None:
        _live.pop(self.id, None)
        self._keeper.drop(self)


class LeaseKeeper(ForkAware):
    """Renews all the leases of one saver from one thread, which ends when there are none."""

    def __init__(self, store: Store, lease_seconds: float, wait_seconds: float) -> None:
        self.store = store
        self.lease_seconds = lease_seconds
        self.wait_seconds = wait_seconds
        self._reset()
        self.watch_forks()

    def after_fork_in_child(self) -> None:
        for lease in self._held.values():
            lease.inherited = True
        self._reset()  # A forked child has neither its parent's leases nor its threads.

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._held: dict[str, Lease] = {}
        self._idle: threading.Event | None = None
        """Set to end the current heartbeat thread; None when there is none."""

    def keep(self, lease: Lease) -> None:
        if not self.store.shared:
            return
        with self._lock:
            self._held[lease.id] = lease
            if self._idle is None:
                self._idle = threading.Event()
                name = "forkpoint-heartbeat"
                threading.Thread(None, self._beat, name, (self._idle,), daemon=True).start()

    def drop(self, lease: Lease) -> None:
        with self._lock:
            if self._held.pop(lease.id, None) and not self._held and self._idle:
                self._idle.set()
                self._idle = None

    def _beat(self, idle: threading.Event) -> None:
        while not idle.wait(self.lease_seconds / 4):
            held = {
                id: lease for id, lease in self._held.copy().items() if not lease.is_abandoned()
            }
            try:
                pairs = [(lease.thread_id, id) for id, lease in held.items()]
                for id in self.store.renew(pairs, self.lease_seconds) if pairs else ():
                    held[id].lost = True
            except Exception as error:
                # The runs go on: their commits are fenced, and they report a lasting fault.
                import logging

                logging.getLogger("forkpoint").warning(
                    "Could not renew leases: %s",
                    error,
                    exc_info=not isinstance(error, StorageError),
                )
