"""Finds the values that a failure depends on, by running its step with parts of a good state."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from heapq import nsmallest
from itertools import islice
from typing import Any

from forkpoint.codec import Image, thaw
from forkpoint.constants import START
from forkpoint.engine.application import Application
from forkpoint.errors import ForkpointError, UnknownPlaceError, UnrecordedCallError
from forkpoint.storage.checkpoint_tuples import created_at
from forkpoint.storage.contract import ThreadQuery, ThreadStore
from forkpoint.storage.reader import Point, ThreadReader
from forkpoint.storage.records import Checkpoint, task_node
from forkpoint.storage.task_log import WHOLE_STEP
from forkpoint.timeline import image_view
from forkpoint.timeline.experiments.results import Cause, Explanation
from forkpoint.timeline.experiments.sandbox import breakdown
from forkpoint.timeline.experiments.state_edits import (
    StateEdit,
    applied,
    edits_between,
    removals,
    smallest,
)
from forkpoint.timeline.experiments.step_trials import INPUT, OutOfTrials, StepTrials, TaskAt
from forkpoint.timeline.image_view import MISSING
from forkpoint.timeline.paths import format_path
from forkpoint.timeline.places import Place, address, lineage
from forkpoint.timeline.queries.blame import Origin, blame
from forkpoint.timeline.replay.recording import root_steps, with_subgraphs

Bad = Callable[[Any], object]

_THREADS_SEARCHED, _STEPS_SEARCHED, _STATES_A_THREAD, _STATES_TRIED = 200, 200, 10, 5
_MOST_EDITS_COUNTED = 5000


def failed_task(place: Place, app: Application, bad: Bad | None) -> tuple[TaskAt, str | None]:
    """The task to explain, and its error."""
    reader, point = place.reader, place.point
    if bad is not None:
        return _first_bad(place, app, bad), None
    failure = breakdown(reader, point)
    if failure and failure.failed.task == WHOLE_STEP and len(failure.point.log.finished) == 1:
        # On LangGraph's engine, a reducer's error is the step's. Only one task gave it anything.
        (task,) = failure.point.log.finished
        failure = failure._replace(failed=failure.failed._replace(task=task))
    if failure is None or failure.is_cancellation or failure.failed.task == WHOLE_STEP:
        stop = f" It stopped on {failure.text}, which no node raised." if failure else ""
        raise UnknownPlaceError(
            f"No node failed at {address(place.thread_id, point.checkpoint)}.{stop} Name a failed "
            "step, or say what is wrong with a state with bad= (--bad module:function)."
        )
    return TaskAt(reader, failure.point, failure.failed.task), failure.text


def _images(reader: ThreadReader, checkpoint: Checkpoint, app: Application) -> dict[str, Image]:
    return app.whole_state(reader, checkpoint)


def _first_bad(place: Place, app: Application, bad: Bad) -> TaskAt:
    """The step after which the line's state is bad up to its end, unless a step is named."""
    reader, culprit = place.reader, None if place.is_tip else place.point.checkpoint
    line = lineage(reader, "", place.tip)
    after = next(line)
    for checkpoint in line if culprit is None else ():
        if not _is_bad(bad, reader, after, app):
            break
        culprit, after = checkpoint, checkpoint
    if culprit is None or culprit.nesting or set(map(task_node, culprit.tasks)) <= {START}:
        raise UnknownPlaceError(
            f"No node of thread {place.thread_id!r} made its state bad: it is not bad at its end, "
            "or an input or an edit made it so. Name a step of the root graph."
        )
    point = reader.linked("", culprit.tick)
    return TaskAt(reader, point, _bad_writer(place, point, app, bad))


def _bad_writer(place: Place, point: Point, app: Application, bad: Bad) -> int:
    """The task of a step without whose keys the next state is not bad."""
    reader, checkpoint = place.reader, point.checkpoint
    after = next((c for c in lineage(reader, "", place.tip) if c.parent == checkpoint.tick), None)
    if after is None or len(checkpoint.tasks) == 1:
        return 0
    old, new = (_images(reader, one, app) for one in (checkpoint, after))
    for task, finished in sorted(point.log.finished.items()):
        keys = {write[0] for write in finished.writes}
        undone = {k: v for k, v in new.items() if k not in keys} | {
            k: old[k] for k in keys & old.keys()
        }
        if not _is_bad(bad, reader, after, app, undone):
            return task
    return 0


