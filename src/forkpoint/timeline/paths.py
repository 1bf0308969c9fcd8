"""Paths into a state, such as `items[3].price` or `headers["content type"]`."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from typing import TypeAlias

Path: TypeAlias = tuple[str | int, ...]

_NAME = re.compile(r"""[^\s.\[\]"'=\\]+""")
_INDEX = re.compile(r"\[\s*(-?[0-9]{1,18})\s*\]")
_QUOTED = re.compile(r"""\[\s*("(?:[^"\\]|\\.)*"|'[^']*')\s*\]""", re.DOTALL)


def parse_path(text: str) -> Path:
    """The keys and indexes that a path names. Raises ValueError, with the column, if it is none."""
    steps: list[str | int] = []
    at = 0
    while at < len(text) or not steps:
        if text.startswith("[", at):
            step, at = _bracket(text, at)
        elif steps and text[at] != ".":
            raise _refusal(text, at, "'.' or '['")
        elif name := _NAME.match(text, at + bool(steps)):
            step, at = name[0], name.end()
        else:
            raise _refusal(text, at + bool(steps), "a key")
        steps.append(step)
    return tuple(steps)


def format_path(steps: Iterable[str | int]) -> str:
    """The text that `parse_path` reads as these steps."""
    text = ""
    for step in steps:
        if isinstance(step, int):
            text += f"[{step}]"
        elif _NAME.fullmatch(step) and step.isprintable():
            text += f".{step}" if text else step
        else:
            text += f"[{json.dumps(step, ensure_ascii=not step.isprintable())}]"
    return text


def _bracket(text: str, at: int) -> tuple[str | int, int]:
    if index := _INDEX.match(text, at):
        return int(index[1]), index.end()
    quoted = _QUOTED.match(text, at)
    if quoted is None:
        raise _refusal(text, at + 1, "a whole number or a quoted key, and then ']'")
    if quoted[1].startswith("'"):
        return quoted[1][1:-1], quoted.end()
    try:
        return json.loads(quoted[1], strict=False), quoted.end()
    except ValueError:
        raise _refusal(text, at + 1, "a key with only JSON's escapes") from None


def _refusal(text: str, at: int, expected: str) -> ValueError:
    return ValueError(
        f"The path {text!r} needs {expected} at column {at + 1}. "
        'A path looks like items[3].price, messages[-1] or headers["content type"].'
    )
