"""A tool's arguments: those that the graph supplies, and the model's mistakes in the rest."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from types import UnionType
from typing import Annotated, Any, Generic, Union, get_args, get_origin, get_type_hints

from langchain_core.messages import ToolCall
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, InjectedToolArg, InjectedToolCallId

# LangChain has no public way to hide a parameter from the model by its class alone.
from langchain_core.tools.base import _DirectlyInjectedToolArg, get_all_basemodel_annotations
from pydantic import BaseModel, ValidationError
from pydantic_core import core_schema
from typing_extensions import TypeVar

from forkpoint.interop.langchain.tool_stream import emit_delta
from forkpoint.runtime import ExecutionInfo
from forkpoint.types import StreamWriter

ContextT = TypeVar("ContextT", default=None)
StateT = TypeVar("StateT", default=dict[str, Any])

_BY_NAME = "runtime"
"""Marks an untyped parameter of this name. A model sees it, so it may be the model's own."""


class InjectedState(InjectedToolArg):
    """Marks a parameter that gets the graph's state, or one key of it, and that no model sees.

    Write `state: Annotated[dict, InjectedState]` or `user: Annotated[str, InjectedState("user")]`.
    """

    def __init__(self, field: str | None = None) -> None:
        self.field = field


class InjectedStore(InjectedToolArg):
    """Marks a parameter that gets the store given to `compile`, and that no model sees."""


@dataclass
class ToolRuntime(_DirectlyInjectedToolArg, Generic[ContextT, StateT]):
    """What a tool gets through a parameter of this type, which no model sees.

    Attributes:
        state: The graph's state.
        context: What was given to `invoke(context=...)`.
        config: The call's config.
        stream_writer: Sends its argument to the `custom` stream.
        tool_call_id: The id of the call.
        store: What was given to `compile(store=...)`.
        tools: All the tools of the node.
        execution_info: The ids of the task and the number of its attempt.
        server_info: Always None. It exists for compatibility.

    Example:
        def orders(runtime: ToolRuntime[Context]) -> list[str]:
            "List the customer's orders."
            return runtime.context.shop.orders_of(runtime.state["customer"])
    """

    state: StateT
    context: ContextT
    config: RunnableConfig
    stream_writer: StreamWriter
    tool_call_id: str | None
    store: Any
    tools: list[BaseTool] = field(default_factory=list)
    execution_info: ExecutionInfo | None = None
    server_info: Any = None

    def emit_output_delta(self, delta: Any) -> None:
        """Send `delta`, a part of this call's output, to the `tools` stream if there is one."""
        emit_delta(self.config, self.tool_call_id, delta)

    def __class_getitem__(cls, parameters: object) -> Any:
        return cls  # Pydantic would ignore the method below on a parameterized dataclass.

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> core_schema.CoreSchema:
        # LangChain validates and dumps a tool's arguments, which would walk the whole state.
        nothing = core_schema.plain_serializer_function_ser_schema(lambda _: None)
        return core_schema.any_schema(serialization=nothing)


