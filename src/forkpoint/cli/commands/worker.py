"""`forkpoint worker`"""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from forkpoint.cli import text
from forkpoint.cli.database import Database
from forkpoint.cli.errors import UserError, require_modules
from forkpoint.cli.options import Db
from forkpoint.cli.parsing import read_age

if TYPE_CHECKING:
    from forkpoint.graph.compiled import CompiledStateGraph

EXAMPLES = (
    "worker agent.py:graph --db postgresql://app@localhost/agents",
    "worker support=app.support:graph billing=app.billing:graph --concurrency 50",
    "worker agent.py:graph --prune-older-than 30d --prune-runs 7d",
)

_LEVELS = ("debug", "info", "warning", "error")

Targets = Annotated[
    list[str],
    typer.Argument(
        metavar="[NAME=]GRAPH...", help="module:name or file.py:name.", show_default=False
    ),
]
Concurrency = Annotated[
    int, typer.Option("--concurrency", metavar="N", min=1, help="How many runs at a time.")
]
MaxTries = Annotated[
    int,
    typer.Option("--max-tries", metavar="N", min=1, help="Fail a run that has lost N workers."),
]
Lease = Annotated[
    float,
    typer.Option("--lease", metavar="SECONDS", min=1, help="How long a silent worker keeps a run."),
]
Keep = Annotated[
    int | None,
    typer.Option(
        "--prune-keep", metavar="N", min=1, help="Keep each thread's newest N checkpoints."
    ),
]
Age = Annotated[
    str | None,
    typer.Option("--prune-older-than", metavar="AGE", help="Remove checkpoints older than this."),
]
RunsAge = Annotated[
    str | None,
    typer.Option("--prune-runs", metavar="AGE", help="Remove records of runs older than this."),
]
Schedule = Annotated[
    str | None,
    typer.Option("--prune-schedule", metavar="CRON", help="When, in UTC. Default: every hour."),
]
Level = Annotated[
    str, typer.Option("--log-level", metavar="NAME", help=f"One of: {', '.join(_LEVELS)}.")
]


def worker(
    targets: Targets,
    concurrency: Concurrency = 10,
    max_tries: MaxTries = 5,
    lease: Lease = 10,
    keep: Keep = None,
    older_than: Age = None,
    runs_older_than: RunsAge = None,
    schedule: Schedule = None,
    log_level: Level = "info",
    db: Db = None,
) -> None:
    """Run what is submitted to these graphs, and take over from workers that die.

    Clients name a graph by NAME, or else by what follows its colon. Start more workers, anywhere,
    to run more at once. SIGTERM or Ctrl-C finishes the current steps and hands the runs on.
    """
    from forkpoint.workers import Retention, Worker
    from forkpoint.workers.database import require_postgres

    if log_level not in _LEVELS:
        raise UserError(f"--log-level is one of {', '.join(_LEVELS)}, not {log_level!r}.")
    require_modules("A worker", "workers", "procrastinate", "psycopg")
    url = Database.choose(db).location
    require_postgres(url)
    options: dict[str, Any] = {
        "keep": keep,
        "older_than": read_age("--prune-older-than", older_than),
        "runs_older_than": read_age("--prune-runs", runs_older_than),
        "schedule": schedule,
    }
    policy = {name: value for name, value in options.items() if value is not None}
    _log_as_json(log_level)  # First, so that a basicConfig() in the application adds no handler.
    graphs = _load(targets)
    try:
        made = Worker(
            graphs,
            url,
            concurrency=concurrency,
            max_tries=max_tries,
            lease_seconds=lease,
            retention=Retention(**policy) if policy else None,
        )
    except ValueError as error:
        raise UserError(str(error)) from error
    made.run()


def _load(targets: Sequence[str]) -> dict[str, "CompiledStateGraph"]:
    from forkpoint.cli.app_loader import load_graph

    graphs: dict[str, CompiledStateGraph] = {}
    for given in targets:
        name, _, target = given.rpartition("=")
        name = name or target.rpartition(":")[2]
        if name in graphs:
            raise UserError(f"Two graphs are called {name!r}. Name one yourself: NAME={target}")
        graphs[name] = load_graph(target)
    return graphs


def _log_as_json(level: str) -> None:
    from forkpoint.workers import JsonFormatter

    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter(text.without_passwords))
    logging.basicConfig(level=level.upper(), handlers=[handler])
    if level != "debug":
        # The worker reports the same events, in terms of runs.
        for name in ("procrastinate", "psycopg"):
            logging.getLogger(name).setLevel(logging.ERROR)
