"""Turns the checkpoints of one thread, oldest first, into records."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, get_args

from forkpoint.codec import Image
from forkpoint.codec.format import TypeTag
from forkpoint.constants import START
from forkpoint.engine.blueprint import Blueprint, PendingTask, has_stored_argument
from forkpoint.engine.channels import ROOT
from forkpoint.engine.subgraph_discovery import find_blueprint, without_task_ids
from forkpoint.graph.config_dict import stored_metadata
from forkpoint.importer import channels, task_logs
from forkpoint.importer.decoder import Decoder
from forkpoint.importer.delta_replay import DELTA_KEYS, DeltaKeys, reduced
from forkpoint.importer.objects import Objects, control_fields
from forkpoint.importer.pending_checkpoint import (
    Draft,
    GraphInfo,
    PendingStep,
    SubgraphVisit,
    Visit,
)
from forkpoint.importer.report import NotImportable
from forkpoint.importer.tables import OutlineEntry, Saved, SavedWrite, Tables
from forkpoint.importer.task_ids import NO_TASK, Roster, WriteSite, named_node
from forkpoint.storage.framing import seal
from forkpoint.storage.records import (
    ALIASES_LANE,
    Checkpoint,
    Nesting,
    Source,
    Stored,
    alias_position,
    digest,
)
from forkpoint.storage.task_log import Entered

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_OWN_METADATA = ("source", "step", "parents", DELTA_KEYS)
_INSTANCES = (TypeTag.DATACLASS, TypeTag.MODEL, TypeTag.MODEL_V1)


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
    ) -> None:
        self._tables, self._thread_id, self._draft, self._app = tables, thread_id, draft, app
        self._decoder, self._classes = Decoder(objects), objects.classes
        by_id: dict[tuple[str, str | None], OutlineEntry] = {
            (e.namespace, e.id): e for e in entries
        }
        self._deltas = DeltaKeys(by_id, self._load, self._writes_to, self._classes)
        self._children = {(e.namespace, e.parent): e for e in entries}
        self._head = next((e for e in reversed(entries) if not e.namespace), None)
        self._visits: dict[tuple[str, str | None], Visit] = {}
        self._unplaced: dict[str, int] = {}
        """Where subgraphs with a memory got to, in steps that have no checkpoint."""
        self.graphs: dict[str, GraphInfo] = {}

    def add(self, entry: OutlineEntry) -> None:
        self._decoder.next_checkpoint()
        saved, writes = self._load(entry), self._tables.writes(self._thread_id, entry)
        graph, parent = self._graph(entry), self._visits.get((entry.namespace, entry.parent))
        if entry.parent and entry.parent > entry.id:
            raise NotImportable(f"checkpoint {entry.id} is older than its parent")
        call = self._call(entry, saved)
        is_live = entry is self._head or bool(
            call and call.caller.is_live and (entry.namespace, entry.id) not in self._children
        )
        if parent:
            task_logs.write_log(parent, self._draft, self._decoder, _follows(saved, parent))
        checkpoint = self._lineage(entry, saved, parent, call)
        if parent:
            parent.has_child = True
        visit = Visit(checkpoint, graph, call, None, is_live)
        self._fill(visit, entry, saved, writes)
        self._visits[entry.namespace, entry.id] = visit
        if call:
            call.latest = visit
        if entry.namespace and ":" not in entry.namespace:
            visit.remember(entry.namespace, checkpoint.tick)
            if visit.root(0)[0].checkpoint.nesting:
                self._unplaced[entry.namespace] = checkpoint.tick
        self._draft.hold(visit.checkpoint.record())
        self._draft.hold(seal(ALIASES_LANE, alias_position(entry.id), [checkpoint.tick]))

    def finish(self) -> Visit:
        """Write the logs that are left, and return the head."""
        if self._head is None:
            raise NotImportable("it has checkpoints of subgraphs only")
        for visit in self._visits.values():
            task_logs.write_log(visit, self._draft, self._decoder)
        return self._visits["", self._head.id]

    def _load(self, entry: OutlineEntry) -> Saved:
        return self._tables.checkpoint(self._thread_id, entry, self._decoder)

    def _writes_to(self, entry: OutlineEntry, key: str) -> task_logs.Writes:
        writes = self._tables.writes(self._thread_id, entry)
        return task_logs.decoded([write for write in writes if write.channel == key], self._decoder)

    def _graph(self, entry: OutlineEntry) -> GraphInfo:
        name = without_task_ids(entry.namespace)
        if name not in self.graphs:
            app = self._app and (find_blueprint(self._app, name, -1) if name else self._app)
            self.graphs[name] = GraphInfo(len(self.graphs), app)
        return self.graphs[name]

    def _call(self, entry: OutlineEntry, saved: Saved) -> SubgraphVisit | None:
        """The call that a subgraph's checkpoint belongs to. The first one opens it."""
        parents = _parents(saved)
        caller = self._visits.get(list(parents.items())[-1]) if parents else None
        if caller is None:
            return None
        for call in caller.calls:
            if call.entered.namespace == entry.namespace:
                return call
        above = caller.checkpoint.namespace
        parts = entry.namespace.split("|")[above.count("|") + 1 if above else 0 :]
        number = int(parts.pop()) if len(parts) > 1 and parts[-1].isdecimal() else 0
        site = caller.step.roster.caller(parts) if caller.step else None
        if site is None:
            self._unexplained(caller, f"the task that called subgraph {parts[-1].split(':')[0]!r}")
            return None
        path, remembers = f"{caller.path(site)}/&{number}", ":" not in entry.namespace
        entered = Entered(site.task, path, entry.namespace, self._draft.tick(), 0, remembers)
        self._draft.log(caller.checkpoint, [entered])
        caller.calls += (SubgraphVisit(caller, entered),)
        return caller.calls[-1]

    def _unexplained(self, visit: Visit, what: str) -> None:
        if visit.is_live:
            raise NotImportable(
                f"its unfinished step does not show {what}. Let that step finish on LangGraph"
            )
        self._draft.note("Some past results or subgraph runs could not be tied to their task.")

    def _lineage(
        self, entry: OutlineEntry, saved: Saved, parent: Visit | None, call: SubgraphVisit | None
    ) -> Checkpoint:
        """The checkpoint without its state and tasks."""
        source, before = saved.metadata["source"], parent and parent.checkpoint
        if source not in get_args(Source):
            raise NotImportable(f"checkpoint {entry.id} has the unknown source {source!r}")
        tick, nonce = self._draft.tick(), int.from_bytes(digest(entry.id, 8))
        if before and parent and source == "loop" and not parent.has_child:
            nonce = before.nonce
        if before and parent and _follows(saved, parent):
            last = sorted({t if isinstance(t, str) else t[0] for t in before.tasks})
        elif before and source in ("input", "fork"):
            last = list(before.last)
        else:
            last = channels.ran_last(saved.seen)
        return Checkpoint(
            tick=tick,
            nonce=nonce,
            step=saved.metadata["step"],
            source=source,
            created_at=(datetime.fromisoformat(saved.time) - _EPOCH) // timedelta(microseconds=1),
            state=b"",
            tasks=(),
            last=last,
            shape=self._graph(entry).number,
            parent=before.tick if before else 0,
            parent_nonce=before.nonce if before and before.nonce != nonce else None,
            links=self._links(entry, source, parent, call) or None,
            nesting=_nesting(entry, saved, call, tick) if entry.namespace else None,
            imported_id=entry.id,
            imported_parent_id=entry.parent,
        )

    def _links(
        self, entry: OutlineEntry, source: str, parent: Visit | None, call: SubgraphVisit | None
    ) -> Mapping[str, int]:
        links = dict(parent.checkpoint.links or {}) if parent else {}
        if call and call.latest is None:
            links |= call.caller.checkpoint.links or {}
        if parent and (source == "loop" or (source != "fork" and not parent.has_child)):
            for moved in (parent.links or {}).values():
                links |= moved
        links |= self._unplaced
        if not entry.namespace:
            self._unplaced = {}
        return links

    def _fill(
        self, visit: Visit, entry: OutlineEntry, saved: Saved, writes: list[SavedWrite]
    ) -> None:
        graph, draft = visit.graph, self._draft
        given = task_logs.decoded([w for w in writes if w.task_id == NO_TASK], self._decoder)
        state = self._state(visit, entry, saved, task_logs.state_writes(given))
        first = self._entry_node(graph, entry, saved, writes) if START in saved.channels else START
        due = channels.pending(saved, first, channels.routes_of(given), graph.app)
        tasks = due.tasks
        if visit.checkpoint.source == "loop":
            tasks = channels.with_gotos(tasks, visit.checkpoint.last, graph.app)
        graph.saw_checkpoint([task.node for task in tasks], state, saved.versions)
        roster = Roster(entry, visit.checkpoint.step, tasks, graph.joins)
        sites, has_strays = roster.sort(writes)
        if has_strays and tasks:
            self._unexplained(visit, "which task each result belongs to")
        visit.step = PendingStep(
            roster, sites, bool(sites) or (entry.namespace, entry.id) in self._children
        )
        manifest = {key: graph.chains[key].advance(image, draft) for key, image in state.items()}
        arguments = [task.argument for task in tasks if has_stored_argument(task)]
        visit.checkpoint = visit.checkpoint._replace(
            state=graph.manifests.advance(manifest, draft),
            tasks=[task.stored() for task in tasks],
            metadata=self._metadata(graph, saved),
            arguments=graph.arguments.advance(arguments, draft) if arguments else None,
            input=self._input(visit, tasks, sites),
            joins=due.joins or None,
            deferred=due.deferred or None,
        )

    def _state(
        self, visit: Visit, entry: OutlineEntry, saved: Saved, update: task_logs.Writes
    ) -> dict[str, Image]:
        """`update` came with a Command. LangGraph applies it whenever it loads the checkpoint."""
        app = visit.graph.app
        state = {key: image for key, image in saved.channels.items() if channels.is_state_key(key)}
        state |= self._deltas.values(entry, saved, app)
        if update and app:
            state |= reduced(app, self._classes, state, update)
        elif update and visit.is_live:
            raise NotImportable(
                "a Command's update is waiting to go through the graph's reducers. Pass --app"
            )
        elif update:
            self._draft.note("Without --app, a Command's update shows one checkpoint later.")
        return state

    def _entry_node(
        self, graph: GraphInfo, entry: OutlineEntry, saved: Saved, writes: list[SavedWrite]
    ) -> str:
        """START, or the name of an @entrypoint. Their input checkpoints look the same."""
        graph.entry = graph.entry or named_node(writes) or _has_seen_input(saved)
        if graph.entry is None and (child := self._children.get((entry.namespace, entry.id))):
            graph.entry = _has_seen_input(self._load(child))
        if graph.entry is None and graph.app:
            graph.entry = graph.app.entry
        if graph.entry is None and entry is self._head:
            raise NotImportable(
                "it stopped before it showed which node takes its input. Pass --app"
            )
        return graph.entry or START

    def _input(
        self,
        visit: Visit,
        tasks: Sequence[PendingTask],
        sites: Mapping[WriteSite, list[SavedWrite]],
    ) -> list[Any] | None:
        index = next((at for at, task in enumerate(tasks) if task.node == START), None)
        if index is None:
            return None
        writes = task_logs.state_writes(
            task_logs.decoded(sites.get(WriteSite(index), []), self._decoder)
        )
        if not writes:
            given = tasks[index].argument
            if control_fields(given, "Command") is None:
                writes = _as_writes(given, visit.graph.app)
            elif visit.is_live:
                raise NotImportable("it stopped before it obeyed the Command that is its input")
        return task_logs.stored_writes(writes, visit.graph, self._draft)

    def _metadata(self, graph: GraphInfo, saved: Saved) -> Stored | None:
        given = {key: value for key, value in saved.metadata.items() if key not in _OWN_METADATA}
        kept = stored_metadata({"configurable": {}, "metadata": given})
        for key in sorted(given.keys() - kept.keys()):
            self._draft.note(
                f"The metadata key {key!r} was left out, as a run here would leave it."
            )
        return graph.metadata.advance(kept, self._draft) if kept else None


