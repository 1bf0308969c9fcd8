"""Deciding which question an answer is for.

An answer is used once, by the question that it was meant for. Repeating it runs nothing, and a
different answer at an old pause starts a branch.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from forkpoint.engine.questions import Place
from forkpoint.errors import UnknownInterruptError
from forkpoint.storage.events import Answered, Question
from forkpoint.storage.reading import Point, ThreadReader
from forkpoint.storage.records import Root, asked_at
from forkpoint.storage.session import Session
from forkpoint.storage.values import freeze, pack

_INTERRUPT_ID = re.compile("[0-9a-f]{32}")


class Decision(NamedTuple):
    answers: Mapping[Place, Any] = {}
    reopen_at: int | None = None
    """Fork with what had happened before this tick."""
    unaddressed: bool = False
    """No question is known: the answer goes to the first one that the step asks."""
    proceed: bool = True


class Resumption:
    def __init__(self, session: Session, reader: ThreadReader, path: Sequence[Point]) -> None:
        self._session = session
        self._reader = reader
        self._point = path[0]
        self._log = log = path[0].log
        self._is_tip = path[0].checkpoint.tick == session.tip
        self._open = log.open_questions()
        self._answered = dict(log.answers)
        refusal = session.lease.first_refusal
        self._waited = refusal is not None
        if refusal is not None:
            clock = Root.unpack(refusal.root, session.thread_id).clock
            self._open = {place: q for place, q in self._open.items() if q.tick <= clock}
        if len(path) > 1 and (own := {q.path for q in path[-1].log.questions().values()}):
            # A subgraph's config narrows the choice to its own questions.
            own_open = {place: q for place, q in self._open.items() if q.path in own}
            self._open = own_open or (self._open if self._is_tip else {})
            self._answered = {p: a for p, a in self._answered.items() if p[1] in own}

    def decide(self, resume: Any) -> Decision:
        is_map = isinstance(resume, dict) and resume
        if is_map and all(isinstance(key, str) and _INTERRUPT_ID.fullmatch(key) for key in resume):
            return self._by_id(resume)
        if len(self._open) > 1:
            raise self._ambiguous(list(self._open.values()))
        if self._open:
            return self._answer(dict.fromkeys(self._open, resume), [])
        if self._waited and (self._session.answered or self._log.open_questions()):
            last = self._reader.at("", self._session.answered)
            if last and any(self._is_same(a, resume) for a in last.log.answers.values()):
                return self._repeat(last)
            raise self._refusal("the question was answered while this call waited", "stale", ())
        if self._answered and not (self._is_tip and self._session.summary.status == "paused"):
            if any(self._is_same(answered, resume) for answered in self._answered.values()):
                return self._repeat(self._point)
            places = list(self._answered)
            if len(places) > 1 and not self._is_tip:
                questions = self._log.questions()
                raise self._ambiguous([questions[p] for p in places if p in questions])
            return self._answer({places[-1]: resume}, places[-1:])
        return Decision(unaddressed=not self._waited)

    def _by_id(self, resume: Mapping[str, Any]) -> Decision:
        answers: dict[Place, Any] = {}
        changed: list[Place] = []
        origin = self._point
        for id, value in resume.items():
            origin, place = self._find(id)
            here = origin is self._point
            answered = origin.log.answers.get(place)
            if answered and self._is_same(answered, value):
                continue
            if not answered and here and place in self._log.open_questions():
                answers[place] = value
            elif (
                answered
                and here
                and not self._waited
                and not (self._is_tip and self._log.is_done(place[0]))
            ):
                answers[place] = value
                changed.append(place)
            else:
                fate = "already has another answer" if answered else "is no longer open"
                raise self._refusal(
                    f"question {id} {fate}. To start a branch with this answer, pass the config "
                    f"of checkpoint {origin.checkpoint.id}",
                    "already_answered" if answered else "stale",
                    [id],
                )
        return self._answer(answers, changed) if answers else self._repeat(origin)

    def _find(self, id: str) -> tuple[Point, Place]:
        point: Point | None = self._point
        for tick in (None, self._session.answered, asked_at(id)):
            point = point if tick is None else self._reader.at("", tick)
            for place, question in point.log.every_question() if point else ():
                if question.id == id:
                    assert point is not None
                    return point, place
        raise self._refusal(f"it has never asked question {id}", "unknown_id", [id])

    def _answer(self, answers: Mapping[Place, Any], changed: Sequence[Place]) -> Decision:
        if changed:
            replaced = [self._log.answers[place] for place in changed]
            ticks = [tick for tick, event in self._log.entries if any(event is a for a in replaced)]
            return Decision(answers, min(ticks))
        return Decision(answers, None if self._is_tip else self._log.last_tick + 1)

    def _repeat(self, origin: Point) -> Decision:
        """The same answer again goes on only with a step that it began and that broke off."""
        status = self._session.summary.status
        broke_off = status == "running" or not (self._waited or self._log.open_questions())
        return Decision(
            proceed=origin.checkpoint.tick == self._session.tip and self._is_tip and broke_off
        )

    def _is_same(self, answered: Answered, value: Any) -> bool:
        assert answered.value is not None
        self._reader.values.fetch([answered.value])
        return pack(self._reader.values.image(answered.value)) == pack(freeze(value, "the answer"))

    def _ambiguous(self, questions: Sequence[Question]) -> RuntimeError:
        return RuntimeError(
            f"Thread {self._session.thread_id!r} has {len(questions)} questions here, so an answer "
            "must say which one it is for: Command(resume={interrupt.id: answer}). The ids are: "
            f"{', '.join(question.id for question in questions)}."
        )

    def _refusal(self, cause: str, reason: str, ids: Sequence[str]) -> UnknownInterruptError:
        pending = [question.id for question in self._log.open_questions().values()]
        return UnknownInterruptError(
            f"Thread {self._session.thread_id!r} did not take the answer: {cause}. "
            f"Open questions: {', '.join(pending) or 'none'}.",
            reason=reason,
            interrupt_ids=ids,
            pending_ids=pending,
        )
