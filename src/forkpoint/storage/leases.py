"""One writer per thread: taking a lease, waiting for it and keeping it alive."""

from __future__ import annotations

import gc
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from typing import Any

from forkpoint.active_task import active_task, started_task
from forkpoint.errors import DamagedRecordError, LeaseLostError, StorageError, ThreadBusyError
from forkpoint.storage.at_fork import ForkAware
from forkpoint.storage.contract import Commit, ThreadRow, ThreadStore
from forkpoint.storage.records import Root, digest

# A wrapper such as asyncio.wait_for advances a live stream from a new task each time.
_ABANDONED_AFTER = 0.5
_BRIEF_SECONDS = 0.05

_live: dict[str, Lease] = {}
"""This process's leases. One that a store still shows, but that is not here, has ended."""

lease_guard: ContextVar[Callable[[bool], None] | None] = ContextVar("forkpoint_guard", default=None)
"""Called with False before each try for a lease, and with True once it is held.

If it raises, the caller gets that error and no lease.
"""


def enclosing_leases() -> tuple[str, ...]:
    """The leases of the runs whose node is executing here."""
    tasks = active_task.get(), started_task.get()
    return tuple(lease for task in tasks if task is not None for lease in task.leases)


def current_caller() -> Any:
    """The asyncio task that is running, or else the OS thread."""
    asyncio = sys.modules.get("asyncio")
    loop = asyncio and asyncio._get_running_loop()
    return (asyncio and loop and asyncio.current_task(loop)) or threading.current_thread()


def has_ended(holder: str) -> bool:
    """Whether the lease that a store shows is certain to have no run behind it."""
    if is_from_this_process(holder):
        return holder not in _live
    return owner_has_died(holder)


def _has_checkpoints(row: ThreadRow) -> bool:
    try:
        return Root.unpack(row.root, row.thread_id).has_checkpoints
    except DamagedRecordError:
        return True


class Lease:
    def __init__(
        self, keeper: LeaseKeeper, thread_id: str, caller: Any, is_brief: bool = False
    ) -> None:
        """A lease that `is_brief` is never renewed, and it soon keeps nobody out."""
        self.is_brief = is_brief
        self.id = new_lease_id()
        self.thread_id = thread_id
        self.lost = False
        self.inherited = False
        """True after `os.fork()` in the child, which must not commit under the parent's lease."""
        self.row: ThreadRow | None = None
        """The thread as it was when the lease was taken; None until then."""
        self.first_refusal: ThreadRow | None = None
        self.suspended: tuple[Any, float] | None = None
        """Who holds the run's stream at a yield, and since when."""
        self.commits = 0
        self.may_be_held = False
        """Set before `acquire` is called, since Ctrl-C can interrupt a call that succeeded."""
        self._keeper = keeper
        self._caller = caller
        self._enclosing = enclosing_leases()
        self._deadline = time.monotonic() + keeper.wait_seconds
        self._delay = 0.001
        self._collected = False
        self._guard = lease_guard.get()

    def attempt(self) -> float | None:
        """Try once. Return None when the lease is held, or else how long to wait."""
        store, seconds = self._keeper.store, self._keeper.lease_seconds
        seconds = _BRIEF_SECONDS if self.is_brief else seconds
        self._ask_guard(False)
        _live[self.id], self.may_be_held = self, True
        try:
            row = store.acquire(self.thread_id, self.id, seconds)
            if row.lease != self.id and (row.lease is None or self._may_replace(row.lease)):
                row = store.acquire(self.thread_id, self.id, seconds, row.lease)
        except StorageError:
            self.end()  # Asking a store that fails to release it would only fail again.
            raise
        if row.lease == self.id:
            self._ask_guard(True)
            self.row = row
            if self.is_brief:
                del _live[self.id]
            else:
                self._keeper.keep(self)
            return None
        self.first_refusal, self.may_be_held = self.first_refusal or row, False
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

    def _ask_guard(self, is_held: bool) -> None:
        try:
            if self._guard is not None:
                self._guard(is_held)
        except Exception:
            self.release()
            raise

    def _may_replace(self, holder: str) -> bool:
        other = _live.get(holder) if is_from_this_process(holder) else None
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

    def release(self) -> None:
        """Free the thread and leave it as it was last committed, if no commit has freed it."""
        store = self._keeper.store
        with suppress(StorageError):  # The lease then runs out.
            is_ours = self.may_be_held and not self.inherited
            if is_ours and (row := store.thread(self.thread_id)) and row.lease == self.id:
                if row.root is None or not _has_checkpoints(row):
                    store.delete(self.thread_id, self.id)
                else:
                    self.commits += 1
                    fields = self.thread_id, self.id, self.commits, row.root
                    store.commit(Commit(*fields, release=True))
        self.end()

    def end(self) -> None:
        """Stop renewing the lease. This process can take the thread again at once."""
        self.may_be_held = False
        _live.pop(self.id, None)
        self._keeper.drop(self)


