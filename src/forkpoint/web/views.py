"""The queries of the page: checkpoints with what led to them, and comparisons."""

from __future__ import annotations

from dataclasses import fields
from typing import Any, cast

from forkpoint.codec import Image, equal
from forkpoint.compat import cached_property
from forkpoint.storage.encrypted_store import keys_of
from forkpoint.storage.reader import StateImages, ThreadReader, despite_pruning
from forkpoint.storage.records import task_node
from forkpoint.storage.state_cache import StateCache
from forkpoint.timeline import (
    BranchSummary,
    CheckpointView,
    StepPair,
    TaskRun,
    image_view,
    to_json,
)
from forkpoint.timeline.image_view import CHILDREN_PER_PAGE
from forkpoint.timeline.paths import Path, parse_path
from forkpoint.timeline.places import Place, address, lineage, within
from forkpoint.timeline.queries import delta_writes, log, task_activity
from forkpoint.timeline.queries.diff import diff_images
from forkpoint.timeline.queries.divergence import STEPS_BEFORE, Divergence, divergence
from forkpoint.timeline.queries.search import Browser, around, parent_of
from forkpoint.timeline.queries.show import Contents
from forkpoint.timeline.queries.trials import with_activity
from forkpoint.timeline.queries.versions import ThreadVersion, Upheaval
from forkpoint.timeline.replay import branches, recording
from forkpoint.timeline.replay.replayer import RunResult
from forkpoint.timeline.replay.settings import ReplaySettings, run_context
from forkpoint.timeline.results import Section
from forkpoint.timeline.tracebacks import chain, own_frames
from forkpoint.web import schemas as doc
from forkpoint.web.schemas import Difference
from forkpoint.web.values import change_text, difference, editable, tree

_MOST_CHANGES = 300


