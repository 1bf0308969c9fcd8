"""Finds the task that is making a model or tool call, on either engine."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables.config import var_child_runnable_config

from forkpoint.active_task import active_task, started_task
from forkpoint.engine.calls.recorded_calls import Call, CallSite, current_site
from forkpoint.engine.frame import SCOPE_KEY
from forkpoint.errors import UnrecordedCallError, UnstorableValueError
from forkpoint.storage.leases import Lease

_given: ContextVar[Any] = ContextVar("forkpoint_given_config", default=None)


def is_task_start(tags: Sequence[str] | None) -> bool:
    """Whether a chain with these tags is a node of a graph."""
    return any(tag.startswith("graph:step:") for tag in tags or ())


def is_task_call(name: str | None, metadata: Mapping[str, Any] | None) -> bool:
    """Whether a chain is an @task call of LangGraph's. A flag at the end of its path says so."""
    path, node = (metadata.get(f"langgraph_{k}") if metadata else None for k in ("path", "node"))
    return name == node and isinstance(path, tuple | list) and bool(path) and path[-1] is True


def judge_task_call(site: CallSite | None, name: str) -> None:
    """Log an @task call of LangGraph's as one without a result, and refuse it unless it may run.

    Callbacks can stop such a call, but LangGraph has no public way to answer it.
    """
    if site is None:
        return
    for tape in filter(None, (each.tape for each in site.chain())):
        if tape.policy.mode("task", name) == "offline" or tape.stub("task", name):
            error = UnrecordedCallError(
                f"The task call {name!r}, at step {site.step}, would really run: on LangGraph's "
                "engine an @task call can be neither recorded nor stubbed. To go on, name it as "
                f'live (--live {name}), or let it run with tools="recorded". The model and tool '
                "calls inside it are judged either way."
            )
            tape.miss = tape.miss or error
            raise error
    site.at_end(Call(site, "task", name, unknown_inputs, None).fail)


def unknown_inputs() -> Any:
    raise UnstorableValueError("The call cannot be recorded.")


class SiteHandler(BaseCallbackHandler, ABC):
    """A run on LangGraph's engine."""

    lease: Lease
    tasks: dict[str, AttachedTask]
    """The tasks in progress, by their namespace."""
    depth: int
    """How many runs it is inside. Those get its callbacks too."""

    @abstractmethod
    def site(self, task: AttachedTask) -> CallSite | None: ...

    def caller(self) -> AttachedTask | None:
        """The task of this run whose code is executing, or else the one that started last."""
        task = _in_context()
        while task is not None and task.run is not self:
            task = task.outer
        return task or next(reversed(list(self.tasks.values())), None)


class AttachedTask:
    """One attempt of a task. Make it in the context that the task's code will inherit.

    The config alone would not do: a call may replace its metadata and its callbacks, as the
    summarization middleware does.
    """

    def __init__(self, run: SiteHandler, metadata: Mapping[str, Any]) -> None:
        self.namespace = str(metadata.get("langgraph_checkpoint_ns"))
        self.id = self.namespace.rpartition(":")[2]
        self.node, self.step = metadata.get("langgraph_node", ""), metadata.get("langgraph_step", 0)
        self.run: SiteHandler | None = run
        """None once it has ended. That is reported in another context, which cannot reset ours."""
        self.outer = outer = _in_context()
        self.scope = active_task.get()
        """The task of our engine that it runs inside."""
        self.log_name: str = self.namespace
        """Holds the id of each task whose log may take its calls."""
        if outer and outer.run is run and not self.namespace.startswith(outer.log_name):
            self.log_name = f"{outer.log_name}|{self.namespace}"  # Its graph has another thread.
        self.endings: list[Callable[[], None]] = []
        self._depth = run.depth
        run.tasks[self.namespace] = self
        started_task.set(self)

    @property
    def leases(self) -> tuple[str, ...]:
        """The leases of the runs that wait for this task."""
        own = (run.lease.id,) if (run := self.run) else ()
        return own + (self.outer.leases if self.outer else ())

    def in_progress(self) -> AttachedTask | None:
        """This task, or else the nearest around it. Of two runs that saw it start, its own."""
        outer = self.outer and self.outer.in_progress()
        is_theirs = outer and outer.namespace == self.namespace and outer._depth > self._depth
        return outer if self.run is None or is_theirs else self

    def call_site(self) -> CallSite | None:
        return run.site(self) if (run := self.run) else None

    def end(self) -> None:
        while self.endings:
            self.endings.pop()()
        if self.run is not None and self.run.tasks.get(self.namespace) is self:
            del self.run.tasks[self.namespace]
        self.run = None


def _in_context() -> AttachedTask | None:
    task: AttachedTask | None = started_task.get()
    return task and task.in_progress()


@contextmanager
def given_config(config: Any) -> Iterator[None]:
    """Make a call's config known to `find_site`, for the layers below that do not get it."""
    token = _given.set(config or _given.get())
    try:
        yield
    finally:
        _given.reset(token)


def find_site(config: Any = None) -> CallSite | None:
    """A thread that a node started has only the config to say whose call it makes."""
    if site := current_site():
        return site
    for each in filter(None, (config, _given.get(), var_child_runnable_config.get())):
        scope = (each.get("configurable") or {}).get(SCOPE_KEY)
        task = _attached_task(each.get("callbacks"))
        for caller in (task, scope) if task and task.scope is scope else (scope, task):
            if caller and (site := caller.call_site()):
                return site
    return None


def _attached_task(callbacks: Any) -> AttachedTask | None:
    namespace = getattr(callbacks, "inheritable_metadata", {}).get("langgraph_checkpoint_ns", "")
    runs = [h for h in getattr(callbacks, "handlers", ()) if isinstance(h, SiteHandler)]
    runs.sort(key=lambda run: -run.depth)
    return next(filter(None, (run.tasks.get(namespace) for run in runs)), None)
