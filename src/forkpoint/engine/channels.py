"""State keys, and how a step's writes change them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from typing import Any, NamedTuple

from forkpoint.errors import InvalidUpdateError
from forkpoint.types import Overwrite

Values = dict[str, Any]
Write = tuple[str, Any]

ROOT = "__root__"
"""The only key of a state that is one bare value."""
OVERWRITE = "__overwrite__"


class Channel(NamedTuple):
    reducer: Callable[[Any, Any], Any] | None = None
    initial: Callable[[], Any] | None = None
    prepare: Callable[[Any], Any] | None = None
    """Applied to a write before it is shown or stored."""


class Managed(NamedTuple):
    """A key that is computed from the number of steps left."""

    compute: Callable[[int], Any]


class WriteFailure(Exception):
    """Tells the step which key refused its writes. The caller sees `error`."""

    def __init__(self, key: str, error: Exception) -> None:
        self.key, self.error = key, error


class _PlainErrors:
    """Outside a step, there is no task to blame: raise the error behind a WriteFailure."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, failure: BaseException | None, traceback: object) -> None:
        if isinstance(failure, WriteFailure):
            raise failure.error from failure.error.__cause__


plain_errors = _PlainErrors()


def initial_values(channels: Mapping[str, Channel]) -> Values:
    return {key: channel.initial() for key, channel in channels.items() if channel.initial}


def is_overwrite(value: Any) -> bool:
    kind = type(value)
    return kind is Overwrite or (kind is dict and len(value) == 1 and OVERWRITE in value)


def overwritten(value: Any) -> Any:
    return value.value if type(value) is Overwrite else value[OVERWRITE]


def apply_writes(
    channels: Mapping[str, Channel], values: Values, writes: Iterable[Write]
) -> Values:
    """The state after one step's writes. `values` and its containers are left as they are."""
    result = values.copy()
    by_key: dict[str, list[Any]] = {}
    for key, value in writes:
        if key in by_key:
            by_key[key].append(value)
        else:
            by_key[key] = [value]
    for key, updates in by_key.items():
        channel = channels.get(key)
        try:
            if channel and channel.reducer:
                result[key] = _reduce(key, channel.reducer, values, updates)
            elif len(updates) == 1:
                result[key] = updates[0].value if type(updates[0]) is Overwrite else updates[0]
            else:
                raise InvalidUpdateError(
                    f"State key {key!r} got {len(updates)} writes in one step but holds one value. "
                    "Give it a reducer, as in Annotated[list, operator.add], or write it from "
                    "one node only."
                )
        except Exception as error:
            raise WriteFailure(key, error) from None
    return result


def _reduce(
    key: str, reducer: Callable[[Any, Any], Any], values: Values, updates: list[Any]
) -> Any:
    if overwrites := list(filter(is_overwrite, updates)):
        if len(overwrites) > 1:
            raise InvalidUpdateError(
                f"State key {key!r} got {len(overwrites)} Overwrite values in one step. "
                "Let only one node overwrite it."
            )
        return overwritten(overwrites[0])
    value, rest = (values[key], updates) if key in values else (updates[0], updates[1:])
    if reducer is operator.add:
        if len(rest) > 2 and {type(value), *map(type, rest)} == {list}:
            return list(chain(value, *rest))  # One by one, a wide fan-in is quadratic.
    elif type(value) in (list, dict, set):
        value = value.copy()  # A reducer may edit it, and a router's trial must leave no trace.
    try:
        for update in rest:
            value = reducer(value, update)
    except Exception as error:
        error.add_note(f"Raised by the reducer of state key {key!r}.")
        raise
    return value


def select(values: Values, keys: str | Iterable[str]) -> Any:
    """One key's value, or a dict of those of `keys` that have a value."""
    if isinstance(keys, str):
        return values.get(keys)
    chosen = {}
    for key in keys:
        if key in values:
            chosen[key] = values[key]
    return chosen
