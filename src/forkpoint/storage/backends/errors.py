"""Errors whose messages are shared by every store and saver."""

from __future__ import annotations

from forkpoint.errors import StorageError

_INSTEAD = {
    "serde": "forkpoint has its own value codec; register your own types with it instead",
    "pipe": "a step already costs one round trip; leave the argument out",
    "factory": "use SqliteSaver to keep threads in a file",
}


def refuse_unsupported(saver: object, **arguments: object) -> None:
    """Raise for any of LangGraph's saver arguments that is set and has no meaning here."""
    for name, value in arguments.items():
        if value is not None:
            raise TypeError(f"{type(saver).__name__} does not support {name}=: {_INSTEAD[name]}.")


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
