"""A thread's root and checkpoints, and where they sit in a store.

Each thread has one clock. Every checkpoint, log entry and value takes its next tick, so all
order in a thread comes from that clock and never from the time of day.

Records are packed by position. A new field goes at the end, with a default.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from hashlib import blake2b
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

from forkpoint.storage.contract import LAST_POSITION, Record, Span, Status
from forkpoint.storage.framing import malformed, new_tuple, seal, unseal
from forkpoint.storage.record_validation import check_for

LAST_TICK = 2**30 - 1
_LAST_MOMENT = 2**57  # Microseconds; a datetime can hold it.


def depth(namespace: str) -> int:
    """How many subgraph calls lie between the root graph and a namespace."""
    return namespace.count("|") + 1 if namespace else 0


def is_address(numbers: Any, count: int = 2) -> bool:
    """Whether it is a list of `count` numbers that starts with a value's lane and position."""
    return (
        type(numbers) is list
        and len(numbers) == count
        and type(numbers[0]) is type(numbers[1]) is type(numbers[-1]) is int
        and 0 <= numbers[0] <= LAST_TICK
        and 0 <= numbers[1] <= LAST_TICK
    )


def is_stored(value: Any) -> bool:
    return type(value) is bytes or is_address(value, 3)


def _is_write(write: list[Any]) -> bool:
    return len(write) in (2, 3) and type(write[0]) is str and is_stored(write[1])


def _is_task(task: list[Any]) -> bool:
    if len(task) != 3 or type(task[0]) is not str or task[1] not in range(TaskKind.HELD + 1):
        return False
    _, kind, detail = task
    if kind == TaskKind.HELD:
        return type(detail) is list and len(detail) == 2 and isinstance(detail[0], str | None)
    if detail is None:
        return True
    if kind == TaskKind.INPUT:
        return are_routes(detail)
    if kind in TaskKind.SENT:
        return type(detail) is list and len(detail) == 3
    return type(detail) is str


def are_routes(routes: Any) -> bool:
    """Whether it is a list of tasks, each as [name, kind, detail, argument]."""
    return type(routes) is list and all(
        type(route) is list and len(route) == 4 and _is_task(route[:3]) for route in routes
    )


StoredWrite: TypeAlias = Annotated[Sequence[Any], _is_write]
"""A key and its Stored value; a third item marks an Overwrite."""

Stored: TypeAlias = bytes | Annotated[list[int], is_stored]
"""A value: its packed image if small, otherwise [lane, position, cost of reading]."""

CONTEXT_KEY = "__context__"
"""In a checkpoint's metadata: what is kept of the run's context. Readers of metadata skip it."""

Source = Literal["input", "loop", "update", "fork"]

# Lanes 0 and 1 are the root graph's checkpoints and logs, and negative pairs are subgraphs'.
# A lane of values is named after a tick, so the clock starts above the lanes kept here.
SHAPES_LANE = 2
ALIASES_LANE = 4
IMPORT_LANE = 5
"""What an import needs to know when it is run again."""
LABELS_LANE = 6
"""The index of run metadata; see `labels`."""
UNLABELED = 0
"""The position there that marks a thread of format 1 in a migrated database."""
FIRST_TICK = 16
ROOT_LANE = 3
"""Only seeds the root's checksum."""

_ID_BASE = 0xC000_0000  # An id starts with a letter, so its prefix never reads as a step number.
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_ID = re.compile(r"[c-f][0-9a-f]{7}-[0-9a-f]{4}-8000-8000-[0-9a-f]{12}")


class TaskKind:
    """Why a task is pending. From SEND on, a node can have several tasks in a step."""

    EDGE = 0
    GOTO = 1
    JOIN = 2
    DEFERRED = 3
    INPUT = 4
    SEND = 5
    GOTO_SEND = 6
    HELD = 7
    """It has finished and its writes are in the state; only its routes are still to be taken."""

    SENT = frozenset({SEND, GOTO_SEND})
    WITH_ARGUMENT = frozenset({INPUT, SEND, GOTO_SEND, HELD})


