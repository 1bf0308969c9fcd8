"""Keeping a node's error, so that its handler gets the same class after a pause or a crash."""

from __future__ import annotations

import sys
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from forkpoint.codec import Image, freeze
from forkpoint.engine.loop.lease import describe
from forkpoint.errors import UnstorableValueError


def freeze_error(error: BaseException) -> Image:
    """Exact if it can be. Otherwise the class is kept, with the parts that can be stored."""
    with suppress(UnstorableValueError):
        return freeze(error, "the error")
    pydantic = sys.modules.get("pydantic_core")
    if pydantic and isinstance(error, pydantic.ValidationError):  # Its data is all in Rust.
        problems = [(e["type"], e["msg"], e["loc"], _storable(e["input"])) for e in error.errors()]
        return freeze((error.title, problems), "the error")
    for kind in type(error).__mro__:
        with suppress(TypeError):  # A compiled class cannot be made or stored; a base of it can.
            like = kind.__new__(kind)  # type: ignore[call-overload]
            like.args = tuple(_storable(argument) for argument in error.args)
            like.args = like.args or (describe(error, str),)
            vars(like).update({name: _storable(value) for name, value in vars(error).items()})
            if isinstance(error, OSError):
                like.errno, like.strerror = error.errno, error.strerror
            return freeze(like, "the error")
    raise AssertionError("Exception itself can always be stored.")


def rebuilt_error(stored: Any) -> BaseException:
    """The error, from the value of what `freeze_error` returned."""
    if isinstance(stored, BaseException):
        return stored
    from pydantic import ValidationError
    from pydantic_core import PydanticCustomError

    title, problems = stored
    details: Any = [
        {"type": PydanticCustomError(kind, message), "loc": where, "input": given}
        for kind, message, where, given in problems
    ]
    return ValidationError.from_exception_data(title, details)


def _storable(value: Any) -> Any:
    """Of a response or a client, only numbers such as `status_code` stay: text may be a secret."""
    try:
        freeze(value, "")
    except UnstorableValueError:
        fields = getattr(value, "__dict__", {}).items()
        return SimpleNamespace(**{k: v for k, v in fields if type(v) in (int, float, bool)})
    return value
