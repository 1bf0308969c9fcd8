"""When the tasks and calls of a line ran, and what each of its turns cost."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import chain, pairwise

from forkpoint.constants import START
from forkpoint.storage.checkpoint_tuples import created_at
from forkpoint.storage.reader import ThreadReader
from forkpoint.storage.records import task_node, ticks_with_prefix
from forkpoint.storage.task_log import WHOLE_STEP, Called, Failed, Finished
from forkpoint.timeline.places import Place, address
from forkpoint.timeline.queries.search import Line
from forkpoint.timeline.queries.task_activity import shown_tasks
from forkpoint.timeline.replay.recording import (
    RecordedStep,
    is_redone,
    subgraph_steps,
    with_subgraphs,
)
from forkpoint.web.calls import calls_of, source_of

STEPS_PER_PAGE, TURNS_PER_PAGE = 100, 10
_LONGEST_IDLE = 1.0
"""In seconds. A longer time in which nothing ran, as while a question waits, is cut out."""


@dataclass
class TimedSpan:
    """One attempt of a task, or one call."""

    kind: str
    """One of "node", "model", "tool" and "task"."""
    name: str
    depth: int
    place: str
    """The checkpoint that it ran from."""
    status: str
    """A task's status, or a call's source. A call without a result has "failed"."""
    start: float
    """In seconds from the first span, without the waits."""
    seconds: float | None
    """None if it has not ended, or was not timed."""
    tokens: int = 0
    call: int | None = None
    """Its index in /api/calls."""
    waited: float = 0
    """The seconds that are cut out before it."""


@dataclass(frozen=True)
class Waterfall:
    spans: tuple[TimedSpan, ...]
    seconds: float
    more: int
    """How many spans are left out."""


@dataclass(frozen=True)
class TurnTotals:
    """The steps from one input to the next, with their subgraphs."""

    place: str
    time: datetime
    steps: int
    seconds: float
    """The time in which something ran."""
    model_calls: int
    tool_calls: int
    """With @task calls."""
    tokens: int
    """Of the model calls that really ran."""
    tokens_saved: int
    """Of those that were reused."""


def turn_bounds(place: Place, line: Line) -> list[int]:
    """As indexes into the line: the place, the start of each later turn, and the end."""
    first = line.refs.index(place.point.checkpoint.short_id)
    inputs = {number for number, kind in enumerate(line.kinds) if kind.source == "input"}
    starts = (at for at in range(first + 1, len(line.refs)) if line.moves[at] in inputs)
    return [first, *starts, len(line.refs)]


def steps_between(place: Place, line: Line, first: int, stop: int) -> list[RecordedStep]:
    """Without the steps that the line left by a fork, whose tasks ran for another line."""
    reader, namespace = place.reader, place.point.checkpoint.namespace
    refs = line.refs[first : stop + 1]
    low, high = ((ticks_with_prefix(ref) or (0, 0))[0] for ref in (refs[0], refs[-1]))
    wanted, stored = set(refs), chain.from_iterable(reader.pages(namespace, low, high, 256))
    points = reader.with_logs([each for each in stored if each.short_id in wanted])[::-1]
    afters = [*(point.checkpoint for point in points[1:]), None]
    steps = list(map(RecordedStep, points, afters))[: stop - first]
    return [step for step in steps if not is_redone(step)]


def waterfall(place: Place, line: Line, limit: int) -> Waterfall:
    first, stop = turn_bounds(place, line)[:2]
    steps = steps_between(place, line, first, min(stop, first + STEPS_PER_PAGE))
    spans = list(_spans(place.reader, steps, 0))
    origin = reached = min((span.start for span in spans), default=0)
    for span in sorted(spans, key=lambda span: span.start):
        if (idle := span.start - reached) > _LONGEST_IDLE:
            span.waited, origin = idle, origin + idle
        reached = max(reached, span.start + (span.seconds or 0))
        span.start = round(span.start - origin, 6)
    return Waterfall(tuple(spans[:limit]), round(reached - origin, 6), len(spans[limit:]))


def _spans(reader: ThreadReader, steps: Iterable[RecordedStep], depth: int) -> Iterator[TimedSpan]:
    """Their `start` is still in Unix seconds."""
    for step in steps:
        (checkpoint, log), inside = step.point, defaultdict[int, list[list[TimedSpan]]](list)
        place, attempts = (
            address(reader.thread_id, checkpoint),
            defaultdict[int, list[TimedSpan]](list),
        )
        began, nodes = checkpoint.created_at, shown_tasks(checkpoint)
        for _, event in log.entries:
            if isinstance(event, Finished | Failed) and event.task in nodes:
                status = "done" if isinstance(event, Finished) else "failed"
                timing = (began + event.started) / 1e6, event.duration / 1e6 or None
                attempts[event.task].append(
                    TimedSpan("node", nodes[event.task], depth, place, status, *timing)
                )
        calls = calls_of(step.point)
        # In an agent that is used as a tool, the call around the others is in an outer log.
        with_outer = {call.task for call in calls if not call.nested}
        for number, call in enumerate(calls):
            has_result = call.value is not None or call.reenters
            status = source_of(step.point, call) if has_result else "failed"
            timing = (call.started or began) / 1e6, call.duration / 1e6 if call.started else None
            level = depth + 1 + (call.nested and call.task in with_outer)
            span = TimedSpan(
                call.kind, call.name, level, place, status, *timing, call.tokens, number
            )
            inside[call.task].append([span])
        for entered in log.calls():
            ran = (each for each in subgraph_steps(reader, entered) if not is_redone(each))
            inside[entered.task].append(list(_spans(reader, ran, depth + 1)))
        for task, node in nodes.items():
            groups = sorted(filter(None, inside[task]), key=lambda group: group[0].start)
            if not attempts[task] and (groups or task in log.asked):
                status, start = "paused" if task in log.asked else "pending", began / 1e6
                attempts[task].append(TimedSpan("node", node, depth, place, status, start, None))
            if node != START:
                yield from _nested(attempts[task], groups)


def _nested(attempts: list[TimedSpan], groups: list[list[TimedSpan]]) -> Iterator[TimedSpan]:
    """Each attempt, followed by what began before the next one."""
    done = 0
    for attempt, following in pairwise([*attempts, None]):
        assert attempt is not None
        yield attempt
        while done < len(groups) and not (following and groups[done][0].start >= following.start):
            yield from groups[done]
            done += 1


def turn_totals(place: Place, line: Line) -> list[TurnTotals]:
    bounds = turn_bounds(place, line)[: TURNS_PER_PAGE + 1]
    return [_totals(place, line, first, stop) for first, stop in pairwise(bounds)]


def _totals(place: Place, line: Line, first: int, stop: int) -> TurnTotals:
    steps = steps_between(place, line, first, stop)
    calls: list[Called] = []
    times: list[tuple[int, int]] = []
    for step in with_subgraphs(place.reader, steps):
        checkpoint, log = step.point
        for _, event in () if is_redone(step) else log.entries:
            if type(event) is Finished or type(event) is Failed:
                if event.task != WHOLE_STEP and task_node(checkpoint.tasks[event.task]) != START:
                    times.append((checkpoint.created_at + event.started, event.duration))
            elif type(event) is Called:
                calls.append(event)
                times.append((event.started, event.duration))
    busy = reached = 0
    for start, duration in sorted(times):
        busy += max(0, start + duration - max(start, reached))
        reached = max(reached, start + duration)
    models = [call for call in calls if call.kind == "model"]
    return TurnTotals(
        place=f"{place.thread_id}@{line.refs[first]}",
        time=created_at((steps[0].point if steps else place.point).checkpoint),
        steps=line.steps[stop - 1] - line.steps[first],
        seconds=busy / 1e6,
        model_calls=len(models),
        tool_calls=len(calls) - len(models),
        tokens=sum(call.tokens for call in models if not call.reused),
        tokens_saved=sum(call.tokens for call in calls if call.reused and not call.nested),
    )
