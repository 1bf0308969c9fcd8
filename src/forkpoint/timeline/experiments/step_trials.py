"""Runs one step again and again with other inputs, and tells whether it fails."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextvars import copy_context
from typing import Any, Literal, NamedTuple

from forkpoint.codec import Image
from forkpoint.engine.application import Application
from forkpoint.engine.calls.tape import CallPolicy, Recorded
from forkpoint.engine.subgraph_discovery import without_task_ids
from forkpoint.errors import BlockedConnectionError, ForkpointError
from forkpoint.runtime import RunControl
from forkpoint.storage.contract import ThreadStore
from forkpoint.storage.fork_writer import ancestry
from forkpoint.storage.reader import Point, ThreadReader
from forkpoint.storage.records import Checkpoint, TaskKind, task_kind, task_node
from forkpoint.storage.revisions import store_alone
from forkpoint.storage.session import Session
from forkpoint.timeline.experiments.sandbox import Conditions, Sandbox, Trial, breakdown
from forkpoint.timeline.places import Place
from forkpoint.timeline.replay import recording
from forkpoint.timeline.replay.branches import open_branch
from forkpoint.timeline.replay.replayer import RunResult
from forkpoint.timeline.replay.settings import ReplaySettings

INPUT = "$input"
"""Among a task's inputs: what a Send gave it. The other keys are the state's."""


class TaskAt(NamedTuple):
    reader: ThreadReader
    point: Point
    number: int

    @property
    def name(self) -> tuple[str, str]:
        checkpoint = self.point.checkpoint
        return without_task_ids(checkpoint.namespace), task_node(checkpoint.tasks[self.number])

    def inputs(self, app: Application) -> dict[str, Image]:
        reader, checkpoint = self.reader, self.point.checkpoint
        state = app.whole_state(reader, checkpoint)
        if (slot := self.argument_slot()) is not None:
            state[INPUT] = self.arguments()[slot]
        return state

    def arguments(self) -> list[Image]:
        self.reader.values.fetch([stored := self.point.checkpoint.arguments])
        return list(self.reader.values.image(stored)) if stored else []

    def argument_slot(self) -> int | None:
        checkpoint = self.point.checkpoint
        kinds = [task_kind(task) for task in checkpoint.tasks[: self.number + 1]]
        has_one = checkpoint.arguments and kinds[-1] in TaskKind.WITH_ARGUMENT
        return sum(kind in TaskKind.WITH_ARGUMENT for kind in kinds[:-1]) if has_one else None

    def calls(self) -> list[Recorded]:
        """The calls of its step, and of the tools that have to be entered again to reach it."""

        def made_at(point: Point) -> list[Recorded]:
            place = Place(self.reader, point, None, 0)
            return recording.recorded_calls(place, [recording.RecordedStep(point, None)])

        root = ancestry(self.reader, self.point)[0]
        around = made_at(root) if self.point.checkpoint.nesting else []
        return [*made_at(self.point), *(call for call in around if call.called.reenters)]


class StepResult(NamedTuple):
    status: Literal["passes", "fails", "unresolved"]
    error: str | None = None
    obstacle: Exception | None = None
    """What kept an unresolved trial from its end."""


class OutOfTrials(Exception):
    pass


class StepTrials:
    def __init__(
        self,
        source: ThreadStore,
        place: Place,
        task: TaskAt,
        app: Application,
        conditions: Conditions,
        bad: Callable[[Any], object] | None,
    ) -> None:
        self._source, self._place, self._task = source, place, task
        self._app, self._conditions, self._bad = app, conditions, bad
        self._sandbox = Sandbox(source, place.thread_id)
        self._context = conditions.context(place.thread_id)
        self.inputs = task.inputs(app)
        self.calls = task.calls()
        """The recordings that a trial may use."""
        self.count, self.most, self.seconds = 0, 0, 0.0
        self.on_trial: Callable[[int], object] = lambda count: None

    def run(self, inputs: dict[str, Image]) -> StepResult:
        if self.count >= self.most:
            raise OutOfTrials
        self.on_trial(self.count)
        self.count += 1
        control, ended = RunControl(), list[bool]()

        def note_end(namespace: str, node: str, error: object = None) -> None:
            if (without_task_ids(namespace), node) == self._task.name:
                ended.append(not (error or tape.miss or trial.guard.blocked))
                if self._bad is None and ended[-1]:  # A subgraph's later steps may still start.
                    tape.policy = CallPolicy("offline", "offline")
                control.request_drain()

        def watch(namespace: tuple[str, ...], event: dict[str, Any]) -> None:
            task = event["payload"]
            if event["type"] == "task_result" and not task["interrupts"]:
                note_end("|".join(namespace), task["name"], task["error"])

        sandbox = self._sandbox
        settings = ReplaySettings(control=control, context=self._context, progress=watch)
        trial = sandbox.trial(self._app, self._place, self._conditions, settings, self.calls)
        tape, trial.replayer.on_result = trial.replayer.tape, note_end
        if self.count == 1:
            trial.replayer.warn_of_context()
        with sandbox.saver._session(sandbox.thread_id) as session:
            reader, (checkpoint, log) = session.reader(), self._task.point
            path = ancestry(reader, Point(self._with_inputs(session, checkpoint, inputs), log))
            trial.replayer.branch = open_branch(session, reader, path, None, "why")
        try:
            result = _within(self.seconds, trial.run)
        except TimeoutError:
            control.request_drain()
            self._sandbox = Sandbox(self._source, sandbox.thread_id)  # The trial still holds it.
            problem = f"A trial took more than {self.seconds:g} s. Raise trial_seconds."
            return StepResult("unresolved", obstacle=ForkpointError(problem))
        except Exception as error:  # Such as a state that its schema refuses.
            return StepResult("unresolved", obstacle=error)
        if result is None and self._bad is None and any(ended):
            return StepResult("passes")  # The call that was refused is a later step's.
        return self._judged(sandbox, trial, result, bool(ended))

    def _with_inputs(
        self, session: Session, checkpoint: Checkpoint, inputs: dict[str, Image]
    ) -> Checkpoint:
        stored = self._task.reader.manifest(checkpoint)
        manifest = {
            key: stored[key]
            if key in stored and image is self.inputs[key]
            else store_alone(image, session)
            for key, image in inputs.items()
            if key != INPUT
        }
        checkpoint = checkpoint._replace(state=store_alone(manifest, session), delta_keys=None)
        arguments = self._task.arguments()
        if (slot := self._task.argument_slot()) is not None:
            arguments[slot] = inputs.get(INPUT)
        if self._bad is None:  # Another Send may fail too. Only `bad` needs their writes.
            kinds = dict(enumerate(map(task_kind, checkpoint.tasks)))
            others = {n for n in kinds if kinds[n] in TaskKind.SENT} - {self._task.number}
            owners = [n for n in kinds if kinds[n] in TaskKind.WITH_ARGUMENT]
            arguments = [a for n, a in zip(owners, arguments, strict=False) if n not in others]
            checkpoint = checkpoint._replace(
                tasks=[checkpoint.tasks[n] for n in kinds if n not in others]
            )
        return checkpoint._replace(arguments=store_alone(arguments, session) if arguments else None)

    def _judged(
        self, sandbox: Sandbox, trial: Trial, result: RunResult | None, has_ended: bool
    ) -> StepResult:
        if address := trial.guard.blocked:
            problem = f"The step connects to {address}. If that is harmless, use --allow-host."
            return StepResult("unresolved", obstacle=BlockedConnectionError(problem))
        if result is None:
            return StepResult("unresolved", obstacle=trial.replayer.tape.miss)
        reader = sandbox.reader()
        tip = reader.linked("", reader.root.branches[result.branch].tip)
        failure = breakdown(reader, tip) if result.error else None
        if failure and failure.point.checkpoint.source != "loop":  # Not a later step's.
            here = without_task_ids(failure.point.checkpoint.namespace), failure.node
            is_ours = here == self._task.name or not has_ended or failure.node is None
            if is_ours:
                return StepResult("fails", failure.text)
        if not has_ended:
            problem = "The step stops at a question that has no recorded answer."
            return StepResult("unresolved", obstacle=ForkpointError(problem))
        return StepResult("fails" if self._bad and self._bad(result.values) else "passes")


def _within(seconds: float, function: Callable[[], Any]) -> Any:
    """Python cannot stop a node, so one that overruns is left behind on its thread."""
    future: Future[Sequence[Any]] = Future()

    def run() -> None:
        try:
            future.set_result([function(), None])
        except BaseException as error:
            future.set_result([None, error])

    threading.Thread(None, copy_context().run, "forkpoint-trial", [run], daemon=True).start()
    value, error = future.result(seconds)
    if error is not None:
        raise error
    return value
