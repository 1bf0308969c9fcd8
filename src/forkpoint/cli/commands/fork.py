"""`forkpoint fork`"""

from typing import Annotated

import typer

from forkpoint.cli import terminal, text
from forkpoint.cli.database import Database
from forkpoint.cli.errors import UserError
from forkpoint.cli.options import App, Config, Context, Db, Json, Name, Offline, Place, Recorded
from forkpoint.cli.parsing import read_edits

EXAMPLES = (
    "fork order-17@7 --name fix --set total=120 --app agent:graph",
    """fork order-17@plan --set 'tone="calm"' --recorded --app agent:graph""",
    "fork order-17 --name later --set items=@items.json --no-run",
)

Edits = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="PATH=JSON", help="Replace a value, bypassing its reducer. Repeatable."
    ),
]
NoRun = Annotated[bool, typer.Option("--no-run", help="Make the branch, and run nothing.")]


def fork(
    place: Place,
    name: Name = None,
    edits: Edits = None,
    no_run: NoRun = False,
    recorded: Recorded = False,
    offline: Offline = False,
    app: App = None,
    config: Config = None,
    context: Context = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Start a branch with edited state, and run it to its end.

    The thread's head stays where it is. Without --recorded or --offline, every call after PLACE
    is really made again.
    """
    from forkpoint.cli.run_support import Setup
    from forkpoint.cli.views import run_result

    if no_run and (recorded or offline):
        raise UserError("--recorded and --offline are about running. Leave out --no-run, or them.")
    values, setup = read_edits(edits or ()), Setup(Database.choose(db), app, config, context)
    log = setup.database.command("log", place)
    with (
        run_result.interruptible("To find the new branch:", log, as_json),
        setup.open(as_json, needs_app=not no_run) as launcher,
    ):
        launcher.announce("Forking", place)
        how = {"set": values, "run": not no_run, "recorded": recorded, "offline": offline}
        outcome = launcher.outcome(launcher.call(launcher.timeline.fork, place, name, **how))
    if no_run and not as_json:
        branch = f"{outcome.result.thread_id}@{outcome.result.branch}"
        edited = f", with {text.names(list(values))} edited" if values else ""
        terminal.say((f"Made branch {branch!r}", "bold green"), f"{edited}.")
        if outcome.view.next:
            waiting = text.names(outcome.view.next)
            terminal.offer(f"To run it, starting with {waiting}:", setup.command("resume", branch))
    else:
        if outcome.result.status == "done" and not outcome.ran:
            earlier = f"{outcome.result.thread_id}@NODE"
            terminal.warn(f"No node runs after {place}. To run one on the edit, fork {earlier}.")
        run_result.report(outcome, setup, as_json)
