"""The story that `forkpoint demo` tells. Every value and count in it comes from the run."""

from __future__ import annotations

import os
import secrets
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from rich.console import Console, RenderableType
from rich.rule import Rule
from rich.text import Text

from forkpoint.cli import text
from forkpoint.cli.database import VARIABLE, Database, find_thread
from forkpoint.cli.failures import Failure
from forkpoint.cli.loading import with_saver
from forkpoint.cli.outcomes import Outcome, run_to_outcome
from forkpoint.cli.problems import UserError
from forkpoint.cli.progress import Ended, Progress, mark
from forkpoint.cli.terminal import indented, line, table
from forkpoint.cli.values import render_state
from forkpoint.demo import agent
from forkpoint.graph.compiled import CompiledStateGraph
from forkpoint.types import StateSnapshot

_WIDTH = 80
_SOURCES = {
    "option": "",
    "variable": f" (from {VARIABLE})",
    "default": " (the default; choose another with --db)",
}


class Report(NamedTuple):
    """The JSON document."""

    database: str
    thread_id: str
    failed_at: str | None
    error: Failure | None
    state_at_failure: dict[str, Any]
    fix: dict[str, Any]
    first_run: dict[str, int]
    """How often each node ran."""
    fork: dict[str, int]
    values: dict[str, Any]


