"""An error as it is stored: in a task's log, in a thread's summary, and for an error handler."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from forkpoint.codec import Image, freeze
from forkpoint.errors import UnstorableValueError
from forkpoint.storage.retention import CANCELLATION
from forkpoint.storage.saver import storable_text
from forkpoint.storage.task_log import LONGEST_SUMMARY, Failed, Stage, error_line

_LONGEST_TEXT = 100_000


def failed_event(
    task: int, error: BaseException, started: int, duration: int, attempts: int, stage: Stage
) -> Failed:
    kind = type(error)
    name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
    message, text, trace = map(
        _shortened, (describe(error, str), describe(error, repr), _traceback(error))
    )
    return Failed(task, started, duration, attempts, name, message, text, trace, stage)


def error_summary(error: BaseException) -> str:
    return storable_text(error_line(_class_name(error), describe(error, str))[:LONGEST_SUMMARY])


def _class_name(error: BaseException) -> str:
    """A thread's `reason` is read from this name, so only a cancellation may look like one."""
    for stop in (KeyboardInterrupt, getattr(sys.modules.get("asyncio"), "CancelledError", None)):
        if stop is not None and isinstance(error, stop):
            return stop.__name__
    kind = type(error)
    is_namesake = CANCELLATION.match(kind.__name__)
    return f"{kind.__module__}.{kind.__name__}" if is_namesake else kind.__name__


def describe(error: BaseException, render: Callable[[object], str]) -> str:
    try:
        return render(error)
    except Exception:
        return f"<{type(error).__name__} that cannot be printed>"


def _traceback(error: BaseException) -> str:
    import traceback

    # Each enclosing subgraph logs a RecursionError again, and its whole stack is slow to format.
    tail = deque([error.__traceback__], maxlen=20 if isinstance(error, RecursionError) else None)
    while tail[-1] and tail[-1].tb_next:
        tail.append(tail[-1].tb_next)
    return "".join(traceback.format_exception(type(error), error, tail[0]))


def _shortened(text: str) -> str:
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]}\n[...]\n{text[-half:]}"


def freeze_error(error: BaseException) -> Image:
    """Exact if it can be. Otherwise the class is kept, with the parts that can be stored."""
    with suppress(UnstorableValueError):
        return freeze(error, "the error")
    pydantic = sys.modules.get("pydantic_core")
    if pydantic and isinstance(error, pydantic.ValidationError):  # Its data is all in Rust.
        problems = [(e["type"], e["msg"], e["loc"], _storable(e["input"])) for e in error.errors()]
        return freeze((error.title, problems), "the error")
    for kind in type(error).__mro__:
        with suppress(TypeError):  # A compiled class cannot be made or stored; a base of it can.
            like = kind.__new__(kind)  # type: ignore[call-overload]
            like.args = tuple(_storable(argument) for argument in error.args)
            like.args = like.args or (describe(error, str),)
            vars(like).update({name: _storable(value) for name, value in vars(error).items()})
            if isinstance(error, OSError):
                like.errno, like.strerror = error.errno, error.strerror
            return freeze(like, "the error")
    raise AssertionError("Exception itself can always be stored.")


def rebuilt_error(stored: Any) -> BaseException:
    """The error, from the value of what `freeze_error` returned."""
    if isinstance(stored, BaseException):
        return stored
    from pydantic import ValidationError
    from pydantic_core import PydanticCustomError

    title, problems = stored
    details: Any = [
        {"type": PydanticCustomError(kind, message), "loc": where, "input": given}
        for kind, message, where, given in problems
    ]
    return ValidationError.from_exception_data(title, details)


def _storable(value: Any) -> Any:
    """Of a response or a client, only numbers such as `status_code` stay: text may be a secret."""
    try:
        freeze(value, "")
    except UnstorableValueError:
        fields = getattr(value, "__dict__", {}).items()
        return SimpleNamespace(**{k: v for k, v in fields if type(v) in (int, float, bool)})
    return value
