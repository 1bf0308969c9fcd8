"""Loading the user's graph and predicates, with each failure as one line."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from forkpoint.cli import terminal
from forkpoint.cli.error_text import brief
from forkpoint.cli.errors import UserError
from forkpoint.cli.options import names_object, read_json
from forkpoint.timeline import context_from
from forkpoint.timeline.loading.imports import AppCodeError, load_object


@contextmanager
def loaded(target: str, app: AbstractContextManager[Any]) -> Iterator[Any]:
    """Enter what `open_app` returned for `target`, and yield its graph."""
    with ExitStack() as stack:
        with _locating_errors(), terminal.working(f"Importing {target}"):
            graph = stack.enter_context(app)
        yield graph


def load_predicate(target: str) -> Callable[[Any], object]:
    return load_function(target, "a state")


def load_function(target: str, takes: str) -> Callable[..., Any]:
    with _locating_errors():
        found: Callable[..., Any] = load_object(target, os.getcwd())
    if not callable(found):
        raise UserError(
            f"{target} is of type {type(found).__name__}. Name a function that takes {takes}."
        )
    return found


def load_context(given: str | None) -> Callable[[str], Any]:
    """What --context stands for, as a function of the thread's id."""
    if given is None or not names_object(given):
        value = None if given is None else read_json("--context", given)
        return lambda _: value
    with _locating_errors():
        source = load_object(given, os.getcwd())

    def context(thread_id: str) -> Any:
        try:
            return context_from(source, thread_id)
        except Exception as error:
            raise UserError(f"{given} raised {brief(error)}, for thread {thread_id!r}.") from error

    return context


@contextmanager
def _locating_errors() -> Iterator[None]:
    try:
        yield
    except AppCodeError as error:
        raise UserError(f"{error.action} raised {brief(error.raised)}") from error
