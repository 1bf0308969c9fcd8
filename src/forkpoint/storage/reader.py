"""Reading a thread. Nothing here waits for a writer or needs the application's code."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar, cast

from forkpoint.codec import Image
from forkpoint.errors import DamagedRecordError, UnknownCheckpointError
from forkpoint.storage.contract import LAST_POSITION, Record, Span, ThreadStore
from forkpoint.storage.framing import damaged, malformed, unseal
from forkpoint.storage.record_validation import check_for
from forkpoint.storage.records import (
    ALIASES_LANE,
    CONTEXT_KEY,
    LAST_TICK,
    SHAPES_LANE,
    Checkpoint,
    Root,
    Stored,
    alias_position,
    checkpoint_lane,
    depth,
    is_stored,
    log_span,
    tick_of,
)
from forkpoint.storage.revisions import ValueReader
from forkpoint.storage.task_log import (
    WHOLE_STEP,
    Entered,
    Failed,
    Log,
    Started,
    Written,
    stored_values,
)

T = TypeVar("T")

Manifest = dict[str, Stored]


class Point(NamedTuple):
    """A checkpoint with its log."""

    checkpoint: Checkpoint
    log: Log

    def task_values(self) -> Iterator[Stored | None]:
        """The stored inputs and results of its tasks, and what else it takes to run them."""
        yield self.checkpoint.arguments
        yield self.checkpoint.remainder
        yield from (write[1] for write in self.checkpoint.input or ())
        for _, event in self.log.entries:
            yield from stored_values(event)


def _tips(root: Root) -> dict[int, set[int]]:
    """The newest checkpoints that the root knows of, by subgraph call. The root graph is 0."""
    tips = {log.owner: {log.tick} for log in root.open_logs}
    return tips | {0: {root.head, *(branch.tip for branch in root.branches.values())}}


class StateImages(NamedTuple):
    manifest: Manifest
    images: dict[str, Image]


class _Edge(NamedTuple):
    source: str
    target: str | None
    kind: str
    label: Any


class _Shape(NamedTuple):
    """The entries of a graph's stored shape."""

    name: str
    nodes: Sequence[str]
    edges: Sequence[_Edge]
    keys: str | Sequence[str]


def despite_pruning(read: Callable[[], T]) -> T:
    """Retry a read: a prune can remove records under a reader, which holds no lease."""
    for _ in range(3):
        with suppress(DamagedRecordError):
            return read()
    return read()