StoredTask: TypeAlias = str | Annotated[list[Any], _is_task]
"""The node's name for a plain edge, otherwise [name, kind, detail]."""


def task_node(task: StoredTask) -> str:
    return task if isinstance(task, str) else str(task[0])


def task_kind(task: StoredTask) -> int:
    return TaskKind.EDGE if isinstance(task, str) else int(task[1])


def _needs_argument(task: StoredTask) -> bool:
    return type(task) is list and task[1] >= TaskKind.SEND


class Checkpoint(NamedTuple):
    """The state between two steps, and the tasks that run next. It never changes."""

    tick: int
    nonce: int
    """Random for each input, fork and update; the steps that follow inherit it."""
    step: int
    source: Source
    created_at: int
    """Microseconds since 1970, for display only."""
    state: Stored
    """A dict from each state key to its Stored value."""
    tasks: Sequence[StoredTask]
    last: Sequence[str]
    """The nodes that ran last."""
    shape: int
    """An index into Root.shapes."""
    line: int = 0
    """Lanes of values opened before this tick belong to another branch: never extend them."""
    parent: int = 0
    parent_nonce: int | None = None
    """None if it equals `nonce`."""
    metadata: Stored | None = None
    arguments: Stored | None = None
    """A list with one entry for each task whose kind has an argument."""
    input: Sequence[StoredWrite] | None = None
    """The (key, Stored) writes of a pending START task."""
    joins: Mapping[str, Sequence[str]] | None = None
    """For each half-finished join, the nodes that have arrived."""
    deferred: Sequence[str] | None = None
    links: Mapping[str, int] | None = None
    """The checkpoint at which each subgraph with a memory of its own stands, by namespace."""
    author: str | None = None
    """The node that a manual update acted as."""
    branch: int = 0
    """The id of the named branch that it was written on."""
    nesting: Nesting | None = None
    """None in the root graph."""
    imported_id: str | None = None
    """The id that LangGraph gave it. ALIASES_LANE leads from that id to its tick."""
    imported_parent_id: str | None = None
    remainder: Stored | None = None
    """What only LangGraph's engine needs; see `interop.langgraph.remainder`."""
    delta_keys: Sequence[str] | None = None
    """LangGraph's DeltaChannel keys that `state` lacks. Its ancestors' writes make them up."""
    parent_records: int = 0
    """How many records its parent's log has at least, so that a missing one is noticed."""

    @property
    def id(self) -> str:
        return self.imported_id or checkpoint_id(self.tick, self.nonce)

    @property
    def short_id(self) -> str:
        """Unique in its thread, which the start of an imported id is not."""
        return f"{_ID_BASE + self.tick:08x}"

    @property
    def parent_id(self) -> str | None:
        nonce = self.nonce if self.parent_nonce is None else self.parent_nonce
        return (
            (self.imported_parent_id or checkpoint_id(self.parent, nonce)) if self.parent else None
        )

    @property
    def namespace(self) -> str:
        return self.nesting.namespace if self.nesting else ""

    def child(self, tick: int, nonce: int, source: Source, step: int, now: int) -> Checkpoint:
        """A copy that descends from this checkpoint."""
        return self._replace(
            tick=tick,
            nonce=nonce,
            step=step,
            source=source,
            created_at=now,
            parent=self.tick,
            parent_nonce=None if nonce == self.nonce else self.nonce,
            author=None,
            imported_id=None,
            imported_parent_id=self.imported_id,
            parent_records=0,
        )

    def record(self) -> Record:
        lane = checkpoint_lane(self.nesting.namespace) if self.nesting else 0
        if self.imported_id:
            ids = packed_id(self.imported_id), packed_id(self.imported_parent_id)
            fields = (*self[1 : _IDS.start], *ids, *self[_IDS.stop :])
            return seal(lane, self.tick, fields, use_dictionary=True)
        fields = (*self[1:_RARE], self[-1]) if self[_RARE:-1] == _UNUSED else self[1:]
        return seal(lane, self.tick, fields)

    @classmethod
    def read(cls, record: Record, thread_id: str) -> Checkpoint:
        fields: list[Any] = [record.position, *unseal(record, thread_id)]
        is_short = len(fields) == _RARE + 1 and type(fields[-1]) is int
        if len(fields) > _IDS.start:
            fields[_IDS] = map(unpacked_id, fields[_IDS])
        if not check_for(cls)(fields[:_RARE] if is_short else fields):
            raise malformed(record, thread_id)
        found = new_tuple(cls, (*fields[:-1], *_UNUSED, fields[-1])) if is_short else cls(*fields)
        if found.nesting:
            found = found._replace(nesting=Nesting(*found.nesting))
        if not (
            0 <= found.parent < found.tick <= LAST_TICK
            and abs(found.step) <= LAST_TICK
            and abs(found.created_at) < _LAST_MOMENT
            and found.shape >= 0
            and record.lane == (checkpoint_lane(found.namespace) if found.nesting else 0)
            and (found.arguments is not None or not any(map(_needs_argument, found.tasks)))
            and (not found.joins or all(found.joins.values()))
        ):
            raise malformed(record, thread_id)
        return found