class ToolArguments:
    """Knows which of one tool's parameters are injected.

    Args:
        tool: The tool.
        in_agent: Whether `create_react_agent` made its node. That follows LangGraph where a plain
            `ToolNode` has to go on as it was first released.
    """

    def __init__(self, tool: BaseTool, in_agent: bool) -> None:
        self.tool, self._in_agent = tool, in_agent
        self._schema = schema = tool.get_input_schema()
        hints = dict(get_all_basemodel_annotations(schema))
        declared = getattr(schema, "model_fields", {})
        self._optional = {name for name, field in declared.items() if not field.is_required()}
        sources = [hints]
        # An explicit args_schema may leave out parameters that only the function declares.
        if function := getattr(tool, "func", None) or getattr(tool, "coroutine", None):
            # Hints that cannot be resolved leave the schema as the only source.
            with suppress(NameError, TypeError):
                sources.append(get_type_hints(function, include_extras=True))
                sources[-1].pop("return", None)
                self._optional |= {
                    name
                    for name, parameter in inspect.signature(function).parameters.items()
                    if parameter.default is not parameter.empty
                }
        self._markers = {
            name: marker
            for source in sources
            for name, hint in source.items()
            if (marker := _marker(tool, name, hint))
        }

    def completed(self, call: ToolCall, runtime: ToolRuntime[Any, Any], key: str) -> ToolCall:
        """A copy of the call with the injected values. What a model sent for them is dropped.

        `key` is where a tool finds a state that is a bare list of messages.
        """
        args = {name: value for name, value in call["args"].items() if name not in self._markers}
        for name, marker in self._markers.items():
            if marker is _BY_NAME:
                if self._in_agent or not (name in call["args"] or name in self._optional):
                    args[name] = runtime
                elif name in call["args"]:
                    args[name] = call["args"][name]
            elif isinstance(marker, type):
                args[name] = _as_class(runtime, marker)
            elif _is_a(type(marker), InjectedStore):
                args[name] = self._store(runtime)
            elif _is_a(type(marker), InjectedState):
                state = {key: runtime.state} if isinstance(runtime.state, list) else runtime.state
                if not (name in self._optional and _lacks(state, marker.field)):
                    args[name] = self._from_state(state, marker.field)
            elif isinstance(marker, InjectedToolCallId):
                args[name] = call["id"]
            elif name in call["args"] and not (self._in_agent and name in self._optional):
                # LangChain's way to give such an argument is to put it into the call.
                args[name] = call["args"][name]
        return ToolCall(name=call["name"], args=args, id=call["id"], type="tool_call")

    def mistakes(self, error: ValidationError, completed: ToolCall) -> list[Any]:
        """The problems that a model can correct. No injected value is in them."""
        if not self._in_agent and self._accepts(completed["args"]):
            return []  # The tool's own code raised it.
        problems = [p for p in error.errors() if not p["loc"] or p["loc"][0] not in self._markers]
        for problem in problems:
            if isinstance(given := problem["input"], dict):
                problem["input"] = {k: v for k, v in given.items() if k not in self._markers}
        return problems

    def _accepts(self, args: dict[str, Any]) -> bool:
        try:
            if issubclass(self._schema, BaseModel):
                self._schema.model_validate(args)
        except ValidationError as error:
            return all(p["loc"] and p["loc"][0] in self._markers for p in error.errors())
        return True

    def _from_state(self, state: Any, field: str | None) -> Any:
        if _lacks(state, field):
            kind = KeyError if isinstance(state, Mapping) else AttributeError
            raise kind(
                f"Tool {self.tool.name!r} takes InjectedState({field!r}), which the state lacks. "
                "Set it before the tool runs, or give the parameter a default."
            )
        if not field:
            return state
        return state[field] if isinstance(state, Mapping) else getattr(state, field)

    def _store(self, runtime: ToolRuntime[Any, Any]) -> Any:
        if runtime.store is None:
            raise ValueError(
                f"Tool {self.tool.name!r} takes InjectedStore, but there is no store. "
                "Run it in a graph made with compile(store=...)."
            )
        return runtime.store


def _lacks(state: Any, field: str | None) -> bool:
    if not field:
        return False
    return field not in state if isinstance(state, Mapping) else not hasattr(state, field)


def _is_a(kind: Any, ours: type) -> bool:
    """Whether `kind` is our class, LangGraph's of that name (which langchain exports), or below."""
    return isinstance(kind, type) and any(
        base is ours
        or (base.__name__ == ours.__name__ and base.__module__.startswith("langgraph."))
        for base in kind.__mro__
    )


def _as_class(runtime: ToolRuntime[Any, Any], kind: Any) -> Any:
    """Pydantic lets only an instance of the annotated class through."""
    if isinstance(runtime, kind):
        return runtime
    names = [field.name for field in fields(kind) if hasattr(runtime, field.name)]
    converted = kind(**{name: getattr(runtime, name) for name in names})
    converted.emit_output_delta = runtime.emit_output_delta
    return converted


def _parts(hint: Any) -> Iterator[Any]:
    """The types and the marks in an annotation, through Annotated and unions."""
    if (origin := get_origin(hint)) in (Annotated, Union, UnionType):
        for part in get_args(hint):
            yield from _parts(part)
    else:
        yield origin or hint


def _marker(tool: BaseTool, name: str, hint: Any) -> Any:
    """The ToolRuntime class that a parameter takes, or the InjectedToolArg that marks it."""
    parts = list(_parts(hint))
    kinds = [part if isinstance(part, type) else type(part) for part in parts]
    for wanted in InjectedState, InjectedStore, InjectedToolCallId, ToolRuntime:
        found = [part for part, kind in zip(parts, kinds, strict=True) if _is_a(kind, wanted)]
        if len(found) > 1:
            raise ValueError(
                f"Parameter {name!r} of tool {tool.name!r} is annotated with {wanted.__name__} "
                "more than once. Keep one."
            )
        if found:
            is_bare = isinstance(found[0], type) and wanted is not ToolRuntime
            return found[0]() if is_bare else found[0]
    is_hidden = any(issubclass(kind, InjectedToolArg | _DirectlyInjectedToolArg) for kind in kinds)
    # The name alone is enough, unless the type says that it is the model's, as in `runtime: int`.
    if name == _BY_NAME and parts[0] in (Any, object):
        return _BY_NAME
    return InjectedToolArg() if is_hidden else None
