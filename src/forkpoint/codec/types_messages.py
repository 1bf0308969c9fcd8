"""langchain-core's messages: the only thing that storage knows about that package.

Conversations are most of what agents store and load, so a message leaves out the defaults that
were never set, and has a short way back.
"""

import sys
from functools import cache, lru_cache
from importlib import import_module
from typing import Any

from forkpoint.codec.format import Mark, TypeTag
from forkpoint.codec.image import ATOMS
from forkpoint.codec.tracked_object import FENCE, Cell
from forkpoint.codec.types_pydantic import EXTRA, FIELDS_SET, PRIVATE, ModelShape

PACKAGE = "langchain_core.messages"

# Stored name to the submodule that defines it.
_MODULES = {"RemoveMessage": "modifier"} | {
    f"{role}Message{chunk}": role.lower()
    for role in ("AI", "Base", "Chat", "Function", "Human", "System", "Tool")
    for chunk in ("", "Chunk")
}

_new = object.__new__
_UNSET = Mark.UNSET

FILLED_HOLDERS = 4
"""`build_parts` gives the message's empty containers, then this many more, the message first."""

_Plan = tuple[set[str], list[str], list[str]]
"""For messages stored with the same keys: their fields_set, and the empty dicts and lists."""


def is_message_class(cls: type) -> bool:
    module = sys.modules.get(f"{PACKAGE}.{_MODULES.get(cls.__name__)}")
    return getattr(module, cls.__name__, None) is cls


@cache
def message_shape(name: str) -> "MessageShape":
    """Raises KeyError for a name outside the table, and ImportError without the package."""
    return MessageShape(getattr(import_module(f"{PACKAGE}.{_MODULES[name]}"), name))


class MessageShape(ModelShape):
    def __init__(self, cls: Any) -> None:
        super().__init__(cls, TypeTag.MESSAGE)
        fields = cls.model_fields
        self.constants = {n: f.default for n, f in fields.items() if type(f.default) in ATOMS}
        self.blanks = {
            n: f.default_factory for n, f in fields.items() if f.default_factory in (list, dict)
        }
        self.template = {name: self.constants.get(name) for name in fields}
        self.needed = frozenset(fields.keys() - self.constants.keys() - self.blanks.keys())
        self.ordinary = cls.model_config.get("extra") == "allow" and not self.private
        self._plan = lru_cache(maxsize=64)(self._make_plan)
        self._setters = tuple(
            next(vars(base)[slot] for base in cls.__mro__ if slot in vars(base)).__set__
            for slot in ("__dict__", FIELDS_SET, EXTRA, PRIVATE)
        )

    def split(self, obj: Any) -> Cell:
        cell, record, given = self.read(obj)
        for name, constant in self.constants.items():
            if name not in given and name in record:
                value = record[name]
                if type(value) is type(constant) and value == constant:
                    del record[name]
        blanks = []
        for name, factory in self.blanks.items():
            if name not in given and type(record.get(name)) is factory and not record[name]:
                blanks.append(record.pop(name))
        cell.holders = (*blanks, *cell.holders)
        cell.weight += len(blanks)
        return self.finish(cell, record, given)

    def build_parts(self, stored: dict[str, Any]) -> list[Any] | None:
        """A new message among its own containers, as a cell holds them. None for an unusual one."""
        unset = stored.get(_UNSET)
        plan = self._plan(unset, *stored)
        if plan is None:
            return None
        given, state = plan[0].copy(), self.template | stored
        if unset is not None:
            del state[_UNSET]
        extra: dict[str, Any] = {}
        holders: list[Any] = [extra]
        blank: Any
        for name in plan[1]:
            state[name] = blank = {}
            holders.append(blank)
        for name in plan[2]:
            state[name] = blank = []
            holders.append(blank)
        obj = _new(self.cls)
        set_state, set_given, set_extra, set_private = self._setters
        set_state(obj, state)
        set_given(obj, given)
        set_extra(obj, extra)
        set_private(obj, None)
        holders += (obj, state, given, FENCE)
        return holders

    def _make_plan(self, unset: str | None, *keys: str) -> _Plan | None:
        names = set(keys) if unset is None else set(keys) - {Mark.UNSET}
        if not (self.ordinary and self.needed <= names <= self.template.keys()):
            return None
        dicts, lists = (
            [name for name, factory in self.blanks.items() if factory is kind and name not in names]
            for kind in (dict, list)
        )
        return names.difference((unset or "").split("\n")), dicts, lists
