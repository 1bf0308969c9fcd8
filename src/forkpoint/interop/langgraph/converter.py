"""Turns one thread of LangGraph's into records, a checkpoint or a task's writes at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import cast, get_args

from forkpoint.codec import Image
from forkpoint.codec.format import TypeTag
from forkpoint.constants import START
from forkpoint.engine.blueprint import Blueprint, PendingTask, has_stored_argument
from forkpoint.engine.channels import ROOT
from forkpoint.engine.subgraph_discovery import without_task_ids
from forkpoint.interop.langgraph import channels, task_logs
from forkpoint.interop.langgraph.remainder import (
    moment,
    read_joins,
    read_task_writes,
    remainder_of,
    store_remainder,
)
from forkpoint.interop.langgraph.saved import (
    NO_TASK,
    Saved,
    TaskWrites,
    Writes,
    control_fields,
)
from forkpoint.interop.langgraph.task_ids import WriteSite, named_node
from forkpoint.interop.langgraph.visits import Chains, Destination, GraphInfo, SubgraphVisit, Visit
from forkpoint.storage.framing import seal
from forkpoint.storage.reader import Point, ThreadReader
from forkpoint.storage.records import (
    ALIASES_LANE,
    LAST_TICK,
    Checkpoint,
    Nesting,
    Source,
    TaskKind,
    alias_position,
    depth,
    digest,
    task_node,
)
from forkpoint.storage.revisions import Chain
from forkpoint.storage.task_log import WHOLE_STEP, Entered, Started

_INSTANCES = (TypeTag.DATACLASS, TypeTag.MODEL, TypeTag.MODEL_V1)
_SOURCES = get_args(Source)
_MOST_NAMESPACES = 256

Address = tuple[str, str | None]
"""A checkpoint's namespace and id."""


