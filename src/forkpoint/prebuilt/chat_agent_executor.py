"""`create_react_agent`: a graph in which a model calls tools until it has an answer."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import field, is_dataclass, make_dataclass
from types import new_class
from typing import Annotated, Any, Literal, NamedTuple, NotRequired, TypeAlias, TypeVar

from langchain_core.messages import AIMessage, AnyMessage, BaseMessage, SystemMessage, ToolMessage
from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool
from pydantic import BaseModel, create_model
from typing_extensions import TypedDict, deprecated

from forkpoint.constants import END, START
from forkpoint.graph.compiled import CompiledStateGraph
from forkpoint.graph.message import add_messages
from forkpoint.graph.schemas import read_schema
from forkpoint.graph.state import StateGraph
from forkpoint.managed import RemainingSteps
from forkpoint.prebuilt._agent_model import MODEL_INPUT, AgentModel, value_of
from forkpoint.prebuilt.tool_node import AgentToolNode, ToolNode
from forkpoint.types import All, Checkpointer, Send
from forkpoint.warnings import LangGraphDeprecatedSinceV10

__all__ = [
    "AgentState",
    "AgentStatePydantic",
    "AgentStateWithStructuredResponse",
    "AgentStateWithStructuredResponsePydantic",
    "Prompt",
    "StateSchema",
    "StateSchemaType",
    "StructuredResponse",
    "StructuredResponseSchema",
    "create_react_agent",
    "create_tool_calling_executor",
]

StructuredResponse: TypeAlias = dict[Any, Any] | BaseModel
StructuredResponseSchema: TypeAlias = dict[str, Any] | type[Any]
Prompt: TypeAlias = str | SystemMessage | Callable[..., Any] | Runnable[Any, Any]
StateSchema = TypeVar("StateSchema")
StateSchemaType: TypeAlias = type[StateSchema]

_BEFORE, _AFTER, _STRUCTURE = "pre_model_hook", "post_model_hook", "generate_structured_response"


class AgentState(TypedDict):
    """An agent's default state. Subclass it to add keys."""

    messages: Annotated[Sequence[BaseMessage], add_messages]
    remaining_steps: NotRequired[RemainingSteps]


class AgentStateWithStructuredResponse(AgentState):
    """The default state of an agent with a `response_format`."""

    structured_response: StructuredResponse


class AgentStatePydantic(BaseModel):
    """`AgentState` as a Pydantic model."""

    messages: Annotated[Sequence[BaseMessage], add_messages]
    remaining_steps: RemainingSteps = 25


class AgentStateWithStructuredResponsePydantic(AgentStatePydantic):
    """`AgentStateWithStructuredResponse` as a Pydantic model."""

    structured_response: StructuredResponse | None = None


def _deprecate(verdict: str, *classes: type) -> None:
    """Not a decorator, since subclassing a deprecated class would warn during this import."""
    for kind in classes:
        text: Any = (
            f"{kind.__name__} has been {verdict} `langchain.agents`. forkpoint still has it."
        )
        deprecated(text, category=LangGraphDeprecatedSinceV10)(kind)


_deprecate("moved to", AgentState)
_deprecate(
    "deprecated in favor of AgentState in",
    AgentStateWithStructuredResponse,
    AgentStateWithStructuredResponsePydantic,
    AgentStatePydantic,
)


