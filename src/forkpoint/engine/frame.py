"""The context of running code, from the outside in: a run, a graph in it, and a task in that.

They refer to each other, since a task can call a subgraph.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast

from forkpoint.active_task import active_task
from forkpoint.compat import cached_property
from forkpoint.constants import PREVIOUS
from forkpoint.engine.application import RunRequest
from forkpoint.engine.blueprint import Blueprint, NodeSpec, View, task_path, triggers
from forkpoint.engine.calls.recorded_calls import CallSite, current_site
from forkpoint.engine.channels import Values, initial_values, select
from forkpoint.engine.driver.effects import CommitSession, Program, Settle
from forkpoint.engine.driver.parallel import ThreadCalls
from forkpoint.engine.interrupts import Place, Questions, json_schema, validated
from forkpoint.engine.output.streams import Streams
from forkpoint.engine.progress import CallNesting, Position, StepProgress
from forkpoint.engine.recorder.checkpoint_writer import Recorder
from forkpoint.engine.untracked import Untracked
from forkpoint.errors import GraphInterrupt, NodeError
from forkpoint.runtime import ExecutionInfo, RunControl, Runtime
from forkpoint.storage.fork_writer import new_nonce, now
from forkpoint.storage.leases import Lease, current_caller, enclosing_leases
from forkpoint.storage.records import TaskKind, as_uuid, checkpoint_id, interrupt_id, task_id
from forkpoint.storage.saver import BaseCheckpointSaver
from forkpoint.storage.session import Session
from forkpoint.types import Durability, Interrupt

if TYPE_CHECKING:
    import asyncio
    from concurrent.futures import Future

T = TypeVar("T")

SCOPE_KEY = "__forkpoint_task"
"""Where a node's config carries its scope, for subgraphs that are called on other threads."""
DEFAULT_RECURSION_LIMIT = 10_007
MAX_SUBGRAPH_DEPTH = 150

_strand: ContextVar[tuple[Scope | None, str, object]] = ContextVar("forkpoint_strand")
_creating = threading.RLock()


class Observer(Protocol):
    """Follows a graph's run, or one call of the user's code in it: callbacks and spans do."""

    def start(self, name: str, given: Any, frame: Frame, scope: Scope | None) -> Program[Observer]:
        """Return the observer of a run or, given its `scope`, of a call inside this one."""

    def activate(self) -> None:
        """Set context variables for the user's code. The context is a copy, so none is reset."""

    def end(self, output: Any, error: BaseException | None) -> Program[None]: ...


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    """The settings of one graph in a run."""

    config: dict[str, Any]
    """The base of the config that nodes receive."""
    output_keys: str | tuple[str, ...]
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """Stored with each checkpoint."""
    context: Any = None
    store: Any = None
    cache: Any = None
    task_store: Callable[[Any, CallSite | None], Any] | None = None
    """Makes what a task gets in place of `store`."""
    control: RunControl = field(default_factory=RunControl)
    recursion_limit: int = DEFAULT_RECURSION_LIMIT
    max_concurrency: int | None = None
    step_timeout: float | None = None
    interrupt_before: Container[str] = ()
    interrupt_after: Container[str] = ()
    records_calls: bool = False
    context_digest: bytes = b""
    remembers: bool = False
    """A subgraph with checkpointer=True keeps its state from one call to the next."""
    is_stateless: bool = False
    before_call: Callable[[Scope], None] | None = None
    """Called in the context where the user's code is about to run."""


class RunContext:
    """What a root graph and its subgraphs share."""

    def __init__(
        self,
        request: RunRequest,
        saver: BaseCheckpointSaver | None,
        thread_id: Any,
        durability: Durability = "sync",
        start: tuple[str, str | None] = ("", None),
    ) -> None:
        self.request = request
        self.saver = saver
        self.thread_id = thread_id
        """As the caller gave it."""
        self.durability = durability
        self.start = start
        """The namespace and the id of the checkpoint to begin at; no id means the head."""
        self.lease: Lease | None = None
        self.session: Session | None = None
        self.leases = enclosing_leases()
        self.outer_site = None if request.tape else current_site()
        """The task that started this run, if that records or replays calls."""
        self.questions = Questions()
        self.thread_calls = ThreadCalls()
        self._saving: Future[None] | None = None

    def save(self, wait: bool = False) -> Program[None]:
        """Commit what is staged, as the durability mode asks. `wait` makes "async" wait too."""
        saver, session = self.saver, self.session
        if saver is None or session is None:
            return
        if self.durability == "async" and saver.store.blocking and not wait:
            if self._saving is not None:
                yield Settle(self._saving)
            session.check()
            self._saving = saver._background().commit(session)
        elif self.durability != "exit":
            yield CommitSession(saver, session)
        if session.lease.lost:
            session.lease.check()


