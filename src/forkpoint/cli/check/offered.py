"""What forkpoint offers of LangGraph's API. It asks our own modules, and keeps no list."""

from __future__ import annotations

import ast
import warnings
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import forkpoint
from forkpoint.checkpoint.memory import InMemorySaver
from forkpoint.compat import signature_of
from forkpoint.constants import START
from forkpoint.graph import StateGraph

BUILDER, GRAPH, SAVER = "StateGraph", "CompiledStateGraph", "BaseCheckpointSaver"
"""The kinds of object whose attributes are checked."""

_MAIN_MODULES = ("types", "graph", "graph.message", "graph.state", "errors", "runtime", "prebuilt")


def _file(module: str) -> Path | None:
    """Our file for a module of LangGraph's, which is named without the leading `langgraph`."""
    path = Path(forkpoint.__path__[0], *module.split("."))
    candidates = [path / "__init__.py", *([path.with_suffix(".py")] if module else [])]
    is_private = any(part.startswith("_") for part in module.split("."))
    return None if is_private else next(filter(Path.is_file, candidates), None)


def has_module(module: str) -> bool:
    # Some file systems find `state.py` when asked for `State.py`.
    return module == module.lower() and _file(module) is not None


@cache
def exported(module: str) -> frozenset[str]:
    """A module's `__all__`, read from its source, since importing it may need an extra."""
    file = _file(module)
    for node in ast.parse(file.read_bytes()).body if file else ():
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            return frozenset(ast.literal_eval(node.value))
    return frozenset()


def _value(name: str) -> Any:
    module, _, member = name.rpartition(".")
    if not has_module(module):
        raise AttributeError(name)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return getattr(import_module(f"forkpoint.{module}".rstrip(".")), member)


@cache
def has_name(name: str) -> bool:
    module, _, member = name.rpartition(".")
    if has_module(name) or member in exported(module):
        return True
    try:
        _value(name)
    except (AttributeError, ImportError):
        return False
    return True


def public_part(name: str) -> str:
    """A dotted name up to the member of a module: `types.Command` of `types.Command.PARENT`."""
    parts = name.split(".")
    for count, part in enumerate(parts, 1):
        start = ".".join(parts[:count])
        if part != part.lower() or (not has_module(start) and has_name(start)):
            return start
    return name


def other_home(name: str) -> str | None:
    """Where we keep a name that LangGraph has at several paths."""
    member = name.rpartition(".")[2]
    return next((module for module in _MAIN_MODULES if member in exported(module)), None)


@cache
def _sample(kind: str) -> Any:
    builder: StateGraph[Any] = (
        StateGraph(dict).add_node("a", lambda state: state).add_edge(START, "a")
    )
    return {BUILDER: builder, GRAPH: builder.compile(), SAVER: InMemorySaver()}[kind]


def has_attribute(kind: str, attribute: str) -> bool:
    return hasattr(_sample(kind), attribute)


def takes(function: str, argument: str) -> bool:
    """Whether a function, or a method as `Kind.method`, has a parameter that is not only None."""
    owner, _, method = function.rpartition(".")
    try:
        if owner in (BUILDER, GRAPH, SAVER):
            called = getattr(_sample(owner), method)
        else:
            called = _value(function) if has_module(owner) else getattr(_value(owner), method)
        parameter = signature_of(called).parameters.get(argument)
    except (AttributeError, ImportError, TypeError, ValueError):
        return False
    return parameter is not None and parameter.annotation not in (None, "None")
