"""Listing, copying and pruning threads."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from forkpoint.storage.contract import Record, Span, ThreadQuery, ThreadRow, ThreadStore
from forkpoint.storage.framing import unseal
from forkpoint.storage.leases import has_ended
from forkpoint.storage.reader import Point, ThreadReader
from forkpoint.storage.records import (
    ALIASES_LANE,
    FIRST_TICK,
    SHAPES_LANE,
    Checkpoint,
    checkpoint_lane,
)
from forkpoint.storage.task_log import Entered
from forkpoint.storage.thread_filter import ThreadFilter

ThreadStatus = Literal["running", "stalled", "paused", "failed", "done"]
FailureReason = Literal["cancelled", "error"]

CANCELLATION = re.compile(r"(KeyboardInterrupt|(asyncio\.exceptions\.)?CancelledError)(: |$)")
"""How the summary of a cancelled run starts. The engine words no other failure like this."""

NO_OWNER = (
    "ForkpointSaver alone cannot tell a run in progress from a crash or a breakpoint. attach() can."
)
"""The `error` of an unfinished thread whose run holds no lease. It is listed as stalled."""

_PAGE = 500


class ThreadInfo(NamedTuple):
    """One line of a list of threads."""

    thread_id: str
    status: ThreadStatus
    node: str | None
    """The node that failed, is waiting, or ran last."""
    error: str | None
    updated_at: datetime
    """When the last run began or ended."""

    @property
    def reason(self) -> FailureReason | None:
        """Why a failed thread stopped. It is no field, since programs unpack this tuple."""
        if self.status != "failed":
            return None
        return "cancelled" if CANCELLATION.match(self.error or "") else "error"


class PruneReport(NamedTuple):
    """What a prune removed or, in a dry run, would remove."""

    threads: int = 0
    checkpoints: int = 0
    bytes: int = 0


def describe(row: ThreadRow) -> ThreadInfo:
    status: ThreadStatus = row.summary.status
    if status == "running" and (row.lease is None or has_ended(row.lease)):
        status = "stalled"
    updated_at = datetime.fromtimestamp(row.updated_at, UTC)
    return ThreadInfo(row.thread_id, status, row.summary.node, row.summary.error, updated_at)


def matching_threads(
    store: ThreadStore,
    status: ThreadStatus | None,
    prefix: str,
    older_than: float | None,
    wanted: ThreadFilter,
) -> Iterator[ThreadInfo]:
    query = ThreadQuery("running" if status == "stalled" else status, prefix, older_than)
    while True:
        rows = (
            store.labeled_threads(query, wanted.labels) if wanted.labels else store.threads(query)
        )
        for row in rows:
            if row.updated_at < wanted.earliest:
                return
            info = describe(_confirmed(store, row))
            if status in (None, info.status) and wanted.accepts(store, row):
                yield info
        if len(rows) < query.limit:
            return
        query = query._replace(after=(rows[-1].updated_at, rows[-1].thread_id))


def _confirmed(store: ThreadStore, row: ThreadRow) -> ThreadRow:
    """Check for a stalled run, ruling out one that ended just after its row was read."""
    if row.summary.status == "running" and row.lease and has_ended(row.lease):
        return store.thread(row.thread_id) or row
    return row


def all_records(store: ThreadStore, thread_id: str) -> Iterator[Record]:
    """Lane by lane, each from its end."""
    lanes = store.lanes(thread_id)
    for start in range(0, len(lanes), _PAGE):
        spans = [Span(lane, limit=16) for lane in lanes[start : start + _PAGE]]
        for span, records in zip(spans, store.read(thread_id, spans), strict=True):
            yield from reversed(records)
            while len(records) == span.limit and records[0].position > 0:
                span = Span(span.lane, 0, records[0].position - 1, _PAGE)  # noqa: PLW2901
                (records,) = store.read(thread_id, [span])  # noqa: PLW2901
                yield from reversed(records)


class Pruning:
    """Marks what the kept checkpoints need, and sweeps the rest."""

    def __init__(self, reader: ThreadReader) -> None:
        self._reader = reader
        self._kept: set[tuple[int, int]] = set()
        self._owners: dict[str, dict[int, list[Checkpoint]]] = {}
        """For each namespace, the checkpoints of the calls that are not marked yet."""

    def keep(self, newest: int, older_than: float | None) -> None:
        reader = self._reader
        cutoff = None if older_than is None else (time.time() - older_than) * 1e6
        root = reader.root
        tips = {root.head, *(branch.tip for branch in root.branches.values())}
        named = {branch.id for branch in root.branches.values()}
        # A trial that descends from a deleted branch holds that branch's store writes too.
        named |= {branch.id for branch in root.deleted if not branch.visible}
        for page in reader.pages(""):
            chosen = []
            for checkpoint in page:
                on_branch = checkpoint.branch in named
                recent = cutoff is not None and checkpoint.created_at >= cutoff
                if newest > 0 or recent or on_branch or checkpoint.tick in tips:
                    chosen.append(checkpoint)
                newest -= reader.is_visible(checkpoint)
            self._mark(reader.with_logs(chosen))
        for latest in reader.namespaces() if root.nonce else ():
            # LangGraph finds a subgraph by its namespace, and need not store the calling step.
            caller = latest.nesting.parents.get("") if latest.nesting else None
            is_called = (0, reader.tick_of(caller)) in self._kept if caller else True
            if latest.nesting and (is_called or ":" not in latest.namespace):
                self._mark(reader.with_logs([latest]))

    def keep_where(
        self, is_kept: Callable[[Checkpoint], bool], reads_metadata: bool = True
    ) -> list[Checkpoint]:
        """Keep these checkpoints of every namespace, and return them."""
        reader, kept = self._reader, []
        for latest in reader.namespaces():
            for page in reader.pages(latest.namespace, size=64):
                if reads_metadata:  # Whatever is fetched is kept.
                    reader.values.fetch([v for c in page for v in (c.metadata, c.remainder)])
                kept += (chosen := list(filter(is_kept, page)))
                self._mark(reader.with_logs(chosen))
        return kept

    def _mark(self, points: list[Point]) -> None:
        reader = self._reader
        while points:
            points = [point for point in points if self._is_new(point)]
            reader.fetch(points)
            called: list[Point] = []
            addresses: set[tuple[str, int | None]] = set()
            for checkpoint, log in points:
                if checkpoint.delta_keys:
                    addresses.add((checkpoint.namespace, checkpoint.parent))
                for call in log.calls():
                    called += self._written_by(call)
                for links in (checkpoint.links, *(done.links for done in log.finished.values())):
                    addresses.update((links or {}).items())
            # A call that outlived an update still hangs from the checkpoint before that update.
            # A link gets no such care: a memory's callers would lead back through every turn.
            for checkpoint, _ in called:
                parents = checkpoint.nesting.parents if checkpoint.nesting else {}
                addresses.update((ns, reader.tick_of(id)) for ns, id in parents.items())
            linked = [
                reader.at(namespace, tick)
                for namespace, tick in addresses
                if tick and (checkpoint_lane(namespace), tick) not in self._kept
            ]
            points = [*called, *filter(None, linked)]

    def _written_by(self, call: Entered) -> list[Point]:
        reader = self._reader
        if call.namespace not in self._owners:
            # Read once, because every call of a subgraph with a memory has the same namespace.
            by_owner = self._owners[call.namespace] = {}
            for page in reader.pages(call.namespace, size=64):
                for checkpoint in page:
                    assert checkpoint.nesting is not None
                    by_owner.setdefault(checkpoint.nesting.owner, []).append(checkpoint)
        points = reader.with_logs(self._owners[call.namespace].pop(call.owner, []))
        start = reader.at(call.namespace, call.start) if call.start else None
        return [*points, start] if start else points

    def _is_new(self, point: Point) -> bool:
        address = (checkpoint_lane(point.checkpoint.namespace), point.checkpoint.tick)
        new = address not in self._kept
        self._kept.add(address)
        return new

    def _is_needed(self, record: Record, kept_ticks: set[int]) -> bool:
        lane, position, _ = record
        if lane == ALIASES_LANE:
            return any(tick in kept_ticks for tick in unseal(record, self._reader.thread_id))
        if lane >= FIRST_TICK:
            return position in self._reader.values.revisions
        if lane >= SHAPES_LANE:
            return True
        return ((lane - 1, position >> 32) if lane % 2 else (lane, position)) in self._kept

    def sweep(self) -> tuple[list[Span], PruneReport]:
        spans: list[Span] = []
        checkpoints = size = 0
        extending, kept_ticks = False, {tick for _, tick in self._kept}
        for record in all_records(self._reader.store, self._reader.thread_id):
            lane, position, data = record
            if self._is_needed(record, kept_ticks):
                extending = False
                continue
            if extending and spans[-1].lane == lane:
                spans[-1] = Span(lane, position, spans[-1].last)
            else:
                spans.append(Span(lane, position, position))
            extending = True
            checkpoints += lane <= 0 and lane % 2 == 0
            size += len(data)
        return spans, PruneReport(int(bool(spans)), checkpoints, size)
