"""Opening an app: from its target to a compiled graph, through a factory if it names one."""

from __future__ import annotations

import inspect
import os
import re
import warnings
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    ExitStack,
    asynccontextmanager,
    contextmanager,
)
from typing import TYPE_CHECKING, Any

from forkpoint.applications import is_builder, is_graph
from forkpoint.errors import AppLoadError, ForkpointWarning
from forkpoint.timeline.loading.imports import AppCodeError, load_object
from forkpoint.timeline.loading.project_file import ProjectFile, ProjectTarget

if TYPE_CHECKING:
    from forkpoint.engine.driver.shared_loop import SharedLoop

_CONFIG_NAME = re.compile(r"_*(\w+_)?(config|cfg|conf)|_")
_KINDS = "a StateGraph, a compiled graph or an @entrypoint"

ConfigSource = Callable[[], dict[str, Any]]


@contextmanager
def open_app(target: str, loop: SharedLoop, config: ConfigSource | None = None) -> Iterator[Any]:
    """Yield the compiled graph that `target` names, and close what its factory opened.

    Args:
        target: module:name, file.py:name, langgraph.json or langgraph.json:NAME.
        loop: Where an async factory runs. The graph must then run there too.
        config: Gives the argument of a factory that takes one.
    """
    with ExitStack() as stack:
        if project_target := ProjectTarget.parse(target):
            project = ProjectFile(project_target.file)
            named = project.target_of(project_target.name)
            stack.enter_context(project.activated())
            found = load_object(named, str(project.folder))
        else:
            found = load_object(target, os.getcwd())
        if is_graph(found) or is_builder(found):
            yield _compiled(target, found)
        elif callable(found) and not inspect.isclass(found):
            arguments = _arguments(target, found, config or (lambda: {"configurable": {}}))
            made = stack.enter_context(_made_by(target, found, arguments, loop))
            yield _compiled(target, made)
        else:
            raise AppLoadError(
                f"{target} is of type {type(found).__name__}. "
                f"Name {_KINDS}, or a function that returns one."
            )


def _arguments(
    target: str, factory: Callable[..., Any], config: ConfigSource
) -> inspect.BoundArguments:
    try:
        signature = inspect.signature(factory)
    except ValueError:  # Some built-in functions have none.
        signature = inspect.Signature()
    named = [
        parameter
        for parameter in signature.parameters.values()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    taker = next(filter(_takes_config, named), None)
    if others := [p.name for p in named if p is not taker and p.default is p.empty]:
        raise AppLoadError(
            f"{target} needs {', '.join(map(repr, others))}, but a factory is called with no "
            "argument, or with one named config. Add defaults, or name a function that calls it."
        )
    arguments = signature.bind_partial()
    if taker is not None:
        arguments.arguments[taker.name] = config()
        arguments.apply_defaults()
    return arguments


def _takes_config(parameter: inspect.Parameter) -> bool:
    if "RunnableConfig" in str(parameter.annotation):
        return True
    if parameter.default is parameter.empty:
        return bool(_CONFIG_NAME.fullmatch(parameter.name))
    # An optional argument of another type, such as `config: Settings | None`, keeps its default.
    is_dict = re.search(r"_empty|dict|Dict|Mapping|Any", str(parameter.annotation))
    return parameter.name == "config" and parameter.default is None and bool(is_dict)


@contextmanager
def _made_by(
    target: str, factory: Callable[..., Any], arguments: inspect.BoundArguments, loop: SharedLoop
) -> Iterator[Any]:
    opened = ExitStack()
    try:
        made = factory(*arguments.args, **arguments.kwargs)
        if inspect.isawaitable(made) or isinstance(made, AbstractAsyncContextManager):
            made = opened.enter_context(loop.entered(_awaited(made)))
        if isinstance(made, AbstractContextManager):
            made = opened.enter_context(made)
    except (Exception, SystemExit) as error:
        opened.close()
        raise AppCodeError(f"The factory {target}", error) from error
    try:
        yield made
    finally:
        # It is not told of an error, so it cannot swallow one, and the code after a `yield` runs.
        try:
            opened.close()
        except Exception as error:  # This must not hide how the run ended.
            message = str(AppCodeError(f"Closing {target}", error))
            warnings.warn(message, ForkpointWarning, stacklevel=1)


@asynccontextmanager
async def _awaited(made: Any) -> AsyncIterator[Any]:
    if not isinstance(made, AbstractAsyncContextManager):
        made = await made
    if isinstance(made, AbstractAsyncContextManager):
        async with made as graph:
            yield graph
    else:
        yield made


def _compiled(target: str, made: Any) -> Any:
    if is_builder(made):
        try:
            made = made.compile()
        except Exception as error:
            raise AppLoadError(f"{target} does not compile: {error}") from error
    if is_graph(made):
        return made
    if inspect.isgenerator(made) or inspect.isasyncgen(made):
        decorator = "asynccontextmanager" if inspect.isasyncgen(made) else "contextmanager"
        raise AppLoadError(f"{target} yields. Decorate it with @contextlib.{decorator}.")
    what = "None" if made is None else f"an object of type {type(made).__name__}"
    raise AppLoadError(f"{target} gave {what}. A factory returns {_KINDS}.")
