"""Feeds the checkpoints of one thread, oldest first, to the converter."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, get_args

from forkpoint.codec import Image
from forkpoint.constants import START
from forkpoint.engine.blueprint import Blueprint
from forkpoint.engine.subgraph_discovery import find_blueprint
from forkpoint.graph.config_dict import is_kept_for_langgraph, stored_metadata
from forkpoint.importer.decoder import Decoder
from forkpoint.importer.delta_replay import DeltaKeys, reduced
from forkpoint.importer.objects import ForeignGraph, Objects
from forkpoint.importer.report import NotImportable
from forkpoint.importer.tables import OutlineEntry, SavedWrite, Tables
from forkpoint.interop.langgraph.converter import Converter, took_input
from forkpoint.interop.langgraph.saved import DELTA_COUNTERS, NO_TASK, Saved, TaskWrites, Writes
from forkpoint.interop.langgraph.task_ids import named_node
from forkpoint.interop.langgraph.task_logs import is_state_write, state_writes
from forkpoint.interop.langgraph.visits import GraphInfo, Visit
from forkpoint.storage.contract import Record, Summary
from forkpoint.storage.labels import labels_of
from forkpoint.storage.records import FIRST_TICK, Checkpoint, Source, Stored, digest
from forkpoint.storage.revisions import store_alone
from forkpoint.storage.session import Session
from forkpoint.storage.task_log import Event, log_record

BATCH_BYTES = 8 << 20
_OWN_METADATA = ("source", "step", "parents", "run_id", DELTA_COUNTERS)


class Draft:
    """Values, which are most of the bytes, go out in batches: nothing leads to them yet."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._unsent = 0
        self.held: list[Record] = []
        self.labels: set[int] = set()
        self.size = 0
        self.answered = 0
        self.notes: dict[str, None] = {}

    def tick(self) -> int:
        return self._session.tick()

    def stage(self, record: Record) -> None:
        self.size += len(record.data)
        if record.lane < FIRST_TICK:
            self.held.append(record)
            return
        self._session.stage(record)
        self._unsent += len(record.data) + 200
        if self._unsent > BATCH_BYTES:
            if not self._session.head:
                self._session.report(Summary("running"))  # A kill then leaves it as stalled.
            self._session.commit()
            self._unsent = 0

    def store_repeated(self, name: str, image: Image, across_runs: bool) -> Stored:
        return store_alone(image, self)

    def replace(self, record: Record) -> None:
        self.held = [*(held for held in self.held if held[:2] != record[:2]), record]

    def label(self, metadata: Mapping[str, Image]) -> None:
        self.labels |= labels_of(metadata)

    def stage_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.stage(checkpoint.record())

    def stage_log(self, checkpoint: Checkpoint, events: Sequence[Event]) -> int:
        self.stage(log_record(checkpoint.namespace, checkpoint.tick, tick := self.tick(), events))
        return tick

    def note(self, text: str) -> None:
        self.notes[text] = None


