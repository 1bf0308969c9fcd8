"""Checks decoded records against the annotations of the named tuples that they become.

A checksum shows only that bytes are as they were written, and an imported file can be written
by anyone. `Annotated[T, test]` adds a test of the whole field.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

Test = Callable[[Any], bool]
_Options = dict[type, Test | None]
"""The types that msgpack may give for a field, each with the further test that it needs."""

_ANYTHING: _Options = dict.fromkeys((type(None), bool, int, float, str, bytes, list, dict))


def _check_for(hint: Any) -> Test:
    """Whether decoded data is what the annotation describes."""
    options = _options(hint)
    if _is_record(hint):
        return _record_test(hint)

    def test(value: Any) -> bool:
        further = options.get(type(value), _never)
        return further is None or further(value)

    return test


check_for: Callable[[Any], Test] = cache(_check_for)


def _never(value: Any) -> bool:
    return False


def _is_record(hint: Any) -> bool:
    return isinstance(hint, type) and hasattr(hint, "_field_defaults")


def _options(hint: Any) -> _Options:
    origin, arguments = get_origin(hint), get_args(hint)
    if hint is Any:
        return _ANYTHING
    if origin in (Union, UnionType):
        return {kind: test for each in arguments for kind, test in _options(each).items()}
    if origin is Annotated:
        return dict.fromkeys(_options(arguments[0]), arguments[1])
    if origin is Literal:
        return {type(arguments[0]): frozenset(arguments).__contains__}
    if origin in (list, Sequence):
        return {list: _list_test(arguments[0])}
    if origin in (dict, Mapping):
        key, value = map(check_for, arguments)
        return {dict: lambda pairs: all(map(key, pairs)) and all(map(value, pairs.values()))}
    if _is_record(hint):
        return {list: _record_test(hint)}
    return {bool: None, int: None} if hint in (bool, int) else {hint: None}


def _list_test(item: Any) -> Test:
    options = _options(item)

    def test(items: list[Any]) -> bool:
        for each in items:
            further = options.get(type(each), _never)
            if further is not None and not further(each):
                return False
        return True

    return test


@cache
def _record_test(record: Any) -> Test:
    fields = [_options(hint) for hint in get_type_hints(record, include_extras=True).values()]
    required = len(fields) - len(record._field_defaults)

    # A history repeats a few patterns of types, so most fields cost only this one look-up.
    @lru_cache(maxsize=256)
    def further_tests(kinds: tuple[type, ...]) -> list[tuple[int, Test]]:
        tests = [options.get(kind, _never) for options, kind in zip(fields, kinds, strict=False)]
        return [(at, test) for at, test in enumerate(tests) if test is not None]

    def test(values: Any) -> bool:
        if type(values) is not list or not required <= len(values) <= len(fields):
            return False
        for at, further in further_tests(tuple(map(type, values))):  # noqa: SIM110 - it is faster
            if not further(values[at]):
                return False
        return True

    return test