class Converter:
    """Set `to` before each use, and `reader` too if the thread has records from before."""

    def __init__(
        self,
        to: Destination,
        graph_named: Callable[[str], GraphInfo],
        unexplained: task_logs.Unexplained = lambda visit, what: None,
    ) -> None:
        """`graph_named` gets a namespace without its task ids."""
        self.to = to
        self.reader: Callable[[], ThreadReader] | None = None
        self.branch = 0
        """The id of the named branch that is being written."""
        self.visits: dict[Address, Visit] = {}
        self._graph_named, self._unexplained = graph_named, unexplained
        self._chains: dict[str, Chains] = {}
        self._orphans: dict[Address, dict[str, SubgraphVisit]] = {}
        """Subgraph calls by their calling checkpoint, which is not stored yet, and namespace."""
        self._unplaced: dict[str, int] = {}
        """Where subgraphs with a memory got to, in steps that have no checkpoint."""

    def graph(self, namespace: str) -> GraphInfo:
        return self._graph_named(without_task_ids(namespace) if namespace else "")

    def visit(self, namespace: str, id: str | None) -> Visit | None:
        found = self.visits.get((namespace, id))
        if found or id is None or self.reader is None:
            return found
        point = (reader := self.reader()).find(namespace, id)
        return point and self.restore(reader, point)

    def visit_at(self, tick: int) -> Visit | None:
        """Among the visits in memory, so nothing is read."""
        return next((v for v in self.visits.values() if v.checkpoint.tick == tick), None)

    def loaded_visit(self, address: Address) -> Visit | None:
        """The visit, if writes can be added to it without reading anything."""
        return self.visits.get(address) if address[0] in self._chains else None

    def restore(
        self, reader: ThreadReader, point: Point, call: SubgraphVisit | None = None
    ) -> Visit:
        """The visit of a stored checkpoint."""
        checkpoint, log = point
        address = checkpoint.namespace, checkpoint.id
        is_last = call is not None or checkpoint.tick in _tips(reader)
        if checkpoint.nesting and call is None:
            call = self._stored_call(checkpoint.nesting)
        if found := self.visits.get(address):  # Restoring its caller may have restored it.
            return found
        visit = self.visits[address] = Visit(checkpoint, self.graph(address[0]), call, log)
        visit.has_child = not is_last
        for batch in read_task_writes(reader, point):
            task_logs.note_writes(visit, batch)
        for sites in visit.sites.values():
            for state in sites.values():
                state.is_fresh = False
        visit.links = {task: dict(done.links) for task, done in log.finished.items() if done.links}
        for entered in log.calls():
            inner = visit.calls[entered.namespace] = SubgraphVisit(visit, entered)
            if not log.is_done(entered.task) and (latest := reader.position(entered)):
                inner.latest = self.restore(reader, latest, inner)
                inner.latest.remember()
        return visit

    def _stored_call(self, nesting: Nesting) -> SubgraphVisit:
        address = _caller(nesting.parents)
        caller = self.visit(*address)
        call = (caller.calls if caller else self._orphans.get(address, {})).get(nesting.namespace)
        return call or _orphan(nesting.namespace, nesting.owner)

    def add_checkpoint(self, saved: Saved, writes: Sequence[TaskWrites] = ()) -> Visit:
        """`writes` are the checkpoint's own, if they are known already. They are not logged yet."""
        parent = self.visit(saved.namespace, saved.parent)
        call = self._call(saved) if saved.namespace else None
        if parent and parent.checkpoint.source in ("update", "fork") and not parent.log.has_run:
            parent.append(self.to, [Started()] if _follows(saved, parent) else [])
        visit = Visit(self._lineage(saved, parent, call), self.graph(saved.namespace), call)
        self._fill(visit, self._with_settled_joins(saved, visit, parent), writes, parent)
        if not call and visit.checkpoint.metadata != (parent and parent.checkpoint.metadata):
            self.to.label(saved.shown)
        self.to.stage_checkpoint(visit.checkpoint)
        self.to.stage(seal(ALIASES_LANE, alias_position(saved.id), [visit.checkpoint.tick]))
        self.visits[saved.namespace, saved.id] = visit
        if parent:
            parent.has_child = True
        if call:
            call.latest = visit
            visit.remember()
            if ":" not in saved.namespace and visit.root(0)[0].call:
                self._unplaced[saved.namespace] = visit.checkpoint.tick
        for orphan in self._orphans.pop((saved.namespace, saved.id), {}).values():
            self._link(visit, orphan)
        return visit

    def _with_settled_joins(self, saved: Saved, visit: Visit, parent: Visit | None) -> Saved:
        """A join keeps its parent's arrivals until its version changes.

        LangGraph adds to that set in place, also for a step that then pauses. A saver that stores
        values by version never sees this. Stored, it would start the join's node too early.
        """
        joins = visit.joins = channels.joins_of(saved.channels, saved.versions)
        if not joins or parent is None:
            return saved
        if parent.joins is None and self.reader:
            parent.joins = read_joins(self.reader(), parent.checkpoint)
        before = parent.joins or {}
        joins |= {k: before[k] for k in joins if k in before and before[k][0] == joins[k][0]}
        return saved._replace(channels={**saved.channels, **{k: v[1] for k, v in joins.items()}})

    def add_writes(
        self, visit: Visit, batches: Sequence[TaskWrites], is_in_checkpoint: bool = False
    ) -> None:
        """`is_in_checkpoint` if the checkpoint already shows what a Command wrote here."""
        if visit.unnamed and (node := named_node(batch.path for batch in batches)):
            self._name_entry(visit, visit.unnamed, node)
        writer = task_logs.WritesConverter(visit, self.chains(visit), self.to, self._unexplained)
        writer.write(batches, is_in_checkpoint)

    def overwrite(self, visit: Visit, saved: Saved) -> None:
        """Store a checkpoint again, under the id that it has."""
        before, visit.joins = visit.checkpoint, channels.joins_of(saved.channels, saved.versions)
        if before.imported_id and saved.parent != before.imported_parent_id:
            parent = self.visit(saved.namespace, saved.parent)
            tick = parent.checkpoint.tick if parent else 0
            visit.checkpoint = before._replace(
                imported_parent_id=saved.parent,
                parent=tick if tick < before.tick else 0,
                parent_records=0,
                line=before.tick,
            )
        self._fill(visit, saved, (), None)
        is_used = any(event.task != WHOLE_STEP for _, event in visit.log.entries)
        if is_used and list(before.tasks) != list(visit.checkpoint.tasks):
            # The log counts on the old tasks, so the remainder alone tells of the new ones.
            rest = remainder_of(saved, visit.checkpoint, (), None)
            visit.checkpoint = visit.checkpoint._replace(
                tasks=before.tasks,
                arguments=before.arguments,
                input=before.input,
                remainder=store_remainder(rest, self.chains(visit).remainders, self.to),
            )
        self.to.replace(visit.checkpoint.record())

    def _name_entry(self, visit: Visit, saved: Saved, node: str) -> None:
        visit.graph.entry, visit.unnamed = node, None
        if node != START:
            visit.graph.nodes.pop(START, None)
            self.overwrite(visit, saved)

    def forget_before(self, visit: Visit) -> None:
        """Drop what is older than the parent of a new checkpoint. It can be read again."""
        namespace, parent = visit.checkpoint.namespace, visit.checkpoint.imported_parent_id or ""
        if namespace:
            if before := self.visits.get((namespace, parent)):
                self.visits.pop((namespace, before.checkpoint.imported_parent_id), None)
            return
        for known in (self.visits, self._orphans):
            for address in [a for a in known if (a[1] or "") < parent]:
                del known[address]

    def chains(self, visit: Visit, base: Visit | None = None) -> Chains:
        """A namespace's chains. New ones go on from `base`, or else from the visit's own state."""
        namespace, base = visit.checkpoint.namespace, base or visit
        chains = self._chains.pop(namespace, None) or self._start_chains(namespace, base)
        self._chains[namespace] = chains
        if len(self._chains) > _MOST_NAMESPACES:
            del self._chains[next(name for name in self._chains if name)]
        return chains

    def copy_call(self, caller: Visit, namespace: str) -> None:
        """Carry a forked subgraph into the namespace that LangGraph gives it on the fork.

        That namespace holds the calling task's id, which changes with the checkpoint's.
        """
        site, path = self.call_site(caller, namespace) or (None, None)
        for call in reversed(caller.calls.values()):  # A fork of a fork has its origin's too.
            is_same = site and (call.entered.task, call.entered.path) == (site.task, path)
            if is_same and call.latest and namespace not in caller.calls:
                old, above = call.latest.checkpoint, caller.checkpoint
                assert old.nesting is not None
                owner, tick = self.to.tick(), self.to.tick()
                parents = {
                    **(above.nesting.parents if above.nesting else {}),
                    above.namespace: above.id,
                }
                copy = old.child(tick, old.nonce, old.source, old.step, old.created_at)._replace(
                    line=tick,
                    parent=0,
                    imported_parent_id=None,
                    links={**(old.links or {}), old.namespace: old.tick},
                    branch=self.branch,
                    nesting=Nesting(namespace, parents, owner, old.nesting.slot),
                )
                entered = call.entered._replace(namespace=namespace, owner=owner, start=0)
                new = caller.calls[namespace] = SubgraphVisit(caller, entered)
                caller.append(self.to, [entered])
                self.to.stage_checkpoint(copy)
                visit = new.latest = self.visits[namespace, copy.id] = Visit(
                    copy, call.latest.graph, new
                )
                visit.calls = {
                    name: SubgraphVisit(visit, inner.entered, inner.latest)
                    for name, inner in call.latest.calls.items()
                }
                updates = [event for event in call.latest.log.written() if event.is_update]
                visit.append(self.to, [*updates, *call.latest.log.calls()])
                return

    def _start_chains(self, namespace: str, base: Visit) -> Chains:
        checkpoint = base.checkpoint
        is_own = checkpoint.namespace == namespace and not base.has_child
        line = checkpoint.line if is_own else LAST_TICK
        if outer := self._chains.get(checkpoint.namespace):
            return Chains({k: Chain(c.image, c.stored, line) for k, c in outer.state.items()})
        if self.reader is None or not checkpoint.state:
            return Chains({})
        manifest, images = (reader := self.reader()).state(checkpoint)
        chains = Chains({key: Chain(images[key], manifest[key], line) for key in manifest})
        chains.manifests = Chain(manifest, checkpoint.state, line)
        if is_own and checkpoint.remainder:
            reader.values.fetch([rest := checkpoint.remainder])
            chains.remainders = Chain(reader.values.image(rest), rest, line)
        return chains

    def _call(self, saved: Saved) -> SubgraphVisit:
        """The call that a subgraph's checkpoint belongs to. The first one opens it."""
        address = _caller(saved.parents)
        caller = None if address in self._orphans else self.visit(*address)
        calls = caller.calls if caller else self._orphans.setdefault(address, {})
        if saved.namespace not in calls:
            calls[saved.namespace] = _orphan(saved.namespace, self.to.tick())
            if caller:
                self._link(caller, calls[saved.namespace])
        return calls[saved.namespace]

    def call_site(self, caller: Visit, namespace: str) -> tuple[WriteSite, str] | None:
        """Where a checkpoint's task calls the subgraph with this namespace, and the call's path."""
        parts = namespace.split("|")[depth(caller.checkpoint.namespace) :]
        number = int(parts.pop()) if len(parts) > 1 and parts[-1].isdecimal() else 0
        site = caller.roster.caller(parts)
        return site and (site, f"{caller.path(site)}/&{number}")

    def _link(self, caller: Visit, call: SubgraphVisit) -> None:
        namespace = call.entered.namespace
        caller.calls[namespace] = call
        if caller.unnamed:  # START calls no subgraph, so it is an @entrypoint's.
            part = namespace.split("|")[depth(caller.checkpoint.namespace)]
            self._name_entry(caller, caller.unnamed, part.partition(":")[0])
        if (found := self.call_site(caller, namespace)) is None:
            name = without_task_ids(namespace).rpartition("|")[2]
            self._unexplained(caller, f"the task that called subgraph {name!r}")
            return
        call.caller, call.entered = caller, call.entered._replace(task=found[0].task, path=found[1])
        caller.append(self.to, [call.entered])
        if call.latest:
            call.latest.remember()

    def _lineage(
        self, saved: Saved, parent: Visit | None, call: SubgraphVisit | None
    ) -> Checkpoint:
        """The checkpoint without its state and tasks."""
        source, step = saved.metadata.get("source"), saved.metadata.get("step")
        before, tick = parent and parent.checkpoint, self.to.tick()
        nonce, line = int.from_bytes(digest(saved.id, 8)), tick if before else 0
        if before and parent and not parent.has_child:
            nonce, line = before.nonce if source == "loop" else nonce, before.line
        if before and parent and _follows(saved, parent):
            last = sorted(set(map(task_node, before.tasks)))
        elif before and source in ("input", "fork"):
            last = list(before.last)
        else:
            last = channels.ran_last(saved.seen)
        return Checkpoint(
            tick=tick,
            nonce=nonce,
            step=step if type(step) is int and abs(step) <= LAST_TICK else -1,
            source=cast(Source, source) if source in _SOURCES else "update",
            created_at=moment(saved.time),
            state=b"",
            tasks=(),
            last=last,
            shape=self.graph(saved.namespace).number,
            line=line,
            parent=before.tick if before else 0,
            parent_nonce=before.nonce if before and before.nonce != nonce else None,
            links=self._links(saved, parent, call) or None,
            branch=self.branch,
            nesting=_nesting(saved, call, parent) if call else None,
            imported_id=saved.id,
            imported_parent_id=saved.parent,
            parent_records=parent.log.records if parent else 0,
        )

    def _links(
        self, saved: Saved, parent: Visit | None, call: SubgraphVisit | None
    ) -> Mapping[str, int]:
        source = saved.metadata.get("source")
        links = dict(parent.checkpoint.links or {}) if parent else {}
        if call and call.caller and call.latest is None:
            links |= call.caller.checkpoint.links or {}
        if parent and (source == "loop" or (source != "fork" and not parent.has_child)):
            for moved in parent.links.values():
                links |= moved
        links |= self._unplaced
        if not saved.namespace:
            self._unplaced = {}
        return links

    def _fill(
        self, visit: Visit, saved: Saved, writes: Sequence[TaskWrites], parent: Visit | None
    ) -> None:
        """Give the visit's checkpoint the state and the tasks of `saved`."""
        graph, to = visit.graph, self.to
        chains = self.chains(visit, parent or (visit.call.caller if visit.call else None))
        state = {key: image for key, image in saved.channels.items() if channels.is_state_key(key)}
        if START in saved.channels and graph.entry is None:
            graph.entry = named_node(batch.path for batch in writes) or took_input(saved)
        gotos = channels.routes_of(w for b in writes if b.task_id == NO_TASK for w in b.writes)
        due = channels.pending(saved, graph.entry or START, gotos, graph.app)
        tasks = due.tasks
        is_input = any(task.kind == TaskKind.INPUT for task in tasks)
        visit.unnamed = saved if is_input and graph.entry is None else None
        if visit.checkpoint.source == "loop":
            tasks = channels.with_gotos(tasks, visit.checkpoint.last, graph.app)
        delta_keys = saved.delta_keys
        graph.saw_checkpoint([task.node for task in tasks], [*state, *delta_keys], saved.channels)
        manifest = {key: chains.state[key].advance(image, to) for key, image in state.items()}
        for key in chains.state.keys() - state.keys():
            del chains.state[key]  # No value will come for its writes to share their bytes with.
        arguments = [task.argument for task in tasks if has_stored_argument(task)]
        checkpoint = visit.checkpoint = visit.checkpoint._replace(
            state=chains.manifests.advance(manifest, to),
            tasks=[task.stored() for task in tasks],
            metadata=chains.metadata.advance(dict(saved.shown), to) if saved.shown else None,
            arguments=chains.arguments.advance(arguments, to) if arguments else None,
            joins=due.joins or None,
            deferred=due.deferred or None,
            delta_keys=delta_keys or None,
        )
        vars(visit).pop("roster", None)
        # Finding them now tells the roster of the @task calls that subgraphs may run in.
        sites = [(visit.roster.site(batch.task_id, batch.path), batch) for batch in writes]
        given = self._input(visit, tasks, {site: batch for site, batch in sites if site})
        stored = [task_logs.store_state_write(*write, chains, to) for write in given or ()]
        visit.input = {
            k: (image, write) for (k, image), write in zip(given or (), stored, strict=True)
        }
        rest = remainder_of(saved, checkpoint, tasks, given)
        remainder = store_remainder(rest, chains.remainders, to)
        visit.checkpoint = checkpoint._replace(
            input=None if given is None else stored, remainder=remainder
        )

    def _input(
        self, visit: Visit, tasks: Sequence[PendingTask], sites: Mapping[WriteSite, TaskWrites]
    ) -> Writes | None:
        """What START writes, if it is pending."""
        index = next((at for at, task in enumerate(tasks) if task.node == START), None)
        if index is None or tasks[index].kind != TaskKind.INPUT:
            return None
        if (batch := sites.get(WriteSite(index))) and (
            writes := task_logs.state_writes(batch.writes)
        ):
            return writes
        if control_fields(tasks[index].argument, "Command") is None:
            return _as_writes(tasks[index].argument, visit.graph.app)
        self._unexplained(visit, "what came of the Command that is its input")
        return []


