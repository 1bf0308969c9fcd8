"""What the commands that run nodes share: the app, its settings, and how a run ended."""

from __future__ import annotations

import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

from forkpoint.cli import error_text, terminal, text
from forkpoint.cli.app_loader import load_context, loaded
from forkpoint.cli.database import Database
from forkpoint.cli.errors import FAILED, UserError
from forkpoint.cli.options import APP_VARIABLE, read_json
from forkpoint.cli.policy import NO_POLICY, Policy
from forkpoint.cli.progress import Ended, ProgressDisplay
from forkpoint.errors import (
    ForkpointError,
    MissingContextWarning,
    ThreadMayBeRunningError,
    is_invalid_resume,
)
from forkpoint.graph import config_dict
from forkpoint.storage.retention import NO_OWNER
from forkpoint.timeline import CheckpointView, Failure, RunResult, Timeline, to_json

T = TypeVar("T")


class Setup(NamedTuple):
    """The options of a command that runs nodes, as they were typed."""

    database: Database
    app: str | None
    config: str | None = None
    context: str | None = None
    policy: Policy = NO_POLICY
    may_create: bool = False
    """Whether the database may be a file that does not exist yet."""

    @property
    def target(self) -> str | None:
        return self.app or os.environ.get(APP_VARIABLE) or None

    def require_target(self) -> str:
        if self.target is None:
            raise UserError(
                f"This needs your graph. Give --app module:name, file.py:name or langgraph.json, "
                f"or set {APP_VARIABLE}."
            )
        return self.target

    def command(self, *arguments: str) -> str:
        """A command to paste, that runs nodes with these same options."""
        app = "GRAPH" if self.target is None else self.app
        given = {"--app": app, "--config": self.config, "--context": self.context}
        repeated = [word for pair in given.items() if pair[1] is not None for word in pair]
        return self.database.command(*arguments, *self.policy.words(), *map(str, repeated))

    def read_config(self) -> dict[str, Any] | None:
        config = None if self.config is None else read_json("--config", self.config)
        if self.config is not None and not _is_config(config):
            raise UserError(
                '--config is a JSON object, such as {"recursion_limit": 50, '
                '"configurable": {"model": "small"}}.'
            )
        return config

    @contextmanager
    def open(
        self, as_json: bool, start: str, *, is_new_input: bool = False, needs_app: bool = True
    ) -> Iterator[Launcher]:
        """`start` is the place to run from or, with `is_new_input`, the id of a thread."""
        given, target = self.read_config(), self.require_target() if needs_app else self.target
        place, config = (None if is_new_input else start), given
        if is_new_input:
            config = config_dict.merge(config, {"configurable": {"thread_id": start}})
        with (
            terminal.reserving_stdout(as_json),
            self.database.timeline("create" if self.may_create else "change") as timeline,
            loaded(target, timeline.open_app(target, place, config)) if target else nullcontext(),
        ):
            context = None
            if self.context is not None:
                thread_id = start if is_new_input else timeline.show(start, fold=True).thread_id
                context = load_context(self.context)(thread_id)
            settings = {"config": given, "context": context, **self.policy.settings()}
            yield Launcher(timeline, ProgressDisplay(terminal.console(stderr=True)), settings)


class RunReport(NamedTuple):
    result: RunResult
    view: CheckpointView
    """The checkpoint where the run stopped."""
    error: Failure | None
    ran: list[Ended]
    inner_place: str | None = None
    """If it failed in a subgraph, the checkpoint there."""

    @property
    def node(self) -> str | None:
        """The node that failed, is waiting or ran last."""
        if self.error:
            return self.error.node
        waiting = [*(question.node for question in self.view.questions), *self.view.next]
        return waiting[0] if waiting else self.ran[-1].name if self.ran else None

    @property
    def exit_code(self) -> int:
        return FAILED if self.result.status == "failed" else 0

    def document(self) -> dict[str, Any]:
        return {
            **to_json(self.result),
            "node": self.node,
            "next": self.view.next,
            "questions": self.view.questions,
            "error": self.error,
            "ran": self.ran,
        }


