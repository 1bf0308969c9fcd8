"""The typed context of a run: what was asked for, and where each graph in it stands."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from itertools import count
from typing import TYPE_CHECKING, Any

from forkpoint.caching import cached_property
from forkpoint.codec import Image
from forkpoint.engine.blueprint import Blueprint, Node, Task, View
from forkpoint.engine.calls.call_matching import CallMatcher
from forkpoint.engine.channels import Values, Write, initial_values, select
from forkpoint.engine.current import active_scope, active_strand
from forkpoint.engine.driver.effects import Commit, Program, Settle
from forkpoint.engine.driver.parallel import ThreadCalls
from forkpoint.engine.interrupts import Questions, json_schema, validated
from forkpoint.engine.output import chunks
from forkpoint.engine.output.streams import Streams
from forkpoint.engine.output.telemetry import Span
from forkpoint.errors import GraphInterrupt, NodeError
from forkpoint.runtime import ExecutionInfo, RunControl, Runtime
from forkpoint.storage.contract import Status
from forkpoint.storage.fork_writer import new_nonce, now
from forkpoint.storage.framing import new_tuple
from forkpoint.storage.leases import Lease, current_caller, enclosing_leases
from forkpoint.storage.records import Kind, Source, as_uuid, checkpoint_id, interrupt_id, task_id
from forkpoint.storage.saver import BaseCheckpointSaver
from forkpoint.storage.session import Session
from forkpoint.storage.task_log import Entered, Invoked, Stage
from forkpoint.types import Durability, Interrupt

if TYPE_CHECKING:
    import asyncio
    from concurrent.futures import Future

    from forkpoint.engine.calls.recorded_calls import FrozenCall, Tape
    from forkpoint.engine.calls.task_calls import Calls
    from forkpoint.engine.recorder.checkpoint_writer import Recorder
    from forkpoint.engine.recorder.log_writer import FrozenWrite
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


SCOPE_KEY = "__forkpoint_task"
"""Where a node's config carries its scope, for subgraphs that are called on other threads."""
PREVIOUS = "__previous__"
_MODELS, _MODEL_HOOKS = (
    "langchain_core.language_models.chat_models",
    "forkpoint.interop.langchain.model_recording",
)