def _is_bad(
    bad: Bad,
    reader: ThreadReader,
    checkpoint: Checkpoint,
    app: Application,
    images: dict[str, Image] | None = None,
) -> bool:
    """`images` stand in for the checkpoint's state."""
    values = thaw(_images(reader, checkpoint, app) if images is None else images, app.classes)
    keys = reader.shape(checkpoint)["keys"]
    with suppress(LookupError):  # An early state lacks the key that the predicate looks at.
        return bool(bad(values.get(keys) if isinstance(keys, str) else values))
    return False


class Investigation:
    def __init__(
        self,
        source: ThreadStore,
        task: TaskAt,
        error: str | None,
        app: Application,
        trials: StepTrials,
        bad: Bad | None,
    ) -> None:
        self._source, self._task, self._app, self._trials, self._bad = (
            source,
            task,
            app,
            trials,
            bad,
        )
        place = address(task.reader.thread_id, task.point.checkpoint)
        self._found = Explanation(place, task.name[1], error, "unresolved", "")

    def explain(self, good: Place | None) -> Explanation:
        try:
            found = self._explain(good)
        except OutOfTrials:
            note = f"{self._trials.most} trials were not enough. Raise max_trials."
            found = replace(self._found, note=note)
        return replace(found, trials=self._trials.count)

    def _explain(self, good: Place | None) -> Explanation:
        trials, inputs, node = self._trials, self._trials.inputs, self._found.node
        first = trials.run(inputs)
        if isinstance(first.obstacle, UnrecordedCallError):  # Its branch is gone with the copy.
            first.obstacle.args = (str(first.obstacle).partition(" The steps before it")[0],)
        if first.obstacle is not None:
            raise first.obstacle
        if first.status == "passes":
            note = (
                f"{node!r} passes now with the very same state. Its code has changed, the cause is "
                "outside the state, or it is not deterministic."
            )
            return replace(self._found, conclusion="not_repeated", note=note)
        if trials.run(inputs) != first:
            note = f"{node!r} is not deterministic: two runs with the same state ended differently."
            return replace(self._found, conclusion="not_repeated", note=note)
        self._found = replace(self._found, error=first.error)  # The code may have changed since.
        own_calls, candidates, obstacle = trials.calls, self._good_states(good), None
        for twin in candidates:
            edits = list(edits_between(inputs, twin.inputs(self._app)))
            trials.calls = [*own_calls, *twin.calls()]
            where = address(twin.reader.thread_id, twin.point.checkpoint)
            self._found = replace(self._found, good=where, differences=len(edits))
            result = trials.run(applied(inputs, edits)) if edits else first
            if result.status == "passes":
                return self._narrowed(edits)
            obstacle = obstacle or result.obstacle
        if obstacle is not None:
            return replace(self._found, note=f"The good state could not be tried. {obstacle}")
        if candidates:
            note = f"{node!r} fails with a state that it once passed, so the cause is elsewhere."
            return replace(self._found, conclusion="outside_state", note=note)
        return self._shrunk(first.error)

    def _narrowed(self, edits: list[StateEdit]) -> Explanation:
        trials, unresolved = self._trials, 0

        def passes(chosen: Sequence[StateEdit]) -> bool:
            nonlocal unresolved
            status = trials.run(applied(trials.inputs, chosen)).status
            unresolved += status == "unresolved"
            return status == "passes"

        needed = smallest(edits, passes)
        node = self._found.node
        note = f"{node!r} passes with {len(needed)} of {len(edits)} differences taken over."
        if unresolved:
            note += f" {unresolved} trials could not finish offline, so fewer may be enough."
        mended = applied(trials.inputs, needed)
        causes = tuple(self._cause(edit, mended) for edit in needed)
        found = replace(self._found, conclusion="causes", note=note, causes=causes)
        keys = {edit.path[0] for edit in needed}  # Whole keys, since a path cannot add or remove.
        if INPUT in keys or not keys <= mended.keys():
            return found
        values = {format_path((key,)): thaw(mended[key], self._app.classes) for key in keys}
        return replace(found, edits=values)

    def _shrunk(self, error: str | None) -> Explanation:
        """Level by level, take away whatever the failure does not need."""
        trials, removed = self._trials, list[StateEdit]()
        level, needed = removals(trials.inputs), list[StateEdit]()
        while level:

            def still_fails(kept: Sequence[StateEdit], parts: Sequence[StateEdit] = level) -> bool:
                ids = set(map(id, kept))
                gone = [*removed, *(part for part in parts if id(part) not in ids)]
                return trials.run(applied(trials.inputs, gone))[:2] == ("fails", error)

            kept = [] if still_fails([]) else smallest(level, still_fails)
            removed.extend(part for part in level if not any(part is one for one in kept))
            inside = {part.path: removals(part.old, part.address, part.path) for part in kept}
            needed = [p for p in needed if not any(one.path[:-1] == p.path for one in kept)] + kept
            level = [part for parts in inside.values() for part in parts]
        note = f"No state was found in which {self._found.node!r} passed."
        if not needed:
            note += " It fails alike with an empty state."
        causes = tuple(self._cause(edit, None) for edit in needed)
        return replace(self._found, conclusion="shrunk", note=note, causes=causes)

    def _cause(self, edit: StateEdit, mended: Image) -> Cause:
        old, new = edit.old, edit.new
        if isinstance(edit.address[-1], slice):
            old, new = (image_view.descend(one, edit.path) for one in (self._trials.inputs, mended))
        is_there = old is not MISSING or len(edit.path) == 1
        return Cause(
            format_path(edit.path),
            None if old is MISSING else thaw(old, self._app.classes),
            None if new is MISSING else thaw(new, self._app.classes),
            self._origin(edit),
            edit.path[0] != INPUT and new is not MISSING and is_there,
        )

    def _origin(self, edit: StateEdit) -> Origin | None:
        reader, point, _ = self._task
        checkpoint = point.checkpoint
        if edit.path[0] == INPUT:  # The step before sent it.
            node = checkpoint.last[0] if len(checkpoint.last) == 1 else None
            return Origin("node", self._found.place, checkpoint.step, created_at(checkpoint), node)
        path = edit.path[:-1] if edit.old is MISSING else edit.path
        with suppress(UnknownPlaceError):
            subject = blame(Place(reader, point, None, reader.root.head), path, 0, 0).subject
            return subject.origin if subject else None
        return None

    def _good_states(self, good: Place | None) -> list[TaskAt]:
        """The most similar first."""
        if good is not None:
            found = [*self._passed_at(good.reader, good.point)]
            found = found or [*self._passed_on(good.reader, good.tip)]
            if not found:
                raise UnknownPlaceError(
                    f"Node {self._found.node!r} did not succeed at the good place, or on its line."
                )
        inputs = self._trials.inputs

        def distance(twin: TaskAt) -> int:
            edits = edits_between(inputs, twin.inputs(self._app))
            return sum(1 for _ in islice(edits, _MOST_EDITS_COUNTED))

        return nsmallest(_STATES_TRIED, found if good else self._searched(), key=distance)

    def _searched(self) -> Iterator[TaskAt]:
        rows = self._source.threads(ThreadQuery(limit=_THREADS_SEARCHED))
        for name in dict.fromkeys([self._task.reader.thread_id, *(row.thread_id for row in rows)]):
            with suppress(ForkpointError):  # One damaged thread must not end the search.
                reader = ThreadReader(self._source, name)
                found = list(islice(self._passed_on(reader, reader.root.head), _STATES_A_THREAD))
                yield from [twin for twin in found if twin.inputs(self._app) is not None]

    def _passed_on(self, reader: ThreadReader, tip: int) -> Iterator[TaskAt]:
        recent = list(islice(lineage(reader, "", tip), _STEPS_SEARCHED))
        for step in reversed(root_steps(reader, recent[-1].tick, tip) if recent else []):
            for point, after in with_subgraphs(reader, [step]) if self._task.name[0] else [step]:
                is_bad = self._bad and (
                    after is None or _is_bad(self._bad, reader, after, self._app)
                )
                yield from () if is_bad else self._passed_at(reader, point)

    def _passed_at(self, reader: ThreadReader, point: Point) -> Iterator[TaskAt]:
        for index, finished in point.log.finished.items():
            twin = TaskAt(reader, point, index)
            if point.log.is_done(index) and not finished.handler and twin.name == self._task.name:
                yield twin