@deprecated(
    "create_react_agent has been moved to `langchain.agents`, as create_agent, which needs "
    "LangGraph's engine. On forkpoint's engine, keep create_react_agent.",
    category=LangGraphDeprecatedSinceV10,
)
def create_react_agent(
    model: str | Runnable[Any, Any] | Callable[..., Any],
    tools: Sequence[BaseTool | Callable[..., Any] | dict[str, Any]] | ToolNode,
    *,
    prompt: Prompt | None = None,
    response_format: StructuredResponseSchema | tuple[str, StructuredResponseSchema] | None = None,
    pre_model_hook: Any = None,
    post_model_hook: Any = None,
    state_schema: type[Any] | None = None,
    context_schema: type[Any] | None = None,
    checkpointer: Checkpointer = None,
    store: Any = None,
    interrupt_before: All | Sequence[str] | None = None,
    interrupt_after: All | Sequence[str] | None = None,
    debug: bool = False,
    version: Literal["v1", "v2"] = "v2",
    name: str | None = None,
    **deprecated_kwargs: Any,
) -> CompiledStateGraph:
    """Build a graph whose nodes "agent" and "tools" take turns until the model calls no tool.

    Args:
        model: A chat model; a name such as "openai:gpt-5"; or a function of the state and the
            runtime that returns a model with its tools bound.
        tools: Tools, functions and dicts for a provider's own tools; or a `ToolNode`.
        prompt: A system message, or a function or runnable from the state to the model's input.
        response_format: A schema, or (instructions, schema), for one last model call.
        pre_model_hook: A node before "agent". It may give the model "llm_input_messages".
        post_model_hook: A node after "agent". Tool calls that it answers or removes do not run.
        state_schema: Has "messages" and "remaining_steps", and "structured_response" if needed.
        context_schema: As for `StateGraph`.
        checkpointer: As for `compile`, like `store`, `interrupt_before`, `interrupt_after`
            and `debug`.
        version: With "v2" each tool call is a task, and with "v1" one task makes them all.
        name: The name of the graph and of the model's messages.
        deprecated_kwargs: `config_schema`, the old name of `context_schema`.
    """
    context_schema = _context_schema(context_schema, deprecated_kwargs)
    if version not in ("v1", "v2"):
        raise ValueError(f"version is 'v1' or 'v2', not {version!r}.")
    schema = _state_schema(state_schema, response_format)
    tool_node, offered = _tool_node(tools)
    caller = AgentModel(model, prompt, offered, name)
    builder = StateGraph[Any](schema, context_schema)
    reads = schema if pre_model_hook is None else _with_model_input(schema)
    builder.add_node("agent", caller.reply_node(pre_model_hook is not None), input_schema=reads)
    optional = {
        "tools": tool_node if tool_node.tools_by_name else None,
        _BEFORE: pre_model_hook,
        _AFTER: post_model_hook,
        _STRUCTURE: None if response_format is None else caller.structured_node(response_format),
    }
    # On LangGraph, calls that are sent straight from "agent" carry the state as that saw it.
    schemas = {"tools": reads} if version == "v2" and post_model_hook is None else {}
    for node, action in optional.items():
        if action is not None:
            builder.add_node(node, action, input_schema=schemas.get(node))
    _connect(builder, caller.direct_tools, version)
    stops: Any = {"interrupt_before": interrupt_before, "interrupt_after": interrupt_after}
    return builder.compile(checkpointer, store=store, debug=debug, name=name, **stops)


create_tool_calling_executor = create_react_agent


def _context_schema(given: Any, others: dict[str, Any]) -> Any:
    if "config_schema" in others:
        text = "`config_schema` is deprecated and will be removed. Pass it as `context_schema`."
        warnings.warn(text, LangGraphDeprecatedSinceV10, stacklevel=4)
    if unknown := sorted(others.keys() - {"config_schema"}):
        raise TypeError(f"create_react_agent() got unexpected keyword arguments: {unknown}.")
    return given or others.get("config_schema")


def _state_schema(given: Any, response_format: Any) -> Any:
    if given is None and response_format is None:
        return AgentState
    if given is None:
        kind = response_format[1] if isinstance(response_format, tuple) else response_format
        if "<locals>" not in getattr(kind, "__qualname__", ""):
            return AgentStateWithStructuredResponse
        # Another process can find a local class only through the state's annotations.
        return _with_key(
            AgentState, "AgentStateWithStructuredResponse", "structured_response", kind
        )
    view = read_schema(given).view
    needed = ["messages", "remaining_steps"]
    needed += [] if response_format is None else ["structured_response"]
    if missing := [key for key in needed if key not in (*view.keys, *dict(view.managed))]:
        raise ValueError(
            f"state_schema lacks the keys {missing}. Add them, or subclass one of the states in "
            "forkpoint.prebuilt.chat_agent_executor."
        )
    return given


