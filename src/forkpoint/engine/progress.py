"""Where one graph stands in a run: its position, its nesting, and how far its step has got."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from forkpoint.codec import Image
from forkpoint.engine.blueprint import PendingTask
from forkpoint.engine.calls.recorded_calls import FrozenEntry
from forkpoint.engine.channels import Values, Write
from forkpoint.errors import GraphInterrupt
from forkpoint.storage.records import Source
from forkpoint.storage.task_log import Entered, Invoked, Stage

FrozenWrite = tuple[str, Image, int]
"""The key, the value and the mark of an Overwrite."""


class TaskOutcome:
    """What became of one task."""

    cached = False
    """Whether the node cache gave its result."""
    cache_entry: Any = None
    """The `CacheEntry` that its result was written to."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.writes: list[Write] | None = None
        """None until the node has returned."""
        self.returned: dict[str, Any] | None = None
        """The plain dict that the node returned. Its routers see even the undeclared keys."""
        self.routes: list[PendingTask] = []
        self.routed = False
        self.applied: Values | None = None
        """The state as its routers saw it, which for a task that ran alone is the next state."""
        self.handler: str | None = None
        self.links: Mapping[str, int] | None = None
        self.error: BaseException | None = None
        self.stage: Stage = "node"
        self.pause: GraphInterrupt | None = None
        self.started = self.duration = self.attempts = 0
        self.frozen_writes: list[FrozenWrite] | None = None
        self.frozen_routes: Image = None
        self.frozen_edits: Mapping[str, Image] | None = None
        self.logged = False
        self.generation = 0
        """`StepProgress.generation` when its last attempt read the state."""
        self.is_cleared = False
        """It has ended, and the state has since been seen without in-place edits."""
        self.calls: list[FrozenEntry] = []

    @classmethod
    def held(cls, index: int, task: PendingTask) -> TaskOutcome:
        outcome = cls(index)
        outcome.writes, outcome.routes = [], [PendingTask(*route) for route in task.argument]
        outcome.handler, outcome.routed, outcome.logged = task.detail[0], True, True
        return outcome

    @property
    def is_done(self) -> bool:
        return self.routed and self.error is None

    @property
    def has_result(self) -> bool:
        """Whether its node has finished, even if a router or a reducer then failed."""
        return self.is_done or (self.writes is not None and self.stage != "node")


class StepProgress:
    """What the current step has achieved, in this run or an earlier one."""

    def __init__(self) -> None:
        self.outcomes: dict[int, TaskOutcome] = {}
        self.calls: dict[tuple[int, str], Entered] = {}
        self.invoked: dict[tuple[int, str], list[Invoked]] = {}
        """The @task and subgraph calls that have begun, by the task and path of their caller."""
        self.format_1_keys: dict[tuple[int, bytes], list[str]] = {}
        """The paths of @task and subgraph calls by their key, in a step that has no `invoked`."""
        self.returned: dict[
            tuple[int, str], tuple[Callable[[], Any], Mapping[str, int] | None]
        ] = {}
        """The results of @task calls: a function that gives a copy, and the call's links."""
        self.handled: dict[int, BaseException] = {}
        """Failures whose error handler has yet to finish."""
        self.withheld: list[TaskOutcome] = []
        """Finished tasks that are not logged, as their in-place edits could not go with them."""
        self.node_edits: dict[str, Image] | None = None
        """The nodes' in-place edits, as they were before a reducer could add its own."""
        self.is_resumed = False
        """Whether the run began at this step, by continuing from its checkpoint."""
        self.input: dict[str, Any] | None = None
        """For an input step: the input, if it is a plain dict."""
        self.generation = 0
        """How many times the state was replaced by a copy, to undo a failed attempt."""


@dataclass(slots=True)
class Position:
    """Where a graph stands: what a checkpoint stores. Each step makes a new one."""

    values: Values
    nonce: int
    step: int = -2
    source: Source = "input"
    tasks: list[PendingTask] = field(default_factory=list)
    last: list[str] = field(default_factory=list)
    joins: dict[str, list[str]] = field(default_factory=dict)
    deferred: list[str] = field(default_factory=list)
    links: Mapping[str, int] = field(default_factory=dict)
    slot: int = 0
    as_of: int = 0


@dataclass(slots=True)
class CallNesting:
    """Where a subgraph sits among its callers. The defaults are the root graph's."""

    namespace: str = ""
    path: str = ""
    """Inside the root graph's task. Unlike the namespace, it stays the same on a fork."""
    parents: Mapping[str, str] = field(default_factory=dict)
    owner: int = 0
    """Names the call; see `Entered`."""
