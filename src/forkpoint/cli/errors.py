"""Mistakes that the user can correct, and exit codes."""

from importlib.util import find_spec

from forkpoint.errors import MissingExtraError

FAILED = 1
MISUSED = 2
INTERRUPTED = 130


class UserError(Exception):
    """Ends a command with its message as one line. Say the cause, then the way out."""


def require_modules(feature: str, extra: str, *modules: str) -> None:
    """Name a command's own extra at once, and not the smaller ones that it includes, one by one."""
    if not all(map(find_spec, modules)):
        raise MissingExtraError.of(feature, extra)
