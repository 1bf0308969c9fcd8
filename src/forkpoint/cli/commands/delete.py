"""`forkpoint delete`"""

import sys
from typing import Annotated

import typer

from forkpoint.cli import terminal, text
from forkpoint.cli.database import Database
from forkpoint.cli.errors import UserError
from forkpoint.cli.options import Db, Json

EXAMPLES = ("delete order-17", "delete order-17 order-18 --yes")

Threads = Annotated[
    list[str],
    typer.Argument(metavar="THREAD...", help="The threads to delete.", show_default=False),
]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]


def delete(thread_ids: Threads, yes: Yes = False, db: Db = None, as_json: Json = False) -> None:
    """Delete threads, with all their history."""
    database, thread_ids = Database.choose(db), list(dict.fromkeys(thread_ids))
    with database.open("change") as saver:
        found = [database.require_thread(saver, thread_id) for thread_id in thread_ids]
        if not yes:
            names = ", ".join(f"{info.thread_id!r} ({info.status})" for info in found)
            _confirm(f"Delete {names} from {database.name}, with all history?")
        for thread_id in thread_ids:
            with terminal.working(f"Deleting {thread_id!r}"):
                saver.delete_thread(thread_id)
            if not as_json:
                terminal.say(f"Deleted thread {thread_id!r}.")
    if as_json:
        terminal.print_json({"deleted": thread_ids})


def _confirm(question: str) -> None:
    print(f"{text.safe(question)} [y/N] ", end="", file=sys.stderr, flush=True)
    reply = sys.stdin.readline()
    if not (sys.stdin.isatty() and reply.endswith("\n")):
        print(file=sys.stderr)  # No terminal echoed a line break.
    if reply.strip().lower() not in ("y", "yes"):
        raise UserError("Nothing was deleted. Answer y, or give --yes.")