class Reader(Browser):
    """The queries of the page. Each resolves its place once, which can read a long history."""

    @cached_property
    def _shown(self) -> StateCache:
        """The states sent most recently, whose values the page is likely to open next."""
        return StateCache()

    def snapshot(self, place: str) -> doc.Snapshot:
        found = self._resolve(place)
        checkpoint, contents = found.point.checkpoint, Contents(found)
        view, parent, state = contents.view(True), parent_of(found), contents.section("state")
        images = StateImages(found.reader.manifest(checkpoint), state)
        self._shown.put(found.thread_id, checkpoint, images)
        ran, differences = None, doc.Differences()
        if parent is not None:
            earlier = Contents(parent)
            differences = _differences(parent, found, earlier.section("state"), state)
            if task_activity.follows_step(checkpoint, parent.point.checkpoint):
                ran = _work(earlier, earlier.view(True))
        return doc.Snapshot(
            *(view.thread_id, view.place, view.namespace, view.parent, around(found)),
            *(view.branch, view.step, view.source, view.author, view.time),
            *(_nodes(found, parent), view.next, view.error),
            frames=tuple(own_frames(chain(view.error.traceback)[-1])) if view.error else (),
            state=tree(state, ()),
            differences=differences,
            ran=ran,
            pending=_work(contents, view),
            questions=tuple(map(_asked, enumerate(contents.section("questions")))),
            shape=self.shape(place),
            may_be_running=view.may_be_running,
            writes=tree(contents.section("writes"), ()) if view.delta_keys else None,
        )

    def statuses(self, thread: str) -> tuple[BranchSummary, ...]:
        """The branches without their activity, which is too slow to read every second."""
        return tuple(log.branches(self._resolve(thread).reader))

    def locate(self, place: str) -> Place:
        return self._resolve(place)

    def has_thread(self, thread_id: str) -> bool:
        return bool(ThreadReader(self._store(), thread_id).root.head)

    @property
    def is_encrypted(self) -> bool:
        return keys_of(self.saver.store) is not None

    def chat_input(self, place: str, key: str, text: str) -> dict[str, Any]:
        """The input that adds a user's message to the conversation under a state key."""
        reader, (checkpoint, _), *_ = self._resolve(place)
        keys = reader.shape(checkpoint)["keys"]
        if isinstance(keys, str) or key not in keys:
            raise ValueError(f"The state has no key {key!r} for a message. Send JSON instead.")
        if self._application().has_reducer(reader, checkpoint, key) is False:
            raise ValueError(
                f"{key!r} has no reducer, so a message would replace the conversation. "
                "Send all of it as JSON."
            )
        return {key: [{"role": "user", "content": text}]}

    def send(self, place: str, given: Any, assume_stopped: bool, **settings: Any) -> RunResult:
        """Give a branch new input, with the config and the context of its last run."""
        replayer = self._resume(place, cast(ReplaySettings, settings), assume_stopped)
        replayer.input = given
        return replayer.run()

    def ping(self) -> None:
        self._store().thread("ping")

    def standing(
        self, thread_id: str, since: str | None
    ) -> tuple[tuple[BranchSummary, ...], str, Upheaval | None]:
        """A thread's branches and version, and what has overtaken an earlier version."""

        def read() -> tuple[tuple[BranchSummary, ...], str, Upheaval | None]:
            reader = self._resolve(within(thread_id, thread_id)).reader
            named, version = tuple(log.branches(reader)), ThreadVersion.of(reader, self.file)
            upheaval = ThreadVersion.parse(since).upheaval(reader, self.file) if since else None
            return named, str(version), upheaval

        return despite_pruning(read)

    def progress(self, place: str) -> tuple[int, int, set[str]]:
        """How far the line through a place has come, and the place's open questions."""
        found = self._resolve(place)
        log = found.point.log
        return found.tip, log.last_tick, {question.id for question in log.open_questions().values()}

    def ahead(self, place: str, resumes: bool) -> tuple[int, tuple[str, ...]]:
        """The later inputs that a trial could repeat, and the nodes whose answers it could."""
        found = self._resolve(place)
        if (start := branches.origin(found) if resumes else found) is None:
            return 0, ()
        steps, first = recording.steps_after(start), start.point.checkpoint.tick
        own = recording.root_steps(found.reader, first + 1, found.tip) if resumes else []
        asked = {
            question.id: task_node(point.checkpoint.tasks[task])
            for point, _ in steps
            for (task, path), question in point.log.every_question()
            if (task, path) in point.log.answers
        }
        turns = recording.later_turns(steps)[len(recording.later_turns(own)) :]
        return len(turns), tuple(asked.values())

    def context_problem(self, place: str, given: Any) -> str | None:
        """What a run would lack. A thread of format 1 does not say whether it had a context."""
        context = run_context(self._resolve(place), given, self._classes())
        if context.problem:
            return context.problem.replace(
                "context= (--context)", "the context here, or forkpoint ui --context"
            )
        if context.value is None and getattr(self.app, "context_schema", None):
            return (
                "The graph has a context_schema, and no context is stored here, so nodes get None. "
                "Give one here, or with forkpoint ui --context."
            )
        return None

    def held(self, place: str) -> list[doc.HeldWrite]:
        return [
            doc.HeldWrite(
                *(write.node, write.operation, write.namespace, write.key),
                preview="" if write.value is None else change_text(to_json(write.value)),
            )
            for write in self.held_writes(place)
        ]

    def branch(self, place: str) -> BranchSummary:
        found = self._resolve(place)
        named = log.branches(found.reader)
        summary = next((each for each in named if each.name == found.branch), named[0])
        return with_activity(found.reader, summary)

    def line_of(self, place: str) -> tuple[str, bool]:
        """A place's thread, and whether it is on a branch that is not checked out."""
        found = self._resolve(place)
        return found.thread_id, found.branch not in (None, found.reader.root.checked_out)

    def stored(self, place: str, section: Section, path: str) -> tuple[Image, Path]:
        found = self._resolve(place)
        shown = section == "state" and self._shown.get(found.thread_id, found.point.checkpoint)
        root = shown.images if shown else Contents(found).section(section)
        steps, image = image_view.require(root, parse_path(path) if path else (), place)
        return image, steps

    def editable(self, place: str, path: str) -> doc.Editable:
        return editable(self.stored(place, "state", "")[0], self.stored(place, "state", path)[1])

    def compare(self, a: str, b: str) -> doc.Comparison:
        left, right = self._resolve(a), self._resolve(b)
        if left.thread_id == right.thread_id:
            right = right._replace(reader=left.reader)
        parting = None
        if apart := divergence(left, right, True):
            parting = _parting(apart, left, right)
        differences = _differences(
            left, right, *(Contents(side).section("state") for side in (left, right))
        )
        return doc.Comparison(_side(left), _side(right), differences, parting)


