"""Records tool calls, and answers them in a recorded replay."""

import asyncio
import json
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial, wraps
from inspect import isawaitable
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool

from forkpoint.engine.calls.call_key import call_key, code_digest
from forkpoint.engine.calls.recorded_calls import (
    ARGUMENTS,
    Call,
    CallInputs,
    CallSite,
    current_site,
)
from forkpoint.engine.langgraph_values import is_command_class
from forkpoint.errors import UnstorableValueError
from forkpoint.interop.langchain.call_sites import attached_site
from forkpoint.types import Command

_HANDOFF = "__handoff_destination"
"""In the metadata of supervisor's and swarm's handoff tools. They only route, so they run again."""
_wrapping = threading.Lock()


@dataclass
class ToolRecording:
    is_answered: bool = False
    """By the recording or a stub, so the tool must not run."""
    result: Any = None
    call_id: str | None = None
    name: str = ""

    def answer(self, value: Any) -> None:
        """Take what a stub returned, as the tool's own result would be taken."""
        if isawaitable(value):
            value = _result_of(value)
        is_final = isinstance(value, ToolMessage | Command) or is_command_class(type(value))
        if self.call_id is not None and not is_final:
            text = (
                value
                if isinstance(value, str)
                else json.dumps(value, ensure_ascii=False, default=str)
            )
            value = ToolMessage(text, tool_call_id=self.call_id, name=self.name)
        self.result = value

    async def settle(self) -> None:
        """Await an async stub."""
        if self.is_answered and isawaitable(self.result):
            self.result = await self.result


@contextmanager
def recording_of(
    site: CallSite | None, tool: Any, arguments: Any, call_id: str | None
) -> Iterator[ToolRecording]:
    """Unless the call is answered, the block runs the tool and sets the result."""
    recording, call = ToolRecording(), None
    if isinstance(tool, BaseTool) and _HANDOFF not in (tool.metadata or ()):
        given = tool, arguments, call_id
        call = Call.begin(
            site, "tool", tool.name, partial(_inputs, *given), partial(_format_1_inputs, *given)
        )
    if call is None:
        yield recording
        return
    with call:
        if call.is_reused:
            recording = ToolRecording(True, call.recorded_value())
        elif call.stub:
            own = _own_arguments(tool, arguments)
            value = call.stub(**own) if isinstance(own, dict) else call.stub(own)
            recording = ToolRecording(True, value, call_id, tool.name)
        yield recording
        if call.stub:
            recording.answer(recording.result)
    # The last one answers the call, whose id may be new. Any others are history.
    for message in list(_tool_messages(recording.result))[-1:] if recording.is_answered else ():
        message.tool_call_id = call_id or message.tool_call_id
    call.end(recording.result)


def _result_of(pending: Any) -> Any:
    """Run an async stub for a tool that was called sync. This thread may have a running loop."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(copy_context().run, asyncio.run, pending).result()


def _code(tool: Any) -> list[bytes]:
    functions = [getattr(tool, name, None) for name in ("func", "coroutine")]
    return [code_digest(f) for f in [*filter(None, functions)] or (tool._run, tool._arun)]


def _own_arguments(tool: BaseTool, arguments: Any) -> Any:
    """Those that a model gives, and not the engine."""
    if not isinstance(arguments, dict) or isinstance(tool.args_schema, dict):
        return arguments
    names = tool.args
    return {name: value for name, value in sorted(arguments.items()) if name in names}


def _inputs(tool: BaseTool, arguments: Any, call_id: str | None) -> CallInputs:
    own, injected = _own_arguments(tool, arguments), {}
    if isinstance(arguments, dict):
        own = dict(sorted(own.items()))
        others = sorted(arguments.keys() - own.keys())
        injected = {n: _identity(arguments[n]) for n in others if arguments[n] is not call_id}
    # Without a call id, a tool returns its bare result and not a message.
    return CallInputs({ARGUMENTS: own}, (tool.name, _code(tool), injected, call_id is None))


def _format_1_inputs(tool: BaseTool, arguments: Any, call_id: str | None) -> Any:
    is_tool_call = call_id is not None and isinstance(arguments, dict)
    return tool.name, _code(tool), dict(sorted(arguments.items())) if is_tool_call else None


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
                if not call.is_answered:
                    call.result = run(self, tool_input, *args, **options)
            return call.result

        @wraps(arun)
        async def recorded_arun(self: BaseTool, tool_input: Any, *args: Any, **options: Any) -> Any:
            with recording(self, tool_input, options) as call:
                if not call.is_answered:
                    call.result = await arun(self, tool_input, *args, **options)
                await call.settle()
            return call.result

        vars(recorded_run)["_records_calls"] = True
        for name, wrapper in (("run", recorded_run), ("arun", recorded_arun)):
            setattr(BaseTool, name, wrapper)
