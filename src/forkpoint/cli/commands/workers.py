"""Commands for the queue: worker, submit, runs and cancel."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Annotated, Any

import typer

from forkpoint.cli import terminal, text
from forkpoint.cli.database import Database
from forkpoint.cli.errors import FAILED, UserError, as_user_error, require_modules
from forkpoint.cli.options import (
    APP_HELP,
    Answer,
    Config,
    Db,
    Input,
    Json,
    Limit,
    RunThread,
    argument,
    option,
    read_age,
    read_input,
    read_json,
)
from forkpoint.errors import UnknownInterruptError

if TYPE_CHECKING:
    from forkpoint.workers import Client, Result, Run

_LEVELS = ("debug", "info", "warning", "error")


Targets = Annotated[list[str], argument("[NAME=]GRAPH...", f"{APP_HELP}.")]
Concurrency = Annotated[int, option("--concurrency", "N", "How many runs at a time.", min=1)]
MaxTries = Annotated[int, option("--max-tries", "N", "Fail a run that has lost N workers.", min=1)]
Lease = Annotated[
    float, option("--lease", "SECONDS", "How long a silent worker keeps a run.", min=1)
]
Keep = Annotated[
    int | None, option("--prune-keep", "N", "Keep each thread's newest N checkpoints.", min=1)
]
Age = Annotated[
    str | None, option("--prune-older-than", "AGE", "Remove checkpoints older than this.")
]
RunsAge = Annotated[
    str | None, option("--prune-runs", "AGE", "Remove records of runs older than this.")
]
Schedule = Annotated[
    str | None, option("--prune-schedule", "CRON", "When, in UTC. Default: every hour.")
]
Level = Annotated[str, option("--log-level", "NAME", f"One of: {', '.join(_LEVELS)}.")]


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

    Clients name a graph by NAME, or else by what follows its colon. A langgraph.json alone
    stands for all its graphs. Start more workers, anywhere, to run more at once. SIGTERM or Ctrl-C
    finishes the current steps and hands the runs on.

    Examples:
      forkpoint worker agent.py:graph --db postgresql://app@localhost/agents
      forkpoint worker support=app.support:graph billing=app.billing:graph --concurrency 50
      forkpoint worker agent.py:graph --prune-older-than 30d --prune-runs 7d
    """
    from forkpoint.cli.app_loader import loaded
    from forkpoint.engine.driver.shared_loop import SharedLoop
    from forkpoint.timeline.loading.factories import open_app
    from forkpoint.workers import Retention, Worker
    from forkpoint.workers.database import require_postgres

    if log_level not in _LEVELS:
        raise UserError(f"--log-level is one of {', '.join(_LEVELS)}, not {log_level!r}.")
    require_modules("A worker", "workers", "procrastinate", "psycopg")
    database = Database.choose(db)
    require_postgres(database.location)
    options: dict[str, Any] = {
        "keep": keep,
        "older_than": read_age("--prune-older-than", older_than),
        "runs_older_than": read_age("--prune-runs", runs_older_than),
        "schedule": schedule,
    }
    policy = {name: value for name, value in options.items() if value is not None}
    _log_as_json(log_level)  # First, so that a basicConfig() in the application adds no handler.
    with SharedLoop() as loop, ExitStack() as apps:
        graphs = {
            name: apps.enter_context(loaded(target, open_app(target, loop)))
            for name, target in _targets_by_name(targets).items()
        }
        with as_user_error():
            made = Worker(
                graphs,
                database.location,
                concurrency=concurrency,
                max_tries=max_tries,
                lease_seconds=lease,
                retention=Retention(**policy) if policy else None,
                encryption_key=database.key,
            )
        made._run_with(loop.run)


