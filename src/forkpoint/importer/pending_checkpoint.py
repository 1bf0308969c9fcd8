"""A checkpoint while it is being imported, and the calls that link it to its subgraphs."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from forkpoint.constants import END, START
from forkpoint.engine.blueprint import Blueprint
from forkpoint.engine.channels import ROOT
from forkpoint.importer.channels import JOIN, join_target
from forkpoint.importer.tables import SavedWrite
from forkpoint.importer.task_ids import Roster, WriteSite
from forkpoint.storage.contract import Record, Summary
from forkpoint.storage.records import Checkpoint, digest
from forkpoint.storage.revisions import Chain
from forkpoint.storage.session import Session
from forkpoint.storage.task_log import Entered, Event, Failed, StoredQuestion, log_record

BATCH_BYTES = 8 << 20


class Draft:
    """Values, which are most of the bytes, go out in batches: nothing leads to them yet."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._unsent = 0
        self.held: list[Record] = []
        self.size = 0
        self.answered = 0
        self.notes: dict[str, None] = {}

    def tick(self) -> int:
        return self._session.tick()

    def stage(self, record: Record) -> None:
        self._session.stage(record)
        self.size += len(record.data)
        self._unsent += len(record.data) + 200
        if self._unsent > BATCH_BYTES:
            if not self._session.head:
                self._session.report(Summary("running"))  # A kill then leaves it as stalled.
            self._session.commit()
            self._unsent = 0

    def hold(self, record: Record) -> None:
        self.held.append(record)
        self.size += len(record.data)

    def log(self, checkpoint: Checkpoint, events: Sequence[Event]) -> None:
        if events:
            self.hold(log_record(checkpoint.namespace, checkpoint.tick, self.tick(), events))

    def note(self, text: str) -> None:
        self.notes[text] = None


class GraphInfo:
    def __init__(self, number: int, app: Blueprint | None) -> None:
        self.number = number
        """Its index in the thread's shapes."""
        self.app = app
        self.entry: str | None = None
        """The node that takes the input: START, or an entrypoint's name."""
        # One chain serves every branch and call. It stores a change to whatever came last,
        # which keeps a single state in memory however the thread has forked.
        self.chains: defaultdict[str, Chain] = defaultdict(Chain)
        self.manifests, self.arguments, self.metadata = Chain(), Chain(), Chain()
        nodes = app.nodes.values() if app else ()
        self.joins = {join.name for node in nodes for join in node.joins}
        self._nodes: dict[str, None] = {}
        self._keys: dict[str, None] = {}
        self._edges: dict[tuple[str, str, str], None] = {}

    def saw_checkpoint(
        self, nodes: Iterable[str], keys: Iterable[str], channels: Iterable[str]
    ) -> None:
        self._nodes.update(dict.fromkeys(nodes))
        self._keys.update(dict.fromkeys(keys))
        self.joins.update(channel for channel in channels if channel.startswith(JOIN))

    def saw_task(self, node: str, targets: Iterable[str], channels: Iterable[str]) -> None:
        # History shows that a way was taken, but not that it always is.
        edges = [(node, target, "route") for target in targets]
        edges += [(node, join_target(c), "join") for c in channels if c.startswith(JOIN)]
        self._edges.update(dict.fromkeys(edges))
        self._nodes.update({target: None for _, target, _ in edges if target != END})

    def shape(self) -> tuple[int, dict[str, Any]]:
        """The fingerprint and the shape: the app's, unless another graph wrote this thread."""
        if self.app and self._nodes.keys() <= self.app.nodes.keys():
            return self.app.fingerprint, self.app.shape
        keys: str | list[str] = [ROOT] if ROOT in self._keys else list(self._keys)
        if self.entry not in (START, None):
            keys = END
        shape = {
            "name": "LangGraph",
            "nodes": list(self._nodes),
            "edges": [[*edge, None] for edge in self._edges],
            "keys": ROOT if keys == [ROOT] else keys,
        }
        return int.from_bytes(digest(json.dumps(shape), 5)), shape


@dataclass(slots=True, eq=False)
class SubgraphVisit:
    caller: Visit
    entered: Entered
    latest: Visit | None = None


@dataclass(slots=True, eq=False)
class PendingStep:
    """What is held only until the checkpoint's log is written."""

    roster: Roster
    writes: Mapping[WriteSite, list[SavedWrite]]
    has_run: bool
    question_ids: set[str] = field(default_factory=set)
    """In the root graph: those whose asker is known. Its callers repeat them."""


@dataclass(slots=True, eq=False)
class Visit:
    checkpoint: Checkpoint
    graph: GraphInfo
    call: SubgraphVisit | None
    """None in the root graph, and where the checkpoint that called a subgraph was not stored."""
    step: PendingStep | None
    is_live: bool
    """Whether the thread goes on from here."""
    calls: tuple[SubgraphVisit, ...] = ()
    links: dict[int, dict[str, int]] | None = None
    """For each task, where it left the subgraphs that have a memory."""
    questions: Mapping[int, list[StoredQuestion]] | None = None
    """For each task, the open ones."""
    failure: Failed | None = None
    has_child: bool = False

    def path(self, site: WriteSite) -> str:
        nesting = self.checkpoint.nesting
        if self.call is None or nesting is None:
            return site.place
        return f"{self.call.entered.path}/{nesting.slot}.{site.task}{site.place}"

    def root(self, task: int) -> tuple[Visit, int]:
        """The outermost checkpoint above this task, and the task there."""
        return self.call.caller.root(self.call.entered.task) if self.call else (self, task)

    def remember(self, namespace: str, tick: int) -> None:
        call = self.call
        while call is not None:
            links = call.caller.links = call.caller.links or {}
            links.setdefault(call.entered.task, {})[namespace] = tick
            call = call.caller.call
