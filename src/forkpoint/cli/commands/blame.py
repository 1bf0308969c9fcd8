"""`forkpoint blame`"""

from typing import Annotated

import typer

from forkpoint.cli import terminal
from forkpoint.cli.database import Database
from forkpoint.cli.options import Db, Json, Place

EXAMPLES = (
    "blame order-17",
    "blame order-17 'items[0].price'",
    "blame chat-3 messages --offset -5",
)

Key = Annotated[
    str | None,
    typer.Argument(
        metavar="[KEY]", help="A key or a path, to list with its children.", show_default=False
    ),
]
Offset = Annotated[
    int, typer.Option("--offset", metavar="N", help="Skip N lines. If negative, show the last.")
]
Limit = Annotated[
    int, typer.Option("--limit", metavar="N", min=0, help="At most so many lines; 0 for all.")
]


def blame(
    place: Place,
    key: Key = None,
    offset: Offset = 0,
    limit: Limit = 50,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Find the step and the node that last changed each value."""
    from forkpoint.cli.views import blame as blame_view

    database = Database.choose(db)
    with database.timeline("read") as timeline, terminal.working("Tracing"):
        found = timeline.blame(place, key, offset, limit or None)
    if as_json:
        terminal.print_json(found)
        return
    if not (found.subject or found.total):
        terminal.say(f"The state at {place} is empty.")
        return
    terminal.print_rows(blame_view.blame(found, terminal.room()))
    if len(found.lines) < found.total:
        shown = f"{len(found.lines):,} of {found.total:,}"
        terminal.hint(f"These are {shown}. Choose others with --offset and --limit.")
    if found.subject and found.subject.origin.kind != "initial":
        origin = found.subject.origin
        show = database.command("show", origin.inner_place or origin.place)
        terminal.offer("To see the state just after that change:", show, stderr=True)
