"""Results and stored values as data that `json.dumps` accepts."""

from __future__ import annotations

import dataclasses
import math
from base64 import b64encode
from collections import deque
from collections.abc import Mapping, Set
from datetime import date, time
from enum import Enum
from typing import Any

from forkpoint.codec import Placeholder
from forkpoint.codec.types_messages import message_shape
from forkpoint.engine.calls.tape import CallReport
from forkpoint.engine.output.snapshots import TaskError
from forkpoint.timeline import image_view

_EXACT = frozenset({str, bool, type(None)})
_LONGEST_INT = 4000
"""In bits. Python refuses to print much longer ones in decimal."""


def to_json(value: Any) -> Any:
    """Dicts, lists, text, finite numbers, booleans and None, for showing and not for reading back.

    A stored object becomes its fields, with the name of its class under "$type". Bytes become
    base64, times ISO 8601, sets sorted lists, and whatever else has no parts its `str`.

    Args:
        value: A result of the debugger, or any value inside one.
    """
    if type(value) in _EXACT:
        return value
    if isinstance(value, Placeholder):
        return _placeholder(value)
    if isinstance(value, TaskError):
        return dict(vars(value))
    if (fields := _fields(value)) is not None:
        named = {_key(key): to_json(item) for key, item in fields.items()}
        # Keys such as 1 and "1" would overwrite each other.
        return named if len(named) == len(fields) else to_json(list(fields.items()))
    if isinstance(value, list | tuple | deque):
        return [to_json(item) for item in value]
    if isinstance(value, Set):
        return sorted(map(to_json, value), key=repr)
    return _leaf(value)


def restored_message(fields: dict[str, Any]) -> Any:
    """An `object_hook` for edits: what `to_json` made of a LangChain message is one again.

    Only the names of langchain-core's own message classes count, so the text names no other code.
    """
    name = fields.get("$type")
    try:
        message_class = message_shape(name).cls if type(name) is str else None
    except (KeyError, ImportError):
        message_class = None
    if message_class is None:
        return fields
    try:
        return message_class(**{key: item for key, item in fields.items() if key != "$type"})
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        problems: list[Any] = getattr(error, "errors", list)()
        cause = f"{problems[0]['loc'][0]}: {problems[0]['msg']}" if problems else "a field is wrong"
        raise ValueError(f"it is not a valid {name} ({cause})") from None


def _key(key: Any) -> str:
    return image_view.preview(key.image) if isinstance(key, Placeholder) else str(to_json(key))


def _placeholder(value: Placeholder) -> Any:
    name, data = image_view.type_name(value.image), value.data
    if name.startswith("pydantic.") and "Secret" in name:
        data = "**********"
    elif name == "numpy.ndarray":
        data = dict(zip(("dtype", "shape", "order", "data"), data, strict=False))
    fields = to_json(data)
    return {"$type": name, **(fields if isinstance(fields, dict) else {"value": fields})}


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        shown = [
            f.name
            for f in dataclasses.fields(value)
            if f.name[0] != "_" and f.metadata.get("json", True)
        ]
        return {name: getattr(value, name) for name in shown}
    if isinstance(value, CallReport):
        return {**value._asdict(), "source": value.source}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if hasattr(type(value), "model_fields"):
        return {"$type": type(value).__name__, **dict(value)}
    return None


def _leaf(value: Any) -> Any:
    if isinstance(value, Enum):
        return to_json(value.value)
    if isinstance(value, int):
        return int(value) if value.bit_length() <= _LONGEST_INT else hex(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return b64encode(value).decode()
    if isinstance(value, date | time):
        return value.isoformat()
    return to_json(value.tolist()) if hasattr(type(value), "tolist") else str(value)
