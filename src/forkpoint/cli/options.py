"""The options that every command takes."""

from typing import Annotated

import typer

Db = Annotated[
    str | None,
    typer.Option(
        "--db",
        metavar="PATH|URL",
        help="A SQLite file or a PostgreSQL URL. Default: $FORKPOINT_DB, else forkpoint.db.",
        show_default=False,
    ),
]

Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON document.")]
