"""The arguments and options that several commands take."""

from typing import Annotated

import typer

APP_VARIABLE = "FORKPOINT_APP"

PLACE_HELP = (
    "THREAD, or THREAD@REF. REF is a step number, a branch, a node (just before it last ran), "
    "the start of a checkpoint id, or BRANCH:REF."
)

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

Place = Annotated[str, typer.Argument(metavar="PLACE", help=PLACE_HELP, show_default=False)]
Thread = Annotated[str, typer.Argument(metavar="THREAD", help="Its id.", show_default=False)]
Full = Annotated[bool, typer.Option("--full", help="Fold nothing, however long.")]

App = Annotated[
    str | None,
    typer.Option(
        "--app",
        metavar="GRAPH",
        help=f"Your graph, as module:name or file.py:name. Default: ${APP_VARIABLE}.",
        show_default=False,
    ),
]
Config = Annotated[
    str | None,
    typer.Option("--config", metavar="JSON|@FILE", help="Added to the run's config."),
]
Context = Annotated[
    str | None,
    typer.Option("--context", metavar="JSON|@FILE", help="The run's context, which is not stored."),
]

Name = Annotated[str | None, typer.Option("--name", metavar="NAME", help="The new branch's name.")]
Recorded = Annotated[
    bool,
    typer.Option("--recorded", help="Give unchanged calls and questions their recorded results."),
]
Offline = Annotated[
    bool, typer.Option("--offline", help="As --recorded, but a changed call is an error.")
]

Answer = Annotated[
    str | None, typer.Option("--answer", metavar="JSON|@FILE", help="Answer an open question.")
]
Question = Annotated[
    str | None,
    typer.Option("--question", metavar="ID", help="Which one: its id, or the start of it."),
]
