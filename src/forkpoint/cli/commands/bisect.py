"""`forkpoint bisect`"""

from typing import Annotated, Any

import typer

from forkpoint.cli import terminal
from forkpoint.cli.database import Database
from forkpoint.cli.errors import UserError
from forkpoint.cli.options import App, Db, Full, Json, Place

EXAMPLES = (
    "bisect order-17 --bad checks:total_is_wrong",
    "bisect order-17@fix --bad checks.py:bad",
)

Bad = Annotated[
    str,
    typer.Option(
        "--bad",
        metavar="FUNCTION",
        help="module:name or file.py:name of a function that is true of a bad state.",
    ),
]


def bisect(
    place: Place,
    bad: Bad,
    app: App = None,
    full: Full = False,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Find the first checkpoint whose state is bad.

    No node runs. --app is needed only if the function reads objects of your own classes.
    """
    from forkpoint.cli import error_text
    from forkpoint.cli.app_loader import load_graph, load_predicate
    from forkpoint.cli.run_support import Setup
    from forkpoint.cli.value_text import Printer
    from forkpoint.cli.views.diff import bisection

    def judge(state: Any) -> bool:
        try:
            return bool(predicate(state))
        except LookupError:
            raise  # The library counts such a state as good.
        except Exception as error:
            raise UserError(f"{bad} raised {error_text.brief(error)}.") from error

    database = Database.choose(db)
    with terminal.reserving_stdout(as_json), database.timeline("read") as timeline:
        predicate, target = load_predicate(bad), Setup(database, app).target
        timeline.app = load_graph(target) if target else None
        with terminal.working("Judging states"):
            found = timeline.bisect(place, judge)
    if as_json:
        terminal.print_json(found)
        return
    out = terminal.console()
    for part in bisection(found, Printer(full), out.width):
        out.print(part)
    if found.first_bad and found.last_good:
        show = database.command("show", found.last_good.place)
        terminal.offer("To see what that step was given:", show)
