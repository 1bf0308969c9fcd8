"""State values as JSON, and as text for people."""

from __future__ import annotations

import base64
import dataclasses
import math
from collections import deque
from collections.abc import Callable, Mapping, Set
from datetime import date, time
from enum import Enum
from typing import Any

from rich.console import RenderableType
from rich.highlighter import ReprHighlighter
from rich.pretty import pretty_repr
from rich.text import Text

from forkpoint.cli import terminal, text
from forkpoint.storage.values.placeholder import Placeholder

_FIRST_ITEMS, _LAST_ITEMS = 4, 12
_LONGEST_STRING = 600


def plain(value: Any) -> Any:
    """The nearest JSON: an object becomes its fields, and what has none becomes a string."""
    return _unfold(value, _as_json)


def _unfold(value: Any, leaf: Callable[[Any], Any]) -> Any:
    """Dicts and lists, with `leaf` applied to everything that has no parts."""
    if isinstance(value, Placeholder):
        return _unfold(value.data, leaf)
    if (fields := _fields(value)) is not None:
        named = {str(plain(key)): _unfold(item, leaf) for key, item in fields.items()}
        # Keys such as 1 and "1" would overwrite each other.
        return named if len(named) == len(fields) else _unfold(list(fields.items()), leaf)
    if isinstance(value, list | tuple | deque):
        return [_unfold(item, leaf) for item in value]
    if isinstance(value, Set):
        return sorted((_unfold(item, leaf) for item in value), key=repr)
    return leaf(value)


def _as_json(value: Any) -> Any:
    if isinstance(value, Enum):
        return plain(value.value)
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, bytes | bytearray):
        return base64.b64encode(value).decode()
    if isinstance(value, date | time):
        return value.isoformat()
    return plain(value.tolist()) if hasattr(type(value), "tolist") else str(value)


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    return dict(value) if hasattr(type(value), "model_fields") else None


@dataclasses.dataclass
class _Omitted:
    items: int

    def __repr__(self) -> str:
        return f"... {self.items:,} more"


def _brief(value: Any) -> Any:
    if isinstance(value, str):
        return text.without_passwords(value)  # Before it is cut, which could hide the URL's end.
    if isinstance(value, dict):
        if {"type", "content", "additional_kwargs"} <= value.keys():  # A LangChain message.
            calls = {"tool_calls": value["tool_calls"]} if value.get("tool_calls") else {}
            value = {str(value["type"]): value["content"], **calls}
        return {key: _brief(item) for key, item in value.items()}
    if not isinstance(value, list):
        return value
    # Both ends, since the newest items of a log or a conversation matter most.
    if (omitted := len(value) - _FIRST_ITEMS - _LAST_ITEMS) > 1:
        value = [*value[:_FIRST_ITEMS], _Omitted(omitted), *value[-_LAST_ITEMS:]]
    return [_brief(item) for item in value]


def render(value: Any, width: int) -> Text:
    """A value laid out for `width` columns. Long strings and lists are shortened."""
    brief = _brief(_unfold(value, lambda leaf: leaf))  # So Decimal('1') does not read as '1'.
    laid_out = pretty_repr(brief, max_width=width, indent_size=2, max_string=_LONGEST_STRING)
    return ReprHighlighter()(Text(text.safe_lines(laid_out), overflow="fold"))


def render_state(values: Any, width: int) -> RenderableType:
    """One row for each key."""
    if not isinstance(values, dict) or not values:
        return render(values, width)
    rows = terminal.table("", "")
    room = max(20, width - 2 - max(len(str(key)) for key in values))
    for key, value in values.items():
        rows.add_row(terminal.line((str(key), "bold")), render(value, room))
    return rows
