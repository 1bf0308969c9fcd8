"""Records tool calls, and answers them in a recorded replay."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import wraps
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool

from forkpoint.engine.calls.call_key import call_key, code_digest
from forkpoint.engine.calls.recorded_calls import Call, CallSite, current_site
from forkpoint.engine.langgraph_values import is_command_class
from forkpoint.errors import UnstorableValueError
from forkpoint.interop.langchain.call_sites import attached_site
from forkpoint.types import Command

_HANDOFF = "__handoff_destination"
"""In the metadata of supervisor's and swarm's handoff tools. They only route, so they run again."""
_wrapping = threading.Lock()


@dataclass
class ToolRecording:
    is_reused: bool = False
    result: Any = None


@contextmanager
def recording_of(
    site: CallSite | None, tool: Any, arguments: Any, call_id: str | None
) -> Iterator[ToolRecording]:
    """Unless the result is reused, the block runs the tool and sets it."""
    recording, call = ToolRecording(), None
    if isinstance(tool, BaseTool) and _HANDOFF not in (tool.metadata or ()):
        call = Call.begin(site, "tool", tool.name, lambda: _inputs(tool, arguments, call_id))
    if call is None:
        yield recording
        return
    if call.is_reused:
        recording = ToolRecording(True, call.recorded_value())
        # The last one answers the call, whose id may be new. Any others are history.
        for message in list(_tool_messages(recording.result))[-1:]:
            message.tool_call_id = call_id or message.tool_call_id
    with call:
        yield recording
    call.end(recording.result)


def _inputs(tool: Any, arguments: Any, call_id: str | None) -> Any:
    functions = [getattr(tool, name, None) for name in ("func", "coroutine")]
    code = [code_digest(f) for f in functions if f] or [
        code_digest(tool._run),
        code_digest(tool._arun),
    ]
    if isinstance(arguments, dict):
        arguments = {name: _identity(value) for name, value in sorted(arguments.items())}
    # Without a call id, a tool returns its bare result and not a message.
    return (tool.name, code, arguments, *(["bare"] if call_id is None else []))


def _identity(argument: Any) -> Any:
    """Of what an engine injects, only the state tells two calls apart."""
    if isinstance(argument, getattr(sys.modules.get("langgraph.store.base"), "BaseStore", ())):
        return None
    if not any(base.__name__ == "ToolRuntime" for base in type(argument).__mro__):
        return argument
    if not isinstance(argument.state, dict):
        return argument.state
    digests = {}
    for key, value in sorted(argument.state.items()):
        with suppress(UnstorableValueError):  # It is never stored either, such as a client.
            digests[key] = call_key(value)
    return digests


def _tool_messages(result: Any) -> Iterator[ToolMessage]:
    if isinstance(result, ToolMessage):
        yield result
    elif isinstance(result, Command) or is_command_class(type(result)):
        yield from _tool_messages(result.update)
    elif isinstance(result, list | dict):
        for part in result.values() if isinstance(result, dict) else result:
            yield from _tool_messages(part)


def wrap_tools() -> None:
    """Outside a run that records, the wrappers only pass a call on."""
    with _wrapping:
        run, arun = BaseTool.run, BaseTool.arun
        if getattr(run, "_records_calls", False):
            return

        def recording(tool: BaseTool, given: Any, options: dict[str, Any]) -> Any:
            site = None if current_site() else attached_site()
            return recording_of(site, tool, given, options.get("tool_call_id"))

        @wraps(run)
        def recorded_run(self: BaseTool, tool_input: Any, *args: Any, **options: Any) -> Any:
            with recording(self, tool_input, options) as call:
                if not call.is_reused:
                    call.result = run(self, tool_input, *args, **options)
            return call.result

        @wraps(arun)
        async def recorded_arun(self: BaseTool, tool_input: Any, *args: Any, **options: Any) -> Any:
            with recording(self, tool_input, options) as call:
                if not call.is_reused:
                    call.result = await arun(self, tool_input, *args, **options)
            return call.result

        vars(recorded_run)["_records_calls"] = True
        for name, wrapper in (("run", recorded_run), ("arun", recorded_arun)):
            setattr(BaseTool, name, wrapper)
