"""Records tool calls, and answers them in a recorded replay."""

import asyncio
import json
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from functools import partial, wraps
from inspect import isawaitable
from typing import Any
from weakref import WeakKeyDictionary

from langchain_core.messages import ToolMessage
from langchain_core.tools.base import BaseTool

from forkpoint.active_task import active_task
from forkpoint.engine.calls.call_key import code_digest, inputs_digest
from forkpoint.engine.calls.recorded_calls import (
    ARGUMENTS,
    Call,
    CallInputs,
    CallSite,
)
from forkpoint.engine.langgraph_values import is_command_class
from forkpoint.engine.secrets import LEFT_OUT, without_secrets
from forkpoint.errors import UnstorableValueError
from forkpoint.interop.langchain.call_sites import find_site
from forkpoint.store.operations import api_of
from forkpoint.types import Command

_HANDOFF = "__handoff_destination"
"""In the metadata of supervisor's and swarm's handoff tools. They only route, so they run again."""
_wrapping = threading.Lock()
_claimed: ContextVar[Any] = ContextVar("forkpoint_claimed_tool", default=None)
"""The tool whose call a ToolNode records itself, since a subclass may never reach `run`."""
_parameters: WeakKeyDictionary[type, frozenset[str]] = WeakKeyDictionary()
"""By a tool's schema. Working them out takes LangChain milliseconds."""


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
    site: CallSite | None, tool: Any, arguments: Any, call_id: str | None, claims: bool = True
) -> Iterator[ToolRecording]:
    """Unless the call is answered, the block runs the tool and sets the result."""
    recording, call = ToolRecording(), None
    if isinstance(tool, BaseTool) and _HANDOFF not in (tool.metadata or ()):
        given = tool, arguments, call_id
        call = Call.begin(
            site, "tool", tool.name, partial(_inputs, *given), partial(_format_1_inputs, *given)
        )
    if call is None:
        with _claiming(None):
            yield recording
        return
    with call, _claiming(tool if claims else None):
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


@contextmanager
def _claiming(tool: BaseTool | None) -> Iterator[None]:
    token = _claimed.set(tool)
    try:
        yield
    finally:
        _claimed.reset(token)


def _result_of(pending: Any) -> Any:
    """Run an async stub for a tool that was called sync. This thread may have a running loop."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(copy_context().run, asyncio.run, pending).result()


def _code(tool: Any, class_lines: bool) -> list[bytes]:
    functions = [*filter(None, (getattr(tool, name, None) for name in ("func", "coroutine")))]
    return [code_digest(f, class_lines) for f in functions or (tool._run, tool._arun)]


def _own_arguments(tool: BaseTool, arguments: Any) -> Any:
    """The arguments that a model gives, without those that the engine injects."""
    if not isinstance(arguments, dict):
        return arguments
    given = sorted(arguments.items())
    if isinstance(schema := tool.args_schema, dict):
        return {name: v for name, v in given if not (_is_store(v) or _is_runtime(v))}
    if (names := _parameters.get(schema or type(tool))) is None:
        names = _parameters[schema or type(tool)] = frozenset(tool.args)
    return {name: value for name, value in given if name in names and not _is_runtime(value)}


def _inputs(tool: BaseTool, arguments: Any, call_id: str | None) -> CallInputs:
    own, injected, left_out = _own_arguments(tool, arguments), {}, list[str]()
    if isinstance(arguments, dict):
        for name in sorted(arguments.keys() - own.keys()):
            if not (isinstance(value := arguments[name], str) and value == call_id):
                injected[name] = _identity(value)
    # A model's arguments are in its stored reply anyway. A node's own may hold a credential.
    shown = own if call_id else without_secrets(own, left_out)
    # Without a call id, a tool returns its bare result and not a message.
    rest = tool.name, _code(tool, False), injected, call_id is None, own if left_out else None
    return CallInputs({ARGUMENTS: None if shown is LEFT_OUT else shown}, rest)


def _format_1_inputs(tool: BaseTool, arguments: Any, call_id: str | None) -> Any:
    is_tool_call = call_id is not None and isinstance(arguments, dict)
    return tool.name, _code(tool, True), dict(sorted(arguments.items())) if is_tool_call else None


def _is_store(argument: Any) -> bool:
    store = (scope := active_task.get()) and scope.frame.options.store
    return api_of(argument) is not None or (store is not None and argument is store)


def _is_runtime(argument: Any) -> bool:
    return any(base.__name__ == "ToolRuntime" for base in type(argument).__mro__)


def _identity(argument: Any) -> Any:
    """Of what an engine injects, only the state tells two calls apart."""
    if _is_store(argument):
        return None
    if not _is_runtime(argument):
        return _without_managed(argument)
    state = _without_managed(argument.state)
    if not isinstance(state := getattr(state, "__dict__", None) or state, dict):
        return state
    digests = {}
    for key, value in sorted(state.items()):
        with suppress(UnstorableValueError):  # It is never stored either, such as a client.
            digests[key] = inputs_digest(value)
    return digests


def _without_managed(state: Any) -> Any:
    """A replay has other remaining steps, which count from its start, and no untracked values."""
    scope = active_task.get()
    managed = scope.frame.blueprint.managed_keys if scope else {"remaining_steps"}
    if scope and scope.frame.untracked:
        managed = managed | scope.frame.untracked.keys
    values = state if isinstance(state, dict) else getattr(state, "__dict__", {})
    if managed.isdisjoint(values):
        return state
    return {key: value for key, value in values.items() if key not in managed}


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
            site = None if _claimed.get() is tool else find_site(options.get("config"))
            return recording_of(site, tool, given, options.get("tool_call_id"), claims=False)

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
