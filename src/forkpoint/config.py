"""What a node, or any code that it calls, can learn about its run."""

from __future__ import annotations

from typing import Any

from forkpoint.engine.current import current_task
from forkpoint.types import StreamWriter

__all__ = ["get_config", "get_store", "get_stream_writer"]


def get_config() -> dict[str, Any]:
    return current_task("get_config()").config


def get_store() -> Any:
    """The object that was given to `compile(store=...)`, or None."""
    return current_task("get_store()").frame.options.store


def get_stream_writer() -> StreamWriter:
    """A function that sends its argument to the `custom` stream."""
    return current_task("get_stream_writer()").write
