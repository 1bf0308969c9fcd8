"""Running the application on a branch of a thread, or on its head."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypedDict

from forkpoint.codec import Image, freeze, thaw
from forkpoint.constants import START
from forkpoint.engine.blueprint import Action, Blueprint
from forkpoint.engine.calls.recorded_calls import CallReport, Tape
from forkpoint.engine.driver.effects import Program, acomplete, complete
from forkpoint.engine.loop.run import run_graph
from forkpoint.engine.output.snapshots import TaskError
from forkpoint.engine.output.streams import Sink, Streams
from forkpoint.errors import GraphDrained, UnknownNodeError, is_invalid_resume
from forkpoint.graph import config_dict
from forkpoint.graph.compiled import CompiledStateGraph
from forkpoint.graph.run_setup import RunArguments, launch
from forkpoint.runtime import RunControl
from forkpoint.storage.contract import Status
from forkpoint.storage.fork_writer import ancestry
from forkpoint.storage.reader import ThreadReader
from forkpoint.storage.records import task_node
from forkpoint.storage.saver import BaseCheckpointSaver
from forkpoint.storage.task_log import Failed
from forkpoint.timeline.places import MAIN, Place, address, suggestion
from forkpoint.timeline.replay import recording
from forkpoint.timeline.replay.branches import run_metadata
from forkpoint.types import Command, GraphOutput, Interrupt

Progress = Callable[[tuple[str, ...], dict[str, Any]], None]


class RunSettings(TypedDict, total=False):
    """What every way of running the application accepts."""

    config: Mapping[str, Any] | None
    """Added to the scalars that the original run stored from its config."""
    context: Any
    progress: Progress | None
    """Gets the namespace and each event of the `debug` stream, possibly on other threads."""
    control: RunControl | None


@dataclass(frozen=True)
class RunResult:
    """How a fork, a replay or a resume ended. A node's failure is a result, and is not raised."""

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


def check_app(graph: CompiledStateGraph, place: Place, until: str | None = None) -> None:
    """Refuse the wrong application before anything is written."""
    blueprint, checkpoint = graph._blueprint, ancestry(place.reader, place.point)[0].checkpoint
    pending = [blueprint.renamed_nodes.get(name, name) for name in map(task_node, checkpoint.tasks)]
    for name in [*pending, *([until] if until else ())]:
        if name not in blueprint.nodes:
            role = "was asked to run until" if name == until else "has to run"
            raise UnknownNodeError(
                f"Thread {place.thread_id!r} {role} node {name!r}, which the app does not have."
                f"{suggestion(name, blueprint.nodes)} Its nodes are: {blueprint.node_names()}."
            )


class Replayer:
    def __init__(
        self,
        saver: BaseCheckpointSaver,
        graph: CompiledStateGraph,
        place: Place,
        settings: RunSettings,
    ) -> None:
        self._saver = saver
        self._place = place
        self._settings = settings
        self.graph = graph.with_config()
        self.graph.checkpointer = saver
        self.tape = Tape(())  # With nothing on it, it only counts the calls.
        self._answers: dict[bytes, list[Image]] = {}
        reader = place.reader
        stored = run_metadata(reader, ancestry(reader, place.point)[0].checkpoint)
        reader.values.fetch([stored])
        original = {"configurable": thaw(reader.values.image(stored), None) if stored else {}}
        self._config = config_dict.merge(original, settings.get("config"))
        self._config["configurable"].update(thread_id=place.thread_id, checkpoint_id=None)

    def use_recording(self, offline: Collection[str]) -> None:
        steps = recording.steps_after(self._place)
        self.tape = Tape(recording.recorded_calls(self._place, steps), offline)
        self._answers = recording.recorded_answers(self._place, steps)

    def run(self, branch: str | None, given: Any = None, until: str | None = None) -> RunResult:
        before = ThreadReader(self._saver.store, self._place.thread_id).root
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
        settings, graph = self._settings, self.graph
        arguments: RunArguments = {
            "context": settings.get("context"),
            "control": settings.get("control"),
        }
        if until is not None:
            stops = graph.interrupt_before_nodes
            arguments["interrupt_before"] = "*" if stops == "*" else [*stops, until]
        frame = launch(graph, self._config, arguments, streaming=False)
        frame.run.branch, frame.run.tape = branch, self.tape
        if progress := settings.get("progress"):
            frame.streams = Streams(
                [Sink(["debug"], True, lambda c: progress(c.namespace, c.data))]
            )
        program = run_graph(frame, given)
        if not any(map(_is_async, _actions(graph._blueprint))):
            return complete(program).interrupts
        return _on_a_loop(program).interrupts

    def _recorded_answers(self, questions: tuple[Interrupt, ...]) -> dict[str, Any]:
        answers = {}
        for question in questions if self._answers else ():
            if left := self._answers.get(
                recording.question_key(freeze(question.value, "question"))
            ):
                answers[question.id] = thaw(left.pop(0), self.graph._blueprint.classes, strict=True)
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
        thread_id = self._place.thread_id
        reader = ThreadReader(self._saver.store, thread_id)
        root = reader.root
        steps = recording.root_steps(
            reader, first, root.branches[branch].tip if branch else root.head
        )
        last, log = steps[-1].point
        failures = [e for tick, e in log.entries if tick > since and isinstance(e, Failed)]
        if exception is not None and (not failures or is_invalid_resume(exception)):
            raise exception  # The run was refused, or could not record its own failure.
        snapshot = self.graph.get_state(self._at(last.id))
        ran = [
            task_node(step.point.checkpoint.tasks[task])
            for step in steps
            for task in step.point.log.ran_since(since)
        ]
        calls = tuple(self.tape.reports)
        reused = [call for call in calls if call.reused]
        return RunResult(
            thread_id,
            branch or root.checked_out or MAIN,
            address(thread_id, last),
            "failed" if exception else "paused" if last.tasks else "done",
            tuple(name for name in ran if name != START),
            snapshot.values,
            TaskError.of(failures[0]) if exception else None,
            tuple(
                q
                for q in snapshot.interrupts
                if q.id in {o.id for o in log.open_questions().values()}
            ),
            calls,
            len(reused),
            len(calls) - len(reused),
            sum(call.tokens for call in reused),
            answers_reused,
            exception,
        )

    def _at(self, checkpoint_id: str) -> dict[str, Any]:
        return {
            "configurable": {"thread_id": self._place.thread_id, "checkpoint_id": checkpoint_id}
        }


def _on_a_loop(program: Program[GraphOutput[Any]]) -> GraphOutput[Any]:
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    if asyncio._get_running_loop() is None:
        return asyncio.run(acomplete(program))
    with ThreadPoolExecutor(1) as thread:  # As in a notebook, whose loop is already running.
        return thread.submit(asyncio.run, acomplete(program)).result()


def _actions(blueprint: Blueprint) -> Iterator[Action]:
    for node in blueprint.nodes.values():
        for action in filter(None, (node.action, node.handler, *(r.action for r in node.routers))):
            yield from _actions(action.source._blueprint) if action.is_graph else (action,)


def _is_async(action: Action) -> bool:
    # A RunnableLambda has both methods, but only `afunc` if it was made from a coroutine.
    source = action.source
    return action.function is None or (hasattr(source, "afunc") and not hasattr(source, "func"))
