"""`forkpoint prune`"""

from typing import Annotated

import typer

from forkpoint.cli import terminal, text
from forkpoint.cli.database import Database
from forkpoint.cli.errors import UserError
from forkpoint.cli.options import Db, Json
from forkpoint.cli.parsing import read_age

EXAMPLES = ("prune --all --older-than 30d --dry-run", "prune order-17 order-18 --keep 10")

Threads = Annotated[
    list[str] | None,
    typer.Argument(metavar="[THREAD]...", help="The threads to prune.", show_default=False),
]
Everything = Annotated[bool, typer.Option("--all", help="Prune every thread.")]
Keep = Annotated[
    int | None,
    typer.Option("--keep", metavar="N", min=1, help="Keep each thread's newest N checkpoints."),
]
Age = Annotated[
    str | None,
    typer.Option("--older-than", metavar="AGE", help="Remove only those older than this: 30d."),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Report, and remove nothing.")]


def prune(
    thread_ids: Threads = None,
    everything: Everything = False,
    keep: Keep = None,
    older_than: Age = None,
    dry_run: DryRun = False,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Remove old checkpoints.

    A thread's head, its named branches and all that it needs to continue always stay. With neither
    --keep nor --older-than, nothing else does.
    """
    if bool(thread_ids) == everything:
        raise UserError("Name the threads to prune, or give --all, but not both.")
    age, database = read_age("--older-than", older_than), Database.choose(db)
    with database.open("read" if dry_run else "change") as saver:
        for thread_id in thread_ids or ():
            database.require_thread(saver, thread_id)
        with terminal.working("Measuring" if dry_run else "Pruning"):
            report = saver.prune(thread_ids or None, keep=keep, older_than=age, dry_run=dry_run)
    if as_json:
        terminal.print_json({**report._asdict(), "dry_run": dry_run})
    elif report.threads:
        terminal.say(
            f"{'Would remove' if dry_run else 'Removed'} "
            f"{text.count(report.checkpoints, 'checkpoint')} ({text.size(report.bytes)}) "
            f"from {text.count(report.threads, 'thread')}."
        )
    else:
        terminal.say("There is nothing to remove.")
