"""What tools return: checking it, and making a node's update of it."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from langchain_core.messages import RemoveMessage, ToolCall, ToolMessage, convert_to_messages
from langchain_core.tools.base import TOOL_MESSAGE_BLOCK_TYPES

from forkpoint.constants import REMOVE_ALL_MESSAGES
from forkpoint.types import Command, Send


def msg_content_output(output: Any) -> str | list[Any]:
    """A tool's `output` as content that providers accept: text, content blocks, or else JSON."""
    if isinstance(output, str) or (isinstance(output, list) and all(map(_is_block, output))):
        return output
    try:
        return json.dumps(output, ensure_ascii=False)
    except (TypeError, ValueError):
        return str(output)


def _is_block(item: Any) -> bool:
    return isinstance(item, dict) and item.get("type") in TOOL_MESSAGE_BLOCK_TYPES


def convert_content(output: Any) -> None:
    """Apply `msg_content_output` to the messages that a tool returned."""
    for item in output if isinstance(output, list) else [output]:
        if isinstance(item, ToolMessage):
            item.content = msg_content_output(item.content)


def checked(output: Any, call: ToolCall, key: str | None) -> list[Any]:
    """One call's messages and commands. `key` is None when the state is a bare message list."""
    items = output if isinstance(output, list) else [output]
    if isinstance(output, ToolMessage):
        return items
    if not all(isinstance(i, ToolMessage | Command) for i in items):
        raise TypeError(
            f"Tool {call['name']!r} returned a {type(output).__name__} that is not made of "
            "ToolMessage and Command objects. Return those, or plain content."
        )
    items = [_with_own_messages(item, key) for item in items]
    messages = [message for item in items for message in _messages_in(item, call, key)]
    answers = [m for m in messages if isinstance(m, ToolMessage) and m.tool_call_id == call["id"]]
    for answer in answers:
        answer.name = call["name"]
    # Model providers reject a conversation in which a call has no answer, or two.
    if len(answers) != 1 and _needs_an_answer(items, messages):
        raise ValueError(
            f"Tool {call['name']!r} returned {len(answers)} ToolMessages with the id of its call, "
            "and must return one. Put ToolMessage(..., tool_call_id=...) in the Command's update; "
            "a parameter annotated with InjectedToolCallId gets the id."
        )
    return items


def _with_own_messages(item: Any, key: str | None) -> Any:
    """Copy a command's ToolMessages before they get a name: a stream or the tool may hold them."""
    update = getattr(item, "update", None)
    messages = update.get(key) if isinstance(update, dict) else update
    if not isinstance(messages, list):
        return item
    copies = [m.model_copy() if isinstance(m, ToolMessage) else m for m in messages]
    return replace(item, update={**update, key: copies} if isinstance(update, dict) else copies)


def _messages_in(item: Any, call: ToolCall, key: str | None) -> list[Any]:
    if isinstance(item, ToolMessage):
        return [item]
    if item.update is None:
        return []
    if isinstance(item.update, Mapping) and key is not None:
        messages = item.update.get(key, [])
    elif isinstance(item.update, list) and key is None:
        messages = item.update
    elif isinstance(item.update, Mapping | list):
        raise ValueError(
            f"Tool {call['name']!r} returned a Command whose update does not fit the state. "
            f"Use {'a list of messages' if key is None else 'a dict'}."
        )
    else:
        messages = getattr(item.update, key or "messages", [])
    return convert_to_messages(messages if isinstance(messages, list | tuple) else [messages])


def _needs_an_answer(items: list[Any], messages: list[Any]) -> bool:
    if any(isinstance(m, RemoveMessage) and m.id == REMOVE_ALL_MESSAGES for m in messages):
        return False
    return any(
        isinstance(item, ToolMessage) or (item.graph is None and item.update is not None)
        for item in items
    )


def node_output(items: list[Any], key: str | None) -> Any:
    """One update if there are only messages, and otherwise a list of updates and commands."""
    if not any(isinstance(item, Command) for item in items):
        return items if key is None else {key: items}
    output: list[Any] = []
    upward: list[Command[Any]] = []
    has_sends = any(isinstance(to, Send) for i in items if _is_upward(i) for to in _targets(i))
    for item in items:
        if not isinstance(item, Command):
            output.append([item] if key is None else {key: [item]})
        else:
            (upward if has_sends and _is_upward(item) else output).append(item)
    return [*output, _together(upward)] if upward else output


def _is_upward(item: Any) -> bool:
    return isinstance(item, Command) and item.graph == Command.PARENT


def _targets(command: Command[Any]) -> list[Any]:
    return list(command.goto) if isinstance(command.goto, list | tuple | set) else [command.goto]


def _together(commands: list[Command[Any]]) -> Command[Any]:
    """Only one command can leave a subgraph, so parallel hand-offs travel as one."""
    goto = [target for command in commands for target in _targets(command)]
    updates: list[Command[Any]] = [Command(update=c.update) for c in commands if c.update]
    update = updates[0].update if len(updates) == 1 else updates or None
    return Command(graph=Command.PARENT, goto=goto, update=update)
