"""Records the calls that a ToolNode makes, and answers them in a recorded replay."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from langchain_core.messages import ToolCall, ToolMessage
from langchain_core.tools import BaseTool

from forkpoint.engine.calls.call_key import code_digest
from forkpoint.engine.calls.recorded_calls import Call, current_site
from forkpoint.types import Command


@dataclass
class ToolRecording:
    is_reused: bool = False
    result: Any = None


@contextmanager
def recording_of(tool: Any, tool_call: ToolCall) -> Iterator[ToolRecording]:
    """Unless the result is reused, the block runs the tool and sets it."""
    site = current_site() if isinstance(tool, BaseTool) else None
    call = Call.begin(site, "tool", tool_call["name"], lambda: _inputs(tool, tool_call))
    recording = ToolRecording()
    if call is None:
        yield recording
        return
    if call.is_reused:
        recording = ToolRecording(True, call.recorded_value())
        for message in _tool_messages(recording.result):
            message.tool_call_id = tool_call["id"] or message.tool_call_id
    with call:
        yield recording
    call.end(recording.result)


def _inputs(tool: Any, tool_call: ToolCall) -> Any:
    functions = [getattr(tool, name, None) for name in ("func", "coroutine")]
    code = [code_digest(f) for f in functions if f] or [
        code_digest(tool._run),
        code_digest(tool._arun),
    ]
    return tool.name, code, dict(sorted(tool_call["args"].items()))


def _tool_messages(result: Any) -> Iterator[ToolMessage]:
    """They answer the call that the model made this time, whose id may be new."""
    if isinstance(result, ToolMessage):
        yield result
    elif isinstance(result, Command):
        yield from _tool_messages(result.update)
    elif isinstance(result, list | dict):
        for part in result.values() if isinstance(result, dict) else result:
            yield from _tool_messages(part)
