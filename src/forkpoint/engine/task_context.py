"""What one attempt of a task can see and do."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from itertools import count
from typing import TYPE_CHECKING, Any

from forkpoint.caching import cached_property
from forkpoint.engine.blueprint import Node
from forkpoint.engine.calls.call_matching import CallMatcher
from forkpoint.engine.current import active_scope, active_strand
from forkpoint.engine.interrupts import json_schema, validated
from forkpoint.engine.output import chunks
from forkpoint.engine.output.telemetry import Span
from forkpoint.errors import GraphInterrupt, NodeError
from forkpoint.runtime import ExecutionInfo, Runtime
from forkpoint.storage.fork_writer import now
from forkpoint.storage.leases import current_caller
from forkpoint.storage.records import as_uuid, interrupt_id
from forkpoint.types import Interrupt

if TYPE_CHECKING:
    import asyncio
    from concurrent.futures import Future

    from forkpoint.engine.calls.task_calls import Calls
    from forkpoint.engine.frame import Frame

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
