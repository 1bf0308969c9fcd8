"""Values that people type: JSON and ages."""

from __future__ import annotations

import json
import os
import re
import sys
from datetime import timedelta
from pathlib import Path
from typing import Any

from forkpoint.cli.problems import UserError

_UNITS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}


def read_json(option: str, given: str) -> Any:
    """The value of an option that takes JSON, @FILE, or @- for standard input."""
    if not given.startswith("@"):
        return _decode(given, option, _advice(given))
    if given == "@-":
        return _decode(sys.stdin.buffer.read(), "Standard input")
    try:
        data = Path(os.path.expanduser(given[1:])).read_bytes()
    except OSError as error:
        raise UserError(f"{option} cannot read {given[1:]!r}: {error.strerror}.") from error
    return _decode(data, given[1:])


def _decode(data: str | bytes, source: str, advice: str = "") -> Any:
    try:
        return json.loads(data)  # Given bytes, it recognises a BOM, UTF-16 and UTF-32.
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        raise UserError(
            f"{source} is not valid JSON: line {error.lineno}, column {error.colno}: "
            f"{cause}. {advice}"
        ) from error
    except UnicodeDecodeError as error:
        raise UserError(
            f"{source} is not valid {error.encoding.upper()} at byte {error.start}. "
            "Save it as UTF-8."
        ) from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{source} cannot be read as JSON: {error}.") from error


def _advice(given: str) -> str:
    if os.path.isfile(given):
        return f"To read that file, write @{given}"
    if given[:1].isalpha():
        return """A string needs double quotes inside the shell's own: '"yes"'"""
    return ""


def read_age(option: str, given: str | None) -> timedelta | None:
    if given is None:
        return None
    found = re.fullmatch(r"(\d{1,7}(?:\.\d+)?) ?([a-z]+)", given.strip())
    if found is None or found[2] not in _UNITS:
        raise UserError(
            f"{option} is a number and a unit, such as 90s, 15m, 12h, 30d or 2w, not {given!r}."
        )
    return timedelta(seconds=float(found[1]) * _UNITS[found[2]])
