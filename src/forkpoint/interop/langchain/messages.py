"""Converting and merging lists of langchain-core messages."""

from contextlib import suppress
from operator import itemgetter
from typing import TYPE_CHECKING, Any
from uuid import uuid4

# The package's converters take 20 ms to load, so they are looked up only when they are needed.
from langchain_core import messages as langchain
from langchain_core.messages import BaseMessage, BaseMessageChunk, RemoveMessage

if TYPE_CHECKING:
    from langchain_core.messages import AnyMessage as AnyMessage

__all__ = ["after_removal_of", "identified", "in_openai_format", "merged", "normalized"]


def normalized(value: Any) -> list[BaseMessage]:
    """A new list of whole messages that all have ids, from one message-like item or a list."""
    items = value if isinstance(value, list) else [value]
    messages = list(items) if _are_whole_messages(items) else list(map(_whole_message, items))
    for message in messages:
        if message.id is None:
            message.id = str(uuid4())
    return messages


def identified(update: Any) -> Any:
    """An update in the same shape, whose messages have the ids that the state will give them."""
    return list(map(_identified, update)) if isinstance(update, list) else _identified(update)


def _identified(update: Any) -> Any:
    if isinstance(update, BaseMessage):
        update.id = str(uuid4()) if update.id is None else update.id
    elif (
        isinstance(update, dict) and ("role" in update or "type" in update) and "content" in update
    ):
        return update if update.get("id") else {**update, "id": str(uuid4())}
    elif isinstance(update, str | tuple | list):
        with suppress(ValueError, NotImplementedError, TypeError):  # The reducer reports it.
            return normalized([update])[0]
    return update


def after_removal_of(marker: str, updates: list[BaseMessage]) -> list[BaseMessage] | None:
    """What follows the last `RemoveMessage` with this id, or None if there is none."""
    for index in reversed(range(len(updates))):
        if updates[index].id == marker and isinstance(updates[index], RemoveMessage):
            return updates[index + 1 :]
    return None


def merged(old: Any, updates: list[BaseMessage]) -> list[BaseMessage]:
    """Append, replace and remove by id. The messages that stay are the same objects."""
    if (appended := _appender.append(old, updates)) is not None:
        return appended
    messages = normalized(old)
    positions = {message.id: index for index, message in enumerate(messages)}
    removed: set[str | None] = set()
    for update in updates:
        if isinstance(update, RemoveMessage):
            if update.id not in positions:
                raise ValueError(
                    f"Cannot remove message {update.id!r}: the conversation has no such id."
                )
            removed.add(update.id)
        elif update.id in positions:
            messages[positions[update.id]] = update
            removed.discard(update.id)
        else:
            positions[update.id] = len(messages)
            messages.append(update)
    return [message for message in messages if message.id not in removed] if removed else messages


def in_openai_format(messages: list[BaseMessage]) -> list[BaseMessage]:
    """The same conversation with OpenAI's content blocks and tool messages."""
    return langchain.convert_to_messages(langchain.convert_to_openai_messages(messages))


class _Appender:
    """The usual step, which only adds messages, with no Python code run for each old one.

    Reading an attribute of a Pydantic model costs three times as much as reading its field dict,
    so the dicts of the latest result are kept for the next call. The ids themselves are read
    afresh, because a node may edit one in place. This keeps one conversation alive at most.
    """

    def __init__(self) -> None:
        # Replaced as a whole and never edited, so threads need no lock.
        self._latest: tuple[list[BaseMessage], list[dict[str, Any]]] = [], []

    def append(self, old: Any, updates: list[BaseMessage]) -> list[BaseMessage] | None:
        """The longer list, or None if the merge has more to do than append."""
        ids = {update.id for update in updates if not isinstance(update, RemoveMessage)}
        if len(ids) != len(updates) or not isinstance(old, list):
            return None
        known, fields = self._latest
        if len(known) > len(old):  # A retry or a fork starts again from an earlier list.
            known, fields = known[: len(old)], fields[: len(old)]
        # `==` skips identical items but is slow on equal copies, which the ends give away.
        if not (known and old[0] is known[0] and old[-1] is known[-1] and old == known):
            if not _are_whole_messages(old):
                return None
            known, fields = old, list(map(vars, old))
        ids.add(None)  # An old message without an id must be given one.
        if not ids.isdisjoint(map(itemgetter("id"), fields)):
            return None
        self._latest = known + updates, fields + list(map(vars, updates))
        return old + updates


_appender = _Appender()


def _are_whole_messages(items: list[Any]) -> bool:
    return all(
        issubclass(kind, BaseMessage) and not issubclass(kind, BaseMessageChunk)
        for kind in set(map(type, items))
    )


def _whole_message(item: Any) -> BaseMessage:
    return langchain.message_chunk_to_message(langchain.convert_to_messages([item])[0])
