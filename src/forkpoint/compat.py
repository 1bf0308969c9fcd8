"""What differs between the supported versions of Python."""

import inspect
import sys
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


# From Python 3.14, reading an annotation evaluates it, and by default a missing name raises.
if sys.version_info >= (3, 14):
    from annotationlib import Format, get_annotations

    def signature_of(function: Any) -> inspect.Signature:
        return inspect.signature(function, annotation_format=Format.FORWARDREF)

    def annotations_of(owner: Any) -> dict[str, Any]:
        return get_annotations(owner, format=Format.FORWARDREF) if callable(owner) else {}

else:

    def signature_of(function: Any) -> inspect.Signature:
        return inspect.signature(function)

    def annotations_of(owner: Any) -> dict[str, Any]:
        return inspect.get_annotations(owner) if callable(owner) else {}
