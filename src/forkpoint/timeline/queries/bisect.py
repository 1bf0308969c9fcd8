"""The first bad state on a line of history.

Every state is tried, oldest first: halving would miss a state that was bad and then recovered.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from forkpoint.codec import Classes, Image, thaw
from forkpoint.engine.channels import ROOT
from forkpoint.errors import UnknownPlaceError
from forkpoint.storage.reader import Manifest, ThreadReader
from forkpoint.storage.records import Checkpoint, Stored
from forkpoint.timeline import image_view
from forkpoint.timeline.places import Place, address, lineage, suggestion
from forkpoint.timeline.queries.delta_writes import comparable, why_absent
from forkpoint.timeline.queries.diff import diff_images
from forkpoint.timeline.queries.task_activity import step_of
from forkpoint.timeline.queries.value_versions import Versions, with_values
from forkpoint.timeline.results import Change, Step


@dataclass(frozen=True, slots=True)
class Bisection:
    """The result of `Timeline.bisect`.

    Attributes:
        first_bad: The first checkpoint with a bad state, or None if none was found.
        last_good: The checkpoint before it, if there is one.
        changes: What the step to `first_bad` changed.
        checked: How many states the predicate was given.
        skipped: States in which the predicate missed a key or an index. They count as good.
        pruned: Earlier checkpoints are gone, and may have been bad too.
    """

    first_bad: Step | None
    last_good: Step | None
    changes: tuple[Change, ...]
    checked: int
    skipped: int
    pruned: bool


def bisect(
    place: Place,
    bad: Callable[[Any], object],
    classes: Classes,
    computed: Callable[[ThreadReader, Checkpoint], dict[str, Image]],
) -> Bisection:
    """`computed` gives the values of DeltaChannel keys, if the app is at hand."""
    reader, last = place.reader, place.point.checkpoint
    line = list(lineage(reader, last.namespace, last.tick))[::-1]
    states = _States(reader, classes)
    judged: Manifest | None = None
    missed: LookupError | None = None
    skipped = 0
    for index, (checkpoint, manifest) in enumerate(with_values(reader, line)):
        made = computed(reader, checkpoint) if checkpoint.delta_keys else {}
        absent = [key for key in checkpoint.delta_keys or () if key not in made]
        if manifest != judged or made:
            judged, state, missed = manifest, states.build(manifest), None
            if checkpoint.delta_keys:
                state = _PartialState(state | thaw(made, classes), absent)
            try:
                if bad(state):
                    return _result(reader, line, index, skipped)
            except LookupError as error:
                missed = error
            except Exception as error:
                error.add_note(
                    f"The predicate was judging {address(reader.thread_id, checkpoint)}."
                )
                raise
        skipped += missed is not None
    if missed and skipped == len(line):
        name = str(missed.args[0]) if missed.args else ""
        raise ValueError(
            f"The predicate raised {missed!r} on the last state, and could judge no other."
            f"{suggestion(name, judged or ())}"
        ) from missed
    return _result(reader, line, len(line), skipped)


def _result(reader: ThreadReader, line: list[Checkpoint], index: int, skipped: int) -> Bisection:
    def step(at: int) -> Step | None:
        if not 0 <= at < len(line):
            return None
        return step_of(reader.thread_id, line[at], line[at - 1] if at else None)

    changes = []
    if 0 < index < len(line):
        changes = diff_images(
            *comparable(*((c, reader.state(c).images) for c in line[index - 1 : index + 1]))
        )
    checked, pruned = min(index + 1, len(line)), bool(line[0].parent)
    return Bisection(step(index), step(index - 1), tuple(changes), checked, skipped, pruned)


class _PartialState(dict[str, Any]):
    """Refuses a key that has no stored value, which would otherwise pass for a good state."""

    def __init__(self, values: dict[str, Any], absent: list[str]) -> None:
        super().__init__(values)
        self._absent = absent

    def __missing__(self, key: str) -> Any:
        self._check(key)
        raise KeyError(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._check(key)
        return super().get(key, default)

    def _check(self, key: str) -> None:
        if key in self._absent:
            raise UnknownPlaceError(f"{why_absent([key])} To judge it, give the app.")


class _States:
    """Decodes only what changed. Each state gets its own outermost lists, dicts and sets."""

    def __init__(self, reader: ThreadReader, classes: Classes) -> None:
        self._classes = classes
        self._versions: defaultdict[str, Versions] = defaultdict(partial(Versions, reader))
        self._last: dict[str, tuple[Stored | None, Image, Any]] = {}

    def build(self, manifest: Manifest) -> Any:
        state = {key: self._value(key, stored) for key, stored in manifest.items()}
        return state.get(ROOT, state)

    def _value(self, key: str, stored: Stored) -> Any:
        known, old, value = self._last.get(key, (None, None, None))
        if stored != known:
            image = self._versions[key].image(stored)
            if type(value) is list and image_view.type_name(image) == "list":
                kept = image_view.shared_start(old, image)
                value[kept:] = thaw(image[kept:], self._classes)
            else:
                value = thaw(image, self._classes)
            self._last[key] = stored, image, value
        return value.copy() if type(value) in (list, dict, set) else value
