"""A checkpoint's log: what happened to its tasks, in order. Entries are only ever added.

`task` is an index into the checkpoint's tasks. A `path` names a place inside a task of the
root graph (a question, a subgraph call or an @task call), and stays the same on a fork.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias
from uuid import UUID

from forkpoint.storage.contract import Record
from forkpoint.storage.framing import malformed, new_tuple, seal, unseal
from forkpoint.storage.record_validation import check_for
from forkpoint.storage.records import Stored, StoredWrite, checkpoint_lane

WHOLE_STEP = -1
"""The `task` of a failure that belongs to no one task."""

LONGEST_SUMMARY = 300
"""The most characters of an error that a thread's summary holds."""

Stage = Literal["node", "handled", "apply", "route"]
"""Where a task failed: in its node (and a handler follows), in a reducer or in a router."""


class Finished(NamedTuple):
    task: int
    started: int
    """Microseconds after the checkpoint was created."""
    duration: int
    """Microseconds."""
    attempts: int
    writes: Sequence[StoredWrite]
    routes: Stored | None = None
    """Left out when the next checkpoint, which has them, is committed together with this."""
    routed: bool = True
    handler: str | None = None
    """The error handler that produced this result."""
    edits: Mapping[str, Stored] | None = None
    """The keys that it, or a task that had finished before it, edited in place."""
    links: Mapping[str, int] | None = None
    cached: bool = False
    """The node cache gave the result, so the node did not run."""


class Failed(NamedTuple):
    task: int
    started: int
    duration: int
    attempts: int
    type: str
    message: str
    text: str
    """The exception's repr."""
    traceback: str
    stage: Stage = "node"
    exception: Stored | None = None
    """For an error handler that runs after a resume."""

    @property
    def summary(self) -> str:
        return error_line(self.type.rpartition(".")[2], self.message)


def error_line(class_name: str, message: str) -> str:
    """An error in one line: its class and the first line of its message."""
    first_line = message.strip().partition("\n")[0]
    return f"{class_name}: {first_line}".rstrip(": ")


class StoredQuestion(NamedTuple):
    id: str
    path: str
    value: Stored
    schema: Stored | None
    tick: int
    """When the interrupt was first raised."""


class Asked(NamedTuple):
    """The task paused: on these interrupts, or on a subgraph's breakpoint if there are none."""

    task: int
    questions: Sequence[StoredQuestion]
    inherited: bool = False
    """Raised before `update_state`. It can still be resumed, but snapshots leave it out."""


class Answered(NamedTuple):
    """Logged at the root graph's checkpoint, however deeply the interrupt is nested."""

    task: int
    path: str
    value: Stored | None
    """None withdraws a resume value that failed validation."""
    inherited: bool = False
    """Given before `update_state`, so it applies only if the interrupt's value is unchanged."""


class Entered(NamedTuple):
    """The task called a subgraph, which stands at the last checkpoint that `owner` wrote."""

    task: int
    path: str
    namespace: str
    owner: int
    start: int = 0
    """Where the subgraph stands until `owner` has written one."""
    remembers: bool = False


class Returned(NamedTuple):
    """An @task call finished."""

    task: int
    path: str
    name: str
    value: Stored
    links: Mapping[str, int] | None = None
    cached: bool = False


class Called(NamedTuple):
    """A call whose result a recorded replay can reuse. A live run never reads it."""

    task: int
    path: str
    kind: Literal["model", "tool", "task"]
    name: str
    key: bytes
    """A digest of `request`, without generated ids, and of `rest`."""
    value: Stored | None
    """None if the call raised, or its result could not be stored."""
    tokens: int
    """For a tool or a task: those of the model calls inside it."""
    execution: int
    """Equal for the calls that one attempt of the task made."""
    nested: bool = False
    """Made inside another recorded call, which counts its tokens too."""
    reused: bool = False
    reenters: bool = False
    """The tool ran a graph, so a replay runs it again and judges the calls inside."""
    stubbed: bool = False
    rest: bytes | None = None
    """A digest of the inputs that `request` leaves out. None for a key by format 1's rule."""
    request: Mapping[str, Stored] | None = None
    """A model's "settings", "system" and "messages", or a tool's "arguments". The messages are
    edits of a list in the state where they can be."""
    started: int = 0
    """Microseconds since 1970. Equal calls are reused in this order."""
    duration: int = 0