def _targets_by_name(arguments: Sequence[str]) -> dict[str, str]:
    from forkpoint.timeline.loading.project_file import ProjectFile, ProjectTarget

    targets: dict[str, str] = {}
    for argument_text in arguments:
        alias, _, given = argument_text.rpartition("=")
        if alias or (project := ProjectTarget.parse(given)) is None:
            named = {alias or given.rpartition(":")[2]: given}
        else:
            names = [project.name] if project.name else ProjectFile(project.file).names
            named = {name: f"{project.file}:{name}" for name in names}
        for name, target in named.items():
            if name in targets:
                raise UserError(f"Two graphs are called {name!r}. Name one yourself: NAME={target}")
            targets[name] = target
    return targets


def _log_as_json(level: str) -> None:
    from forkpoint.workers import JsonFormatter

    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter(text.without_passwords))
    logging.basicConfig(level=level.upper(), handlers=[handler])
    if level != "debug":
        # The worker reports the same events, in terms of runs.
        for name in ("procrastinate", "psycopg"):
            logging.getLogger(name).setLevel(logging.ERROR)


GraphName = Annotated[str, argument("GRAPH", "The name that a worker serves.")]
QuestionId = Annotated[str | None, option("--question", "ID", "Which one: its whole id.")]
Key = Annotated[
    str | None, option("--key", "TEXT", "Submitting with this key again queues nothing.")
]
Delay = Annotated[str | None, option("--delay", "AGE", "Queue it after this long: 90s, 15m.")]
StoredContext = Annotated[str | None, option("--context", "JSON|@FILE", "The run's context.")]
Wait = Annotated[bool, typer.Option("--wait", help="Follow its steps, and print its result.")]


