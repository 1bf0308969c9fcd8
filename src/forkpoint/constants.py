"""Names with a fixed meaning in every graph."""

from typing import Any, Final

from forkpoint.warnings import LangGraphDeprecatedSinceV10, warn_deprecated

__all__ = ["CONF", "END", "START", "TAG_HIDDEN", "TAG_NOSTREAM"]

START: Final = "__start__"
END: Final = "__end__"
CONF: Final = "configurable"
TAG_NOSTREAM: Final = "nostream"
"""Keeps a chat model's tokens out of the `messages` stream."""
TAG_HIDDEN: Final = "langsmith:hidden"
"""Keeps a runnable's output out of streams."""
REMOVE_ALL_MESSAGES: Final = "__remove_all__"
"""As the id of a `RemoveMessage`, drops every message before it."""
INTERRUPT: Final = "__interrupt__"
PREVIOUS: Final = "__previous__"
"""The state key of what an entrypoint saved."""
REPLAY_KEY: Final = "__forkpoint_replay"
"""In the `configurable` of a run that the debugger makes as a trial."""


def __getattr__(name: str) -> Any:
    """Two types that LangGraph once kept here. Their module imports this one."""
    if name not in ("Send", "Interrupt"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    warn_deprecated(
        f"Importing {name} from forkpoint.constants is deprecated. "
        f"Please use 'from forkpoint.types import {name}' instead.",
        LangGraphDeprecatedSinceV10,
    )
    return getattr(import_module("forkpoint.types"), name)
