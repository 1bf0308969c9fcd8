"""`forkpoint ui`"""

import gc
from typing import TYPE_CHECKING, Annotated

import typer

from forkpoint.cli import terminal
from forkpoint.cli.database import Database
from forkpoint.cli.errors import UserError, require_modules
from forkpoint.cli.options import Db

if TYPE_CHECKING:
    from collections.abc import Sequence

    from forkpoint.graph.compiled import CompiledStateGraph

EXAMPLES = ("ui", "ui --app agent.py:graph --open", "ui --db runs.db --port 9000")

_LOCAL = "127.0.0.1"

App = Annotated[
    str | None,
    typer.Option("--app", metavar="MODULE:NAME", help="The graph. Without it, nothing can change."),
]
Port = Annotated[
    int | None,
    typer.Option("--port", metavar="N", min=0, max=65535, help="Default: 8470, else a free one."),
]
Host = Annotated[
    str, typer.Option("--host", metavar="ADDRESS", help="Any other address requires a token.")
]
Token = Annotated[
    str | None,
    typer.Option(
        "--token", metavar="TEXT", envvar="FORKPOINT_UI_TOKEN", help="What visitors must give."
    ),
]
Names = Annotated[
    list[str] | None,
    typer.Option("--allow-host", metavar="NAME", help="A name that visitors use. Repeatable."),
]
Open = Annotated[bool, typer.Option("--open", help="Open the page in a browser.")]


def ui(
    db: Db = None,
    app: App = None,
    port: Port = None,
    host: Host = _LOCAL,
    token: Token = None,
    names: Names = None,
    browse: Open = False,
) -> None:
    """See runs, scrub through them and fork them in the browser."""
    from forkpoint.cli.app_loader import load_graph

    graph = None if app is None else load_graph(app)
    database = Database.choose(db)
    serve(database, graph, host=host, port=port, token=token, names=names or (), browse=browse)


def require_extra() -> None:
    """For a caller that would rather fail before it does other work."""
    require_modules("The web page", "ui", "fastapi", "jinja2", "uvicorn")


def serve(
    db: Database | str | None,
    app: "CompiledStateGraph | None",
    open_thread: str | None = None,
    *,
    host: str = _LOCAL,
    port: int | None = None,
    token: str | None = None,
    names: "Sequence[str]" = (),
    browse: bool = False,
) -> None:
    """Serve the page until Ctrl-C. With `open_thread`, show that thread in a browser."""
    require_extra()
    from forkpoint.web.security import Access
    from forkpoint.web.server import Server

    database = db if isinstance(db, Database) else Database.choose(db)
    with database.open("read" if app is None else "change") as saver:
        try:
            access = Access(host, token, tuple(names))
            server = Server(saver, app, access, port, name=database.name, url=database.location)
        except ValueError as error:
            raise UserError(str(error)) from error
        ability = "read-only; add --app to fork and replay" if app is None else "forks can run"
        terminal.say(("forkpoint ui", "bold"), f" on {database.name} ({ability})")
        terminal.say((server.link(open_thread), "cyan"))
        terminal.say(("Stop it with Ctrl-C.", "dim"))
        if browse or open_thread is not None:
            server.open_browser(open_thread)
        # Reading a long history starts full collections, which need not visit what was imported.
        gc.freeze()
        server.run()
