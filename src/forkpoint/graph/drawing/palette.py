"""The colours that Mermaid text and pictures share."""

from typing import NamedTuple, Protocol

from forkpoint.graph.drawing.layout import Role


class Colors(NamedTuple):
    fill: str
    stroke: str
    text: str


class NodeColors(Protocol):
    """CSS declarations such as `fill:#ffdfba` for each role, as in langchain's `NodeStyles`."""

    @property
    def default(self) -> str: ...
    @property
    def first(self) -> str: ...
    @property
    def last(self) -> str: ...


ROLES: dict[Role, Colors] = {
    "default": Colors("#eef4ff", "#5b82d6", "#16264a"),
    "first": Colors("#e3f6ec", "#2f9e6b", "#14532d"),
    "last": Colors("#e2e8f0", "#475569", "#1e293b"),
}
PAUSE = Colors("#fff6e0", "#d9930d", "#5c3d00")
FRAME = Colors("#f8fafc", "#c3cddb", "#526077")
LINE = "#64748b"
