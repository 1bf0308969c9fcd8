"""`ToolNode`, what it gives to tools and wrappers, and `tools_condition`."""

import warnings
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

from langchain_core.messages import AIMessage, ToolCall, ToolMessage
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.runnables.config import ensure_config, get_executor_for_config, run_in_executor
from langchain_core.runnables.utils import gather_with_concurrency
from langchain_core.tools import BaseTool
from langchain_core.tools import tool as make_tool
from pydantic import ValidationError
from typing_extensions import TypedDict

from forkpoint.active_task import active_task
from forkpoint.engine.blueprint import View
from forkpoint.engine.driver.effects import Either, Program, acomplete, complete
from forkpoint.engine.frame import SCOPE_KEY, Scope, strand
from forkpoint.engine.langgraph_values import native
from forkpoint.errors import is_invalid_resume
from forkpoint.interop.langchain.call_sites import find_site
from forkpoint.interop.langchain.tool_arguments import (
    InjectedState,
    InjectedStore,
    ToolArguments,
    ToolRuntime,
)
from forkpoint.interop.langchain.tool_errors import (
    INVALID_TOOL_NAME_ERROR_TEMPLATE,
    TOOL_CALL_ERROR_TEMPLATE,
    TOOL_INVOCATION_ERROR_TEMPLATE,
    ErrorSetting,
    ToolInvocationError,
    failure,
    policy_for,
    report_bad_arguments,
)
from forkpoint.interop.langchain.tool_recording import recording_of
from forkpoint.interop.langchain.tool_results import (
    checked,
    convert_content,
    msg_content_output,
    node_output,
)
from forkpoint.runtime import Runtime
from forkpoint.storage.records import TaskKind
from forkpoint.types import Command

__all__ = [
    "INVALID_TOOL_NAME_ERROR_TEMPLATE",
    "TOOL_CALL_ERROR_TEMPLATE",
    "TOOL_INVOCATION_ERROR_TEMPLATE",
    "AsyncToolCallWrapper",
    "InjectedState",
    "InjectedStore",
    "ToolCallRequest",
    "ToolCallWithContext",
    "ToolCallWrapper",
    "ToolInvocationError",
    "ToolNode",
    "ToolRuntime",
    "msg_content_output",
    "tools_condition",
]

ToolCallWithContext = TypedDict(  # A class body would mangle the name `__type`.
    "ToolCallWithContext",
    {"__type": Literal["tool_call_with_context"], "tool_call": ToolCall, "state": Any},
)
ToolCallWithContext.__doc__ = "For `Send`: one tool call, and the state that its tool is to see."


@dataclass
class ToolCallRequest:
    """One tool call, as `wrap_tool_call` gets it.

    Attributes:
        tool_call: The model's call, without injected arguments.
        tool: The tool to run, or None if the node has none of that name.
        state: The state that the tool will see.
        runtime: What a `ToolRuntime` parameter will get.
    """

    tool_call: ToolCall
    tool: BaseTool | None
    state: Any
    runtime: ToolRuntime[Any, Any]

    def override(self, **overrides: Any) -> "ToolCallRequest":
        """Return a copy with the `tool_call`, `tool` or `state` in `overrides`."""
        if "state" in overrides and isinstance(self.runtime, ToolRuntime):
            runtime = overrides.get("runtime", self.runtime)
            overrides["runtime"] = replace(runtime, state=overrides["state"])
        return replace(self, **overrides)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            warnings.warn(
                f"Setting attribute {name!r} on ToolCallRequest is deprecated. "
                f"Pass on request.override({name}=...).",
                DeprecationWarning,
                stacklevel=2,
            )
        super().__setattr__(name, value)


_Answer: TypeAlias = ToolMessage | Command[Any]
ToolCallWrapper: TypeAlias = Callable[
    [ToolCallRequest, Callable[[ToolCallRequest], _Answer]], _Answer
]
AsyncToolCallWrapper: TypeAlias = Callable[
    [ToolCallRequest, Callable[[ToolCallRequest], Awaitable[_Answer]]], Awaitable[_Answer]
]


class _Job(NamedTuple):
    request: ToolCallRequest
    number: int
    """Its position among the calls, which keeps each call's interrupts apart."""
    key: str | None
    """The key that messages go under, or None if the state is a bare list."""


