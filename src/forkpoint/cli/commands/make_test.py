"""`forkpoint make-test`"""

from typing import Annotated

import typer

from forkpoint.cli import terminal, text
from forkpoint.cli.database import Database
from forkpoint.cli.options import App, Db, Json, Place

EXAMPLES = (
    "make-test order-17 --app agent:graph -o tests/test_order.py",
    "make-test order-17@plan --bad checks:bad --app agent:graph -o test_plan.py",
)

Output = Annotated[
    str, typer.Option("--output", "-o", metavar="FILE", help="The test file to write.")
]
Bad = Annotated[
    str | None,
    typer.Option(
        "--bad", metavar="FUNCTION", help="Also fail if this function is true of the final state."
    ),
]


def make_test(
    place: Place,
    output: Output,
    bad: Bad = None,
    app: App = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Write a pytest file that starts from a place, offline.

    The test fails while a node raises, and passes once that is fixed. Its fixture, written beside
    it, holds the whole thread.
    """
    from forkpoint.cli.app_loader import load_graph, load_predicate
    from forkpoint.cli.run_support import Setup

    database = Database.choose(db)
    target = Setup(database, app).require_target()
    with terminal.reserving_stdout(as_json), database.timeline("read") as timeline:
        # Loaded now, so that a misspelt name is not left for the test to trip over.
        timeline.app = load_graph(target)
        if bad is not None:
            load_predicate(bad)
        with terminal.working("Writing the test"):
            view = timeline.show(place, fold=True)
            test, fixture = timeline.make_test(place, output, target, bad=bad)
    if as_json:
        terminal.print_json({"test": test, "fixture": fixture})
        return
    terminal.say((f"Wrote {test}", "bold green"), f" and its fixture, {fixture}.")
    check = f"a node raises, or {bad} is true at the end" if bad else "a node raises"
    terminal.say(f"It starts with {text.names(view.next)}, and fails while {check}.")
    terminal.say(("The fixture holds every stored value of the thread.", "dim"))
    terminal.offer("To run it:", terminal.pytest_command(str(test)))
