"""`forkpoint threads`"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from forkpoint.cli import terminal, text
from forkpoint.cli.database import Database
from forkpoint.cli.options import Db, Json
from forkpoint.cli.parsing import read_age
from forkpoint.cli.problems import UserError, suggestion

if TYPE_CHECKING:
    from forkpoint.storage.retention import ThreadInfo

EXAMPLES = ("threads --status failed", "threads --prefix order- --older-than 30d --limit 0")

_OTHER_COLUMNS = 24
_STATUSES = ", ".join(terminal.STATUS_STYLES)

Status = Annotated[
    str | None, typer.Option("--status", metavar="NAME", help=f"One of: {_STATUSES}.")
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
    prefix: Prefix = "",
    older_than: Age = None,
    limit: Limit = 50,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """List threads, most recently run first."""
    if status is not None and status not in terminal.STATUS_STYLES:
        hint = suggestion(status, terminal.STATUS_STYLES, f"Use one of: {_STATUSES}.")
        raise UserError(f"There is no status {status!r}. {hint}")
    filters: dict[str, Any] = {
        "status": status,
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
        terminal.print_json(shown)
    elif shown:
        _print_table(shown)
    else:
        terminal.say(f"No threads{' match' if any(filters.values()) else ''} in {database.name}.")
    if len(found) > len(shown):
        terminal.say(("There are more. List them all with --limit 0.", "dim"), stderr=True)


def _print_table(infos: Sequence["ThreadInfo"]) -> None:
    out, line = terminal.console(), terminal.line
    rows = terminal.table("THREAD", "STATUS", "NODE", "AGE", "ERROR")
    # A long error wraps; the columns before it keep their width if the screen allows.
    longest = max(len(info.thread_id) + len(info.node or "") for info in infos)
    rows.columns[-1].max_width = max(20, out.width - longest - _OTHER_COLUMNS)
    for info in infos:
        rows.add_row(
            line((info.thread_id, "bold")),
            line((info.status, terminal.STATUS_STYLES[info.status])),
            line(info.node or ""),
            line(text.age(info.updated_at)),
            line(info.error or ""),
        )
    out.print(rows)
