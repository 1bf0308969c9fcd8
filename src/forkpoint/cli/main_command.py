"""The list of commands, and the one place where an error becomes a line and an exit code."""

from __future__ import annotations

import inspect
import io
import os
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Annotated

import typer

from forkpoint.cli import terminal, text
from forkpoint.cli.commands import (
    check,
    execution,
    experiments,
    history,
    maintenance,
    store,
    ui,
    workers,
)
from forkpoint.cli.errors import FAILED, INTERRUPTED, MISUSED, UserError
from forkpoint.errors import ForkpointError, ForkpointWarning, UnrecordedCallError

_OTHER_NAMES = {"list": "threads", "ls": "threads", "history": "log", "serve": "ui"}
_READERS = ("threads", "log", "show", "diff", "blame", "export", "checkout")

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _add(*commands: Callable[..., None], to: typer.Typer = app) -> None:
    """Register commands. The examples in a docstring are printed after the options."""
    for command in commands:
        summary, _, examples = (inspect.getdoc(command) or "").partition("\n\nExamples:")
        name = command.__name__.rstrip("_").replace("_", "-")
        # A paragraph that starts with \b is not re-wrapped.
        to.command(name, help=summary, epilog=f"\b\nExamples:{examples}")(command)


# In the order of `forkpoint --help`.
_add(ui.demo, check.check, execution.run)
_add(history.threads, history.log, history.show, history.diff, history.blame, history.bisect)
_add(execution.fork, execution.replay, execution.resume, experiments.backtest, experiments.why)
_add(maintenance.checkout, maintenance.export, maintenance.import_, execution.make_test, ui.ui)
_add(workers.worker, workers.submit, workers.runs, workers.cancel)
_add(maintenance.prune, maintenance.delete, maintenance.rekey)

_store = typer.Typer(rich_markup_mode=None)
_add(store.list_, store.show, store.search, store.delete, to=_store)
app.add_typer(_store, name="store")


@_store.callback(invoke_without_command=True)
def _store_root(context: typer.Context) -> None:
    """List, show, search and delete the store's items."""
    if context.invoked_subcommand is None:
        print(context.get_help())


@app.callback(invoke_without_command=True, epilog="New here? Try: forkpoint demo")
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Run state graphs with a checkpoint at every step, and debug them by time travel."""
    if version:
        print(f"forkpoint {_version()}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def _version() -> str:
    from forkpoint.version import __version__

    return __version__ or "(a source tree that is not installed)"


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command as the process's only work, and return its exit code."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # The encoding may lack a character.
    code = execute(arguments)
    has_overrun = any(thread.name == "forkpoint-trial" for thread in threading.enumerate())
    if code == INTERRUPTED or has_overrun:
        # A normal exit would wait for a sync node, which cannot be stopped. The database is closed.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)
    return code


def execute(arguments: Sequence[str] | None) -> int:
    """Run one command, and return its exit code."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda said, *_, **__: terminal.warn(text.with_flags(str(said)))
        if not sys.warnoptions:
            warnings.simplefilter("default", ForkpointWarning)
        words = list(sys.argv[1:] if arguments is None else arguments)
        return _dispatch([*words[1:], "--help"] if words[:1] == ["help"] else words)


def _dispatch(arguments: Sequence[str]) -> int:
    try:
        return int(app(arguments, prog_name="forkpoint", standalone_mode=False) or 0)
    except UnrecordedCallError as error:
        _print_mismatch(error)
        return FAILED
    except ForkpointError as error:
        terminal.complain(str(error))
        return FAILED
    except UserError as error:
        terminal.complain(" ".join([str(error), *getattr(error, "__notes__", ())]))
        return FAILED
    except typer.Abort:
        terminal.complain("Cancelled. Nothing was changed.")
        return FAILED
    except Exception as error:
        # The class of Typer's usage errors is private, and differs between its versions.
        if not hasattr(error, "format_message"):
            raise
        terminal.complain(explain(error, arguments))
        return MISUSED


def _print_mismatch(error: UnrecordedCallError) -> None:
    """The differences come first, so that the cause is the last line, as for any refusal."""
    cause, *rows = str(error).split("\n")
    advice = [rows.pop()] if rows and not rows[-1].startswith(" ") else []
    for row in rows:
        terminal.say(row, stderr=True)
    terminal.complain(text.with_flags(" ".join([cause, *advice])))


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
    if command in ("", "store") and option in ("--db", "--app", "--json"):
        return " Options go after the command."
    if option == "--app" and command in ("run", "worker"):
        return f" The graph is an argument: {command} agent.py:graph."
    if option == "--app" and command in _READERS:
        return " This command needs only the database."
    if option == "--thread" and command in ("log", "show", "blame", "fork", "replay", "resume"):
        return f" The thread is an argument: {command} THREAD."
    return ""