class ToolNode(Runnable[Any, Any]):
    """Runs the tool calls of the latest AI message in parallel, and answers them in call order.

    The input is a state with messages under `messages_key`, a list of messages, or a list of tool
    calls, as in `Send("tools", [call])`. With bare calls, tools get the graph's state.

    A call to an unknown tool is always answered with an error message. For other failures,
    `handle_tool_errors` decides:

    - by default, bad arguments are answered and a tool's own exception is raised;
    - `True` answers every exception, and `False` none;
    - a string is the answer to every exception;
    - an exception class, or a tuple of them, answers only those;
    - a function writes the answer, for the exceptions that its parameter is annotated with.

    An interrupt is never treated as a failure.

    Args:
        tools: LangChain tools, or functions to make into tools.
        name: The node's name.
        tags: Added to the config of each tool call.
        handle_tool_errors: See above.
        messages_key: The state key that holds the conversation.
        wrap_tool_call: Gets each call's `ToolCallRequest` and a function that runs a request, and
            returns the call's ToolMessage or Command. It may run it any number of times. Unless
            `handle_tool_errors` is False or the default, any exception from it is answered.
        awrap_tool_call: Its async form. Async runs prefer it, and sync runs do not use it.

    Example:
        builder.add_node("tools", ToolNode([search]))
        builder.add_conditional_edges("model", tools_condition).add_edge("tools", "model")
    """

    _in_agent = False

    def __init__(
        self,
        tools: Sequence[BaseTool | Callable[..., Any]],
        *,
        name: str = "tools",
        tags: list[str] | None = None,
        handle_tool_errors: ErrorSetting = report_bad_arguments,
        messages_key: str = "messages",
        wrap_tool_call: ToolCallWrapper | None = None,
        awrap_tool_call: AsyncToolCallWrapper | None = None,
    ) -> None:
        self.name = name
        self.tags = tags
        converted = [tool if isinstance(tool, BaseTool) else make_tool(tool) for tool in tools]
        self.tools_by_name = {tool.name: tool for tool in converted}
        self._arguments = {tool.name: ToolArguments(tool, self._in_agent) for tool in converted}
        self._policy = policy_for(handle_tool_errors)
        self._messages_key = messages_key
        self._wrap, self._awrap = wrap_tool_call, awrap_tool_call
        self._needs_async = awrap_tool_call is not None and wrap_tool_call is None

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        """Run the tool calls in `input`, and return an update with their ToolMessages.

        Args:
            input: A state, a list of messages, a list of tool calls or a `ToolCallWithContext`.
            config: Passed on to each tool. Its `max_concurrency` limits the calls.
            kwargs: Accepted for compatibility, and unused.
        """
        config = ensure_config(config)
        jobs, key = self._plan(input, config)
        if len(jobs) == 1:
            return _update([self._run(jobs[0])], key)
        # This executor gives each call a copy of the context, where the run is found.
        with get_executor_for_config(config) as threads:
            return _update(list(threads.map(self._run, jobs)), key)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        """The async form of `invoke`."""
        config = ensure_config(config)
        jobs, key = self._plan(input, config)
        limit = config.get("max_concurrency")
        return _update(await gather_with_concurrency(limit, *map(self._arun, jobs)), key)

    def _plan(self, input: Any, config: RunnableConfig) -> tuple[list[_Job], str | None]:
        configurable = config.get("configurable", {})
        scope = configurable.get(SCOPE_KEY) or active_task.get()
        key: str | None = self._messages_key
        if isinstance(input, dict) and input.get("__type") == "tool_call_with_context":
            calls, state = [input["tool_call"]], input["state"]
        elif isinstance(input, list) and input and _is_tool_call(input[-1]):
            calls, state = input, _graph_state(scope) if scope else {}
        else:
            calls, state = self._latest_calls(input), input
            key = None if isinstance(input, list) else key
        # In a graph of LangGraph's, the runtime is in the config.
        runtime = scope.runtime if scope else configurable.get("__pregel_runtime") or Runtime()
        requests = [self._request(call, state, config, runtime) for call in calls]
        return [_Job(request, number, key) for number, request in enumerate(requests)], key

    def _latest_calls(self, state: Any) -> list[ToolCall]:
        for message in reversed(_messages_of(state, self._messages_key, f"ToolNode {self.name!r}")):
            if isinstance(message, AIMessage):
                return message.tool_calls
        raise ValueError(
            f"ToolNode {self.name!r} found no AI message to take tool calls from. "
            "Route to it only after a model has answered, as tools_condition does."
        )

    def _request(
        self, call: ToolCall, state: Any, config: RunnableConfig, runtime: Runtime[Any]
    ) -> ToolCallRequest:
        config = config.copy()
        config["tags"] = [*config.get("tags", []), *(self.tags or [])]
        config["metadata"] = {**config.get("metadata", {}), "lc_tool_call_id": call["id"]}
        # These identify one run, and each call is a run of its own.
        config.pop("run_id", None)
        config.pop("run_name", None)
        given = ToolRuntime(
            state=state,
            context=runtime.context,
            config=config,
            stream_writer=runtime.stream_writer,
            tool_call_id=call["id"],
            store=runtime.store,
            tools=list(self.tools_by_name.values()),
            execution_info=getattr(runtime, "execution_info", None),
            server_info=getattr(runtime, "server_info", None),
        )
        return ToolCallRequest(call, self.tools_by_name.get(call["name"]), state, given)

    def _run(self, job: _Job) -> Any:
        def execute(request: ToolCallRequest) -> Any:
            return complete(self._execute(job, request))

        return complete(self._outcome(job, self._wrap, execute))

    async def _arun(self, job: _Job) -> Any:
        async def execute(request: ToolCallRequest) -> Any:
            if _is_sync(request.tool):
                return await _on_thread(complete, self._execute(job, request))
            return await acomplete(self._execute(job, request))

        if self._awrap is None and (self._wrap or _is_sync(job.request.tool)):
            return await _on_thread(self._run, job)
        return await acomplete(self._outcome(job, self._awrap, execute))

    def _outcome(self, job: _Job, wrapper: Any, execute: Callable[..., Any]) -> Program[Any]:
        """A call's answer. Its failure is a value too, so that no sibling is left running."""
        try:
            with strand(f"tool{job.number}"):
                if wrapper is None:
                    return (yield from self._execute(job, job.request))
                wrapped = partial(wrapper, job.request, execute)
                try:
                    answer = yield Either(wrapped, wrapped)
                except Exception as error:
                    return self._policy.around_wrapper().answer(error, job.request.tool_call)
        except Exception as error:
            return error
        if answer is None or isinstance(answer, Awaitable):
            getattr(answer, "close", bool)()
            return TypeError(
                f"The wrapper of ToolNode {self.name!r} gave no ToolMessage or Command. Return "
                "execute(request) from wrap_tool_call, or await it in awrap_tool_call."
            )
        return native(answer)

    def _execute(self, job: _Job, request: ToolCallRequest) -> Program[Any]:
        call, config = request.tool_call, job.request.runtime.config
        tool = request.tool or self.tools_by_name.get(call["name"])
        if tool is None:
            known = ", ".join(self.tools_by_name) or "none"
            names = {"requested_tool": call["name"], "available_tools": known}
            return failure(call, INVALID_TOOL_NAME_ERROR_TEMPLATE.format(**names))
        arguments = self._arguments.get(tool.name)
        if arguments is None or arguments.tool is not tool:
            arguments = self._arguments[tool.name] = ToolArguments(tool, self._in_agent)
        completed = arguments.completed(call, request.runtime, self._messages_key)
        try:
            try:
                result = yield from _call(tool, completed, config)
            except ValidationError as error:
                if is_invalid_resume(error) or not (
                    mistakes := arguments.mistakes(error, completed)
                ):
                    raise
                raise ToolInvocationError(call["name"], error, call["args"], mistakes) from error
            items = checked(result, call, job.key)
            return items if isinstance(result, list) else items[0]
        except Exception as error:
            return self._policy.answer(error, call)


