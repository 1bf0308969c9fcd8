"""What every format draws: nested boxes and arrows, with users' text kept apart from syntax.

A name never becomes syntax. Each box gets a key that is a safe identifier in every format, and
its text is held as printable lines for the format to escape.
"""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol


class Node(NamedTuple):
    """A node. Inside an expanded subgraph its id is `parent:child` and its name is `child`."""

    id: str
    name: str
    data: Any = None
    metadata: dict[str, Any] | None = None

    def copy(self, *, id: str | None = None, name: str | None = None) -> "Node":
        """Return a copy with another `id` or `name`. LangChain uses it to draw a pipe."""
        return self._replace(id=id or self.id, name=name or self.name)


class Edge(NamedTuple):
    """An edge between two node ids, with its label as `data`."""

    source: str
    target: str
    data: Any = None
    conditional: bool = False

    def copy(self, *, source: str | None = None, target: str | None = None) -> "Edge":
        """Return a copy with another `source` or `target`. LangChain uses it to draw a pipe."""
        return self._replace(source=source or self.source, target=target or self.target)


Role = Literal["first", "default", "last"]

_TERMINALS: dict[str, tuple[str, Role]] = {
    "__start__": ("START", "first"),
    "__end__": ("END", "last"),
}
_MERMAID_KEYWORDS = re.compile(
    r"end|(sub)?graph|flowchart|(link)?style|class(def)?|click|call|href|default|interpolate"
    r"|.*direction|acc(title|descr)|_(self|blank|parent|top)|__proto__|constructor|root",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Box:
    key: str
    lines: list[str]
    notes: list[str]
    role: Role
    pauses: bool


@dataclass(frozen=True)
class Arrow:
    source: str
    target: str
    lines: list[str]
    conditional: bool


@dataclass(frozen=True)
class Group:
    """A subgraph's frame, or the whole drawing."""

    key: str
    lines: list[str]
    boxes: list[Box] = field(default_factory=list)
    groups: dict[str, "Group"] = field(default_factory=dict)


@dataclass(frozen=True)
class Diagram:
    root: Group
    arrows: list[Arrow]


def outline_of(nodes: Iterable[Node], edges: list[Edge], words_per_line: int = 9) -> Diagram:
    """Nest the nodes by id, and wrap edge labels after `words_per_line` words."""
    by_id = {node.id: node for node in nodes}
    for edge in edges:
        for end in edge.source, edge.target:
            if end not in by_id:
                raise ValueError(
                    f"The edge from {edge.source!r} to {edge.target!r} cannot be drawn: "
                    f"the graph has no node {end!r}."
                )
    # Names that are already safe are reserved first, so that they read the same in the output.
    taken = {name for name in by_id if _safe(name) == name}
    keys = {name: name if _safe(name) == name else _claim(name, taken) for name in by_id}
    root = Group("", [])
    for node in by_id.values():
        group = root
        for name in node.id.split(":")[:-1]:
            if name not in group.groups:
                group.groups[name] = Group(_claim(name, taken), _lines(name))
            group = group.groups[name]
        group.boxes.append(_box(node, keys[node.id]))
    arrows = [
        Arrow(keys[edge.source], keys[edge.target], _label(edge, words_per_line), edge.conditional)
        for edge in edges
    ]
    return Diagram(root, arrows)


def _safe(name: str) -> str:
    key = re.sub(r"[^A-Za-z0-9_]+", "_", name)
    if not re.match(r"_*[A-Za-z]", key):
        key = f"node{key}"
    return f"{key}_" if _MERMAID_KEYWORDS.fullmatch(key) else key


def _claim(name: str, taken: set[str]) -> str:
    key = stem = _safe(name)
    number = 1
    while key in taken:
        number += 1
        key = f"{stem}_{number}"
    taken.add(key)
    return key


def _box(node: Node, key: str) -> Box:
    name, role = _TERMINALS.get(node.id.rpartition(":")[2], (node.name, "default"))
    metadata = dict(node.metadata or {})
    pause = metadata.pop("__interrupt", None)
    notes = [f"pauses {str(pause).replace(',', ' and ')}"] if pause else []
    if metadata.pop("defer", False):
        notes.append("deferred")
    notes += [f"{entry} = {value}" for entry, value in metadata.items()]
    return Box(
        key, _lines(name), [line for note in notes for line in _lines(note)], role, bool(pause)
    )


def _label(edge: Edge, words_per_line: int) -> list[str]:
    if edge.data is None:
        return []
    wrapped = []
    for line in _lines(str(edge.data)):
        words = line.split(" ")
        width = words_per_line if words_per_line > 0 else len(words)
        wrapped += [" ".join(words[at : at + width]) for at in range(0, len(words), width)]
    return wrapped


def _lines(text: str) -> list[str]:
    # Neither Mermaid nor Graphviz accepts an empty label.
    return ["".join(map(_printable, line)) or " " for line in text.splitlines() or [""]]


def _printable(character: str) -> str:
    """Spell out what XML forbids and what a terminal would act on."""
    if unicodedata.category(character) in ("Cc", "Cs") or character in "\ufffe\uffff":
        return ascii(character)[1:-1]
    return character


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
