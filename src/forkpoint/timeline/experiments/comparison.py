"""Finds the first difference between a turn as it was and as a trial ran it."""

from __future__ import annotations

import re
from collections.abc import Collection, Container, Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from forkpoint.codec import Image
from forkpoint.constants import END, START
from forkpoint.engine.application import Application
from forkpoint.engine.calls.call_key import without_generated
from forkpoint.engine.calls.recorded_calls import ARGUMENTS
from forkpoint.storage.reader import Point, ThreadReader
from forkpoint.storage.records import Checkpoint, Stored, task_node
from forkpoint.storage.task_log import Asked, Called, Entered, Suspended
from forkpoint.timeline import image_view
from forkpoint.timeline.experiments.results import DifferenceKind, TurnDifference, Usage
from forkpoint.timeline.paths import parse_path
from forkpoint.timeline.queries.diff import diff_images, differ
from forkpoint.timeline.replay.recording import RecordedStep, subgraph_steps, with_subgraphs

_ROOM = 200


class _Action(NamedTuple):
    name: str
    value: Image


def usage(reader: ThreadReader, steps: list[RecordedStep]) -> Usage:
    events = (e for step in with_subgraphs(reader, steps) for _, e in step.point.log.entries)
    tokens = sum(e.tokens for e in events if isinstance(e, Called) and _is_counted(e))
    micros = sum(done.duration for step in steps for done in step.point.log.finished.values())
    return Usage(tokens, micros / 1e6)


def _is_counted(called: Called) -> bool:
    """A reused tool stands for the model calls that it once made."""
    return called.kind == "model" or (called.reused and not called.nested)


def path_pattern(paths: Collection[str]) -> re.Pattern[str] | None:
    """Matches these paths and what lies below them. A star stands for any key or index."""
    for path in paths:
        parse_path(path.replace("[*]", "[0]"))
    parts = [re.escape(path).replace(r"\*", r"[^.\[\]]*") for path in paths]
    return re.compile(rf"(?:{'|'.join(parts)})(?:$|[.\[])") if parts else None


class TurnComparison:
    """Both turns are in one thread. With `compares_state`, more than their actions must agree."""

    def __init__(
        self,
        reader: ThreadReader,
        app: Application,
        compares_state: bool,
        ignored: re.Pattern[str] | None,
    ) -> None:
        self._reader, self._app = reader, app
        self._compares_state, self._ignored = compares_state, ignored

    def first_difference(
        self, old: Sequence[RecordedStep], new: Sequence[RecordedStep], prefix: str = ""
    ) -> TurnDifference | None:
        """A task that failed or never ran is left to the caller, which knows how turns ended."""
        last = None
        for before, after in zip(without_forks(old), without_forks(new), strict=False):
            was, now = (_nodes(step.point.checkpoint) for step in (before, after))
            if sorted(was) != sorted(now):
                title = f"{_listed(was) or END} → {_listed(now) or END}"
                return TurnDifference("route", last and prefix + last, title)
            if found := next(self._in_step(before, after, prefix), None):
                return found
            last = _listed(was)
        return None

    def _in_step(
        self, old: RecordedStep, new: RecordedStep, prefix: str
    ) -> Iterator[TurnDifference]:
        orders = (_task_order(step.point.checkpoint) for step in (old, new))
        for a, b in zip(*orders, strict=True):
            node = prefix + task_node(old.point.checkpoint.tasks[a])
            for call, twin in zip(_calls(old.point, a), _calls(new.point, b), strict=False):
                was, now = (subgraph_steps(self._reader, entered) for entered in (call, twin))
                yield from filter(None, [self.first_difference(was, now, f"{node}/")])
            if node != prefix + START and _has_ended(old.point, a) and _has_ended(new.point, b):
                yield from self._in_task(node, old.point, a, new.point, b)
        if self._compares_state and old.after and new.after:
            yield from self._in_state(old, new, prefix)

    def _in_task(
        self, node: str, old: Point, a: int, new: Point, b: int
    ) -> Iterator[TurnDifference]:
        aspects: list[tuple[DifferenceKind, str]] = []
        # On LangGraph's engine, an answer that came with an update is there from a trial's start.
        if not any(written.is_update for written in old.log.written()):
            aspects.append(("interrupt", "no question"))
        if old.log.is_done(a) and new.log.is_done(b):
            aspects.append(("tool_calls", "no tool call"))
            recorded = [e for _, e in old.log.entries if isinstance(e, Called) and e.task == a]
            # Format 1, the saver alone and a redacted export have no arguments to compare.
            if recorded and all(call.request for call in recorded if call.kind == "tool"):
                aspects.append(("call", "no call"))
        for kind, nothing in aspects:
            was = self._actions(kind, old, a, _asked_by_reused_calls(old, a, new, b))
            now = self._actions(kind, new, b)
            names = [_listed([action.name for action in side]) or nothing for side in (was, now)]
            for one, other in zip_longest(was, now):
                if one is None or other is None or one.name != other.name:
                    title = " → ".join(names) if names[0] != names[1] else f"{names[0]}: how often"
                elif differ(one.value, other.value):
                    title = f"{one.name}: other {'text' if kind == 'interrupt' else 'arguments'}"
                else:
                    continue
                yield TurnDifference(kind, node, title, " → ".join(map(_shown, (one, other))))

    def _actions(
        self, kind: DifferenceKind, point: Point, task: int, unasked: Container[str] = ()
    ) -> list[_Action]:
        log = point.log
        if kind == "interrupt":
            asked = (
                q
                for (at, _), q in sorted(log.questions().items())
                if at == task and q.id not in unasked
            )
            return [_Action("question", self._image(question.value)) for question in asked]
        if kind == "call":  # By key, so that a retry counts once and parallel calls have an order.
            events = (e for _, e in log.entries if isinstance(e, Called) and e.task == task)
            calls = [e for e in events if e.kind == "tool" and not e.nested]
            actions = (
                _Action(c.name, self._image((c.request or {}).get(ARGUMENTS))) for c in calls
            )
            unique = {repr(without_generated(list(action))): action for action in actions}
            return [unique[key] for key in sorted(unique)]
        written = (self._image(write[1]) for write in log.finished[task].writes)
        return [] if _calls(point, task) else [a for image in written for a in _tool_calls(image)]

    def _in_state(
        self, old: RecordedStep, new: RecordedStep, prefix: str
    ) -> Iterator[TurnDifference]:
        assert old.after is not None
        assert new.after is not None
        for change in diff_images(self._state(old.after), self._state(new.after), fold=True):
            if self._ignored and self._ignored.match(change.path):
                continue
            key, nodes = parse_path(change.path)[0], []
            for checkpoint, log in (new.point, old.point):
                done = log.finished.values()
                writers = (d.task for d in done if any(write[0] == key for write in d.writes))
                nodes += [task_node(checkpoint.tasks[task]) for task in writers]
            node = next(iter([*nodes, *_nodes(old.point.checkpoint)]))
            detail = f"{change.path}: {change.before!r:.{_ROOM}} → {change.after!r:.{_ROOM}}"
            yield TurnDifference("state", prefix + node, f"another {key}", detail)

    def _state(self, checkpoint: Checkpoint) -> dict[str, Image]:
        reader = self._reader
        return self._app.whole_state(reader, checkpoint)

    def _image(self, stored: Stored | None) -> Image:
        self._reader.values.fetch([stored])
        return stored and self._reader.values.image(stored)


