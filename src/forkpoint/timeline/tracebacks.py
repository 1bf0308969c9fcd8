"""The frames of the user's code in a stored traceback, without the libraries around them."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

import forkpoint

_SHOWN_FRAMES = 5

# A stored traceback may come from another machine, so files are known by the shape of their paths.
_MODULES = sorted(set(os.listdir(forkpoint.__path__[0])) - {"demo"})
_RUNTIME = re.compile(
    rf"^<frozen|-packages/pydantic/|/forkpoint/({'|'.join(map(re.escape, _MODULES))})(/|$)"
)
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
    for _, *fields in _FRAME.findall(trace):
        path = fields[0].replace("\\", "/")
        if _RUNTIME.search(path):
            continue
        if _INSTALLED.search(path):
            installed.append(StackFrame(*fields))
        elif not _STANDARD.search(path):
            own.append(StackFrame(*fields))
    return (own or installed)[-_SHOWN_FRAMES:]  # The application itself may be installed.
