"""`forkpoint runs`"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from forkpoint.cli import terminal, text
from forkpoint.cli.commands.threads import Limit
from forkpoint.cli.database import Database
from forkpoint.cli.errors import UserError
from forkpoint.cli.options import Db, Json

if TYPE_CHECKING:
    from forkpoint.workers import Run

EXAMPLES = ("runs --status queued --status running", "runs --thread t1 --json")

Statuses = Annotated[
    list[str] | None,
    typer.Option(
        "--status",
        metavar="NAME",
        help="scheduled, queued, running, done, paused, failed or cancelled. May be repeated.",
    ),
]
Thread = Annotated[str | None, typer.Option("--thread", metavar="ID", help="Only this thread's.")]
Graph = Annotated[str | None, typer.Option("--graph", metavar="NAME", help="Only this graph's.")]


def runs(
    statuses: Statuses = None,
    thread: Thread = None,
    graph: Graph = None,
    limit: Limit = 50,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """List the runs that were submitted to workers, newest first."""
    from forkpoint.workers import Client

    database = Database.choose(db)
    filters: dict[str, Any] = {"status": statuses or None, "thread_id": thread, "graph": graph}
    with Client(database.location) as client:
        try:
            # One more than is shown, to know whether there are more.
            found = client.list_runs(**filters, limit=limit + 1 if limit else None)
        except ValueError as error:
            raise UserError(str(error)) from error
    shown = [
        run._replace(error=run.error and text.without_passwords(run.error))
        for run in found[: limit or None]
    ]
    if as_json:
        terminal.print_json(shown)
    elif shown:
        _print_table(shown)
    else:
        terminal.say(f"No runs{' match' if any(filters.values()) else ''} in {database.name}.")
    if len(found) > len(shown):
        terminal.say(("There are more. List them all with --limit 0.", "dim"), stderr=True)


def _print_table(shown: Sequence["Run"]) -> None:
    """Ids are never cut or wrapped, since people copy them. Errors go under their rows."""
    from rich.cells import cell_len, set_cell_size

    rows = [["RUN", "STATUS", "THREAD", "GRAPH", "AGE"]]
    for run in shown:
        cells = run.id, run.status, run.thread_id, run.graph, text.age(run.submitted_at)
        rows.append([text.safe(cell) for cell in cells])
    widths = [max(map(cell_len, column)) + 2 for column in zip(*rows, strict=True)]
    out = terminal.console()
    for row, error in zip(rows, [None, *(run.error for run in shown)], strict=True):
        id, status, *rest = map(set_cell_size, row, widths)
        line = terminal.line(id, (status, terminal.STATUS_STYLES.get(row[1], "")), *rest)
        line.rstrip()
        out.print(line, style="dim" if row is rows[0] else None, soft_wrap=True)
        if error:
            out.print(terminal.indented(terminal.line((text.one_line(error), "dim"))))