def _follows(saved: Saved, parent: Visit) -> bool:
    """Whether it is the result of its parent's tasks. With durability="exit", steps are missing."""
    metadata = saved.metadata
    return bool(metadata["source"] == "loop" and metadata["step"] == parent.checkpoint.step + 1)


def _parents(saved: Saved) -> dict[str, str]:
    """Outermost first. PostgreSQL does not keep the order of keys."""
    found = saved.metadata.get("parents") or {}
    levels: dict[str, str] = {}
    for namespace in sorted(found, key=len):
        levels.setdefault(found[namespace], namespace)  # An @task call repeats its graph's id.
    return {namespace: id for id, namespace in levels.items()}


def _nesting(entry: OutlineEntry, saved: Saved, call: SubgraphVisit | None, tick: int) -> Nesting:
    latest = call and call.latest and call.latest.checkpoint.nesting
    owner = call.entered.owner if call else tick
    # An update takes a new slot too: on LangGraph, it makes the tasks ask again.
    return Nesting(entry.namespace, _parents(saved), owner, latest.slot + 1 if latest else 0)


def _has_seen_input(saved: Saved) -> str | None:
    found = (n for n, seen in saved.seen.items() if START in seen and n not in channels.NO_NODES)
    return next(found, None)


def _as_writes(given: Image, app: Blueprint | None) -> task_logs.Writes:
    """The writes of an input that START did not get to."""
    if type(given) is list and given and getattr(given[0], "code", None) in _INSTANCES:
        fields = given[1]
    else:
        fields = given
    if type(fields) is not dict or (app and app.input_keys == ROOT):
        return [(ROOT, given)]
    return [(key, image) for key, image in fields.items() if not app or key in app.input_keys]
