"""`forkpoint checkout`"""

from typing import Annotated

import typer

from forkpoint.cli import terminal
from forkpoint.cli.database import Database
from forkpoint.cli.options import Db, Json

EXAMPLES = ("checkout order-17@fix", "checkout order-17@main")

Branch = Annotated[
    str,
    typer.Argument(metavar="THREAD@BRANCH", help="The branch to continue on.", show_default=False),
]


def checkout(place: Branch, db: Db = None, as_json: Json = False) -> None:
    """Make a branch the thread's head.

    Only a pointer moves: nothing runs, and the line that was the head stays as a branch.
    """
    database = Database.choose(db)
    with database.timeline("change") as timeline:
        previous = timeline.checkout(place)
        thread = timeline.show(place, fold=True).thread_id
        head = timeline.branches(thread)[0]
    if as_json:
        terminal.print_json({"thread_id": thread, "head": head, "previous": previous})
        return
    now = "already" if head.name == previous else "now"
    terminal.say(
        (f"The head of {thread!r} is {now} {head.name!r}", "bold"),
        f": step {head.step}, ",
        (head.status, terminal.STATUS_STYLES[head.status]),
        ".",
    )
    if head.name != previous:
        terminal.offer("To go back:", database.command("checkout", f"{thread}@{previous}"))
