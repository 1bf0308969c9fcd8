"""The typed context of a run: what was asked for, and where each graph in it stands."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from forkpoint.codec import Image
from forkpoint.engine.blueprint import Blueprint, Task, View
from forkpoint.engine.channels import Values, Write, initial_values, select
from forkpoint.engine.driver.effects import Commit, Program, Settle
from forkpoint.engine.driver.parallel import ThreadCalls
from forkpoint.engine.interrupts import Questions
from forkpoint.engine.output.streams import Streams
from forkpoint.engine.output.telemetry import Span
from forkpoint.runtime import RunControl
from forkpoint.storage.contract import Status
from forkpoint.storage.fork_writer import new_nonce
from forkpoint.storage.framing import new_tuple
from forkpoint.storage.leases import Lease, enclosing_leases
from forkpoint.storage.records import Kind, Source, checkpoint_id, task_id
from forkpoint.storage.saver import BaseCheckpointSaver
from forkpoint.storage.session import Session
from forkpoint.storage.task_log import Entered, Invoked, Stage
from forkpoint.types import Durability

if TYPE_CHECKING:
    from concurrent.futures import Future

    from forkpoint.engine.calls.recorded_calls import FrozenCall, Tape
    from forkpoint.engine.recorder.checkpoint_writer import Recorder
    from forkpoint.engine.recorder.log_writer import FrozenWrite
    from forkpoint.engine.task_context import Scope
    from forkpoint.errors import GraphInterrupt
    from forkpoint.interop.langchain.callbacks import Trace

DEFAULT_RECURSION_LIMIT = 10_007
MAX_SUBGRAPH_DEPTH = 150


@dataclass(slots=True)
class Options:
    config: dict[str, Any]
    """Not read by the engine, only handed on to nodes."""
    output_keys: str | tuple[str, ...]
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """Stored with each checkpoint."""
    context: Any = None
    store: Any = None
    control: RunControl = field(default_factory=RunControl)
    recursion_limit: int = DEFAULT_RECURSION_LIMIT
    max_concurrency: int | None = None
    step_timeout: float | None = None
    interrupt_before: Container[str] = ()
    interrupt_after: Container[str] = ()


class Run:
    """What a root graph and its subgraphs share."""

    def __init__(
        self,
        saver: BaseCheckpointSaver | None,
        thread_id: Any,
        durability: Durability = "sync",
        start: tuple[str, str | None] = ("", None),
    ) -> None:
        self.saver = saver
        self.thread_id = thread_id
        """As the caller gave it."""
        self.durability = durability
        self.start = start
        """The namespace and the id of the checkpoint to begin at; no id means the head."""
        self.branch: str | None = None
        """The named branch to run on instead of the head."""
        self.guard: Callable[[Session], None] | None = None
        """Called as soon as the thread is held. It may raise, and nothing is written."""
        self.drained_status: Status = "paused"
        """A worker leaves a drained thread "running", to tell it from one at a breakpoint."""
        self.tape: Tape | None = None
        """The recorded calls to reuse."""
        self.lease: Lease | None = None
        self.session: Session | None = None
        self.leases = enclosing_leases()
        self.questions = Questions()
        self.thread_calls = ThreadCalls()
        self._saving: Future[None] | None = None

    def save(self) -> Program[None]:
        """Commit what is staged, as far as the durability mode asks for it."""
        saver, session = self.saver, self.session
        if saver is None or session is None:
            return
        if self.durability == "async" and saver.store.blocking:
            if self._saving is not None:
                yield Settle(self._saving)
            session.check()
            self._saving = saver._background().commit(session)
        elif self.durability != "exit":
            yield new_tuple(Commit, (saver, session))
        if session.lease.lost:
            session.lease.check()


class Outcome:
    """What became of one task."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.writes: list[Write] | None = None
        """None until the node has returned."""
        self.returned: dict[str, Any] | None = None
        """The plain dict that the node returned. Its routers see even the undeclared keys."""
        self.routes: list[Task] = []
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
        """`Progress.generation` when its last attempt read the state."""
        self.is_cleared = False
        """It has ended, and the state has since been seen without in-place edits."""
        self.calls: list[FrozenCall] = []

    @classmethod
    def held(cls, index: int, task: Task) -> Outcome:
        outcome = cls(index)
        outcome.writes, outcome.routes = [], [Task(*route) for route in task.argument]
        outcome.handler, outcome.routed, outcome.logged = task.detail[0], True, True
        return outcome

    @property
    def is_done(self) -> bool:
        return self.routed and self.error is None

    @property
    def has_result(self) -> bool:
        """Whether its node has finished, even if a router or a reducer then failed."""
        return self.is_done or (self.writes is not None and self.stage != "node")


