"""The JSON API's response bodies, besides the timeline's own results, and its errors."""

from __future__ import annotations

import json
from dataclasses import dataclass, fields, is_dataclass
from datetime import datetime
from typing import Any

from starlette.responses import Response

from forkpoint.errors import (
    StorageError,
    ThreadBusyError,
    UnknownCheckpointError,
    UnknownInterruptError,
    UnknownPlaceError,
    UnknownThreadError,
)
from forkpoint.storage.contract import Status
from forkpoint.storage.records import Source
from forkpoint.timeline import BranchSummary, Failure, Shape, StepPair, TaskRun, to_json
from forkpoint.timeline.messages import BlockKind
from forkpoint.timeline.queries.search import Around
from forkpoint.timeline.queries.versions import Upheaval
from forkpoint.timeline.results import Form
from forkpoint.timeline.tracebacks import StackFrame
from forkpoint.timeline.word_diff import WordDiff
from forkpoint.web.queue import QueuePage


@dataclass(frozen=True)
class Problem:
    """Why a request was refused."""

    message: str
    field: str | None = None
    """The request's field that is at fault."""


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Block:
    """One part of a message."""

    kind: BlockKind
    name: str | None
    """The tool that is called, or the type of an attachment or of an unknown block."""
    call_id: str | None
    text: str
    """Its words, or a call's arguments."""
    cut: bool
    """Whether there is more at `path`."""
    path: str
    note: str | None
    failed: bool


@dataclass(frozen=True)
class Message:
    """A chat message, whether it is stored as an object or as a dict."""

    role: str
    name: str | None
    text: str
    cut: bool
    """Only the start of its content is in `text`."""
    failed: bool
    tool_calls: tuple[ToolCall, ...]
    answers: str | None
    """The id of the tool call that this is the result of."""
    blocks: tuple[Block, ...] = ()
    more: int = 0
    """How many blocks are left out."""


@dataclass
class Value:
    """A stored value, with a page of its children or of its text if it has been opened."""

    path: str
    key: str | None
    form: Form
    type: str
    size: int | None
    """Children, characters or bytes. None for a scalar."""
    preview: str
    message: Message | None
    offset: int = 0
    text: str | None = None
    children: list[Value] | None = None
    is_chat: bool = False
    """Whether it is a list of messages."""


@dataclass(frozen=True)
class Editable:
    """A value as the text that a fork's edit takes."""

    json: str | None
    """None if it is too large to edit whole."""
    exact: bool
    """False if JSON lacks one of its types, so that an edit would change that type."""


@dataclass(frozen=True)
class EditableMessage(Editable):
    """A message, or a part of one, that has one text."""

    text: str
    text_path: str
    """The path to edit, to change `text` and nothing else."""


@dataclass(frozen=True)
class Difference:
    """One change, with both sides as text. A large value is a preview."""

    kind: str
    path: str
    old_path: str | None
    before: str | None
    after: str | None
    old: Value | None = None
    """The value before, where `before` is not all there is to see."""
    new: Value | None = None
    words: WordDiff | None = None
    """For two short texts. /api/words compares long ones."""


@dataclass(frozen=True)
class Differences:
    """The first changes between two states."""

    changes: tuple[Difference, ...] = ()
    keys: tuple[str, ...] = ()
    """Every state key that differs, even if `changes` is cut short."""
    more: bool = False
    note: str | None = None
    """Why some keys are compared by their writes."""
    a: str | None = None
    """The place of the first state."""
    b: str | None = None


@dataclass(frozen=True)
class CallView:
    """A recorded call. The section "calls" has `[index].request` and `[index].result`."""

    index: int
    node: str
    kind: str
    name: str
    tokens: int
    reused: bool
    has_result: bool
    has_request: bool = False
    stubbed: bool = False
    seconds: float | None = None
    cached: bool = False


@dataclass(frozen=True)
class Work:
    """The tasks that run from a checkpoint. Their values are in its section "tasks"."""

    place: str
    tasks: tuple[TaskRun, ...]
    calls: tuple[CallView, ...]
    arguments: tuple[str | None, ...] = ()
    """For each task, a preview of what its Send carried."""
    memories: int = 0
    """How often they used the long-term store."""


@dataclass(frozen=True)
class QuestionView:
    """A question. Its values are in the section "questions"."""

    id: str
    node: str
    open: bool
    value: Value
    answer: Value
    expected: Value | None
    """The answer's schema."""