_RARE = Checkpoint._fields.index("arguments")
_UNUSED = tuple(Checkpoint._field_defaults[name] for name in Checkpoint._fields[_RARE:-1])
"""Most checkpoints use no field from `arguments` up to the last, and are stored without those."""
_IDS = slice(Checkpoint._fields.index("imported_id"), Checkpoint._fields.index("remainder"))


def packed_id(id: Any) -> Any:
    """A UUID's 16 bytes, or any other id as it is."""
    return bytes.fromhex(id.replace("-", "")) if type(id) is str and _UUID.fullmatch(id) else id


def unpacked_id(id: Any) -> Any:
    if type(id) is not bytes or len(text := id.hex()) != 32:
        return id
    return f"{text[:8]}-{text[8:12]}-{text[12:16]}-{text[16:20]}-{text[20:]}"


class Nesting(NamedTuple):
    """The position of a subgraph's checkpoint within the enclosing graphs."""

    namespace: str
    parents: Mapping[str, str]
    """The id of the current checkpoint of each enclosing graph, outermost first."""
    owner: int
    """Names the call that wrote it; see `task_log.Entered`."""
    slot: int
    """Counts the call's steps. Forks and updates keep it, so resume values match interrupts."""
    as_of: int = 0
    """For an update of a past checkpoint: the tick that it went back to."""


class Branch(NamedTuple):
    id: int
    tip: int
    base: int
    """The id of the named branch that it was forked from, or 0."""
    visible: bool
    """Whether it has been checked out, which puts its checkpoints in the thread's history."""
    status: Status
    node: str | None = None
    error: str | None = None
    reused_answers: Sequence[str] = ()
    """The ids of the questions that a replay answered from the recording."""
    applied: int = 0
    """The store writes that its line held up to this tick have been applied."""


class OpenLog(NamedTuple):
    """A checkpoint that has no child yet to say how long its log is."""

    tick: int
    owner: int
    """The subgraph call that wrote it, or 0."""
    records: int


class SharedValue(NamedTuple):
    digest: bytes
    stored: Stored


