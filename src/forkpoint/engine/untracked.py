"""Keeping the values of `UntrackedValue` keys out of the task inputs that are stored.

A Send's argument is often the state, or holds it. So an untracked value is left out wherever it
stands under its own key. Under another key it is a copy that the program chose to make.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import MISSING
from itertools import chain
from typing import Any

from forkpoint.codec import ATOMS
from forkpoint.engine.blueprint import Blueprint, PendingTask, has_stored_argument
from forkpoint.engine.channels import Values, Write
from forkpoint.storage.records import TaskKind

Path = tuple[Any, ...]
Removed = list[tuple[Path, Any]]

_MOST_DEPTH = 4
_SHARED_TYPES = (type(None), bool, int)
"""Python shares equal values of these, so identity does not tell where one came from."""


class Untracked:
    """The untracked keys of one graph in a run."""

    def __init__(self, blueprint: Blueprint, inherited: Iterable[str] = ()) -> None:
        self._blueprint = blueprint
        self.keys = blueprint.untracked_keys.union(inherited)

    @classmethod
    def of(cls, blueprint: Blueprint, inherited: Collection[str] = ()) -> Untracked | None:
        """None if there are none. A subgraph has `inherited` those that its caller hands it."""
        is_needed = inherited or blueprint.untracked_keys or blueprint.untracked_inside
        return cls(blueprint, inherited) if is_needed else None

    def stored(self, writes: Iterable[Write]) -> list[Write]:
        return [write for write in writes if write[0] not in self.keys]

    def live(self, *sources: Iterable[Write]) -> list[Write]:
        return [write for write in chain(*sources) if write[0] in self.keys]

    def passed_in(self, given: Any, values: Values) -> list[str]:
        """The keys under which a subgraph's input holds untracked values of this graph."""
        found = self._find(given, self.live(values.items()), (), 0, ())
        return [path[0] for path, _ in found]

    def _split(self, value: Any, live: list[Write], keys: Collection[str]) -> tuple[Any, Removed]:
        """A copy of `value` without the `live` values or `keys` of its own, and what it lacks."""
        removed = list(self._find(value, live, keys, _MOST_DEPTH if live else 0, ()))
        return removed_from(value, removed), removed

    def without(self, value: Any, values: Values) -> Any:
        """`value` without the untracked values of this state."""
        return self._split(value, self.live(values.items()), ())[0]

    def split_tasks(
        self, tasks: Sequence[PendingTask], live: list[Write]
    ) -> tuple[list[PendingTask], dict[int, Removed]]:
        """The tasks as they are stored, and by index what their arguments then lack."""
        stored, removed = list(tasks), {}
        for index, task in enumerate(tasks):
            if task.kind not in TaskKind.WITH_ARGUMENT or task.kind == TaskKind.HELD:
                continue
            if has_stored_argument(task):
                keys = self.keys.union(self._blueprint.untracked_inside.get(task.node, ()))
                argument, removed[index] = self._split(task.argument, live, keys)
            else:
                argument = self.stored(task.argument)
            stored[index] = task._replace(argument=argument)
        return stored, removed

    def stored_routes(self, routes: list[PendingTask], *live: Iterable[Write]) -> list[PendingTask]:
        return self.split_tasks(routes, self.live(*live))[0]

    def explain(self, error: Exception) -> None:
        """Add a note to an error that comes from reading an untracked key with no value."""
        key = error.args[0] if isinstance(error, KeyError) and error.args else None
        if isinstance(key, str) and key in self.keys:
            error.add_note(
                f"{key!r} is an UntrackedValue, so a run that resumes or replays starts without "
                "it. Make it again in the node, pass it with Command(update=...), or keep it in "
                "the run's context."
            )

    def _find(
        self, value: Any, live: list[Write], keys: Collection[str], depth: int, path: Path
    ) -> Iterator[tuple[Path, Any]]:
        parts = _parts(value)
        for name, part in enumerate(parts) if isinstance(parts, list | tuple) else parts.items():
            is_live = any(part is known and name == key for key, known in live)
            if is_live and type(part) in _SHARED_TYPES:
                is_live = all(key in self._blueprint.channels for key in parts)
            if is_live or name in keys:
                yield (*path, name), part
            elif depth and type(part) not in ATOMS:
                yield from self._find(part, live, (), depth - 1, (*path, name))


def removed_from(value: Any, removed: Removed) -> Any:
    for path, _ in removed:
        value = _with(value, path, MISSING)
    return value


def rejoined(value: Any, removed: Removed) -> Any:
    for path, part in removed:
        value = _with(value, path, part)
    return value


def _fields(value: Any) -> dict[str, Any]:
    kind = type(value)
    return getattr(kind, "model_fields", None) or getattr(kind, "__dataclass_fields__", {})


def _parts(value: Any) -> Any:
    if isinstance(value, dict) or type(value) in (list, tuple):
        return value
    return {name: getattr(value, name) for name in _fields(value) if hasattr(value, name)}


def _with(holder: Any, path: Path, part: Any) -> Any:
    """A copy with `part` at the path. MISSING removes a key, and resets an object's field."""
    name = path[0]
    if path[1:]:
        part = _with(_parts(holder)[name], path[1:], part)
    if type(holder) is tuple:
        return (*holder[:name], part, *holder[name + 1 :])
    holder = copy(holder)
    if not isinstance(holder, dict | list):
        if part is MISSING:
            default = _fields(holder)[name].default
            part = default if type(default) in ATOMS else None
        object.__setattr__(holder, name, part)
    elif part is MISSING:
        del holder[name]
    else:
        holder[name] = part
    return holder
