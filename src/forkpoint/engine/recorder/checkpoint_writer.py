"""Staging a graph's checkpoints (`Recorder`) and the log of each one's tasks (`LogWriter`)."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from typing import Any

from forkpoint.codec import Image, equal, freeze, freeze_together, thaw
from forkpoint.constants import START
from forkpoint.engine.blueprint import Blueprint, PendingTask, has_stored_argument
from forkpoint.engine.calls.recorded_calls import FrozenCall, FrozenEntry
from forkpoint.engine.channels import Values, Write, WriteFailure
from forkpoint.engine.interrupts import Answer, Place, Questions, read_questions
from forkpoint.engine.progress import CallNesting, FrozenWrite, Position, TaskOutcome
from forkpoint.engine.recorder.state_tracker import Images, TrackedState
from forkpoint.engine.recorder.stored_errors import failed_event, freeze_error
from forkpoint.engine.untracked import Removed, Untracked, rejoined, removed_from
from forkpoint.errors import GraphBubbleUp, UnstorableValueError
from forkpoint.storage.fork_writer import now
from forkpoint.storage.framing import new_tuple
from forkpoint.storage.reader import StateImages
from forkpoint.storage.records import CONTEXT_KEY, Checkpoint, Nesting, Stored, TaskKind
from forkpoint.storage.revisions import Chain, Known, ValueReader, store_alone
from forkpoint.storage.session import Session
from forkpoint.storage.state_cache import StateCache
from forkpoint.storage.task_log import (
    WHOLE_STEP,
    Accessed,
    Answered,
    Asked,
    Called,
    Event,
    Finished,
    Log,
    Returned,
    Stage,
    StoredQuestion,
    Suspended,
)
from forkpoint.types import Interrupt

LogEntries = Callable[[], Sequence[Event]]
"""Stores some events' values and returns the events. With durability="exit", few are called."""


Draft = tuple[Images, list[Image], list[FrozenWrite] | None, dict[int, Removed]]
"""All of a checkpoint that could refuse to be stored: its state, task arguments and input. Then
the untracked values that were left out of the arguments."""


