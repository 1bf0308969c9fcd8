"""A graph as a LangChain `Runnable`. Inheriting from that would make every program import it."""

from __future__ import annotations

import sys
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, get_args, get_origin

from forkpoint.compat import annotations_of
from forkpoint.graph import callables
from forkpoint.graph.config_dict import Config
from forkpoint.graph.message import MessagesState
from forkpoint.graph.run_setup import GraphSettings
from forkpoint.warnings import LangGraphDeprecatedSinceV10, warn_deprecated


def _langchain() -> Any:
    from forkpoint.interop.langchain import runnable

    return runnable


def _schemas() -> Any:
    return _langchain().Schemas(annotations_of(MessagesState)["messages"])


def _borrowed(name: str) -> Callable[..., Any]:
    """A method of `Runnable` that asks only for public methods, which a graph has too."""

    def method(self: RunnableGraph, *args: Any, **kwargs: Any) -> Any:
        return getattr(_langchain().Runnable, name)(self, *args, **kwargs)

    method.__name__, method.__doc__ = name, f"LangChain's `Runnable.{name}`, with its arguments."
    return method


def _register() -> None:
    if base := getattr(sys.modules.get("langchain_core.runnables.base"), "Runnable", None):
        base.register(RunnableGraph)


class RunnableGraph(GraphSettings):
    """The methods of `Runnable`. Those that need langchain-core import it on first use."""

    @property  # type: ignore[misc]
    def __class__(self) -> type[Any]:
        # isinstance() reads `__class__` first, so registering here covers a late LangChain import.
        _register()
        return type(self)

    __or__ = _borrowed("__or__")
    __ror__ = _borrowed("__ror__")
    abatch_as_completed = _borrowed("abatch_as_completed")
    as_tool = _borrowed("as_tool")
    assign = _borrowed("assign")
    astream_log = _borrowed("astream_log")
    atransform = _borrowed("atransform")
    batch_as_completed = _borrowed("batch_as_completed")
    bind = _borrowed("bind")
    get_prompts = _borrowed("get_prompts")
    map = _borrowed("map")
    pick = _borrowed("pick")
    pipe = _borrowed("pipe")
    transform = _borrowed("transform")
    with_alisteners = _borrowed("with_alisteners")
    with_fallbacks = _borrowed("with_fallbacks")
    with_listeners = _borrowed("with_listeners")
    with_retry = _borrowed("with_retry")
    with_types = _borrowed("with_types")

    def get_name(self, suffix: str | None = None, *, name: str | None = None) -> str:
        """The name that traces and drawings show.

        Args:
            suffix: A word to add, as "Input" for the name of the input's schema.
            name: Stands in for the graph's own name.
        """
        name = name or self.name
        if not suffix:
            return name
        return name + suffix.title() if name[0].isupper() else f"{name}_{suffix.lower()}"

    def astream_events(
        self, input: Any, config: Config | None = None, *, version: str = "v2", **arguments: Any
    ) -> AsyncIterator[Any]:
        """Run, and yield LangChain's events for the graph, its nodes and what they call.

        Args:
            input: As for `invoke`.
            config: As for `invoke`.
            version: The events' format, "v2" or "v1".
            arguments: LangChain's filters, such as `include_types`, and those of `stream`.
        """
        if version not in ("v1", "v2"):
            raise NotImplementedError(
                f"astream_events() has no version {version!r}. Use 'v2', or call astream()."
            )
        source = _langchain().EventSource(self, config)
        events: AsyncIterator[Any] = source.astream_events(
            input, config, version=version, **arguments
        )
        return events

    @property
    def config_specs(self) -> list[Any]:
        """LangChain's configurable fields, of which a graph has none."""
        return []

    @property
    def InputType(self) -> Any:  # noqa: N802
        """The input schema, or the annotation of an entrypoint's first parameter."""
        return _schemas().readable(self._declared_input())

    @property
    def OutputType(self) -> Any:  # noqa: N802
        """The output schema, or the type that an entrypoint returns."""
        return _schemas().readable(self._declared_output())

    @property
    def input_schema(self) -> Any:
        """The same as `get_input_schema()`."""
        return self.get_input_schema()

    @property
    def output_schema(self) -> Any:
        """The same as `get_output_schema()`."""
        return self.get_output_schema()

    def get_input_schema(self, config: Config | None = None) -> Any:
        """A Pydantic model of the input. `config` has no effect."""
        return _langchain().Runnable.get_input_schema(self)

    def get_output_schema(self, config: Config | None = None) -> Any:
        """A Pydantic model of what `invoke` returns. `config` has no effect."""
        if isinstance(keys := self.blueprint.output_keys, str):
            return _langchain().Runnable.get_output_schema(self)
        return _schemas().model(self.get_name("Output"), self._declared_output(), keys)

    def get_input_jsonschema(self, config: Config | None = None) -> dict[str, Any]:
        """The JSON Schema of the input. `config` has no effect."""
        if self.builder is None:
            return dict(self.get_input_schema().model_json_schema())
        return dict(_schemas().json(self.get_name("Input"), self._declared_input()))

    def get_output_jsonschema(self, config: Config | None = None) -> dict[str, Any]:
        """The JSON Schema of what `invoke` returns. `config` has no effect."""
        if self.builder is None:
            return dict(self.get_output_schema().model_json_schema())
        return dict(_schemas().json(self.get_name("Output"), self._declared_output()))

    def get_context_jsonschema(self) -> dict[str, Any] | None:
        """The JSON Schema of the context, or None if the graph has no context schema."""
        if self.context_schema is None:
            return None
        return dict(_langchain().context_json_schema(self.context_schema))

    def config_schema(self, *, include: Sequence[str] | None = None) -> Any:
        """Deprecated. A model of a config, with the context schema and the keys in `include`."""
        return self._config_model("config_schema", include)

    def get_config_jsonschema(self, *, include: Sequence[str] | None = None) -> dict[str, Any]:
        """Deprecated. The JSON Schema of `config_schema(include=include)`."""
        return dict(self._config_model("get_config_jsonschema", include).model_json_schema())

    def _config_model(self, method: str, include: Sequence[str] | None) -> Any:
        purpose = " for the relevant schema" if method == "config_schema" else ""
        warn_deprecated(
            f"`{method}` is deprecated. Use `get_context_jsonschema`{purpose} instead.",
            LangGraphDeprecatedSinceV10,
        )
        name = self.get_name("Config")
        return _langchain().config_model(name, self.context_schema, include or ())

    def _declared_input(self) -> Any:
        if self.builder is not None:
            return self.builder.input_schema
        function = self._entry_function()
        return callables.hint_of(function, callables.parameters_of(function)[0].name) or Any

    def _declared_output(self) -> Any:
        if self.builder is not None:
            return self.builder.output_schema
        hint = callables.hint_of(self._entry_function(), "return") or Any
        if getattr(get_origin(hint) or hint, "__qualname__", "") == "entrypoint.final":
            return next(iter(get_args(hint)), Any)
        return hint

    def _entry_function(self) -> Any:
        action = self.blueprint.nodes[self.blueprint.entry].action
        return action and action.source


_register()