def _with_model_input(schema: Any) -> Any:
    """The state's schema and the key that `pre_model_hook` may write for the model alone."""
    name, kind = "CallModelInputSchema", list[AnyMessage]
    if issubclass(schema, BaseModel):
        added: Any = {MODEL_INPUT: (kind, [])}
        return create_model(name, __base__=schema, **added)
    if is_dataclass(schema):
        extra: Any = MODEL_INPUT, kind, field(default_factory=list, kw_only=True)
        is_frozen = schema.__dataclass_params__.frozen  # type: ignore[union-attr]
        return make_dataclass(name, [extra], bases=(schema,), frozen=is_frozen)  # type: ignore[arg-type]
    return _with_key(schema, name, MODEL_INPUT, kind)


def _with_key(schema: Any, name: str, key: str, kind: Any) -> Any:
    body = {"__annotations__": {key: kind}, "__module__": __name__}
    return new_class(name, (schema,), exec_body=lambda namespace: namespace.update(body))


def _tool_node(tools: Any) -> tuple[ToolNode, list[Any]]:
    """The node that runs tools, and all the tools that the model is offered."""
    if isinstance(tools, ToolNode):
        return tools, list(tools.tools_by_name.values())
    if isinstance(tools, Runnable) or callable(tools):
        kind = f"{type(tools).__module__}.{type(tools).__name__}"
        raise TypeError(f"tools is a list of tools or a forkpoint.prebuilt.ToolNode, not {kind}.")
    tools = list(tools)
    node = AgentToolNode([tool for tool in tools if not isinstance(tool, dict)])
    return node, [*node.tools_by_name.values(), *(t for t in tools if isinstance(t, dict))]


def _connect(builder: StateGraph[Any], direct_tools: set[str], version: str) -> None:
    nodes = builder.nodes
    first, last = (
        _BEFORE if _BEFORE in nodes else "agent",
        _STRUCTURE if _STRUCTURE in nodes else END,
    )
    routers = _AgentRouters(first, last, direct_tools, version)
    builder.add_edge(START, first)
    if _BEFORE in nodes:
        builder.add_edge(_BEFORE, "agent")
    if _AFTER in nodes:
        builder.add_edge("agent", _AFTER)
    if "tools" not in nodes:
        if last != END:
            builder.add_edge(_AFTER if _AFTER in nodes else "agent", last)
        return
    if _AFTER in nodes:
        builder.add_conditional_edges(
            _AFTER, routers.post_model_hook_router, [first, "tools", last]
        )
    else:
        builder.add_conditional_edges("agent", routers.should_continue, ["tools", last])
    if direct_tools:
        builder.add_conditional_edges("tools", routers.route_tool_responses, [first, END])
    else:
        builder.add_edge("tools", first)


class _AgentRouters(NamedTuple):
    """Traces show the methods' names, so they are LangGraph's."""

    first: str
    """The node that starts a model's turn."""
    last: str
    """Where to go once the model has answered."""
    direct_tools: set[str]
    version: str

    def should_continue(self, state: Any) -> str | list[Send]:
        calls = _calls_of(value_of(state, "messages")[-1])
        if not calls:
            return self.last
        return "tools" if self.version == "v1" else _sends(calls)

    def post_model_hook_router(self, state: Any) -> str | list[Send]:
        messages = value_of(state, "messages")
        answered = {m.tool_call_id for m in messages if isinstance(m, ToolMessage)}
        reply = next((m for m in reversed(messages) if isinstance(m, AIMessage)), None)
        if waiting := [call for call in _calls_of(reply) if call["id"] not in answered]:
            return _sends(waiting)
        return self.first if messages and isinstance(messages[-1], ToolMessage) else self.last

    def route_tool_responses(self, state: Any) -> str:
        # A sent task sees only its own answer, so the calls of the reply count too.
        names: list[str | None] = []
        for message in reversed(value_of(state, "messages")):
            if not isinstance(message, ToolMessage):
                names += [call["name"] for call in _calls_of(message)]
                break
            names.append(message.name)
        return self.first if self.direct_tools.isdisjoint(names) else END


def _calls_of(message: Any) -> list[Any]:
    return message.tool_calls if isinstance(message, AIMessage) else []


def _sends(calls: list[Any]) -> list[Send]:
    """The calls go without the state, which would be stored again for each. ToolNode reads it."""
    return [Send("tools", [{**call, "type": "tool_call"}]) for call in calls]
