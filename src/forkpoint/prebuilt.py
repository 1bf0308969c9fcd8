"""Ready-made nodes and routers for agents that call tools. Needs the `langchain` extra."""

from forkpoint.errors import MissingExtraError

try:
    from forkpoint.interop.langchain.tool_arguments import InjectedState, InjectedStore
    from forkpoint.interop.langchain.tool_node import ToolNode, tools_condition
except ModuleNotFoundError as error:
    raise MissingExtraError.of("forkpoint.prebuilt", "langchain") from error

__all__ = ["InjectedState", "InjectedStore", "ToolNode", "tools_condition"]
