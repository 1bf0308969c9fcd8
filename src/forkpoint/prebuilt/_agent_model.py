"""The nodes of `create_react_agent` that call the model: its prompt, its tools and its replies."""

import inspect
from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import Any

from langchain_core.messages import AIMessage, SystemMessage, ToolMessage
from langchain_core.runnables import Runnable, RunnableBinding, RunnableConfig, RunnableSequence
from langchain_core.tools import BaseTool

from forkpoint.active_task import current_task
from forkpoint.engine.driver.effects import Either, Program, acomplete, complete
from forkpoint.graph.callables import make_action
from forkpoint.runtime import get_runtime

MODEL_INPUT = "llm_input_messages"
OUT_OF_STEPS = "Sorry, need more steps to process this request."
"""LangGraph documents this value, and programs compare with it: nothing else marks the case."""


def value_of(state: Any, key: str) -> Any:
    return state.get(key) if isinstance(state, dict) else getattr(state, key, None)


class ProgramRunnable(Runnable[Any, Any]):
    """A runnable written once for both calling styles. It is a run of its own in a trace."""

    def __init__(
        self,
        name: str,
        program: Callable[[Any, RunnableConfig], Program[Any]],
        needs_async: bool = False,
        parts: Sequence[Any] = (),
    ) -> None:
        self.name = name
        self._program = program
        # The debugger reads these two, to tell whether the graph can only be awaited.
        self._needs_async, self._parts = needs_async, parts

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        def run(given: Any, run_manager: Any, config: RunnableConfig) -> Any:
            return complete(self._program(given, config))

        return self._call_with_config(run, input, config)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        async def run(given: Any, run_manager: Any, config: RunnableConfig) -> Any:
            return await acomplete(self._program(given, config))

        return await self._acall_with_config(run, input, config)


class AgentModel:
    """A model, or a function that chooses one for each call, with the agent's prompt."""

    def __init__(self, model: Any, prompt: Any, tools: Sequence[Any], name: str | None) -> None:
        if isinstance(model, str):
            model = _named_model(model)
        self._is_chosen = callable(model) and not isinstance(model, Runnable)
        self._model = model if self._is_chosen else _with_tools(model, tools)
        self._prompt = _prompt_runnable(prompt)
        self._name = name
        self.direct_tools = {t.name for t in tools if isinstance(t, BaseTool) and t.return_direct}

    def reply_node(self, has_input_hook: bool) -> ProgramRunnable:
        return self._node("call_model", partial(self._reply, has_input_hook))

    def structured_node(self, response_format: Any) -> ProgramRunnable:
        return self._node("generate_structured_response", partial(self._structure, response_format))

    def _node(self, name: str, program: Any) -> ProgramRunnable:
        is_async = self._is_chosen and make_action("model", self._model).function is None
        return ProgramRunnable(name, program, is_async, (self._prompt, self._model))

    def _reply(self, has_input_hook: bool, state: Any, config: RunnableConfig) -> Program[Any]:
        hooked = value_of(state, MODEL_INPUT) if has_input_hook else None
        messages = hooked or value_of(state, "messages")
        _check_history(messages)
        state = _with_messages(state, messages)
        model = yield from self._choose(state)
        reply = yield _invoking(self._prompt | model, state, config)
        reply.name = self._name
        if self._is_out_of_steps(value_of(state, "remaining_steps"), reply):
            reply = AIMessage(OUT_OF_STEPS, id=reply.id)
        return {"messages": [reply]}

    def _is_out_of_steps(self, remaining: int | None, reply: Any) -> bool:
        if remaining is None or not isinstance(reply, AIMessage):
            return False
        return remaining < (2 if reply.tool_calls else 1)

    def _structure(self, schema: Any, state: Any, config: RunnableConfig) -> Program[Any]:
        messages = value_of(state, "messages")
        if isinstance(schema, tuple):
            instructions, schema = schema
            messages = [SystemMessage(instructions), *messages]
        model = _model_step((yield from self._choose(state)))
        while isinstance(model, RunnableBinding):  # The agent's tools must not be on offer here.
            model = model.bound
        if not hasattr(model, "with_structured_output"):
            raise TypeError(
                f"response_format needs a chat model, and the agent's is a {type(model).__name__}."
            )
        response = yield _invoking(model.with_structured_output(schema), messages, config)
        return {"structured_response": response}

    def _choose(self, state: Any) -> Program[Any]:
        if not self._is_chosen:
            return self._model
        return (yield _calling(partial(self._model, state, get_runtime()), "model", RuntimeError))