class Tour:
    def __init__(self, database: Database, out: Console) -> None:
        self._database = database
        self._out = out
        self._calls: list[str] = []
        out.width = min(out.width, _WIDTH)

    def give(self) -> Report:
        with self._database.open("create") as saver:
            thread_id = _new_id()
            while find_thread(saver, thread_id):
                thread_id = _new_id()
            config = {"configurable": {"thread_id": thread_id}}
            self._introduce(thread_id)
            first = self._fail(with_saver(agent.graph, saver), config)
        with self._database.open("change") as saver:
            graph = with_saver(agent.graph, saver)
            history = self._look_back(graph, config)
            broken = history[-1]
            fix = self._inspect(history)
            fork = self._fork(graph, config, broken, fix)
        self._compare(first, fork)
        self._suggest(thread_id)
        return Report(
            self._database.name,
            thread_id,
            first.node,
            first.error,
            broken.values,
            fix,
            _node_runs(first),
            _node_runs(fork),
            fork.values,
        )

    def _introduce(self, thread_id: str) -> None:
        database = self._database
        self._out.print()
        self._say(
            ("forkpoint demo", "bold"), ": an agent fails late, and is fixed without a rerun."
        )
        self._out.print()
        facts = table("", "")
        facts.add_row(line(("Agent", "dim")), "pays a supplier's invoice; its services are offline")
        facts.add_row(
            line(("Database", "dim")), line(database.name, (_SOURCES[database.source], "dim"))
        )
        facts.add_row(line(("Thread", "dim")), thread_id)
        self._show(facts)

    def _fail(self, graph: CompiledStateGraph, config: dict[str, Any]) -> Outcome:
        self._chapter("1. Run the agent, with a checkpoint after every step")
        outcome = self._run(graph, {"email_id": "msg-1"}, config, "failed")
        assert outcome.error is not None
        place = outcome.error.where[-1]
        self._out.print()
        self._show(line((outcome.error.type, "bold red"), ": ", outcome.error.message))
        self._show(
            line((f"{os.path.basename(place.file)}:{place.line} in {place.function}", "dim"))
        )
        return outcome

    def _look_back(self, graph: CompiledStateGraph, config: dict[str, Any]) -> list[StateSnapshot]:
        """The checkpoint before each step, oldest first."""
        self._chapter("2. Close the database, reopen it, and read the history")
        history = [s for s in graph.get_state_history(config) if s.next[0] in agent.STEPS][::-1]
        rows = table("STEP", "NODE", "CHECKPOINT", "WROTE")
        rows.columns[0].justify = "right"
        for snapshot in history:
            (task,) = snapshot.tasks
            result = (
                (f"nothing: {task.error.partition('(')[0]}", "red")
                if task.error
                else (", ".join(task.result), "cyan")
            )
            checkpoint = (snapshot.config["configurable"]["checkpoint_id"][:8], "dim")
            rows.add_row(str(_number(task.name)), task.name, line(checkpoint), line(result))
        self._show(rows)
        return history

    def _inspect(self, history: Sequence[StateSnapshot]) -> dict[str, Any]:
        """Show the state that the failed step saw, and return the update that corrects it."""
        values = history[-1].values
        self._chapter(f"3. See the exact state that step {_number(history[-1].next[0])} saw")
        self._show(render_state(values, self._out.width - 2))
        printed = values["invoice"]["lines"]
        amounts = {item: float(p.replace(".", "").replace(",", ".")) for item, p in printed.items()}
        item = next(item for item in amounts if amounts[item] != values["amounts"][item])
        (culprit,) = (t.name for s in history for t in s.tasks if "amounts" in (t.result or ()))
        self._out.print()
        self._say(
            "There is the bug. The invoice says ",
            (printed[item], "bold green"),
            f" for the {item.lower()}, and step {_number(culprit)}, ",
            (culprit, "bold"),
            ", read that as ",
            (str(values["amounts"][item]), "bold red"),
            ".",
        )
        return {"amounts": amounts}

    def _fork(
        self,
        graph: CompiledStateGraph,
        config: dict[str, Any],
        broken: StateSnapshot,
        fix: dict[str, Any],
    ) -> Outcome:
        self._chapter("4. Fork from that checkpoint with the right amount, and finish")
        self._show(line((f"fix = {fix}", "cyan")))
        self._show(line(("graph.update_state(checkpoint.config, fix)", "cyan")))
        self._show(line(("graph.invoke(None, thread)", "cyan")))
        self._out.print()
        graph.update_state(broken.config, fix)
        outcome = self._run(graph, None, config, "done")
        self._out.print()
        self._show(line((f'"{outcome.values["reply"]}"', "green")))
        return outcome

    def _compare(self, first: Outcome, fork: Outcome) -> None:
        self._chapter("5. Count what ran")
        rows = table("STEP", *(f"{_number(name):>2}" for name in agent.STEPS), "SERVICE CALLS")
        for label, outcome in (("First run", first), ("Fork", fork)):
            runs = _node_runs(outcome).values()
            cells = [line((f"{n:>2}", "bold" if n else "dim")) for n in runs]
            rows.add_row(label, *cells, f"{_calls_made(outcome):>2}")
        self._show(rows)
        spared = [_number(name) for name, runs in _node_runs(fork).items() if not runs]
        self._out.print()
        self._say(
            (f"Steps {spared[0]} to {spared[-1]} did not run again", "bold green"),
            f", so their {text.count(_calls_made(first), 'service call')} were not paid for twice. "
            "The failed attempt is still in the history.",
        )

    def _suggest(self, thread_id: str) -> None:
        self._chapter("Try next")
        run = ("run", f"{agent.__name__}:graph", "--thread", f"{thread_id}-b")
        for purpose, arguments in (
            ("List the threads", ("threads",)),
            ("Run the agent yourself", (*run, "--input", '{"email_id": "msg-2"}')),
            ("Remove this demo's thread", ("delete", thread_id)),
        ):
            self._show(line((f"# {purpose}", "dim")))
            command = self._database.command(*arguments)
            if len(command) + 2 > self._out.width and os.name == "posix":
                command = command.replace(" --thread ", " \\\n    --thread ", 1)
            for part in command.split("\n"):
                self._out.print(line("  ", (part, "cyan")), soft_wrap=True)
        self._out.print()

    def _run(
        self, graph: CompiledStateGraph, given: Any, config: dict[str, Any], expected: str
    ) -> Outcome:
        outcome = run_to_outcome(graph, given, config, Progress(self._out, self._step_line))
        if outcome.status == "interrupted":
            raise KeyboardInterrupt
        if outcome.status != expected:
            raise UserError(f"The demo's run ended {outcome.status}: {outcome.error}")
        return outcome

    def _step_line(self, ended: Ended) -> Text | None:
        if ended.kind == "call":
            self._calls.append(f"{ended.name}()")
            return None
        calls, self._calls = self._calls, []
        return line(
            "  ",
            mark(ended),
            (f" {_number(ended.name):>2}/{len(agent.STEPS)}  ", "dim"),
            (f"{ended.name:<18}", "bold red" if ended.status == "failed" else ""),
            (f"called {', '.join(calls)}" if calls else "", "dim"),
        )

    def _chapter(self, title: str) -> None:
        self._out.print()
        self._out.print(Rule(line((title, "bold")), align="left", style="dim"))
        self._out.print()

    def _say(self, *parts: str | tuple[str, str]) -> None:
        self._show(line(*parts))

    def _show(self, content: RenderableType) -> None:
        self._out.print(indented(content))


def _new_id() -> str:
    return f"demo-{secrets.token_hex(2)}"


def _number(node: str) -> int:
    return agent.STEPS.index(node) + 1


def _node_runs(outcome: Outcome) -> dict[str, int]:
    runs = Counter(ended.name for ended in outcome.ran if ended.kind == "node")
    return {name: runs[name] for name in agent.STEPS}


def _calls_made(outcome: Outcome) -> int:
    return sum(ended.kind == "call" for ended in outcome.ran)
