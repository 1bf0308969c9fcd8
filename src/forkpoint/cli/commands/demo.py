"""`forkpoint demo`"""

from typing import Annotated

import typer

from forkpoint.cli import terminal
from forkpoint.cli.database import Database
from forkpoint.cli.options import Db, Json

EXAMPLES = ("demo", "demo --db demo.db --ui")

Ui = Annotated[bool, typer.Option("--ui", help="Then open the thread in the web viewer.")]


def demo(ui: Ui = False, db: Db = None, as_json: Json = False) -> None:
    """Watch an agent fail at step 8 of 10, and get fixed from there.

    It needs no key and no network. It adds one new thread to the database, and touches no other.
    """
    from forkpoint.cli.commands.demo_story import Tour
    from forkpoint.cli.commands.ui import require_extra, serve
    from forkpoint.demo import agent

    if ui:
        require_extra()
    database, out = Database.choose(db), terminal.console()
    out.quiet = as_json
    report = Tour(database, out).give()
    if as_json:
        terminal.print_json(report)
    if ui:
        with terminal.reserving_stdout(as_json):
            serve(database, agent.graph, open_thread=report.thread_id)