class LeaseKeeper(ForkAware):
    """Renews all the leases of one saver from one thread, which ends when there are none."""

    def __init__(self, store: ThreadStore, lease_seconds: float, wait_seconds: float) -> None:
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
        self._heartbeat: tuple[threading.Thread, threading.Event] | None = None
        """The renewing thread, and the event that ends it."""

    def keep(self, lease: Lease) -> None:
        if not self.store.shared:
            return
        with self._lock:
            self._held[lease.id] = lease
            if self._heartbeat is None or not self._heartbeat[0].is_alive():
                idle = threading.Event()
                thread = threading.Thread(None, self._beat, "forkpoint-heartbeat", (idle,))
                thread.daemon, self._heartbeat = True, (thread, idle)
                thread.start()

    def drop(self, lease: Lease) -> None:
        with self._lock:
            self._held.pop(lease.id, None)
            if not self._held and (heartbeat := self._heartbeat):
                self._heartbeat = None
                heartbeat[1].set()

    def _beat(self, idle: threading.Event) -> None:
        while not idle.wait(self.lease_seconds / 4) and idle in (self._heartbeat or ()):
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


def new_lease_id() -> str:
    """Never reused, so a lease that was lost can never pass for the holder again."""
    return f"{_process(os.getpid())}/{os.urandom(8).hex()}"


def is_from_this_process(lease: str) -> bool:
    return lease.rpartition("/")[0] == _process(os.getpid())


def owner_has_died(lease: str) -> bool:
    """True only when that is certain. Otherwise the lease has to run out."""
    machine, pid, started, _ = [*lease.split("/"), "", "", ""][:4]
    if machine != _machine() or not pid.isdecimal() or sys.platform == "win32":
        return False
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        pass  # Alive, under another user.
    return _start_time(int(pid)) not in ("", started)


@cache
def _process(pid: int) -> str:
    return f"{_machine()}/{pid}/{_start_time(pid)}"


@cache
def _machine() -> str:
    """Equal for two processes only if they see the same process ids."""
    import platform

    # Host names repeat. A process that cannot name its boot shares a machine with no other.
    return digest(f"{platform.node()} {_boot() or os.urandom(8).hex()}", 6).hex()


def _boot() -> str:
    """The system's random name for this boot and its process ids, or "" if it has none."""
    with suppress(OSError, ImportError, AttributeError):
        if sys.platform == "linux":
            with open("/proc/sys/kernel/random/boot_id") as file:
                return f"{file.read()} {os.readlink('/proc/self/ns/pid')}"
        if sys.platform == "darwin":
            from ctypes import CDLL, byref, c_size_t, create_string_buffer

            name, size = create_string_buffer(64), c_size_t(64)
            CDLL(None).sysctlbyname(b"kern.bootsessionuuid", name, byref(size), None, c_size_t(0))
            return name.value.hex()
    return ""


def _start_time(pid: int) -> str:
    """Tells a process from a later one with its id; empty where the system does not say."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
    except OSError:
        return ""
    # A zombie has ended, although its parent has not collected it yet.
    return "ended" if fields[0] in b"ZX" else fields[19].decode()