@dataclass(frozen=True)
class Snapshot:
    """One checkpoint, with what led to it."""

    thread_id: str
    place: str
    namespace: str
    parent: str | None
    enclosing: tuple[Around, ...]
    branch: str
    """The line of history that it was found on; empty if that has no name."""
    step: int
    source: Source
    author: str | None
    time: datetime
    nodes: tuple[str, ...]
    """The nodes whose step made it."""
    next: tuple[str, ...]
    error: Failure | None
    frames: tuple[StackFrame, ...]
    """Where the user's own code raised the error, outermost first."""
    state: Value
    differences: Differences
    """From its parent."""
    ran: Work | None
    pending: Work
    questions: tuple[QuestionView, ...]
    shape: Shape
    may_be_running: bool = False
    """A run without a lease stands here: in progress, crashed or at a breakpoint."""
    writes: Value | None = None
    """The section "writes", if a DeltaChannel key has no value."""


@dataclass(frozen=True)
class Side:
    place: str
    step: int
    nodes: tuple[str, ...]
    next: tuple[str, ...]
    branch: str
    error: Failure | None
    status: str | None = None
    """As a branch has one. None for a checkpoint that a run has passed."""


@dataclass(frozen=True)
class Parting:
    """Where two lines of history part ways."""

    base: str | None
    first: StepPair | None
    reason: str | None
    changes: tuple[Difference, ...]
    steps: tuple[StepPair, ...]
    truncated: bool
    a: str | None = None
    """The place of the first state that `changes` compares."""
    b: str | None = None


@dataclass(frozen=True)
class Comparison:
    a: Side
    b: Side
    differences: Differences
    parting: Parting | None
    """None if one checkpoint descends from the other."""


@dataclass
class BackgroundRun:
    """An action that this server started."""

    id: int
    thread_id: str
    branch: str
    ended: bool = False
    summary: str | None = None
    """How it ended, in a sentence."""
    problem: str | None = None
    """Why it was refused, or stopped without recording a failure."""
    policy: dict[str, Any] | None = None
    """The request's choices about calls, answers and turns."""
    action: str = ""
    status: Status | None = None
    """How it ended."""
    ticket: str | None = None


@dataclass(frozen=True)
class Cancellation:
    cancelled: bool
    """False if the action had started."""


@dataclass(frozen=True)
class HeldWrite:
    """A write that a branch has kept from the long-term store."""

    node: str
    operation: str
    namespace: tuple[str, ...]
    key: str | None
    preview: str


@dataclass(frozen=True)
class Health:
    problem: str | None
    """Why the database cannot be read."""


@dataclass(frozen=True)
class Preflight:
    """What to know before running from a place."""

    missing_context: str | None
    """What the run would lack of the original's context."""
    stubs: tuple[str, ...]
    """The tools and tasks that have a stub in a trial."""
    is_trial: bool
    """Whether the place is on a branch that is not checked out."""
    later_turns: int = 0
    """How many inputs its line got after it."""
    answered: tuple[str, ...] = ()
    """The nodes whose questions were answered after it, which a trial may answer alike."""


@dataclass(frozen=True)
class Pulse:
    """What changes while a thread runs. It is cheap enough to ask for every second."""

    branches: tuple[BranchSummary, ...]
    """Without their calls and answers, which /api/branch gives."""
    runs: tuple[BackgroundRun, ...]


@dataclass(frozen=True)
class ThreadState:
    """All that an open page needs to know whether what it shows still holds."""

    runs: tuple[BackgroundRun, ...]
    queue: QueuePage
    branches: tuple[BranchSummary, ...] = ()
    version: str | None = None
    """It changes with every commit."""
    upheaval: Upheaval | None = None
    """What has happened since the version that was given, other than progress."""
    missing: str | None = None
    """Set if there is no such thread."""


_STATUSES: tuple[tuple[tuple[type[Exception], ...], int], ...] = (
    ((UnknownThreadError, UnknownPlaceError, UnknownCheckpointError), 404),
    ((ThreadBusyError, UnknownInterruptError), 409),
    ((StorageError,), 503),
)


class RequestError(Exception):
    """Refuses a request with an HTTP status, before anything has changed."""

    def __init__(self, status: int, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.status, self.field = status, field


def document(result: Any, status: int = 200) -> Response:
    # ASCII, since stored text may hold half of a surrogate pair, which UTF-8 cannot.
    body = json.dumps(result, default=_plain, separators=(",", ":"))
    return Response(body, status, media_type="application/json")


def _plain(value: Any) -> Any:
    """One level at a time, which leaves long lists to the encoder's C code."""
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return to_json(value)


def status_of(error: Exception) -> int:
    if isinstance(error, RequestError):
        return error.status
    return next((status for kinds, status in _STATUSES if isinstance(error, kinds)), 400)


def refusals(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """For the OpenAPI description."""
    return {status: {"model": Problem} for status in (400, 401, 404, 422, 503, *statuses)}
