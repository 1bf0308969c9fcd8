"""Which items a filter selects, and which namespaces a listing does."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

from forkpoint.store.base import GetOp, ListNamespacesOp, MatchCondition, Op, PutOp, SearchOp

Test = Callable[[Any], bool]

_ORDERS: dict[str, Callable[[Any, Any], Any]] = {
    "$gt": operator.gt,
    "$gte": operator.ge,
    "$lt": operator.lt,
    "$lte": operator.le,
}
_OPERATORS = ("$eq", "$ne", *_ORDERS)
_OPS = {kind.__name__: kind for kind in (GetOp, PutOp, SearchOp, ListNamespacesOp)}


def own_op(op: Any) -> Op:
    """Our form of an operation, which may be one of LangGraph's."""
    for kind in _OPS.values():
        if all(hasattr(op, field) for field in kind._fields):
            return op if type(op) is kind else kind(*(getattr(op, f) for f in kind._fields))
    raise ValueError(f"A batch takes {', '.join(_OPS)}, and got a {type(op).__name__}.")


def check_filter(filter: Mapping[str, Any] | None) -> None:
    """Refuse a bad filter at once, and not only when an item happens to reach the bad part."""
    if not isinstance(filter, Mapping | None):
        raise ValueError(f"A filter is a dict of fields, and got a {type(filter).__name__}.")
    for field, wanted in (filter or {}).items():
        if field in ("$and", "$or", "$not", *_OPERATORS):
            raise ValueError(f"A filter's keys are fields, and {field!r} is an operator.")
        _check_wanted(wanted)


def _check_wanted(wanted: Any) -> None:
    if _has_operators(wanted):
        if unknown := [name for name in wanted if name not in _OPERATORS]:
            raise ValueError(
                f"Unsupported operator {unknown[0]!r} in a filter. Use {', '.join(_OPERATORS)}."
            )
    elif isinstance(wanted, Mapping | list | tuple):
        for part in wanted.values() if isinstance(wanted, Mapping) else wanted:
            _check_wanted(part)


def matches_filter(value: Mapping[str, Any], filter: Mapping[str, Any] | None) -> bool:
    """Whether a value passes a filter that `check_filter` accepts. A missing field is None."""
    return filter_test(filter or {})(value)


def filter_test(filter: Mapping[str, Any]) -> Test:
    """`matches_filter` as a function, so that a search goes through the filter only once."""
    tests = [(name, _test(wanted)) for name, wanted in filter.items()]

    def passes(value: Any) -> bool:
        for name, test in tests:  # noqa: SIM110  # Twice as quick as all(), for every item.
            if not test(_field(value, name)):
                return False
        return True

    return passes


def _field(value: Any, name: str) -> Any:
    if name in value or not isinstance(name, str):
        return value.get(name)
    for step in name.split("."):
        value = value.get(step) if isinstance(value, Mapping) else None
    return value


def _has_operators(wanted: Any) -> bool:
    return isinstance(wanted, Mapping) and any(str(key).startswith("$") for key in wanted)


def _test(wanted: Any) -> Test:
    if _has_operators(wanted):
        return lambda found: all(_compares(found, *operation) for operation in wanted.items())
    if isinstance(wanted, Mapping):
        passes = filter_test(wanted)
        return lambda found: isinstance(found, Mapping) and passes(found)
    if isinstance(wanted, list | tuple):
        tests = [*map(_test, wanted)]
        return lambda found: (
            isinstance(found, list | tuple)
            and len(found) == len(tests)
            and all(map(operator.call, tests, found))
        )
    return lambda found: _holds(operator.eq, found, wanted)


def _compares(found: Any, name: str, operand: Any) -> bool:
    if name not in _ORDERS:
        return _holds(operator.eq, found, operand) == (name == "$eq")
    if isinstance(found, str) or isinstance(operand, str):
        with suppress(ArithmeticError):  # One of them does not read as a number.
            return bool(_ORDERS[name](Decimal(str(found)), Decimal(str(operand))))
    return _holds(_ORDERS[name], found, operand)


def _holds(comparison: Callable[[Any, Any], Any], found: Any, operand: Any) -> bool:
    try:
        return bool(comparison(found, operand))
    except (TypeError, ValueError, ArithmeticError):  # One odd item must not fail every search.
        return False


def matches_namespace(
    namespace: tuple[str, ...], conditions: Iterable[MatchCondition] | None
) -> bool:
    """Whether a namespace meets all the conditions of a `ListNamespacesOp`."""
    for match_type, path in conditions or ():
        if match_type not in ("prefix", "suffix"):
            raise ValueError(f"A match_type is 'prefix' or 'suffix', and got {match_type!r}.")
        if len(path) > len(namespace):
            return False
        labels = namespace if match_type == "prefix" else namespace[len(namespace) - len(path) :]
        if any(wanted not in ("*", label) for wanted, label in zip(path, labels, strict=False)):
            return False
    return True
