"""Stored values as the page shows them: trees, conversations and text.

Numbers travel as text, since a browser would round a long integer and drop the ".0" of a float.
"""

from __future__ import annotations

import json
from collections import deque
from itertools import islice
from typing import Any

from forkpoint.codec import Image, equal, freeze, thaw
from forkpoint.timeline import Change, Part, image_view, to_json
from forkpoint.timeline.paths import Path, format_path
from forkpoint.timeline.queries.value_pages import SMALL_BYTES, window
from forkpoint.web.schemas import Difference, Editable, Message, ToolCall, Value

CHILDREN_A_PAGE = 100
CHARACTERS_A_PAGE = 20_000

_VALUES_A_RESPONSE = 600
_LONGEST_MESSAGE = 4000
_LARGEST_EDIT = 200_000
_ROLES = {"human": "user", "ai": "assistant", "function": "tool", "developer": "system"}


def tree(image: Image, path: Path, offset: int = 0) -> Value:
    """A page of a value. Small things inside it are opened too, which saves requests."""
    root, room = _closed(image, path), _VALUES_A_RESPONSE
    waiting = deque([(root, image, path, offset)])
    while waiting and room > 0:
        value, image, path, offset = waiting.popleft()
        for child, item, below in _open(value, image, path, offset):
            room -= 1
            if child.message is None and image_view.is_small(item, SMALL_BYTES):
                waiting.append((child, item, below, 0))
    return root


def _closed(image: Image, path: Path) -> Value:
    sized = image if type(image) in (str, bytes) else image_view.children(image)
    return Value(
        format_path(path),
        str(path[-1]) if path else None,
        image_view.form(image),
        image_view.type_name(image),
        None if sized is None else len(sized),
        image_view.preview(image),
        _message(image),
    )


def _open(value: Value, image: Image, path: Path, offset: int) -> list[tuple[Value, Image, Path]]:
    if value.size is None:
        return []
    inside = image_view.children(image)
    page = window(value.size, offset, CHARACTERS_A_PAGE if inside is None else CHILDREN_A_PAGE)
    value.offset = page.start
    if inside is None:
        text = image[page.start : page.stop]
        value.text = text if isinstance(text, str) else text.hex(" ")
        return []
    pairs = inside.items() if isinstance(inside, dict) else enumerate(inside)
    shown = [(item, (*path, key)) for key, item in islice(pairs, page.start, page.stop)]
    opened = [(_closed(item, below), item, below) for item, below in shown]
    value.children = [child for child, _, _ in opened]
    return opened


def _message(image: Image) -> Message | None:
    if image_view.form(image) == "message":
        role = image_view.type_name(image).partition("Message")[0].lower()
    elif type(image) is dict and type(image.get("role")) is str and "content" in image:
        role = image["role"]
    else:
        return None
    role = _text(image, "role") or role
    content = _content(image_view.child(image, "content"))
    calls = image_view.child(image, "tool_calls")
    return Message(
        _ROLES.get(role, role),
        _text(image, "name"),
        content[:_LONGEST_MESSAGE],
        len(content) > _LONGEST_MESSAGE,
        _text(image, "status") == "error",
        tuple(map(_tool_call, calls[:CHILDREN_A_PAGE]))
        if image_view.type_name(calls) == "list"
        else (),
        _text(image, "tool_call_id"),
    )


def _text(image: Image, key: str) -> str | None:
    found = image_view.child(image, key)
    return found[:200] if type(found) is str else None


def _content(content: Image) -> str:
    if content is None or content is image_view.MISSING:
        return ""
    blocks = content[:CHILDREN_A_PAGE] if image_view.form(content) == "list" else [content]
    texts = []
    for block in image_view.children(blocks) or ():
        text = block if type(block) is str else image_view.child(block, "text")
        texts.append(
            text[: _LONGEST_MESSAGE + 1] if type(text) is str else image_view.preview(block)
        )
    return "\n".join(texts)


def _tool_call(call: Image) -> ToolCall:
    # OpenAI's form nests the name, and has its arguments as JSON text.
    nested = image_view.child(call, "function")
    named = call if nested is image_view.MISSING else nested
    arguments = image_view.child(named, "args")
    if arguments is image_view.MISSING:
        shown = _text(named, "arguments") or ""
    elif type(arguments) is dict:
        pairs = islice(arguments.items(), 20)
        shown = ", ".join(f"{key}={image_view.preview(item, 300)}" for key, item in pairs)
    else:
        shown = image_view.preview(arguments, 300)
    return ToolCall(_text(call, "id") or "", _text(named, "name") or "", shown)


def editable(image: Image) -> Editable:
    if not image_view.is_small(image, _LARGEST_EDIT):
        return Editable(None, False)
    plain = to_json(thaw(image, None))
    text = json.dumps(plain, indent=2, ensure_ascii=False)
    return Editable(text, equal(freeze(plain, "the value"), image))


def difference(change: Change) -> Difference:
    before = None if change.kind == "added" else _side(change.before)
    after = None if change.kind == "removed" else _side(change.after)
    return Difference(change.kind, change.path, change.old_path, before, after)


def _side(value: Any) -> str:
    if isinstance(value, Part):
        unit = {"text": "characters", "bytes": "bytes"}.get(value.form, "items")
        return value.preview + ("" if value.size is None else f"  ({value.size:,} {unit})")
    image = freeze(value, "the value")
    if message := _message(image):
        calls = [f"{call.name}({call.arguments})" for call in message.tool_calls]
        return f"{message.role}: " + "\n".join(filter(None, [message.text, *calls]))
    inside = image_view.children(image)
    if not inside or len(image_view.preview(image, 61)) <= 60:
        return image_view.preview(image, 2 * SMALL_BYTES)
    if isinstance(inside, list):
        return "\n".join(f"- {image_view.preview(item, SMALL_BYTES)}" for item in inside)
    return "\n".join(
        f"{key}: {image_view.preview(item, SMALL_BYTES)}" for key, item in inside.items()
    )
