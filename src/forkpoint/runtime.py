"""The `runtime` parameter of a node, and the switch that drains a run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, Generic, TypeVar

from forkpoint.active_task import current_task
from forkpoint.types import StreamWriter

__all__ = ["ExecutionInfo", "RunControl", "Runtime", "get_runtime"]

ContextT = TypeVar("ContextT")


def _ignore(*_: object) -> None:
    return None


class RunControl:
    """Pass one to `invoke` or `stream`, and the run can be stopped between two steps."""

    def __init__(self) -> None:
        self.drain_reason: str | None = None

    @property
    def drain_requested(self) -> bool:
        return self.drain_reason is not None

    def request_drain(self, reason: str = "shutdown") -> None:
        """Safe from any thread and from a signal handler."""
        self.drain_reason = reason


@dataclass(frozen=True)
class ExecutionInfo:
    """Which attempt of which task is running."""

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
        return replace(self, **overrides)


@dataclass(frozen=True, kw_only=True)
class Runtime(Generic[ContextT]):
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
        return self.execution_info.idempotency_key if self.execution_info else None

    @property
    def drain_reason(self) -> str | None:
        return self.control.drain_reason if self.control else None

    @property
    def drain_requested(self) -> bool:
        return self.drain_reason is not None

    def merge(self, other: Runtime[ContextT]) -> Runtime[ContextT]:
        """This runtime, with whatever `other` sets."""
        values = {field.name: getattr(other, field.name) for field in fields(other)}
        return self.override(
            **{k: v for k, v in values.items() if v is not None and v is not _ignore}
        )

    def override(self, **overrides: Any) -> Runtime[ContextT]:
        return replace(self, **overrides)


def get_runtime(context_schema: type[ContextT] | None = None) -> Runtime[ContextT]:
    """The running node's runtime. `context_schema` only informs the type checker."""
    runtime: Runtime[ContextT] = current_task("get_runtime()").runtime
    return runtime
