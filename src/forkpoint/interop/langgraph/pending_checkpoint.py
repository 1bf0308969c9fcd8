"""A checkpoint while it is being imported, and the calls that link it to its subgraphs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from forkpoint.interop.langgraph.graphs import Graph
from forkpoint.interop.langgraph.tables import SavedWrite
from forkpoint.interop.langgraph.task_ids import Roster, Site
from forkpoint.storage.records import Checkpoint
from forkpoint.storage.task_log import Entered, Failed, Question


@dataclass(slots=True, eq=False)
class Call:
    caller: Visit
    entered: Entered
    latest: Visit | None = None


@dataclass(slots=True, eq=False)
class Step:
    """What is held only until the checkpoint's log is written."""

    roster: Roster
    writes: Mapping[Site, list[SavedWrite]]
    has_run: bool
    question_ids: set[str] = field(default_factory=set)
    """In the root graph: those whose asker is known. Its callers repeat them."""


@dataclass(slots=True, eq=False)
class Visit:
    checkpoint: Checkpoint
    graph: Graph
    call: Call | None
    """None in the root graph, and where the checkpoint that called a subgraph was not stored."""
    step: Step | None
    is_live: bool
    """Whether the thread goes on from here."""
    calls: tuple[Call, ...] = ()
    links: dict[int, dict[str, int]] | None = None
    """For each task, where it left the subgraphs that have a memory."""
    questions: Mapping[int, list[Question]] | None = None
    """For each task, the open ones."""
    failure: Failed | None = None
    has_child: bool = False

    def path(self, site: Site) -> str:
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
