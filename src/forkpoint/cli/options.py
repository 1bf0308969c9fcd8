"""The arguments and options that several commands take, and the parsers of their values."""

import json
import os
import re
import shlex
import sys
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime, time, timedelta
from pathlib import Path
from typing import Annotated, Any

import typer

from forkpoint.cli.errors import UserError

APP_VARIABLE = "FORKPOINT_APP"
APP_HELP = "A graph or its factory, as module:name or file.py:name; or langgraph.json[:NAME]"
PLACE_HELP = (
    "THREAD, or THREAD@REF. REF is a step number, a branch, a node (just before it last ran), "
    "the start of a checkpoint id, or BRANCH:REF."
)
_UNITS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}
# A quoted key in a path may hold an equals sign.
_EDIT = re.compile(r"""((?:\["(?:[^"\\]|\\.)*"\]|\['[^']*'\]|[^=])++)=(.*)""", re.DOTALL)
_OBJECT_NAME = re.compile(r"""[^\s"'{\[@].*:[^\W\d][\w.]*""")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def option(flag: str, metavar: str, help: str, **settings: Any) -> Any:
    return typer.Option(flag, metavar=metavar, help=help, **settings)


def argument(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=help, show_default=False)


Db = Annotated[
    str | None,
    option(
        "--db",
        "PATH|URL",
        "A SQLite file or a PostgreSQL URL. Default: $FORKPOINT_DB, else forkpoint.db.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON document.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]

Place = Annotated[str, argument("PLACE", PLACE_HELP)]
Thread = Annotated[str, argument("THREAD", "Its id.")]
Full = Annotated[bool, typer.Option("--full", help="Fold nothing, however long.")]

App = Annotated[str | None, option("--app", "GRAPH", f"{APP_HELP}. Default: ${APP_VARIABLE}.")]
Config = Annotated[str | None, option("--config", "JSON|@FILE", "Added to the run's config.")]
Context = Annotated[
    str | None,
    option(
        "--context",
        "JSON|@FILE|module:name",
        "The run's context, or a function that makes it from the thread's id.",
    ),
]

Name = Annotated[str | None, option("--name", "NAME", "The new branch's name.")]

Answer = Annotated[str | None, option("--answer", "JSON|@FILE", "Answer an open question.")]
Question = Annotated[
    str | None, option("--question", "ID", "Which one: its id, or the start of it.")
]
RunThread = Annotated[str, option("--thread", "ID", "The thread to run on.")]
Input = Annotated[str | None, option("--input", "JSON|@FILE", "The input. Without it, continue.")]
Limit = Annotated[int, option("--limit", "N", "At most so many; 0 for all.", min=0)]


def read_json(option: str, given: str, prefix: str = "", hook: Any = None) -> Any:
    """The value of an option that takes JSON, @FILE, or @- for standard input.

    `prefix` is what comes before the JSON in the same argument.
    """
    if not given.startswith("@"):
        return _decode(given, option, _advice(given, prefix), hook=hook)
    if given == "@-":
        return _decode(sys.stdin.buffer.read(), "Standard input", hook=hook)
    try:
        data = Path(os.path.expanduser(given[1:])).read_bytes()
    except OSError as error:
        raise UserError(f"{option} cannot read {given[1:]!r}: {error.strerror}.") from error
    return _decode(data, given[1:], hook=hook)


def names_object(given: str) -> bool:
    """Whether this is module:name or file.py:name, which no JSON looks like."""
    return _OBJECT_NAME.fullmatch(given) is not None


def read_answer(answer: str | None, question: str | None) -> list[Any]:
    """The value of --answer in a list, which is empty without one, since null is a valid answer."""
    if question is not None and answer is None:
        raise UserError("--question chooses what --answer is for. Add --answer.")
    return [] if answer is None else [read_json("--answer", answer)]


def read_input(input: str | None, answer: str | None, question: str | None) -> Any:
    """The value of --input or --answer, or None to continue the thread."""
    if input is not None and answer is not None:
        raise UserError("--input starts a run and --answer resumes one. Give only one of them.")
    if answers := read_answer(answer, question):
        return answers[0]
    if input is None:
        return None
    if (given := read_json("--input", input)) is None:
        raise UserError("--input is null. Give a value, or leave it out to continue the thread.")
    return given


def read_edits(given: Iterable[str]) -> dict[str, Any]:
    """The paths and values of --set options."""
    from forkpoint.timeline.json_data import restored_message

    edits = {}
    for edit in given:
        if (found := _EDIT.fullmatch(edit)) is None:
            raise UserError(f"--set takes PATH=JSON, as in --set total=120, not {edit!r}.")
        path = found[1].strip()
        if path in edits:
            raise UserError(f"--set names {path} twice. Keep one of them.")
        edits[path] = read_json(
            f"The value of --set {path}", found[2], f"{path}=", restored_message
        )
    return edits


def _decode(data: str | bytes, source: str, advice: str = "", hook: Any = None) -> Any:
    try:
        # Given bytes, it recognises a BOM, UTF-16 and UTF-32.
        return json.loads(data, object_hook=hook)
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


def read_since(given: str | None) -> timedelta | datetime | None:
    """An age, a date, a date and a time, or the last time that the clock showed this."""
    if given is None:
        return None
    with suppress(UserError):
        return read_age("--since", given)
    with suppress(ValueError):
        if not re.match(r"\d\d?:", typed := given.strip()):
            return datetime.fromisoformat(typed)
        clock = time.fromisoformat(f"0{typed}" if typed[1] == ":" else typed)
        now = datetime.now(clock.tzinfo)
        moment = datetime.combine(now.date(), clock)
        return moment if moment <= now else moment - timedelta(days=1)
    raise UserError(
        "--since is an age such as 36h or 7d, a date such as 2026-03-01, or a time such as 14:30 "
        f"or 2026-03-01T14:30, not {given!r}."
    )


def read_where(given: Iterable[str]) -> dict[str, str]:
    """The keys and values of --where options."""
    where: dict[str, str] = {}
    for condition in given:
        key, equals, value = condition.partition("=")
        if not key or not equals or key.startswith("__"):
            raise UserError(
                "--where takes a key of a run's metadata and its value, as in --where user=u7, "
                f"not {condition!r}."
            )
        if where.setdefault(key, value) != value:
            raise UserError(f"--where names {key} twice. Keep one of them.")
    return where


def read_age(option: str, given: str | None) -> timedelta | None:
    if given is None:
        return None
    found = re.fullmatch(r"(\d{1,7}(?:\.\d+)?) ?([a-z]+)", given.strip())
    if found is None or found[2] not in _UNITS:
        raise UserError(
            f"{option} is a number and a unit, such as 90s, 15m, 12h, 30d or 2w, not {given!r}."
        )
    return timedelta(seconds=float(found[1]) * _UNITS[found[2]])
