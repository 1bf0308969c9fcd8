"""Annotations that say how a state key takes its writes, as in `Annotated[str, EphemeralValue]`.

Give the class, or an instance to change its settings. They only describe a key, and hold no value.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic, TypeVar

__all__ = [
    "AnyValue",
    "BinaryOperatorAggregate",
    "DeltaChannel",
    "EphemeralValue",
    "LastValue",
    "Topic",
    "UntrackedValue",
]

Value = TypeVar("Value")


@dataclass(eq=False)
class LastValue(Generic[Value]):
    """A write replaces the value, and two in one step are an error. A plain key is the same.

    Args:
        typ: The value's type.
        key: Accepted for compatibility, and unused.
    """

    typ: Any
    key: str = ""


@dataclass(eq=False)
class AnyValue(Generic[Value]):
    """Holds the last of a step's writes, and is cleared by a step that has none.

    Args:
        typ: The value's type.
        key: Accepted for compatibility, and unused.
    """

    typ: Any
    key: str = ""


@dataclass(eq=False)
class EphemeralValue(Generic[Value]):
    """Holds a write for the next step only.

    Args:
        typ: The value's type.
        guard: Whether two writes in one step are an error. If not, the last one wins.
    """

    typ: Any
    guard: bool = True


@dataclass(eq=False)
class UntrackedValue(Generic[Value]):
    """Holds a value, such as a client or a DataFrame, for the rest of the run and never stores it.

    A run that resumes, continues or replays a thread starts without it.

    Args:
        typ: The value's type.
        guard: Whether two writes in one step are an error. If not, the last one wins.
    """

    typ: Any
    guard: bool = True


@dataclass(eq=False)
class Topic(Generic[Value]):
    """Collects writes in a list. Each is an item or a list of items; with none, the key is absent.

    Args:
        typ: The type of an item.
        accumulate: Keep the items of earlier steps too, and not only those of the last one.
    """

    typ: Any
    accumulate: bool = False


@dataclass(eq=False)
class BinaryOperatorAggregate(Generic[Value]):
    """Combines writes with a reducer. `Annotated[typ, operator]` is the same.

    Args:
        typ: The value's type. Called with no arguments, it gives the starting value.
        operator: The reducer, `(current, update) -> new`.
    """

    typ: Any
    operator: Callable[[Any, Any], Any]


@dataclass(eq=False)
class DeltaChannel(Generic[Value]):
    """Combines writes with a reducer that takes all those of a step at once.

    Args:
        reducer: `(current, updates) -> new`.
        typ: Unused: the annotated type gives the starting value.
        snapshot_frequency: Unused, since every key is stored as its changes anyway.
    """

    reducer: Callable[[Any, Sequence[Any]], Any]
    typ: Any = None
    _: KW_ONLY
    snapshot_frequency: int = 100

    def __post_init__(self) -> None:
        if self.snapshot_frequency <= 0:
            raise ValueError(f"snapshot_frequency must be positive, not {self.snapshot_frequency}.")
