"""`forkpoint import`"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from forkpoint.cli import terminal, text
from forkpoint.cli.database import Database
from forkpoint.cli.errors import FAILED, UserError, require_modules
from forkpoint.cli.options import Db, Json

if TYPE_CHECKING:
    from forkpoint.migrate import ImportProgress, ImportReport

EXAMPLES = (
    "import checkpoints.sqlite",
    "import postgresql://app@localhost/app --db postgresql://app@localhost/app",
    "import checkpoints.sqlite --app agent:graph --thread order-17",
    "import order-17.forkpoint --thread order-17-copy",
)

_SECONDS_BETWEEN_LINES = 10

Source = Annotated[
    str,
    typer.Argument(
        metavar="SOURCE",
        help="A LangGraph SQLite file or PostgreSQL URL, or an exported thread.",
        show_default=False,
    ),
]
App = Annotated[
    str | None,
    typer.Option("--app", metavar="MODULE:GRAPH", help="Your graph, for its reducers and classes."),
]
Thread = Annotated[
    str | None,
    typer.Option("--thread", metavar="ID", help="Only this thread; for an export, its new id."),
]


def import_(
    source: Source, app: App = None, thread: Thread = None, db: Db = None, as_json: Json = False
) -> None:
    """Bring in threads from LangGraph or from an export.

    The source is only read, and may be the same database as --db. Each thread is imported whole or
    not at all. Run it again to pick up what is new.
    """
    from forkpoint.cli.app_loader import load_graph
    from forkpoint.migrate import import_threads

    if "://" in source:
        require_modules("Importing from LangGraph", "langgraph", "xxhash", "psycopg")
    with terminal.reserving_stdout(as_json):
        graph = load_graph(app) if app else None
        with Database.choose(db).open("create") as saver, _progress() as show:
            try:
                report = import_threads(source, saver, app=graph, thread=thread, progress=show)
            except ValueError as error:
                raise UserError(str(error)) from error
    if as_json:
        terminal.print_json(asdict(report))
    else:
        _describe(report)
    if report.refused:
        raise typer.Exit(FAILED)


@contextmanager
def _progress() -> Iterator[Callable[["ImportProgress"], None]]:
    """A live line on a terminal, and a plain one now and then in a log."""
    console, shown_at = terminal.console(stderr=True), time.monotonic()
    pause = 0.1 if console.is_terminal else _SECONDS_BETWEEN_LINES

    def show(now: "ImportProgress") -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at < pause:
            return
        shown_at = time.monotonic()
        words = (
            f"{now.threads_done:,} of {text.count(now.threads, 'thread')} done; "
            f"{now.thread_id!r} is at checkpoint {now.checkpoints_done:,} of {now.checkpoints:,}"
        )
        if console.is_terminal:
            status.update(terminal.line(words))
        else:
            terminal.say(words, stderr=True)

    with console.status(terminal.line("Importing"), spinner=terminal.spinner()) as status:
        yield show


def _describe(report: "ImportReport") -> None:
    for thread_id, reason in report.refused.items():
        terminal.complain(f"Thread {thread_id!r} was not imported. {reason}")
    for note, threads in report.notes.items():
        more = f" and {len(threads) - 1:,} more" if threads[1:] else ""
        terminal.warn(f"{note} (Thread {threads[0]!r}{more}.)")
    others = {
        "updated": report.updated,
        "unchanged": report.unchanged,
        "skipped as deleted here": report.deleted,
        "refused": len(report.refused),
    }
    counts = [f"{number:,} {what}" for what, number in others.items() if number]
    terminal.say(", ".join([f"{text.count(report.imported, 'thread')} imported", *counts]), ".")
    if report.checkpoints:
        terminal.say(
            f"{text.count(report.checkpoints, 'checkpoint')}: {text.size(report.bytes_before)} "
            f"before, {text.size(report.bytes_after)} after."
        )
