"""Loading the user's graph and predicates, with each failure as one line."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from forkpoint.cli import terminal
from forkpoint.cli.error_text import brief
from forkpoint.cli.errors import UserError
from forkpoint.timeline.loading.imports import AppCodeError, load_object


@contextmanager
def loaded(target: str, app: AbstractContextManager[Any]) -> Iterator[Any]:
    """Enter what `open_app` returned for `target`, and yield its graph."""
    with ExitStack() as stack:
        with _locating_errors(), terminal.working(f"Importing {target}"):
            graph = stack.enter_context(app)
        yield graph


def load_predicate(target: str) -> Callable[[Any], object]:
    with _locating_errors():
        found: Callable[[Any], object] = load_object(target, os.getcwd())
    if not callable(found):
        raise UserError(
            f"{target} is of type {type(found).__name__}. Name a function that takes a state."
        )
    return found


@contextmanager
def _locating_errors() -> Iterator[None]:
    try:
        yield
    except AppCodeError as error:
        raise UserError(f"{error.action} raised {brief(error.raised)}") from error