class AgentToolNode(ToolNode):
    """The node that `create_react_agent` makes of a list of tools. `ToolArguments` says why."""

    _in_agent = True


def _call(tool: BaseTool, call: ToolCall, config: RunnableConfig) -> Program[Any]:
    site = find_site(config)
    with recording_of(site, tool, call["args"], call["id"] or "") as recording:
        if not recording.is_answered:
            forms = partial(tool.invoke, call, config), partial(tool.ainvoke, call, config)
            recording.result = native((yield Either(*forms)))
            # The first release left a list of strings as it was, and its models' keys have that.
            if not (site and any(each.tape and each.tape.has_format_1 for each in site.chain())):
                convert_content(recording.result)
        yield Either(lambda: None, recording.settle)
    return recording.result


def _is_sync(tool: BaseTool | None) -> bool:
    return active_task.get() is not None and getattr(tool, "coroutine", False) is None


async def _on_thread(function: Callable[[Any], Any], argument: Any) -> Any:
    """Sync code cannot be cancelled, so the run keeps its lease until that code ends."""
    if scope := active_task.get():
        return await run_in_executor(None, scope.frame.run.thread_calls.call, function, argument)
    return await run_in_executor(None, function, argument)


def _graph_state(scope: Scope) -> Any:
    """What a sent task would have got without its argument. For any other task, every key."""
    frame = scope.frame
    is_sent = scope.outer is None and frame.position.tasks[scope.index].kind in TaskKind.SENT
    view = scope.node.view if is_sent else View(frame.blueprint.state_keys)
    return frame.read(view, frame.position.values)


def _update(outcomes: list[Any], key: str | None) -> Any:
    items = []
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
        items += outcome if isinstance(outcome, list) else [outcome]
    return node_output(items, key)


def tools_condition(state: Any, messages_key: str = "messages") -> Literal["tools", "__end__"]:
    """Route to the node named "tools" if the last message calls any, and otherwise to END.

    Args:
        state: A state or a list of messages.
        messages_key: The state key that holds the conversation.
    """
    last = _messages_of(state, messages_key, "tools_condition")[-1]
    return "tools" if getattr(last, "tool_calls", None) else "__end__"


def _messages_of(state: Any, key: str, reader: str) -> Any:
    if isinstance(state, list):
        messages: Any = state
    else:
        messages = state.get(key) if isinstance(state, Mapping) else getattr(state, key, None)
    if not messages:
        raise ValueError(
            f"{reader} found no messages under {key!r}. "
            "If the state keeps them under another key, pass that as messages_key."
        )
    return messages


def _is_tool_call(item: Any) -> bool:
    return isinstance(item, dict) and item.get("type") == "tool_call"
