"""Writes what happens to a step's tasks into the log of its checkpoint."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from functools import partial
from itertools import starmap
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from forkpoint.codec import Image, freeze
from forkpoint.constants import START
from forkpoint.engine.channels import OVERWRITE, Write, is_overwrite, overwritten
from forkpoint.engine.frame import Outcome
from forkpoint.engine.interrupts import Answer, Place
from forkpoint.engine.loop.lease import describe
from forkpoint.errors import GraphBubbleUp, UnstorableValueError
from forkpoint.storage.fork_writer import now
from forkpoint.storage.framing import new_tuple
from forkpoint.storage.records import Stored
from forkpoint.storage.revisions import Known, store_alone
from forkpoint.storage.task_log import (
    WHOLE_STEP,
    Answered,
    Asked,
    Event,
    Failed,
    Finished,
    Log,
    Question,
    Returned,
    Stage,
)
from forkpoint.types import Interrupt, Overwrite

if TYPE_CHECKING:
    from forkpoint.engine.calls.recorded_calls import FrozenCall
    from forkpoint.engine.frame import Scope
    from forkpoint.engine.recorder.checkpoint_writer import Recorder

_OVERWRITE_OBJECT, _OVERWRITE_DICT = 1, 2
_LONGEST_TEXT = 100_000

Entry = Callable[[], Sequence[Event]]
"""Stores some events' values and returns the events. With durability="exit", few are called."""


FrozenWrite = tuple[str, Image, int]
"""The key, the value and the mark of an Overwrite."""


def unwrap(value: Any) -> tuple[Any, int]:
    """An Overwrite is stored as its value and a mark, so that it can be stored as a change."""
    if type(value) not in (Overwrite, dict) or not is_overwrite(value):
        return value, 0
    return overwritten(value), _OVERWRITE_OBJECT if type(value) is Overwrite else _OVERWRITE_DICT


def read_writes(writes: Iterable[Sequence[Any]], read: Callable[[Stored], Any]) -> list[Write]:
    result = []
    for key, stored, *mark in writes:
        value = read(stored)
        if mark:
            value = Overwrite(value) if mark[0] == _OVERWRITE_OBJECT else {OVERWRITE: value}
        result.append((key, value))
    return result


def read_questions(
    questions: Iterable[Question], read: Callable[[Stored], Any]
) -> tuple[Interrupt, ...]:
    return tuple(
        Interrupt(read(q.value), q.id, None if q.schema is None else read(q.schema))
        for q in questions
    )


