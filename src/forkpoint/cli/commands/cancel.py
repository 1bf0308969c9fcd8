"""`forkpoint cancel`"""

from typing import Annotated

import typer

from forkpoint.cli import terminal, text
from forkpoint.cli.database import Database
from forkpoint.cli.errors import UserError
from forkpoint.cli.options import Db, Json

EXAMPLES = ("cancel 68e322b8-0a1f-4107-847f-daff5c3d264e", "cancel --thread t1")

Runs = Annotated[
    list[str] | None,
    typer.Argument(metavar="[RUN]...", help="The ids of the runs.", show_default=False),
]
Thread = Annotated[
    str | None, typer.Option("--thread", metavar="ID", help="All of this thread's unfinished runs.")
]


def cancel(
    run_ids: Runs = None, thread: Thread = None, db: Db = None, as_json: Json = False
) -> None:
    """Cancel runs that were submitted to workers.

    A waiting run never starts. A running one is stopped, and its finished steps stay.
    """
    from forkpoint.workers import Client
    from forkpoint.workers.types import OPEN

    if bool(run_ids) == (thread is not None):
        raise UserError("Name the runs to cancel, or give --thread, but not both.")
    with Client(Database.choose(db).location) as client:
        try:
            chosen = [client.status(id) for id in run_ids or ()] or client.list_runs(
                thread_id=thread, status=OPEN, limit=None
            )
        except ValueError as error:
            raise UserError(str(error)) from error
        # Newest first, so that cancelling one does not start the next.
        chosen.sort(key=lambda run: run.due_at, reverse=True)
        after = [client.cancel(run.id) for run in chosen]
    if as_json:
        terminal.print_json(
            [run._replace(error=run.error and text.without_passwords(run.error)) for run in after]
        )
        return
    for run in after:
        fate = {"cancelled": "is cancelled", "running": "is being stopped"}.get(run.status)
        terminal.say(f"Run {run.id} {fate or f'had already ended as {run.status}'}.")
    if not after:
        terminal.say(f"Thread {thread!r} has no unfinished runs.")
