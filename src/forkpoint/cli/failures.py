"""An exception from the user's code, without the frames of the libraries around it."""

from __future__ import annotations

import os
import sysconfig
import traceback
from dataclasses import dataclass
from typing import NamedTuple

from rich.text import Text

import forkpoint
from forkpoint.cli import terminal, text

_PACKAGE = os.path.dirname(forkpoint.__file__)
_SHOWN_FRAMES = 5
_LONGEST_MESSAGE = 2000


class Location(NamedTuple):
    file: str
    line: int | None
    function: str
    code: str

    def __str__(self) -> str:
        return f"{text.short_path(self.file)}:{self.line}"


@dataclass(frozen=True)
class Failure:
    type: str
    message: str
    where: list[Location]
    """Outermost first."""
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        report = traceback.TracebackException.from_exception(error)
        frames = [frame for frame in report.stack if not _is_runtime(frame.filename)]
        # The application itself may be an installed package.
        own = [frame for frame in frames if not _is_installed(frame.filename)] or frames
        return cls(
            type(error).__name__,
            text.without_passwords(str(report)),
            [Location(f.filename, f.lineno, f.name, f.line or "") for f in own[-_SHOWN_FRAMES:]],
            text.without_passwords("".join(report.format())),
        )

    def __str__(self) -> str:
        place = f" (at {self.where[-1]})" if self.where else ""
        return f"{self.type}: {self.message}".removesuffix(": ") + place

    def render(self) -> Text:
        shown = terminal.line((self.type, "bold red"), ": " if self.message else "")
        shown.append(text.safe_lines(self.message[:_LONGEST_MESSAGE]))
        shown.append("..." if len(self.message) > _LONGEST_MESSAGE else "")
        for place in self.where:
            shown.append("\n").append(terminal.line((f"{place} in {place.function}", "dim")))
            shown.append("\n").append(terminal.line("  ", place.code))
        shown.overflow = "fold"
        return shown


def _is_inside(file: str, *folder: str) -> bool:
    return file.startswith(os.path.join(*folder, ""))


def _is_installed(file: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))


def _is_runtime(file: str) -> bool:
    if _is_inside(file, _PACKAGE):
        return not _is_inside(file, _PACKAGE, "demo")
    standard = _is_inside(file, sysconfig.get_path("stdlib")) and not _is_installed(file)
    return standard or file.startswith("<frozen")