class Progress:
    """What the current step has achieved, in this run or an earlier one."""

    def __init__(self) -> None:
        self.outcomes: dict[int, Outcome] = {}
        self.calls: dict[tuple[int, str], Entered] = {}
        self.invoked: dict[tuple[int, str], list[Invoked]] = {}
        """The @task and subgraph calls that have begun, by the task and path of their caller."""
        self.format_1_keys: dict[tuple[int, bytes], list[str]] = {}
        """The paths of recorded @task calls by their key, in a step that has no `invoked`."""
        self.returned: dict[
            tuple[int, str], tuple[Callable[[], Any], Mapping[str, int] | None]
        ] = {}
        """The results of @task calls: a function that gives a copy, and the call's links."""
        self.handled: dict[int, BaseException] = {}
        """Failures whose error handler has yet to finish."""
        self.withheld: list[Outcome] = []
        """Finished tasks that are not logged, as their in-place edits could not go with them."""
        self.node_edits: dict[str, Image] | None = None
        """The nodes' in-place edits, as they were before a reducer could add its own."""
        self.generation = 0
        """How many times the state was replaced by a copy, to undo a failed attempt."""


@dataclass(slots=True)
class Position:
    """Where a graph stands: what a checkpoint stores. Each step makes a new one."""

    values: Values
    nonce: int
    step: int = -2
    source: Source = "input"
    tasks: list[Task] = field(default_factory=list)
    last: list[str] = field(default_factory=list)
    joins: dict[str, list[str]] = field(default_factory=dict)
    deferred: list[str] = field(default_factory=list)
    links: Mapping[str, int] = field(default_factory=dict)
    slot: int = 0
    as_of: int = 0


class Frame:
    """One graph's part in a run."""

    def __init__(
        self, blueprint: Blueprint, run: Run, options: Options, caller: Scope | None = None
    ) -> None:
        self.blueprint = blueprint
        self.run = run
        self.options = options
        self.caller = caller
        """The task that called this graph as a subgraph."""
        self.recorder: Recorder | None = None
        self.streams = Streams()
        self.trace: Trace | None = None
        self.span: Span | None = None
        self.stopping = False
        self.records_calls = False

        self.namespace = self.path = ""
        self.parents: Mapping[str, str] = {}
        self.owner = 0
        self.depth: int = caller.frame.depth + 1 if caller else 0
        self.remembers = False
        """A subgraph with checkpointer=True keeps its state from one call to the next."""
        self.is_stateless = False

        self.position = Position(initial_values(blueprint.channels), new_nonce())
        self.progress = Progress()
        self.last_step = 0
        """The highest step number that the recursion limit allows."""
        self.resuming = False
        """True until the first step of a run that continues from a checkpoint."""
        self.has_output = False
        self.input: dict[str, Any] | None = None
        """This run's input, if it is a plain dict."""

    @property
    def checkpoint_id(self) -> str:
        if (recorder := self.recorder) is None:
            return checkpoint_id(self.position.step + 2, self.position.nonce)
        if recorder.saved and recorder.saved.tick == recorder.tick:
            return recorder.saved.id
        return checkpoint_id(recorder.tick, self.position.nonce)

    def task_id(self, index: int) -> str:
        return task_id(self.position.nonce, self.position.step, index)

    def start_order(self) -> Sequence[int]:
        """Sends first, then nodes by name."""
        tasks = self.position.tasks
        if len(tasks) == 1:
            return (0,)
        return sorted(range(len(tasks)), key=lambda i: tasks[i].node * (tasks[i].kind < Kind.SEND))

    def allow_steps_from(self, step: int) -> None:
        """Start counting towards the recursion limit, at the checkpoint that the run found."""
        self.last_step = step + self.options.recursion_limit + 2

    def describe(self) -> dict[str, Any]:
        """What identifies this run, for telemetry."""
        thread_id, run_id = self.run.thread_id, self.options.config["configurable"].get("__run_id")
        return {
            "thread_id": None if thread_id is None else str(thread_id),
            "run_id": run_id and str(run_id),
            "namespace": self.namespace or None,
        }

    def is_stopping(self) -> bool:
        if self.run.session is not None and self.run.session.closed:
            return True  # Nothing more can be recorded.
        return self.stopping or (self.caller is not None and self.caller.frame.is_stopping())

    def read(self, view: View, values: Values) -> Any:
        keys, managed, build = view
        state = select(values, keys)
        for key, computed in managed:
            state[key] = computed.compute(self.last_step - self.position.step - 1)
        return state if build is None else build(**state)
