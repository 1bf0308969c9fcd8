"""What a line of history did after a place: its steps, its recorded calls and its turns."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import groupby, takewhile
from typing import Any, NamedTuple, TypeVar

from forkpoint.codec import Classes, Image, thaw
from forkpoint.engine.calls.tape import Recorded
from forkpoint.engine.channels import ROOT
from forkpoint.engine.recorder.state_tracker import read_writes
from forkpoint.storage.fork_writer import ancestry
from forkpoint.storage.reader import Point, ThreadReader
from forkpoint.storage.records import Checkpoint, task_node
from forkpoint.storage.task_log import Accessed, Asked, Called, Entered, Finished, Log, Returned
from forkpoint.store.recorded_line import LoggedAccess
from forkpoint.timeline.places import Place, lineage

E = TypeVar("E", Called, Accessed)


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
            yield from with_subgraphs(reader, subgraph_steps(reader, call), seen)


def subgraph_steps(reader: ThreadReader, call: Entered) -> list[RecordedStep]:
    line, last = [], reader.position(call)
    for checkpoint in lineage(reader, call.namespace, last.checkpoint.tick) if last else ():
        line.append(checkpoint)
        if checkpoint.source == "input" or checkpoint.tick == call.start:
            break
    return _steps(reader, line)


def recorded_calls(place: Place, steps: list[RecordedStep]) -> list[Recorded]:
    """The calls that led to the line's end come first, and those of abandoned attempts last."""
    reader, ranked = place.reader, []
    for step in with_subgraphs(reader, steps):
        checkpoint, log = step.point
        for tick, called, abandoned in _by_attempt(log, Called):
            spare = abandoned or step.is_superseded or tick < place.point.checkpoint.tick
            is_void = called.value is None and not called.reenters
            if not called.stubbed:  # A stub's answer is not what the call would give.
                node = task_node(checkpoint.tasks[called.task])
                ranked.append((spare or is_void, tick, called.started, node, called))
    ranked.sort(key=lambda entry: entry[:3])
    reader.values.fetch([called.value for *_, called in ranked])
    return [
        Recorded(
            node,
            called,
            None if called.value is None else reader.values.image(called.value),
            partial(read_request, reader, called),
        )
        for *_, node, called in ranked
    ]


def cache_hits(reader: ThreadReader, steps: list[RecordedStep]) -> set[str]:
    """The nodes whose result, or that of one of their @task calls, came from the node cache."""
    return {
        task_node(step.point.checkpoint.tasks[event.task])
        for step in with_subgraphs(reader, steps)
        for _, event in step.point.log.entries
        if isinstance(event, Finished | Returned) and event.cached
    }


def store_accesses(
    reader: ThreadReader, steps: list[RecordedStep]
) -> list[tuple[int, LoggedAccess]]:
    """The steps' store reads and writes in the order made, each with its log record's tick."""
    seen = set[int]()
    found = [
        entry
        for outer in steps
        for step in with_subgraphs(reader, [outer], seen)
        for entry in _accesses(step, outer.point.checkpoint.tick)
    ]
    return _with_images(reader, found)


def settled_reads(reader: ThreadReader, steps: list[RecordedStep]) -> list[LoggedAccess]:
    """The reads of the store by tasks that finished or paused. Any other task starts afresh."""
    settled = {
        (checkpoint.tick, task)
        for (checkpoint, log), _ in with_subgraphs(reader, steps)
        for task in (*log.finished, *log.asked)
    }
    return [
        read
        for _, read in store_accesses(reader, steps)
        if (read.checkpoint, read.accessed.task) in settled
        and not (read.accessed.is_write or read.is_abandoned)
    ]


def store_writes(reader: ThreadReader, steps: list[RecordedStep]) -> list[tuple[int, LoggedAccess]]:
    """As `store_accesses`, but only writes, and not those that a fork left behind."""
    return _with_images(reader, list(_writes_in_effect(reader, steps, None, set())))


