"""A digest that tells the inputs of two calls apart, even if they cannot be stored."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from hashlib import blake2b
from operator import attrgetter, itemgetter, methodcaller
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

from forkpoint.codec import ATOMS, Image, freeze, pack
from forkpoint.engine.calls.call_key import body_digest
from forkpoint.errors import UnstorableValueError

_MOST_DEPTH = 8


def input_digest(inputs: Any) -> bytes:
    return blake2b(pack(_comparable(inputs, _MOST_DEPTH, set())), digest_size=10).digest()


def _comparable(value: Any, depth: int, seen: set[FunctionType]) -> Image:
    """A value's image. One that cannot be stored counts by its parts, or its scalar attributes."""
    with suppress(UnstorableValueError):
        return freeze(value, "")
    if depth and isinstance(value, set | frozenset):
        return [*sorted(pack(_comparable(part, depth - 1, set(seen))) for part in value)]
    if depth and (parts := _parts(value, seen)) is not None:
        return [_comparable(part, depth - 1, seen) for part in parts]
    if isinstance(value, ModuleType):
        return value.__name__
    fields = {name: getattr(value, name, None) for name in getattr(type(value), "__slots__", ())}
    fields |= getattr(value, "__dict__", {})
    if hasattr(value, "__dataclass_fields__") or hasattr(type(value), "model_fields"):
        return _comparable(fields, max(depth - 1, 0), seen)
    plain = [[k, v] for k, v in fields.items() if type(v) in ATOMS and not k.startswith("_")]
    return [getattr(value, "__qualname__", type(value).__name__), plain]


def _parts(value: Any, seen: set[FunctionType]) -> list[Any] | None:
    """What a container holds or a callable has captured. None for anything else."""
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.items()]
    if isinstance(value, MethodType | BuiltinMethodType):
        return [getattr(value, "__func__", value.__name__), value.__self__]
    if isinstance(value, attrgetter | itemgetter | methodcaller):
        return list(value.__reduce__())
    if isinstance(value, FunctionType) and value not in seen:  # Closures can capture each other.
        seen.add(value)
        # A name that is unique stands for the code, so that a deploy may change that.
        body = body_digest(value) if "<" in value.__qualname__ else None
        defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        captured = map(_contents, value.__closure__ or ())
        return [value.__module__, value.__qualname__, body, *defaults, *captured]
    return None


def _contents(cell: CellType) -> Any:
    with suppress(ValueError):  # A variable that is not assigned yet.
        return cell.cell_contents
    return None
