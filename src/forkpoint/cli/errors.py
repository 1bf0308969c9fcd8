"""Mistakes that the user can correct, and exit codes."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from forkpoint.errors import MissingExtraError

FAILED = 1
MISUSED = 2
INTERRUPTED = 130


class UserError(Exception):
    """Ends a command with its message as one line. The message gives the cause and the fix."""


@contextmanager
def as_user_error(*others: type[Exception]) -> Iterator[None]:
    """Report a ValueError, or one of `others`, as the user's mistake, without a traceback."""
    kinds: tuple[type[Exception], ...] = (ValueError, *others)
    try:
        yield
    except kinds as error:
        raise UserError(str(error)) from error


def require_modules(feature: str, extra: str, *modules: str) -> None:
    """Raise if a module is missing, and name the one extra that installs all of them."""
    if not all(map(find_spec, modules)):
        raise MissingExtraError.of(feature, extra)
