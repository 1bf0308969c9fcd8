"""The list of commands, and the one place where an error becomes a line and an exit code."""

from __future__ import annotations

import io
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Annotated

import typer

from forkpoint.cli import terminal
from forkpoint.cli.commands import delete, demo, prune, run, threads
from forkpoint.cli.problems import FAILED, INTERRUPTED, MISUSED, UserError
from forkpoint.storage.faults import ForkpointError

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


def _add(command: Callable[..., None], examples: Sequence[str]) -> None:
    # A paragraph that starts with \b is not re-wrapped.
    lines = ["\b", "Examples:", *(f"  forkpoint {example}" for example in examples)]
    app.command(epilog="\n".join(lines))(command)


_add(demo.demo, demo.EXAMPLES)
_add(run.run, run.EXAMPLES)
_add(threads.threads, threads.EXAMPLES)
_add(prune.prune, prune.EXAMPLES)
_add(delete.delete, delete.EXAMPLES)


@app.callback(invoke_without_command=True, epilog="New here? Try: forkpoint demo")
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Run state graphs with a checkpoint at every step, and manage their threads."""
    if version:
        print(f"forkpoint {_version()}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def _version() -> str:
    from importlib import metadata

    try:
        return metadata.version("forkpoint")
    except metadata.PackageNotFoundError:
        return "(a source tree that is not installed)"


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # The encoding may lack a character.
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: terminal.warn(str(message))
        code = _dispatch(arguments)
    if code == INTERRUPTED:
        # A normal exit would wait for a sync node, which cannot be stopped. The database is closed.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)
    return code


def _dispatch(arguments: Sequence[str] | None) -> int:
    try:
        return int(app(arguments, prog_name="forkpoint", standalone_mode=False) or 0)
    except (UserError, ForkpointError) as error:
        terminal.complain(str(error))
        return FAILED
    except typer.Abort:
        terminal.complain("Cancelled. Nothing was changed.")
        return FAILED
    except Exception as error:
        # The class of Typer's usage errors is private, and differs between its versions.
        if not hasattr(error, "format_message"):
            raise
        command = getattr(getattr(error, "ctx", None), "command_path", "forkpoint")
        cause = error.format_message()
        stop = "" if cause.endswith((".", "?", "?)")) else "."
        terminal.complain(f"{cause}{stop} See: {command} --help")
        return MISUSED