class History:
    """A checkpoint's log is written when its child arrives, after what its subgraphs did."""

    def __init__(
        self,
        tables: Tables,
        thread_id: str,
        entries: Sequence[OutlineEntry],
        draft: Draft,
        app: Blueprint | None,
        objects: Objects,
        foreign: ForeignGraph | None,
    ) -> None:
        self._foreign = foreign
        self._tables, self._thread_id, self._draft, self._app = tables, thread_id, draft, app
        self._decoder, self._classes = Decoder(objects), objects.classes
        by_id: dict[tuple[str, str | None], OutlineEntry] = {
            (e.namespace, e.id): e for e in entries
        }
        self._deltas = DeltaKeys(by_id, self._load, self._writes_to, self._classes)
        self._children = {(e.namespace, e.parent): e for e in entries}
        self._head = next((e for e in reversed(entries) if not e.namespace), None)
        self._converter = Converter(draft, self._graph, self._unexplained)
        self._unlogged: dict[Visit, tuple[list[TaskWrites], bool]] = {}
        self._graphs: dict[str, GraphInfo] = {}
        self.needs_app = False

    def add(self, entry: OutlineEntry) -> None:
        self._decoder.next_checkpoint()
        saved, writes = self._load(entry), self._task_writes(entry)
        if entry.parent and entry.parent > entry.id:
            raise NotImportable(f"checkpoint {entry.id} is older than its parent")
        # With durability="exit", the empty checkpoint under a DeltaChannel's first writes has none.
        if (source := saved.metadata.get("source", "update")) not in get_args(Source):
            raise NotImportable(f"checkpoint {entry.id} has the unknown source {source!r}")
        if parent := self._converter.visit(entry.namespace, entry.parent):
            self._write_log(parent)
        graph = self._converter.graph(entry.namespace)
        if START in saved.channels and graph.entry is None:
            graph.entry = self._entry_node(graph, entry, saved, writes)
        saved = self._with_metadata(saved)
        saved = saved._replace(
            channels={**saved.channels, **self._deltas.values(entry, saved, graph.app)}
        )
        if saved.delta_keys:
            self._draft.note(
                "A DeltaChannel key is kept as its writes, so only LangGraph's engine can go on. "
                "For forkpoint's, pass a forkpoint graph with a reducer on that key as --app."
            )
        given = [write for batch in writes if batch.task_id == NO_TASK for write in batch.writes]
        update = state_writes(given)
        self.needs_app |= bool(update or saved.delta_keys)
        if update and graph.app:  # LangGraph applies it whenever it loads the checkpoint.
            changed = reduced(graph.app, self._classes, saved.channels, update)
            versions = dict.fromkeys(changed, max(saved.versions.values())) | dict(saved.versions)
            saved = saved._replace(channels={**saved.channels, **changed}, versions=versions)
            writes = [_without_update(b) if b.task_id == NO_TASK else b for b in writes]
        elif update:
            self._draft.note("Without --app, a Command's update shows one checkpoint later.")
        visit = self._converter.add_checkpoint(saved, writes)
        self._unlogged[visit] = writes, not update or graph.app is not None

    def finish(self) -> Visit:
        """Write the logs that are left, and return the head."""
        if self._head is None:
            raise NotImportable("it has checkpoints of subgraphs only")
        for visit in list(self._unlogged):
            self._write_log(visit)
        return self._converter.visits["", self._head.id]

    def shapes(self) -> list[tuple[int, dict[str, Any]]]:
        """Each graph's fingerprint and shape: the app's, unless another graph wrote this thread."""
        found = []
        for name, graph in self._graphs.items():
            known = self._foreign and self._foreign.at(name)
            if known and graph.nodes.keys() <= set(known.shape["nodes"]):
                found.append((known.fingerprint, known.shape))
            elif graph.app and graph.nodes.keys() <= graph.app.nodes.keys():
                found.append((graph.app.fingerprint, graph.app.shape))
            else:
                found.append((int.from_bytes(digest(json.dumps(graph.shape()), 5)), graph.shape()))
        return found

    def _write_log(self, visit: Visit) -> None:
        if unlogged := self._unlogged.pop(visit, None):
            for call in visit.calls.values():
                if call.latest:
                    self._write_log(call.latest)
            self._converter.add_writes(visit, *unlogged)
            visit.input, visit.sites = {}, {}  # They hold images.

    def _load(self, entry: OutlineEntry) -> Saved:
        return self._tables.checkpoint(self._thread_id, entry, self._decoder)

    def _task_writes(self, entry: OutlineEntry) -> list[TaskWrites]:
        rows, found = self._tables.writes(self._thread_id, entry), []
        for (path, task_id), group in groupby(rows, lambda row: row[:2]):
            own = list(group)
            found.append(TaskWrites(task_id, path, self._decoded(own), [r.number for r in own]))
        return found

    def _writes_to(self, entry: OutlineEntry, key: str) -> Writes:
        rows = self._tables.writes(self._thread_id, entry)
        return self._decoded([row for row in rows if row.channel == key])

    def _decoded(self, rows: Sequence[SavedWrite]) -> list[tuple[str, Image]]:
        return [(row.channel, self._decoder.decode(row.encoding, row.data)) for row in rows]

    def _graph(self, name: str) -> GraphInfo:
        if name not in self._graphs:
            app = self._app and (find_blueprint(self._app, name, -1) if name else self._app)
            self._graphs[name] = GraphInfo(len(self._graphs), app)
        return self._graphs[name]

    def _is_live(self, visit: Visit) -> bool:
        """Whether the thread goes on from here."""
        checkpoint, caller = visit.checkpoint, visit.call and visit.call.caller
        if not checkpoint.nesting:
            return self._head is not None and checkpoint.id == self._head.id
        is_latest = (checkpoint.namespace, checkpoint.id) not in self._children
        return bool(is_latest and caller and self._is_live(caller))

    def _unexplained(self, visit: Visit, what: str) -> None:
        if self._is_live(visit):
            raise NotImportable(
                f"its unfinished step does not show {what}. Let that step finish on LangGraph"
            )
        self._draft.note("Some past results or subgraph runs could not be tied to their task.")

    def _entry_node(
        self, graph: GraphInfo, entry: OutlineEntry, saved: Saved, writes: list[TaskWrites]
    ) -> str | None:
        found = named_node(batch.path for batch in writes) or took_input(saved)
        if found is None and (child := self._children.get((entry.namespace, entry.id))):
            found = took_input(self._load(child))
        if found is None and graph.app:
            found = graph.app.entry
        if found is None and self._foreign and not entry.namespace:
            found = self._foreign.entry
        if found is None and entry is self._head:
            raise NotImportable(
                "it stopped before it showed which node takes its input. Pass --app"
            )
        return found

    def _with_metadata(self, saved: Saved) -> Saved:
        own = {key: value for key, value in saved.metadata.items() if key in _OWN_METADATA}
        given = {key: value for key, value in saved.metadata.items() if key not in own}
        shown = stored_metadata({"configurable": {}, "metadata": given})
        kept = {k: v for k, v in given.items() if k in shown or is_kept_for_langgraph(k, v)}
        for key in sorted(given.keys() - kept.keys()):
            self._draft.note(
                f"The metadata key {key!r} was left out, as a run here would leave it."
            )
        return saved._replace(metadata=own | kept, shown=shown)


def _without_update(batch: TaskWrites) -> TaskWrites:
    pairs = [
        p for p in zip(batch.numbers, batch.writes, strict=True) if not is_state_write(p[1][0])
    ]
    return batch._replace(numbers=[n for n, _ in pairs], writes=[write for _, write in pairs])
