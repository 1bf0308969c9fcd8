"""Answers to closed questions, which LangGraph would drop or give to a node's next question."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from langgraph.types import Command

from forkpoint.codec import equal, freeze
from forkpoint.errors import UnknownInterruptError
from forkpoint.storage.reader import Point, ThreadReader
from forkpoint.storage.records import Stored
from forkpoint.storage.session import Session


def without_repeats(session: Session, given: Any) -> Any:
    """The input without the answers that were given before. Any other stale answer is refused."""
    answers = given.resume if isinstance(given, Command) else None
    if not (session.tip and answers and type(answers) is dict and all(map(_is_id, answers))):
        return given
    reader = session.reader()
    tip = reader.linked("", session.tip)
    pending = [question.id for question in tip.log.open_questions().values()]
    for id in (id for id in answers if id not in pending):
        reader.values.fetch([stored := _answer_to(reader, tip, id)])
        if stored and equal(reader.values.image(stored), freeze(answers[id], "the answer")):
            continue
        cause = "already has another answer" if stored else "is not open"
        raise UnknownInterruptError(
            f"Thread {session.thread_id!r} did not take the answer: question {id} {cause}. "
            f"Open questions: {', '.join(pending) or 'none'}.",
            reason="stale",
            interrupt_ids=[id],
            pending_ids=pending,
        )
    fresh = {id: answer for id, answer in answers.items() if id in pending}
    return replace(given, resume=fresh) if fresh else None  # A repeat's update was applied too.


def _is_id(key: object) -> bool:
    return isinstance(key, str) and re.fullmatch("[0-9a-f]{32}", key) is not None


def _answer_to(reader: ThreadReader, tip: Point, id: str) -> Stored | None:
    """What a question got since the thread's last input."""
    point: Point | None = tip
    while point is not None:
        for place, question in point.log.every_question():
            if question.id == id and (logged := point.log.answers.get(place)):
                return logged.value
        is_first = point.checkpoint.source == "input"
        point = None if is_first else reader.at("", point.checkpoint.parent)
    return None
