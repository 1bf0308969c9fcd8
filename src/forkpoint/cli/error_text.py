"""Errors from the user's code, without the frames of the libraries around it."""

from __future__ import annotations

import traceback

from rich.text import Text

from forkpoint.cli import terminal, text
from forkpoint.timeline import Failure
from forkpoint.timeline.tracebacks import StackFrame, chain, own_frames

_SHOWN_CAUSES = 3
_LONGEST_MESSAGE = 2000


def failure_of(error: BaseException, node: str | None = None) -> Failure:
    report = traceback.TracebackException.from_exception(error)
    message, trace = map(text.without_passwords, (str(report), "".join(report.format())))
    return Failure(node, type(error).__name__, message, trace, handled=False)


def headline(failure: Failure) -> str:
    return text.explained(f"{failure.type}: {failure.message}".removesuffix(": "))


def brief(error: BaseException) -> str:
    """For a one-line message: the error, and where the user's code raised it."""
    failure = failure_of(error)
    frames = own_frames(failure.traceback)
    return headline(failure) + (f" (at {_location(frames[-1])})" if frames else "")


def render(failure: Failure, full: bool = False) -> Text:
    if full and failure.traceback:
        return Text(text.safe_lines(failure.traceback.rstrip()), overflow="fold")
    shown = terminal.line((failure.type, "bold red"), ": " if failure.message else "")
    shown.append(text.shortened(text.safe_lines(failure.message), _LONGEST_MESSAGE))
    if text.is_stop(failure.type):
        shown = terminal.line((headline(failure), "yellow"))
    *causes, last = chain(failure.traceback)
    lines = [shown, *_frame_lines(last)]
    for cause in reversed(causes[-_SHOWN_CAUSES:]):
        unindented = (row for row in cause.split("\n") if not row.startswith((" ", "Traceback")))
        what = text.shortened(text.safe(next(unindented, "")), _LONGEST_MESSAGE)
        lines += [terminal.line(("After ", "dim"), what), *_frame_lines(cause)]
    return Text("\n", overflow="fold").join(lines)


def _location(frame: StackFrame) -> str:
    return f"{text.short_path(frame.file)}:{frame.line}"


def _frame_lines(trace: str) -> list[Text]:
    lines = []
    for frame in own_frames(trace):
        lines.append(terminal.line((f"{_location(frame)} in {frame.function}", "dim")))
        if frame.code:
            lines.append(terminal.line("  ", frame.code))
    return lines
