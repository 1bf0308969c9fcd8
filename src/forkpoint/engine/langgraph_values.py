"""LangGraph's values and errors, which one missed import or a library brings into a program.

LangGraph is never imported: a program that has not loaded it holds none of its objects.
"""

from __future__ import annotations

import sys
from operator import is_
from typing import Any

from forkpoint.errors import ParentCommand
from forkpoint.types import CachePolicy, Command, Overwrite, RetryPolicy, Send, TimeoutPolicy

TYPES = "langgraph.types"
_STAY = (
    "keep the whole program on LangGraph's engine, with "
    'forkpoint.langgraph.attach(graph, "app.db") or ForkpointSaver'
)


def native(value: Any, depth: int = 2) -> Any:
    """An input, a result, a route or a policy, with LangGraph's value types turned into ours.

    What holds none of them is returned as it is. `depth` reaches into a list of (key, value)
    pairs, and keeps the search out of the state itself.
    """
    theirs = sys.modules.get(TYPES)
    if theirs is None:
        return value
    if isinstance(value, dict):
        found = {k: Overwrite(v.value) for k, v in value.items() if _is(v, theirs, "Overwrite")}
        return {**value, **found} if found else value
    if type(value) in (list, tuple, set):
        items = [native(item, depth - 1) for item in value] if depth else value
        if all(map(is_, items, value)):
            return value
        return tuple(items) if type(value) is tuple else items
    if isinstance(value, Command) or _is(value, theirs, "Command"):
        return _command(value)
    if _is(value, theirs, "Send"):
        return Send(value.node, value.arg, timeout=native(getattr(value, "timeout", None)))
    if _is(value, theirs, "Overwrite"):
        return Overwrite(value.value)
    if _is(value, theirs, "RetryPolicy"):
        return RetryPolicy(*(getattr(value, name) for name in RetryPolicy._fields))
    if _is(value, theirs, "CachePolicy"):
        is_default = value.key_func is theirs.CachePolicy().key_func  # That one pickles.
        return CachePolicy(key_func=None if is_default else value.key_func, ttl=value.ttl)
    if _is(value, theirs, "TimeoutPolicy"):
        return TimeoutPolicy(
            run_timeout=value.run_timeout,
            idle_timeout=value.idle_timeout,
            refresh_on=value.refresh_on,
        )
    return value


def _is(value: Any, module: Any, name: str) -> bool:
    return isinstance(value, getattr(module, name, ()))  # An older release lacks some types.


def _command(given: Any) -> Command[Any]:
    update, goto = native(given.update), native(given.goto)
    is_ours = isinstance(given, Command)
    if is_ours and update is given.update and goto is given.goto:
        return given  # type: ignore[no-any-return]
    # LangGraph's Command cannot answer None, which there means that it has no answer.
    answers = hasattr(given, "_answers") if is_ours else given.resume is not None
    answer = {"resume": given.resume} if answers else {}
    return Command(graph=given.graph, update=update, goto=goto, **answer)


def is_command_class(kind: Any) -> bool:
    return kind is getattr(sys.modules.get(TYPES), "Command", Command) or kind is Command


def needs_langgraph(error: BaseException) -> bool:
    """Whether `error` comes from a call, such as LangGraph's interrupt(), that needs its engine."""
    if type(error) is KeyError:  # It looked for its engine's part of the config.
        return str(error).startswith("'__pregel_")
    return _is(error, sys.modules.get("langgraph.errors"), "GraphBubbleUp")


def native_error(error: Exception, node: str, frame: object) -> Exception:
    """What to raise for an error that `needs_langgraph`, in a node of this frame."""
    if _is(error, sys.modules.get("langgraph.errors"), "ParentCommand"):
        upward = ParentCommand(native(error.args[0]))
        upward.target = frame  # type: ignore[attr-defined]
        return upward
    return RuntimeError(
        f"{node!r} called LangGraph's own interrupt(), or another function that works only on "
        "LangGraph's engine. Import it from forkpoint, as in `from forkpoint.types import "
        f"interrupt`. If a library makes the call, {_STAY}."
    )


def holds_pause(key: object, value: Any) -> bool:
    """Whether this part of an update is the pause in a LangGraph graph's result."""
    if key != "__interrupt__" or not isinstance(value, list | tuple):
        return False
    return any(_is(item, sys.modules.get(TYPES), "Interrupt") for item in value)


def lost_pause(who: str) -> RuntimeError:
    return RuntimeError(
        f"{who} ran a graph that LangGraph compiled, and that graph paused. A forkpoint run cannot "
        "resume it, so its question and its remaining work would be lost. Build that graph with "
        f"forkpoint's StateGraph, or {_STAY}. A node that deals with the pause itself gives that "
        "graph a checkpointer and a thread_id of its own."
    )
