"""The task whose code is executing."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from forkpoint.engine.scope import Scope

active_scope: ContextVar[Scope | None] = ContextVar("forkpoint_task", default=None)


def current_task(caller: str) -> Scope:
    scope = active_scope.get()
    if scope is None:
        raise RuntimeError(
            f"{caller} works only inside a running node, task or entrypoint. In a thread that a "
            "node started, run the function through contextvars.copy_context().run."
        )
    return scope
