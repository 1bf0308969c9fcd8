"""Where two lines of history part ways."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import partial
from itertools import zip_longest
from typing import Literal

from forkpoint.codec import Image, pack, unpack
from forkpoint.engine.calls.call_key import without_generated
from forkpoint.storage.reader import Manifest, ThreadReader
from forkpoint.storage.records import Checkpoint
from forkpoint.timeline.places import Place, address, lineage
from forkpoint.timeline.queries.diff import diff_images, differ
from forkpoint.timeline.queries.task_activity import step_of
from forkpoint.timeline.queries.value_versions import Versions, with_values
from forkpoint.timeline.results import Change, DeltaWrite, Step

STEPS_BEFORE, _STEPS_AFTER = 20, 200
_NO_EDITS = pack([])

Reason = Literal["edit", "route", "state", "length"]


@dataclass(frozen=True, slots=True)
class StepPair:
    """Corresponding steps of two branches or threads.

    Attributes:
        a: The step on the first, or None if it has no counterpart there.
        b: The same for the second.
    """

    a: Step | None
    b: Step | None


@dataclass(frozen=True, slots=True)
class Divergence:
    """Where two branches or threads first behave differently.

    Attributes:
        base: The last checkpoint that both lines share. None for two threads.
        first: The first steps that differ, or None if the lines agree throughout.
        reason: How they differ: by a manual edit, in the nodes that ran, in state, or in length.
        changes: How the states differ after those steps.
        agreed: How many steps after `base` ran the same nodes with the same outcome.
        steps: The two lines aligned by node, from shortly before `first`.
        truncated: Whether `steps` is cut short.
    """

    base: str | None
    first: StepPair | None
    reason: Literal["edit", "route", "state", "length"] | None
    changes: tuple[Change, ...]
    agreed: int
    steps: tuple[StepPair, ...]
    truncated: bool


@dataclass(frozen=True, slots=True)
class Diff:
    """The result of `Timeline.diff`.

    Attributes:
        a: The first place.
        b: The second place.
        changes: How the state at `b` differs from that at `a`.
        divergence: Where their histories part. None if one place is only an earlier step
            of the other's line.
        delta_keys: The DeltaChannel keys that `changes` leaves out, since a side has no value.
        writes_a: The writes to those keys that only `a` has.
        writes_b: Those that only `b` has.
    """

    a: str
    b: str
    changes: tuple[Change, ...]
    divergence: Divergence | None
    delta_keys: tuple[str, ...] = ()
    writes_a: tuple[DeltaWrite, ...] = ()
    writes_b: tuple[DeltaWrite, ...] = ()


class _Line:
    """The checkpoints after the common ancestor, oldest first, with a cursor."""

    def __init__(
        self, reader: ThreadReader, own: list[Checkpoint], base: Checkpoint | None
    ) -> None:
        self._reader = reader
        by_tick = {checkpoint.tick: checkpoint for checkpoint in ([*own, base] if base else own)}
        self._parents = by_tick
        # A fork only repeats its parent, unless it stands in for a step that it copied.
        self.checkpoints = [
            c
            for c in reversed(own)
            if c.source != "fork" or c.parent not in by_tick or c.state != by_tick[c.parent].state
        ]
        self._manifests = with_values(reader, self.checkpoints)
        self._versions: defaultdict[str, Versions] = defaultdict(partial(Versions, reader))
        self._base = base
        self.manifest: Manifest = Versions(reader).image(base.state) if base else {}
        self.previous = self.manifest

    def shares(self, other: _Line) -> bool:
        """Whether an address means the same record on both lines."""
        return self._reader.thread_id == other._reader.thread_id

    def advance(self) -> None:
        self.previous, self.manifest = self.manifest, next(self._manifests)[1]

    def image(self, key: str) -> Image:
        return self._versions[key].image(self.manifest[key])

    def edits(self, key: str) -> bytes | None:
        """What the last step did to a key, packed. None if it stored the key anew."""
        old, new = self.previous.get(key), self.manifest[key]
        if old == new:
            return _NO_EDITS
        return (
            self._reader.values.payload(new[1]) if self._versions[key].revises(old, new) else None
        )

    def cause(self, index: int) -> object:
        """Equal for two steps only if their labels are, and far cheaper to tell."""
        checkpoint = self.checkpoints[index]
        parent = self._parents.get(checkpoint.parent)
        return checkpoint.source, checkpoint.last, parent and parent.tasks

    def step(self, index: int) -> Step:
        checkpoint = self.checkpoints[index]
        return step_of(self._reader.thread_id, checkpoint, self._parents.get(checkpoint.parent))

    def steps(self, start: int, stop: int) -> list[Step]:
        return [self.step(index) for index in range(start, min(stop, len(self.checkpoints)))]

    def state(self, count: int) -> dict[str, Image]:
        """After its first `count` steps."""
        last = ([self._base, *self.checkpoints[:count]])[-1]
        return self._reader.state(last).images if last else {}


def divergence(a: Place, b: Place, fold: bool) -> Divergence | None:
    own_a, own_b, base = _apart(a, b)
    if not (own_a and own_b) and not (_continues(a, b, own_b) or _continues(b, a, own_a)):
        return None
    left, right = _Line(a.reader, own_a, base), _Line(b.reader, own_b, base)
    agreed, reason = _first_difference(left, right)
    start, stop = max(0, agreed - STEPS_BEFORE), agreed + _STEPS_AFTER
    pairs = list(map(StepPair, left.steps(start, agreed), right.steps(start, agreed)))
    after_a, after_b = left.steps(agreed, stop), right.steps(agreed, stop)
    first, changes = None, []
    if reason:
        first = StepPair(next(iter(after_a), None), next(iter(after_b), None))
        if reason == "edit":  # The other line's next step is no counterpart of the edit.
            first = StepPair(*(s if _is_edit(s) else None for s in (first.a, first.b)))
        states = left.state(agreed + bool(first.a)), right.state(agreed + bool(first.b))
        changes = diff_images(*states, fold=fold)
    return Divergence(
        base and address(a.thread_id, base),
        first,
        reason,
        tuple(changes),
        agreed,
        (*pairs, *_aligned(after_a, after_b)),
        start > 0 or max(len(left.checkpoints), len(right.checkpoints)) > stop,
    )


def _continues(earlier: Place, later: Place, between: list[Checkpoint]) -> bool:
    """Whether `later` is on another branch, which parts from the line of `earlier` right there."""
    if not between or earlier.tip == later.tip:
        return False
    return earlier.is_tip or between[-1].source in ("fork", "update")


def _apart(a: Place, b: Place) -> tuple[list[Checkpoint], list[Checkpoint], Checkpoint | None]:
    """The checkpoints unique to each branch, newest first, and their common ancestor."""
    ends = a.point.checkpoint, b.point.checkpoint
    left = lineage(a.reader, ends[0].namespace, ends[0].tick)
    right = lineage(b.reader, ends[1].namespace, ends[1].tick)
    if a.thread_id != b.thread_id or ends[0].namespace != ends[1].namespace:
        return list(left), list(right), None
    own_a: list[Checkpoint] = []
    own_b: list[Checkpoint] = []
    x, y = next(left, None), next(right, None)
    while x or y:
        if x and y and x.tick == y.tick:
            break
        if x and (y is None or x.tick > y.tick):
            own_a.append(x)
            x = next(left, None)
        elif y:
            own_b.append(y)
            y = next(right, None)
    return own_a, own_b, x


def _first_difference(left: _Line, right: _Line) -> tuple[int, Reason | None]:
    lengths = len(left.checkpoints), len(right.checkpoints)
    for index in range(min(lengths)):
        is_edit = "update" in (left.checkpoints[index].source, right.checkpoints[index].source)
        if left.cause(index) != right.cause(index) and (
            _label(left.step(index)) != _label(right.step(index))
        ):
            return index, "edit" if is_edit else "route"
        left.advance()
        right.advance()
        if not _agree(left, right):
            return index, "edit" if is_edit else "state"
    if lengths[0] == lengths[1]:
        return lengths[0], None
    extra = (left if lengths[0] > lengths[1] else right).step(min(lengths))
    return min(lengths), "edit" if _is_edit(extra) else "length"


def _agree(left: _Line, right: _Line) -> bool:
    """Compare states that were equal a step ago. Equal stored edits avoid decoding them."""
    if left.manifest.keys() != right.manifest.keys():
        return False
    for key, stored in left.manifest.items():
        if stored == right.manifest[key] and (isinstance(stored, bytes) or left.shares(right)):
            continue
        if not _same(left.edits(key), right.edits(key)) and differ(
            left.image(key), right.image(key)
        ):
            return False
    return True


def _same(a: bytes | None, b: bytes | None) -> bool:
    if a is None or b is None:
        return False
    return a == b or pack(without_generated(unpack(a))) == pack(without_generated(unpack(b)))


def _is_edit(step: Step | None) -> bool:
    return step is not None and step.source == "update"


def _label(step: Step) -> tuple[str, ...]:
    return ("", step.source) if step.source in ("update", "input") else step.nodes


def _aligned(a: list[Step], b: list[Step]) -> list[StepPair]:
    """Pair the steps that ran the same nodes. An edit is paired only with another."""
    ran_a, ran_b = ([step for step in steps if not _is_edit(step)] for steps in (a, b))
    labels_a, labels_b = list(map(_label, ran_a)), list(map(_label, ran_b))
    # In a loop every offset matches, so prefer offset zero.
    rows = enumerate(zip_longest(labels_a, labels_b))
    head = next((at for at, (x, y) in rows if x != y), len(ran_a))
    matcher = SequenceMatcher(None, labels_a[head:], labels_b[head:], autojunk=False)
    matched = list(zip(ran_a[:head], ran_b, strict=False))
    for i, j, size in matcher.get_matching_blocks():
        matched += zip(ran_a[head + i :][:size], ran_b[head + j :], strict=False)
    pairs: list[StepPair] = []
    rest_a, rest_b = a[::-1], b[::-1]
    for x, y in [*matched, (None, None)]:
        while rest_a[-1:] and rest_b[-1:] and _is_edit(rest_a[-1]) and _is_edit(rest_b[-1]):
            pairs.append(StepPair(rest_a.pop(), rest_b.pop()))
        while rest_a and (step := rest_a.pop()) is not x:
            pairs.append(StepPair(step, None))
        while rest_b and (step := rest_b.pop()) is not y:
            pairs.append(StepPair(None, step))
        if x:
            pairs.append(StepPair(x, y))
    return pairs
