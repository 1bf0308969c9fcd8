"""Pydantic models, rebuilt without validation: a validator need not give the same result twice."""

import sys
from typing import Any

from forkpoint.codec.format import Mark, TypeTag
from forkpoint.codec.object_fields import (
    Declared,
    Default,
    ObjectFields,
    marked,
    read_slots,
    record_of,
    slots_of,
    write_state,
)
from forkpoint.codec.tracked_object import FENCE, Cell

FIELDS_SET, EXTRA, PRIVATE = "__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__"
_set = object.__setattr__


def model_kind(cls: type) -> int | None:
    for module, kind in (("pydantic.v1.main", TypeTag.MODEL_V1), ("pydantic.main", TypeTag.MODEL)):
        base = getattr(sys.modules.get(module), "BaseModel", None)
        if base is not None and base in cls.__mro__:
            return kind if hasattr(base, "model_fields") else TypeTag.MODEL_V1
    return None


def _default(field: Any) -> Default | None:
    """The default of a field or a private attribute, in either version of Pydantic."""
    if getattr(field, "default_factory_takes_validated_data", False):
        factory: Default = field.default_factory
        return factory
    if field.default_factory is not None:
        return lambda _: field.default_factory()
    undefined = type(field.default).__name__ in ("PydanticUndefinedType", "UndefinedType")
    if undefined or getattr(field, "required", False) is True:
        return None
    return lambda _: field.get_default()


class ModelShape:
    """How instances of one model class are taken apart and put together."""

    def __init__(self, cls: Any, kind: int) -> None:
        self.cls = cls
        self.kind = kind
        self.modern = kind != TypeTag.MODEL_V1
        fields = cls.model_fields if self.modern else cls.__fields__
        self.declared: Declared = {name: _default(field) for name, field in fields.items()}
        self.private = {name: _default(each) for name, each in cls.__private_attributes__.items()}
        self.slots = slots_of(cls.__mro__)
        self.fields_set = FIELDS_SET if self.modern else "__fields_set__"
        self.is_root = getattr(cls, "__pydantic_root_model__", False)

    def split(self, obj: Any) -> Cell:
        cell, record, given = self.read(obj)
        return self.finish(cell, record, given)

    def read(self, obj: Any) -> tuple[Cell, dict[str, Any], set[str]]:
        """Return a cell that detects edits of the model, its stored fields and its fields_set."""
        cell = Cell(obj)
        attributes, given = obj.__dict__, getattr(obj, self.fields_set)
        extra = getattr(obj, EXTRA, None) if self.modern else None
        private = getattr(obj, PRIVATE, None) if self.modern else None
        # The class fixes the names of the fields, so only the other dicts' keys are watched.
        if extra or private:
            loose = [each for each in (extra, private) if each is not None]
            cell.hold((obj, attributes, given, FENCE, extra, FENCE, private, FENCE), loose)
        else:
            cell.hold((extra, private, obj, attributes, given, FENCE))
        state = attributes.copy()
        if self.is_root:  # A RootModel has no slots for these.
            state = {name: value for name, value in state.items() if name not in (EXTRA, PRIVATE)}
        if self.slots:
            state |= read_slots(obj, self.slots)
        record = record_of(state, self.declared)
        if extra:
            record |= marked(Mark.EXTRA, extra.copy())
        if private:
            record |= marked(Mark.PRIVATE, private.copy())
        return cell, record, given

    def finish(self, cell: Cell, record: dict[str, Any], given: set[str]) -> Cell:
        if not given.issuperset(record):
            names = (
                key[1:] if key[:1] in (Mark.ATTRIBUTE, Mark.EXTRA) else key
                for key in record
                if key[:1] not in (Mark.PRIVATE, Mark.NOTE)
            )
            if unset := [name for name in names if name not in given]:
                record[Mark.UNSET] = "\n".join(unset)
        cell.keys, cell.parts = tuple(record), tuple(record.values())
        return cell

    def build(self, stored: dict[str, Any]) -> Any:
        record = ObjectFields(stored)
        record.upgrade(self.cls, self.declared)
        state = record.fitted(self.cls, self.declared) | record.attributes
        given = {*record.fields, *record.attributes, *record.extras}
        private = record.private if self.modern else state
        for name, default in self.private.items():
            if default is not None and name not in private:
                private[name] = default(state)
        obj = object.__new__(self.cls)
        write_state(obj, state, self.slots)
        _set(obj, self.fields_set, given.difference(record.listed(Mark.UNSET)))
        if self.modern and not self.is_root:
            open_ended = record.extras or self.cls.model_config.get("extra") == "allow"
            _set(obj, EXTRA, record.extras if open_ended else None)
            _set(obj, PRIVATE, None)
        if self.modern and (private or self.private):
            _set(obj, PRIVATE, private)
        return obj
