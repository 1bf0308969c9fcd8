"""Decide how a class is stored."""

from collections.abc import Callable
from enum import Enum
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

from forkpoint.codec import types_stdlib
from forkpoint.codec.class_lookup import written
from forkpoint.codec.class_names import is_reachable
from forkpoint.codec.format import TypeTag
from forkpoint.codec.image import tag_of
from forkpoint.codec.object_fields import has_storable_names
from forkpoint.codec.registry import registrations, splitters, stored_name
from forkpoint.codec.tracked_object import CannotEncode, Cell
from forkpoint.codec.types_messages import is_message_class, message_shape
from forkpoint.codec.types_objects import EnumShape, InstanceShape, native_base
from forkpoint.codec.types_pydantic import ModelShape, model_kind

Shape = EnumShape | InstanceShape | ModelShape
Splitter = Callable[[Any], Cell]

_LANGGRAPH_RECORDS = (
    "langgraph.types:Send",
    "langgraph.store.base:Item",
    "langgraph.store.base:SearchItem",
    "forkpoint.store.base:Item",
    "forkpoint.store.base:SearchItem",
)
"""Plain data in all but name: classes with slots, which LangGraph's own savers store."""
_DATA_METHODS = ("_asdict", "model_dump", "dict", "get_secret_value")
"""A class with one of these says that it is data, and LangGraph's own savers store it."""
_CLASSES_KEPT = 1024  # Programs that make classes as they go must not fill memory.


@lru_cache(maxsize=_CLASSES_KEPT)
def _shape(cls: type) -> Shape | None:
    if issubclass(cls, Enum):
        return EnumShape(cls)
    if (kind := model_kind(cls)) is not None:
        return ModelShape(cls, kind)
    base = native_base(cls)
    shape = None if base is None else InstanceShape(cls, base)
    if shape and f"{cls.__module__}:{cls.__name__}" in _LANGGRAPH_RECORDS:
        shape.kind = TypeTag.DATACLASS
        shape.declared = dict.fromkeys(n for c in cls.__mro__ for n in getattr(c, "__slots__", ()))
    return shape


def shape_of(cls: type) -> Shape | None:
    """How the class is stored by its fields, if it may be."""
    shape = _shape(cls)
    if shape is None or not has_storable_names(shape.declared):
        return None
    # Any class has attributes, but a client's or a lock's are not data, so the user must ask.
    if shape.kind == TypeTag.OBJECT and not (
        cls in registrations
        or issubclass(cls, SimpleNamespace)
        or any(callable(getattr(cls, name, None)) for name in _DATA_METHODS)
    ):
        return None
    return shape


def splitter_for(cls: type) -> Splitter:
    """Work out, and remember, how to take apart instances of exactly this class."""
    if len(splitters) >= _CLASSES_KEPT:
        splitters.clear()
    split = splitters[cls] = _choose(cls)
    return split


def _choose(cls: type) -> Splitter:
    if cls in registrations and (encode := registrations[cls].encode):
        return _tagging(cls, TypeTag.CUSTOM, lambda value: _encoded(value, encode))
    if split := types_stdlib.SPLITTERS.get(cls) or types_stdlib.splitter(cls):
        return split
    if is_message_class(cls):
        return _tagging(cls, TypeTag.MESSAGE, message_shape(cls.__name__).split)
    if shape := shape_of(cls):
        return _tagging(cls, shape.kind, shape.split)
    name = cls.__qualname__ if cls.__module__ == "builtins" else f"{cls.__module__}.{cls.__name__}"
    raise CannotEncode(
        f"is of type {name}, which cannot be stored exactly. Keep it out of the state, or call "
        f"forkpoint.serialization.register_type({cls.__name__}, encode=..., decode=...)."
    )


def _tagging(cls: type, kind: int, split: Splitter) -> Splitter:
    name = cls.__name__ if kind == TypeTag.MESSAGE else stored_name(cls)
    tag, reachable = tag_of(kind, name), is_reachable(cls)
    if reachable:
        written.pop(name, None)

    def split_and_tag(value: Any) -> Cell:
        if not reachable:
            written[name] = cls
        cell = split(value)
        cell.tag = tag
        return cell

    return split_and_tag


def _encoded(value: Any, encode: Callable[[Any], Any]) -> Cell:
    name = type(value).__name__
    try:
        encoded = encode(value)
    except Exception as error:
        raise CannotEncode(
            f"could not be stored, because the encode function registered for {name} "
            f"raised {type(error).__name__}."
        ) from error
    if type(encoded) is type(value):
        raise CannotEncode(
            f"was encoded as another {name}. Make its encode function return plain data."
        )
    cell = Cell(value)
    cell.parts, cell.opaque = (encoded,), True
    return cell
