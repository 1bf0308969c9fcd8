"""The `runtime` parameter of a node, and the switch that drains a run."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, Generic, TypeVar

from forkpoint.active_task import active_task, current_task
from forkpoint.constants import REPLAY_KEY
from forkpoint.types import StreamWriter

__all__ = ["DEFAULT_RUNTIME", "ExecutionInfo", "RunControl", "Runtime", "get_runtime", "is_replay"]

ContextT = TypeVar("ContextT")


def _ignore(*_: object) -> None:
    return None


class RunControl:
    """Stops a run between two steps. Pass one to `invoke` or `stream` as `control`.

    Attributes:
        drain_reason: What was given to `request_drain`, or None.
    """

    def __init__(self) -> None:
        self.drain_reason: str | None = None

    @property
    def drain_requested(self) -> bool:
        """Whether `request_drain` has been called."""
        return self.drain_reason is not None

    def request_drain(self, reason: str = "shutdown") -> None:
        """Make the run raise `GraphDrained` after its current step. The thread can be continued.

        This is safe from any thread and from a signal handler.

        Args:
            reason: Passed on to nodes and to the exception.
        """
        self.drain_reason = reason


@dataclass(frozen=True)
class ExecutionInfo:
    """Which attempt of which task is running.

    Attributes:
        checkpoint_id: The checkpoint that the step started from.
        checkpoint_ns: The task's namespace.
        task_id: The task's id.
        thread_id: The thread's id, as the caller gave it.
        run_id: The config's `run_id`, if it has one.
        node_attempt: The attempt's number, from 1.
        node_first_attempt_time: When the first attempt began, as a Unix time.
    """

    checkpoint_id: str
    checkpoint_ns: str
    task_id: str
    thread_id: Any = None
    run_id: str | None = None
    node_attempt: int = 1
    node_first_attempt_time: float | None = None
    idempotency_key: str | None = None
    """The same across retries, resumes and crash recovery; different on a fork."""

    def patch(self, **overrides: Any) -> ExecutionInfo:
        """Return a copy with the fields in `overrides` replaced."""
        return replace(self, **overrides)


@dataclass(frozen=True, kw_only=True)
class Runtime(Generic[ContextT]):
    """What a node gets through a parameter named `runtime`, or from `get_runtime()`.

    Attributes:
        context: What was given to `invoke(context=...)`.
        store: What was given to `compile(store=...)`.
        stream_writer: Sends its argument to the `custom` stream.
        previous: In an `@entrypoint`, what its last run on this thread saved.
        execution_info: The ids of the task and the number of its attempt.
        server_info: Always None. It exists for compatibility.
        control: The run's `RunControl`.

    Example:
        def charge(state: State, runtime: Runtime[Context]):
            runtime.context.payments.charge(state["total"], key=runtime.idempotency_key)
    """

    context: ContextT = None  # type: ignore[assignment]
    store: Any = None
    stream_writer: StreamWriter = _ignore
    heartbeat: Callable[[], None] = _ignore
    """Resets the node's idle timeout."""
    previous: Any = None
    execution_info: ExecutionInfo | None = None
    server_info: Any = None
    control: RunControl | None = None

    @property
    def idempotency_key(self) -> str | None:
        """A key for side effects: the same on a retry, resume or recovery, and new on a fork."""
        return self.execution_info.idempotency_key if self.execution_info else None

    @property
    def drain_reason(self) -> str | None:
        """Why the run was asked to stop after this step, or None."""
        return self.control.drain_reason if self.control else None

    @property
    def drain_requested(self) -> bool:
        """Whether the run was asked to stop after this step."""
        return self.drain_reason is not None

    def merge(self, other: Runtime[ContextT]) -> Runtime[ContextT]:
        """This runtime, with whatever `other` sets."""
        values = {field.name: getattr(other, field.name) for field in fields(other)}
        return self.override(
            **{k: v for k, v in values.items() if v is not None and v is not _ignore}
        )

    def override(self, **overrides: Any) -> Runtime[ContextT]:
        """Return a copy with the fields in `overrides` replaced."""
        return replace(self, **overrides)


DEFAULT_RUNTIME: Runtime[Any] = Runtime()
"""A runtime with nothing set, for calling a node outside a graph."""


def get_runtime(context_schema: type[ContextT] | None = None) -> Runtime[ContextT]:
    """The running node's runtime. `context_schema` only informs the type checker."""
    runtime: Runtime[ContextT] = current_task("get_runtime()").runtime
    return runtime


def is_replay() -> bool:
    """Whether the debugger is running this code on a trial branch. It works on either engine.

    That is a fork, a replay, a generated test, or a resume of a branch that is not checked out.

    Example:
        def notify(state: State):
            if not is_replay():
                send_email(state["customer"])
    """
    task, runnables = active_task.get(), sys.modules.get("langchain_core.runnables.config")
    configs = task and task.config, runnables and runnables.var_child_runnable_config.get()
    return any(config and config.get("configurable", {}).get(REPLAY_KEY) for config in configs)