class Suspended(NamedTuple):
    """A tool or a task raised an interrupt. A replay that reuses its result does not ask again."""

    task: int
    path: str
    key: bytes
    """As in `Called`."""


StoreOperation = Literal["get", "search", "list_namespaces", "put", "delete"]


class Accessed(NamedTuple):
    """The task read or wrote the long-term store. A live run never reads it."""

    task: int
    path: str
    operation: StoreOperation
    value: Stored
    """A dict of the "request" and, for a read, the "result"."""
    execution: int
    """As in `Called`."""
    started: int
    """Microseconds since 1970."""
    calls: Sequence[int] = ()
    """The `started` of each recorded call that it was made inside."""
    reused: bool = False
    """A read that a recording answered, or a write of a call that was reused."""
    held: str | None = None
    """For a write that a trial kept from a store: that store's name in `Application.stores`."""
    is_whole: bool = True
    """False if `value` lacks something that could not be stored, or may have been redacted."""

    @property
    def is_write(self) -> bool:
        return self.operation in ("put", "delete")


class Started(NamedTuple):
    """A subgraph's manual checkpoint was run, so running it again takes a fork."""

    task: int = WHOLE_STEP


class Invoked(NamedTuple):
    """An @task or subgraph call began. A later attempt of the caller finds it by its inputs."""

    task: int
    path: str
    """The caller's path."""
    stem: str
    ordinal: int
    """The call's own path is `{path}/{stem}{ordinal}`."""
    number: int
    """Among all the caller's @task calls, or all its subgraph calls."""
    graph: int
    """The subgraph's fingerprint, or 0 for an @task."""
    key: bytes
    """A digest of its inputs."""
    thread: int
    """Numbers the OS threads or asyncio tasks that made calls. The node's own is 0."""
    started: int
    """Milliseconds after the caller's attempt began."""
    inherited: bool = False
    """Made before the state was updated, so its inputs are expected to differ."""


class Written(NamedTuple):
    """One `put_writes` of LangGraph, kept for its engine. The other events say what it means."""

    task: int
    """WHOLE_STEP if the writes belong to none of the checkpoint's tasks."""
    task_id: bytes | str
    """A UUID's 16 bytes, or any other id as it is."""
    path: str | None
    """None for the path that follows from `task`."""
    writes: Sequence[StoredWrite]
    numbers: Sequence[int] | None = None
    """LangGraph's index of each write, unless they count up from 0."""
    is_update: bool = False
    """The writes hold a Command's update or goto, which the checkpoint does not show yet."""

    @property
    def id(self) -> str:
        given = self.task_id
        return given if isinstance(given, str) else str(UUID(bytes=given.rjust(16)[:16]))


Event: TypeAlias = (
    Called
    | Started
    | Finished
    | Failed
    | Asked
    | Answered
    | Entered
    | Returned
    | Invoked
    | Written
    | Accessed
    | Suspended
)

_TYPES: tuple[type[Event], ...] = (
    Finished,
    Failed,
    Asked,
    Answered,
    Entered,
    Returned,
    Started,
    Called,
    Invoked,
    Written,
    Accessed,
    Suspended,
)
_CODES = {kind: code for code, kind in enumerate(_TYPES)}


def log_record(namespace: str, checkpoint: int, tick: int, events: Iterable[Event]) -> Record:
    lane = checkpoint_lane(namespace) + 1 if namespace else 1
    fields = [(_CODES[type(event)], *event) for event in events]
    is_langgraphs = bool(fields) and fields[0][0] == _CODES[Written]
    return seal(lane, checkpoint << 32 | tick, fields, use_dictionary=is_langgraphs)


def stored_values(event: Event) -> Iterator[Stored | None]:
    """Every value that reading `event` needs."""
    if isinstance(event, Finished):
        yield from (write[1] for write in event.writes)
        yield from (event.edits or {}).values()
        yield event.routes
    elif isinstance(event, Written):
        yield from (write[1] for write in event.writes)
    elif isinstance(event, Failed):
        yield event.exception
    elif isinstance(event, Asked):
        for question in event.questions:
            yield from (question.value, question.schema)
    elif isinstance(event, Called):
        yield from (event.value, *(event.request or {}).values())
    elif isinstance(event, Answered | Returned | Accessed):
        yield event.value


