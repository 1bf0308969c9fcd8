"""langchain-core's messages: the only thing that storage knows about that package.

Conversations are most of what agents store and load, so a message leaves out the defaults that
were never set, and has a short way back.
"""

import sys
from functools import cache
from importlib import import_module
from typing import Any

from forkpoint.storage.values.cell import FENCE, Cell
from forkpoint.storage.values.format import Kind, Mark
from forkpoint.storage.values.image import ATOMS
from forkpoint.storage.values.models import EXTRA, FIELDS_SET, PRIVATE, ModelShape

PACKAGE = "langchain_core.messages"

# Stored name to the submodule that defines it.
_MODULES = {"RemoveMessage": "modifier"} | {
    f"{role}Message{chunk}": role.lower()
    for role in ("AI", "Base", "Chat", "Function", "Human", "System", "Tool")
    for chunk in ("", "Chunk")
}

_new, _set = object.__new__, object.__setattr__


def is_message_class(cls: type) -> bool:
    module = sys.modules.get(f"{PACKAGE}.{_MODULES.get(cls.__name__)}")
    return getattr(module, cls.__name__, None) is cls


@cache
def message_shape(name: str) -> "MessageShape":
    """Raises KeyError for a name outside the table, and ImportError without the package."""
    return MessageShape(getattr(import_module(f"{PACKAGE}.{_MODULES[name]}"), name))


class MessageShape(ModelShape):
    def __init__(self, cls: Any) -> None:
        super().__init__(cls, Kind.MESSAGE)
        fields = cls.model_fields
        self.constants = {n: f.default for n, f in fields.items() if type(f.default) in ATOMS}
        self.blanks = {
            n: f.default_factory for n, f in fields.items() if f.default_factory in (list, dict)
        }
        self.template = {name: self.constants.get(name) for name in fields}
        self.needed = frozenset(fields.keys() - self.constants.keys() - self.blanks.keys())
        self.ordinary = cls.model_config.get("extra") == "allow" and not self.private

    def split(self, obj: Any) -> Cell:
        cell, record, given = self.read(obj)
        for name, constant in self.constants.items():
            if name not in given and name in record:
                value = record[name]
                if type(value) is type(constant) and value == constant:
                    del record[name]
        empties = list(cell.empties)
        for name, factory in self.blanks.items():
            if name not in given and type(record.get(name)) is factory and not record[name]:
                empties.append(record.pop(name))
                cell.weight += 1
        cell.empties = empties
        return self.finish(cell, record, given)

    def build(self, stored: dict[str, Any]) -> Any:
        cell = self.build_watched(stored)
        return super().build(stored) if cell is None else cell.obj

    def build_watched(self, stored: dict[str, Any]) -> Cell | None:
        """A new message in a cell that lists its own containers. None if it is an unusual one."""
        state: dict[str, Any] = self.template | stored
        given = set(stored)
        if Mark.UNSET in given:
            given.difference_update(state.pop(Mark.UNSET).split("\n"), (Mark.UNSET,))
        if len(state) != len(self.template) or not (self.ordinary and stored.keys() >= self.needed):
            return None
        extra: dict[str, Any] = {}
        empties: list[Any] = [extra]
        for name, factory in self.blanks.items():
            if name not in stored:
                state[name] = blank = factory()
                empties.append(blank)
        obj = _new(self.cls)
        _set(obj, "__dict__", state)
        _set(obj, FIELDS_SET, given)
        _set(obj, EXTRA, extra)
        _set(obj, PRIVATE, None)
        cell = Cell(obj)
        cell.holders, cell.empties = (state, obj, given, FENCE), empties
        return cell
