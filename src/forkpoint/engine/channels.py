"""State keys, and how a step's writes change them."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from copy import copy, deepcopy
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
    is_pure: bool = False
    """Whether the reducer is known to leave its arguments as they are."""
    is_batched: bool = False
    """The reducer takes the list of a step's writes."""
    takes_last: bool = False
    """With no reducer: of several writes in a step the last wins, and they are no conflict."""
    is_ephemeral: bool = False
    """Each step starts it afresh, so it has a value only after a step that wrote it."""
    is_untracked: bool = False
    """It is never stored."""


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


def publish(items: list[Any], updates: list[Any]) -> list[Any]:
    """The batched reducer of a Topic."""
    return list(chain(items, *(new if isinstance(new, list) else [new] for new in updates)))


def apply_writes(
    channels: Mapping[str, Channel],
    values: Values,
    writes: Iterable[Write],
    cleared: Iterable[str] = (),
) -> Values:
    """The state after some writes. A reducer may edit what is inside `values`.

    If the writes are a whole step's, `cleared` are the graph's ephemeral keys.
    """
    result = values.copy()
    for key in cleared:
        result.pop(key, None)
    by_key: dict[str, list[Any]] = {}
    for key, value in writes:
        by_key.setdefault(key, []).append(value)
    for key, updates in by_key.items():
        channel = channels.get(key)
        try:
            if channel and channel.reducer:
                result[key] = _reduce(key, channel, values, updates)
                if channel.reducer is publish and not result[key]:
                    del result[key]
            elif len(updates) == 1 or (channel and channel.takes_last):
                result[key] = updates[-1].value if type(updates[-1]) is Overwrite else updates[-1]
            else:
                raise InvalidUpdateError(
                    f"State key {key!r} got {len(updates)} writes in one step but holds one value. "
                    "Give it a reducer, as in Annotated[list, operator.add], or write it from "
                    "one node only."
                )
        except Exception as error:
            raise WriteFailure(key, error) from None
    return result


def editable_keys(channels: Mapping[str, Channel], writes: Iterable[Write]) -> list[str]:
    """The written keys whose reducer may edit its arguments in place."""
    return [key for key, _ in writes if (c := channels.get(key)) and c.reducer and not c.is_pure]


def try_writes(
    channels: Mapping[str, Channel],
    values: Values,
    writes: list[Write],
    cleared: Iterable[str] = (),
) -> Values:
    """As `apply_writes`, but on copies, for writes that will be applied again later."""
    if keys := set(editable_keys(channels, writes)):
        values = {key: _copied(value) if key in keys else value for key, value in values.items()}
        writes = [(key, _copied(value) if key in keys else value) for key, value in writes]
    return apply_writes(channels, values, writes, cleared)


def _copied(value: Any, depth: int = 8) -> Any:
    try:
        return deepcopy(value)
    except Exception:
        # With no saver, a state may hold a client or a lock. The containers around it are copied.
        if not (depth and isinstance(value, list | dict)):
            return value
        copied = copy(value)
        for at in list(value) if isinstance(value, dict) else range(len(value)):
            copied[at] = _copied(value[at], depth - 1)
        return copied


def _reduce(key: str, channel: Channel, values: Values, updates: list[Any]) -> Any:
    reducer = channel.reducer
    assert reducer is not None
    if overwrites := list(filter(is_overwrite, updates)):
        if len(overwrites) > 1:
            raise InvalidUpdateError(
                f"State key {key!r} got {len(overwrites)} Overwrite values in one step. "
                "Let only one node overwrite it."
            )
        value = overwritten(overwrites[0])
        is_reset = value is None and channel.is_batched
        return channel.initial() if is_reset and channel.initial else value
    if channel.is_batched:
        empty: Any = [] if reducer is publish else None
        value, rest = empty if channel.is_ephemeral else values.get(key, empty), [updates]
    else:
        value, rest = (values[key], updates) if key in values else (updates[0], updates[1:])
    if reducer is operator.add:
        if len(rest) > 2 and {type(value), *map(type, rest)} == {list}:
            return list(chain(value, *rest))  # One by one, a wide fan-in is quadratic.
    elif not channel.is_pure and isinstance(value, list | dict | set | deque):
        value = copy(value)  # A stream's consumer may still hold the old one.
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
