"""Which of a tool's exceptions go back to the model, and in what words."""

import inspect
from collections.abc import Callable
from types import SimpleNamespace, UnionType
from typing import Any, NamedTuple, Union, get_args, get_origin, get_type_hints

from langchain_core.tools import ToolException

from forkpoint.graph.annotations import annotations_of, signature_of

ErrorSetting = bool | str | Callable[..., str] | type[Exception] | tuple[type[Exception], ...]


class ToolArgumentsError(ToolException):
    """A model called a tool with arguments that do not fit its schema."""


class ErrorPolicy(NamedTuple):
    handled: tuple[type[Exception], ...]
    describe: Callable[[Exception], str]


def report_bad_arguments(error: ToolArgumentsError) -> str:
    """The default: a model can correct its own arguments, but not a fault in the tool."""
    return _describe(error)


def policy_for(setting: ErrorSetting) -> ErrorPolicy:
    if not setting:
        return ErrorPolicy((), _describe)
    if setting is True:
        return ErrorPolicy((Exception,), _describe)
    if isinstance(setting, str):
        return ErrorPolicy((Exception,), lambda _: setting)
    if isinstance(setting, tuple):
        return ErrorPolicy(_exception_classes(setting), _describe)
    if isinstance(setting, type):
        return ErrorPolicy(_exception_classes((setting,)), _describe)
    if callable(setting):
        return ErrorPolicy(_accepted_by(setting), setting)
    raise ValueError(
        f"handle_tool_errors cannot be a {type(setting).__name__}. "
        "Use a bool, a message, a function, an exception class or a tuple of them."
    )


def _accepted_by(handler: Callable[..., str]) -> tuple[type[Exception], ...]:
    """A handler's first annotation says which exceptions it is for."""
    if not (inspect.isfunction(handler) or inspect.ismethod(handler)):
        return (Exception,)
    first = next(iter(signature_of(handler).parameters), "")
    # Only this annotation is evaluated, since another may name what only a type checker sees.
    only = SimpleNamespace(__annotations__={first: annotations_of(handler).get(first, Any)})
    hint = get_type_hints(only, inspect.unwrap(handler).__globals__)[first]
    if hint is Any:
        return (Exception,)
    return _exception_classes(get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,))


def _exception_classes(kinds: tuple[Any, ...]) -> tuple[type[Exception], ...]:
    for kind in kinds:
        if not (isinstance(kind, type) and issubclass(kind, Exception)):
            raise ValueError(f"handle_tool_errors names {kind!r}, which is not an exception class.")
    return kinds


def _describe(error: Exception) -> str:
    if isinstance(error, ToolArgumentsError):
        return f"Error: {error}"
    return f"Error: the tool raised {error!r}."
