"""A read or a write of the long-term store, as the debugger shows it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from forkpoint.codec import Image
from forkpoint.storage.task_log import Accessed, StoreOperation


@dataclass(frozen=True, slots=True)
class StoreAccess:
    """One operation of a task on the long-term store.

    Attributes:
        node: The node that made it.
        operation: "get", "search", "list_namespaces", "put" or "delete".
        namespace: The item's namespace, or the prefix that was searched.
        key: The item's key, if it names one.
        request: Its other arguments, such as a search's "query" and "filter".
        value: What was put.
        result: What a read found: namespaces, or dicts of each item's fields.
        held: Whether it is a write that a branch kept from the store.
        reused: Whether it is a read that a recording answered, or a write of a reused call.
        is_whole: False if its value or result could not be stored.
    """

    node: str
    operation: StoreOperation
    namespace: tuple[str, ...]
    key: str | None
    request: Mapping[str, Any]
    value: Any
    result: Any
    held: bool
    reused: bool
    is_whole: bool


def store_access(
    node: str, accessed: Accessed, image: Image, decode: Callable[..., Any]
) -> StoreAccess:
    """`decode` takes the steps of a path in the image, and gives the value there."""
    request = image["request"]
    others = [name for name in request if name not in ("namespace", "key", "value")]
    return StoreAccess(
        node=node,
        operation=accessed.operation,
        namespace=tuple(request.get("namespace", ())),
        key=request.get("key"),
        request={name: decode("request", name) for name in others},
        value=decode("request", "value") if "value" in request else None,
        result=decode("result"),
        held=accessed.held is not None,
        reused=accessed.reused,
        is_whole=accessed.is_whole,
    )
