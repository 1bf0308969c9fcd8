"""Entering pdb at a node, or at its exception."""

from __future__ import annotations

import bdb
import pdb  # noqa: T100
import sys
from collections.abc import Collection
from copy import copy
from dataclasses import replace
from types import FrameType
from typing import Any

from forkpoint.engine.blueprint import Action
from forkpoint.graph.compiled import CompiledStateGraph


class DebuggerQuit(BaseException):
    """Not an Exception, so that no retry policy or error handler takes it for a failure."""


def stopping_at(graph: CompiledStateGraph, names: Collection[str]) -> CompiledStateGraph:
    """A copy in which these nodes, here and in subgraphs, stop at their first line."""
    nodes = {}
    for name, node in graph._blueprint.nodes.items():
        action = node.action
        if action is not None and action.is_graph:
            inner = stopping_at(action.source, action.source.nodes if name in names else names)
            action = replace(action, function=inner.invoke, coroutine=inner.ainvoke, source=inner)
        elif action is not None and name in names:
            action = _stopping(action)
        nodes[name] = replace(node, action=action, timeout=None)  # A person needs time to look.
    stopping = copy(graph)
    stopping._blueprint, stopping.step_timeout = replace(graph._blueprint, nodes=nodes), None
    return stopping


def _stopping(action: Action) -> Action:
    function, coroutine = action.function, action.coroutine

    def call(*args: Any, **kwargs: Any) -> Any:
        assert function is not None
        with _Debugger():
            return function(*args, **kwargs)

    async def acall(*args: Any, **kwargs: Any) -> Any:
        assert coroutine is not None
        with _Debugger():
            return await coroutine(*args, **kwargs)

    return replace(action, function=function and call, coroutine=coroutine and acall)


class _Debugger:
    """Stops at the first line of the next function that is called."""

    def __enter__(self) -> None:
        self._before = sys.gettrace()
        sys.settrace(self._stop)

    @staticmethod
    def _stop(frame: FrameType, event: str, argument: object) -> Any:
        debugger = pdb.Pdb(nosigint=True)
        debugger.reset()
        debugger.botframe = frame.f_back
        debugger.set_next(frame)
        sys.settrace(debugger.trace_dispatch)
        return debugger.trace_dispatch

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        sys.settrace(self._before)
        if isinstance(error, bdb.BdbQuit):
            raise DebuggerQuit from None


def inspect_failure(error: BaseException) -> None:
    pdb.post_mortem(error.__traceback__)