def _invoking(runnable: Runnable[Any, Any], given: Any, config: RunnableConfig) -> Either:
    return Either(partial(runnable.invoke, given, config), partial(runnable.ainvoke, given, config))


def _calling(function: Callable[[], Any], what: str, refusal: type[Exception]) -> Either:
    """Call a function of the user's, which may be async only if the run is."""

    def run() -> Any:
        if inspect.iscoroutine(result := function()):
            result.close()
            raise refusal(
                f"The agent's {what} function is async, and the agent was called in the sync "
                "style. Use ainvoke() or astream()."
            )
        return result

    async def arun() -> Any:
        return await result if inspect.iscoroutine(result := function()) else result

    return Either(run, arun)


def _prompt_runnable(prompt: Any) -> Runnable[Any, Any]:
    if isinstance(prompt, Runnable):
        return prompt
    if prompt is None or isinstance(prompt, str | SystemMessage):
        first = [SystemMessage(prompt)] if isinstance(prompt, str) else [prompt] if prompt else []
        return _prompt_runnable(lambda state: [*first, *value_of(state, "messages")])
    if not callable(prompt):
        raise ValueError(
            "prompt is a str, a SystemMessage, a function of the state or a runnable, "
            f"not {type(prompt).__name__}."
        )
    action = make_action("prompt", prompt)

    def program(state: Any, config: RunnableConfig) -> Program[Any]:
        extras = current_task("An agent's prompt").provide(action.parameters)
        extras |= {name: config for name, what in action.parameters if what == "config"}
        return (yield _calling(partial(prompt, state, **extras), "prompt", TypeError))

    return ProgramRunnable("Prompt", program, needs_async=action.function is None)


def _named_model(name: str) -> Any:
    try:
        from langchain.chat_models import init_chat_model
    except ImportError as error:
        raise ImportError(
            f"A model given by name, such as {name!r}, needs: pip install langchain. "
            "Or pass a chat model."
        ) from error
    return init_chat_model(name)


def _model_step(model: Any) -> Any:
    """In a chain, the step that is the model."""
    from langchain_core.language_models import BaseChatModel  # A ToolNode alone need not load it.

    steps = model.steps if isinstance(model, RunnableSequence) else ()
    return next((s for s in steps if isinstance(s, RunnableBinding | BaseChatModel)), model)


def _with_tools(model: Any, tools: Sequence[Any]) -> Any:
    """Bind the tools, unless the program has. Then they have to be the same ones."""
    step = _model_step(model)
    if not isinstance(step, RunnableBinding) or "tools" not in step.kwargs:
        return model.bind_tools(list(tools)) if tools else model
    bound = step.kwargs["tools"]
    names = {value_of(value_of(entry, "function") or entry, "name") for entry in bound}
    missing = [t.name for t in tools if isinstance(t, BaseTool) and t.name not in names]
    if missing or len(bound) != len(tools):
        problem = f"lacks {missing}" if missing else f"has {len(bound)} tools, not {len(tools)}"
        raise ValueError(
            f"The model's bind_tools() {problem}. Give it the same tools as create_react_agent, "
            "or pass the model without tools."
        )
    return model


def _with_messages(state: Any, messages: Any) -> Any:
    if isinstance(state, dict):
        return {**state, "messages": messages}
    state = copy(state)
    object.__setattr__(state, "messages", messages)  # The state's class may be frozen.
    return state


def _check_history(messages: Any) -> None:
    if messages is None:
        raise ValueError("The agent has no messages. Give it an input such as {'messages': [...]}.")
    answered = {message.tool_call_id for message in messages if isinstance(message, ToolMessage)}
    waiting = [
        f"{call['name']!r} (id {call['id']!r})"
        for message in messages
        if isinstance(message, AIMessage)
        for call in message.tool_calls
        if call["id"] not in answered
    ]
    if waiting:
        raise ValueError(
            f"INVALID_CHAT_HISTORY: no ToolMessage answers the call of {', '.join(waiting[:3])}, "
            "and providers reject such a conversation. If the thread stopped before its tools "
            "ended, continue it with None or Command(resume=...) as the input. Otherwise add a "
            "ToolMessage for each call, or remove the AI message."
        )
