"""`forkpoint log`"""

from typing import Annotated

import typer

from forkpoint.cli import terminal
from forkpoint.cli.database import Database
from forkpoint.cli.options import Db, Json

EXAMPLES = ("log order-17", "log order-17 --limit 10 --before 40", "log order-17@c0000031")

_PAGE = 50

Thread = Annotated[
    str,
    typer.Argument(
        metavar="THREAD", help="Its id, or a place inside one of its subgraphs.", show_default=False
    ),
]
Limit = Annotated[
    int, typer.Option("--limit", metavar="N", min=0, help="Checkpoints on a page; 0 for all.")
]
Before = Annotated[
    str | None,
    typer.Option("--before", metavar="REF", help="Start below this step, node or checkpoint."),
]


def log(
    thread: Thread,
    limit: Limit = _PAGE,
    before: Before = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Draw a thread's checkpoints and branches, newest first."""
    from forkpoint.cli.views.log import tree

    database = Database.choose(db)
    with database.timeline("read") as timeline, terminal.working("Reading"):
        page = timeline.log(thread, limit or None, before)
    if as_json:
        terminal.print_json(page)
    elif not page.entries:
        terminal.say(f"There is no checkpoint before {before}.")
    else:
        terminal.print_rows(tree(page, terminal.room()))
        if page.next_before:
            size = () if limit == _PAGE else ("--limit", str(limit))
            last = page.entries[-1].place.rpartition("@")[2]
            older = database.command("log", thread, *size, "--before", last)
            terminal.offer("For older checkpoints:", older, stderr=True)
