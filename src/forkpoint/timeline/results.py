"""What the inspector returns. `to_json` turns any of it into plain data.

A field named `place` holds text that every call accepts, and that names one checkpoint for good.
Stored values are decoded without the application's code, so objects are `Placeholder`s.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from forkpoint.storage.records import Source
from forkpoint.storage.retention import FailureReason, ThreadStatus

Section = Literal["state", "tasks", "questions", "calls", "metadata"]
"""The part of a checkpoint that a path starts from."""

Form = Literal["mapping", "object", "message", "list", "set", "text", "bytes", "scalar"]
TaskStatus = Literal["pending", "paused", "failed", "done"]
OriginKind = Literal["node", "in_place", "input", "edit", "initial", "pruned", "unrecorded"]


@dataclass(frozen=True, slots=True)
class ThreadSummary:
    thread_id: str
    status: ThreadStatus
    node: str | None
    """The node that failed, is waiting, or ran last."""
    error: str | None
    updated_at: datetime
    reason: FailureReason | None = None
    """Why it failed, if it did."""


@dataclass(frozen=True, slots=True)
class BranchSummary:
    name: str
    place: str
    """Its last checkpoint."""
    step: int
    is_head: bool
    status: ThreadStatus
    node: str | None
    error: str | None
    time: datetime


@dataclass(frozen=True, slots=True)
class ShapeEdge:
    source: str
    target: str | None
    """None for a router that does not declare where it can lead."""
    kind: Literal["edge", "join", "route"]
    label: str | None


@dataclass(frozen=True, slots=True)
class Shape:
    """The graph that wrote a checkpoint."""

    name: str
    nodes: tuple[str, ...]
    edges: tuple[ShapeEdge, ...]
    keys: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Failure:
    node: str | None
    """None if the step failed as a whole."""
    type: str
    message: str
    traceback: str
    handled: bool
    """An error handler took over."""


@dataclass(frozen=True, slots=True)
class SubgraphCall:
    node: str
    namespace: str
    place: str | None
    """Where the call stands. Pass it to `log` or `show` to look inside."""
    step: int | None
    next: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class TaskRun:
    """What became of one task."""

    node: str
    status: TaskStatus
    seconds: float | None
    attempts: int
    tokens: int
    error: Failure | None
    subgraphs: tuple[SubgraphCall, ...]


@dataclass(frozen=True, slots=True)
class Rails:
    """One row of a drawing of the checkpoint tree, newest at the top. Columns span pages."""

    column: int
    """Where the checkpoint's dot is. The head's line is column 0."""
    up: bool
    """A line comes down into the dot, from a child in the same column."""
    down: bool
    """A line leaves the dot for its parent."""
    joins: tuple[int, ...]
    """Other columns whose lines end in the dot: the branches that start from it."""
    through: tuple[int, ...]
    """Columns whose lines pass by."""


@dataclass(frozen=True, slots=True)
class LogEntry:
    id: str
    place: str
    parent: str | None
    """The parent's place. None at the start, and where history is `pruned`."""
    pruned: bool
    step: int
    source: Source
    time: datetime
    ran: tuple[TaskRun, ...]
    """The tasks whose step made this checkpoint."""
    changed: tuple[str, ...]
    next: tuple[str, ...]
    unfinished: tuple[TaskRun, ...]
    """Those of the next tasks that began and did not finish."""
    error: Failure | None
    paused: bool
    """It has an open question, or a line of history waits here."""
    labels: tuple[str, ...]
    """The branches that end here."""
    branch: str | None
    """The named branch that it was written on."""
    is_head: bool
    on_head: bool
    """It is the head or one of its ancestors."""
    edited: bool
    """It is a manual edit."""
    author: str | None
    """The node that the edit acted as."""
    rails: Rails


@dataclass(frozen=True, slots=True)
class LogPage:
    thread_id: str
    namespace: str
    entries: tuple[LogEntry, ...]
    next_before: str | None
    """Pass it as `before` for the next page. None on the last."""


@dataclass(frozen=True, slots=True)
class Part:
    """A value, or a page of its children. `browse(place, path, section=section)` opens it."""

    section: Section
    path: str
    key: str | int | None
    """The last step of the path."""
    form: Form
    type: str
    size: int | None
    """Children, characters or bytes. None for a scalar."""
    preview: str
    folded: bool
    """True if `value` is not the whole value."""
    value: Any
    """The whole value if it is small, a page of an opened text, and otherwise None."""
    offset: int = 0
    children: tuple[Part, ...] = ()


