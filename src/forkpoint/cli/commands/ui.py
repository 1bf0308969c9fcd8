"""The web viewer and the demo that can end in it: ui and demo."""

import gc
import os
from contextlib import ExitStack
from typing import TYPE_CHECKING, Annotated

import typer

from forkpoint.cli import terminal
from forkpoint.cli.database import Database
from forkpoint.cli.errors import UserError, as_user_error, require_modules
from forkpoint.cli.options import APP_HELP, Context, Db, Json, option
from forkpoint.cli.policy import NO_POLICY, Policy, takes_policy

if TYPE_CHECKING:
    from collections.abc import Sequence

    from forkpoint.engine.driver.shared_loop import SharedLoop
    from forkpoint.graph.compiled import CompiledStateGraph
    from forkpoint.web.context import RunDefaults

_LOCAL = "127.0.0.1"


App = Annotated[
    str | None, option("--app", "GRAPH", f"{APP_HELP}. Without it, nothing can change.")
]
Port = Annotated[
    int | None, option("--port", "N", "Default: 8470, else a free one.", min=0, max=65535)
]
Host = Annotated[str, option("--host", "ADDRESS", "Any other address requires a token.")]
Token = Annotated[
    str | None, option("--token", "TEXT", "What visitors must give.", envvar="FORKPOINT_UI_TOKEN")
]
Names = Annotated[
    list[str] | None, option("--allow-host", "NAME", "A name that visitors use. Repeatable.")
]
Open = Annotated[bool, typer.Option("--open", help="Open the page in a browser.")]


@takes_policy("stub")
def ui(
    db: Db = None,
    app: App = None,
    context: Context = None,
    policy: Policy = NO_POLICY,
    port: Port = None,
    host: Host = _LOCAL,
    token: Token = None,
    names: Names = None,
    browse: Open = False,
) -> None:
    """See runs, scrub through them and fork them in the browser.

    Examples:
      forkpoint ui
      forkpoint ui --app agent.py:graph --open
      forkpoint ui --app agent:graph --context agent:context_of --stub refund=fakes:refund
      forkpoint ui --db runs.db --port 9000
    """
    from forkpoint.cli.app_loader import load_context, loaded
    from forkpoint.engine.driver.shared_loop import SharedLoop
    from forkpoint.timeline.loading.factories import open_app

    if token is None and os.environ.get("FORKPOINT_UI_TOKEN") == "":
        raise UserError("FORKPOINT_UI_TOKEN is empty. Give it a token, or unset it to have none.")
    if app is None and (context or policy.stub):
        raise UserError("--context and --stub are for running nodes. Add --app.")
    database = Database.choose(db)
    with SharedLoop() as loop, ExitStack() as stack:
        graph = None if app is None else stack.enter_context(loaded(app, open_app(app, loop)))
        if loop.has_resources:
            stack.enter_context(loop.kept_running())
        require_extra()
        from forkpoint.web.context import RunDefaults

        defaults = RunDefaults(load_context(context), policy.settings().get("stubs", {}))
        serve(
            database,
            graph,
            host=host,
            port=port,
            token=token,
            names=names or (),
            browse=browse,
            loop=loop,
            defaults=defaults,
        )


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
    loop: "SharedLoop | None" = None,
    defaults: "RunDefaults | None" = None,
) -> None:
    """Serve the page until Ctrl-C. With `open_thread`, show that thread in a browser."""
    require_extra()
    from forkpoint.web.security import Access
    from forkpoint.web.server import Server

    database = db if isinstance(db, Database) else Database.choose(db)
    with database.open("read" if app is None else "change") as saver:
        with as_user_error():
            access = Access(host, token, tuple(names))
            server = Server(
                saver,
                app,
                access,
                port,
                name=database.name,
                url=database.location,
                loop=loop,
                defaults=defaults,
            )
        ability = "read-only; add --app to fork and replay" if app is None else "forks can run"
        terminal.say(("forkpoint ui", "bold"), f" on {database.name} ({ability})")
        terminal.say((server.link(open_thread), "cyan"))
        terminal.say(("Stop it with Ctrl-C.", "dim"))
        if browse or open_thread is not None:
            server.open_browser(open_thread)
        # Reading a long history starts full collections, which need not visit what was imported.
        gc.freeze()
        server.run()


Ui = Annotated[bool, typer.Option("--ui", help="Then open the thread in the web viewer.")]


def demo(with_ui: Ui = False, db: Db = None, as_json: Json = False, port: Port = None) -> None:
    """Watch an agent fail at step 8 of 10, and get fixed from there.

    It needs no key and no network. It adds one new thread to the database, and touches no other.

    The agent is forkpoint.demo.agent:graph, and forkpoint.demo.agent:fixed is the same without the
    bug.

    Examples:
      forkpoint demo
      forkpoint demo --db demo.db --ui
    """
    from forkpoint.cli.commands.demo_story import Tour
    from forkpoint.demo import agent

    if port is not None and not with_ui:
        raise UserError("--port is for the web page. Add --ui.")
    if with_ui:
        require_extra()
    database, out = Database.choose(db), terminal.console()
    out.quiet = as_json
    report = Tour(database, out).give()
    if as_json:
        terminal.print_json(report)
    if with_ui:
        with terminal.reserving_stdout(as_json):
            serve(database, agent.graph, open_thread=report.thread_id, port=port)
