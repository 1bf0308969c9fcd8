"""Stored values as text for people: with their exact types, and folded where they are long."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from rich.console import RenderableType
from rich.highlighter import ReprHighlighter
from rich.text import Text

from forkpoint.cli import terminal, text
from forkpoint.codec import Placeholder, freeze, thaw
from forkpoint.errors import UnstorableValueError
from forkpoint.timeline import image_view
from forkpoint.timeline.messages import ChatMessage, MessageBlock, read_message

T = TypeVar("T")

_FIRST_ITEMS, _LAST_ITEMS = 4, 12
_LONGEST_STRING = 600
_MOST_VALUES = 300
_DEEPEST = 100
_LONGEST_INT = 4000
"""In bits. Python refuses to print much longer ones in decimal."""
_VOICE_STYLES = {"user": "green", "assistant": "cyan", "tool": "yellow", "system": "magenta"}
_BLOCK_LABELS = {
    "thinking": "thinks",
    "refusal": "refuses",
    "call": "calls",
    "invalid_call": "invalid call",
    "result": "result",
}


class _Container(NamedTuple):
    """A container, ready to be laid out on one line or on several."""

    opening: str
    items: list[tuple[str, _Container | str]]
    closing: str


class Printer:
    """Renders values, and remembers whether it left anything out."""

    def __init__(self, full: bool = False) -> None:
        self.full = full
        self.folded = False
        self._budget = 0

    def value(self, value: Any, width: int) -> RenderableType:
        if type(value) is list and value and all(map(as_message, value)):
            return self._conversation(value)
        return self.exact(value, width)

    def exact(self, value: Any, width: int) -> Text:
        self._budget = _MOST_VALUES
        laid_out = "\n".join(_lines(self._sketch(value, 0), "", "", width))
        return ReprHighlighter()(Text(laid_out, overflow="fold"))

    def state(self, state: Mapping[str, Any], width: int) -> RenderableType:
        """One row for each key."""
        if not state:
            return terminal.line(("empty", "dim"))
        rows = terminal.table("", "")
        keys = min(max(len(text.safe(key)) for key in state), width // 3)
        rows.columns[0].width = keys
        for key, value in state.items():
            rows.add_row(terminal.line((key, "bold")), self.value(value, width - 2 - keys))
        return rows

    def message(self, message: ChatMessage) -> Text:
        """A message's blocks, one under another."""
        blocks = [block for block in message.blocks if block.kind != "text" or block.body]
        first, omitted, last = self.ends(blocks)
        lines = [self._block(block) for block in (*first, *last)]
        if omitted:
            lines.insert(len(first), terminal.line((f"... {omitted:,} more", "dim")))
        shown = Text("\n", overflow="fold").join(lines)
        if label := f"{message.name or ''}{' (error)' * message.failed}".strip():
            return terminal.line((f"{label}: ", "dim")) + shown
        return shown

    def _block(self, block: MessageBlock) -> Text:
        label = _BLOCK_LABELS.get(block.kind)
        if block.kind == "result" and block.failed:
            label = "result (error)"
        words = [terminal.line((label, "red" if block.failed else "dim"))] if label else []
        if block.name:
            words.append(terminal.line((self._cut(block.name), "bold" if label else "dim")))
        if block.kind == "attachment" and block.note and not self.full:
            self.folded = True
        elif type(block.body) is not str:
            words.append(self.exact(thaw(block.body, None), 10_000))
        elif block.body:
            words.append(Text(text.safe_lines(self._cut(block.body))))
        if block.note:
            words.append(terminal.line((f"({text.one_line(self._cut(block.note))})", "dim")))
        return Text(" ", overflow="fold").join(words)

    def ends(self, items: Sequence[T]) -> tuple[Sequence[T], int, Sequence[T]]:
        """The first items, how many are left out, and the last, which in a log matter most."""
        omitted = len(items) - _FIRST_ITEMS - _LAST_ITEMS
        if self.full or omitted < 2:
            return items, 0, ()
        self.folded = True
        return items[:_FIRST_ITEMS], omitted, items[-_LAST_ITEMS:]

    def _conversation(self, messages: list[Any]) -> RenderableType:
        rows = terminal.table("", "", "")
        rows.columns[0].justify = "right"
        rows.columns[0].no_wrap = rows.columns[1].no_wrap = True
        first, omitted, last = self.ends(range(len(messages)))
        for index in (*first, *last):
            if omitted and index == last[0]:
                rows.add_row("", "", terminal.line((f"... {omitted:,} more", "dim")))
            message = as_message(messages[index])
            assert message is not None
            number = terminal.line((f"[{index}]", "dim"))
            rows.add_row(number, terminal.line(role(message)), self.message(message))
        return rows

    def _cut(self, words: str) -> str:
        words = text.without_passwords(words)  # Before it is cut, which could hide a URL's end.
        if self.full or len(words) <= _LONGEST_STRING:
            return words
        self.folded = True
        return text.shortened(words, _LONGEST_STRING)

    def _sketch(self, value: Any, depth: int) -> _Container | str:
        self._budget -= 1
        if (parts := _parts(value)) is None:
            return text.safe(self._leaf(value))
        opening, children, closing = parts
        if children and (depth > _DEEPEST or (self._budget < 0 and not self.full)):
            self.folded = True
            return text.safe(f"{opening}... {text.count(len(children), 'item')}{closing}")
        first, omitted, last = self.ends(children)
        items = [(text.safe(name), self._sketch(v, depth + 1)) for name, v in (*first, *last)]
        if omitted:
            items.insert(len(first), ("", f"... {omitted:,} more"))
        return _Container(text.safe(opening), items, closing)

    def _leaf(self, value: Any) -> str:
        if isinstance(value, str):
            return repr(self._cut(value))
        if isinstance(value, Placeholder):
            return image_view.preview(value.image, _LONGEST_STRING)
        if isinstance(value, int) and value.bit_length() > _LONGEST_INT:
            return self._cut(hex(value))
        return self._cut(repr(value))


