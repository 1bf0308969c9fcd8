"""The frames of the user's code in a stored traceback, without the libraries around them."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

import forkpoint

_SHOWN_FRAMES = 5

# A stored traceback may come from another machine or version, so files are recognised by the shape
# of their paths. A user's own folder may be called forkpoint too, so that name is not enough.
_RELEASED_FOLDERS = "checkpoint cli engine graph interop storage timeline web workers".split()  # noqa: SIM905
_MODULES = sorted({*_RELEASED_FOLDERS, *os.listdir(forkpoint.__path__[0])} - {"demo"})
_RUNTIME = re.compile(
    r"^<frozen|-packages/(pydantic/|forkpoint/(?!demo/))"
    rf"|/forkpoint/({'|'.join(map(re.escape, _MODULES))})(/|$)"
)
_PACKAGE_ROOT = re.compile(r"(.*/forkpoint/)engine/")
_STANDARD = re.compile(r"/(lib(64)?/python3\.\d+t?|Lib)/")
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_FRAME = re.compile(r'^([ |]*)File "(.+)", line (\d+), in (.+)(?:\n\1  (.*))?', re.MULTILINE)
_CHAIN = re.compile(r"\n\n(?:The above exception was|During handling of the above) .*\n\n")


@dataclass(frozen=True, slots=True)
class StackFrame:
    file: str
    line: str
    function: str
    code: str


def chain(trace: str) -> list[str]:
    """The traceback of each cause, and last that of the error itself."""
    return _CHAIN.split(trace)


def own_frames(trace: str) -> list[StackFrame]:
    """The innermost frames of the user's code, outermost first."""
    own, installed = [], []
    frames = [(row[1].replace("\\", "/"), row[1:]) for row in _FRAME.findall(trace)]
    # The engine's frames show where the package was, which covers modules of any other layout.
    roots = tuple(found[1] for path, _ in frames if (found := _PACKAGE_ROOT.match(path)))
    for path, fields in frames:
        if _RUNTIME.search(path) or (path.startswith(roots) and "/forkpoint/demo/" not in path):
            continue
        if _INSTALLED.search(path):
            installed.append(StackFrame(*fields))
        elif not _STANDARD.search(path):
            own.append(StackFrame(*fields))
    return (own or installed)[-_SHOWN_FRAMES:]  # The application itself may be installed.
