"""The standard containers other than lists and str-keyed dicts."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

from forkpoint.codec.format import TypeTag
from forkpoint.codec.image import Tag, tag_of
from forkpoint.codec.tracked_object import FENCE, CannotEncode, Cell

_FACTORIES: dict[str, Any] = {
    factory.__name__: factory
    for factory in (
        *(list, dict, set, frozenset, tuple, int, float, complex, bool, str, bytes, bytearray),
        *(Counter, OrderedDict, defaultdict, deque),
    )
} | {"": None}

_TUPLE = tag_of(TypeTag.TUPLE)


def _split_tuple(value: tuple[Any, ...]) -> Cell:
    cell = Cell(value)
    cell.tag, cell.parts = _TUPLE, value
    return cell


def _split_set(value: set[Any] | frozenset[Any]) -> Cell:
    cell = Cell(value)
    if type(value) is set:
        cell.hold((value, FENCE))
    cell.tag = tag_of(TypeTag.SET if type(value) is set else TypeTag.FROZENSET)
    cell.parts, cell.unordered = tuple(value), True
    return cell


def _split_deque(value: deque[Any]) -> Cell:
    cell = Cell(value)
    cell.hold((value, FENCE))
    cell.tag = tag_of(TypeTag.DEQUE, "" if value.maxlen is None else str(value.maxlen))
    cell.parts = tuple(value)
    return cell


def split_mapping(value: dict[Any, Any], kind: int = TypeTag.DICT, name: str = "") -> Cell:
    cell = Cell(value)
    cell.hold((value, FENCE), (value,))
    pairs = list(value.items()) if kind == TypeTag.ORDERED_DICT else dict.copy(value).items()
    cell.tag, cell.parts = tag_of(kind, name), tuple(chain.from_iterable(pairs))
    return cell


def _split_default_dict(value: defaultdict[Any, Any]) -> Cell:
    for name, factory in _FACTORIES.items():
        if factory is value.default_factory:
            return split_mapping(value, TypeTag.DEFAULT_DICT, name)
    raise CannotEncode(
        "is a defaultdict whose factory is code, which is never stored. "
        "Use a built-in type such as list, dict, set or int as the factory, or a plain dict."
    )


SPLITTERS: dict[type, Callable[[Any], Cell]] = {
    tuple: _split_tuple,
    set: _split_set,
    frozenset: _split_set,
    deque: _split_deque,
    OrderedDict: lambda value: split_mapping(value, TypeTag.ORDERED_DICT),
    Counter: lambda value: split_mapping(value, TypeTag.COUNTER),
    defaultdict: _split_default_dict,
}


def _pairs(items: list[Any]) -> Iterable[tuple[Any, Any]]:
    return zip(items[::2], items[1::2], strict=True)


BUILDERS: dict[int, Callable[[Tag, list[Any]], Any]] = {
    TypeTag.TUPLE: lambda tag, items: tuple(items),
    TypeTag.SET: lambda tag, items: set(items),
    TypeTag.FROZENSET: lambda tag, items: frozenset(items),
    TypeTag.DEQUE: lambda tag, items: deque(items, int(tag.data) if tag.data else None),
    TypeTag.DICT: lambda tag, items: dict(_pairs(items)),
    TypeTag.ORDERED_DICT: lambda tag, items: OrderedDict(_pairs(items)),
    TypeTag.COUNTER: lambda tag, items: Counter(dict(_pairs(items))),
    TypeTag.DEFAULT_DICT: lambda tag, items: defaultdict(
        _FACTORIES[tag.data.decode()], _pairs(items)
    ),
}