class Frame:
    """One graph's part in a run."""

    def __init__(
        self, blueprint: Blueprint, run: RunContext, options: Options, caller: Scope | None = None
    ) -> None:
        self.blueprint = blueprint
        self.run = run
        self.options = options
        self.caller = caller
        """The task that called this graph as a subgraph."""
        self.depth: int = caller.frame.depth + 1 if caller else 0
        self.nesting = CallNesting()
        self.position = Position(initial_values(blueprint.channels), new_nonce())
        self.progress = StepProgress()
        self.recorder: Recorder | None = None
        self.untracked = Untracked.of(blueprint)
        self.last_output: Values | None = None
        """With ephemeral keys: the state after the last step that wrote an output key."""
        self.streams = Streams()
        self.observers: Sequence[Observer] = ()
        self.last_step = 0
        """The highest step number that the recursion limit allows."""
        self.stopping = self.has_output = False

    def start_recording(self, session: Session) -> Recorder:
        self.recorder = Recorder(
            session,
            self.blueprint,
            self.position,
            self.nesting,
            self.options.metadata,
            self.run.questions,
            is_deferred=self.run.durability == "exit",
            parent=self.caller.frame.recorder if self.caller else None,
            untracked=self.untracked,
        )
        return self.recorder

    @property
    def writer(self) -> Recorder:
        """The recorder, for code that runs only where there is one."""
        assert self.recorder is not None
        return self.recorder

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
        return sorted(
            range(len(tasks)), key=lambda i: tasks[i].node * (tasks[i].kind < TaskKind.SEND)
        )

    def allow_steps_from(self, step: int) -> None:
        """Start counting towards the recursion limit, at the checkpoint that the run found."""
        self.last_step = step + self.options.recursion_limit + 2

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


