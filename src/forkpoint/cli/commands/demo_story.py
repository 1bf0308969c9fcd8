"""The story that `forkpoint demo` tells. Every value and count in it comes from the runs."""

from __future__ import annotations

import json
import os
import secrets
import shlex
from collections import Counter
from typing import Any, NamedTuple

from rich.console import Console, RenderableType
from rich.rule import Rule

from forkpoint.cli import text
from forkpoint.cli.database import VARIABLE, Database, find_thread
from forkpoint.cli.errors import UserError
from forkpoint.cli.progress import ProgressDisplay
from forkpoint.cli.run_support import Launcher, RunReport
from forkpoint.cli.terminal import indented, line, mark, table
from forkpoint.cli.value_text import Printer
from forkpoint.cli.views import backtest as backtest_view
from forkpoint.cli.views import history as history_view
from forkpoint.cli.views import why as why_view
from forkpoint.demo import agent
from forkpoint.timeline import (
    BacktestReport,
    CheckpointView,
    Explanation,
    Failure,
    Origin,
    Timeline,
)
from forkpoint.timeline.paths import format_path
from forkpoint.timeline.tracebacks import own_frames

_APP = f"{agent.__name__}:graph"
_FIXED_APP = f"{agent.__name__}:fixed"
_PAYING_NODE = agent.pay_invoice.__name__
_SHOWN_KEYS = ("invoice", "amounts", "order_total")
_WIDTH = 80
_SOURCES = {
    "option": "",
    "variable": f" (from {VARIABLE})",
    "default": " (the default; choose another with --db)",
}


class Count(NamedTuple):
    nodes: dict[str, int]
    """How often each node ran."""
    calls_made: int
    calls_reused: int

    @classmethod
    def of(cls, outcome: RunReport) -> Count:
        runs = Counter(ended.name for ended in outcome.ran if ended.kind == "node")
        calls = sum(ended.kind == "call" for ended in outcome.ran)
        reused = outcome.result.calls_reused
        made = outcome.result.calls_made if outcome.result.calls else calls
        return cls({name: runs[name] for name in agent.STEPS}, made, reused)


class Report(NamedTuple):
    """The JSON document."""

    database: str
    thread_id: str
    error: Failure | None
    state_at_failure: Any
    blamed: Origin
    fix: dict[str, Any]
    first_run: Count
    fork: Count
    replay: Count
    values: dict[str, Any]
    why: Explanation
    backtest: BacktestReport


