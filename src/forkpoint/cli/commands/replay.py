"""`forkpoint replay`"""

from typing import Annotated

import typer

from forkpoint.cli import terminal
from forkpoint.cli.database import Database
from forkpoint.cli.errors import UserError
from forkpoint.cli.options import App, Config, Context, Db, Json, Name, Offline, Place, Recorded

EXAMPLES = (
    "replay order-17@plan --recorded --app agent:graph",
    "replay order-17@0 --offline --until pay --app agent:graph",
    "replay order-17 --pdb --app agent:graph",
    "replay order-17@0 --times 5 --app agent:graph",
)

Until = Annotated[
    str | None, typer.Option("--until", metavar="NODE", help="Pause before this node runs.")
]
Pdb = Annotated[
    bool,
    typer.Option(
        "--pdb", help="Enter pdb at the next node, or at --until's, and at any exception."
    ),
]
Times = Annotated[
    int | None,
    typer.Option(
        "--times", metavar="N", min=2, help="Replay N times, and report the steps that vary."
    ),
]


def replay(
    place: Place,
    name: Name = None,
    until: Until = None,
    pdb: Pdb = False,
    times: Times = None,
    recorded: Recorded = False,
    offline: Offline = False,
    app: App = None,
    config: Config = None,
    context: Context = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Run again from a place, on a new branch.

    The thread's head stays where it is. Without --recorded or --offline, every call after PLACE
    is really made again.
    """
    from forkpoint.cli.progress import ProgressDisplay
    from forkpoint.cli.run_support import Setup
    from forkpoint.cli.views import run_result

    if times and (pdb or name):
        raise UserError(f"--times makes several branches. Leave out --{'pdb' if pdb else 'name'}.")
    setup = Setup(Database.choose(db), app, config, context)
    how = {"until": until, "recorded": recorded, "offline": offline}
    log = setup.database.command("log", place)
    with (
        run_result.interruptible("To find the new branch:", log, as_json),
        setup.open(as_json) as launcher,
    ):
        timeline = launcher.timeline
        launcher.progress = ProgressDisplay(terminal.console(stderr=True), debugging=pdb)
        launcher.announce("Replaying", place, needs_nodes=True)
        if times:
            repetition = launcher.call(timeline.repeat, place, times, **how)
        else:
            outcome = launcher.outcome(launcher.call(timeline.replay, place, name, pdb=pdb, **how))
    if times:
        run_result.report_repetition(repetition, setup, as_json)
    else:
        run_result.report(outcome, setup, as_json)
