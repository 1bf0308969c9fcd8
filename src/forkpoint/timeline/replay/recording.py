"""What a line of history did after a place: its steps, its recorded calls and its answers."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby, takewhile
from typing import NamedTuple

from forkpoint.codec import Image, pack
from forkpoint.engine.calls.call_key import without_generated
from forkpoint.engine.calls.recorded_calls import Recorded
from forkpoint.storage.fork_writer import ancestry
from forkpoint.storage.reader import Point, ThreadReader
from forkpoint.storage.records import Checkpoint, task_node
from forkpoint.storage.task_log import Asked, Called, Log
from forkpoint.timeline.places import Place, lineage


class RecordedStep(NamedTuple):
    point: Point
    after: Checkpoint | None
    """The next checkpoint on the line."""

    @property
    def is_superseded(self) -> bool:
        """Whether the line went on by a fork or an update, and not by finishing this step."""
        return self.after is not None and self.after.source != "loop"


def root_steps(reader: ThreadReader, first: int, tip: int) -> list[RecordedStep]:
    """The root graph's steps from tick `first` to `tip`, oldest first."""
    return _steps(reader, list(takewhile(lambda c: c.tick >= first, lineage(reader, "", tip))))


def steps_after(place: Place) -> list[RecordedStep]:
    return root_steps(
        place.reader, ancestry(place.reader, place.point)[0].checkpoint.tick, place.tip
    )


def _steps(reader: ThreadReader, line: list[Checkpoint]) -> list[RecordedStep]:
    afters = [None, *line]
    return [RecordedStep(*pair) for pair in zip(reader.with_logs(line), afters, strict=False)][::-1]


def with_subgraphs(
    reader: ThreadReader, steps: list[RecordedStep], seen: set[int] | None = None
) -> Iterator[RecordedStep]:
    """Each step, followed by the steps of the subgraphs that it called."""
    seen = set() if seen is None else seen
    for step in steps:
        if step.point.checkpoint.tick in seen:
            continue
        seen.add(step.point.checkpoint.tick)
        yield step
        for call in step.point.log.calls():
            line, last = [], reader.position(call)
            for checkpoint in lineage(reader, call.namespace, last.checkpoint.tick) if last else ():
                line.append(checkpoint)
                if checkpoint.source == "input" or checkpoint.tick == call.start:
                    break
            yield from with_subgraphs(reader, _steps(reader, line), seen)


def recorded_calls(place: Place, steps: list[RecordedStep]) -> list[Recorded]:
    """The calls that led to the line's end come first, and those of abandoned attempts last."""
    reader, ranked = place.reader, []
    for step in with_subgraphs(reader, steps):
        checkpoint, log = step.point
        for tick, called, abandoned in _calls(log):
            spare = abandoned or step.is_superseded or tick < place.point.checkpoint.tick
            ranked.append(
                (
                    spare or called.value is None,
                    tick,
                    task_node(checkpoint.tasks[called.task]),
                    called,
                )
            )
    ranked.sort(key=lambda entry: entry[:2])
    reader.values.fetch([called.value for *_, called in ranked])
    return [
        Recorded(node, called, None if called.value is None else reader.values.image(called.value))
        for *_, node, called in ranked
    ]


def _calls(log: Log) -> Iterator[tuple[int, Called, bool]]:
    """An attempt that failed is abandoned. One that paused is not: a replay pauses there too."""
    entries = [(tick, e) for tick, e in log.entries if isinstance(e, Called | Asked)]
    for _, group in groupby(
        sorted(entries, key=lambda entry: entry[1].task), lambda entry: entry[1].task
    ):
        own = list(group)
        counted, latest = set(), None
        for _, event in own:
            if isinstance(event, Called):
                latest = event.execution
            else:
                counted.add(latest)
        for tick, event in own:
            if isinstance(event, Called):
                # A finished @task is not made again, so it counts whichever attempt made it.
                yield (
                    tick,
                    event,
                    event.kind != "task" and event.execution not in {latest, *counted},
                )


def question_key(question: Image) -> bytes:
    return pack(without_generated(question))


def recorded_answers(place: Place, steps: list[RecordedStep]) -> dict[bytes, list[Image]]:
    """The answers that each question got, in order."""
    reader, seen = place.reader, set()
    answers: dict[bytes, list[Image]] = {}
    for step in steps:
        log = step.point.log
        questions, ticks = log.questions(), {id(event): tick for tick, event in log.entries}
        for where, answered in log.answers.items():
            question = questions.get(where)
            if question is None or answered.value is None or question.id in seen:
                continue
            seen.add(question.id)
            if ticks[id(answered)] > place.point.checkpoint.tick:
                reader.values.fetch([question.value, answered.value])
                key = question_key(reader.values.image(question.value))
                answers.setdefault(key, []).append(reader.values.image(answered.value))
    return answers
