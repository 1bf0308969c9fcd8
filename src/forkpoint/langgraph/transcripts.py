"""LangGraph's TranscriptChannel, whose checkpoints hold only the messages that they add.

Here each checkpoint has the whole list, as a diffed value like any other. So two branches cannot
conflict, and the debugger sees an ordinary key. LangGraph names these types only privately, and
older releases lack them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from langgraph.checkpoint.serde import types

from forkpoint.codec import Image

_TYPES: Any = types
_POINTERS = tuple(getattr(types, name, ()) for name in ("_TranscriptWrite", "_TranscriptRef"))


class _Id(str):
    """A transcript's id as it is handed out. Branches share it, so it also says which is meant."""

    checkpoint_id: str


def source(given: Any, otherwise: str | None) -> str | None:
    """The checkpoint that holds what a pointer does not add. A copy's parent does not."""
    is_read = isinstance(given.transcript_id, _Id) and not hasattr(given, "entries")
    return given.transcript_id.checkpoint_id if is_read else otherwise


def pointers(values: Mapping[str, Any]) -> dict[str, Any]:
    """The channels whose value stands for a transcript."""
    return {key: value for key, value in values.items() if isinstance(value, _POINTERS)}


def added(given: Any) -> list[Any]:
    return [entry.value for entry in getattr(given, "entries", ())]


def extended(key: str, given: Any, before: Image, new: list[Image]) -> list[Image]:
    """The whole list, from that of the parent checkpoint and the images of what was `added`."""
    kept = given.head - len(new)
    known = before if type(before) is list else []
    if not 0 <= kept <= len(known):
        raise ValueError(
            f"The transcript of {key!r} goes on from message {kept}, but the parent checkpoint "
            f"has {len(known)}. Was that checkpoint pruned or deleted during the run?"
        )
    return known[:kept] + new


def pointer(id: str, checkpoint_id: str, messages: Sequence[Image]) -> Any:
    placed = _Id(id)
    placed.checkpoint_id = checkpoint_id
    return _TYPES._TranscriptRef(placed, len(messages))


def transcript(id: str, messages: Sequence[Any]) -> Any:
    entries = [
        _TYPES._TranscriptEntry(number, getattr(message, "id", ""), message)
        for number, message in enumerate(messages, 1)
    ]
    return _TYPES._Transcript(id, entries, False)
