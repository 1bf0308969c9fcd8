"""What a node, or any code that it calls, can learn about its run."""

from __future__ import annotations

from typing import Any

from forkpoint.active_task import current_task
from forkpoint.types import StreamWriter

__all__ = ["get_config", "get_store", "get_stream_writer"]


def get_config() -> dict[str, Any]:
    """The running node's config. Outside a node, this raises RuntimeError."""
    config: dict[str, Any] = current_task("get_config()").config
    return config


def get_store() -> Any:
    """The object that was given to `compile(store=...)`, or None."""
    return current_task("get_store()").store


def get_stream_writer() -> StreamWriter:
    """A function that sends its argument to the `custom` stream."""
    write: StreamWriter = current_task("get_stream_writer()").write
    return write