class Journal:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._frame = recorder.frame
        self._session = recorder.session
        self.stored = Log()
        """What is staged or committed for the current checkpoint."""
        self.postponed: list[Entry] = []

    def add(self, entries: Sequence[Entry]) -> None:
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

    def freeze(self, outcomes: Iterable[Outcome]) -> None:
        """Take images of results. One that cannot be stored becomes its task's failure."""
        state, checked = self._recorder.state, set()
        for outcome in outcomes:
            if outcome.writes is None or outcome.logged:
                continue
            node, frozen = self._frame.position.tasks[outcome.index].node, []
            try:
                if outcome.frozen_writes is None:
                    for write in () if node == START else outcome.writes:  # The checkpoint has it.
                        frozen.append(state.freeze_write(node, write, write[0] in checked))
                        checked.add(write[0])
                    outcome.frozen_writes = frozen
                if outcome.routes and outcome.frozen_routes is None:
                    routes = [list(route) for route in outcome.routes]
                    outcome.frozen_routes = freeze(routes, f"{node}'s Sends")
            except UnstorableValueError as error:
                outcome.writes, outcome.error, outcome.stage = None, error, "node"

    def outcomes(self, outcomes: Sequence[Outcome]) -> None:
        """Log results, which must be frozen, and pauses and failures."""
        entries: list[Entry] = []
        for outcome in outcomes:
            if outcome.calls and not outcome.is_done:
                calls, outcome.calls = outcome.calls, []
                entries.append(partial(self._calls, calls))
            if outcome.pause is not None:
                try:
                    entries.append(self._asked(outcome))
                except UnstorableValueError as error:
                    outcome.pause, outcome.error = None, error
            if outcome.has_result and not outcome.logged:
                entries.append(partial(self.result, copy(outcome)))
            if outcome.error is not None and not isinstance(outcome.error, GraphBubbleUp):
                entries.append(self._failed(outcome, outcome.error, outcome.stage))
                place = getattr(outcome.error, "_refused_answer", None)
                if place and not self._frame.caller:
                    entries.append(_constant(Answered(place[0], place[1], None)))
        self.add(entries)
        for outcome in outcomes:
            outcome.logged, outcome.calls = outcome.has_result, []

    def result(self, outcome: Outcome) -> Sequence[Event]:
        """A task's result, and then its calls, which mostly repeat it and share its bytes."""
        finished = self.finished(outcome)
        if not outcome.calls:
            return (finished,)
        known = self._recorder.state.just_written(finished.writes)
        return [finished, *self._calls(outcome.calls, known)]

    def _calls(self, calls: Sequence[FrozenCall], known: Sequence[Known] = ()) -> Sequence[Event]:
        return [call.event(self._session, known) for call in calls]

    def finished(self, outcome: Outcome) -> Finished:
        recorder, routes, edits = self._recorder, None, None
        writes = []
        for key, image, overwrite in outcome.frozen_writes or ():
            writes.append(recorder.state.store_write(key, image, overwrite))
        if outcome.frozen_routes is not None:
            routes = store_alone(outcome.frozen_routes, self._session)
        if outcome.frozen_edits:
            edits = dict(starmap(recorder.state.store_write, outcome.frozen_edits.items()))
        started = outcome.started - recorder.created_at
        return new_tuple(Finished, (
            outcome.index, started, outcome.duration, outcome.attempts, writes,
            routes, outcome.routed, outcome.handler, edits, outcome.links,
        ))  # fmt: skip

    def handled(self, outcome: Outcome, error: Exception) -> None:
        self.add([self._failed(outcome, error, "handled")])

    def step_failed(self, error: BaseException) -> None:
        whole = Outcome(WHOLE_STEP)
        whole.started = now()
        self.add([self._failed(whole, error, "node")])

    def _failed(self, outcome: Outcome, error: BaseException, stage: Stage) -> Entry:
        kind = type(error)
        name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
        event = Failed(
            outcome.index,
            outcome.started - self._recorder.created_at,
            outcome.duration or now() - outcome.started,
            outcome.attempts,
            name,
            _shortened(describe(error, str)),
            _shortened(describe(error, repr)),
            _shortened(_traceback(error)),
            stage,
        )
        if stage == "handled":
            image = freeze_error(error)
            return lambda: [event._replace(exception=store_alone(image, self._session))]
        return _constant(event)

    def _asked(self, outcome: Outcome) -> Entry:
        assert outcome.pause is not None
        questions, session = self._frame.run.questions, self._session
        label = f"the interrupt value of {self._frame.position.tasks[outcome.index].node!r}"
        frozen = [
            (asked.id, freeze(asked.value, label), freeze(asked.response_schema, label))
            for asked in outcome.pause.args[0]
        ]

        def entry() -> list[Event]:
            return [Asked(outcome.index, [
                Question(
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
            self._frame.run.questions.answers[place] = Answer(partial(self._recorder.thaw, image))

    def returned(self, scope: Scope, image: Image, call: FrozenCall | None) -> None:
        def entry() -> list[Event]:
            stored = (call and call.stored) or store_alone(image, self._session)
            returned = Returned(scope.index, scope.path, scope.name, stored, scope.links)
            return [returned] if call is None else [returned, call.called._replace(value=stored)]

        self.add([entry])

    def note(self, *events: Event) -> None:
        if events:
            self.add([_constant(*events)])


def _constant(*events: Event) -> Entry:
    return lambda: events


def _traceback(error: BaseException) -> str:
    import traceback

    # Each enclosing subgraph logs a RecursionError again, and its whole stack is slow to format.
    tail = deque([error.__traceback__], maxlen=20 if isinstance(error, RecursionError) else None)
    while tail[-1] and tail[-1].tb_next:
        tail.append(tail[-1].tb_next)
    return "".join(traceback.format_exception(type(error), error, tail[0]))


def _shortened(text: str) -> str:
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]}\n[...]\n{text[-half:]}"


def freeze_error(error: BaseException) -> Image:
    """Exact if it can be. Otherwise the class is kept, with the parts that can be stored."""
    with suppress(UnstorableValueError):
        return freeze(error, "the error")
    pydantic = sys.modules.get("pydantic_core")
    if pydantic and isinstance(error, pydantic.ValidationError):  # Its data is all in Rust.
        problems = [(e["type"], e["msg"], e["loc"], _storable(e["input"])) for e in error.errors()]
        return freeze((error.title, problems), "the error")
    for kind in type(error).__mro__:
        with suppress(TypeError):  # A compiled class cannot be made or stored; a base of it can.
            like = kind.__new__(kind)  # type: ignore[call-overload]
            like.args = tuple(_storable(argument) for argument in error.args)
            like.args = like.args or (describe(error, str),)
            vars(like).update({name: _storable(value) for name, value in vars(error).items()})
            if isinstance(error, OSError):
                like.errno, like.strerror = error.errno, error.strerror
            return freeze(like, "the error")
    raise AssertionError("Exception itself can always be stored.")


def rebuilt_error(stored: Any) -> BaseException:
    """The error, from the value of what `freeze_error` returned."""
    if isinstance(stored, BaseException):
        return stored
    from pydantic import ValidationError
    from pydantic_core import PydanticCustomError

    title, problems = stored
    details: Any = [
        {"type": PydanticCustomError(kind, message), "loc": where, "input": given}
        for kind, message, where, given in problems
    ]
    return ValidationError.from_exception_data(title, details)


def _storable(value: Any) -> Any:
    """Of a response or a client, only numbers such as `status_code` stay: text may be a secret."""
    try:
        freeze(value, "")
    except UnstorableValueError:
        fields = getattr(value, "__dict__", {}).items()
        return SimpleNamespace(**{k: v for k, v in fields if type(v) in (int, float, bool)})
    return value
