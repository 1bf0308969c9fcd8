"""The answers that people gave on a line, and whether a replay may give them again."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from forkpoint.codec import Image, thaw
from forkpoint.engine.application import Application
from forkpoint.storage.reader import Point, ThreadReader
from forkpoint.storage.records import Stored
from forkpoint.storage.task_log import Returned, StoredQuestion
from forkpoint.timeline.places import Place
from forkpoint.timeline.queries.diff import diff_images, differ
from forkpoint.timeline.replay.recording import RecordedStep, with_subgraphs


@dataclass(frozen=True)
class RecordedAnswer:
    """A question of a replay that a person had answered before.

    Attributes:
        question_id: The id of the replay's interrupt.
        question: The interrupt's value.
        answer: The resume value that was given then.
        reused: Whether the replay gave it again.
        changed: If it did not, the first path at which the state is not what it was.
    """

    question_id: str
    question: Any
    answer: Any
    reused: bool
    changed: str | None = None


class _Given(NamedTuple):
    point: Point
    question: StoredQuestion
    answer: Stored


class AnswerBook:
    """Each answer is given once, in order, to a question equal to its own."""

    def __init__(
        self, place: Place, steps: list[RecordedStep], app: Application, is_state_checked: bool
    ) -> None:
        self._reader, self._app, self._is_state_checked = place.reader, app, is_state_checked
        self.reports: list[RecordedAnswer] = []
        self._left: dict[str, _Given] = {}
        seen = set()
        for step in steps:
            log = step.point.log
            questions, ticks = log.questions(), {id(event): tick for tick, event in log.entries}
            for where, answered in log.answers.items():
                question = questions.get(where)
                if question is None or answered.value is None or question.id in seen:
                    continue
                seen.add(question.id)
                if ticks[id(answered)] > place.point.checkpoint.tick:
                    self._left[question.id] = _Given(step.point, question, answered.value)

    def skip(self, reader: ThreadReader, steps: list[RecordedStep]) -> None:
        """Drop an answer for each question that a branch has been past, or is waiting on."""
        asked = {q.id: q for step in steps for _, q in step.point.log.every_question()}
        for question in asked.values():
            if given := next(iter(self._alike(_image(reader, question.value))), None):
                del self._left[given.question.id]

    def _alike(self, asked: Image) -> list[_Given]:
        left = self._left.values()
        return [g for g in left if not differ(_image(self._reader, g.question.value), asked)]

    def answer(self, reader: ThreadReader, point: Point) -> dict[str, Any]:
        """The resume values for the open questions at a replay's checkpoint, by their ids."""
        answers = {}
        for question in point.log.open_questions().values():
            asked = _image(reader, question.value)
            alike = self._alike(asked)
            changes = ((given, self._change(given, reader, point, question)) for given in alike)
            first = next(changes, None)
            if first is None:
                continue
            given, change = (
                first if first[1] is None else next((c for c in changes if c[1] is None), first)
            )
            value = thaw(_image(self._reader, given.answer), self._app.classes, strict=True)
            shown = thaw(asked, self._app.classes)
            self.reports = [report for report in self.reports if report.question_id != question.id]
            self.reports.append(RecordedAnswer(question.id, shown, value, change is None, change))
            if change is None:
                answers[question.id] = value
                del self._left[given.question.id]
        return answers

    def _change(
        self, given: _Given, reader: ThreadReader, point: Point, question: StoredQuestion
    ) -> str | None:
        """What the person who answered did not see, if anything."""
        if not self._is_state_checked:
            return None
        then = self._situation(self._reader, given.point, given.question.id)
        now = self._situation(reader, point, question.id)
        if len(then) != len(now):
            return "the subgraph that asks"
        for (old, old_results), (new, new_results) in zip(then, now, strict=True):
            # A task that runs beside the question may or may not have ended by then.
            for path in old_results.keys() & new_results.keys():
                if differ(old_results[path], new_results[path]):
                    return "the result of a task"
            if changes := diff_images(old, new, fold=True, limit=1):
                return changes[0].path
        return None

    def _situation(
        self, reader: ThreadReader, root: Point, id: str
    ) -> list[tuple[Mapping[str, Image], Mapping[str, Image]]]:
        """For the root graph and each subgraph that asks: its state, and its tasks' results."""
        levels = {}
        for step in with_subgraphs(reader, [RecordedStep(root, None)]):
            checkpoint, log = step.point
            task = next((at[0] for at, asked in log.every_question() if asked.id == id), None)
            if task is not None:
                state = self._app.whole_state(reader, checkpoint)
                if checkpoint.arguments is not None:
                    state["(the tasks' input)"] = _image(reader, checkpoint.arguments)
                returned = (e for _, e in log.entries if isinstance(e, Returned) and e.task == task)
                results = {event.path: _image(reader, event.value) for event in returned}
                levels[checkpoint.namespace] = state, results
        return list(levels.values())


def _image(reader: ThreadReader, stored: Stored) -> Image:
    reader.values.fetch([stored])
    return reader.values.image(stored)
