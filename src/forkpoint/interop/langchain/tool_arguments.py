"""A tool's arguments: those that the graph supplies, and the model's mistakes in the rest."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, get_args, get_type_hints

from langchain_core.messages import ToolCall
from langchain_core.tools import BaseTool, InjectedToolArg, InjectedToolCallId
from langchain_core.tools.base import get_all_basemodel_annotations
from pydantic import BaseModel, ValidationError

from forkpoint.config import get_store


class InjectedState(InjectedToolArg):
    """Marks a parameter that gets the graph's state, or one key of it, and that no model sees.

    Write `state: Annotated[dict, InjectedState]` or `user: Annotated[str, InjectedState("user")]`.
    """

    def __init__(self, field: str | None = None) -> None:
        self.field = field


class InjectedStore(InjectedToolArg):
    """Marks a parameter that gets the store given to `compile`, and that no model sees."""


class ToolArguments:
    """Knows which of one tool's parameters are injected."""

    def __init__(self, tool: BaseTool) -> None:
        self._tool_name = tool.name
        self._schema = tool.get_input_schema()
        hints = dict(get_all_basemodel_annotations(self._schema))
        fields = getattr(self._schema, "model_fields", {})
        self._optional = {name for name, field in fields.items() if not field.is_required()}
        # An explicit args_schema may leave out parameters that only the function declares.
        if function := getattr(tool, "func", None) or getattr(tool, "coroutine", None):
            # Hints that cannot be resolved leave the schema as the only source.
            with suppress(NameError, TypeError):
                hints |= get_type_hints(function, include_extras=True)
                self._optional |= {
                    name
                    for name, parameter in inspect.signature(function).parameters.items()
                    if parameter.default is not parameter.empty
                }
        self._markers = {name: marker for name, hint in hints.items() if (marker := _marker(hint))}

    def completed(self, call: ToolCall, state: Any) -> ToolCall:
        """A copy of the call with the injected values. What a model sent for them is dropped."""
        args = {name: value for name, value in call["args"].items() if name not in self._markers}
        for name, marker in self._markers.items():
            if isinstance(marker, InjectedStore):
                args[name] = self._store()
            elif not isinstance(marker, InjectedState):
                args[name] = call["id"]
            elif not (name in self._optional and _lacks(state, marker.field)):
                args[name] = self._from_state(state, marker.field)
        return ToolCall(name=call["name"], args=args, id=call["id"], type="tool_call")

    def mistakes(self, call: ToolCall) -> list[str]:
        """What is wrong with the model's arguments. No injected value is quoted."""
        try:
            if issubclass(self._schema, BaseModel):
                self._schema.model_validate(call["args"])
        except ValidationError as error:
            return [
                f"{'.'.join(map(str, problem['loc'])) or 'arguments'}: {problem['msg']}"
                for problem in error.errors()
                if not problem["loc"] or problem["loc"][0] not in self._markers
            ]
        return []

    def _from_state(self, state: Any, field: str | None) -> Any:
        if state is None:
            raise ValueError(
                f"Tool {self._tool_name!r} takes InjectedState, but its node was given bare tool "
                "calls. Give the node a state whose last AI message holds the calls."
            )
        if _lacks(state, field):
            kind = KeyError if isinstance(state, Mapping) else AttributeError
            raise kind(
                f"Tool {self._tool_name!r} takes InjectedState({field!r}), which the state lacks. "
                "Set it before the tool runs, or give the parameter a default."
            )
        if field is None:
            return state
        return state[field] if isinstance(state, Mapping) else getattr(state, field)

    def _store(self) -> Any:
        with suppress(RuntimeError):  # Outside a run there is no store either.
            if (store := get_store()) is not None:
                return store
        raise ValueError(
            f"Tool {self._tool_name!r} takes InjectedStore, but there is no store. "
            "Run it in a graph made with compile(store=...)."
        )


def _lacks(state: Any, field: str | None) -> bool:
    if field is None:
        return False
    return field not in state if isinstance(state, Mapping) else not hasattr(state, field)


def _marker(hint: Any) -> InjectedToolArg | None:
    for part in get_args(hint):
        for kind in InjectedState, InjectedStore, InjectedToolCallId:
            if isinstance(part, kind):
                return part
            if isinstance(part, type) and issubclass(part, kind):
                return part()
        if nested := _marker(part):
            return nested
    return None
