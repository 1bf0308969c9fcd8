"""`forkpoint threads`"""

import os
from collections.abc import Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Annotated, Any

import typer

from forkpoint.cli import terminal, text
from forkpoint.cli.database import Database
from forkpoint.cli.errors import UserError
from forkpoint.cli.options import Db, Json
from forkpoint.cli.parsing import read_age

if TYPE_CHECKING:
    from forkpoint.storage.retention import ThreadInfo

EXAMPLES = ("threads --status failed", "threads --prefix order- --older-than 30d --limit 0")

_STATUSES = ", ".join(terminal.STATUS_STYLES)

Status = Annotated[
    str | None, typer.Option("--status", metavar="NAME", help=f"One of: {_STATUSES}.")
]
Reason = Annotated[
    str | None,
    typer.Option("--reason", metavar="NAME", help="Failed threads, by why: cancelled or error."),
]
Prefix = Annotated[str, typer.Option("--prefix", metavar="TEXT", help="Ids that start with this.")]
Age = Annotated[
    str | None,
    typer.Option("--older-than", metavar="AGE", help="Last run longer ago than this, as in 30d."),
]
Limit = Annotated[
    int, typer.Option("--limit", metavar="N", min=0, help="At most so many; 0 for all.")
]


def threads(
    status: Status = None,
    reason: Reason = None,
    prefix: Prefix = "",
    older_than: Age = None,
    limit: Limit = 50,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """List threads, most recently run first."""
    if status is not None and status not in terminal.STATUS_STYLES:
        from forkpoint.timeline.places import suggestion

        hint = suggestion(status, terminal.STATUS_STYLES) or f" Use one of: {_STATUSES}."
        raise UserError(f"There is no status {status!r}.{hint}")
    if reason not in (None, "cancelled", "error"):
        raise UserError(f"There is no reason {reason!r}. Use cancelled or error.")
    filters: dict[str, Any] = {
        "status": status,
        "reason": reason,
        "prefix": prefix,
        "older_than": read_age("--older-than", older_than),
    }
    database = Database.choose(db)
    with database.open("read") as saver:
        # One more than is shown, to know whether there are more.
        found = list(saver.list_threads(**filters, limit=limit + 1 if limit else None))
    shown = [
        info._replace(error=info.error and text.without_passwords(info.error))
        for info in found[: limit or None]
    ]
    if as_json:
        terminal.print_json([{**info._asdict(), "reason": info.reason} for info in shown])
    elif shown:
        _print_table(shown)
    else:
        terminal.say(f"No threads{' match' if any(filters.values()) else ''} in {database.name}.")
        if not any(filters.values()) and _is_langgraphs(database):
            importing = database.command("import", database.location)
            terminal.offer("It has LangGraph's tables. To bring their threads in:", importing)
    if len(found) > len(shown):
        terminal.say(("There are more. List them all with --limit 0.", "dim"), stderr=True)


def _is_langgraphs(database: Database) -> bool:
    from forkpoint.importer.sqlite import SqliteTables

    if not database.is_file:
        return False
    with closing(SqliteTables(os.path.expanduser(database.location))) as tables:
        return tables.is_langgraph()


def _print_table(infos: Sequence["ThreadInfo"]) -> None:
    """Ids are never cut or wrapped, since people copy them. Long errors go under their rows."""
    from rich.cells import cell_len, set_cell_size

    out = terminal.console()
    rows = [["THREAD", "STATUS", "NODE", "AGE", "REASON", "ERROR"]]
    for info in infos:
        error = text.explained(info.error or "")
        age = text.age(info.updated_at)
        cells = info.thread_id, info.status, info.node, age, info.reason, error
        rows.append([text.safe(cell or "") for cell in cells])
    *widths, error_width = (max(map(cell_len, column)) + 2 for column in zip(*rows, strict=True))
    errors_fit = sum(widths) + error_width - 2 <= out.width or not out.is_terminal
    for number, (*cells_before, error) in enumerate(rows):
        id, status, *others = map(set_cell_size, cells_before, widths)
        colour = terminal.STATUS_STYLES.get(status.strip(), "")
        row = terminal.line(id, (status, colour), *others, error if errors_fit else "")
        row.rstrip()
        out.print(row, style=None if number else "dim", soft_wrap=True)
        if number and error and not errors_fit:
            out.print(terminal.indented(terminal.line((error, "dim"))))
