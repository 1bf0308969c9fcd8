"""Running the application on a branch of a thread, or on its head."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from forkpoint.constants import REPLAY_KEY, START
from forkpoint.engine.application import Application, RunArguments, RunOutcome, RunRequest
from forkpoint.engine.blueprint import node_names
from forkpoint.engine.calls.tape import CallReport, Tape
from forkpoint.engine.driver.effects import Either, Program, acomplete, complete
from forkpoint.engine.driver.shared_loop import SharedLoop
from forkpoint.engine.output.snapshots import TaskError
from forkpoint.engine.output.streams import Sink
from forkpoint.errors import (
    ForkpointWarning,
    GraphDrained,
    MissingContextWarning,
    ThreadMayBeRunningError,
    UnknownNodeError,
    is_invalid_resume,
)
from forkpoint.storage.contract import Status
from forkpoint.storage.fork_writer import ancestry
from forkpoint.storage.reader import ThreadReader
from forkpoint.storage.records import Branch, Root, task_node
from forkpoint.storage.retention import NO_OWNER
from forkpoint.storage.saver import BaseCheckpointSaver, in_thread
from forkpoint.storage.session import Session
from forkpoint.storage.task_log import Failed, Log
from forkpoint.store.overlay import Overlay
from forkpoint.store.recorded_line import RecordedLine
from forkpoint.store.recording import diverting
from forkpoint.timeline.places import MAIN, Place, address, suggestion
from forkpoint.timeline.replay import recording
from forkpoint.timeline.replay.answers import AnswerBook, RecordedAnswer
from forkpoint.timeline.replay.settings import ReplayPolicy, RunSettings, run_config, run_context
from forkpoint.timeline.replay.store_writes import as_it_stands, last_writes
from forkpoint.types import Command, Interrupt

T = TypeVar("T")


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
        calls: Each model, tool and @task call, and whether it ran, was reused or was stubbed.
        calls_reused: How many calls got their recorded result.
        calls_made: How many calls really ran.
        tokens_saved: The tokens that the reused model calls had cost.
        answers_reused: How many interrupts got their recorded resume value.
        exception: The exception behind `error`.
        calls_stubbed: How many calls a stub stood in for.
        answers: The questions that had a recorded answer, and whether they got it.
        turns_left: How many of the thread's later inputs were not run.
        writes_held: How many writes the branch kept from the long-term store.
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
    calls_stubbed: int = 0
    answers: tuple[RecordedAnswer, ...] = ()
    turns_left: int = 0
    writes_held: int = 0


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
        self._saver, self._settings, self._loop = saver, settings, loop
        self.app = app.with_saver(saver)
        self.tape = Tape()  # With nothing on it, it only counts the calls.
        self.branch: str | None = None
        self.input: Any = None
        self.until: str | None = None
        self.on_result: Callable[[str, str], None] | None = None
        self._answers: AnswerBook | None = None
        self._turns: list[tuple[Place, recording.Turn]] = []
        self._runs_all_turns = False
        self._store_use = RecordedLine()
        self._thread_id = start if isinstance(start, str) else start.thread_id
        self._start = start
        was_async = isinstance(start, Place) and app.ran_async(start.reader, start.point.checkpoint)
        self.is_async = loop.has_resources or app.is_async() or was_async

    def warn_of_context(self) -> None:
        given = self._settings.get("context")
        starts = [self._start, *(start for start, _ in self._turns if self._runs_all_turns)]
        problems = (run_context(start, given, self.app.classes).problem for start in starts)
        if problem := next(filter(None, problems), None):
            warnings.warn(problem, MissingContextWarning, stacklevel=5)

    def follow(self, place: Place, policy: ReplayPolicy, done: Place | None = None) -> None:
        """Use what the line did after `place`, as far as the policy says.

        `done` is where a branch from that place stands, if it has run before.
        """
        steps, calls = recording.steps_after(place), policy.calls
        is_live = calls.models == calls.tools == "live"
        self.tape = Tape(() if is_live else recording.recorded_calls(place, steps), calls)
        if not is_live:
            self.tape.cache_hits = recording.cache_hits(place.reader, steps)
            root = place.reader.root
            branch = root.branches.get(place.branch or root.checked_out or "")
            logged = recording.store_accesses(place.reader, steps)
            accesses = [as_it_stands(access, tick, branch) for tick, access in logged]
            accesses.sort(key=lambda access: access.is_abandoned)
            self._store_use = RecordedLine(accesses, steps[0].point.checkpoint.tick)
        if policy.answers != "never":
            self._answers = AnswerBook(place, steps, self.app, policy.answers == "same_state")
        points = {step.point.checkpoint.tick: step.point for step in steps}
        own = (
            recording.root_steps(done.reader, place.point.checkpoint.tick + 1, done.tip)
            if done
            else []
        )
        for turn in recording.later_turns(steps)[len(recording.later_turns(own)) :]:
            self._turns.append((place._replace(point=points[turn.checkpoint.tick]), turn))
        if done and not is_live:
            self._store_use.skip(recording.settled_reads(done.reader, own))
        if self._answers and done:
            self._answers.skip(done.reader, own)
        self._runs_all_turns = policy.turns == "all"
        edits = [s.after for s in steps if s.after and s.after.source == "update"]
        if edits and self._runs_all_turns:
            warnings.warn(
                f"The state of thread {self._thread_id!r} was edited by hand at step "
                f"{edits[0].step}. A replay does not repeat that edit.",
                ForkpointWarning,
                stacklevel=5,
            )

    def run(self) -> RunResult:
        return self._loop.run(self.arun()) if self.is_async else complete(self._program())

    async def arun(self) -> RunResult:
        return await acomplete(self._program())

    def _read(self, function: Callable[[], T]) -> Program[T]:
        """Keep a caller's event loop free while the database is read."""
        if not self._saver.store.blocking:
            return function()
        result: T = yield Either(function, partial(in_thread, function))
        return result

    def _program(self) -> Program[RunResult]:
        before = yield from self._read(lambda: self._reader().root)
        if self.tape.is_isolated or self.branch not in (None, before.checked_out):
            made = yield from self._read(lambda: last_writes(self._reader(), before, self.branch))
            self.tape.overlay = Overlay(self.app.stores(), self.app.classes, made, self._store_use)
        exception = None
        try:
            outcome = yield from self._turn(self._start, self.input, before)
            while self._may_go_on(outcome):
                start, turn = self._turns.pop(0)
                read = partial(
                    recording.turn_input, start.reader, turn.checkpoint, self.app.classes
                )
                outcome = yield from self._turn(start, (yield from self._read(read)), before)
            outcome.checked()
        except GraphDrained:
            pass
        except Exception as error:
            exception = error
        if (miss := self.tape.miss) is not None:
            first_line, *rest = str(miss).split("\n")
            first_line += f" The steps before it are on branch {self.branch!r}."
            miss.args = ("\n".join([first_line, *rest]),)
            raise miss
        self._warn_of_unused_stubs()
        first = before.branches[self.branch].tip if self.branch else before.head
        return (yield from self._read(partial(self.result, first, before.clock, exception)))

    def _may_go_on(self, outcome: RunOutcome) -> bool:
        """Whether to run the next turn: after an unfinished one, only if the original's was too."""
        if not (self._runs_all_turns and self._turns) or self.tape.miss is not None:
            return False
        if outcome.status == "done":
            return True
        was_stopped = self.until is not None or isinstance(outcome.error, GraphDrained)
        is_withheld = self._answers and not all(answer.reused for answer in self._answers.reports)
        return self._turns[0][1].interrupts_last and not was_stopped and not is_withheld

    def _turn(self, start: Place | str, given: Any, root: Root) -> Program[RunOutcome]:
        """Run until the turn ends, or waits for an answer that the recording cannot give."""
        settings, listener = self._settings, None
        config = yield from self._read(partial(run_config, start, settings.get("config")))
        if self.branch not in (None, root.checked_out):
            config["configurable"][REPLAY_KEY] = True
        choose = partial(run_context, start, settings.get("context"), self.app.classes)
        context = yield from self._read(choose)
        arguments = RunArguments(context=context.value, control=settings.get("control"))
        if self.until is not None:
            stops = self.app.interrupt_before
            arguments["interrupt_before"] = "*" if stops == "*" else [*stops, self.until]
        if progress := settings.get("progress"):
            listener = Sink(["debug"], True, lambda chunk: progress(chunk.namespace, chunk.data))
        answers: dict[str, Any] = {}
        while True:
            request = RunRequest(
                Command(resume=answers) if answers else given,
                config,
                arguments,
                listener=listener,
                branch=self.branch,
                tape=self.tape,
                stored_context=context.stored,
                guard=partial(self._note_answers, list(answers)) if answers else None,
                on_result=self.on_result,
            )
            with diverting(self.app.stores().values() if self.tape.overlay else ()):
                outcome = yield from self.app.run(request)
            if outcome.error or self.tape.miss or not (outcome.interrupts and self._answers):
                return outcome
            if not (answers := (yield from self._read(self._recorded_answers))):
                return outcome

    def _recorded_answers(self) -> dict[str, Any]:
        assert self._answers is not None
        reader = self._reader()
        return self._answers.answer(reader, reader.linked("", self._tip(reader.root)))

    def _note_answers(self, ids: list[str], session: Session) -> None:
        if self.branch is not None:
            branch = session.branches[self.branch]
            reused = [*branch.reused_answers, *ids]
            session.branches[self.branch] = branch._replace(reused_answers=reused)

    def _warn_of_unused_stubs(self) -> None:
        """A misspelt name would otherwise leave a person sure that the real tool had not run."""
        reports = self.tape.reports
        unused = self.tape.policy.stubs.keys() - {report.name for report in reports}
        made = {r.name for r in reports if r.kind != "model" and r.source == "live"}
        if unused and made:
            warnings.warn(
                f"No tool or task named {min(unused)!r} was called, so its stub was not used. "
                f"These really ran: {', '.join(sorted(made))}.",
                ForkpointWarning,
                stacklevel=2,
            )

    def _reader(self) -> ThreadReader:
        return ThreadReader(self._saver.store, self._thread_id)

    def _tip(self, root: Root) -> int:
        return root.branches[self.branch].tip if self.branch else root.head

    def result(self, first: int, since: int, exception: Exception | None) -> RunResult:
        """What happened on the branch from the checkpoint at tick `first`, after tick `since`."""
        thread_id, reader = self._thread_id, self._reader()
        root = reader.root
        if exception is not None and not root.head:
            raise exception
        steps = recording.root_steps(reader, first, self._tip(root))
        last, log = steps[-1].point
        failures = _failures(log, since)
        if exception is not None and (not failures or is_invalid_resume(exception)):
            raise exception  # The run was refused, or could not record its own failure.
        snapshot = self.app.snapshot(reader, steps[-1].point, is_head=False)
        ran = [
            task_node(step.point.checkpoint.tasks[task])
            for step in steps
            for task in step.point.log.ran_since(since)
        ]
        calls, answers = tuple(self.tape.reports), self._answers.reports if self._answers else []
        sources = [call.source for call in calls]
        open_ids = {question.id for question in log.open_questions().values()}
        return RunResult(
            thread_id=thread_id,
            branch=self.branch or root.checked_out or MAIN,
            place=address(thread_id, last),
            status="failed" if exception else "paused" if last.tasks else "done",
            nodes=tuple(name for name in ran if name != START),
            values=snapshot.values,
            error=TaskError.of(failures[0]) if exception else None,
            questions=tuple(q for q in snapshot.interrupts if q.id in open_ids),
            calls=calls,
            calls_reused=sources.count("recorded"),
            calls_made=sources.count("live"),
            tokens_saved=sum(call.tokens for call in calls if call.reused),
            answers_reused=sum(answer.reused for answer in answers),
            exception=exception,
            calls_stubbed=sources.count("stub"),
            answers=tuple(answers),
            turns_left=len(self._turns),
            writes_held=self.tape.overlay.count if self.tape.overlay else 0,
        )


def _failures(log: Log, since: int) -> list[Failed]:
    """The cause comes before the cancellations of its siblings."""
    found = [event for tick, event in log.entries if tick > since and isinstance(event, Failed)]
    return sorted(found, key=lambda failed: failed.type.endswith("CancelledError"))