def render(value: Any, width: int) -> RenderableType:
    """A live value, as `show` would print it once it is stored."""
    return Printer().value(_as_stored(value), width)


def render_state(values: Any, width: int) -> RenderableType:
    """What a run returned: a row for each key if it is a state, and otherwise one value."""
    if type(values) is not dict or not all(isinstance(key, str) for key in values):
        return render(values, width)
    return Printer().state({key: _as_stored(value) for key, value in values.items()}, width)


def _as_stored(value: Any) -> Any:
    try:
        return thaw(freeze(value, "the value"), None)
    except UnstorableValueError:
        return value


def as_message(value: Any) -> ChatMessage | None:
    if isinstance(value, Placeholder):
        return read_message(value.image)
    try:
        return read_message(freeze(value, "the value")) if type(value) in (dict, tuple) else None
    except UnstorableValueError:
        return None


def role(message: ChatMessage) -> tuple[str, str]:
    """A message's role, and the style to print it in."""
    return text.shortened(message.role, 20), _VOICE_STYLES.get(message.voice, "blue")


def _parts(value: Any) -> tuple[str, list[tuple[str, Any]], str] | None:
    """A container's brackets, and its children with their labels. None for a leaf."""
    kind = type(value)
    if isinstance(value, Placeholder):
        if image_view.form(value.image) == "scalar":
            return None
        data, name = value.data, image_view.type_name(value.image)
        fields = [(f"{k}=", v) for k, v in data.items()] if type(data) is dict else [("", data)]
        return f"{name}(", fields, ")"
    if isinstance(value, Mapping):
        pairs = [(f"{_key(key)}: ", item) for key, item in value.items()]
        return ("{", pairs, "}") if kind is dict else (f"{kind.__name__}({{", pairs, "})")
    if isinstance(value, set | frozenset) and value:
        members = [("", item) for item in sorted(value, key=_key)]
        return ("{", members, "}") if kind is set else ("frozenset({", members, "})")
    if not isinstance(value, list | tuple | deque):
        return None
    items = [("", item) for item in value]
    if isinstance(value, deque):
        return "deque([", items, "])" if value.maxlen is None else f"], maxlen={value.maxlen})"
    if isinstance(value, tuple):
        return "(", items, ",)" if len(items) == 1 else ")"
    return "[", items, "]"


def _key(key: Any) -> str:
    return repr(key) if type(key) is str else _flat(Printer(full=True)._sketch(key, 0))


def _flat(sketch: _Container | str) -> str:
    if isinstance(sketch, str):
        return sketch
    items = ", ".join(label + _flat(item) for label, item in sketch.items)
    return f"{sketch.opening}{items}{sketch.closing}"


def _lines(sketch: _Container | str, label: str, end: str, width: int) -> list[str]:
    flat = f"{label}{_flat(sketch)}{end}"
    if isinstance(sketch, str) or len(flat) <= width or not sketch.items:
        return [flat]
    inner = [row for name, item in sketch.items for row in _lines(item, name, ",", width - 2)]
    if all(isinstance(item, str) and not name for name, item in sketch.items):
        inner = _filled(inner, width - 2)
    closing = sketch.closing.removeprefix(",")
    return [label + sketch.opening, *(f"  {row}" for row in inner), closing + end]


def _filled(items: list[str], width: int) -> list[str]:
    """Put several short items on each line."""
    if max(map(len, items)) > width // 4:
        return items
    rows = items[:1]
    for item in items[1:]:
        if len(rows[-1]) + 1 + len(item) <= width:
            rows[-1] += f" {item}"
        else:
            rows.append(item)
    return rows
