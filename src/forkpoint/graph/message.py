"""A conversation as state: the `add_messages` reducer and `MessagesState`."""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias, TypedDict, overload

from forkpoint.active_task import current_task
from forkpoint.constants import REMOVE_ALL_MESSAGES
from forkpoint.errors import MissingExtraError

if TYPE_CHECKING:
    from forkpoint.interop.langchain.messages import AnyMessage
else:
    # Schemas are inspected at run time, which must not load langchain-core.
    AnyMessage = Any

__all__ = [
    "REMOVE_ALL_MESSAGES",
    "AnyMessage",
    "MessageGraph",  # noqa: F822
    "Messages",
    "MessagesState",
    "add_messages",
    "push_message",
]

Messages: TypeAlias = Any
"""What `add_messages` takes: a message, a string, a tuple or a dict, or a list of them."""


_Format = Literal["langchain-openai"]


@overload
def add_messages(*, format: _Format | None = None) -> Callable[[Any, Any], list[AnyMessage]]: ...
@overload
def add_messages(left: Any, right: Any, *, format: _Format | None = None) -> list[AnyMessage]: ...
def add_messages(left: Any = None, right: Any = None, *, format: _Format | None = None) -> Any:
    """Merge the messages `right` into `left` by id, and return a new list.

    Each side is a list or a single item: a message, a string, a `(role, content)` tuple or a
    dict. A message without an id is given one. A known id replaces that message where it stands,
    a new id is appended, and a `RemoveMessage` deletes its id.

    `format="langchain-openai"` rewrites the result's content as OpenAI's API expects it. Called
    with `format` alone, this returns a reducer that applies it.
    """
    if left is None and right is None:
        return partial(add_messages, format=format)
    if left is None or right is None:
        side = "left" if left is None else "right"
        raise ValueError(f"add_messages got None as {side!r}. Pass [] for no messages.")
    messages = _interop()
    updates = messages.normalized(right)
    restart = messages.after_removal_of(REMOVE_ALL_MESSAGES, updates)
    if restart is not None:
        return restart
    merged = messages.merged(left, updates)
    if not format:
        return merged
    if format != "langchain-openai":
        raise ValueError(f"add_messages has no format {format!r}. Use 'langchain-openai' or None.")
    return messages.in_openai_format(merged)


def push_message(message: Any, *, state_key: str | None = "messages") -> Any:
    """Send a message to the `messages` stream now, from inside a node, and return it.

    Args:
        message: A message or a dict, with an id.
        state_key: The key that also gets it, once the node has succeeded. None for no key.
    """
    from forkpoint.interop.langchain.token_stream import push

    scope = current_task("push_message()")
    message = push(scope, message)
    while scope.outer and scope.failure is None:  # An @task writes through its node.
        scope = scope.outer
    if state_key and scope.node.to_writes is None:
        vars(scope).setdefault("pushed", []).append((state_key, message))
    return message


@cache
def _interop() -> Any:
    try:
        from forkpoint.interop.langchain import messages
    except ImportError as error:
        raise MissingExtraError.of("add_messages", "langchain") from error
    return messages


def _identified(update: Any) -> Any:
    return _interop().identified(update)


class MessagesState(TypedDict):
    """A state that holds a conversation. Subclass it to add keys."""

    messages: Annotated[list[AnyMessage], add_messages]


def __getattr__(name: str) -> Any:
    """`MessageGraph` is a `StateGraph`, whose module imports this one."""
    if name != "MessageGraph":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return sys.modules["forkpoint.graph"].MessageGraph
