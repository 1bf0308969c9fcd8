"""Dataclasses, named tuples, exceptions, subclasses of built-in types and plain objects.

All are stored by their attributes, and rebuilt without running any constructor of theirs.
"""

from collections import OrderedDict
from collections.abc import Callable
from enum import Flag
from types import BuiltinFunctionType, SimpleNamespace
from typing import Any

from forkpoint.codec.format import Mark, TypeTag
from forkpoint.codec.image import ATOMS
from forkpoint.codec.object_fields import (
    Declared,
    Default,
    ObjectFields,
    read_slots,
    record_of,
    slots_of,
    write_state,
)
from forkpoint.codec.registry import stored_name
from forkpoint.codec.tracked_object import FENCE, CannotEncode, Cell
from forkpoint.errors import StoredClassError

_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9

# How to copy out a subclass's content without running a method that it overrides.
_CONTENT: dict[type, Callable[[Any], Any]] = {
    OrderedDict: lambda obj: dict(OrderedDict.items(obj)),
    dict: lambda obj: dict(dict.items(obj)),
    list: list.copy,
    set: lambda obj: set(set.__iter__(obj)),
    frozenset: lambda obj: frozenset(frozenset.__iter__(obj)),
    tuple: lambda obj: tuple(tuple.__iter__(obj)),
    str: str.__str__,
    bytes: lambda obj: bytes.__getitem__(obj, slice(None)),
    int: int.__int__,
    float: float.__float__,
}


def _is_native(cls: type) -> bool:
    """Whether the class is compiled code that may keep state where Python cannot see it."""
    written_in_python = cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
    if written_in_python and type(vars(cls).get("__new__")) is not BuiltinFunctionType:
        return False
    return cls is object or cls.__basicsize__ > object.__basicsize__


def native_base(cls: type) -> type | None:
    """The built-in type that the class extends, if it is one whose state can be copied."""
    base = next(base for base in cls.__mro__ if _is_native(base))
    if issubclass(base, BaseException):
        return base if base.__module__ == "builtins" else None
    return base if base in _CONTENT or base in (object, SimpleNamespace) else None


def kind_of(cls: type, base: type) -> int:
    if issubclass(base, BaseException):
        return TypeTag.EXCEPTION
    if hasattr(cls, "__dataclass_fields__"):
        return TypeTag.DATACLASS
    if base is tuple and isinstance(getattr(cls, "_fields", None), tuple):
        return TypeTag.NAMED_TUPLE
    return TypeTag.SUBCLASS if base in _CONTENT else TypeTag.OBJECT


def _constant(value: Any) -> Default:
    return lambda _: value


def _dataclass_default(field: Any) -> Default | None:
    from dataclasses import MISSING

    if field.default_factory is not MISSING:
        return lambda _: field.default_factory()
    if hasattr(field.default, "get_default"):  # pydantic.Field(...) in a Pydantic dataclass
        info = field.default
        return None if info.is_required() else lambda _: info.get_default(call_default_factory=True)
    return None if field.default is MISSING else _constant(field.default)


def _declared(cls: Any, kind: int) -> Declared:
    if kind == TypeTag.NAMED_TUPLE:
        given = getattr(cls, "_field_defaults", {})
        return {name: _constant(given[name]) if name in given else None for name in cls._fields}
    if hasattr(cls, "__dataclass_fields__"):
        from dataclasses import fields

        return {field.name: _dataclass_default(field) for field in fields(cls)}
    return {}