class Launcher:
    """Runs the app through a Timeline, with progress. A refused run raises UserError."""

    def __init__(
        self, timeline: Timeline, progress: ProgressDisplay, settings: Mapping[str, Any]
    ) -> None:
        self.timeline = timeline
        self.progress = progress
        self._settings = settings

    def announce(self, doing: str, place: str, needs_nodes: bool = False) -> None:
        view = self.timeline.show(place, fold=True)
        if needs_nodes and not (view.next or view.enclosing):
            raise UserError(
                f"No node runs after {place}. Name an earlier step or a node, as in "
                f"{view.thread_id}@0."
            )
        self.progress.heading = terminal.line(
            (f"{doing} {place}", "bold"),
            f" from step {view.step}.",
            f" Next: {text.names(view.next)}." if view.next else "",
        )

    def check_context(self, place: str, yes: bool) -> None:
        """On a terminal, ask before nodes run without their context. Elsewhere the run warns."""
        if yes or not sys.stdin.isatty():
            return
        if problem := self.timeline.missing_context(place, self._settings.get("context")):
            terminal.confirm(f"{text.with_flags(problem)} Run without it?", "run")
            warnings.filterwarnings("ignore", re.escape(problem), MissingContextWarning)

    def call(self, method: Callable[..., T], *arguments: Any, **options: Any) -> T:
        """Call a method of the Timeline that takes RunSettings."""
        with self._attempt():
            return method(*arguments, **options, **self._settings, progress=self.progress)

    def outcome(self, result: RunResult) -> RunReport:
        view, error = self.timeline.show(result.place), None
        if result.exception is not None:
            node = self.progress.raiser(result.exception) or (
                view.error.node if view.error else None
            )
            error = error_text.failure_of(result.exception, node)
        return RunReport(result, view, error, self.progress.ended, self._failed_inside(view))

    def _failed_inside(self, view: CheckpointView) -> str | None:
        failed = (task for task in view.tasks if task.status == "failed")
        for call in (call for task in failed for call in task.subgraphs):
            if call.place and (inner := self.timeline.show(call.place, fold=True)).error:
                return self._failed_inside(inner) or call.place
        return None

    def resume(
        self, place: str, answers: list[Any], question: str | None, yes: bool = False
    ) -> RunReport:
        """`answers` holds one answer or none, since None is an answer too."""
        self.announce("Continuing", place)
        self.check_context(place, yes)
        return self._confirmed(yes, self.timeline.resume, place, *answers, question=question)

    def start(self, thread_id: str, given: Any, yes: bool = False) -> RunReport:
        return self._confirmed(yes, self.timeline.run, thread_id, given)

    def _confirmed(
        self, yes: bool, method: Callable[..., RunResult], place: str, *given: Any, **options: Any
    ) -> RunReport:
        """Ask before running a thread that another process may be running."""
        try:
            return self.outcome(self.call(method, place, *given, **options, assume_stopped=yes))
        except ThreadMayBeRunningError:
            doubt = f"{place} may be running right now, and a step would then run twice. {NO_OWNER}"
        if not sys.stdin.isatty():
            raise UserError(f"{doubt} If you know that it has stopped, give --yes.")
        terminal.confirm(f"{doubt} Has it stopped?", "run")
        return self._confirmed(True, method, place, *given, **options)

    @contextmanager
    def _attempt(self) -> Iterator[None]:
        try:
            with self.progress.shown():
                yield
        except SystemExit as error:
            raise UserError(f"The run stopped: {error_text.brief(error)}") from error
        except Exception as error:
            if is_invalid_resume(error):
                raise UserError(f"The answer does not fit the question: {error}") from error
            if type(error) is ValueError:
                raise UserError(text.with_flags(str(error))) from error
            if isinstance(error, ForkpointError):
                raise
            ended = "stopped" if self.progress.began else "did not start"
            raise UserError(f"The run {ended}: {error_text.brief(error)}") from error


def _is_config(config: Any) -> bool:
    parts = ("configurable", "metadata")
    return isinstance(config, dict) and all(isinstance(config.get(p, {}), dict) for p in parts)
