"""A store's operations and results as plain dicts, whichever class the store has.

That is the form in which a task's log keeps them.
"""

from __future__ import annotations

import copy
import sys
from contextlib import suppress
from typing import Any, TypeAlias

from forkpoint.engine.driver.effects import Either, Program
from forkpoint.storage.task_log import StoreOperation
from forkpoint.store import base
from forkpoint.store.base import GetOp, ListNamespacesOp, Op, PutOp, SearchOp

Fields: TypeAlias = dict[str, Any]
Address: TypeAlias = tuple[tuple[str, ...], str]
"""An item's namespace and key."""

_ITEM = ("namespace", "key", "value", "created_at", "updated_at", "score")


def address_of(fields: Fields) -> Address:
    return tuple(fields["namespace"]), fields["key"]


def operation_of(op: Op) -> StoreOperation:
    if isinstance(op, PutOp):
        return "delete" if op.value is None else "put"
    return (
        "get" if isinstance(op, GetOp) else "search" if type(op) is SearchOp else "list_namespaces"
    )


def request_of(op: Op) -> Fields:
    """Equal for two operations that do the same."""
    if isinstance(op, ListNamespacesOp):
        conditions = [[kind, list(path)] for kind, path in op.match_conditions or ()]
        return op._asdict() | {"match_conditions": conditions}
    fields = {k: v for k, v in zip(op._fields[1:], op[1:], strict=True) if k != "refresh_ttl"}
    if isinstance(op, PutOp) and op.value is not None:
        fields["value"] = dict(op.value)
    return {"namespace": list(op[0]), **fields}


def plain_result(op: Op, result: Any) -> list[Any]:
    """The items or the namespaces that a read found."""
    if isinstance(op, ListNamespacesOp):
        return [list(namespace) for namespace in result]
    return [
        {name: getattr(item, name) for name in _ITEM if hasattr(item, name)}
        | {"namespace": list(item.namespace)}
        for item in (result if isinstance(op, SearchOp) else [result])
        if item is not None
    ]


def api_of(store: Any) -> Any:
    """The module with the classes that a store takes and gives. None if it is no known store."""
    modules = (base, sys.modules.get("langgraph.store.base"))
    return next((api for api in modules if api and api.BaseStore in store.__class__.__mro__), None)


def call(store: Any, method: str, *arguments: Any, **options: Any) -> Program[Any]:
    """A store's own methods are used, and not `batch`, since some stores override them."""
    return (
        yield Either(
            lambda: getattr(store, method)(*arguments, **options),
            lambda: getattr(store, f"a{method}")(*arguments, **options),
        )
    )


def apply(store: Any, request: Fields) -> Program[None]:
    """Make a write that a trial held."""
    address = address_of(request)
    if request["value"] is None:
        yield from call(store, "delete", *address)
    else:
        yield from call(
            store, "put", *address, request["value"], request["index"], ttl=request["ttl"]
        )


def peek(store: Any, op: Op) -> Program[list[Any]]:
    """Read without putting off any item's expiry."""
    if isinstance(op, GetOp):
        found = yield from call(store, "get", op.namespace, op.key, refresh_ttl=False)
    elif isinstance(op, SearchOp):
        options = dict(zip(op._fields[1:], op._replace(refresh_ttl=False)[1:], strict=True))
        found = yield from call(store, "search", op.namespace_prefix, **options)
    else:
        [found] = yield from call(store, "batch", [api_of(store).ListNamespacesOp(*op)])
    results = plain_result(op, found)
    for item in () if isinstance(op, ListNamespacesOp) else results:
        # LangGraph's InMemoryStore hands out the very dict that it keeps, and nodes edit it.
        with suppress(TypeError, copy.Error):
            item["value"] = copy.deepcopy(item["value"])
    return results
