"""`forkpoint submit`"""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from forkpoint.cli import terminal, text
from forkpoint.cli.commands.run import Input, Thread
from forkpoint.cli.database import Database
from forkpoint.cli.errors import FAILED, UserError
from forkpoint.cli.options import Answer, Config, Db, Json
from forkpoint.cli.parsing import read_age, read_answer, read_json

if TYPE_CHECKING:
    from forkpoint.workers import Client, Result, Run

EXAMPLES = (
    """submit graph --thread t1 --input '{"topic": "tides"}' --wait""",
    "submit graph --thread t2 --input @input.json --delay 15m --key reminder-1",
    """submit graph --thread t1 --answer '"yes"'""",
)

Name = Annotated[
    str,
    typer.Argument(metavar="GRAPH", help="The name that a worker serves.", show_default=False),
]
Question = Annotated[
    str | None, typer.Option("--question", metavar="ID", help="Which one: its whole id.")
]
Key = Annotated[
    str | None,
    typer.Option("--key", metavar="TEXT", help="Submitting with this key again queues nothing."),
]
Delay = Annotated[
    str | None, typer.Option("--delay", metavar="AGE", help="Queue it after this long: 90s, 15m.")
]
Context = Annotated[
    str | None, typer.Option("--context", metavar="JSON|@FILE", help="The run's context.")
]
Wait = Annotated[bool, typer.Option("--wait", help="Follow its steps, and print its result.")]


def submit(
    graph: Name,
    thread: Thread,
    input: Input = None,
    answer: Answer = None,
    question: Question = None,
    key: Key = None,
    delay: Delay = None,
    config: Config = None,
    context: Context = None,
    wait: Wait = False,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Queue a run for the workers, and print its id.

    It needs none of the graph's code. Leaving with Ctrl-C does not cancel the run.
    """
    from forkpoint.errors import UnknownInterruptError
    from forkpoint.workers import Client

    given, database = _read_given(input, answer, question), Database.choose(db)
    options: dict[str, Any] = {
        "key": key,
        "delay": read_age("--delay", delay),
        "config": None if config is None else read_json("--config", config),
        "context": None if context is None else read_json("--context", context),
    }
    with Client(database.location) as client:
        try:
            if answer is None:
                run = client.submit(graph, thread, given, **options)
            else:
                run = client.resume(graph, thread, given, question=question, **options)
        except (ValueError, TypeError, UnknownInterruptError) as error:
            raise UserError(str(error)) from error
        if any(served.name == graph and not served.is_served for served in client.list_graphs()):
            terminal.warn(f"No worker serves {graph!r} now. The run waits until one does.")
        if wait:
            _follow(client, run, database, as_json)
        elif as_json:
            terminal.print_json(run)
        else:
            terminal.say(run.id)


def _read_given(input: str | None, answer: str | None, question: str | None) -> Any:
    if input is not None and answer is not None:
        raise UserError("--input starts a run and --answer resumes one. Give only one of them.")
    if answers := read_answer(answer, question):
        return answers[0]
    given = None if input is None else read_json("--input", input)
    if input is not None and given is None:
        raise UserError("--input is null. Give a value, or leave it out to continue the thread.")
    return given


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
        failed = error.run._replace(
            error=error.run.error and text.without_passwords(error.run.error)
        )
        terminal.print_json({**failed._asdict(), "value": None, "questions": []})
        raise typer.Exit(FAILED) from error
    if as_json:
        fields = {"value": result.value, "questions": result.interrupts}
        terminal.print_json({**result.run._asdict(), **fields})
    else:
        _show(result, database)


def _show(result: "Result", database: Database) -> None:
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
