"""Errors from the user's code, without the frames of the libraries around it."""

from __future__ import annotations

import os
import re
import traceback
from typing import NamedTuple

from rich.text import Text

import forkpoint
from forkpoint.cli import terminal, text
from forkpoint.timeline import Failure

_SHOWN_FRAMES = 5
_SHOWN_CAUSES = 3
_LONGEST_MESSAGE = 2000

# A stored traceback may come from another machine, so files are known by the shape of their paths.
_MODULES = sorted(set(os.listdir(forkpoint.__path__[0])) - {"demo"})
_RUNTIME = re.compile(rf"^<frozen|/forkpoint/({'|'.join(map(re.escape, _MODULES))})(/|$)")
_STANDARD = re.compile(r"/(lib(64)?/python3\.\d+t?|Lib)/")
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_FRAME = re.compile(r'^([ |]*)File "(.+)", line (\d+), in (.+)(?:\n\1  (.*))?', re.MULTILINE)
_CHAIN = re.compile(r"\n\n(?:The above exception was|During handling of the above) .*\n\n")


class Frame(NamedTuple):
    file: str
    line: str
    function: str
    code: str

    def __str__(self) -> str:
        return f"{text.short_path(self.file)}:{self.line}"


def failure_of(error: BaseException, node: str | None = None) -> Failure:
    report = traceback.TracebackException.from_exception(error)
    message, trace = map(text.without_passwords, (str(report), "".join(report.format())))
    return Failure(node, type(error).__name__, message, trace, handled=False)


def own_frames(trace: str) -> list[Frame]:
    """The innermost frames of the user's code, outermost first."""
    own, installed = [], []
    for _, *fields in _FRAME.findall(trace):
        path = fields[0].replace("\\", "/")
        if _RUNTIME.search(path):
            continue
        if _INSTALLED.search(path):
            installed.append(Frame(*fields))
        elif not _STANDARD.search(path):
            own.append(Frame(*fields))
    return (own or installed)[-_SHOWN_FRAMES:]  # The application itself may be installed.


def headline(failure: Failure) -> str:
    return f"{failure.type}: {failure.message}".removesuffix(": ")


def brief(error: BaseException) -> str:
    """For a one-line message: the error, and where the user's code raised it."""
    failure = failure_of(error)
    frames = own_frames(failure.traceback)
    return headline(failure) + (f" (at {frames[-1]})" if frames else "")


def render(failure: Failure, full: bool = False) -> Text:
    if full and failure.traceback:
        return Text(text.safe_lines(failure.traceback.rstrip()), overflow="fold")
    shown = terminal.line((failure.type, "bold red"), ": " if failure.message else "")
    shown.append(text.shortened(text.safe_lines(failure.message), _LONGEST_MESSAGE))
    *causes, last = _CHAIN.split(failure.traceback)
    lines = [shown, *_frame_lines(last)]
    for cause in reversed(causes[-_SHOWN_CAUSES:]):
        unindented = (row for row in cause.split("\n") if not row.startswith((" ", "Traceback")))
        what = text.shortened(text.safe(next(unindented, "")), _LONGEST_MESSAGE)
        lines += [terminal.line(("After ", "dim"), what), *_frame_lines(cause)]
    return Text("\n", overflow="fold").join(lines)


def _frame_lines(trace: str) -> list[Text]:
    lines = []
    for frame in own_frames(trace):
        lines.append(terminal.line((f"{frame} in {frame.function}", "dim")))
        if frame.code:
            lines.append(terminal.line("  ", frame.code))
    return lines