class ThreadReader:
    """Reads one thread. It caches the records that it fetches, so make a new one for each use."""

    def __init__(self, store: ThreadStore, thread_id: str) -> None:
        self.store = store
        self.thread_id = thread_id
        self.values = ValueReader(thread_id, store.read)
        self._root: Root | None = None
        self._log_records: dict[int, int] = {}
        """By checkpoint: how many records its log must have, as the root or a child says."""
        self._positions: dict[int, int] = {}
        """By subgraph call: a checkpoint that the root says it has reached."""

    @property
    def root(self) -> Root:
        if self._root is None:
            self.root = self._stored_root()
        return cast(Root, self._root)

    @root.setter
    def root(self, root: Root) -> None:
        self._root = root
        for tick, owner, records in root.open_logs:
            self._log_records[tick], self._positions[owner] = records, tick

    def _stored_root(self) -> Root:
        row = self.store.thread(self.thread_id)
        return Root.unpack(row.root if row else None, self.thread_id)

    def at(self, namespace: str, tick: int) -> Point | None:
        if not 0 <= tick <= LAST_TICK:
            return None
        spans = [Span(checkpoint_lane(namespace), tick, tick), log_span(namespace, tick, tick)]
        found, entries = self.store.read(self.thread_id, spans)
        if not found:
            return None
        log = Log()
        for record in entries:
            log.read(record, self.thread_id)
        return self._point(Checkpoint.read(found[0], self.thread_id), log)

    def _point(self, checkpoint: Checkpoint, log: Log) -> Point:
        """Refuse a log that is incomplete, is not about these tasks or has a loop of subgraphs."""
        if log.records < self._log_records.get(checkpoint.tick, 0):
            raise damaged(self.thread_id, f"the log of record {checkpoint.tick} lacks a record")
        for _, event in log.entries:
            lowest = WHOLE_STEP if type(event) in (Failed, Started, Written) else 0
            if not lowest <= event.task < len(checkpoint.tasks) or (
                type(event) is Entered
                and (
                    depth(event.namespace) <= depth(checkpoint.namespace)
                    or not 0 <= event.owner <= LAST_TICK
                )
            ):
                raise damaged(self.thread_id, f"the log of record {checkpoint.tick} makes no sense")
        return Point(checkpoint, log)

    def linked(self, namespace: str, tick: int) -> Point:
        """A checkpoint that another record relies on."""
        point = self.at(namespace, tick)
        if point is None:
            raise damaged(self.thread_id, f"checkpoint record {tick} is missing")
        return point

    def find(self, namespace: str, checkpoint_id: str | None) -> Point | None:
        """The checkpoint with this id, or else the head of the namespace."""
        if checkpoint_id is None:
            if namespace:
                newest = next(self.visible(namespace), None)
                return self.at(namespace, newest.tick) if newest else None
            return self.linked("", self.root.head) if self.root.head else None
        tick = tick_of(checkpoint_id)
        for candidate in self.aliases(checkpoint_id) if tick is None else [tick]:
            if (point := self.at(namespace, candidate)) and point.checkpoint.id == checkpoint_id:
                return point
        return None

    def tick_of(self, checkpoint_id: str) -> int | None:
        tick = tick_of(checkpoint_id)
        return next(iter(self.aliases(checkpoint_id)), None) if tick is None else tick

    def aliases(self, imported_id: str) -> list[int]:
        """The ticks of the checkpoints to which LangGraph gave this id."""
        position = alias_position(imported_id)
        (found,) = self.store.read(self.thread_id, [Span(ALIASES_LANE, position, position)])
        ticks: list[int] = unseal(found[0], self.thread_id) if found else []
        if found and not (ticks and all(type(tick) is int for tick in ticks)):
            raise malformed(found[0], self.thread_id)
        return ticks

    def namespaces(self) -> list[Checkpoint]:
        """The newest checkpoint of each namespace."""
        lanes = [lane for lane in self.store.lanes(self.thread_id) if lane <= 0 and lane % 2 == 0]
        spans = [Span(lane, limit=1) for lane in lanes]
        pages = (
            self.store.read(self.thread_id, spans[i : i + 500]) for i in range(0, len(spans), 500)
        )
        return [
            Checkpoint.read(r, self.thread_id) for page in pages for found in page for r in found
        ]

    def _only_field(self, record: Record, hint: Any) -> Any:
        fields = unseal(record, self.thread_id)
        if not fields or not check_for(hint)(fields[0]):
            raise malformed(record, self.thread_id)
        return fields[0]

    def require(self, namespace: str, checkpoint_id: str | None) -> Point:
        point = self.find(namespace, checkpoint_id)
        if point is None:
            self.explain_absence()
            what = "checkpoints" if checkpoint_id is None else f"checkpoint {checkpoint_id!r}"
            where = f" in namespace {namespace!r}" if namespace else ""
            raise UnknownCheckpointError(
                f"Thread {self.thread_id!r} has no {what}{where}. It may have been pruned, or "
                "belong to another thread; use a config from get_state_history()."
            )
        return point

    def explain_absence(self) -> None:
        """Raise if the thread is missing only because it has not been imported yet."""
        if not self.root.head:
            self.store.refuse_unimported(self.thread_id)

    def pages(
        self, namespace: str, first: int = 0, last: int = LAST_POSITION, size: int = 8
    ) -> Iterator[list[Checkpoint]]:
        """Checkpoints, newest first, in pages that grow as the caller keeps reading."""
        lane, parents = checkpoint_lane(namespace), set[int]()
        # No child names the newest checkpoint of a line, so only the root shows that it is lost.
        tips = {owner: {t for t in ticks if t <= last} for owner, ticks in _tips(self.root).items()}
        expected = set() if namespace else tips[0]
        while last >= first:
            (records,) = self.store.read(self.thread_id, [Span(lane, first, last, size)])
            page = [Checkpoint.read(record, self.thread_id) for record in reversed(records)]
            parents = {*parents, *(c.parent for c in page)} - {c.tick for c in page}
            lowest = max(first, 1) if len(page) < size else page[-1].tick
            if missing := [tick for tick in parents if tick >= lowest]:
                self._require_pruned(max(missing))
                parents.difference_update(missing)
            expected.update(*(tips.pop(c.nesting.owner, ()) for c in page if c.nesting))
            for tick in {tick for tick in expected if tick >= lowest} - {c.tick for c in page}:
                # A session's root names staged checkpoints, and a prune may have overtaken it.
                if any(tick in ticks for ticks in _tips(self._stored_root()).values()):
                    self.linked(namespace, tick)
            expected = {tick for tick in expected if tick < lowest}
            if page:
                self._log_records |= {c.parent: c.parent_records for c in page if c.parent_records}
                yield page
            if len(records) < size:
                return
            last, size = records[0].position - 1, min(4 * size, 1024)

    def _require_pruned(self, tick: int) -> None:
        pruned_at = self._stored_root().pruned_at  # Not `root`, which a prune may have overtaken.
        if pruned_at is not None and tick > pruned_at:
            raise damaged(self.thread_id, f"checkpoint record {tick} is missing")

    def is_visible(self, checkpoint: Checkpoint) -> bool:
        return not checkpoint.branch or any(
            branch.id == checkpoint.branch and branch.visible
            for branch in (*self.root.branches.values(), *self.root.deleted)
        )

    def visible(self, namespace: str) -> Iterator[Checkpoint]:
        return (c for page in self.pages(namespace) for c in page if self.is_visible(c))

    def with_logs(self, page: list[Checkpoint]) -> list[Point]:
        """Add their logs to checkpoints of one namespace, given newest first."""
        if not page:
            return []
        span = log_span(page[0].namespace, page[-1].tick, page[0].tick)
        logs: defaultdict[int, Log] = defaultdict(Log)
        for record in self.store.read(self.thread_id, [span])[0]:
            logs[record.position >> 32].read(record, self.thread_id)
        return [self._point(checkpoint, logs[checkpoint.tick]) for checkpoint in page]

    def position(self, call: Entered, before: int = LAST_POSITION) -> Point | None:
        """Where a subgraph call stands, or stood before a tick."""
        pages = self.pages(call.namespace, call.owner, before - 1)
        own = (c for page in pages for c in page if c.nesting and c.nesting.owner == call.owner)
        tick = next((checkpoint.tick for checkpoint in own), call.start)
        if tick < (reached := self._positions.get(call.owner, 0)) < before:
            raise damaged(self.thread_id, f"subgraph checkpoint record {reached} is missing")
        return self.at(call.namespace, tick) if tick else None

    def fetch(self, points: Sequence[Point]) -> None:
        """Bring in every value of these checkpoints, so that decoding needs no store."""
        checkpoints = [point.checkpoint for point in points]
        self.values.fetch([v for c in checkpoints for v in (c.state, c.metadata)])
        wanted = [stored for point in points for stored in point.task_values()]
        self.values.fetch([*wanted, *(v for c in checkpoints for v in self.manifest(c).values())])

    def manifest(self, checkpoint: Checkpoint) -> Manifest:
        manifest = self.values.image(checkpoint.state)
        if type(manifest) is dict:
            for key, stored in manifest.items():
                if type(key) is not str or not (type(stored) is bytes or is_stored(stored)):
                    break
            else:
                return manifest
        raise damaged(self.thread_id, f"the state of record {checkpoint.tick} makes no sense")

    def metadata(self, checkpoint: Checkpoint) -> dict[str, Image]:
        return {k: v for k, v in self.whole_metadata(checkpoint).items() if k != CONTEXT_KEY}

    def whole_metadata(self, checkpoint: Checkpoint) -> dict[str, Image]:
        image = {} if checkpoint.metadata is None else self.values.image(checkpoint.metadata)
        if type(image) is not dict:
            raise damaged(self.thread_id, f"record {checkpoint.tick} has senseless metadata")
        return image

    def arguments(self, checkpoint: Checkpoint, count: int) -> list[Image]:
        """The inputs of the `count` tasks that have a stored one."""
        image = [] if checkpoint.arguments is None else self.values.image(checkpoint.arguments)
        if type(image) is not list or len(image) != count:
            raise damaged(self.thread_id, f"the tasks of record {checkpoint.tick} lack their input")
        return image

    def state(self, checkpoint: Checkpoint) -> StateImages:
        self.values.fetch([checkpoint.state])
        manifest = self.manifest(checkpoint)
        self.values.fetch(manifest.values())
        return StateImages(manifest, {k: self.values.image(v) for k, v in manifest.items()})

    def fingerprint(self, checkpoint: Checkpoint) -> int:
        if checkpoint.shape >= len(self.root.shapes):
            self._root = None  # A run has moved on since the root was read.
        if checkpoint.shape >= len(self.root.shapes):
            raise damaged(self.thread_id, "the record of its graph's shape is missing")
        return self.root.shapes[checkpoint.shape]

    def shape(self, checkpoint: Checkpoint) -> dict[str, Any]:
        return self.shape_at(self.fingerprint(checkpoint))

    def shape_at(self, position: int) -> dict[str, Any]:
        (records,) = self.store.read(self.thread_id, [Span(SHAPES_LANE, position, position)])
        if not records:
            raise damaged(self.thread_id, "the record of its graph's shape is missing")
        shape: dict[str, Any] = self._only_field(records[0], dict[str, Any])
        if not check_for(_Shape)([shape.get(field) for field in _Shape._fields]):
            raise malformed(records[0], self.thread_id)
        return shape
