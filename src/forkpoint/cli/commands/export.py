"""`forkpoint export`"""

from typing import Annotated

import typer

from forkpoint.cli import terminal, text
from forkpoint.cli.database import Database
from forkpoint.cli.options import Db, Json, Thread

EXAMPLES = ("export order-17 -o bug.forkpoint", "export order-17 -o bug.forkpoint --redact api_key")

Output = Annotated[str, typer.Option("--output", "-o", metavar="FILE", help="The file to write.")]
Redact = Annotated[
    list[str] | None,
    typer.Option(
        "--redact", metavar="KEY", help="Remove this key's values wherever they occur. Repeatable."
    ),
]


def export(
    thread: Thread, output: Output, redact: Redact = None, db: Db = None, as_json: Json = False
) -> None:
    """Write a thread, with its branches and calls, to one file."""
    with Database.choose(db).timeline("read") as timeline, terminal.working(f"Exporting {thread}"):
        bundle = timeline.export(thread, output, redact or ())
    if as_json:
        terminal.print_json(bundle)
        return
    terminal.say(
        (f"Wrote {bundle.file}", "bold green"),
        f" ({text.size(bundle.bytes)}): {text.count(bundle.checkpoints, 'checkpoint')} ",
        f"on {text.names(bundle.branches)}.",
    )
    if bundle.redacted:
        terminal.say(f"Redacted: {', '.join(bundle.redacted)}.")
    else:
        terminal.say(("It holds every stored value. To leave one out, add --redact KEY.", "dim"))
    terminal.offer("To load it into another database:", terminal.command("import", bundle.file))
