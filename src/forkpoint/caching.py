"""A cached property with no lock."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class cached_property(Generic[T]):  # noqa: N801
    """Before Python 3.12, functools has one lock for all instances, which serialises reads."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        # If two threads race, both get the value that was stored first.
        value: T = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value
