"""Values that people type: JSON and ages."""

from __future__ import annotations

import json
import os
import re
import shlex
import sys
from collections.abc import Iterable
from datetime import timedelta
from pathlib import Path
from typing import Any

from forkpoint.cli.errors import UserError

_UNITS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}
# A quoted key in a path may hold an equals sign.
_EDIT = re.compile(r"""((?:\["(?:[^"\\]|\\.)*"\]|\['[^']*'\]|[^=])++)=(.*)""", re.DOTALL)
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def read_json(option: str, given: str, prefix: str = "") -> Any:
    """The value of an option that takes JSON, @FILE, or @- for standard input.

    `prefix` is what comes before the JSON in the same argument.
    """
    if not given.startswith("@"):
        return _decode(given, option, _advice(given, prefix))
    if given == "@-":
        return _decode(sys.stdin.buffer.read(), "Standard input")
    try:
        data = Path(os.path.expanduser(given[1:])).read_bytes()
    except OSError as error:
        raise UserError(f"{option} cannot read {given[1:]!r}: {error.strerror}.") from error
    return _decode(data, given[1:])


def read_answer(answer: str | None, question: str | None) -> list[Any]:
    """One answer or none, since null is an answer too."""
    if question is not None and answer is None:
        raise UserError("--question chooses what --answer is for. Add --answer.")
    return [] if answer is None else [read_json("--answer", answer)]


def read_edits(given: Iterable[str]) -> dict[str, Any]:
    """The paths and values of --set options."""
    edits = {}
    for edit in given:
        if (found := _EDIT.fullmatch(edit)) is None:
            raise UserError(f"--set takes PATH=JSON, as in --set total=120, not {edit!r}.")
        path = found[1].strip()
        if path in edits:
            raise UserError(f"--set names {path} twice. Keep one of them.")
        edits[path] = read_json(f"The value of --set {path}", found[2], f"{path}=")
    return edits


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


def _advice(given: str, prefix: str) -> str:
    if given in _PYTHON_WORDS:
        return f"JSON spells it {_PYTHON_WORDS[given]}."
    if given.startswith(("{", "[")):
        lost_quotes = '"' not in given and re.search(r"[^\W\d]", given)
        return "Strings need double quotes, inside the shell's single ones." if lost_quotes else ""
    if given.startswith('"'):
        return ""
    quoted = shlex.quote(prefix + json.dumps(given, ensure_ascii=False))
    file = f" To read that file, write {prefix}@{given}" if os.path.isfile(given) else ""
    return f"A string needs double quotes inside the shell's own: {quoted}{file}"


def read_age(option: str, given: str | None) -> timedelta | None:
    if given is None:
        return None
    found = re.fullmatch(r"(\d{1,7}(?:\.\d+)?) ?([a-z]+)", given.strip())
    if found is None or found[2] not in _UNITS:
        raise UserError(
            f"{option} is a number and a unit, such as 90s, 15m, 12h, 30d or 2w, not {given!r}."
        )
    return timedelta(seconds=float(found[1]) * _UNITS[found[2]])
