"""`forkpoint run`"""

from functools import partial
from typing import Annotated, Any

import typer

from forkpoint.cli import terminal
from forkpoint.cli.database import Database, find_thread
from forkpoint.cli.options import Db, Json
from forkpoint.cli.parsing import read_json
from forkpoint.cli.problems import UserError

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
Answer = Annotated[
    str | None, typer.Option("--answer", metavar="JSON|@FILE", help="Answer an open question.")
]
Question = Annotated[
    str | None,
    typer.Option("--question", metavar="ID", help="Which one: its id, or the start of it."),
]


def run(
    target: Target,
    thread: Thread,
    input: Input = None,
    answer: Answer = None,
    question: Question = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Run a graph on a thread, or continue the thread.

    GRAPH is a StateGraph, a compiled graph or an @entrypoint. Its checkpoints go to the database
    of this command, whichever checkpointer it was compiled with.
    """
    from forkpoint.cli import outcomes
    from forkpoint.cli.loading import load_graph, with_saver
    from forkpoint.cli.progress import Progress

    given = _read_given(input, answer, question)
    database, config = Database.choose(db), {"configurable": {"thread_id": thread}}
    # The file appears with the first checkpoint, so a refused run creates nothing.
    with terminal.reserving_stdout(as_json), database.open("create") as saver:
        graph = with_saver(load_graph(target), saver)
        if input is None:
            database.require_thread(saver, thread, "To start it, give --input.")
        elif (info := find_thread(saver, thread)) and info.status not in ("done", "running"):
            terminal.warn(
                f"Thread {thread!r} was {info.status} at {info.node}. New input starts the graph "
                "again on its state; without --input it would have continued."
            )
        if answer is not None:
            questions = graph.get_state(config).interrupts
            given = outcomes.answer_command(thread, questions, question, given)
        progress = Progress(terminal.console(stderr=True))
        outcome = outcomes.run_to_outcome(graph, given, config, progress)
    if as_json:
        terminal.print_json(outcome)
    else:
        outcomes.show(outcome, partial(database.command, "run", target, "--thread", thread))
    raise typer.Exit(outcome.exit_code)


def _read_given(input: str | None, answer: str | None, question: str | None) -> Any:
    if input is not None and answer is not None:
        raise UserError("--input starts a run and --answer resumes one. Give only one of them.")
    if question is not None and answer is None:
        raise UserError("--question chooses what --answer is for. Add --answer.")
    if answer is not None:
        return read_json("--answer", answer)
    if input is None:
        return None
    if (given := read_json("--input", input)) is None:
        raise UserError("--input is null. Give a value, or leave it out to continue the thread.")
    return given
