"""Running the application on a branch of a thread, or on its head."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypedDict

from forkpoint.codec import Image, freeze, thaw
from forkpoint.constants import START
from forkpoint.engine.application import Application, RunArguments, RunRequest
from forkpoint.engine.blueprint import node_names
from forkpoint.engine.calls.recorded_calls import CallReport, Tape
from forkpoint.engine.driver.effects import acomplete, complete
from forkpoint.engine.output.snapshots import TaskError
from forkpoint.engine.output.streams import Sink
from forkpoint.errors import (
    GraphDrained,
    ThreadMayBeRunningError,
    UnknownNodeError,
    is_invalid_resume,
)
from forkpoint.graph import config_dict
from forkpoint.runtime import RunControl
from forkpoint.storage.contract import Status
from forkpoint.storage.fork_writer import ancestry
from forkpoint.storage.reader import ThreadReader
from forkpoint.storage.records import Branch, task_node
from forkpoint.storage.retention import NO_OWNER
from forkpoint.storage.saver import BaseCheckpointSaver
from forkpoint.storage.task_log import Failed
from forkpoint.timeline.places import MAIN, Place, address, suggestion
from forkpoint.timeline.replay import recording
from forkpoint.timeline.replay.branches import run_metadata
from forkpoint.types import Command, Interrupt

if TYPE_CHECKING:
    from forkpoint.engine.driver.shared_loop import SharedLoop

Progress = Callable[[tuple[str, ...], dict[str, Any]], None]


class RunSettings(TypedDict, total=False):
    """The keyword arguments of every `Timeline` call that runs nodes.

    Attributes:
        context: What nodes get as `runtime.context`.
        control: Lets another thread stop the run between two steps.
    """

    config: Mapping[str, Any] | None
    """Added to the scalars that the original run stored from its config."""
    context: Any
    progress: Progress | None
    """Gets the namespace and each event of the `debug` stream, possibly on other threads."""
    control: RunControl | None


@dataclass(frozen=True)
class RunResult:
    """How a run, a fork, a replay or a resume ended. A node's failure is a result, not raised.

    Attributes:
        thread_id: The thread that it ran on.
        branch: The branch that it ran on.
        status: "done", "paused" or "failed".
        values: The state at its last checkpoint.
        error: The stored failure, with `type`, `message` and `traceback` attributes.
        questions: The interrupts that are still open.
        calls: Each model, tool and @task call, and whether it was reused.
        calls_reused: How many calls got their recorded result.
        calls_made: How many calls ran.
        tokens_saved: The tokens that the reused model calls had cost.
        answers_reused: How many interrupts got their recorded resume value.
        exception: The exception behind `error`.
    """

    thread_id: str
    branch: str
    place: str
    """Its last checkpoint."""
    status: Status
    nodes: tuple[str, ...] = ()
    """The root graph's nodes that ran, in order."""
    values: Any = None
    error: TaskError | None = None
    questions: tuple[Interrupt, ...] = ()
    calls: tuple[CallReport, ...] = ()
    calls_reused: int = 0
    calls_made: int = 0
    tokens_saved: int = 0
    answers_reused: int = 0
    exception: Exception | None = field(
        default=None, repr=False, compare=False, metadata={"json": False}
    )


def check_app(app: Application, place: Place, until: str | None = None) -> None:
    """Refuse the wrong application before anything is written."""
    path = ancestry(place.reader, place.point)
    for point in path:
        app.check_engine(place.thread_id, point)
    checkpoint = path[0].checkpoint
    pending = [app.renamed_nodes.get(name, name) for name in map(task_node, checkpoint.tasks)]
    for name in [*pending, *([until] if until else ())]:
        if name not in app.nodes:
            role = "was asked to run until" if name == until else "has to run"
            raise UnknownNodeError(
                f"Thread {place.thread_id!r} {role} node {name!r}, which the app does not have."
                f"{suggestion(name, app.nodes)} Its nodes are: {node_names(app.nodes)}."
            )


def check_stopped(saver: BaseCheckpointSaver, thread_id: str, branch: Branch | None) -> None:
    """Refuse a named branch, or else the head, on which a run without a lease may be going on."""
    row = saver.store.thread(thread_id)
    if row is not None and (branch or row.summary).error == NO_OWNER:
        raise ThreadMayBeRunningError(
            f"Thread {thread_id!r} may be running right now, and its next step would then run "
            f"twice. {NO_OWNER} If you know that it has stopped, pass assume_stopped=True."
        )


def run_config(start: Place | str, given: Mapping[str, Any] | None) -> dict[str, Any]:
    """The config of a run from a place, or with new input: what was stored, and then `given`."""
    original: dict[str, Any] = {}
    if isinstance(start, Place):
        reader = start.reader
        stored = run_metadata(reader, ancestry(reader, start.point)[0].checkpoint)
        reader.values.fetch([stored])
        original = thaw(reader.values.image(stored), None) if stored else {}
    config = config_dict.merge({"configurable": original}, given)
    thread_id = start if isinstance(start, str) else start.thread_id
    config["configurable"].update(thread_id=thread_id, checkpoint_id=None)
    return config


