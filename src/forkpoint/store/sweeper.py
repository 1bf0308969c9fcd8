"""A thread that deletes a store's expired items now and then."""

from __future__ import annotations

import logging
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

_log = logging.getLogger("forkpoint.store")


class Sweeper:
    """Calls the method `sweep` at intervals. It holds it weakly, so it ends with its store."""

    def __init__(self, sweep: Callable[[], object], seconds: float) -> None:
        self.ended: Future[None] = Future()
        """Cancelling this stops the thread."""
        self._stop = stop = threading.Event()
        self._sweep = weakref.WeakMethod(sweep, lambda _: stop.set())
        self.ended.add_done_callback(lambda _: stop.set())
        self._thread = threading.Thread(
            target=self._run, args=(seconds,), name="forkpoint-sweeper", daemon=True
        )
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive() and not self._stop.is_set()

    def stop(self, timeout: float | None) -> bool:
        self._stop.set()
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def _run(self, seconds: float) -> None:
        while not self._stop.wait(seconds):
            self._sweep_once()
        with suppress(InvalidStateError):
            self.ended.set_result(None)

    def _sweep_once(self) -> None:
        try:
            if sweep := self._sweep():
                sweep()
        except Exception:
            _log.exception("Expired items were not deleted. The next sweep will try again.")