class Scope:
    """What one attempt of a task, of an @task call or of an error handler can see and do."""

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
    observers: Sequence[Observer] = ()
    finalizers: Sequence[Callable[[BaseException | None], Program[None]]] = ()
    """Each waits for work that the user's code has started, so that none outlives it."""
    pushed: Sequence[tuple[str, Any]] = ()
    """The writes of `push_message`, which come before those of its result."""
    refusal: Exception | None = None
    """Raised once the user's code returns, by something that could not raise inside it."""

    def __init__(self, frame: Frame, index: int, node: NodeSpec) -> None:
        self.frame = frame
        self.index = index
        self.node = node
        self.name = node.name
        self.attempt, self.started = 1, 0
        self.ended = self.is_routing = False
        self.links: Mapping[str, int] | None = None

    def within(self, node: NodeSpec, place: str) -> Scope:
        inner = Scope(self.frame, self.index, node)
        inner.outer, inner.place, inner.loop = self, place, self.loop
        return inner

    def activate(self) -> None:
        """Call this in the context where the user's code is about to run."""
        active_task.set(self)
        self.thread, self.attempt_started = current_caller(), now()
        for observer in self.observers:
            observer.activate()
        if before_call := self.frame.options.before_call:
            before_call(self)

    def part(self, kind: Callable[[Scope], T]) -> T:
        """This attempt's one instance of a class that few attempts need."""
        with _creating:
            if kind not in self._parts:
                self._parts[kind] = kind(self)
            return cast(T, self._parts[kind])

    @cached_property
    def _parts(self) -> dict[object, object]:
        return {}

    def call_site(self) -> CallSite | None:
        frame, owner = self.frame, self.log_owner
        logged = owner.frame.progress.outcomes.get(owner.index) if owner.frame.recorder else None
        outcome = logged if frame.options.records_calls else None
        outer = frame.run.outer_site
        if outcome is None and frame.run.request.tape is None and outer is None:
            return None
        return CallSite(
            run=frame.run,
            tape=frame.run.request.tape,
            classes=frame.blueprint.classes,
            node=self._task_node,
            task=self.index,
            path=self.path,
            step=frame.position.step + 1,
            log=outcome.calls.append if outcome else None,
            log_task=owner.index,
            execution=outcome.started + outcome.attempts if outcome else 0,
            context=frame.options.context_digest,
            at_end=self._at_end,
            outer=outer if frame.options.records_calls else outer and outer.unlogged(),
            log_always=logged.calls.append if logged else None,
        )

    @property
    def _task_node(self) -> str:
        """Code that a task left running may ask when the graph is at another step."""
        tasks = self.frame.position.tasks
        return tasks[self.index].node if self.index < len(tasks) else self.name

    def _at_end(self, finish: Callable[[], None]) -> None:
        def finalizer(error: BaseException | None) -> Program[None]:
            finish()
            yield from ()

        with _creating:
            self.finalizers = [*self.finalizers, finalizer]

    @property
    def log_owner(self) -> Scope:
        """The task whose log it writes to: a subgraph that stores nothing uses its caller's."""
        frame = self.frame
        return frame.caller.log_owner if frame.caller and not frame.recorder else self

    @property
    def place_in_root(self) -> Place:
        return self.root.index, self.path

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
        return f"{frame.nesting.path}/{frame.position.slot}.{self.index}" if frame.caller else ""

    @property
    def root(self) -> Scope:
        """The task of the root graph that this is part of."""
        above = self.outer or self.frame.caller
        return self if above is None else above.root

    @cached_property
    def namespace(self) -> str:
        above = self.outer.namespace if self.outer else self.frame.nesting.namespace
        return f"{above}|{self.name}:{self.id}".removeprefix("|")

    @property
    def triggers(self) -> tuple[str, ...]:
        if self.outer:
            return ("__pregel_push",)
        return triggers(self.node, self.frame.position.tasks[self.index])

    @property
    def task_path(self) -> tuple[Any, ...]:
        if self.outer is None:
            return task_path(self.name, self.frame.position.tasks[self.index].kind, self.index)
        if self.failure is not None:
            return (*self.outer.task_path, "node_error_handler", False)
        return "__pregel_push", self.outer.task_path[:3], self.call_number, True

    def can_be_retried(self) -> bool:
        above = self.outer or self.frame.caller
        return bool(self.node.retry) or (above is not None and above.can_be_retried())

    def strand(self) -> tuple[str, object]:
        """The prefix under which calls and interrupts are numbered here, and its owning thread."""
        owner, prefix, thread = _strand.get((None, "", None))
        if self.is_routing:  # Routers count apart from their node, which may not run again.
            return "route-", self.thread
        return (prefix, thread) if owner is self else ("", self.thread)

    @cached_property
    def _questions_asked(self) -> dict[str, count[int]]:
        return {}

    @cached_property
    def _claimed(self) -> set[Place]:
        return set()

    @cached_property
    def config(self) -> dict[str, Any]:
        frame, base, nesting = self.frame, self.frame.options.config, self.frame.nesting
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
            "checkpoint_map": {**nesting.parents, nesting.namespace: frame.checkpoint_id},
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
            store=self.store,
            stream_writer=self.write,
            heartbeat=self.heartbeat,
            previous=frame.position.values.get(PREVIOUS),
            execution_info=info,
            control=options.control,
        )

    def provide(self, parameters: Iterable[tuple[str, str]]) -> dict[str, Any]:
        return {name: getattr(self, what) for name, what in parameters}

    @cached_property
    def store(self) -> Any:
        options = self.frame.options
        return options.task_store and options.task_store(options.store, self.call_site())

    @property
    def previous(self) -> Any:
        return self.frame.position.values.get(PREVIOUS)

    def write(self, data: Any) -> None:
        if not self.ended:
            self.show_activity()
            self.frame.streams.emit(self.frame.nesting.namespace, "custom", data)

    def heartbeat(self) -> None:
        self.last_heartbeat = time.monotonic()
        self.show_activity()

    def show_activity(self) -> None:
        self.last_activity = time.monotonic()
        if above := self.outer or self.frame.caller:
            above.show_activity()

    def remember(self, links: Mapping[str, int] | None) -> None:
        """Note the latest checkpoints of `checkpointer=True` subgraphs, to link to them."""
        if links:
            self.links = {**(self.links or {}), **links}

    def ask(self, value: Any, response_schema: Any) -> Any:
        """Implement `interrupt()`: return this call's resume value, or raise GraphInterrupt."""
        questions, root = self.frame.run.questions, self.root
        prefix = self.strand()[0]
        path = f"{self.path}?{prefix}{next(self._questions_asked.setdefault(prefix, count()))}"
        if (imported := questions.imported).known:
            path = imported.question(self.place_in_root, prefix, self._claimed, value) or path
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


@contextmanager
def strand(name: str) -> Iterator[None]:
    """Number the calls and interrupts in this block apart from those of concurrent blocks."""
    token = _strand.set((active_task.get(), f"{name}-", current_caller()))
    try:
        yield
    finally:
        _strand.reset(token)
