"""What the inspector returns. `to_json` turns any of it into plain data.

A field named `place` holds text that every call accepts, and that names one checkpoint for good.
Stored values are decoded without the application's code, so objects are `Placeholder`s.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from forkpoint.engine.calls.tape import CallReport
from forkpoint.storage.records import Source
from forkpoint.storage.retention import FailureReason, ThreadStatus
from forkpoint.timeline.store_access import StoreAccess

Section = Literal["state", "tasks", "questions", "calls", "metadata", "writes", "store"]
"""The part of a checkpoint that a path starts from."""

Form = Literal["mapping", "object", "message", "list", "set", "text", "bytes", "scalar"]
TaskStatus = Literal["pending", "paused", "failed", "done"]
OriginKind = Literal["node", "in_place", "input", "edit", "initial", "pruned", "unrecorded"]


@dataclass(frozen=True, slots=True)
class ThreadSummary:
    """One row of `Timeline.threads`.

    Attributes:
        thread_id: The thread's id.
        status: The status of its latest run.
        node: The node that failed, is waiting, or ran last.
        error: The type and message of the error, if it failed.
        updated_at: When it last ran.
        reason: Why it failed, if it did.
    """

    thread_id: str
    status: ThreadStatus
    node: str | None
    error: str | None
    updated_at: datetime
    reason: FailureReason | None = None


@dataclass(frozen=True, slots=True)
class BranchSummary:
    """One row of `Timeline.branches`.

    Attributes:
        name: The branch's name.
        place: Its last checkpoint.
        step: The checkpoint's step number.
        is_head: Whether the thread continues on this branch.
        status: The status at its last checkpoint.
        node: The node that failed, is waiting, or ran last.
        error: The type and message of the error, if it failed.
        time: When the checkpoint was written.
        calls: The calls recorded on it since it was forked, each with its `source`. None for main.
        reused_answers: The questions that it answered from the recording. None for main.
    """

    name: str
    place: str
    step: int
    is_head: bool
    status: ThreadStatus
    node: str | None
    error: str | None
    time: datetime
    calls: tuple[CallReport, ...] | None = None
    reused_answers: tuple[Question, ...] | None = None


@dataclass(frozen=True, slots=True)
class ShapeEdge:
    """An edge of a `Shape`.

    Attributes:
        source: The node that it leaves.
        target: The node that it leads to. None for a router that declares no destinations.
        kind: A plain edge, one source of a join, or a conditional route.
        label: The router's name for this route, if it has one.
    """

    source: str
    target: str | None
    kind: Literal["edge", "join", "route"]
    label: str | None


@dataclass(frozen=True, slots=True)
class Shape:
    """The graph that wrote a checkpoint.

    Attributes:
        name: The graph's name.
        nodes: The names of its nodes.
        edges: Its edges.
        keys: Its state keys.
    """

    name: str
    nodes: tuple[str, ...]
    edges: tuple[ShapeEdge, ...]
    keys: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Failure:
    """An exception, as it was stored.

    Attributes:
        node: The node that raised it. None if the step failed as a whole.
        type: The name of its class.
        message: Its text.
        traceback: The formatted traceback.
        handled: Whether an error handler took over.
    """

    node: str | None
    type: str
    message: str
    traceback: str
    handled: bool


@dataclass(frozen=True, slots=True)
class SubgraphCall:
    """A task's call of a subgraph.

    Attributes:
        node: The node that called it.
        namespace: The subgraph's checkpoint namespace; empty for the root graph.
        place: The call's latest checkpoint. Pass it to `log` or `show` to look inside.
        step: The checkpoint's step number.
        next: The nodes that run next.
    """

    node: str
    namespace: str
    place: str | None
    step: int | None
    next: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class TaskRun:
    """The outcome of one task.

    Attributes:
        node: The node's name.
        status: How far it got.
        seconds: How long it ran, if that was recorded.
        attempts: How often it was tried.
        tokens: The model tokens that it used.
        error: Its last exception, if any.
        subgraphs: The subgraphs that were called.
        cached: Whether the node cache gave its result.
    """

    node: str
    status: TaskStatus
    seconds: float | None
    attempts: int
    tokens: int
    error: Failure | None
    subgraphs: tuple[SubgraphCall, ...]
    cached: bool = field(default=False, kw_only=True)


@dataclass(frozen=True, slots=True)
class Rails:
    """One row of a drawing of the checkpoint tree, newest at the top. Columns span pages.

    Attributes:
        column: Where the checkpoint's dot is. The head's line is column 0.
        up: A line comes down into the dot, from a child in the same column.
        down: A line leaves the dot for its parent.
        joins: Other columns whose lines end in the dot: the branches that start from it.
        through: Columns whose lines pass by.
    """

    column: int
    up: bool
    down: bool
    joins: tuple[int, ...]
    through: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class LogEntry:
    """One checkpoint of a `LogPage`.

    Attributes:
        id: The checkpoint's id.
        place: The checkpoint, as text that every method accepts.
        parent: The parent's place. None at the start, and where history is `pruned`.
        pruned: Whether its parent has been pruned.
        step: The checkpoint's step number.
        source: What wrote the checkpoint, as in its metadata: "input", "loop", "update" and so on.
        time: When the checkpoint was written.
        ran: The tasks whose step made this checkpoint.
        changed: The state keys that differ from the parent's.
        next: The nodes that run next.
        unfinished: Those of the next tasks that began and did not finish.
        error: The failure that keeps the next step from finishing.
        paused: Whether it has an open interrupt, or a branch waits here.
        labels: The branches that end here.
        branch: The named branch that it was written on.
        is_head: Whether it is the thread's latest checkpoint.
        on_head: It is the head or one of its ancestors.
        edited: It is a manual edit.
        author: The node that the edit acted as.
        rails: How to draw its row of the tree.
    """

    id: str
    place: str
    parent: str | None
    pruned: bool
    step: int
    source: Source
    time: datetime
    ran: tuple[TaskRun, ...]
    changed: tuple[str, ...]
    next: tuple[str, ...]
    unfinished: tuple[TaskRun, ...]
    error: Failure | None
    paused: bool
    labels: tuple[str, ...]
    branch: str | None
    is_head: bool
    on_head: bool
    edited: bool
    author: str | None
    rails: Rails


@dataclass(frozen=True, slots=True)
class LogPage:
    """A page of `Timeline.log`.

    Attributes:
        thread_id: The thread's id.
        namespace: The subgraph's checkpoint namespace; empty for the root graph.
        entries: The checkpoints, newest first.
        next_before: Pass it as `before` for the next page. None on the last.
    """

    thread_id: str
    namespace: str
    entries: tuple[LogEntry, ...]
    next_before: str | None


@dataclass(frozen=True, slots=True)
class Part:
    """A value, or a page of its children. `browse(place, path, section=section)` opens it.

    Attributes:
        section: The part of the checkpoint that `path` starts from.
        path: Where the value is, as in `items[3].price`.
        key: The last step of the path.
        form: What kind of container or leaf it is.
        type: The name of its class.
        size: Children, characters or bytes. None for a scalar.
        preview: The value as one short line.
        folded: True if `value` is not the whole value.
        value: The whole value if it is small, a page of an opened text, and otherwise None.
        offset: The position of the first child or character on this page.
        children: The children on this page.
    """

    section: Section
    path: str
    key: str | int | None
    form: Form
    type: str
    size: int | None
    preview: str
    folded: bool
    value: Any
    offset: int = 0
    children: tuple[Part, ...] = ()


@dataclass(frozen=True, slots=True)
class Task(TaskRun):
    """A task that runs from a checkpoint. It also has the fields of `TaskRun`.

    Attributes:
        id: The task's id.
        sent: Whether a `Send` started it.
        argument: What its Send carried or, for `__start__`, the input.
        result: Its writes by key, or None. A key that it wrote several times holds {"$writes":
            [...]}.
    """

    id: str
    sent: bool
    argument: Any
    result: Any


@dataclass(frozen=True, slots=True)
class Question:
    """One call of `interrupt`.

    Attributes:
        id: The interrupt's id, which `resume` takes as `question`.
        node: The node that called `interrupt`.
        value: The value that it passed.
        schema: The schema of the resume value, or None.
        open: Whether it still waits for a resume value.
        answer: The resume value, once it has one.
    """

    id: str
    node: str
    value: Any
    schema: Any
    open: bool
    answer: Any


@dataclass(frozen=True, slots=True)
class RecordedCall:
    """A model, tool or `@task` call that a replay can reuse.

    Attributes:
        node: The node that made the call.
        kind: What was called.
        name: The name of the model, tool or task.
        tokens: The model tokens that it used.
        nested: Made inside another call, whose tokens include its own.
        reused: Whether its result came from a recording.
        has_result: Whether a result was stored.
        result: The stored result.
        request: What it was asked, if that was stored. For a model: "system", "messages" and
            "settings", which include its tools. For a tool: "arguments".
        stubbed: Whether a stub stood in for it.
        seconds: How long it took, if that was recorded.
        cached: Whether the node cache gave an `@task`'s result.
    """

    node: str
    kind: Literal["model", "tool", "task"]
    name: str
    tokens: int
    nested: bool
    reused: bool
    has_result: bool
    result: Any
    request: Mapping[str, Any] | None = None
    stubbed: bool = False
    seconds: float | None = None
    cached: bool = False


@dataclass(frozen=True, slots=True)
class DeltaWrite:
    """A write to one of LangGraph's DeltaChannel keys, whose value is not stored.

    Attributes:
        key: The state key.
        place: The first checkpoint whose value includes it.
        step: The checkpoint's step number.
        node: The node that wrote it, if one did.
        value: What was written.
        is_whole: It is the key's whole value there, which the later writes build on.
    """

    key: str
    place: str
    step: int
    node: str | None
    value: Any
    is_whole: bool


@dataclass(frozen=True, slots=True)
class CheckpointView:
    """Everything that one checkpoint holds, as `Timeline.show` returns it.

    Attributes:
        thread_id: The thread's id.
        id: The checkpoint's id.
        place: The checkpoint, as text that every method accepts.
        namespace: The subgraph's checkpoint namespace; empty for the root graph.
        parent: The parent's place, if it has one.
        enclosing: In a subgraph, the places of the graphs around it, outermost first.
        branch: The line of history that it was found on; empty if that has no name.
        is_head: Whether it is the thread's latest checkpoint.
        step: The checkpoint's step number.
        source: What wrote the checkpoint, as in its metadata: "input", "loop", "update" and so on.
        author: For a manual edit, the node that it acted as.
        time: When the checkpoint was written.
        state: The state's values by key.
        metadata: The checkpoint's metadata.
        next: The nodes that run next.
        tasks: The tasks that run from it.
        questions: The interrupts that wait for a resume value.
        answered: The interrupts that have one.
        error: The failure that keeps its step from finishing.
        calls: The calls that its tasks recorded.
        subgraphs: The subgraphs that were called.
        may_be_running: A run without a lease stands here: in progress, crashed or at a breakpoint.
        delta_keys: The DeltaChannel keys that `state` lacks. See `Timeline.delta_writes`.
        store: What its tasks read and wrote in the long-term store.
    """

    thread_id: str
    id: str
    place: str
    namespace: str
    parent: str | None
    enclosing: tuple[str, ...]
    branch: str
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
    answered: tuple[Question, ...]
    error: Failure | None
    calls: tuple[RecordedCall, ...]
    subgraphs: tuple[SubgraphCall, ...]
    may_be_running: bool = False
    delta_keys: tuple[str, ...] = ()
    store: tuple[StoreAccess, ...] = ()


@dataclass(frozen=True, slots=True)
class Change:
    """One difference between two states.

    Attributes:
        kind: What happened to the value.
        path: In the second state; for "removed", in the first. For a member of a set, the set's
            path.
        before: The value in the first state.
        after: The value in the second state.
        old_path: Where it was in the first state, if that differs.
        message: The class of the message that this is, or is part of.
    """

    kind: Literal["added", "removed", "changed", "moved"]
    path: str
    before: Any
    after: Any
    old_path: str | None = None
    message: str | None = None


@dataclass(frozen=True, slots=True)
class Step:
    """A checkpoint, and the step that made it.

    Attributes:
        place: The checkpoint, as text that every method accepts.
        step: The checkpoint's step number.
        source: What wrote the checkpoint, as in its metadata: "input", "loop", "update" and so on.
        nodes: The nodes whose step made the checkpoint.
    """

    place: str
    step: int
    source: Source
    nodes: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Bundle:
    """An exported thread's file, as it was written or read.

    Attributes:
        thread_id: The thread's id.
        file: The file's path.
        bytes: Its size.
        checkpoints: How many checkpoints it holds.
        branches: The names of its branches.
        redacted: The keys whose values were removed.
    """

    thread_id: str
    file: str
    bytes: int
    checkpoints: int
    branches: tuple[str, ...]
    redacted: tuple[str, ...]
