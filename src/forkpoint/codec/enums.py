"""Enum members, stored by name and by value so that either may change."""

from enum import Flag
from typing import Any

from forkpoint.codec.format import Kind
from forkpoint.codec.image import ATOMS
from forkpoint.codec.object_fields import Declared
from forkpoint.codec.registry import stored_name
from forkpoint.codec.tracked_object import Cell, Refusal
from forkpoint.storage.faults import StoredClassError


class EnumShape:
    kind: int = Kind.ENUM

    def __init__(self, cls: Any) -> None:
        self.cls = cls
        self.declared: Declared = {}

    def split(self, member: Any) -> Cell:
        record = {}
        if self.cls.__members__.get(member._name_) is member:
            record["name"] = member._name_
        elif not isinstance(member, Flag):
            raise Refusal(f"is not a declared member of {self.cls.__name__}. Store its value.")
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
