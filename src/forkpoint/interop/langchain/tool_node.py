"""`ToolNode` and `tools_condition`: running tool calls, checking results, handling errors."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from types import SimpleNamespace, UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

from langchain_core.messages import (
    AIMessage,
    RemoveMessage,
    ToolCall,
    ToolMessage,
    convert_to_messages,
)
from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda
from langchain_core.runnables.config import ensure_config, get_executor_for_config, run_in_executor
from langchain_core.runnables.utils import gather_with_concurrency
from langchain_core.tools import BaseTool, ToolException
from langchain_core.tools import tool as make_tool
from pydantic import ValidationError

from forkpoint.active_task import active_task
from forkpoint.compat import annotations_of, signature_of
from forkpoint.constants import REMOVE_ALL_MESSAGES
from forkpoint.engine.frame import strand
from forkpoint.engine.langgraph_values import native, needs_langgraph
from forkpoint.errors import GraphBubbleUp, UnrecordedCallError
from forkpoint.interop.langchain.call_sites import find_site
from forkpoint.interop.langchain.tool_arguments import ToolArguments
from forkpoint.interop.langchain.tool_recording import ToolRecording, recording_of
from forkpoint.types import Command, Send

ErrorSetting = bool | str | Callable[..., str] | type[Exception] | tuple[type[Exception], ...]


def checked(output: Any, call: ToolCall, key: str | None) -> list[Any]:
    """One call's messages and commands. `key` is None when the state is a bare message list."""
    if isinstance(output, ToolMessage):
        return [output]
    items = output if isinstance(output, list) else [output]
    if not all(isinstance(i, ToolMessage | Command) for i in items):
        raise TypeError(
            f"Tool {call['name']!r} returned a {type(output).__name__} that is not made of "
            "ToolMessage and Command objects. Return those, or plain content."
        )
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
    if all(isinstance(item, ToolMessage) for item in items):
        return items if key is None else {key: items}
    output: list[Any] = []
    upward: list[Command[Any]] = []
    has_sends = any(isinstance(to, Send) for i in items if _is_upward(i) for to in _targets(i))
    for item in items:
        if isinstance(item, ToolMessage):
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


class ToolArgumentsError(ToolException):
    """A model called a tool with arguments that do not fit its schema."""


class ErrorPolicy(NamedTuple):
    handled: tuple[type[Exception], ...]
    describe: Callable[[Exception], str]


def report_bad_arguments(error: ToolArgumentsError) -> str:
    """The default: a model can correct its own arguments, but not a fault in the tool."""
    return _describe(error)


def policy_for(setting: ErrorSetting) -> ErrorPolicy:
    if not setting:
        return ErrorPolicy((), _describe)
    if setting is True:
        return ErrorPolicy((Exception,), _describe)
    if isinstance(setting, str):
        return ErrorPolicy((Exception,), lambda _: setting)
    if isinstance(setting, tuple | type):
        kinds = setting if isinstance(setting, tuple) else (setting,)
        return ErrorPolicy(_exception_classes(kinds), _describe)
    if callable(setting):
        return ErrorPolicy(_accepted_by(setting), setting)
    raise ValueError(
        f"handle_tool_errors cannot be a {type(setting).__name__}. "
        "Use a bool, a message, a function, an exception class or a tuple of them."
    )


def _accepted_by(handler: Callable[..., str]) -> tuple[type[Exception], ...]:
    """A handler's first annotation says which exceptions it is for."""
    if not (inspect.isfunction(handler) or inspect.ismethod(handler)):
        return (Exception,)
    first = next(iter(signature_of(handler).parameters), "")
    # Only this annotation is evaluated, since another may name what only a type checker sees.
    only = SimpleNamespace(__annotations__={first: annotations_of(handler).get(first, Any)})
    hint = get_type_hints(only, inspect.unwrap(handler).__globals__)[first]
    if hint is Any:
        return (Exception,)
    return _exception_classes(get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,))


def _exception_classes(kinds: tuple[Any, ...]) -> tuple[type[Exception], ...]:
    for kind in kinds:
        if not (isinstance(kind, type) and issubclass(kind, Exception)):
            raise ValueError(f"handle_tool_errors names {kind!r}, which is not an exception class.")
    return kinds


def _describe(error: Exception) -> str:
    if isinstance(error, ToolArgumentsError):
        return f"Error: {error}"
    return f"Error: the tool raised {error!r}."


class _Job(NamedTuple):
    """A call that is ready to run. Its failure is a value, so no sibling is left running."""

    call: ToolCall
    tool: Runnable[Any, Any]
    config: RunnableConfig
    number: int
    """Its position among the calls, which keeps each call's interrupts apart."""

    def _recording(self) -> AbstractContextManager[ToolRecording]:
        site = find_site(self.config)
        return recording_of(site, self.tool, self.call["args"], self.call["id"] or "")

    def run(self) -> Any:
        try:
            with strand(f"tool{self.number}"), self._recording() as recording:
                if not recording.is_answered:
                    recording.result = native(self.tool.invoke(self.call, self.config))
            return recording.result
        except Exception as error:
            return error

    async def arun(self) -> Any:
        if (scope := active_task.get()) and getattr(self.tool, "coroutine", False) is None:
            # A sync tool cannot be cancelled, so the run keeps its lease until the tool ends.
            return await run_in_executor(self.config, scope.frame.run.thread_calls.call, self.run)
        try:
            with strand(f"tool{self.number}"), self._recording() as recording:
                if not recording.is_answered:
                    recording.result = native(await self.tool.ainvoke(self.call, self.config))
                await recording.settle()
            return recording.result
        except Exception as error:
            return error


