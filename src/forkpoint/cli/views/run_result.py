"""How a run ended, and what the user can do next."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import typer

from forkpoint.cli import error_text, terminal, text
from forkpoint.cli.errors import INTERRUPTED
from forkpoint.cli.run_support import RunReport, Setup
from forkpoint.cli.terminal import indented, line, offer, say
from forkpoint.cli.value_text import Printer, render_state
from forkpoint.cli.views import show as show_view
from forkpoint.cli.views import trials
from forkpoint.timeline import Failure, Repetition, RunResult
from forkpoint.timeline.tracebacks import own_frames


def report(outcome: RunReport, setup: Setup, as_json: bool, counts_calls: bool = True) -> None:
    """Print the outcome, and end the command with its exit code."""
    if as_json:
        terminal.print_json(outcome.document())
    else:
        _Report(outcome, setup, counts_calls).show()
    raise typer.Exit(outcome.exit_code)


@contextmanager
def interruptible(purpose: str, command: str, as_json: bool) -> Iterator[None]:
    """Turn Ctrl-C, or quitting pdb, into advice and an exit code."""
    try:
        yield
    except KeyboardInterrupt:
        if as_json:
            terminal.print_json({"status": "interrupted"})
        say(stderr=True)
        say(("The run was interrupted.", "bold yellow"), " Finished steps are saved.", stderr=True)
        offer(purpose, command, stderr=True)
        raise typer.Exit(INTERRUPTED) from None


class _Report:
    def __init__(self, outcome: RunReport, setup: Setup, counts_calls: bool) -> None:
        self._outcome, self._setup, self._counts_calls = outcome, setup, counts_calls
        self._result, self._view = outcome.result, outcome.view
        self._stderr = outcome.error is not None
        self._out = terminal.console(stderr=self._stderr)
        self._place = thread = self._result.thread_id
        self._subject = f"Thread {thread!r}"
        if not self._view.is_head:
            self._place = f"{thread}@{self._result.branch}"
            self._subject = f"Branch {self._place!r}"

    def show(self) -> None:
        if self._outcome.ran:
            say(stderr=True)
        if error := self._outcome.error:
            self._head(f"failed{f' at {error.node}' if error.node else ''}.", "red")
            self._out.print(indented(error_text.render(error)))
            self._calls()
            self._ways_out(error)
        elif self._view.questions:
            self._questions()
        elif self._result.status == "paused":
            self._head(f"is paused before {text.names(self._view.next)}.", "yellow")
            self._calls()
            offer("To continue:", self._resume())
        else:
            self._done()

    def _ways_out(self, error: Failure) -> None:
        command, place = self._setup.database.command, self._outcome.inner_place or self._place
        offer("To see the state that it failed on:", command("show", place), stderr=True)
        # With no frame of the user's, it is the state's class that refused, before the node ran.
        if error.type == "ValidationError" and not own_frames(error.traceback):
            offer("To find who wrote the invalid value:", command("blame", place), stderr=True)
        offer("Finished steps are saved. Fix the cause, then:", self._resume(), stderr=True)

    def _questions(self) -> None:
        questions = self._view.questions
        self._head(f"is paused with {text.count(len(questions), 'question')}.", "yellow")
        for question in questions:
            self._out.print()
            self._out.print(indented(show_view.question(question, Printer(), self._out.width - 2)))
        self._calls()
        id = questions[0].id if len(questions) == 1 else "ID"
        offer("To answer:", self._resume("--question", id, "--answer", "JSON"))

    def _done(self) -> None:
        self._head("is done.", "green", "" if self._outcome.ran else " Nothing was left to run.")
        self._out.print(indented(render_state(self._result.values, self._out.width - 2)))
        self._calls()
        command, thread = self._setup.database.command, self._result.thread_id
        if not self._view.is_head:
            offer("The head has not moved. To compare:", command("diff", thread, self._place))
            offer("To make this branch the head:", command("checkout", self._place))
        else:
            offer("To see its history:", command("log", thread))

    def _head(self, verdict: str, colour: str, rest: str = "") -> None:
        say((f"{self._subject} {verdict}", f"bold {colour}"), rest, stderr=self._stderr)

    def _calls(self) -> None:
        if not self._counts_calls or not self._outcome.ran:
            return
        self._out.print()
        for row in trials.result_lines(self._result):
            self._out.print(row, soft_wrap=True)
        if self._result.turns_left and self._setup.policy.turns != "all":
            self._out.print(line(("To run later turns too, give --turns all.", "dim")))

    def _resume(self, *arguments: str) -> str:
        return self._setup.command("resume", self._place, *arguments)


def report_repetition(repetition: Repetition, setup: Setup, as_json: bool) -> None:
    runs = repetition.runs
    if as_json:
        terminal.print_json(repetition)
    else:
        say(stderr=True)
        _show_variation(repetition)
        _show_runs(runs)
        places = [f"{run.thread_id}@{run.branch}" for run in runs]
        offer("To compare two of them:", setup.database.command("diff", *places[:2]))
    raise typer.Exit(any(run.status == "failed" for run in runs))


def _show_variation(repetition: Repetition) -> None:
    times, rows = len(repetition.runs), terminal.table("STEP", "NODE", "RAN", "RESULTS", "")
    for column in (0, 2, 3):
        rows.columns[column].justify = "right"
    for step in repetition.steps:
        if step.nondeterministic and step.node in repetition.nondeterministic:
            verdict = ("non-deterministic", "bold red")
        elif step.results > 1 or step.runs < times:
            verdict = ("follows a difference", "yellow")
        else:
            verdict = ("same every time", "dim")
        ran, results = f"{step.runs}/{times}", str(step.results)
        rows.add_row(str(step.step), line(step.node), ran, results, line(verdict))
    terminal.console().print(rows)
    say()
    if repetition.nondeterministic:
        nodes = ", ".join(repetition.nondeterministic)
        say((f"Different results for the same input: {nodes}.", "bold red"))
    else:
        say(
            (f"No step gave different results for the same input in {times} replays.", "bold green")
        )


def _show_runs(runs: Sequence[RunResult]) -> None:
    terminal.print_rows(trials.result_lines(*runs))
    say()
    rows = terminal.table("BRANCH", "STATUS", "")
    for run in runs:
        status = (run.status, terminal.STATUS_STYLES[run.status])
        error = text.shortened(text.one_line(run.error or ""), 200)
        rows.add_row(line(run.branch), line(status), line(error))
    terminal.console().print(rows)
