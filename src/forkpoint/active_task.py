"""The task whose code is executing. It is typed loosely, as it lies below the engine."""

from contextvars import ContextVar
from typing import Any

active_task: ContextVar[Any] = ContextVar("forkpoint_task", default=None)
"""The engine's `Scope`, or None outside a run."""

started_task: ContextVar[Any] = ContextVar("forkpoint_attached_task", default=None)
"""On LangGraph's engine, the `AttachedTask` that last started in this context. It may be over."""


def current_task(caller: str) -> Any:
    if (task := active_task.get()) is None:
        raise RuntimeError(
            f"{caller} works only inside a running node, task or entrypoint. In a thread that a "
            "node started, run the function through contextvars.copy_context().run."
        )
    return task