def _parting(apart: Divergence, left: Place, right: Place) -> doc.Parting:
    changes, places = tuple[Difference, ...](), list[str | None]()
    if apart.first:
        # A side without a step of its own there is as its last agreed step left it.
        agreed = apart.steps[: min(apart.agreed, STEPS_BEFORE)]
        last = agreed[-1] if agreed else StepPair(None, None)
        steps = (apart.first.a or last.a, apart.first.b or last.b)
        places = [step.place if step else apart.base for step in steps]
        old, new = (_state(side, at) for side, at in zip((left, right), places, strict=True))
        changes = tuple(difference(change, old, new) for change in apart.changes[:_MOST_CHANGES])
    return doc.Parting(
        apart.base, apart.first, apart.reason, changes, apart.steps, apart.truncated, *places
    )


def _state(side: Place, place: str | None) -> dict[str, Image]:
    """The state at another checkpoint of a side's line."""
    here = side.point.checkpoint
    line = lineage(side.reader, here.namespace, here.tick) if place else ()
    found = next((each for each in line if address(side.thread_id, each) == place), None)
    return side.reader.state(found).images if found else {}


def _nodes(found: Place, parent: Place | None) -> tuple[str, ...]:
    return task_activity.step_of(
        "", found.point.checkpoint, parent and parent.point.checkpoint
    ).nodes


def _differences(
    left: Place, right: Place, old: dict[str, Image], new: dict[str, Image]
) -> doc.Differences:
    a, b = left.point.checkpoint, right.point.checkpoint
    old, new = delta_writes.comparable((a, old), (b, new))
    found = diff_images(old, new, fold=True, limit=_MOST_CHANGES + 1)
    more = len(found) > _MOST_CHANGES
    if more:
        keys = [k for k in new | old if k not in old or k not in new or not equal(old[k], new[k])]
    else:
        keys = [str(parse_path(change.path)[0]) for change in found]
    changes, absent = [difference(c, old, new) for c in found], delta_writes.absent_keys(a, b)
    for is_right, writes in enumerate(delta_writes.apart(left, right, absent)):
        for write in writes[: _MOST_CHANGES + 1]:
            by = delta_writes.writer(write.node, write.is_whole)
            path, text = f"{write.key} (step {write.step}, {by})", _write_text(write.value)
            sides = (None, text) if is_right else (text, None)
            changes.append(Difference("added" if is_right else "removed", path, None, *sides))
            keys.append(write.key)
    return doc.Differences(
        tuple(changes[:_MOST_CHANGES]),
        tuple(dict.fromkeys(keys)),
        len(changes) > _MOST_CHANGES,
        delta_writes.why_absent(absent) if absent else None,
        *(address(side.thread_id, side.point.checkpoint) for side in (left, right)),
    )


def _write_text(value: Any) -> str:
    items = value if type(value) is list and value else [value]
    left = len(items) - CHILDREN_PER_PAGE
    return "\n".join(
        [*map(change_text, items[:CHILDREN_PER_PAGE]), *[f"… {left:,} more"] * (left > 0)]
    )


def _work(contents: Contents, view: CheckpointView) -> doc.Work:
    tasks = (TaskRun(**{f.name: getattr(t, f.name) for f in fields(TaskRun)}) for t in view.tasks)
    calls = (
        doc.CallView(
            *(at, call.node, call.kind, call.name, call.tokens, call.reused, call.has_result),
            *(bool(call.request), call.stubbed, call.seconds, call.cached),
        )
        for at, call in enumerate(view.calls)
    )
    arguments = (
        image_view.preview(image["argument"], 200) if task.sent else None
        for task, image in zip(view.tasks, contents.section("tasks"), strict=True)
    )
    return doc.Work(view.place, tuple(tasks), tuple(calls), tuple(arguments), len(view.store))


def _asked(numbered: tuple[int, Image]) -> doc.QuestionView:
    at, question = numbered
    value, answer, schema = (
        tree(question[key], (at, key)) for key in ("value", "answer", "schema")
    )
    expected = None if question["schema"] is None else schema
    return doc.QuestionView(
        question["id"], question["node"], question["open"], value, answer, expected
    )


def _side(found: Place) -> doc.Side:
    view = Contents(found).view(True)
    nodes = _nodes(found, parent_of(found))
    ends = {
        each.name: each.status for each in log.branches(found.reader) if each.place == view.place
    }
    own = "failed" if view.error else "paused" if view.questions else None if view.next else "done"
    status = ends.get(view.branch, own)
    return doc.Side(view.place, view.step, nodes, view.next, view.branch, view.error, status)
