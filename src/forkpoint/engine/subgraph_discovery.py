"""Finding the compiled graphs and the @task functions that a node calls, without running it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from forkpoint.engine.blueprint import Blueprint, NodeSpec

_DEEPEST = 4


def is_graph(value: Any) -> bool:
    return isinstance(_attributes(value).get("blueprint"), Blueprint)


def subgraphs_of(node: NodeSpec) -> list[Any]:
    return [callee for callee in _callees(node) if is_graph(callee)]


def calls_tasks(blueprint: Blueprint) -> bool:
    """Whether any node is seen to call an @task."""
    return any(_is_task(callee) for node in blueprint.nodes.values() for callee in _callees(node))


def needs_async(blueprint: Blueprint) -> bool:
    """Whether a node, a router or a handler, or a tool or runnable in one, can only be awaited."""
    for node in blueprint.nodes.values():
        for action in filter(None, (node.action, node.handler, *(r.action for r in node.routers))):
            if action.is_graph:
                if needs_async(action.source.blueprint):
                    return True
            elif action.function is None or (action.coroutine and _has_async_part(action.source)):
                return True
    return False


def _has_async_part(runnable: Any, depth: int = 2 * _DEEPEST) -> bool:
    # A runnable or a tool has both methods, whichever kind of function it was made from.
    parts = _attributes(runnable)
    if is_graph(runnable):
        return needs_async(runnable.blueprint)
    if parts.get("_needs_async") is True:  # Our prebuilt nodes say so themselves.
        return True
    if (parts.get("afunc") or parts.get("coroutine")) and not parts.get("func"):
        return True
    if not getattr(type(runnable), "_arun", len).__module__.startswith(
        ("langchain_core", "builtins")
    ):
        return True
    if isinstance(runnable, list | tuple | dict):
        inside = runnable.values() if isinstance(runnable, dict) else runnable
    else:
        inside = parts.values() if hasattr(type(runnable), "ainvoke") else ()
    return depth > 0 and any(_has_async_part(part, depth - 1) for part in inside)


def _is_task(value: Any) -> bool:
    return type(value) is FunctionType and "_is_task" in vars(value)


def _callees(node: NodeSpec) -> list[Any]:
    if node.callees is None:
        node.callees = list(_search(node.action.source, _DEEPEST, set())) if node.action else []
    return node.callees


def stores_subgraph(node: NodeSpec) -> bool:
    return any(graph.checkpointer is not False for graph in subgraphs_of(node))


def find_blueprint(root: Blueprint, namespace: str, fingerprint: int) -> Blueprint | None:
    """The subgraph that wrote in a namespace: by its place, and among several by its shape."""
    level, by_place = [root], True
    for name in without_task_ids(namespace).split("|"):
        nodes = [g.nodes[n] for g in level if (n := g.renamed_nodes.get(name, name)) in g.nodes]
        inner = [graph.blueprint for node in nodes for graph in subgraphs_of(node)]
        by_place = bool(inner) or (by_place and name.isdecimal())
        level = inner or level  # The name of an @task call, or a number, leads nowhere new.
    waiting, seen = [root, *reversed(level)], {root}
    while waiting:
        graph = waiting.pop()
        if graph.fingerprint == fingerprint:
            return graph
        waiting[:0] = [called for called in graph.called.values() if called not in seen]
        seen.update(graph.called.values())
    return level[0] if by_place and level != [root] else None


def without_task_ids(namespace: str) -> str:
    return "|".join(part.partition(":")[0] for part in namespace.split("|"))


def _attributes(value: Any) -> dict[str, Any]:
    # Never through __getattr__ or a property: looking must not run the user's code.
    with suppress(AttributeError):
        if isinstance(attributes := object.__getattribute__(value, "__dict__"), dict):
            return attributes
    return {}


def _search(value: Any, depth: int, seen: set[int]) -> Iterator[Any]:
    if id(value) in seen:
        return
    seen.add(id(value))
    if is_graph(value):
        yield value
    elif depth:
        if _is_task(value):
            yield value
        for neighbour in _neighbours(value):
            yield from _search(neighbour, depth - 1, seen)


def _neighbours(value: Any) -> Iterator[Any]:
    kind = type(value)
    if kind is FunctionType:
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # A variable that is not assigned yet.
                yield cell.cell_contents
        yield from value.__defaults__ or ()
        yield from (value.__globals__[n] for n in _names(value.__code__) if n in value.__globals__)
    elif kind is MethodType:
        yield value.__func__
        attributes = _attributes(value.__self__)
        code = getattr(value.__func__, "__code__", None)
        yield from (
            attributes[name] for name in (_names(code) if code else ()) if name in attributes
        )
    elif kind is partial:
        yield from (value.func, *value.args, *value.keywords.values())
    elif kind in (list, tuple, dict) and len(value) <= 50:
        yield from value.values() if kind is dict else value
    elif callable(value) or hasattr(kind, "invoke"):
        yield from _attributes(value).values()


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
