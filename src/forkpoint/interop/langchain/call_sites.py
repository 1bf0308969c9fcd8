"""Finds the task that is making a model or tool call, on either engine."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables.config import var_child_runnable_config

from forkpoint.active_task import started_task
from forkpoint.engine.calls.recorded_calls import CallSite, current_site
from forkpoint.storage.leases import Lease


class SiteHandler(BaseCallbackHandler, ABC):
    """A run on LangGraph's engine."""

    lease: Lease
    tasks: dict[str, AttachedTask]
    """Those in progress, by their namespace."""

    @abstractmethod
    def site(self, task: AttachedTask) -> CallSite | None: ...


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
        self.outer = _in_context()
        run.tasks[self.namespace] = self
        started_task.set(self)

    @property
    def leases(self) -> tuple[str, ...]:
        """Those of the runs that wait for this task."""
        own = (run.lease.id,) if (run := self.run) else ()
        return own + (self.outer.leases if self.outer else ())

    def end(self) -> None:
        if self.run is not None and self.run.tasks.get(self.namespace) is self:
            del self.run.tasks[self.namespace]
        self.run = None


def _in_context() -> AttachedTask | None:
    task: AttachedTask | None = started_task.get()
    while task is not None and task.run is None:
        task = task.outer
    return task


def attached_task() -> AttachedTask | None:
    """The task whose code is executing. A thread that a node started has only the config."""
    if (task := _in_context()) or not (config := var_child_runnable_config.get()):
        return task
    callbacks: Any = config.get("callbacks")
    namespace = getattr(callbacks, "inheritable_metadata", {}).get("langgraph_checkpoint_ns", "")
    runs = (h for h in reversed(getattr(callbacks, "handlers", ())) if isinstance(h, SiteHandler))
    return next(filter(None, (run.tasks.get(namespace) for run in runs)), None)


def attached_site() -> CallSite | None:
    task = attached_task()
    return run.site(task) if task and (run := task.run) else None


def find_site() -> CallSite | None:
    return current_site() or attached_site()
