"""Running a graph while showing what it does."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from contextlib import aclosing
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from rich.console import Console
from rich.text import Text

from forkpoint.cli import terminal, text

if TYPE_CHECKING:
    from forkpoint.graph.compiled import CompiledStateGraph

_MARKS = {
    "done": ("✓", "+", "green"),
    "failed": ("✗", "x", "bold red"),
    "paused": ("?", "?", "bold yellow"),
}
_NAMES_IN_SPINNER = 4


class Ended(NamedTuple):
    """A node, or an @task call, that has stopped running."""

    step: int
    name: str
    """Inside a subgraph, a path such as "research/search"."""
    kind: Literal["node", "call"]
    status: Literal["done", "failed", "paused"]
    wrote: list[str]
    seconds: float


def mark(ended: Ended) -> tuple[str, str]:
    symbol, letter, style = _MARKS[ended.status]
    return symbol if terminal.has_symbols() else letter, style


def describe(ended: Ended) -> Text:
    is_own = ended.kind == "node" and "/" not in ended.name
    name = f"{ended.name}()" if ended.kind == "call" else ended.name
    return terminal.line(
        mark(ended),
        (f" {ended.step if is_own else '':>3}  ", "dim"),
        (f"{name if is_own else '  ' + name:<28}", "" if is_own else "dim"),
        (f" {text.duration(ended.seconds):>7}", "dim"),
        (f"  {', '.join(ended.wrote)}" if ended.wrote else "", "cyan"),
    )


class Progress:
    """Prints a line for each task that ends, above a spinner that names those still running."""

    def __init__(self, console: Console, show: Callable[[Ended], Text | None] = describe) -> None:
        self.ended: list[Ended] = []
        self.began = False
        """Whether the thread accepted the run. An error before that changed nothing."""
        self._console = console
        self._show = show
        self._spinner = console.status("Opening the thread", spinner=terminal.spinner())
        self._running: dict[str, tuple[str, float]] = {}
        self._calls: set[str] = set()
        self._failures: list[tuple[BaseException, str]] = []

    def run(self, graph: CompiledStateGraph, given: Any, config: dict[str, Any]) -> None:
        """Run to the end or to a pause, and raise what the run raises."""
        runner = asyncio.Runner()  # The async driver runs sync nodes too.
        with self._spinner:
            try:
                runner.run(self._follow(graph, given, config))
            except Exception:
                runner.close()
                raise
            # Not in a `finally`: after Ctrl-C, closing would wait for a sync node to return.
            runner.close()

    def raiser(self, error: BaseException) -> str | None:
        """The innermost node that `error` came from."""
        return next((name for raised, name in self._failures if raised is error), None)

    async def _follow(self, graph: CompiledStateGraph, given: Any, config: dict[str, Any]) -> None:
        stream = graph.astream(given, config, stream_mode="debug", subgraphs=True)
        async with aclosing(stream):
            async for namespace, event in stream:
                self.began = True
                if event["type"] == "checkpoint":
                    continue
                task = event["payload"]
                parents = [part.partition(":")[0] for part in namespace if ":" in part]
                name = "/".join([*parents, task["name"]])
                if event["type"] == "task":
                    self._running[task["id"]] = name, time.monotonic()
                    if _is_call(task):
                        self._calls.add(task["id"])
                else:
                    self._end(event["step"], name, task)
                self._name_running()

    def _end(self, step: int, name: str, task: dict[str, Any]) -> None:
        now, error = time.monotonic(), task["error"]
        _, started = self._running.pop(task["id"], (name, now))
        is_call = task["id"] in self._calls
        self._calls.discard(task["id"])
        if error is not None and not is_call:
            self._failures.append((error, name))
        ended = Ended(
            step,
            name,
            "call" if is_call else "node",
            "failed" if error is not None else "paused" if task["interrupts"] else "done",
            [key for key in task["result"] or () if not key.startswith("__")],
            now - started,
        )
        self.ended.append(ended)
        if (line := self._show(ended)) is not None:
            self._console.print(line, soft_wrap=True)

    def _name_running(self) -> None:
        if self._console.is_terminal:
            names = [name for name, _ in islice(self._running.values(), _NAMES_IN_SPINNER)]
            others = len(self._running) - len(names)
            more = f" and {others:,} more" if others else ""
            self._spinner.update(terminal.line(", ".join(names), more))


def _is_call(task: dict[str, Any]) -> bool:
    """The stream gives an @task call's input as its positional and keyword arguments."""
    given = task["input"]
    return type(given) is tuple and [type(part) for part in given] == [tuple, dict]