@dataclass(eq=False)
class Recorder:
    """Stages the checkpoints of one graph in a run. The run commits them."""

    session: Session
    blueprint: Blueprint
    position: Position
    """The position of the current checkpoint. It lags the frame's if a step is cut short."""
    nesting: CallNesting
    run_metadata: Mapping[str, Image]
    questions: Questions
    is_deferred: bool
    """With durability="exit", only the last checkpoint is staged."""
    parent: Recorder | None
    untracked: Untracked | None

    def __post_init__(self) -> None:
        untracked = self.untracked.keys if self.untracked else ()
        self.state = TrackedState(self.session, self.blueprint.classes, untracked)
        self.log = LogWriter(self)
        self.saved: Checkpoint | None = None
        """The last checkpoint that was staged."""
        self.tick = self.created_at = self.line = 0
        """The current checkpoint's tick and time. It is later than `saved` only while deferred."""
        self.arguments: list[Image] | None = None
        self._left_out: dict[int, Removed] = {}
        """The untracked values that `arguments` lack, by task."""
        self.loaded_values: ValueReader | None = None
        self._input: list[FrozenWrite] | None = None
        self._author: str | None = None
        self._argument_chain = Chain()
        self._constants: tuple[int, Stored | None] | None = None
        self._argument_indexes: dict[int, int] | None = None

    def stand_at(self, checkpoint: Checkpoint, log: Log) -> None:
        self.saved, self.log.stored = checkpoint, log
        self.tick, self.created_at = checkpoint.tick, checkpoint.created_at

    @property
    def metadata(self) -> Stored | None:
        return self._shape_and_metadata()[1]

    def _shape_and_metadata(self) -> tuple[int, Stored | None]:
        if self._constants is None:
            blueprint, metadata = self.blueprint, self.run_metadata
            shape = self.session.stage_shape(blueprint.fingerprint, blueprint.shape)
            # For its size limit. The context's entry is an image already.
            freeze({key: item for key, item in metadata.items() if key != CONTEXT_KEY}, "metadata")
            stored = store_alone(dict(metadata), self.session) if metadata else None
            if metadata and not self.nesting.namespace:
                self.session.label(metadata)
            self._constants = shape, stored
        return self._constants

    def draft(
        self,
        values: Values,
        tasks: Sequence[PendingTask],
        outcomes: Sequence[TaskOutcome] = (),
        written: Sequence[Write] = (),
    ) -> Draft:
        """Freeze the next checkpoint, or raise WriteFailure. `written` are its step's writes."""
        images = self.state.capture(values)
        freeze_write, arguments, given = self.state.freeze_write, [], None
        untracked, left_out = self.untracked, dict[int, Removed]()
        if untracked:
            live = untracked.live(self.position.values.items(), values.items(), written)
            tasks, left_out = untracked.split_tasks(tasks, live)
        try:
            for outcome in outcomes:
                node = self.position.tasks[outcome.index].node
                if outcome.frozen_writes is None and outcome.writes and node != START:
                    writes = untracked.stored(outcome.writes) if untracked else outcome.writes
                    outcome.frozen_writes = [freeze_write(node, w, True) for w in writes]
            for task in tasks:
                if task.kind not in TaskKind.WITH_ARGUMENT:
                    continue
                if has_stored_argument(task):
                    arguments.append((task.argument, f"the input of {task.node!r}"))
                else:
                    given = self.state.freeze_input(task.argument)
            sent = freeze_together(arguments, "the input of this step's Sends") if arguments else []
        except UnstorableValueError as error:
            raise WriteFailure("", error) from None
        return images, sent, given, left_out

    def checkpoint(
        self,
        position: Position,
        draft: Draft,
        ended: Sequence[TaskOutcome] = (),
        author: str | None = None,
    ) -> None:
        """Make a position the current checkpoint, and log `ended` under the previous one."""
        self.atomically(self._move, position, draft, ended, author)

    def save(self) -> None:
        """Stage the current checkpoint and its log, if that was put off."""
        if self.tick != (self.saved.tick if self.saved else 0):
            self.atomically(self._stage, ())
        if self.log.postponed:
            self.atomically(self.log.write)

    def atomically(self, stage: Callable[..., None], *arguments: Any) -> None:
        """Call a function that stages records. If it is cut short, none of them is committed."""
        with self.session.lock:
            roll_back = self.session.savepoint()
            before = [(vars(part), vars(part).copy()) for part in (self, self.log, self.state)]
            try:
                stage(*arguments)
            except BaseException as error:
                roll_back()
                for attributes, old in before:
                    attributes.update(old)
                self.state.restart_chains()
                self._argument_chain = Chain()
                if isinstance(error, Exception):  # Unlike Ctrl-C, it would only happen again.
                    self.log.postponed = []
                raise

    def _move(
        self, position: Position, draft: Draft, ended: Sequence[TaskOutcome], author: str | None
    ) -> None:
        log, results = self.log, list[Event]()
        self.state.images, self.arguments, self._input, self._left_out = draft
        self.state.kept, self._argument_indexes = {}, None
        if not self.is_deferred:
            for outcome in ended:
                if not outcome.logged:
                    results += log.result(outcome)
        elif self.saved is not None and self.saved.tick == self.tick:
            log.write()
        self.tick, self.created_at = self.session.tick(), now()
        self.position, self._author = position, author
        if log.stored.entries or log.postponed:
            log.stored, log.postponed = Log(), []
        if not self.is_deferred:
            self._stage(results)

    def _stage(self, results: Sequence[Event]) -> None:
        place, at, session, parent = self.nesting, self.position, self.session, self.saved
        shape, metadata = self._constants or self._shape_and_metadata()
        state = self.state.store()
        given = nesting = None
        if self._input is not None:
            above = self.parent.state if self.parent else None
            given = [self.state.store_input(write, above) for write in self._input]
        if place.namespace:
            nesting = Nesting(place.namespace, place.parents, place.owner, at.slot, at.as_of)
        arguments = self.arguments and self._argument_chain.advance(self.arguments, session)
        self.saved = Checkpoint(
            tick=self.tick,
            nonce=at.nonce,
            step=at.step,
            source=at.source,
            created_at=self.created_at,
            state=state,
            tasks=list(map(PendingTask.stored, at.tasks)),
            last=at.last,
            shape=shape,
            line=self.line,
            parent=parent.tick if parent else 0,
            parent_nonce=parent.nonce if parent and parent.nonce != at.nonce else None,
            metadata=metadata,
            arguments=arguments or None,
            input=given,
            joins=at.joins or None,
            deferred=at.deferred or None,
            links=at.links or None,
            author=self._author,
            branch=session.branch_id,
            nesting=nesting,
            imported_parent_id=parent.imported_id if parent else None,
            parent_records=session.log_records(parent.tick) + bool(results) if parent else 0,
        )
        session.stage_checkpoint(self.saved, results)

    def fresh_argument(self, index: int) -> Any:
        """A new copy of the input of a task that has a stored one."""
        return rejoined(self.thaw(self._argument_of(index)), self._left_out.get(index, []))

    def is_argument_edited(self, index: int, argument: Any) -> bool:
        try:
            stored = removed_from(argument, self._left_out.get(index, []))
            return not equal(freeze(stored, ""), self._argument_of(index))
        except (UnstorableValueError, RuntimeError, LookupError):
            return True

    def _argument_of(self, index: int) -> Image:
        if self._argument_indexes is None:
            indexes = (i for i, task in enumerate(self.position.tasks) if has_stored_argument(task))
            self._argument_indexes = {task: at for at, task in enumerate(indexes)}
        assert self.arguments is not None
        return self.arguments[self._argument_indexes[index]]

    @property
    def parent_id(self) -> str | None:
        if (saved := self.saved) is None:
            return None
        return saved.parent_id if saved.tick == self.tick else saved.id

    def amend(self, values: Values, tasks: list[PendingTask]) -> None:
        """Change the state in the middle of a step. The step and its tasks keep their identity."""
        draft = self.draft(values, tasks)
        with self.session.lock:
            self.save()
            # The new state has the finished tasks' edits, which must not be put over it again.
            events = [
                event._replace(edits=None) if isinstance(event, Finished) else event
                for _, event in self.log.stored.entries
                if not isinstance(event, Called | Accessed | Suspended)
            ]
            self.position.values, self.position.tasks = values, tasks
            self.position.source = "update"
            self.checkpoint(self.position, draft)
            self.log.note(*events)
            if self.session.answered and self.saved and self.session.answered == self.saved.parent:
                self.session.answered = self.tick

    def cache_state(self, cache: StateCache) -> None:
        if self.saved is not None and self.saved.tick == self.tick:
            state = StateImages(self.state.manifest, self.state.images)
            cache.put(self.session.thread_id, self.saved, state)

    def forget_state(self) -> None:
        """Drop the state now: a recorder is in a reference cycle, which is collected only later."""
        self.state, self.loaded_values = TrackedState(self.session, self.blueprint.classes), None
        self._left_out = {}

    def interrupts(self, index: int) -> tuple[Interrupt, ...]:
        asked = self.log.stored.asked.get(index)
        return self._as_interrupts(asked.questions) if asked and not asked.inherited else ()

    def open_interrupts(self) -> tuple[Interrupt, ...]:
        return self._as_interrupts(list(self.log.stored.open_questions().values()))

    def _as_interrupts(self, questions: Sequence[StoredQuestion]) -> tuple[Interrupt, ...]:
        return read_questions(questions, self.read)

    def read(self, stored: Stored) -> Any:
        """A value of the checkpoint at which the run began."""
        assert self.loaded_values is not None
        return self.thaw(self.loaded_values.image(stored))

    def thaw(self, image: Image) -> Any:
        return thaw(image, self.blueprint.classes, strict=True)


