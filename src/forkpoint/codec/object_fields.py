"""An object's stored record, and fitting it to the class as it is today."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from types import MemberDescriptorType
from typing import Any

from forkpoint.codec.format import Mark
from forkpoint.codec.registry import registrations, stored_name
from forkpoint.codec.tracked_object import CannotEncode
from forkpoint.errors import StoredClassError

Default = Callable[[dict[str, Any]], Any]
"""Makes a field's default, given the fields before it."""

Declared = Mapping[str, Default | None]
"""A class's fields in order. A required field has no default."""


class ObjectFields:
    """A stored record, sorted by the marks on its keys."""

    def __init__(self, stored: dict[str, Any]) -> None:
        self.fields: dict[str, Any] = {}
        self.attributes: dict[str, Any] = {}
        self.extras: dict[str, Any] = {}
        self.private: dict[str, Any] = {}
        self.notes: dict[str, Any] = {}
        for key, value in stored.items():
            mark = key[:1]
            if mark not in Mark.PREFIXES:
                self.fields[key] = value
            elif mark == Mark.NOTE:
                self.notes[key] = value
            elif mark == Mark.ATTRIBUTE:
                self.attributes[key[1:]] = value
            else:
                (self.extras if mark == Mark.EXTRA else self.private)[key[1:]] = value

    def listed(self, note: str) -> list[str]:
        return str.split(self.notes[note], "\n") if note in self.notes else []

    def readable(self) -> dict[str, Any]:
        """Everything that the object held, under plain names."""
        content = {"content": self.notes[Mark.CONTENT]} if Mark.CONTENT in self.notes else {}
        return content | self.fields | self.attributes | self.extras | self.private

    def upgrade(self, cls: type, declared: Declared) -> None:
        """Bring the fields in line with the class's, or raise if one would be lost."""
        absent = self.listed(Mark.ABSENT)
        if {*self.fields, *absent} == declared.keys():
            return
        for loose in (self.attributes, self.extras):
            for name in [name for name in loose if name in declared]:
                self.fields[name] = loose.pop(name)
        if cls in registrations and (hook := registrations[cls].upgrade):
            try:
                self.fields = dict(hook(self.fields))
            except Exception as error:
                raise StoredClassError(
                    f"The upgrade hook of {stored_name(cls)} failed with {type(error).__name__}. "
                    "It must take a dict of the stored fields and return a dict."
                ) from error
        for name in self.fields:
            if name not in declared:
                raise changed(cls, f"has the field {name!r}, which the class no longer has")

    def fitted(self, cls: type, declared: Declared) -> dict[str, Any]:
        """The upgraded fields in the class's order, with defaults for the new ones."""
        values: dict[str, Any] = {}
        for name, default in declared.items():
            if name in self.fields:
                values[name] = self.fields[name]
            elif name in self.listed(Mark.ABSENT):
                continue
            elif default is None:
                raise changed(cls, f"lacks the field {name!r}, which the class now requires")
            else:
                values[name] = default(values)
        return values


def changed(cls: type, problem: str) -> StoredClassError:
    return StoredClassError(
        f"A stored {stored_name(cls)} {problem}. Convert the stored fields with "
        f"forkpoint.serialization.register_type({cls.__name__}, upgrade=...)."
    )


def record_of(state: dict[str, Any], declared: Declared) -> dict[str, Any]:
    """The record for an instance's attributes. It may be `state` itself."""
    if state.keys() == declared.keys():
        return state
    record = {name: state[name] for name in declared if name in state}
    if len(record) < len(declared):
        record[Mark.ABSENT] = "\n".join(name for name in declared if name not in state)
    state.pop("__orig_class__", None)  # Left by Box[int](...). It is a type, not data.
    return record | marked(Mark.ATTRIBUTE, {k: v for k, v in state.items() if k not in declared})


def marked(mark: str, values: dict[str, Any]) -> dict[str, Any]:
    if not all(isinstance(name, str) for name in values):
        raise CannotEncode("has an attribute whose name is not a string. Keep such data in a dict.")
    return {mark + name: value for name, value in values.items()}


def has_storable_names(names: Iterable[str]) -> bool:
    return not any(name.startswith(Mark.PREFIXES) or "\n" in name for name in names)


def slots_of(bases: Iterable[type]) -> dict[str, Any]:
    """The descriptors of the attributes that these classes keep outside `__dict__`."""
    return {
        name: member
        for base in reversed(list(bases))
        for name, member in vars(base).items()
        if type(member) is MemberDescriptorType and not name.startswith("__")
    }


def read_slots(obj: object, slots: dict[str, Any]) -> dict[str, Any]:
    values = {}
    for name, slot in slots.items():
        with suppress(AttributeError):
            values[name] = slot.__get__(obj)
    return values


def write_state(obj: object, state: dict[str, Any], slots: dict[str, Any]) -> None:
    """Set attributes without running the class's `__setattr__` or its properties."""
    for name in slots.keys() & state.keys():
        slots[name].__set__(obj, state.pop(name))
    if not state:
        return
    if not type(obj).__dictoffset__:
        raise StoredClassError(
            f"A stored {stored_name(type(obj))} has the attribute {next(iter(state))!r}, for "
            "which the class no longer has a slot. Add it to the class's __slots__."
        )
    object.__getattribute__(obj, "__dict__").update(state)
