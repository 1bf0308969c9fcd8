"""The task whose code is executing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from forkpoint.storage.leases import active_task, current_caller

if TYPE_CHECKING:
    from forkpoint.engine.frame import Scope

active_scope: ContextVar[Scope | None] = active_task

active_strand: ContextVar[tuple[Scope | None, str, object]] = ContextVar(
    "forkpoint_strand", default=(None, "", None)
)


@contextmanager
def strand(name: str) -> Iterator[None]:
    """Number this part of a task apart from the parts that run beside it, in whatever order."""
    token = active_strand.set((active_scope.get(), f"{name}-", current_caller()))
    try:
        yield
    finally:
        active_strand.reset(token)


def current_task(caller: str) -> Scope:
    scope = active_scope.get()
    if scope is None:
        raise RuntimeError(
            f"{caller} works only inside a running node, task or entrypoint. In a thread that a "
            "node started, run the function through contextvars.copy_context().run."
        )
    return scope
