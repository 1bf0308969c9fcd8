"""The questions of the current root step, and the answers that are waiting for them."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from forkpoint.codec import freeze, pack
from forkpoint.engine.imported import ImportedPlaces
from forkpoint.storage.task_log import Question

Place = tuple[int, str]
"""A task of the root graph, and a path inside it."""


class Answer(NamedTuple):
    read: Callable[[], Any]
    """Gives each attempt a copy of its own."""
    question: bytes | None = None
    """If set, the packed question that it is valid for."""


class Questions:
    def __init__(self) -> None:
        self.answers: dict[Place, Answer] = {}
        self.asked: dict[Place, Question] = {}
        self.first_asked: dict[str, int] = {}
        """The tick of each of those, by interrupt id."""
        self.paths: dict[str, str] = {}
        """By interrupt id."""
        self.imported = ImportedPlaces()
        self._unaddressed: Callable[[Place], None] | None = None
        self._lock = threading.Lock()

    def offer(self, answer: Callable[[Place], None]) -> None:
        """Call `answer` for the first new question of this step, if there is one."""
        self._unaddressed = answer

    def answer_for(self, place: Place, question: Any) -> Answer | None:
        answer = self.answers.get(place)
        if answer is not None:
            if answer.question is None or answer.question == pack(freeze(question, "interrupt()")):
                return answer
            del self.answers[place]
            return None
        with self._lock:
            offered, self._unaddressed = self._unaddressed, None
        if offered is not None:
            offered(place)
        return self.answers.get(place)

    def end_step(self) -> None:
        self._unaddressed = None
        if self.imported.known:
            self.imported = ImportedPlaces()
        if self.answers or self.paths or self.asked:
            self.answers, self.asked, self.first_asked, self.paths = {}, {}, {}, {}


def json_schema(response_schema: Any) -> dict[str, Any] | None:
    if response_schema is None or isinstance(response_schema, dict):
        return response_schema
    return dict(_adapter(response_schema).json_schema())


def validated(answer: Any, response_schema: Any, place: Place) -> Any:
    if response_schema is None or isinstance(response_schema, dict):
        return answer
    try:
        return _adapter(response_schema).validate_python(answer)
    except ValueError as error:
        error._refused_answer = place  # type: ignore[attr-defined]
        raise


def _adapter(response_schema: Any) -> Any:
    try:
        from pydantic import TypeAdapter
    except ImportError as error:
        raise ImportError("A response_schema that is a type needs: pip install pydantic") from error
    return TypeAdapter(response_schema)
