"""Turning what users pass as a node or a router into something that the engine can call."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping
from functools import partial
from types import FunctionType
from typing import Any, Literal, get_args, get_origin

from forkpoint.compat import annotations_of, signature_of
from forkpoint.engine.blueprint import Action
from forkpoint.engine.langgraph_values import is_command_class
from forkpoint.engine.subgraph_discovery import is_graph
from forkpoint.errors import NodeError
from forkpoint.graph.schemas import has_keys

_PROVIDED = {"config": "config", "runtime": "runtime", "writer": "write", "store": "store"}


def name_of(source: Any) -> str | None:
    if is_graph(source) or _is_runnable(source):
        return str(source.get_name())
    if isinstance(source, partial):
        return name_of(source.func)
    return getattr(source, "__name__", type(source).__name__) if callable(source) else None


def make_action(name: str, source: Any, provided: Mapping[str, str] = _PROVIDED) -> Action:
    if is_graph(source):
        return Action(name, source.invoke, source.ainvoke, source=source, is_graph=True)
    if _is_runnable(source):
        return Action(name, source.invoke, source.ainvoke, (("config", "config"),), source)
    if not callable(source):
        hint = " Call .compile() on it." if hasattr(source, "compile") else ""
        raise TypeError(
            f"{name!r} must be a function, a compiled graph or a LangChain runnable, "
            f"not {type(source).__name__}.{hint}"
        )
    target = _underlying(source)
    if _is_generator(source):
        raise TypeError(
            f"{name!r} is a generator. Return its result, and stream with get_stream_writer()."
        )
    parameters = tuple(
        (p.name, what) for p in _extra_parameters(source) if (what := _what(p, provided))
    )
    if inspect.iscoroutinefunction(source) or inspect.iscoroutinefunction(target):
        return Action(name, None, source, parameters, source)
    return Action(name, source, None, parameters, source)


def make_node_action(name: str, source: Any) -> Action:
    """A node may also be what LangChain makes a runnable of: a dict of runnables or a generator."""
    is_runnable = _is_runnable(source) and not is_graph(source)
    if not (is_runnable or isinstance(source, dict) or _is_generator(source)):
        return make_action(name, source)
    from forkpoint.interop.langchain.runnable import as_runnable, awaiter_of

    action = make_action(name, as_runnable(source))
    action.coroutine = awaiter_of(action.source)
    return action


def _is_generator(source: Any) -> bool:
    target = _underlying(source) if callable(source) else None
    return inspect.isgeneratorfunction(target) or inspect.isasyncgenfunction(target)


def make_entry_action(name: str, source: Any) -> Action:
    return make_action(name, source, {**_PROVIDED, "previous": "previous"})


def _is_runnable(source: Any) -> bool:
    runnables = sys.modules.get("langchain_core.runnables.base")
    return runnables is not None and isinstance(source, runnables.Runnable)


def _underlying(source: Any) -> Any:
    while isinstance(source, partial):
        source = source.func
    return source if inspect.isroutine(source) or isinstance(source, type) else source.__call__


def parameters_of(source: Any) -> list[inspect.Parameter]:
    try:
        return list(signature_of(source).parameters.values())
    except (TypeError, ValueError):
        return []


def _extra_parameters(source: Any) -> list[inspect.Parameter]:
    if type(source) is FunctionType and not vars(source):
        code = source.__code__
        if code.co_argcount + code.co_kwonlyargcount <= 1:
            return []  # The usual case, and signature() is slow.
    bound = source.keywords if isinstance(source, partial) else {}
    named = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return [p for p in parameters_of(source)[1:] if p.kind in named and p.name not in bound]


def _what(parameter: inspect.Parameter, provided: Mapping[str, str]) -> str | None:
    annotation = getattr(parameter.annotation, "__forward_arg__", parameter.annotation)
    text = annotation if isinstance(annotation, str) else repr(annotation)
    if annotation is NodeError or text.rpartition(".")[2] == "NodeError":
        return "failure"
    if parameter.name == "error" and parameter.default is parameter.empty:
        return "failure"
    if parameter.name in ("config", "store", "writer") and parameter.default not in (
        parameter.empty,
        None,
    ):
        return None  # The function's own setting, which happens to have this name.
    return provided.get(parameter.name)


def hint_of(source: Any, name: str) -> Any:
    """One annotation. Those that cannot be evaluated, such as local names, count as absent."""
    target = inspect.unwrap(_underlying(source))
    annotation = annotations_of(target).get(name)
    if not isinstance(annotation, str):
        return annotation
    try:
        return eval(annotation, getattr(target, "__globals__", {}))  # The user's own source code.
    except Exception:
        return None


def _is_annotated(source: Any) -> bool:
    if not callable(source) or is_graph(source) or _is_runnable(source) or isinstance(source, type):
        return False
    return bool(annotations_of(inspect.unwrap(_underlying(source))))


def input_schema_of(source: Any) -> Any:
    """The schema that a function's first parameter is annotated with, if any."""
    if not _is_annotated(source) or not (parameters := parameters_of(source)):
        return None
    hint = hint_of(source, parameters[0].name)
    return hint if isinstance(hint, type) and has_keys(hint) else None


def literal_routes(source: Any) -> list[Any] | None:
    """The choices of a router that is annotated as returning a Literal."""
    hint = hint_of(source, "return") if _is_annotated(source) else None
    return list(get_args(hint)) if get_origin(hint) is Literal else None


def command_destinations(source: Any) -> list[str]:
    """The choices of a node that is annotated as returning Command[Literal[...]]."""
    hint = hint_of(source, "return") if _is_annotated(source) else None
    commands = [part for part in (hint, *get_args(hint)) if is_command_class(get_origin(part))]
    literals = [a for command in commands for a in get_args(command) if get_origin(a) is Literal]
    return [name for literal in literals for name in get_args(literal)]
