"""The classes that users registered with `register_type`."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from forkpoint.codec.class_names import natural_name
from forkpoint.codec.image import ATOMS
from forkpoint.codec.tracked_object import Cell

T = TypeVar("T")
Upgrade = Callable[[dict[str, Any]], dict[str, Any]]


class Registration(NamedTuple):
    name: str
    encode: Callable[[Any], Any] | None = None
    decode: Callable[[Any], Any] | None = None
    upgrade: Upgrade | None = None


registrations: dict[type, Registration] = {}
_by_name: dict[str, type] = {}

splitters: dict[type, Callable[[Any], Cell]] = {}
"""How each class met so far is taken apart. It is kept here because registering outdates it."""


def register_type(
    cls: type[T],
    *,
    encode: Callable[[T], Any] | None = None,
    decode: Callable[[Any], T] | None = None,
    name: str | None = None,
    upgrade: Upgrade | None = None,
) -> type[T]:
    """Say how to store instances of exactly this class. Returns the class.

    With no options, an ordinary Python class is stored by its instance attributes. A later call
    for the same class adds to an earlier one.

    Args:
        cls: The class. Its subclasses are not affected.
        encode: Turns an instance into any value that can be stored. It runs at every step, to
            notice in-place edits, and must give the same result for an unchanged instance.
        decode: Turns what `encode` returned back into an instance.
        name: The name to store the class under, such as the "module:Class" that it had before
            it moved. Its own name and earlier registered names are still read.
        upgrade: Takes the stored fields and returns those that the class has now. It is called
            when the two sets of names differ.
    """
    if not isinstance(cls, type):
        raise TypeError(f"register_type() takes a class, not a {type(cls).__name__}.")
    if cls in ATOMS or cls is list or cls is dict:
        raise ValueError(f"How a {cls.__name__} is stored cannot be changed. Use a subclass.")
    if (encode is None) != (decode is None):
        raise TypeError(f"register_type({cls.__name__}) needs both encode and decode, or neither.")
    if name is not None and not (isinstance(name, str) and name):
        raise ValueError(f"register_type({cls.__name__}) needs a non-empty string as its name.")
    own = natural_name(cls)
    holder = _by_name.get(_spelling(name or own), cls)
    if name is not None and natural_name(holder) != own:
        raise ValueError(
            f"The name {name!r} is already registered for {natural_name(holder)}. "
            f"Choose another for {own}."
        )
    before = registrations.get(cls, Registration(own))
    registrations[cls] = Registration(
        name or before.name,
        encode or before.encode,
        decode or before.decode,
        upgrade or before.upgrade,
    )
    _by_name[_spelling(own)] = _by_name[_spelling(name or own)] = cls
    splitters.pop(cls, None)
    return cls


def _spelling(name: str) -> str:
    return name.replace(":", ".")  # Users write a former name either way.


def registered_class(name: str) -> type | None:
    return _by_name.get(_spelling(name))


def stored_name(cls: type) -> str:
    return registrations[cls].name if cls in registrations else natural_name(cls)
