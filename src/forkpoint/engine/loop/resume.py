"""Deciding which interrupt a resume value is for. Here they are called question and answer.

A resume value is used once, by the interrupt that it was meant for. Repeating it runs nothing,
and a different value at an old pause starts a branch.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from forkpoint.codec import equal, freeze
from forkpoint.engine.interrupts import Place
from forkpoint.errors import UnknownInterruptError
from forkpoint.storage.fork_writer import call_of
from forkpoint.storage.reader import Point, ThreadReader
from forkpoint.storage.records import Root, asked_at
from forkpoint.storage.session import Session
from forkpoint.storage.task_log import Answered, StoredQuestion

_INTERRUPT_ID = re.compile("[0-9a-f]{32}")


class Decision(NamedTuple):
    answers: Mapping[Place, Any] = {}
    reopen_at: int | None = None
    """Fork with what had happened before this tick."""
    unaddressed: bool = False
    """No question is known: the answer goes to the first one that the step asks."""
    proceed: bool = True


def is_live(session: Session, reader: ThreadReader, path: Sequence[Point]) -> bool:
    """Whether the thread stands at the last checkpoint of this ancestry."""
    return path[0].checkpoint.tick == session.tip and all(
        (now := reader.position(call_of(reader, above, below.checkpoint)))
        and now.checkpoint.tick == below.checkpoint.tick
        for above, below in pairwise(path)
    )


class Resumption:
    def __init__(
        self, session: Session, reader: ThreadReader, path: Sequence[Point], is_named: bool
    ) -> None:
        """`path` leads to the checkpoint to answer at; `is_named` if the caller gave its id."""
        self._session = session
        self._reader = reader
        self._point = path[0]
        self._log = log = path[0].log
        self._is_named = is_named
        self._is_tip = is_live(session, reader, path)
        self._open = self._all_open = log.open_questions()
        self._places: dict[int | None, tuple[Point | None, dict[str, Place]]] = {}
        self._answered = list(log.answers)
        self._last_answers = {place[0]: place for place in log.answers}
        refusal = session.lease.first_refusal
        self._waited = refusal is not None
        if refusal is not None:
            clock = Root.unpack(refusal.root, session.thread_id).clock
            self._open = {place: q for place, q in self._open.items() if q.tick <= clock}
        if len(path) > 1:
            self._narrow(path)

    def _narrow(self, path: Sequence[Point]) -> None:
        """Keep only the interrupts of the subgraph whose config was given."""
        task = call_of(self._reader, path[0], path[1].checkpoint).task
        own = {(task, question.path) for _, question in path[-1].log.every_question()}
        if not own and self._is_tip:  # Asked before an update, which has none in its own log.
            inside = call_of(self._reader, path[-2], path[-1].checkpoint).path + "/"
            own = {
                place for place in self._open if place[0] == task and place[1].startswith(inside)
            }
        self._open = {place: q for place, q in self._open.items() if place in own}
        self._answered = [place for place in self._answered if place in own]

    def decide(self, resume: Any) -> Decision:
        is_map = isinstance(resume, dict) and resume
        if is_map and all(isinstance(key, str) and _INTERRUPT_ID.fullmatch(key) for key in resume):
            return self._by_id(resume)
        if len(self._open) > 1:
            raise self._ambiguous(list(self._open.values()))
        if self._open:
            return self._answer(dict.fromkeys(self._open, resume))
        if self._waited and (self._session.answered or self._log.open_questions()):
            last = self._reader.at("", self._session.answered)
            if last and any(self._is_same(a, resume) for a in last.log.answers.values()):
                return self._repeat(last)
            raise self._refusal("the question was answered while this call waited", "stale", ())
        at_breakpoint = self._session.summary.status == "paused" and not self._log.open_questions()
        if not self._answered or (self._is_tip and at_breakpoint):
            return Decision(unaddressed=not self._waited)
        places = self._answered[-1:] if self._is_tip else self._answered
        latest = self._latest_branch()
        if any(self._is_same(latest.log.answers.get(place), resume) for place in places):
            return self._repeat(latest)
        if len(places) > 1:
            questions = self._log.questions()
            raise self._ambiguous([questions[place] for place in places if place in questions])
        if not self._may_replace(places[0]):
            raise self._refusal("the question already has another answer", "already_answered", ())
        return self._answer({places[0]: resume})

    def _by_id(self, resume: Mapping[str, Any]) -> Decision:
        answers: dict[Place, Any] = {}
        latest, branch = self._point, self._latest_branch()
        for id, value in resume.items():
            origin, place = self._find(id)
            here = origin is self._point
            latest = branch if here else origin
            if self._is_same(latest.log.answers.get(place), value):
                continue
            answered = place in origin.log.answers
            if not here or not (self._may_replace(place) if answered else place in self._all_open):
                fate = "already has another answer" if answered else "is no longer open"
                raise self._refusal(
                    f"question {id} {fate}. To start a branch with this answer, pass the config "
                    f"of checkpoint {origin.checkpoint.id}",
                    "already_answered" if answered else "stale",
                    [id],
                )
            answers[place] = value
        return self._answer(answers) if answers else self._repeat(latest)

    def _may_replace(self, place: Place) -> bool:
        """Whether a resume value may change: its checkpoint was named, or its task failed on it."""
        failed = self._session.summary.status == "failed" and place[0] in self._log.failed
        return not self._waited and (
            self._is_named or (failed and place == self._last_answers[place[0]])
        )

    def _latest_branch(self) -> Point:
        """The checkpoint, or the fork of it that has taken the thread's latest answer."""
        tick, latest = self._session.answered, None
        while tick > self._point.checkpoint.tick and (point := self._reader.at("", tick)):
            latest = latest or point
            checkpoint = point.checkpoint
            # An update with its parent's nonce is a Command's, within the same step.
            if checkpoint.source != "fork" and (
                checkpoint.source != "update" or checkpoint.parent_nonce
            ):
                break
            tick = checkpoint.parent
        return latest if latest and tick == self._point.checkpoint.tick else self._point

    def _find(self, id: str) -> tuple[Point, Place]:
        for tick in (None, self._session.answered, asked_at(id)):
            if tick not in self._places:
                point = self._point if tick is None else self._reader.at("", tick)
                asked = point.log.every_question() if point else []
                self._places[tick] = point, {question.id: at for at, question in reversed(asked)}
            point, places = self._places[tick]
            if point and id in places:
                return point, places[id]
        raise self._refusal(f"it has never asked question {id}", "unknown_id", [id])

    def _answer(self, answers: Mapping[Place, Any]) -> Decision:
        replaced = {id(self._log.answers[at]) for at in answers if at in self._log.answers}
        if ticks := [tick for tick, e in self._log.entries if id(e) in replaced]:
            return Decision(answers, min(ticks))
        at_head = self._point.checkpoint.tick == self._session.tip
        return Decision(answers, None if at_head else self._log.last_tick + 1)

    def _repeat(self, origin: Point) -> Decision:
        """A repeated resume value runs nothing, unless the step that it began was cut short."""
        status = self._session.summary.status
        broke_off = status == "running" or not (self._waited or self._log.open_questions())
        at_head = origin.checkpoint.tick == self._session.tip
        return Decision(proceed=at_head and self._is_tip and broke_off)

    def _is_same(self, answered: Answered | None, value: Any) -> bool:
        if answered is None or answered.value is None:
            return False
        self._reader.values.fetch([answered.value])
        return equal(self._reader.values.image(answered.value), freeze(value, "the answer"))

    def _ambiguous(self, questions: Sequence[StoredQuestion]) -> RuntimeError:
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