class Scope:
    # Most tasks use none of these, so they are defaults and not set for each attempt.
    outer: Scope | None = None
    """For an @task call or an error handler: the scope that it comes from."""
    place = ""
    """Which one it is within `outer`."""
    call_number = attempt_started = 0
    thread: object = None
    """The OS thread or asyncio task that runs its code."""
    failure: NodeError | None = None
    callbacks: Any = None
    loop: asyncio.AbstractEventLoop | None = None
    last_heartbeat = last_activity = 0.0
    subgraphs: Sequence[tuple[Frame, Future[None]]] = ()
    """The subgraphs that it has invoked, each with a future for its end."""

    def __init__(self, frame: Frame, index: int, node: Node) -> None:
        self.frame = frame
        self.index = index
        self.node = node
        self.name = node.name
        self.attempt, self.started = 1, 0
        self.ended = self.is_routing = False
        self.span: Span | None = None
        self.calls: Calls | None = None
        self.links: Mapping[str, int] | None = None

    def within(self, node: Node, place: str) -> Scope:
        inner = Scope(self.frame, self.index, node)
        inner.outer, inner.place, inner.loop = self, place, self.loop
        return inner

    def start_span(self, name: str) -> None:
        frame = self.frame
        details = {**frame.describe(), "step": frame.position.step + 1, "attempt": self.attempt}
        parent = (self.outer and self.outer.span) or frame.span
        self.span = Span.start(f"{'route' if self.is_routing else 'task'} {name}", details, parent)

    def activate(self) -> None:
        """Call this in the context where the user's code is about to run."""
        active_scope.set(self)
        self.thread, self.attempt_started = current_caller(), now()
        if self.span is not None:
            self.span.make_current()
        # Models and tools pick up callbacks and settings from here without being handed them.
        if runnables := sys.modules.get("langchain_core.runnables.config"):
            runnables.var_child_runnable_config.set(self.config)
            if _MODELS in sys.modules and _MODEL_HOOKS not in sys.modules:
                import_module(_MODEL_HOOKS)

    @property
    def leases(self) -> tuple[str, ...]:
        return self.frame.run.leases

    @cached_property
    def id(self) -> str:
        if self.outer is None:
            return self.frame.task_id(self.index)
        return as_uuid(f"{self.outer.id} {self.place}")

    @cached_property
    def path(self) -> str:
        if self.outer is not None:
            return f"{self.outer.path}/{self.place}"
        frame = self.frame
        return f"{frame.path}/{frame.position.slot}.{self.index}" if frame.caller else ""

    @property
    def root(self) -> Scope:
        """The task of the root graph that this is part of."""
        above = self.outer or self.frame.caller
        return self if above is None else above.root

    @cached_property
    def namespace(self) -> str:
        above = self.outer.namespace if self.outer else self.frame.namespace
        return f"{above}|{self.name}:{self.id}".removeprefix("|")

    @property
    def triggers(self) -> tuple[str, ...]:
        return (
            ("__pregel_push",)
            if self.outer
            else chunks.triggers(self.node, self.frame.position.tasks[self.index])
        )

    @property
    def task_path(self) -> tuple[Any, ...]:
        if self.outer is None:
            return chunks.task_path(
                self.name, self.frame.position.tasks[self.index].kind, self.index
            )
        if self.failure is not None:
            return (*self.outer.task_path, "node_error_handler", False)
        return "__pregel_push", self.outer.task_path[:3], self.call_number, True

    @cached_property
    def matcher(self) -> CallMatcher:
        return CallMatcher(self)

    def can_be_retried(self) -> bool:
        above = self.outer or self.frame.caller
        return bool(self.node.retry) or (above is not None and above.can_be_retried())

    def strand(self) -> tuple[str, object]:
        """The prefix under which calls and questions are counted here, and whose thread that is."""
        owner, prefix, thread = active_strand.get()
        if self.is_routing:  # Routers count apart from their node, which may not run again.
            return "route-", self.thread
        return (prefix, thread) if owner is self else ("", self.thread)

    @cached_property
    def _questions_asked(self) -> dict[str, count[int]]:
        return {}

    @cached_property
    def config(self) -> dict[str, Any]:
        frame, base = self.frame, self.frame.options.config
        metadata = {
            **base.get("metadata", {}),
            **self.node.metadata,
            "langgraph_step": frame.position.step + 1,
            "langgraph_node": self.name,
            "langgraph_triggers": self.triggers,
            "langgraph_path": self.task_path,
            "langgraph_checkpoint_ns": self.namespace,
        }
        configurable = {
            **base["configurable"],
            "checkpoint_map": {**frame.parents, frame.namespace: frame.checkpoint_id},
            "checkpoint_id": None,
            "checkpoint_ns": self.namespace,
            SCOPE_KEY: self,
        }
        return {
            **base,
            "metadata": metadata,
            "configurable": configurable,
            "callbacks": self.callbacks,
        }

    @cached_property
    def runtime(self) -> Runtime[Any]:
        frame, options = self.frame, self.frame.options
        info = ExecutionInfo(
            checkpoint_id=frame.checkpoint_id,
            checkpoint_ns=self.namespace,
            task_id=self.id,
            thread_id=frame.run.thread_id,
            run_id=(run_id := options.config["configurable"].get("__run_id")) and str(run_id),
            node_attempt=self.attempt,
            node_first_attempt_time=self.started / 1e6,
            # A copied thread has the same task ids, and is a fork too.
            idempotency_key=as_uuid(f"{frame.run.thread_id} {self.id}"),
        )
        return Runtime(
            context=options.context,
            store=options.store,
            stream_writer=self.write,
            heartbeat=self.heartbeat,
            previous=frame.position.values.get(PREVIOUS),
            execution_info=info,
            control=options.control,
        )

    def provide(self, parameters: Iterable[tuple[str, str]]) -> dict[str, Any]:
        return {name: getattr(self, what) for name, what in parameters}

    @property
    def store(self) -> Any:
        return self.frame.options.store

    @property
    def previous(self) -> Any:
        return self.frame.position.values.get(PREVIOUS)

    def write(self, data: Any) -> None:
        if not self.ended:
            self.show_activity()
            self.frame.streams.emit(self.frame.namespace, "custom", data)

    def heartbeat(self) -> None:
        self.last_heartbeat = time.monotonic()
        self.show_activity()

    def show_activity(self) -> None:
        self.last_activity = time.monotonic()
        if above := self.outer or self.frame.caller:
            above.show_activity()

    def remember(self, links: Mapping[str, int] | None) -> None:
        """Note where subgraphs with a memory now stand, for the next checkpoint."""
        if links:
            self.links = {**(self.links or {}), **links}

    def ask(self, value: Any, response_schema: Any) -> Any:
        questions, root = self.frame.run.questions, self.root
        prefix = self.strand()[0]
        path = f"{self.path}?{prefix}{next(self._questions_asked.setdefault(prefix, count()))}"
        if questions.imported.known:
            path = questions.imported.question(self, value) or path
        place = root.index, path
        if answer := questions.answer_for(place, value):
            return validated(answer.read(), response_schema, place)
        if known := questions.asked.get(place):
            id = known.id
        else:
            recorder = root.frame.recorder
            id = interrupt_id(root.id, path, recorder.tick if recorder else 0)
        questions.paths[id] = path
        raise GraphInterrupt((Interrupt(value, id, json_schema(response_schema)),))

    def __deepcopy__(self, memo: object) -> Scope:
        return self  # Programs deep-copy their config.
