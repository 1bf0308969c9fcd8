"""The warnings for spellings that LangGraph has deprecated, under its names for them.

A program's warning filters and `pytest.warns` calls go on working when its imports change.
"""

from __future__ import annotations

import sys
import warnings
from typing import Any

__all__ = [
    "LangGraphDeprecatedSinceV05",
    "LangGraphDeprecatedSinceV10",
    "LangGraphDeprecatedSinceV11",
    "LangGraphDeprecatedSinceV13",
    "LangGraphDeprecationWarning",
]

_LIBRARIES = ("forkpoint.", "langchain_core.")


class LangGraphDeprecationWarning(DeprecationWarning):
    """An old spelling that still works.

    Args:
        message: What is deprecated, and what to write instead.
        since: The major and minor version of LangGraph that deprecated it.
        expected_removal: The version that is to drop it. By default, the next major one.
    """

    since: tuple[int, int] = (1, 0)
    expected_removal: tuple[int, int] | None = None

    def __init__(
        self,
        message: str,
        *args: Any,
        since: tuple[int, int] | None = None,
        expected_removal: tuple[int, int] | None = None,
    ) -> None:
        super().__init__(message, *args)
        self.message = message.rstrip(".")
        self.since = since or self.since
        self.expected_removal = expected_removal or self.expected_removal or (self.since[0] + 1, 0)

    def __str__(self) -> str:
        since, removal = (".".join(map(str, v or ())) for v in (self.since, self.expected_removal))
        return f"{self.message}. Deprecated in LangGraph V{since} to be removed in V{removal}."


class LangGraphDeprecatedSinceV05(LangGraphDeprecationWarning):
    """A spelling that LangGraph 0.5 deprecated."""

    since, expected_removal = (0, 5), (2, 0)


class LangGraphDeprecatedSinceV10(LangGraphDeprecationWarning):
    """A spelling that LangGraph 1.0 deprecated."""

    since, expected_removal = (1, 0), (2, 0)


class LangGraphDeprecatedSinceV11(LangGraphDeprecationWarning):
    """A spelling that LangGraph 1.1 deprecated."""

    since, expected_removal = (1, 1), (3, 0)


class LangGraphDeprecatedSinceV13(LangGraphDeprecationWarning):
    """A spelling that LangGraph 1.3 deprecated."""

    since, expected_removal = (1, 3), (1, 4)


def warn_deprecated(message: str, category: type[LangGraphDeprecationWarning]) -> None:
    """Warn at the program's own line: Python hides the deprecations that point elsewhere."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)
