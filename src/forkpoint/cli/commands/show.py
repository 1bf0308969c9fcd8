"""`forkpoint show`"""

from typing import Annotated

import typer

from forkpoint.cli import terminal
from forkpoint.cli.database import Database, maybe_a_reference
from forkpoint.cli.options import Db, Full, Json, Place

EXAMPLES = ("show order-17", "show order-17@3 --full", "show order-17@fix 'messages[-1]'")

Path = Annotated[
    str | None,
    typer.Argument(
        metavar="[PATH]", help="Show only this value, as in items[0].price.", show_default=False
    ),
]


def show(
    place: Place, path: Path = None, full: Full = False, db: Db = None, as_json: Json = False
) -> None:
    """Show a checkpoint's state, next tasks, questions and error.

    Long values are folded, and a traceback shows only your code, unless you give --full.
    """
    from forkpoint.cli.value_text import Printer
    from forkpoint.cli.views.show import checkpoint

    with (
        Database.choose(db).timeline("read") as timeline,
        maybe_a_reference(timeline, place, path),
        terminal.working("Reading"),
    ):
        found = timeline.value(place, path) if path else timeline.show(place)
    if as_json:
        terminal.print_json(found)
        return
    out, printer = terminal.console(), Printer(full)
    out.print(printer.value(found, out.width) if path else checkpoint(found, printer, out.width))
    if printer.folded:
        terminal.hint("Long values are folded. Name a path in one, or add --full.")