class Root(NamedTuple):
    """The one mutable record of a thread."""

    clock: int = FIRST_TICK
    head: int = 0
    shapes: Sequence[int] = ()
    """Positions in SHAPES_LANE."""
    answered: int = 0
    """The checkpoint that last received a resume value."""
    branches: Mapping[str, Branch] = {}
    checked_out: str | None = None
    """The branch that moves with the head."""
    open_logs: Sequence[OpenLog] = ()
    pruned_at: int | None = None
    """No checkpoint after this tick has been pruned. Format 1 does not say."""
    nonce: int = 0
    """Set once LangGraph has written a checkpoint. It tells the thread from a deleted namesake."""
    labeled: int | None = None
    """A digest of the labels that were written last, or 0. None if the thread is not indexed."""
    shared: Sequence[SharedValue] = ()
    """The latest system prompts and tool lists, which later runs need not store again."""
    deleted: Sequence[Branch] = ()
    """Deleted branches that other lines descend from. They still say what is visible."""

    @property
    def has_checkpoints(self) -> bool:
        """LangGraph can store a subgraph's checkpoint before any of the root graph."""
        return bool(self.head or self.nonce)

    @classmethod
    def unpack(cls, data: bytes | None, thread_id: str) -> Root:
        if data is None:
            return cls(labeled=0)
        record = Record(ROOT_LANE, 0, data)
        fields = unseal(record, thread_id)
        if not check_for(cls)(fields):
            raise malformed(record, thread_id)
        root = cls(*fields)
        if not (
            root.head <= root.clock <= LAST_TICK
            and root.clock >= FIRST_TICK
            and (root.checked_out is None or root.checked_out in root.branches)
            and all(0 <= position <= LAST_POSITION for position in root.shapes)
        ):
            raise malformed(record, thread_id)
        if root.open_logs:
            root = root._replace(open_logs=[OpenLog(*log) for log in root.open_logs])
        if root.deleted:
            root = root._replace(deleted=[Branch(*branch) for branch in root.deleted])
        if not root.branches:
            return root
        return root._replace(branches={name: Branch(*b) for name, b in root.branches.items()})


def digest(text: str, size: int) -> bytes:
    return blake2b(text.encode(errors="surrogatepass"), digest_size=size).digest()


@lru_cache(maxsize=256)
def checkpoint_lane(namespace: str) -> int:
    return -2 - 2 * (int.from_bytes(digest(namespace, 8)) >> 4) if namespace else 0


def log_span(namespace: str, first: int, last: int) -> Span:
    """The logs of the checkpoints from tick `first` to tick `last`.

    A log record's position is its checkpoint's tick in the high half, and its own in the low.
    """
    return Span(checkpoint_lane(namespace) + 1, first << 32, (last + 1 << 32) - 1)


def checkpoint_id(tick: int, nonce: int) -> str:
    """A UUID that sorts by age within its thread, and says where its record is."""
    text = f"{nonce:016x}"
    return f"{_ID_BASE + tick:08x}-{text[:4]}-8000-8000-{text[4:]}"


def tick_of(checkpoint_id: str) -> int | None:
    return int(checkpoint_id[:8], 16) - _ID_BASE if _ID.fullmatch(checkpoint_id) else None


def alias_position(imported_id: str) -> int:
    """Where ALIASES_LANE holds the ticks of this id: one for each namespace that uses it."""
    return int.from_bytes(digest(imported_id, 8)) >> 1


def ticks_with_prefix(prefix: str) -> tuple[int, int] | None:
    """The first and the last tick whose checkpoint id could start with this text."""
    if not re.fullmatch(r"[c-f][0-9a-f]*", start := prefix[:8]):
        return None
    return int(start.ljust(8, "0"), 16) - _ID_BASE, int(start.ljust(8, "f"), 16) - _ID_BASE


def task_id(nonce: int, step: int, index: int) -> str:
    """The same on every run of a step, even if a crash lost its checkpoint; new on a fork."""
    return as_uuid(f"{nonce} {step} {index}")


def as_uuid(name: str) -> str:
    text = digest(name, 15).hex()
    return f"{text[:8]}-{text[8:12]}-8{text[12:15]}-8{text[15:18]}-{text[18:]}"


def interrupt_id(root_task_id: str, path: str, checkpoint: int) -> str:
    """32 hex digits, from which `asked_at` recovers the root graph's checkpoint."""
    text = digest(f"{root_task_id} {path}", 12).hex()
    return f"{text}{int(text[:8], 16) ^ checkpoint:08x}"


def asked_at(interrupt_id: str) -> int:
    return (int(interrupt_id[:8], 16) ^ int(interrupt_id[24:], 16)) & 0x3FFF_FFFF