def without_forks(steps: Sequence[RecordedStep]) -> list[RecordedStep]:
    return [step for step in steps if not (step.after and step.after.source == "fork")]


def _nodes(checkpoint: Checkpoint) -> list[str]:
    return list(map(task_node, checkpoint.tasks))


def _task_order(checkpoint: Checkpoint) -> list[int]:
    return sorted(range(len(checkpoint.tasks)), key=_nodes(checkpoint).__getitem__)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(sorted(set(names)))


def _asked_by_reused_calls(old: Point, a: int, new: Point, b: int) -> set[str]:
    """The ids of the interrupts that came from inside a call which the trial did not run."""
    called = (e for _, e in new.log.entries if isinstance(e, Called) and e.task == b)
    reused = {call.key for call in called if call.reused or call.stubbed}
    ids, is_inside = set[str](), False
    for event in (event for _, event in old.log.entries if event.task == a):
        if isinstance(event, Suspended):
            is_inside |= event.key in reused
        elif isinstance(event, Asked) and is_inside:
            ids, is_inside = ids | {question.id for question in event.questions}, False
    return ids


def _calls(point: Point, task: int) -> list[Entered]:
    latest = {call.path: call for call in point.log.calls() if call.task == task}
    return [latest[path] for path in sorted(latest)]


def _has_ended(point: Point, task: int) -> bool:
    log = point.log
    return log.is_done(task) or (task in log.asked and task not in log.failed)


def _tool_calls(written: Image) -> list[_Action]:
    """The tool calls of the last message in a write, in LangChain's shape or in OpenAI's."""
    is_list = image_view.form(written) == "list"
    message = image_view.child(written, -1) if is_list else written
    calls, found = image_view.child(message, "tool_calls"), []
    for call in calls if type(calls) is list else ():
        fields = call.get("function", call) if type(call) is dict else None
        if type(fields) is dict:
            found.append(
                _Action(str(fields.get("name")), fields.get("args", fields.get("arguments")))
            )
    return sorted(found, key=lambda action: (action.name, repr(action.value)))


def _shown(action: _Action | None) -> str:
    return (
        "nothing" if action is None else f"{action.name} {image_view.preview(action.value, _ROOM)}"
    )
