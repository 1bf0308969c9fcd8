"""How a run ended, and what the user can do next."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from forkpoint.cli import terminal, text
from forkpoint.cli.database import find_thread
from forkpoint.cli.failures import Failure
from forkpoint.cli.problems import FAILED, INTERRUPTED, UserError
from forkpoint.cli.progress import Ended, Progress
from forkpoint.cli.values import plain, render, render_state
from forkpoint.errors import StorageError, ThreadBusyError, is_invalid_resume
from forkpoint.graph.compiled import CompiledStateGraph
from forkpoint.storage.saver import BaseCheckpointSaver
from forkpoint.types import Command, Interrupt

Status = Literal["done", "paused", "failed", "interrupted"]


class Outcome(NamedTuple):
    """Its fields are those of the JSON document."""

    thread_id: str
    status: Status
    node: str | None
    values: Any
    next: Sequence[str]
    questions: Sequence[Interrupt]
    error: Failure | None
    ran: Sequence[Ended]

    @property
    def exit_code(self) -> int:
        return {"failed": FAILED, "interrupted": INTERRUPTED}.get(self.status, 0)


def answer_command(
    thread_id: str, questions: Sequence[Interrupt], chosen: str | None, answer: Any
) -> Command[Any]:
    """Always by id, so that the answer cannot reach a question that opened in the meantime."""
    ids = [question.id for question in questions]
    matching = [id for id in ids if id.startswith(chosen or "")]
    if len(matching) == 1:
        return Command(resume={matching[0]: answer})
    if chosen and len(chosen) == 32 and set(chosen) <= set("0123456789abcdef"):
        return Command(resume={chosen: answer})  # The engine knows whether this is a repeat.
    if not ids:
        raise UserError(f"Thread {thread_id!r} has no open question. Leave out --answer.")
    if matching:
        raise UserError(
            f"Thread {thread_id!r} has {len(ids)} open questions. "
            f"Choose one with --question: {', '.join(matching)}"
        )
    raise UserError(f"No open question has the id {chosen!r}. The ids are: {', '.join(ids)}")


def run_to_outcome(
    graph: CompiledStateGraph, given: Any, config: dict[str, Any], progress: Progress
) -> Outcome:
    """A failure of the graph is an outcome. A run that was refused raises."""
    thread_id, saver = config["configurable"]["thread_id"], graph.checkpointer
    assert isinstance(saver, BaseCheckpointSaver)
    status: Status = "done"
    node = failure = None
    try:
        progress.run(graph, given, config)
    except KeyboardInterrupt:
        status = "interrupted"
    except Exception as error:
        node, failure = progress.raiser(error), Failure.of(error)
        if is_invalid_resume(error):
            raise UserError(f"The answer does not fit the question: {error}") from error
        if node is None and isinstance(error, StorageError | ThreadBusyError):
            raise
        if not progress.began:
            raise UserError(f"The run did not start: {failure}") from error
        status = "failed"
    state, info = graph.get_state(config), find_thread(saver, thread_id)
    if status == "done" and state.next:
        status = "paused"
    node = node or (info.node if info else None)
    return Outcome(
        thread_id, status, node, state.values, state.next, state.interrupts, failure, progress.ended
    )


def show(outcome: Outcome, again: Callable[..., str]) -> None:
    """`again` makes the command that continues this thread, with more arguments if given."""
    out, thread = terminal.console(), f"Thread {outcome.thread_id!r}"
    at = f" at {outcome.node}" if outcome.node else ""
    if outcome.ran:
        terminal.say(stderr=True)
    if outcome.error:
        terminal.say((f"{thread} failed{at}.", "bold red"), stderr=True)
        terminal.console(stderr=True).print(terminal.indented(outcome.error.render()))
        _offer("Finished steps are saved. Fix the cause, then continue:", again(), stderr=True)
    elif outcome.status == "interrupted":
        terminal.say((f"{thread} was interrupted{at}.", "bold yellow"), stderr=True)
        _offer("Finished steps are saved. To continue:", again(), stderr=True)
    elif outcome.questions:
        asked = text.count(len(outcome.questions), "question")
        terminal.say((f"{thread} is paused with {asked}.", "bold yellow"))
        for question in outcome.questions:
            _show_question(question)
        id = outcome.questions[0].id if len(outcome.questions) == 1 else "ID"
        _offer("To answer:", again("--question", id, "--answer", "JSON"))
    elif outcome.status == "paused":
        terminal.say((f"{thread} is paused before {', '.join(outcome.next)}.", "bold yellow"))
        _offer("To continue:", again())
    else:
        idle = "" if outcome.ran else " Nothing was left to run."
        terminal.say((f"{thread} is done.", "bold green"), idle)
        out.print(terminal.indented(render_state(outcome.values, out.width - 2)))


def _show_question(question: Interrupt) -> None:
    out = terminal.console()
    out.print()
    terminal.say(("  Question ", "dim"), (question.id, "yellow"))
    out.print(terminal.indented(render(question.value, out.width - 2)))
    if question.response_schema:
        terminal.say(
            ("  The answer's schema: ", "dim"), json.dumps(plain(question.response_schema))
        )


def _offer(purpose: str, command: str, stderr: bool = False) -> None:
    terminal.say(stderr=stderr)
    terminal.say(purpose, stderr=stderr)
    terminal.say("  ", (command, "cyan"), stderr=stderr)
