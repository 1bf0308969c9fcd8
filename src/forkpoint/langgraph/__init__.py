"""forkpoint's storage and debugger under LangGraph's own engine.

Example:
    agent = create_agent(model, tools, checkpointer=ForkpointSaver("app.db"))
    agent = attach(create_agent(model, tools), "app.db")
"""

from importlib.util import find_spec

from forkpoint.errors import MissingExtraError

if find_spec("langgraph") is None:
    raise MissingExtraError.of("forkpoint.langgraph", "langgraph")

from forkpoint.langgraph.attached import attach
from forkpoint.langgraph.saver import ForkpointSaver

__all__ = ["ForkpointSaver", "attach"]
