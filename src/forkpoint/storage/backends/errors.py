"""Errors whose messages are shared by every store and saver."""

from __future__ import annotations

from forkpoint.errors import StorageError

_INSTEAD = {
    "serde": "forkpoint has its own value codec; register your own types with it instead",
    "pipe": "a step already costs one round trip; leave the argument out",
    "factory": "use SqliteSaver to keep threads in a file",
}
LEAVE_OUT = "leave it out; values go through forkpoint's codec, and a write is one round trip"
"""The advice of stores and caches."""


def refuse_unsupported(owner: object, advice: str = "", /, **arguments: object) -> None:
    """Raise for any of LangGraph's arguments that is set and has no meaning here.

    `owner` is the saver, store or cache. Without `advice`, the message has that for a saver.
    """
    for name, value in arguments.items():
        if value is not None:
            instead = advice or _INSTEAD[name]
            raise TypeError(f"{type(owner).__name__} does not support {name}=: {instead}.")


def closed() -> StorageError:
    return StorageError(
        "This saver is closed. Use it inside its `with` block, or before close(), "
        "or open a new one."
    )


def written_twice() -> StorageError:
    return StorageError(
        "A commit wrote to an address that already holds a record, so nothing was written. "
        "Records are written once; this is a bug in the code that called the store."
    )
