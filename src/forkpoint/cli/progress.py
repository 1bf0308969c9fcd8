"""Showing what a run does, from the events of its `debug` stream."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, Literal, NamedTuple

from rich.console import Console
from rich.text import Text

from forkpoint.cli import terminal, text

_NAMES_IN_SPINNER = 4
_WIDEST_KEYS = 34


class Ended(NamedTuple):
    """A node, or an @task call, that has stopped running."""

    step: int
    name: str
    """Inside a subgraph, a path such as "research/search"."""
    kind: Literal["node", "call"]
    status: Literal["done", "failed", "paused"]
    wrote: list[str]
    seconds: float
    cached: bool = False


def describe(ended: Ended) -> Text:
    is_own = ended.kind == "node" and "/" not in ended.name
    name = f"{ended.name}()" if ended.kind == "call" else ended.name
    wrote = text.shortened(", ".join(ended.wrote), _WIDEST_KEYS)
    return terminal.line(
        terminal.mark(ended.status),
        (f" {ended.step if is_own else '':>3}  ", "dim"),
        (f"{name if is_own else '  ' + name:<28}", "" if is_own else "dim"),
        (f" {'cached' if ended.cached else text.duration(ended.seconds):>7}", "dim"),
        (f"  {wrote}" if wrote else "", "cyan"),
    )


class ProgressDisplay:
    """Prints a line for each task that ends, above a spinner that names those still running."""

    def __init__(
        self,
        console: Console,
        show: Callable[[Ended], Text | None] = describe,
        debugging: bool = False,
    ) -> None:
        """While `debugging`, pdb needs the terminal, so nothing spins."""
        self.ended: list[Ended] = []
        self.began = False
        """Whether the thread accepted the run. An error before that ran no node."""
        self.heading: Text | None = None
        """Printed once the run begins, so that a refusal stays the only line."""
        self._console = console
        self._show = show
        self._debugging = debugging
        self._spinner = console.status("Opening the thread", spinner=terminal.spinner())
        self._lock = threading.Lock()
        self._running: dict[str, tuple[str, float]] = {}
        self._calls: set[str] = set()
        self._failures: list[tuple[BaseException, str]] = []

    @contextmanager
    def shown(self) -> Iterator[None]:
        if not self._debugging:
            self._spinner.start()
        try:
            yield
        finally:
            self._spinner.stop()

    def __call__(self, namespace: tuple[str, ...], event: dict[str, Any]) -> None:
        with self._lock:  # Parallel tasks report from their own threads.
            if not self.began and self.heading is not None:
                self._console.print(self.heading)
            self.began = True
            if event["type"] == "checkpoint":
                return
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

    def raiser(self, error: BaseException | None) -> str | None:
        """The innermost node that `error` came from."""
        return next((name for raised, name in self._failures if raised is error), None)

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
            task.get("cached", False),
        )
        self.ended.append(ended)
        if (line := self._show(ended)) is not None:
            self._console.print(line, soft_wrap=True)
        if self._debugging and error is not None:  # pdb does not say what was raised.
            self._console.print(terminal.line((f"{type(error).__name__}: {error}", "red")))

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