class ToolNode(Runnable[Any, Any]):
    """Runs the tool calls of the latest AI message in parallel, and answers them in call order.

    The input is a state with messages under `messages_key`, a list of messages, or a list of tool
    calls. A call to an unknown tool is always answered with an error message. For other failures,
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

    Example:
        builder.add_node("tools", ToolNode([search]))
        builder.add_conditional_edges("model", tools_condition).add_edge("tools", "model")
    """

    def __init__(
        self,
        tools: Sequence[BaseTool | Callable[..., Any]],
        *,
        name: str = "tools",
        tags: list[str] | None = None,
        handle_tool_errors: ErrorSetting = report_bad_arguments,
        messages_key: str = "messages",
    ) -> None:
        self.name = name
        self.tags = tags
        converted = [tool if isinstance(tool, BaseTool) else make_tool(tool) for tool in tools]
        self.tools_by_name = {tool.name: tool for tool in converted}
        self._arguments = {tool.name: ToolArguments(tool) for tool in converted}
        self._policy = policy_for(handle_tool_errors)
        self._messages_key = messages_key

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        """Run the tool calls in `input`, and return an update with their ToolMessages.

        Args:
            input: A state, a list of messages or a list of tool calls.
            config: Passed on to each tool. Its `max_concurrency` limits the calls.
            kwargs: Accepted for compatibility, and unused.
        """
        config = ensure_config(config)
        jobs, key = self._plan(input, config)
        if len(jobs) == 1:
            return self._answer(jobs, [jobs[0].run()], key)
        # This executor gives each call a copy of the context, where the run is found.
        with get_executor_for_config(config) as threads:
            return self._answer(jobs, list(threads.map(_Job.run, jobs)), key)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        """The async form of `invoke`."""
        config = ensure_config(config)
        jobs, key = self._plan(input, config)
        limit = config.get("max_concurrency")
        return self._answer(jobs, await gather_with_concurrency(limit, *map(_Job.arun, jobs)), key)

    def _plan(self, input: Any, config: RunnableConfig) -> tuple[list[_Job], str | None]:
        """The jobs, and the key that their messages go under: None for a bare list."""
        key = self._messages_key
        if isinstance(input, list) and input and _is_tool_call(input[-1]):
            return [self._job(n, call, None, config) for n, call in enumerate(input)], key
        for message in reversed(_messages_of(input, key, f"ToolNode {self.name!r}")):
            if isinstance(message, AIMessage):
                state = {key: input} if isinstance(input, list) else input
                jobs = [self._job(n, c, state, config) for n, c in enumerate(message.tool_calls)]
                return jobs, None if isinstance(input, list) else key
        raise ValueError(
            f"ToolNode {self.name!r} found no AI message to take tool calls from. "
            "Route to it only after a model has answered, as tools_condition does."
        )

    def _job(self, number: int, call: ToolCall, state: Any, config: RunnableConfig) -> _Job:
        config = config.copy()
        config["tags"] = [*config.get("tags", []), *(self.tags or [])]
        # These identify one run, and each call is a run of its own.
        config.pop("run_id", None)
        config.pop("run_name", None)
        tool = self.tools_by_name.get(call["name"])
        if tool is None:
            return _Job(call, RunnableLambda(self._refuse, name=call["name"]), config, number)
        if call["name"] not in self._arguments:  # It was added to tools_by_name later.
            self._arguments[call["name"]] = ToolArguments(tool)
        call = self._arguments[call["name"]].completed(call, state)
        return _Job(call, tool, config, number)

    def _refuse(self, call: ToolCall) -> ToolMessage:
        known = ", ".join(self.tools_by_name) or "none"
        return _failure(call, f"Error: no tool is named {call['name']!r}. Available: {known}.")

    def _answer(self, jobs: list[_Job], outcomes: list[Any], key: str | None) -> Any:
        items = []
        for job, outcome in zip(jobs, outcomes, strict=True):
            try:
                if isinstance(outcome, Exception):
                    raise self._explained(outcome, job.call)
                items += checked(outcome, job.call, key)
            except (GraphBubbleUp, UnrecordedCallError):
                raise
            except self._policy.handled as error:
                if needs_langgraph(error):  # An interrupt must not become a tool message.
                    raise
                items.append(_failure(job.call, self._policy.describe(error)))
        return node_output(items, key)

    def _explained(self, error: Exception, call: ToolCall) -> Exception:
        """Tell the model's bad arguments from a ValidationError in the tool's own code."""
        if not isinstance(error, ValidationError):
            return error
        mistakes = self._arguments[call["name"]].mistakes(call)
        if not mistakes:
            return error
        explained = ToolArgumentsError(
            f"the arguments do not fit tool {call['name']!r}. Correct these and call it again:\n"
            + "\n".join(mistakes)
        )
        explained.__cause__ = error
        return explained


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


def _failure(call: ToolCall, text: str) -> ToolMessage:
    return ToolMessage(text, name=call["name"], tool_call_id=call["id"], status="error")
