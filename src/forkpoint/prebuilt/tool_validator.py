"""`ValidationNode`: checks a model's tool calls against schemas, and runs nothing."""

from collections.abc import Callable, Sequence
from typing import Any

from langchain_core.messages import AIMessage, ToolCall, ToolMessage
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.tools import BaseTool, create_schema_from_function
from langchain_core.utils.pydantic import is_basemodel_subclass
from pydantic import BaseModel
from typing_extensions import deprecated

from forkpoint.warnings import LangGraphDeprecatedSinceV10

__all__ = ["ValidationNode"]


@deprecated(
    "ValidationNode is deprecated. A ToolNode also tells the model about bad arguments.",
    category=LangGraphDeprecatedSinceV10,
)
class ValidationNode(Runnable[Any, Any]):
    """Answers each tool call of the last message with its arguments as JSON, or with their faults.

    A message about faults has `additional_kwargs["is_error"]`.

    Args:
        schemas: Pydantic models, or tools or functions whose parameters make one.
        format_error: Writes that message from the error, the call and the schema.
        name: The node's name.
        tags: Accepted for compatibility, and unused.
    """

    def __init__(
        self,
        schemas: Sequence[BaseTool | type[BaseModel] | Callable[..., Any]],
        *,
        format_error: Callable[[BaseException, ToolCall, type[BaseModel]], str] | None = None,
        name: str = "validation",
        tags: list[str] | None = None,
    ) -> None:
        self.name = name
        self.tags = tags
        self.schemas_by_name = dict(map(_named_schema, schemas))
        self._format_error = format_error or _describe

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        """Return an update with a ToolMessage for each call.

        Args:
            input: A state with "messages", or a list of messages.
            config: Accepted for compatibility, and unused.
            kwargs: Likewise.
        """
        messages = input if isinstance(input, list) else input.get("messages")
        if not messages or not isinstance(messages[-1], AIMessage):
            raise ValueError(
                f"ValidationNode {self.name!r} needs an AI message at the end of the messages. "
                "Route to it only after a model has answered."
            )
        answers = [self._answer(call) for call in messages[-1].tool_calls]
        return answers if isinstance(input, list) else {"messages": answers}

    def _answer(self, call: ToolCall) -> ToolMessage:
        schema, extras = self.schemas_by_name[call["name"]], {}
        try:
            if issubclass(schema, BaseModel):
                text = schema.model_validate(call["args"]).model_dump_json()
            else:
                text = schema.parse_obj(call["args"]).json()
        except ValueError as error:  # The base of both Pydantic versions' ValidationError.
            text, extras = self._format_error(error, call, schema), {"is_error": True}
        return ToolMessage(
            text, name=call["name"], tool_call_id=call["id"], additional_kwargs=extras
        )


def _named_schema(source: Any) -> tuple[str, Any]:
    if isinstance(source, BaseTool):
        if isinstance(source.args_schema, type) and is_basemodel_subclass(source.args_schema):
            return source.name, source.args_schema
        raise ValueError(f"ValidationNode needs a Pydantic args_schema on tool {source.name!r}.")
    if isinstance(source, type) and is_basemodel_subclass(source):
        return source.__name__, source
    if callable(source):
        return source.__name__, create_schema_from_function("Validation", source)
    raise ValueError(
        f"ValidationNode takes Pydantic models, tools and functions, not {type(source).__name__}."
    )


def _describe(error: BaseException, call: ToolCall, schema: type[BaseModel]) -> str:
    return f"{error!r}\n\nCorrect these arguments and call {call['name']!r} again."