class Log:
    """The entries of one checkpoint's log, and where they leave each task."""

    def __init__(self) -> None:
        self.entries: list[tuple[int, Event]] = []
        self.last_tick = self.records = 0
        self.has_run = False
        self.finished: dict[int, Finished] = {}
        self.failed: dict[int, Failed] = {}
        self.handled: dict[int, Failed] = {}
        """The failures that went to an error handler, also if that then failed itself."""
        self.asked: dict[int, Asked] = {}
        self.answers: dict[tuple[int, str], Answered] = {}
        self.refused: set[int] = set()
        """The tasks of which a resume value has failed validation."""
        self.unsettled: set[int] = set()
        """Finished tasks whose writes could not be applied or whose router failed."""

    def read(self, record: Record, thread_id: str) -> None:
        events: list[Event] = []
        for entry in unseal(record, thread_id):
            code = entry[0] if type(entry) is list and entry else None
            kind = _TYPES[code] if type(code) is int and 0 <= code < len(_TYPES) else None
            if kind is None or not check_for(kind)(fields := entry[1:]):
                raise malformed(record, thread_id)
            event = new_tuple(kind, fields) if len(fields) == len(kind._fields) else kind(*fields)
            if isinstance(event, Asked):
                event = event._replace(questions=[StoredQuestion(*q) for q in event.questions])
            events.append(event)
        self.add(record.position & 0xFFFF_FFFF, events)

    def add(self, tick: int, events: Iterable[Event]) -> None:
        self.last_tick, self.records = tick, self.records + 1
        for event in events:
            self.entries.append((tick, event))
            task = event.task
            if isinstance(event, Started):
                self.has_run = True
            elif isinstance(event, Finished):
                self.finished[task] = event
                self.unsettled.discard(task)
            elif isinstance(event, Failed):
                self.failed[task] = event
                if event.stage == "handled":
                    self.handled[task] = event
                if event.stage in ("apply", "route"):
                    self.unsettled.add(task)
                else:
                    self.finished.pop(task, None)
            elif isinstance(event, Asked):
                self.asked[task] = event
                for question in event.questions:  # An answer that no longer fitted is gone.
                    self.answers.pop((task, question.path), None)
            elif isinstance(event, Answered) and event.value is None:
                self.answers.pop((task, event.path), None)
                self.refused.add(task)
            elif isinstance(event, Answered):
                self.answers[task, event.path] = event

    def is_done(self, task: int) -> bool:
        return task in self.finished and task not in self.unsettled

    def error_of(self, task: int) -> Failed | None:
        """A task's own failure, which comes before that of its error handler."""
        return self.handled.get(task) or self.failed.get(task)

    def edits(self, tasks: Container[int]) -> dict[str, Stored]:
        """The keys that these finished tasks edited in place, as they were last logged."""
        results = (e for _, e in self.entries if isinstance(e, Finished) and e.task in tasks)
        return {key: stored for result in results for key, stored in (result.edits or {}).items()}

    def every_question(self) -> list[tuple[tuple[int, str], StoredQuestion]]:
        """Every interrupt raised at this checkpoint, with its task and path."""
        asked = (event for _, event in self.entries if isinstance(event, Asked))
        return [((event.task, q.path), q) for event in asked for q in event.questions]

    def questions(self) -> dict[tuple[int, str], StoredQuestion]:
        return dict(self.every_question())

    def open_questions(self) -> dict[tuple[int, str], StoredQuestion]:
        return {
            (task, question.path): question
            for task, asked in sorted(self.asked.items())
            for question in asked.questions
            if not self.is_done(task) and (task, question.path) not in self.answers
        }

    def ran_since(self, tick: int) -> list[int]:
        """The tasks that finished, failed or paused after a tick."""
        ended = (
            e for t, e in self.entries if t > tick and isinstance(e, Finished | Failed | Asked)
        )
        return sorted({event.task for event in ended} - {WHOLE_STEP})

    def written(self) -> list[Written]:
        return [event for _, event in self.entries if isinstance(event, Written)]

    def calls(self) -> list[Entered]:
        return [event for _, event in self.entries if isinstance(event, Entered)]
