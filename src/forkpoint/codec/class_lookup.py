"""Find the class that a stored name means, without importing anything."""

import sys
import typing
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from forkpoint.codec.class_names import home, loaded_classes, same_module
from forkpoint.codec.registry import registered_class, registrations

written: dict[str, type] = {}
"""Classes that this process wrote and that no module offers by name, such as local ones."""


class Classes:
    """The classes that one graph can read. `annotations` are its schemas and their fields."""

    def __init__(self, annotations: Iterable[Any] = ()) -> None:
        self._annotations = tuple(annotations)
        self._mentioned: dict[str, list[type]] | None = None

    def candidates(self, name: str) -> Iterator[type]:
        """The classes that the name may mean, most trusted first."""
        if (registered := registered_class(name)) is not None:
            yield registered
        module, _, qualname = name.partition(":")
        if self._mentioned is None:  # Late, so that forward references can be resolved.
            self._mentioned = _mentioned_classes(self._annotations)
        for cls in self._mentioned.get(qualname, ()):
            if same_module(module, home(cls)):
                yield cls
        if name in written:
            yield written[name]
        yield from loaded_classes(name)
        for cls in list(registrations):
            if cls.__qualname__ == qualname and same_module(module, home(cls)):
                yield cls


def _mentioned_classes(annotations: Iterable[Any]) -> dict[str, list[type]]:
    found: dict[str, list[type]] = {}
    visited: dict[int, Any] = {}
    pending = list(annotations)
    while pending:
        hint = pending.pop()
        if id(hint) in visited:
            continue
        visited[id(hint)] = hint
        origin = typing.get_origin(hint)
        if origin is typing.Annotated:
            pending.append(typing.get_args(hint)[0])
        elif origin is typing.Literal:
            pending += map(type, typing.get_args(hint))
        elif origin is not None:
            pending += [origin, *typing.get_args(hint)]
        elif isinstance(hint, type):
            found.setdefault(hint.__qualname__, []).append(hint)
            pending += _field_hints(hint)
        else:
            for link in ("__supertype__", "__value__", "__bound__"):  # NewType, alias, TypeVar
                with suppress(AttributeError, NameError):
                    pending.append(getattr(hint, link))
    return found


def _field_hints(cls: type) -> Iterator[Any]:
    fields = getattr(cls, "__pydantic_fields__", None)
    if isinstance(fields, dict):  # Pydantic has resolved these, local names included.
        yield from (field.annotation for field in fields.values())
        return
    for base in cls.__mro__:
        hints: dict[str, Any] = {}
        with suppress(AttributeError, NameError, TypeError, ValueError):
            hints = dict(base.__annotations__)
        names = getattr(sys.modules.get(base.__module__), "__dict__", {})
        for hint in hints.values():
            # One at a time, so that a name imported only for type checkers spoils no other.
            try:
                holder = type("Holder", (), {"__annotations__": {"hint": hint}})
                yield typing.get_type_hints(holder, names, {cls.__name__: cls})["hint"]
            except Exception:
                yield hint
