"""Entering pdb at a node, or at its exception."""

from __future__ import annotations

import bdb
import pdb  # noqa: T100
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any


class DebuggerQuit(BaseException):
    """Not an Exception, so that no retry policy or error handler takes it for a failure."""


def stopping(function: Callable[..., Any], is_async: bool) -> Callable[..., Any]:
    """`function`, made to stop at its first line."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with _Debugger():
            return function(*args, **kwargs)

    async def acall(*args: Any, **kwargs: Any) -> Any:
        with _Debugger():
            return await function(*args, **kwargs)

    return acall if is_async else call


class _Debugger:
    """Stops at the first line of the next function that is called."""

    def __enter__(self) -> None:
        self._before = sys.gettrace()
        sys.settrace(self._stop)

    @staticmethod
    def _stop(frame: FrameType, event: str, argument: object) -> Any:
        debugger = pdb.Pdb(nosigint=True)
        debugger.reset()
        debugger.botframe = frame.f_back
        debugger.set_next(frame)
        sys.settrace(debugger.trace_dispatch)
        return debugger.trace_dispatch

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        sys.settrace(self._before)
        if isinstance(error, bdb.BdbQuit):
            raise DebuggerQuit from None


def inspect_failure(error: BaseException) -> None:
    pdb.post_mortem(error.__traceback__)