def _writes_in_effect(
    reader: ThreadReader, steps: list[RecordedStep], root_tick: int | None, seen: set[int]
) -> Iterator[tuple[int, LoggedAccess]]:
    for step in reversed(steps):
        if not is_redone(step):
            ran = step.point  # The steps before it that were redone are its forks' origins.
        if step.point.checkpoint.tick in seen:
            continue
        seen.add(step.point.checkpoint.tick)
        tick = root_tick or ran.checkpoint.tick
        for entry in _accesses(step, tick):
            if (made := entry[1].accessed).is_write and (ran is step.point or _keeps(ran, made)):
                yield entry
        for call in ran.log.calls() if ran is step.point else ():
            # A fork enters a subgraph midway, and the subgraph's earlier steps stand.
            is_fork = ran.checkpoint.source in ("fork", "update")
            inner = subgraph_steps(reader, call._replace(start=0) if is_fork else call)
            yield from _writes_in_effect(reader, inner, tick, seen)


def _keeps(fork: Point, write: Accessed) -> bool:
    """Whether a fork took over the result of the task or the @task call that made a write."""
    copied = (event for tick, event in fork.log.entries if tick == fork.checkpoint.tick + 1)
    return any(
        isinstance(event, Finished)
        or (isinstance(event, Returned) and f"{write.path}/".startswith(f"{event.path}/"))
        for event in copied
        if event.task == write.task
    )


def _accesses(step: RecordedStep, root_tick: int) -> Iterator[tuple[int, LoggedAccess]]:
    checkpoint, log = step.point
    for tick, event, abandoned in _by_attempt(log, Accessed):
        where = task_node(checkpoint.tasks[event.task]), root_tick, checkpoint.namespace
        is_abandoned = abandoned or step.is_superseded
        yield tick, LoggedAccess(event, None, *where, checkpoint.tick, is_abandoned)


def _with_images(
    reader: ThreadReader, found: list[tuple[int, LoggedAccess]]
) -> list[tuple[int, LoggedAccess]]:
    found.sort(key=lambda entry: (entry[1].step, entry[1].accessed.started))
    reader.values.fetch([access.accessed.value for _, access in found])
    return [(t, a._replace(image=reader.values.image(a.accessed.value))) for t, a in found]


def is_redone(step: RecordedStep) -> bool:
    """Whether the line leaves it by a fork, whose tasks run afresh."""
    after = step.after
    is_edited_fork = (
        after and after.source == "update" and after.branch != step.point.checkpoint.branch
    )
    return bool(after and (after.source == "fork" or (is_edited_fork and after.branch)))


def read_request(reader: ThreadReader, called: Called) -> dict[str, Image] | None:
    if called.request is None:
        return None
    reader.values.fetch(called.request.values())
    return {part: reader.values.image(stored) for part, stored in called.request.items()}


def _by_attempt(log: Log, kind: type[E]) -> Iterator[tuple[int, E, bool]]:
    """An attempt that failed is abandoned. One that paused is not: a replay pauses there too."""
    entries = [(tick, e) for tick, e in log.entries if isinstance(e, Called | Accessed | Asked)]
    for _, group in groupby(
        sorted(entries, key=lambda entry: entry[1].task), lambda entry: entry[1].task
    ):
        own = list(group)
        counted: set[int | None] = set()
        latest = None
        for _, event in own:
            if isinstance(event, Asked):
                counted.add(latest)
            else:
                latest = event.execution
        for tick, event in own:
            if isinstance(event, kind):
                # A finished @task is not made again, so it counts whichever attempt made it.
                is_task = isinstance(event, Called) and event.kind == "task"
                yield tick, event, not is_task and event.execution not in {latest, *counted}


class Turn(NamedTuple):
    """A later input on a line."""

    checkpoint: Checkpoint
    interrupts_last: bool
    """Whether it came while the turn before it was unfinished."""


def later_turns(steps: list[RecordedStep]) -> list[Turn]:
    return [
        Turn(step.after, bool(step.point.checkpoint.tasks))
        for step in steps
        if step.after is not None and step.after.source == "input"
    ]


def turn_input(reader: ThreadReader, checkpoint: Checkpoint, classes: Classes) -> Any:
    """What was given to `invoke`."""
    reader.values.fetch([checkpoint.arguments, *(write[1] for write in checkpoint.input or ())])
    if checkpoint.input is None:  # An entrypoint's.
        return thaw(reader.arguments(checkpoint, 1)[0], classes, strict=True)
    values = dict(
        read_writes(checkpoint.input, lambda v: thaw(reader.values.image(v), classes, strict=True))
    )
    return values.get(ROOT, values)