class Tour:
    def __init__(self, database: Database, out: Console) -> None:
        self._database = database
        self._out = out
        self._thread = _new_id()
        out.width = min(out.width, _WIDTH)

    def give(self) -> Report:
        with self._database.timeline("create") as timeline:
            while find_thread(timeline.saver, self._thread):
                self._thread = _new_id()
            self._introduce()
            first = self._fail(timeline)
        with self._database.timeline("change") as timeline:
            broken = timeline.show(self._thread)
            path, right = self._inspect(broken)
            origin = self._blame(timeline, path)
            fork = self._fork(timeline, {path: right})
            replay = self._replay(timeline, origin)
            counts = Count.of(first), Count.of(fork), Count.of(replay)
            self._compare(*counts)
            experiments = self._why(timeline, replay.result.branch), self._backtest(timeline)
        self._suggest(origin)
        return Report(
            *(self._database.name, self._thread, first.error, broken.state, origin, {path: right}),
            *counts,
            fork.result.values,
            *experiments,
        )

    def _introduce(self) -> None:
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
        facts.add_row(line(("Thread", "dim")), self._thread)
        self._show(facts)

    def _fail(self, timeline: Timeline) -> RunReport:
        self._chapter("1. Run the agent, with a checkpoint after every step")
        outcome = self._launcher(timeline, agent.graph).start(self._thread, {"email_id": "msg-1"})
        self._list_steps(outcome, "failed")
        assert outcome.error is not None
        frame = own_frames(outcome.error.traceback)[-1]
        self._out.print()
        self._say((outcome.error.type, "bold red"), ": ", outcome.error.message)
        self._say((f"{os.path.basename(frame.file)}:{frame.line} in {frame.function}", "dim"))
        return outcome

    def _inspect(self, broken: CheckpointView) -> tuple[str, float]:
        """Show what the failed step saw. Return the path of the wrong amount, and the right one."""
        state: Any = broken.state
        self._chapter(f"2. Reopen the database, and see the state that step {broken.step + 1} saw")
        self._typed("show", self._thread)
        self._show(Printer().state({key: state[key] for key in _SHOWN_KEYS}, self._out.width - 2))
        self._say((f"... and {len(state) - len(_SHOWN_KEYS)} more keys", "dim"))
        right = agent.parse_amounts_fixed(state)["amounts"]
        item = next(item for item in right if right[item] != state["amounts"][item])
        self._out.print()
        self._say(
            "The invoice says ",
            (state["invoice"]["lines"][item], "bold green"),
            f" for the {item.lower()}, but the amount is ",
            (str(state["amounts"][item]), "bold red"),
            ".",
        )
        return format_path(("amounts", item)), right[item]

    def _blame(self, timeline: Timeline, path: str) -> Origin:
        self._chapter("3. Find out who wrote that")
        self._typed("blame", self._thread, path)
        found = timeline.blame(self._thread, path)
        assert found.subject is not None
        for row in history_view.blame(found, self._out.width - 2):
            self._show(row)
        return found.subject.origin

    def _fork(self, timeline: Timeline, fix: dict[str, Any]) -> RunReport:
        self._chapter("4. Rescue the run: fork where it failed, with the right amount")
        edits = [word for path, v in fix.items() for word in ("--set", f"{path}={json.dumps(v)}")]
        self._typed("fork", self._thread, "--name", "fix", "--recorded", *edits, "--app", _APP)
        launcher = self._launcher(timeline, agent.graph)
        result = launcher.call(timeline.fork, self._thread, "fix", set=fix, recorded=True)
        outcome = launcher.outcome(result)
        self._list_steps(outcome, "done")
        self._out.print()
        self._say((f'"{result.values["reply"]}"', "green"))
        return outcome

    def _replay(self, timeline: Timeline, origin: Origin) -> RunReport:
        self._chapter(f"5. Check the fixed code: replay from step {origin.step}, short of paying")
        place = f"{self._thread}@{origin.node}"
        self._typed("replay", place, "--recorded", "--until", _PAYING_NODE, "--app", _FIXED_APP)
        launcher = self._launcher(timeline, agent.fixed)
        result = launcher.call(timeline.replay, place, until=_PAYING_NODE, recorded=True)
        outcome = launcher.outcome(result)
        self._list_steps(outcome, "paused")
        return outcome

    def _compare(self, first: Count, fork: Count, replay: Count) -> None:
        self._chapter("6. Count what ran")
        rows = table("STEP", *(f"{_number(n):>2}" for n in agent.STEPS), "CALLS MADE", "REUSED")
        for label, count in (("First run", first), ("Fork", fork), ("Replay", replay)):
            cells = [line((f"{n:>2}", "bold" if n else "dim")) for n in count.nodes.values()]
            rows.add_row(label, *cells, f"{count.calls_made:>10}", f"{count.calls_reused:>6}")
        self._show(rows)
        spared = [_number(name) for name, runs in fork.nodes.items() if not runs]
        self._out.print()
        self._say(
            (f"Steps {spared[0]} to {spared[-1]} did not run again", "bold green"),
            f" in the fork, so their {text.count(first.calls_made, 'call')} were not paid for "
            "twice. The replay ",
            (f"reused {text.count(replay.calls_reused, 'recorded call')}", "bold green"),
            f" and made {replay.calls_made}. The failed run is untouched, and is still the head.",
        )

    def _why(self, timeline: Timeline, branch: str) -> Explanation:
        self._chapter("7. Prove by experiment which value the failure depends on")
        good, timeline.app = f"{self._thread}@{branch}", agent.graph
        self._typed("why", self._thread, "--good", good, "--yes", "--app", _APP)
        found = timeline.why(self._thread, good=good)
        for part in why_view.causes(found, self._out.width - 2):
            self._show(part)
        self._say(f"With the good value, {found.node} passes. That took {found.trials} trials.")
        return found

    def _backtest(self, timeline: Timeline) -> BacktestReport:
        self._chapter("8. Before you ship the fix, try it on past threads")
        self._typed("backtest", self._thread, "--app", _FIXED_APP)
        timeline.app = agent.fixed
        report = timeline.backtest([self._thread])
        for group in report.groups:
            self._show(backtest_view.group_heading(group))
        self._say("It ran offline, on a copy. With --since 7d, it tries a week of threads.")
        return report

    def _suggest(self, origin: Origin) -> None:
        self._chapter("Try next")
        thread, test = self._thread, f"test_{self._thread.replace('-', '_')}.py"
        for purpose, *arguments in (
            ("Draw the three branches", "log", thread),
            ("See where two of them diverge", "diff", thread, f"{thread}@replay-1"),
            ("Find the first bad state", "bisect", thread, "--bad", f"{agent.__name__}:misread"),
            (
                "Write a test that fails until the bug is fixed",
                *("make-test", f"{thread}@{origin.node}", "-o", test, "--app", _APP),
            ),
            ("Make the rescued run the head", "checkout", f"{thread}@fix"),
            ("Remove this demo's thread", "delete", thread),
        ):
            self._say((f"# {purpose}", "dim"))
            self._command(self._database.command(*arguments))
        self._out.print()

    def _launcher(self, timeline: Timeline, app: Any) -> Launcher:
        timeline.app = app
        # The lines come afterwards, when it is known which calls were reused.
        return Launcher(timeline, ProgressDisplay(self._out, lambda _: None), {})

    def _list_steps(self, outcome: RunReport, expected: str) -> None:
        if outcome.result.status != expected:
            raise UserError(f"The demo's run ended {outcome.result.status}: {outcome.result.error}")
        reused = [(call.node, call.name) for call in outcome.result.calls if call.reused]
        called: list[str] = []
        for ended in outcome.ran:
            if ended.kind == "call":
                called.append(ended.name)
                continue
            again = [name for node, name in reused if node == ended.name]
            row = line(
                mark(ended.status),
                (f" {_number(ended.name):>2}/{len(agent.STEPS)}  ", "dim"),
                (f"{ended.name:<18}", "bold red" if ended.status == "failed" else ""),
                *((f"called {name}() ", "dim") for name in called if name not in again),
                *((f"reused {name}() ", "green") for name in again),
            )
            row.rstrip()
            self._show(row)
            called = []

    def _typed(self, *arguments: str) -> None:
        """The command that does what this chapter does."""
        self._command(f"$ {shlex.join(['forkpoint', *arguments])}")
        self._out.print()

    def _command(self, command: str) -> None:
        rows, *options = command.split(" --")
        for option in options:
            is_full = len(rows.rpartition("\n")[2]) + len(option) + 7 > self._out.width
            rows += " \\\n    --" if is_full and os.name == "posix" and _is_closed(rows) else " --"
            rows += option
        for row in rows.split("\n"):
            self._out.print(line("  ", (row, "cyan")), soft_wrap=True)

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


def _is_closed(command: str) -> bool:
    """Whether a line may break here, which it may not inside quotes."""
    return command.count("'") % 2 == 0