def submit(
    graph: GraphName,
    thread: RunThread,
    input: Input = None,
    answer: Answer = None,
    question: QuestionId = None,
    key: Key = None,
    delay: Delay = None,
    config: Config = None,
    context: StoredContext = None,
    wait: Wait = False,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Queue a run for the workers, and print its id.

    It needs none of the graph's code. Leaving with Ctrl-C does not cancel the run.

    With --wait, it exits 1 if the run fails or is cancelled.

    Examples:
      forkpoint submit graph --thread t1 --input '{"topic": "tides"}' --wait
      forkpoint submit graph --thread t2 --input @input.json --delay 15m --key reminder-1
      forkpoint submit graph --thread t1 --answer '"yes"'
    """
    from forkpoint.workers import Client

    given, database = read_input(input, answer, question), Database.choose(db)
    options: dict[str, Any] = {
        "key": key,
        "delay": read_age("--delay", delay),
        "config": None if config is None else read_json("--config", config),
        "context": None if context is None else read_json("--context", context),
    }
    with Client(database.location, encryption_key=database.key) as client:
        with as_user_error(TypeError, UnknownInterruptError):
            if answer is None:
                run = client.submit(graph, thread, given, **options)
            else:
                run = client.resume(graph, thread, given, question=question, **options)
        if any(served.name == graph and not served.is_served for served in client.list_graphs()):
            terminal.warn(f"No worker serves {graph!r} now. The run waits until one does.")
        if wait:
            _follow(client, run, database, as_json)
        elif as_json:
            terminal.print_json(run)
        else:
            terminal.say(run.id)


def _follow(client: "Client", run: "Run", database: Database, as_json: bool) -> None:
    from forkpoint.workers import RunFailedError

    terminal.say((f"Run {run.id} is {run.status}.", "dim"), stderr=True)
    for step in client.steps(run.id):
        terminal.say((f"{step.step:>4}  ", "dim"), step.node, stderr=True)
    try:
        result = client.wait(run.id)
    except RunFailedError as error:
        if not as_json:
            raise
        failed = _without_passwords(error.run)
        terminal.print_json({**failed._asdict(), "value": None, "questions": []})
        raise typer.Exit(FAILED) from error
    if as_json:
        fields = {"value": result.value, "questions": result.interrupts}
        terminal.print_json({**result.run._asdict(), **fields})
    else:
        _print_result(result, database)


def _print_result(result: "Result", database: Database) -> None:
    from forkpoint.cli.value_text import render, render_state

    out, run = terminal.console(), result.run
    style = f"bold {terminal.STATUS_STYLES[run.status]}"
    terminal.say((f"Thread {run.thread_id!r} is {run.status}.", style))
    again = ("submit", run.graph, "--thread", run.thread_id)
    if run.status == "done":
        out.print(terminal.indented(render_state(result.value, out.width - 2)))
    elif not result.interrupts:
        terminal.offer("To continue:", database.command(*again))
    for asked in result.interrupts:
        out.print(terminal.indented(render(asked.value, out.width - 2)))
        answering = database.command(*again, "--question", asked.id, "--answer", "JSON")
        terminal.offer("To answer:", answering)


Statuses = Annotated[
    list[str] | None,
    option(
        "--status",
        "NAME",
        "scheduled, queued, running, done, paused, failed or cancelled. May be repeated.",
    ),
]
ThreadFilter = Annotated[str | None, option("--thread", "ID", "Only this thread's.")]
GraphFilter = Annotated[str | None, option("--graph", "NAME", "Only this graph's.")]


def runs(
    statuses: Statuses = None,
    thread: ThreadFilter = None,
    graph: GraphFilter = None,
    limit: Limit = 50,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """List the runs that were submitted to workers, newest first.

    Examples:
      forkpoint runs --status queued --status running
      forkpoint runs --thread t1 --json
    """
    from forkpoint.workers import Client

    database = Database.choose(db)
    filters: dict[str, Any] = {"status": statuses or None, "thread_id": thread, "graph": graph}
    with Client(database.location, encryption_key=database.key) as client, as_user_error():
        # One more than is shown, to know whether there are more.
        found = client.list_runs(**filters, limit=limit + 1 if limit else None)
    shown = [_without_passwords(run) for run in found[: limit or None]]
    if as_json:
        terminal.print_json(shown)
    elif shown:
        _print_runs(shown)
    else:
        terminal.say(f"No runs{' match' if any(filters.values()) else ''} in {database.name}.")
    if len(found) > len(shown):
        terminal.say(("There are more. List them all with --limit 0.", "dim"), stderr=True)


def _print_runs(shown: Sequence["Run"]) -> None:
    rows = [["RUN", "STATUS", "THREAD", "GRAPH", "AGE", "ERROR"]]
    for run in shown:
        cells = run.id, run.status, run.thread_id, run.graph, text.age(run.submitted_at)
        rows.append([*map(text.safe, cells), text.one_line(run.error or "")])
    terminal.print_listing(rows, inline_errors=False)


def _without_passwords(run: "Run") -> "Run":
    return run._replace(error=run.error and text.without_passwords(run.error))


Runs = Annotated[list[str] | None, argument("[RUN]...", "The ids of the runs.")]
CancelledThread = Annotated[
    str | None, option("--thread", "ID", "All of this thread's unfinished runs.")
]


def cancel(
    run_ids: Runs = None, thread: CancelledThread = None, db: Db = None, as_json: Json = False
) -> None:
    """Cancel runs that were submitted to workers.

    A waiting run never starts. A running one is stopped, and its finished steps stay.

    Examples:
      forkpoint cancel 68e322b8-0a1f-4107-847f-daff5c3d264e
      forkpoint cancel --thread t1
    """
    from forkpoint.workers import Client
    from forkpoint.workers.types import OPEN

    if bool(run_ids) == (thread is not None):
        raise UserError("Name the runs to cancel, or give --thread, but not both.")
    database = Database.choose(db)
    with Client(database.location, encryption_key=database.key) as client:
        with as_user_error():
            chosen = [client.status(id) for id in run_ids or ()] or client.list_runs(
                thread_id=thread, status=OPEN, limit=None
            )
        # Newest first, so that cancelling one does not start the next.
        chosen.sort(key=lambda run: run.due_at, reverse=True)
        after = [client.cancel(run.id) for run in chosen]
    if as_json:
        terminal.print_json([_without_passwords(run) for run in after])
        return
    for run in after:
        fate = {"cancelled": "is cancelled", "running": "is being stopped"}.get(run.status)
        terminal.say(f"Run {run.id} {fate or f'had already ended as {run.status}'}.")
    if not after:
        terminal.say(f"Thread {thread!r} has no unfinished runs.")
