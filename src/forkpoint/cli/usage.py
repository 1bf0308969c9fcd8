"""What to say when the words of a command line are not the ones that it takes."""

from __future__ import annotations

from collections.abc import Sequence

_OTHER_NAMES = {"list": "threads", "ls": "threads", "history": "log", "serve": "ui"}
_READERS = ("threads", "log", "show", "diff", "blame", "export", "checkout")


def explain(error: Exception, arguments: Sequence[str]) -> str:
    """One line for a usage error of Typer's, whose classes are private."""
    path = getattr(getattr(error, "ctx", None), "command_path", "forkpoint")
    cause = error.format_message()  # type: ignore[attr-defined]
    command, option = path.partition(" ")[2], getattr(error, "option_name", None)
    if not command and arguments and arguments[0] in _OTHER_NAMES:
        cause = f"No such command {arguments[0]!r}. Did you mean {_OTHER_NAMES[arguments[0]]!r}?"
    stop = "" if cause.endswith((".", "?", "?)")) else "."
    return f"{cause}{stop}{_advice(command, option)} See: {path} --help"


def _advice(command: str, option: str | None) -> str:
    if not command and option in ("--db", "--app", "--json"):
        return " Options go after the command."
    if option == "--app" and command in ("run", "worker"):
        return f" The graph is an argument: {command} agent.py:graph."
    if option == "--app" and command in _READERS:
        return " This command needs only the database."
    if option == "--thread" and command in ("log", "show", "blame", "fork", "replay", "resume"):
        return f" The thread is an argument: {command} THREAD."
    return ""
