"""Operations that are atomic with respect to KeyboardInterrupt.

Python raises KeyboardInterrupt only on the main thread, and only around calls and in loops that
are written in Python. So it cannot land between two calls that one builtin makes.
"""

from __future__ import annotations

import _thread
import threading
from collections import deque
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from itertools import starmap
from operator import call
from typing import Any, TypeVar

T = TypeVar("T")

Change = tuple[Any, ...]
"""A builtin that cannot fail, then its arguments."""


def take_into(held: list[T], take: Callable[[], T]) -> None:
    """Add the result of the builtin `take` to `held`, where a `finally` is sure to find it."""
    held.extend(map(call, [take]))


def apply_together(changes: list[Change]) -> None:
    deque(starmap(call, changes), maxlen=0)


def shielded(work: Callable[[], T]) -> T:
    """Run a library's code that an interrupt would break. A first Ctrl-C waits for it to end."""
    if threading.get_ident() != threading.main_thread().ident:
        return work()
    results: list[T] = []
    errors: list[BaseException] = []
    running = threading.Lock()

    def run() -> None:
        try:
            results.append(work())
        except BaseException as error:
            errors.append(error)
        running.release()

    running.acquire()
    started: list[int] = []
    try:
        # An interrupted threading.Thread.start() does not tell whether its thread will run.
        take_into(started, partial(_thread.start_new_thread, copy_context().run, (run,)))
        running.acquire()
    finally:
        if started and not (results or errors):
            running.acquire()
    if errors:
        raise errors.pop()
    return results[0]