class Replayer:
    """Runs the application on one thread, and reports what came of it."""

    def __init__(
        self,
        saver: BaseCheckpointSaver,
        app: Application,
        start: Place | str,
        settings: RunSettings,
        loop: SharedLoop,
    ) -> None:
        """`start` is the place to run from, or the id of a thread that gets new input."""
        self._saver = saver
        self._settings = settings
        self.app = app.with_saver(saver)
        self.tape = Tape(())  # With nothing on it, it only counts the calls.
        self._answers: dict[bytes, list[Image]] = {}
        self._thread_id = start if isinstance(start, str) else start.thread_id
        self._config = run_config(start, settings.get("config"))
        self._loop = loop
        was_async = isinstance(start, Place) and app.ran_async(start.reader, start.point.checkpoint)
        self.is_async = loop.has_resources or app.is_async() or was_async

    def use_recording(self, place: Place, offline: Collection[str]) -> None:
        steps = recording.steps_after(place)
        self.tape = Tape(recording.recorded_calls(place, steps), offline)
        self._answers = recording.recorded_answers(place, steps)

    def run(self, branch: str | None, given: Any = None, until: str | None = None) -> RunResult:
        before = ThreadReader(self._saver.store, self._thread_id).root
        exception, answers_reused = None, 0
        try:
            while answers := self._recorded_answers(self._drive(branch, given, until)):
                given, answers_reused = Command(resume=answers), answers_reused + len(answers)
        except GraphDrained:
            pass
        except Exception as error:
            exception = error
        if self.tape.miss is not None:
            self.tape.miss.args = (
                f"{self.tape.miss} The steps before it are on branch {branch!r}.",
            )
            raise self.tape.miss
        first = before.branches[branch].tip if branch else before.head
        return self.result(branch, first, before.clock, exception, answers_reused)

    def _drive(self, branch: str | None, given: Any, until: str | None) -> tuple[Interrupt, ...]:
        settings, listener = self._settings, None
        arguments = RunArguments(context=settings.get("context"), control=settings.get("control"))
        if until is not None:
            stops = self.app.interrupt_before
            arguments["interrupt_before"] = "*" if stops == "*" else [*stops, until]
        if progress := settings.get("progress"):
            listener = Sink(["debug"], True, lambda chunk: progress(chunk.namespace, chunk.data))
        program = self.app.run(
            RunRequest(
                given, self._config, arguments, listener=listener, branch=branch, tape=self.tape
            )
        )
        outcome = self._loop.run(acomplete(program)) if self.is_async else complete(program)
        return outcome.checked().interrupts

    def _recorded_answers(self, questions: tuple[Interrupt, ...]) -> dict[str, Any]:
        answers = {}
        for question in questions if self._answers else ():
            key = recording.question_key(freeze(question.value, "question"))
            if left := self._answers.get(key):
                answers[question.id] = thaw(left.pop(0), self.app.classes, strict=True)
        return answers

    def result(
        self,
        branch: str | None,
        first: int,
        since: int,
        exception: Exception | None,
        answers_reused: int,
    ) -> RunResult:
        """What happened on a branch from the checkpoint at tick `first`, after tick `since`."""
        thread_id = self._thread_id
        reader = ThreadReader(self._saver.store, thread_id)
        root = reader.root
        if exception is not None and not root.head:
            raise exception
        tip = root.branches[branch].tip if branch else root.head
        steps = recording.root_steps(reader, first, tip)
        last, log = steps[-1].point
        failures = [e for tick, e in log.entries if tick > since and isinstance(e, Failed)]
        if exception is not None and (not failures or is_invalid_resume(exception)):
            raise exception  # The run was refused, or could not record its own failure.
        snapshot = self.app.snapshot(reader, steps[-1].point, is_head=False)
        ran = [
            task_node(step.point.checkpoint.tasks[task])
            for step in steps
            for task in step.point.log.ran_since(since)
        ]
        calls = tuple(self.tape.reports)
        reused = [call for call in calls if call.reused]
        open_ids = {question.id for question in log.open_questions().values()}
        return RunResult(
            thread_id=thread_id,
            branch=branch or root.checked_out or MAIN,
            place=address(thread_id, last),
            status="failed" if exception else "paused" if last.tasks else "done",
            nodes=tuple(name for name in ran if name != START),
            values=snapshot.values,
            error=TaskError.of(failures[0]) if exception else None,
            questions=tuple(q for q in snapshot.interrupts if q.id in open_ids),
            calls=calls,
            calls_reused=len(reused),
            calls_made=len(calls) - len(reused),
            tokens_saved=sum(call.tokens for call in reused),
            answers_reused=answers_reused,
            exception=exception,
        )
