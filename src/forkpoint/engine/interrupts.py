"""The interrupts (questions) of the current root step, and their resume values (answers)."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Iterable
from itertools import count, takewhile
from typing import Any, NamedTuple

from forkpoint.codec import Image, equal, freeze, pack
from forkpoint.storage.records import Stored
from forkpoint.storage.task_log import Answered, Asked, Entered, Log, Returned, StoredQuestion
from forkpoint.types import Interrupt

Place = tuple[int, str]
"""A task of the root graph, and a path inside it."""

# LangGraph identifies calls and interrupts only by their order in a task, so imported paths do too:
# "/#2" is the third @task call, "/&0" the first subgraph and "?#1" the second interrupt.
_BY_ORDER = re.compile(r"[/?][#&]\d+(?=$|[/?])")
_claiming = threading.Lock()


class ImportedPlaces:
    """The paths of the calls and interrupts in a root step that was imported from LangGraph."""

    def __init__(self) -> None:
        self.known: set[tuple[int, str]] = set()
        self._asked: dict[tuple[int, str], Image] = {}

    def load(self, log: Log, root_task: int | None, image: Callable[[Stored], Image]) -> None:
        for _, event in log.entries:
            task = event.task if root_task is None else root_task
            if isinstance(event, Asked):
                for question in event.questions:
                    if self._note(task, question.path):
                        self._asked[task, question.path] = image(question.value)
            elif isinstance(event, Answered | Entered | Returned):
                self._note(task, event.path)

    def _note(self, task: int, path: str) -> bool:
        found = [(task, path[: part.end()]) for part in _BY_ORDER.finditer(path)]
        self.known.update(found)
        return bool(found)

    def name(self, caller: Place, by_order: str, otherwise: str) -> str:
        """The last part of the path of a call."""
        return by_order if (caller[0], f"{caller[1]}/{by_order}") in self.known else otherwise

    def question(self, asker: Place, strand: str, claimed: set[Place], value: Any) -> str | None:
        """The imported path of a question, if it has one. `claimed` belongs to the attempt."""
        places = ((asker[0], f"{asker[1]}?#{number}") for number in count())
        if not (imported := list(takewhile(self.known.__contains__, places))):
            return None
        with _claiming:
            free = [place for place in imported if place not in claimed]
            if strand.startswith("tool"):
                # Tool calls run in any order, and one must not get another's approval.
                image = freeze(value, "interrupt()")
                same = [p for p in free if p in self._asked and equal(self._asked[p], image)]
                free = same or [p for p in free if p not in self._asked or strand == "tool0-"]
            claimed.update(free[:1])
        return free[0][1] if free else None


class Answer(NamedTuple):
    read: Callable[[], Any]
    """Gives each attempt a copy of its own."""
    question: bytes | None = None
    """If set, the packed question that it is valid for."""


class Questions:
    def __init__(self) -> None:
        self.answers: dict[Place, Answer] = {}
        self.asked: dict[Place, StoredQuestion] = {}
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


def read_questions(
    questions: Iterable[StoredQuestion], read: Callable[[Stored], Any]
) -> tuple[Interrupt, ...]:
    return tuple(
        Interrupt(read(q.value), q.id, None if q.schema is None else read(q.schema))
        for q in questions
    )
