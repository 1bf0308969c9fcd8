"""What a graph takes from LangChain to be a `Runnable`: its methods, its events and its schemas."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import MISSING, fields, is_dataclass
from types import NoneType
from typing import Annotated, Any, NotRequired, Required, cast, get_args, get_origin, get_type_hints

from forkpoint.errors import MissingExtraError

try:
    from langchain_core.messages import AnyMessage
    from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda, RunnableParallel
    from langchain_core.runnables.utils import AddableDict
    from langchain_core.utils.pydantic import create_model_v2
    from pydantic import BaseModel, TypeAdapter
except ImportError as error:
    raise MissingExtraError.of("Using a graph as a Runnable", "langchain") from error

from typing_extensions import ReadOnly, TypedDict, is_typeddict

from forkpoint.interop.langchain.callbacks import event_streams

__all__ = ["EventSource", "Runnable", "RunnableConfig"]


class EventSource(Runnable[Any, Any]):
    """Runs a graph for `astream_events`, which needs more of `Runnable` than its public methods."""

    def __init__(self, graph: Any, given: Mapping[str, Any] | None) -> None:
        self.name = graph.get_name()
        self._graph = graph
        self._has_limit = (
            "recursion_limit" in (given or {}) or "recursion_limit" not in graph.config
        )

    def invoke(self, input: Any, config: Any = None, **arguments: Any) -> Any:
        return self._graph.invoke(input, config, **arguments)

    def astream(self, input: Any, config: Any = None, **arguments: Any) -> AsyncIterator[Any]:
        # LangChain fills in a limit of 25. As on LangGraph it applies, unless the graph has one.
        kept = {k: v for k, v in config.items() if k != "recursion_limit" or self._has_limit}
        chunks: AsyncIterator[Any] = self._graph.astream(input, kept, **arguments)
        return chunks


def as_runnable(source: Any) -> Runnable[Any, Any]:
    if isinstance(source, Runnable):
        return source
    return RunnableParallel(source) if isinstance(source, dict) else RunnableLambda(source)


def awaiter_of(runnable: Runnable[Any, Any]) -> Callable[..., Awaitable[Any]]:
    """`ainvoke`, except that under `astream_events` the runnable streams, so that its parts do."""

    async def call(input: Any, config: RunnableConfig) -> Any:
        if not event_streams(config.get("callbacks")):
            return await runnable.ainvoke(input, config)
        whole = None
        async for chunk in runnable.astream(input, config):
            try:
                whole = chunk if whole is None else whole + chunk
            except TypeError:
                whole = chunk
        return dict(whole) if isinstance(whole, AddableDict) else whole

    return call


class Schemas:
    """Describes a graph's schemas to Pydantic.

    Args:
        messages: The annotation of `MessagesState.messages`, which names no class of LangChain's.
    """

    def __init__(self, messages: Any) -> None:
        self._messages = messages

    def readable(self, schema: Any) -> Any:
        """Before Python 3.12, Pydantic refuses a TypedDict from `typing`."""
        if schema == self._messages:
            return list[AnyMessage]
        if not is_typeddict(schema):
            return schema
        keys = {
            key: Required[hint] if _is_required(schema, key) else NotRequired[hint]
            for key, hint in self._hints(schema).items()
        }
        made = cast(Any, TypedDict)(schema.__name__, keys)
        made.__doc__ = None if schema.__module__.startswith("forkpoint.") else schema.__doc__
        return made

    def model(self, name: str, schema: Any, keys: tuple[str, ...]) -> type[BaseModel]:
        """A model of these keys of a schema, each of which may be absent."""
        hints = self._hints(schema)
        return create_model_v2(name, field_definitions={k: (_bare(hints[k]), None) for k in keys})

    def json(self, name: str, schema: Any) -> dict[str, Any]:
        if is_typeddict(schema) or hasattr(schema, "model_fields"):
            return TypeAdapter(self.readable(schema)).json_schema()
        hints = self._hints(schema) if isinstance(schema, type) else {}
        if not hints:
            return create_model_v2(name, root=(self.readable(schema), None)).model_json_schema()
        keys = {k: (_bare(hint), _default(schema, k, _bare(hint))) for k, hint in hints.items()}
        return create_model_v2(name, field_definitions=keys).model_json_schema()

    def _hints(self, schema: Any) -> dict[str, Any]:
        if hasattr(schema, "model_fields"):
            return {key: field.annotation for key, field in schema.model_fields.items()}
        hints = get_type_hints(get_origin(schema) or schema, include_extras=True)
        plain = {
            key: _without(hint, Required, NotRequired, ReadOnly) for key, hint in hints.items()
        }
        return {
            k: list[AnyMessage] if hint == self._messages else hint for k, hint in plain.items()
        }


def context_json_schema(schema: Any) -> dict[str, Any]:
    if not (is_typeddict(schema) or is_dataclass(schema) or hasattr(schema, "model_fields")):
        raise ValueError(
            f"The context schema {schema!r} has no JSON Schema. Use a TypedDict, a dataclass or a "
            "Pydantic model."
        )
    return TypeAdapter(Schemas(None).readable(schema)).json_schema()


def config_model(name: str, context_schema: Any, include: Any) -> type[BaseModel]:
    hints = get_type_hints(RunnableConfig)
    keys = {key: (hints[key], None) for key in hints if key in include and key != "configurable"}
    if context_schema is not None:
        keys = {"configurable": (Schemas(None).readable(context_schema), None), **keys}
    return create_model_v2(name, field_definitions=keys)


def _is_required(schema: Any, key: str) -> bool:
    # With postponed annotations, `__required_keys__` does not see Required and NotRequired.
    hint = _without(get_type_hints(schema, include_extras=True)[key], Annotated, ReadOnly)
    mark = get_origin(hint)
    return mark is Required or (mark is not NotRequired and key in schema.__required_keys__)


def _without(hint: Any, *wrappers: Any) -> Any:
    while get_origin(hint) in wrappers:
        hint = get_args(hint)[0]
    return hint


def _bare(hint: Any) -> Any:
    return _without(hint, Annotated, Required, NotRequired)


def _default(schema: Any, key: str, hint: Any) -> Any:
    for field in fields(schema) if is_dataclass(schema) else ():
        if field.name == key and field.default is not MISSING:
            return field.default
        if field.name == key and field.default_factory is not MISSING:
            return field.default_factory()
    return None if NoneType in get_args(hint) else ...
