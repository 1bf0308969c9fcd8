"""Reading state keys and their channels out of a schema's annotations."""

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
from forkpoint.engine.blueprint import Blueprint, View
from forkpoint.engine.channels import ROOT, Channel, Managed, publish
from forkpoint.errors import ForkpointWarning
from forkpoint.graph.message import _identified, add_messages
from forkpoint.managed import IsLastStep, RemainingSteps

_CONCRETE: dict[Any, type] = {
    abc.Sequence: list,
    abc.MutableSequence: list,
    abc.Set: set,
    abc.MutableSet: set,
    abc.Mapping: dict,
    abc.MutableMapping: dict,
}
_LIBRARY_MODULES = ("forkpoint.channels", "langgraph.channels", "langgraph.managed")
_LANGGRAPH_MANAGED: dict[str | None, Any] = {
    "IsLastStepManager": IsLastStep,
    "RemainingStepsManager": RemainingSteps,
}
_ROLES = ("user", "human", "assistant", "ai", "system", "developer", "tool", "function")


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
        if computed := next(filter(None, map(_managed, _marks(annotation))), None):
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


def _managed(mark: Any) -> Managed | None:
    if theirs := _LANGGRAPH_MANAGED.get(_library_class(mark)):
        return _managed(get_args(theirs)[1])
    return mark if isinstance(mark, Managed) else None


def _pydantic_fields(kind: Any) -> dict[str, Any]:
    """The fields of a Pydantic model or a Pydantic dataclass."""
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
    if not marks:
        return Channel()
    value_type = get_args(_unwrapped(annotation))[0]
    for mark in marks:
        if name := _library_class(mark):
            return _translated(who, name, mark, value_type)
    return _reduced(who, marks[-1], value_type) if callable(marks[-1]) else Channel()


def _class_of(mark: Any) -> type:
    kind = get_origin(mark) or mark
    return kind if isinstance(kind, type) else type(kind)


def _library_class(mark: Any) -> str | None:
    """The name of a mark's class, if that is a channel or a managed value: ours or LangGraph's."""
    kind = _class_of(mark)
    if kind.__module__.startswith(_LIBRARY_MODULES):
        return kind.__name__
    is_subclass = any(base.__module__.startswith(_LIBRARY_MODULES) for base in kind.__mro__)
    return f"{kind.__module__}.{kind.__name__}" if is_subclass else None


def _translated(who: str, name: str, mark: Any, value_type: Any) -> Channel:
    """Both libraries' classes have the same attributes. A bare class has the default settings."""
    settings = None if isinstance(get_origin(mark) or mark, type) else mark
    takes_last = not getattr(settings, "guard", True)
    match name:
        case "LastValue":
            return Channel()
        case "AnyValue":
            return Channel(takes_last=True, is_ephemeral=True)
        case "EphemeralValue":
            return Channel(takes_last=takes_last, is_ephemeral=True)
        case "UntrackedValue":
            return Channel(takes_last=takes_last, is_untracked=True)
        case "Topic":
            is_ephemeral = not getattr(settings, "accumulate", False)
            return Channel(publish, is_pure=True, is_batched=True, is_ephemeral=is_ephemeral)
        case "BinaryOperatorAggregate" | "DeltaChannel" if settings is None:
            raise TypeError(f"{who} is annotated with the class {name}. Call it with its reducer.")
        case "BinaryOperatorAggregate":
            return _reduced(who, mark.operator, mark.typ)
        case "DeltaChannel":
            channel = _reduced(who, mark.reducer, value_type)
            return channel._replace(prepare=_with_message_ids, is_pure=False, is_batched=True)
    raise TypeError(
        f"{who} is annotated with {name}, which forkpoint's engine does not have. Use a reducer "
        "function, or one of the classes in forkpoint.channels or forkpoint.managed."
    )


def annotation_of(channel: Channel) -> object:
    """The reverse of `_translated`, without the value's type."""
    from forkpoint import channels

    if channel.reducer is publish:
        return channels.Topic(Any, accumulate=not channel.is_ephemeral)
    if channel.reducer and channel.is_batched:
        return channels.DeltaChannel(channel.reducer)
    if channel.reducer:
        return channels.BinaryOperatorAggregate(Any, channel.reducer)
    if channel.is_untracked:
        return channels.UntrackedValue(Any, guard=not channel.takes_last)
    if channel.is_ephemeral:
        return channels.EphemeralValue(Any, guard=not channel.takes_last)
    return channels.LastValue(Any)


def _with_message_ids(update: Any) -> Any:
    """A DeltaChannel's reducer counts on the engine to give messages their ids."""
    messages = sys.modules.get("langchain_core.messages")

    def identified(item: Any) -> Any:
        is_message = messages and isinstance(item, messages.BaseMessage)
        is_dict = messages and type(item) is dict and item.get("role") in _ROLES
        return _identified(item) if is_message or is_dict else item

    return list(map(identified, update)) if type(update) is list else identified(update)


def _reduced(who: str, reducer: Any, value_type: Any) -> Channel:
    try:
        signature_of(reducer).bind(None, None)
    except TypeError:
        raise ValueError(
            f"{who} has a reducer that does not take two arguments, (current, update)."
        ) from None
    except ValueError:
        pass  # A built-in such as max has no signature.
    value_type = _unwrapped(value_type)
    value_type = get_origin(value_type) or value_type
    initial = _CONCRETE.get(value_type, value_type)
    prepare = _identified if reducer is add_messages else None
    is_pure = getattr(reducer, "func", reducer) in (add_messages, operator.add, operator.or_)
    try:
        initial()
    except Exception:
        return Channel(reducer, None, prepare, is_pure)  # The first write becomes the value.
    return Channel(reducer, initial, prepare, is_pure)


def shared_channel(key: str, known: Channel | None, channel: Channel) -> Channel:
    """The channel of a key that two schemas have. A plain annotation gives way to any other."""
    if known is None or known == Channel():
        return channel
    if channel == Channel():
        return known
    unreduced = dict.fromkeys(["reducer", "initial", "prepare", "is_pure"])
    if known._replace(**unreduced) != channel._replace(**unreduced):  # type: ignore[arg-type]
        raise ValueError(f"State key {key!r} has different channels in two schemas.")
    # Two lambdas cannot be compared, so the first schema's is trusted.
    names = [getattr(each.reducer, "__name__", None) for each in (known, channel)]
    if known.reducer != channel.reducer and "<lambda>" not in names:
        raise ValueError(f"State key {key!r} has different reducers in two schemas.")
    return known


def warn_if_stored(blueprint: Blueprint) -> None:
    """A subgraph's result is written to its parent's keys, which the parent's schema governs."""
    for name, keys in blueprint.untracked_inside.items():
        for key in sorted((keys & blueprint.channels.keys()) - blueprint.untracked_keys):
            warnings.warn(
                f"State key {key!r} is an UntrackedValue in subgraph {name!r} but not in its "
                "parent, which will store it. Annotate it in the parent's schema too.",
                ForkpointWarning,
                stacklevel=3,
            )