class InstanceShape:
    """How instances of one class are taken apart and put together."""

    def __init__(self, cls: type, base: type) -> None:
        self.cls = cls
        self.base: Any = base
        self.kind = kind_of(cls, base)
        self.declared = _declared(cls, self.kind)
        # An AttributeError's `obj` is the arbitrary object that lacked the attribute. A group's
        # members are read-only copies of its arguments.
        skipped = (AttributeError, BaseExceptionGroup)
        self.slots = slots_of(base for base in cls.__mro__ if base not in skipped)

    def split(self, obj: Any) -> Cell:
        cell, state = Cell(obj), {}
        keyed = [dict.keys(obj)] if isinstance(obj, dict) else []
        attributes = object.__getattribute__(obj, "__dict__") if self.cls.__dictoffset__ else None
        if attributes is not None and attributes is not obj:
            cell.hold((obj, FENCE, attributes, FENCE), (attributes, *keyed))
            state = dict.copy(attributes)
        elif self.kind != TypeTag.NAMED_TUPLE:
            cell.hold((obj, FENCE), keyed)
        if self.slots:
            state |= self._slot_values(obj)
        if self.kind == TypeTag.NAMED_TUPLE:
            state |= zip(self.declared, tuple.__iter__(obj), strict=True)
        record = record_of(state, self.declared)
        if self.kind == TypeTag.EXCEPTION:
            record[Mark.CONTENT] = vars(BaseException)["args"].__get__(obj)
        elif self.kind != TypeTag.NAMED_TUPLE and self.base in _CONTENT:
            record[Mark.CONTENT] = _CONTENT[self.base](obj)
            if self.base in (OrderedDict, dict, list, set):
                cell.weight = 0  # The copy of its content is counted in its place.
        if attributes is obj:
            record[Mark.OWN_DICT] = True
        cell.keys, cell.parts = tuple(record), tuple(record.values())
        return cell

    def _slot_values(self, obj: Any) -> dict[str, Any]:
        # A built-in exception shows an unset member as None, yet prints differently once it is set.
        return {
            name: value
            for name, value in read_slots(obj, self.slots).items()
            if value is not None or self.slots[name].__objclass__.__module__ != "builtins"
        }

    def build(self, stored: dict[str, Any]) -> Any:
        record = ObjectFields(stored)
        record.upgrade(self.cls, self.declared)
        state = record.fitted(self.cls, self.declared)
        if self.kind == TypeTag.NAMED_TUPLE:
            obj, state = self.base.__new__(self.cls, state.values()), {}
        else:
            obj = self._create(record.notes.get(Mark.CONTENT))
        if Mark.OWN_DICT in record.notes:
            object.__setattr__(obj, "__dict__", obj)
        write_state(obj, state | record.attributes, self.slots)
        return obj

    def _create(self, content: Any) -> Any:
        cls, base = self.cls, self.base
        if self.kind == TypeTag.EXCEPTION:
            error = base.__new__(cls, *(content if issubclass(cls, BaseExceptionGroup) else ()))
            vars(BaseException)["args"].__set__(error, content)
            return error
        expected: Any = dict if base is OrderedDict else base if base in _CONTENT else type(None)
        if type(content) is not expected:
            raise StoredClassError(
                f"A stored {stored_name(cls)} does not fit the class, which now extends "
                f"{base.__name__}. Restore its former base class to read it."
            )
        if base in (tuple, frozenset, str, bytes, int, float):
            return base.__new__(cls, content)
        obj = base.__new__(cls)
        if base is OrderedDict:
            for key, value in content.items():
                base.__setitem__(obj, key, value)
        elif content is not None:
            base.__init__(obj, content)
        return obj


class EnumShape:
    kind: int = TypeTag.ENUM

    def __init__(self, cls: Any) -> None:
        self.cls = cls
        self.declared: Declared = {}

    def split(self, member: Any) -> Cell:
        record = {}
        if self.cls.__members__.get(member._name_) is member:
            record["name"] = member._name_
        elif not isinstance(member, Flag):
            raise CannotEncode(f"is not a declared member of {self.cls.__name__}. Store its value.")
        if type(member._value_) in ATOMS:
            record["value"] = member._value_
        cell = Cell(member)
        cell.keys, cell.parts = tuple(record), tuple(record.values())
        return cell

    def build(self, stored: dict[str, Any]) -> Any:
        members = self.cls.__members__
        if stored.get("name") in members:
            return members[stored["name"]]
        if "value" in stored:
            for member in members.values():
                if member._value_ == stored["value"]:
                    return member
            if "name" not in stored and issubclass(self.cls, Flag):
                return self.cls(stored["value"])
        raise StoredClassError(
            f"The enum {stored_name(self.cls)} no longer has the stored member "
            f"{stored.get('name')!r}. Add it back, if only as an alias of another member."
        )
