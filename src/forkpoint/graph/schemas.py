"""Reading state keys and their reducers out of a schema's annotations."""

from __future__ import annotations

import operator
import sys
import warnings
from collections import abc
from collections.abc import Callable
from dataclasses import MISSING
from typing import (
    Annotated,
    Any,
    ClassVar,
    NamedTuple,
    NotRequired,
    Required,
    get_args,
    get_origin,
    get_type_hints,
)

from forkpoint.compat import annotations_of, signature_of
from forkpoint.engine.blueprint import View
from forkpoint.engine.channels import ROOT, Channel, Managed
from forkpoint.errors import ForkpointWarning
from forkpoint.graph.message import _identified, add_messages

_CONCRETE: dict[Any, type] = {
    abc.Sequence: list,
    abc.MutableSequence: list,
    abc.Set: set,
    abc.MutableSet: set,
    abc.Mapping: dict,
    abc.MutableMapping: dict,
}


class Schema(NamedTuple):
    source: Any
    channels: dict[str, Channel]
    view: View


def has_keys(annotation: Any) -> bool:
    """Whether this is a class with annotated fields, and not the type of one bare value."""
    kind = get_origin(annotation) or annotation
    if kind is Annotated or not isinstance(kind, type):
        return False
    return hasattr(kind, "__total__") or any(map(annotations_of, kind.__mro__))


def read_schema(source: Any) -> Schema:
    if not has_keys(source):
        if not (isinstance(source, type) or get_origin(source) or source is Any):
            raise TypeError(
                f"A state schema is a TypedDict, a dataclass, a Pydantic model or a type, not an "
                f"instance of {type(source).__name__}."
            )
        return Schema(source, {ROOT: _channel("the state", source)}, View(ROOT))
    kind = get_origin(source) or source
    channels, managed = {}, []
    for key, annotation in _annotations(kind).items():
        marks = _marks(annotation)
        if computed := next((mark for mark in marks if isinstance(mark, Managed)), None):
            managed.append((key, computed))
        else:
            channels[key] = _channel(f"State key {key!r}", annotation)
            if channels[key].reducer and _has_ignored_default(kind, key, channels[key]):
                warnings.warn(
                    f"State key {key!r} of {kind.__name__} has a reducer, which does not start "
                    "from the field's default, so that default is ignored. Pass the starting "
                    "value in a thread's first input, and remove the default or make it empty.",
                    ForkpointWarning,
                    stacklevel=4,
                )
    build = None if issubclass(kind, dict) else _builder(kind)
    return Schema(source, channels, View(tuple(channels), tuple(managed), build))


def _pydantic_fields(kind: Any) -> dict[str, Any]:
    """Those of a Pydantic model or a Pydantic dataclass."""
    return getattr(kind, "model_fields", None) or getattr(kind, "__pydantic_fields__", {})


def _has_ignored_default(kind: type, key: str, channel: Channel) -> bool:
    if field := _pydantic_fields(kind).get(key):
        default = MISSING if field.is_required() else field.default
    elif field := getattr(kind, "__dataclass_fields__", {}).get(key):
        default = field.default
    else:
        return False
    try:
        if field.default_factory not in (None, MISSING):
            default = field.default_factory()
        if default is MISSING or default is None:
            return False
        if channel.initial is None:  # The first write becomes the value, as if added to nothing.
            return bool(default)
        empty = channel.initial()
        return bool(default != empty and (default or empty))  # () is as empty as [].
    except Exception:
        return True  # A factory that needs the other fields, or a value that cannot be compared.


def input_aliases(source: Any) -> list[tuple[str, list[str | int]]]:
    """Each field's name with each path that Pydantic would also take its value from."""
    return [
        (name, [choice] if isinstance(choice, str) else choice.path)
        for name, field in _pydantic_fields(get_origin(source) or source).items()
        if (alias := field.validation_alias or field.alias)
        for choice in getattr(alias, "choices", [alias])
    ]


def _annotations(kind: type) -> dict[str, Any]:
    fields = getattr(kind, "model_fields", None)
    if fields is not None:
        return {
            key: Annotated[(field.annotation, *field.metadata)]
            if field.metadata
            else field.annotation
            for key, field in fields.items()
        }
    try:
        hints = get_type_hints(kind, include_extras=True)
    except NameError as error:
        raise NameError(
            f"The annotations of {kind.__name__} cannot be read ({error}), so its reducers are "
            "unknown. Define that name at module level, outside `if TYPE_CHECKING`."
        ) from error
    return {
        key: hint
        for key, hint in hints.items()
        if key != "__slots__" and ClassVar not in (hint, get_origin(hint))
    }


def _builder(kind: Any) -> Callable[..., Any]:
    if input_aliases(kind):
        if hasattr(kind, "model_validate"):
            return lambda **values: kind.model_validate(values, by_name=True)
        adapter = sys.modules["pydantic"].TypeAdapter(kind)
        return lambda **values: adapter.validate_python(values, by_name=True)
    late = [name for name, f in getattr(kind, "__dataclass_fields__", {}).items() if not f.init]
    if not late:
        return kind  # type: ignore[no-any-return]

    def build(**values: Any) -> Any:
        state = kind(**{key: value for key, value in values.items() if key not in late})
        for key in values.keys() & late:
            object.__setattr__(state, key, values[key])
        return state

    return build


def _unwrapped(annotation: Any) -> Any:
    read_only = getattr(sys.modules.get("typing_extensions"), "ReadOnly", Required)
    while get_origin(annotation) in (Required, NotRequired, read_only):
        annotation = get_args(annotation)[0]
    if type(annotation).__name__ == "TypeAliasType":
        return _unwrapped(annotation.__value__)
    return annotation


def _marks(annotation: Any) -> tuple[Any, ...]:
    annotation = _unwrapped(annotation)
    return get_args(annotation)[1:] if get_origin(annotation) is Annotated else ()


def _channel(who: str, annotation: Any) -> Channel:
    marks = _marks(annotation)
    if any(
        type(mark).__module__.startswith("langgraph.") or _is_foreign_class(mark) for mark in marks
    ):
        raise TypeError(
            f"{who} is annotated with one of LangGraph's channel classes or managed values. "
            "Channel classes are not supported: use a reducer function, whose changes are stored "
            "as deltas anyway. Import managed values from forkpoint.managed."
        )
    reducer = marks[-1] if marks else None
    if not callable(reducer):
        return Channel()
    try:
        signature_of(reducer).bind(None, None)
    except TypeError:
        raise ValueError(
            f"{who} has a reducer that does not take two arguments, (current, update)."
        ) from None
    except ValueError:
        pass  # A built-in such as max has no signature.
    value_type = _unwrapped(get_args(_unwrapped(annotation))[0])
    value_type = get_origin(value_type) or value_type
    initial = _CONCRETE.get(value_type, value_type)
    prepare = _identified if reducer is add_messages else None
    is_pure = getattr(reducer, "func", reducer) in (add_messages, operator.add, operator.or_)
    try:
        initial()
    except Exception:
        return Channel(reducer, None, prepare, is_pure)  # The first write becomes the value.
    return Channel(reducer, initial, prepare, is_pure)


def _is_foreign_class(mark: Any) -> bool:
    return isinstance(mark, type) and mark.__module__.startswith("langgraph.")
