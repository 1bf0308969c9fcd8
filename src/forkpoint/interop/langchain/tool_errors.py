"""Which failures of a tool call are told to the model, and in what words."""

import inspect
from collections.abc import Callable, Sequence
from types import SimpleNamespace, UnionType
from typing import Any, NamedTuple, Union, get_args, get_origin, get_type_hints

from langchain_core.messages import ToolCall, ToolMessage
from langchain_core.tools import ToolException
from pydantic import ValidationError

from forkpoint.compat import annotations_of, signature_of
from forkpoint.engine.langgraph_values import needs_langgraph
from forkpoint.errors import (
    AmbiguousCallError,
    GraphBubbleUp,
    LeaseLostError,
    UnrecordedCallError,
    is_invalid_resume,
)

ErrorSetting = bool | str | Callable[..., str] | type[Exception] | tuple[type[Exception], ...]

# Recorded model calls have these texts in their keys, so a change makes old recordings miss.
INVALID_TOOL_NAME_ERROR_TEMPLATE = (
    "Error: no tool is named {requested_tool!r}. Available: {available_tools}."
)
TOOL_CALL_ERROR_TEMPLATE = "Error: the tool raised {error}."
TOOL_INVOCATION_ERROR_TEMPLATE = (
    "Error: the arguments do not fit tool {tool_name!r}. Correct these and call it again:\n{error}"
)


class ToolInvocationError(ToolException):
    """A model called a tool with arguments that the tool rejects. The arguments are attributes too.

    Args:
        tool_name: The tool's name.
        source: What Pydantic raised.
        tool_kwargs: The arguments that the model gave.
        filtered_errors: The problems to tell the model. By default, all those of `source`.
    """

    def __init__(
        self,
        tool_name: str,
        source: ValidationError,
        tool_kwargs: dict[str, Any],
        filtered_errors: Sequence[Any] | None = None,
    ) -> None:
        self.tool_name, self.source = tool_name, source
        self.tool_kwargs, self.filtered_errors = tool_kwargs, filtered_errors
        lines = [
            f"{'.'.join(map(str, problem['loc'])) or 'arguments'}: {problem['msg']}"
            for problem in (source.errors() if filtered_errors is None else filtered_errors)
        ]
        text = "\n".join(lines)
        self.message = TOOL_INVOCATION_ERROR_TEMPLATE.format(tool_name=tool_name, error=text)
        super().__init__(self.message.removeprefix("Error: "))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.tool_name, self.source, self.tool_kwargs, self.filtered_errors)


class ErrorPolicy(NamedTuple):
    handled: tuple[type[Exception], ...]
    describe: Callable[[Exception], str]

    def answer(self, error: Exception, call: ToolCall) -> ToolMessage:
        """The message that stands for `error`. What this policy does not cover is raised."""
        if isinstance(stop := error.__cause__, StopIteration) and type(error) is RuntimeError:
            error = stop if isinstance(stop, self.handled) else error  # Generators rename it.
        if not isinstance(error, self.handled) or _is_for_the_engine(error):
            raise error
        return failure(call, self.describe(error))

    def around_wrapper(self) -> "ErrorPolicy":
        """On LangGraph, a setting that names exception classes covers all that a wrapper raises."""
        if not self.handled or self.describe is report_bad_arguments:
            return self
        return self._replace(handled=(Exception,))


def _is_for_the_engine(error: Exception) -> bool:
    """A pause, a refused resume value or a stopped replay must not become a tool message."""
    ours = GraphBubbleUp | LeaseLostError | UnrecordedCallError | AmbiguousCallError
    return isinstance(error, ours) or needs_langgraph(error) or is_invalid_resume(error)


def failure(call: ToolCall, text: str) -> ToolMessage:
    return ToolMessage(text, name=call["name"], tool_call_id=call["id"], status="error")


def report_bad_arguments(error: ToolInvocationError) -> str:
    """The default: a model can correct its own arguments, but not a fault in the tool."""
    return _describe(error)


def policy_for(setting: ErrorSetting) -> ErrorPolicy:
    if not setting:
        return ErrorPolicy((), _describe)
    if setting is True:
        return ErrorPolicy((Exception,), _describe)
    if isinstance(setting, str):
        return ErrorPolicy((Exception,), lambda _: setting)
    if isinstance(setting, tuple | type):
        kinds = setting if isinstance(setting, tuple) else (setting,)
        return ErrorPolicy(_exception_classes(kinds), _describe)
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
    if isinstance(error, ToolInvocationError):
        return error.message
    return TOOL_CALL_ERROR_TEMPLATE.format(error=repr(error))
