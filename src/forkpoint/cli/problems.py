"""Mistakes that the user can correct, and exit codes."""

from __future__ import annotations

from collections.abc import Iterable

FAILED = 1
MISUSED = 2
INTERRUPTED = 130


class UserError(Exception):
    """Ends a command with its message as one line. Say the cause, then the way out."""


def suggestion(name: str, known: Iterable[str], otherwise: str = "") -> str:
    """A sentence that offers the known names nearest to `name`, or else `otherwise`."""
    from difflib import get_close_matches

    names = list(known)
    longer = [other for other in names if name and other.lower().startswith(name.lower())]
    near = list(dict.fromkeys([*longer, *get_close_matches(name, names)]))[:3]
    return f"Did you mean {' or '.join(map(repr, near))}?" if near else otherwise