class LogWriter:
    """Writes what happens to a step's tasks into the log of its checkpoint."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._session = recorder.session
        self.stored = Log()
        """What is staged or committed for the current checkpoint."""
        self.postponed: list[LogEntries] = []

    def add(self, entries: Sequence[LogEntries]) -> None:
        with self._session.lock:
            self.postponed += entries
            if not self._recorder.is_deferred:
                self._recorder.atomically(self.write)

    def write(self) -> None:
        entries, self.postponed = self.postponed, []
        if entries:
            assert self._recorder.saved is not None
            events = [event for entry in entries for event in entry()]
            self.stored.add(self._session.stage_log(self._recorder.saved, events), events)

    def freeze(self, outcomes: Iterable[TaskOutcome]) -> None:
        """Take images of results. One that cannot be stored becomes its task's failure."""
        state, untracked, checked = self._recorder.state, self._recorder.untracked, set()
        for outcome in outcomes:
            if outcome.writes is None or outcome.logged:
                continue
            node, frozen = self._recorder.position.tasks[outcome.index].node, []
            writes = untracked.stored(outcome.writes) if untracked else outcome.writes
            try:
                if outcome.frozen_writes is None:
                    for write in () if node == START else writes:  # START's is the stored input.
                        frozen.append(state.freeze_write(node, write, write[0] in checked))
                        checked.add(write[0])
                    outcome.frozen_writes = frozen
                if outcome.routes and outcome.frozen_routes is None:
                    routes, values = outcome.routes, self._recorder.position.values
                    if untracked:
                        routes = untracked.stored_routes(routes, values.items(), outcome.writes)
                    outcome.frozen_routes = freeze(list(map(list, routes)), f"{node}'s Sends")
            except UnstorableValueError as error:
                outcome.writes, outcome.error, outcome.stage = None, error, "node"

    def outcomes(self, outcomes: Sequence[TaskOutcome]) -> None:
        """Log results, which must be frozen, and pauses and failures."""
        entries: list[LogEntries] = []
        for outcome in outcomes:
            if outcome.calls and not outcome.is_done:
                entries.append(partial(self._calls, outcome.calls[:]))
                outcome.calls.clear()
            if outcome.pause is not None:
                try:
                    entries.append(self._asked(outcome))
                except UnstorableValueError as error:
                    outcome.pause, outcome.error = None, error
            if outcome.has_result and not outcome.logged:
                result = copy(outcome)  # An entry may be written later.
                result.calls = outcome.calls[:]
                entries.append(partial(self.result, result))
            if outcome.error is not None and not isinstance(outcome.error, GraphBubbleUp):
                entries.append(self._failed(outcome, outcome.error, outcome.stage))
                place = getattr(outcome.error, "_refused_answer", None)
                if place and not self._recorder.nesting.namespace:
                    entries.append(_constant(Answered(place[0], place[1], None)))
        self.add(entries)
        for outcome in outcomes:
            outcome.logged = outcome.has_result
            outcome.calls.clear()

    def result(self, outcome: TaskOutcome) -> Sequence[Event]:
        """A task's result, and then its calls, which mostly repeat it and share its bytes."""
        finished = self.finished(outcome)
        if not outcome.calls:
            return (finished,)
        known = self._recorder.state.just_written(finished.writes)
        return [finished, *self._calls(outcome.calls, known)]

    def _calls(self, calls: Sequence[FrozenEntry], known: Sequence[Known] = ()) -> Sequence[Event]:
        return [call.event(self._session, known, self._recorder.state.chains) for call in calls]

    def finished(self, outcome: TaskOutcome) -> Finished:
        recorder, routes, edits = self._recorder, None, None
        writes = list(starmap(recorder.state.store_write, outcome.frozen_writes or ()))
        if outcome.frozen_routes is not None:
            routes = store_alone(outcome.frozen_routes, self._session)
        if outcome.frozen_edits:
            edits = dict(starmap(recorder.state.store_write, outcome.frozen_edits.items()))
        started = outcome.started - recorder.created_at
        return new_tuple(Finished, (
            outcome.index, started, outcome.duration, outcome.attempts, writes,
            routes, outcome.routed, outcome.handler, edits, outcome.links, outcome.cached,
        ))  # fmt: skip

    def handled(self, outcome: TaskOutcome, error: Exception) -> None:
        self.add([self._failed(outcome, error, "handled")])

    def step_failed(self, error: BaseException) -> None:
        whole = TaskOutcome(WHOLE_STEP)
        whole.started = now()
        self.add([self._failed(whole, error, "node")])

    def _failed(self, outcome: TaskOutcome, error: BaseException, stage: Stage) -> LogEntries:
        started = outcome.started - self._recorder.created_at
        duration = outcome.duration or now() - outcome.started
        event = failed_event(outcome.index, error, started, duration, outcome.attempts, stage)
        if stage == "handled":
            image = freeze_error(error)
            return lambda: [event._replace(exception=store_alone(image, self._session))]
        return _constant(event)

    def _asked(self, outcome: TaskOutcome) -> LogEntries:
        assert outcome.pause is not None
        questions, session = self._recorder.questions, self._session
        label = f"the interrupt value of {self._recorder.position.tasks[outcome.index].node!r}"
        frozen = [
            (asked.id, freeze(asked.value, label), freeze(asked.response_schema, label))
            for asked in outcome.pause.args[0]
        ]

        def entry() -> list[Event]:
            return [Asked(outcome.index, [
                StoredQuestion(
                    id,
                    questions.paths.get(id, id),
                    store_alone(value, session),
                    None if schema is None else store_alone(schema, session),
                    questions.first_asked.get(id) or session.tick(),
                )
                for id, value, schema in frozen
            ])]  # fmt: skip

        return entry

    def answered(self, answers: Mapping[Place, Any]) -> None:
        images = {place: freeze(value, "the answer") for place, value in answers.items()}

        def entry() -> list[Event]:
            return [
                Answered(*at, store_alone(image, self._session)) for at, image in images.items()
            ]

        self.add([entry])
        self._session.answered = self._recorder.tick
        for place, image in images.items():
            self._recorder.questions.answers[place] = Answer(partial(self._recorder.thaw, image))

    def returned(self, event: Returned, image: Image, call: FrozenCall | None) -> None:
        """Log the result of an @task call. `event` lacks only its value."""

        def entry() -> list[Event]:
            stored = (call and call.stored) or store_alone(image, self._session)
            calls = self._calls([call._replace(stored=stored)] if call else [])
            return [event._replace(value=stored), *calls]

        self.add([entry])

    def note(self, *events: Event) -> None:
        if events:
            self.add([_constant(*events)])


def _constant(*events: Event) -> LogEntries:
    return lambda: events
