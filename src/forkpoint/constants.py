"""Names with a fixed meaning in every graph."""

from typing import Final

__all__ = ["END", "START", "TAG_HIDDEN", "TAG_NOSTREAM"]

START: Final = "__start__"
END: Final = "__end__"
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
