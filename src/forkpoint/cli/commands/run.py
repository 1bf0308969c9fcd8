"""`forkpoint run`"""

from typing import Annotated, Any

import typer

from forkpoint.cli import terminal
from forkpoint.cli.database import Database, find_thread
from forkpoint.cli.errors import UserError
from forkpoint.cli.options import Answer, Config, Context, Db, Json, Question
from forkpoint.cli.parsing import read_answer, read_json

EXAMPLES = (
    """run agent.py:graph --thread t1 --input '{"topic": "tides"}'""",
    "run my_app.agent:graph --thread t2 --input @input.json",
    "run agent.py:graph --thread t1",
    """run agent.py:graph --thread t1 --answer '"yes"'""",
)

Target = Annotated[
    str, typer.Argument(metavar="GRAPH", help="module:name or file.py:name.", show_default=False)
]
Thread = Annotated[str, typer.Option("--thread", metavar="ID", help="The thread to run on.")]
Input = Annotated[
    str | None,
    typer.Option("--input", metavar="JSON|@FILE", help="The input. Without it, continue."),
]


def run(
    target: Target,
    thread: Thread,
    input: Input = None,
    answer: Answer = None,
    question: Question = None,
    config: Config = None,
    context: Context = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Run a graph on a thread, or continue the thread.

    GRAPH is a StateGraph, a compiled graph or an @entrypoint. Its checkpoints go to the database
    of this command, whichever checkpointer it was compiled with.
    """
    from forkpoint.cli.run_support import Setup
    from forkpoint.cli.views import run_result

    given = _read_given(input, answer, question)
    setup = Setup(Database.choose(db), target, config, context)
    with (
        run_result.interruptible("To continue:", setup.command("resume", thread), as_json),
        # The file appears with the first checkpoint, so a refused run creates nothing.
        setup.open(as_json, "create") as launcher,
    ):
        saver = launcher.timeline.saver
        if input is None:
            setup.database.require_thread(saver, thread, "To start it, give --input.")
            outcome = launcher.resume(thread, [] if answer is None else [given], question)
        else:
            if (info := find_thread(saver, thread)) and info.status not in ("done", "running"):
                terminal.warn(
                    f"Thread {thread!r} was {info.status} at {info.node}. New input starts the "
                    "graph again on its state; without --input it would have continued."
                )
            outcome = launcher.start(thread, given)
    run_result.report(outcome, setup, as_json, counts_calls=input is None)


def _read_given(input: str | None, answer: str | None, question: str | None) -> Any:
    if input is not None and answer is not None:
        raise UserError("--input starts a run and --answer resumes one. Give only one of them.")
    if answers := read_answer(answer, question):
        return answers[0]
    if input is None:
        return None
    if (given := read_json("--input", input)) is None:
        raise UserError("--input is null. Give a value, or leave it out to continue the thread.")
    return given
