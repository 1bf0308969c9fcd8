"""Turns a frame's progress into checkpoints."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from forkpoint.codec import Image, freeze, freeze_together, thaw
from forkpoint.constants import START
from forkpoint.engine.blueprint import Task
from forkpoint.engine.channels import Values, WriteFailure
from forkpoint.engine.frame import Frame, Outcome
from forkpoint.engine.recorder.log_writer import FrozenWrite, Journal, read_questions
from forkpoint.engine.recorder.state_tracker import Images, TrackedState
from forkpoint.errors import UnstorableValueError
from forkpoint.storage.fork_writer import now
from forkpoint.storage.reader import StateImages
from forkpoint.storage.records import Checkpoint, Kind, Nesting, Stored
from forkpoint.storage.revisions import Chain, ValueReader, store_alone
from forkpoint.storage.session import Session
from forkpoint.storage.task_log import Called, Event, Finished, Log, Question
from forkpoint.types import Interrupt

Draft = tuple[Images, list[Image], list[FrozenWrite] | None]
"""All of a checkpoint that could refuse to be stored: its state, task arguments and input."""


class Recorder:
    def __init__(self, frame: Frame, session: Session) -> None:
        assert frame.run.saver is not None
        self.frame = frame
        self.session = session
        self._saver = frame.run.saver
        self.state = self._new_state()
        self.log = Journal(self)
        self.is_deferred = frame.run.durability == "exit"
        self.saved: Checkpoint | None = None
        """The last checkpoint that was staged."""
        self.tick = self.created_at = self.line = 0
        """Of the current checkpoint, which is later than `saved` only while deferred."""
        self.arguments: list[Image] | None = None
        self.loaded_values: ValueReader | None = None
        self._input: list[FrozenWrite] | None = None
        self._author: str | None = None
        self._argument_chain = Chain()
        self._constants: tuple[int, Stored | None] | None = None
        self._position = frame.position
        """That of the current checkpoint, which the frame has left when a step is cut short."""
        self._takers: dict[int, int] | None = None

    def stand_at(self, checkpoint: Checkpoint, log: Log) -> None:
        self.saved, self.log.stored = checkpoint, log
        self.tick, self.created_at = checkpoint.tick, checkpoint.created_at

    @property
    def metadata(self) -> Stored | None:
        return self._shape_and_metadata()[1]

    def _shape_and_metadata(self) -> tuple[int, Stored | None]:
        if self._constants is None:
            blueprint, metadata = self.frame.blueprint, self.frame.options.metadata
            shape = self.session.stage_shape(blueprint.fingerprint, blueprint.shape)
            stored = store_alone(freeze(metadata, "metadata"), self.session) if metadata else None
            self._constants = shape, stored
        return self._constants

    def draft(
        self,
        values: Values,
        tasks: Sequence[Task],
        outcomes: Sequence[Outcome] = (),
    ) -> Draft:
        """Freeze the next checkpoint, or raise WriteFailure."""
        images = self.state.capture(values)
        freeze_write, arguments, given = self.state.freeze_write, [], None
        try:
            for outcome in outcomes:
                node = self.frame.position.tasks[outcome.index].node
                if outcome.frozen_writes is None and outcome.writes and node != START:
                    outcome.frozen_writes = [freeze_write(node, w, True) for w in outcome.writes]
            for task in tasks:
                if task.kind not in Kind.WITH_ARGUMENT:
                    continue
                if has_stored_argument(task):
                    arguments.append((task.argument, f"the input of {task.node!r}"))
                else:
                    given = self.state.freeze_input(task.argument)
            sent = freeze_together(arguments, "the input of this step's Sends") if arguments else []
        except UnstorableValueError as error:
            raise WriteFailure("", error) from None
        return images, sent, given

    def checkpoint(
        self, draft: Draft, ended: Sequence[Outcome] = (), author: str | None = None
    ) -> None:
        """Make the frame's position a checkpoint. `ended` go in the log of the last."""
        self.atomically(self._move, draft, ended, author)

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

    def _move(self, draft: Draft, ended: Sequence[Outcome], author: str | None) -> None:
        journal, results = self.log, list[Event]()
        self.state.images, self.arguments, self._input = draft
        self.state.kept, self._takers = {}, None
        if not self.is_deferred:
            for outcome in ended:
                if not outcome.logged:
                    results += journal.result(outcome)
        elif self.saved is not None and self.saved.tick == self.tick:
            journal.write()
        self.tick, self.created_at = self.session.tick(), now()
        self._position, self._author = self.frame.position, author
        if journal.stored.entries or journal.postponed:
            journal.stored, journal.postponed = Log(), []
        if not self.is_deferred:
            self._stage(results)

    def _stage(self, results: Sequence[Event]) -> None:
        frame, at, session, parent = self.frame, self._position, self.session, self.saved
        shape, metadata = self._constants or self._shape_and_metadata()
        state = self.state.store()
        given = nesting = None
        if self._input is not None:
            above = frame.caller and frame.caller.frame.recorder
            given = [self.state.store_input(w, above.state if above else None) for w in self._input]
        if frame.namespace:
            nesting = Nesting(frame.namespace, frame.parents, frame.owner, at.slot, at.as_of)
        arguments = self.arguments and self._argument_chain.advance(self.arguments, session)
        self.saved = Checkpoint(
            tick=self.tick,
            nonce=at.nonce,
            step=at.step,
            source=at.source,
            created_at=self.created_at,
            state=state,
            tasks=list(map(Task.stored, at.tasks)),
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

    def argument_of(self, index: int) -> Image:
        """The stored input of a task that has one."""
        if self._takers is None:
            takers = (i for i, task in enumerate(self._position.tasks) if has_stored_argument(task))
            self._takers = {task: at for at, task in enumerate(takers)}
        assert self.arguments is not None
        return self.arguments[self._takers[index]]

    @property
    def parent_id(self) -> str | None:
        saved = self.saved
        if saved is None:
            return None
        return saved.parent_id if saved.tick == self.tick else saved.id

    def amend(self, values: Values, tasks: list[Task]) -> None:
        """Change the state in the middle of a step. The step and its tasks keep their identity."""
        draft = self.draft(values, tasks)
        with self.session.lock:
            self.save()
            # The new state has the finished tasks' edits, which must not be put over it again.
            events = [
                event._replace(edits=None) if isinstance(event, Finished) else event
                for _, event in self.log.stored.entries
                if not isinstance(event, Called)
            ]
            self.frame.position.values, self.frame.position.tasks, self.frame.position.source = (
                values,
                tasks,
                "update",
            )
            self.checkpoint(draft)
            self.log.note(*events)
            if self.session.answered and self.saved and self.session.answered == self.saved.parent:
                self.session.answered = self.tick

    def cache_state(self) -> None:
        if self.saved is not None and self.saved.tick == self.tick:
            state = StateImages(self.state.manifest, self.state.images)
            self._saver._cache.put(self.session.thread_id, self.saved, state)

    def forget_state(self) -> None:
        """A recorder is in a reference cycle, and a large state must not wait for the collector."""
        self.frame.position.values, self.state, self.loaded_values = {}, self._new_state(), None

    def _new_state(self) -> TrackedState:
        return TrackedState(self.session, self.frame.blueprint.classes)

    def links(self) -> Mapping[str, int]:
        """Where this subgraph, and those below it, now stand if they have a memory."""
        frame = self.frame
        assert frame.caller is not None
        above = frame.caller.frame.position.links
        links = {ns: tick for ns, tick in frame.position.links.items() if above.get(ns) != tick}
        return {**links, frame.namespace: self.tick} if frame.remembers else links

    def interrupts(self, index: int) -> tuple[Interrupt, ...]:
        asked = self.log.stored.asked.get(index)
        return self._as_interrupts(asked.questions) if asked and not asked.inherited else ()

    def open_interrupts(self) -> tuple[Interrupt, ...]:
        return self._as_interrupts(list(self.log.stored.open_questions().values()))

    def _as_interrupts(self, questions: Sequence[Question]) -> tuple[Interrupt, ...]:
        return read_questions(questions, self.read)

    def read(self, stored: Stored) -> Any:
        """A value of the checkpoint at which the run began."""
        assert self.loaded_values is not None
        return self.thaw(self.loaded_values.image(stored))

    def thaw(self, image: Image) -> Any:
        return thaw(image, self.frame.blueprint.classes, strict=True)


def has_stored_argument(task: Task) -> bool:
    return task.kind in Kind.WITH_ARGUMENT and not (task.node == START and task.kind == Kind.INPUT)
