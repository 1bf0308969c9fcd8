"""Ready-made agents, nodes and routers that call tools. Needs the `langchain` extra."""

from forkpoint.errors import MissingExtraError

try:
    from forkpoint.prebuilt.chat_agent_executor import create_react_agent
    from forkpoint.prebuilt.tool_node import (
        InjectedState,
        InjectedStore,
        ToolNode,
        ToolRuntime,
        tools_condition,
    )
    from forkpoint.prebuilt.tool_validator import ValidationNode
except ModuleNotFoundError as error:
    raise MissingExtraError.of("forkpoint.prebuilt", "langchain") from error

__all__ = [
    "InjectedState",
    "InjectedStore",
    "ToolNode",
    "ToolRuntime",
    "ValidationNode",
    "create_react_agent",
    "tools_condition",
]