def took_input(saved: Saved) -> str | None:
    """START, or the name of an @entrypoint. Their first input checkpoints look the same."""
    found = (n for n, seen in saved.seen.items() if START in seen and n not in channels.NO_NODES)
    return next(found, None)


def _tips(reader: ThreadReader) -> set[int]:
    return {reader.root.head, *(branch.tip for branch in reader.root.branches.values())}


def _caller(parents: Mapping[str, str]) -> Address:
    return next(reversed(list(parents.items())), ("", None))


def _orphan(namespace: str, owner: int) -> SubgraphVisit:
    """Its path is right for the usual call: a task's first, in the root graph."""
    return SubgraphVisit(
        None, Entered(WHOLE_STEP, "/&0", namespace, owner, 0, ":" not in namespace)
    )


def _follows(saved: Saved, parent: Visit) -> bool:
    """Whether it is the result of its parent's tasks. With durability="exit", steps are missing."""
    source, step = saved.metadata.get("source"), saved.metadata.get("step")
    return bool(source == "loop" and step == parent.checkpoint.step + 1)


def _nesting(saved: Saved, call: SubgraphVisit, parent: Visit | None) -> Nesting:
    before = call.latest or (parent if parent and parent.call is call else None)
    latest = before and before.checkpoint.nesting
    # An update takes a new slot too: on LangGraph, it makes the tasks ask again.
    return Nesting(
        saved.namespace, saved.parents, call.entered.owner, latest.slot + 1 if latest else 0
    )


def _as_writes(given: Image, app: Blueprint | None) -> Writes:
    """The writes of an input that START has not got to."""
    is_instance = type(given) is list and given and getattr(given[0], "code", None) in _INSTANCES
    fields = given[1] if is_instance else given
    if type(fields) is not dict or (app and app.input_keys == ROOT):
        return [(ROOT, given)]
    return [(key, image) for key, image in fields.items() if not app or key in app.input_keys]