@dataclass(frozen=True, slots=True)
class Task(TaskRun):
    """A task that runs from a checkpoint."""

    id: str
    sent: bool
    argument: Any
    """What its Send carried or, for `__start__`, the input."""
    result: Any
    """Its writes by key, or None. A key that it wrote several times holds {"$writes": [...]}."""


@dataclass(frozen=True, slots=True)
class Question:
    id: str
    node: str
    value: Any
    schema: Any
    open: bool
    answer: Any


@dataclass(frozen=True, slots=True)
class RecordedCall:
    node: str
    kind: Literal["model", "tool", "task"]
    name: str
    tokens: int
    nested: bool
    """Made inside another call, whose tokens include its own."""
    reused: bool
    has_result: bool
    result: Any


@dataclass(frozen=True, slots=True)
class CheckpointView:
    thread_id: str
    id: str
    place: str
    namespace: str
    parent: str | None
    enclosing: tuple[str, ...]
    """In a subgraph, the places of the graphs around it, outermost first."""
    branch: str
    """The line of history that it was found on; empty if that has no name."""
    is_head: bool
    step: int
    source: Source
    author: str | None
    time: datetime
    state: Mapping[str, Any]
    metadata: Any
    next: tuple[str, ...]
    tasks: tuple[Task, ...]
    questions: tuple[Question, ...]
    """Those that are open."""
    answered: tuple[Question, ...]
    error: Failure | None
    calls: tuple[RecordedCall, ...]
    subgraphs: tuple[SubgraphCall, ...]


@dataclass(frozen=True, slots=True)
class Change:
    kind: Literal["added", "removed", "changed", "moved"]
    path: str
    """In the second state; for "removed", in the first. For a member of a set, the set's path."""
    before: Any
    after: Any
    old_path: str | None = None
    """Where it was in the first state, if that differs."""
    message: str | None = None
    """The class of the message that this is, or is part of."""


@dataclass(frozen=True, slots=True)
class Step:
    place: str
    step: int
    source: Source
    nodes: tuple[str, ...]
    """The nodes whose step made the checkpoint."""


@dataclass(frozen=True, slots=True)
class StepPair:
    a: Step | None
    b: Step | None


@dataclass(frozen=True, slots=True)
class Divergence:
    base: str | None
    """The last checkpoint that both lines share. None for two threads."""
    first: StepPair | None
    """The first steps that differ, or None if the lines agree throughout."""
    reason: Literal["edit", "route", "state", "length"] | None
    changes: tuple[Change, ...]
    """How the states differ after those steps."""
    agreed: int
    """How many steps after `base` ran the same nodes with the same outcome."""
    steps: tuple[StepPair, ...]
    """The two lines aligned by node, from shortly before `first`."""
    truncated: bool


@dataclass(frozen=True, slots=True)
class Diff:
    a: str
    b: str
    changes: tuple[Change, ...]
    divergence: Divergence | None
    """None if one checkpoint descends from the other."""


@dataclass(frozen=True, slots=True)
class Origin:
    """The last change to a value."""

    kind: OriginKind
    place: str
    """The first checkpoint that has the value."""
    step: int
    time: datetime
    node: str | None = None
    """The innermost node. For an "edit", the node that it acted as."""
    via: tuple[str, ...] = ()
    """The subgraph nodes around `node`, outermost first."""
    inner_place: str | None = None
    """The first checkpoint of the innermost subgraph that has the value."""
    others: tuple[str, ...] = ()
    """Other tasks of the step that had, or may have had, a part in it."""
    note: str | None = None
    """A sentence for people, wherever the kind is not simply "node"."""


@dataclass(frozen=True, slots=True)
class BlameLine:
    path: str
    preview: str
    origin: Origin


@dataclass(frozen=True, slots=True)
class Blame:
    place: str
    subject: BlameLine | None
    """The path that was asked about; None for the whole state."""
    lines: tuple[BlameLine, ...]
    """Its keys or items, from `offset`."""
    offset: int
    total: int


@dataclass(frozen=True, slots=True)
class Bisection:
    first_bad: Step | None
    last_good: Step | None
    changes: tuple[Change, ...]
    """What the step to `first_bad` changed."""
    checked: int
    skipped: int
    """States in which the predicate missed a key or an index. They count as good."""
    pruned: bool
    """Earlier checkpoints are gone, and may have been bad too."""


@dataclass(frozen=True, slots=True)
class Bundle:
    """A thread's file, as it was written or read."""

    thread_id: str
    file: str
    bytes: int
    checkpoints: int
    branches: tuple[str, ...]
    redacted: tuple[str, ...]
