"""The shapes of the interrupts and resume values that agent inboxes exchange."""

from typing import Any, Literal

from typing_extensions import TypedDict, deprecated

from forkpoint.warnings import LangGraphDeprecatedSinceV10

__all__ = ["ActionRequest", "HumanInterrupt", "HumanInterruptConfig", "HumanResponse"]


def _moved(name: str) -> deprecated:
    text: Any = f"{name} has been moved to `langchain.agents.interrupt`. forkpoint still offers it."
    return deprecated(text, category=LangGraphDeprecatedSinceV10)


@_moved("HumanInterruptConfig")
class HumanInterruptConfig(TypedDict):
    """Which kinds of `HumanResponse` the person may give."""

    allow_ignore: bool
    allow_respond: bool
    allow_edit: bool
    allow_accept: bool


@_moved("ActionRequest")
class ActionRequest(TypedDict):
    """An action's name and its arguments."""

    action: str
    args: dict[str, Any]


@_moved("HumanInterrupt")
class HumanInterrupt(TypedDict):
    """A value for `interrupt()` that asks a person about an action."""

    action_request: ActionRequest
    config: HumanInterruptConfig
    description: str | None


class HumanResponse(TypedDict):
    """The resume value. `args` is the text of a "response", or the action after an "edit"."""

    type: Literal["accept", "ignore", "response", "edit"]
    args: str | ActionRequest | None
