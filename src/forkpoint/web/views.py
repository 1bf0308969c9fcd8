"""The timeline's results, gathered into what one screen shows."""

from __future__ import annotations

from dataclasses import fields

from forkpoint.codec import Image, equal
from forkpoint.compat import cached_property
from forkpoint.storage.reader import StateImages
from forkpoint.storage.state_cache import StateCache
from forkpoint.timeline import CheckpointView, TaskRun, image_view
from forkpoint.timeline.paths import Path, parse_path
from forkpoint.timeline.places import Place
from forkpoint.timeline.queries import task_activity
from forkpoint.timeline.queries.diff import diff_images
from forkpoint.timeline.queries.divergence import divergence
from forkpoint.timeline.queries.search import Browser, around, parent_of
from forkpoint.timeline.queries.show import Contents
from forkpoint.timeline.results import Section
from forkpoint.timeline.tracebacks import chain, own_frames
from forkpoint.web import schemas as doc
from forkpoint.web.values import difference, tree

_MOST_CHANGES = 300


class Reader(Browser):
    """Each call finds its place once, since that can mean reading a long history."""

    @cached_property
    def _shown(self) -> StateCache:
        """A page unfolds values of the state that it has just been sent."""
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
            differences = _differences(earlier.section("state"), state)
            if task_activity.follows_step(checkpoint, parent.point.checkpoint):
                ran = _work(earlier.view(True))
        return doc.Snapshot(
            *(view.thread_id, view.place, view.namespace, view.parent, around(found)),
            *(view.branch, view.step, view.source, view.author, view.time),
            *(_nodes(found, parent), view.next, view.error),
            frames=tuple(own_frames(chain(view.error.traceback)[-1])) if view.error else (),
            state=tree(state, ()),
            differences=differences,
            ran=ran,
            pending=_work(view),
            questions=tuple(map(_asked, enumerate(contents.section("questions")))),
            shape=self.shape(place),
        )

    def stored(self, place: str, section: Section, path: str) -> tuple[Image, Path]:
        found = self._resolve(place)
        shown = section == "state" and self._shown.get(found.thread_id, found.point.checkpoint)
        root = shown.images if shown else Contents(found).section(section)
        steps, image = image_view.require(root, parse_path(path) if path else (), place)
        return image, steps

    def compare(self, a: str, b: str) -> doc.Comparison:
        left, right = self._resolve(a), self._resolve(b)
        if left.thread_id == right.thread_id:
            right = right._replace(reader=left.reader)
        parting = None
        if apart := divergence(left, right, True):
            changes = tuple(map(difference, apart.changes[:_MOST_CHANGES]))
            parting = doc.Parting(
                apart.base, apart.first, apart.reason, changes, apart.steps, apart.truncated
            )
        differences = _differences(*(Contents(side).section("state") for side in (left, right)))
        return doc.Comparison(_side(left), _side(right), differences, parting)


def _nodes(found: Place, parent: Place | None) -> tuple[str, ...]:
    return task_activity.step_of(
        "", found.point.checkpoint, parent and parent.point.checkpoint
    ).nodes


def _differences(old: dict[str, Image], new: dict[str, Image]) -> doc.Differences:
    found = diff_images(old, new, fold=True, limit=_MOST_CHANGES + 1)
    more = len(found) > _MOST_CHANGES
    if more:
        keys = [k for k in new | old if k not in old or k not in new or not equal(old[k], new[k])]
    else:
        keys = [str(parse_path(change.path)[0]) for change in found]
    changes = tuple(map(difference, found[:_MOST_CHANGES]))
    return doc.Differences(changes, tuple(dict.fromkeys(keys)), more)


def _work(view: CheckpointView) -> doc.Work:
    tasks = (TaskRun(*(getattr(task, f.name) for f in fields(TaskRun))) for task in view.tasks)
    calls = (
        doc.CallView(at, call.node, call.kind, call.name, call.tokens, call.reused, call.has_result)
        for at, call in enumerate(view.calls)
    )
    return doc.Work(view.place, tuple(tasks), tuple(calls))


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
    return doc.Side(view.place, view.step, nodes, view.next, view.branch, view.error)
