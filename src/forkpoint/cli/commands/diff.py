"""`forkpoint diff`"""

from typing import Annotated

import typer

from forkpoint.cli import terminal
from forkpoint.cli.database import Database, maybe_a_reference
from forkpoint.cli.options import Db, Full, Json, Place

EXAMPLES = ("diff order-17@2 order-17@3", "diff order-17 order-17@fix", "diff order-17 order-18")

Other = Annotated[
    str, typer.Argument(metavar="PLACE", help="The place to compare it with.", show_default=False)
]


def diff(a: Place, b: Other, full: Full = False, db: Db = None, as_json: Json = False) -> None:
    """Compare two states, and find where two branches diverge."""
    from forkpoint.cli.value_text import Printer
    from forkpoint.cli.views import diff as diff_view

    with (
        Database.choose(db).timeline("read") as timeline,
        maybe_a_reference(timeline, a, b),
        terminal.working("Comparing"),
    ):
        # One more than is shown, to know whether there are more.
        found = timeline.diff(a, b, limit=None if full or as_json else diff_view.MOST_CHANGES + 1)
    if as_json:
        terminal.print_json(found)
        return
    out, printer = terminal.console(), Printer(full)
    out.print(diff_view.diff(found, a, b, printer, out.width))
    if printer.folded:
        terminal.hint("Some of this is folded. Add --full to see all.")
