"""`MessageGraph`, which LangGraph has deprecated."""

from forkpoint.compat import annotations_of
from forkpoint.graph.message import MessagesState
from forkpoint.graph.state import StateGraph
from forkpoint.warnings import LangGraphDeprecatedSinceV10, warn_deprecated


class MessageGraph(StateGraph[list[object]]):
    """A graph whose whole state is a list of messages. Prefer `StateGraph(MessagesState)`."""

    def __init__(self) -> None:
        warn_deprecated(
            "MessageGraph is deprecated in LangGraph v1.0.0, to be removed in v2.0.0. "
            "Please use StateGraph with a `messages` key instead.",
            LangGraphDeprecatedSinceV10,
        )
        super().__init__(annotations_of(MessagesState)["messages"])
