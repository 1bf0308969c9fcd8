"""Stored values as the page draws them: trees, messages, and changes between two states.

Numbers travel as text, since a browser would round a long integer and drop the ".0" of a float.
"""

from __future__ import annotations

import json
from collections import deque
from itertools import islice
from typing import Any

from forkpoint.codec import Image, equal, freeze, thaw
from forkpoint.timeline import Change, Part, image_view, messages, to_json
from forkpoint.timeline.image_view import CHILDREN_PER_PAGE, MISSING, SMALL_BYTES
from forkpoint.timeline.json_data import restored_message
from forkpoint.timeline.paths import Path, format_path, parse_path
from forkpoint.timeline.word_diff import word_diff
from forkpoint.web.schemas import (
    Block,
    Difference,
    Editable,
    EditableMessage,
    Message,
    ToolCall,
    Value,
)

_VALUES_PER_RESPONSE, _VALUES_PER_CHANGE = 600, 30
_LONGEST_MESSAGE = 4000
_LONGEST_BLOCKS = {"text": 1200, "thinking": 300}
_LONGEST_BLOCK, _LONGEST_ARGUMENT, _LONGEST_NAME = 600, 300, 200
_MOST_ARGUMENTS = 20
_SHORT_VALUE = 60
_LARGEST_EDIT = 200_000


def tree(image: Image, path: Path, offset: int = 0, room: int = _VALUES_PER_RESPONSE) -> Value:
    """A page of a value. Small things inside it are opened too, which saves requests."""
    root = _closed(image, path)
    waiting = deque([(root, image, path, offset)])
    while waiting and room > 0:
        value, image, path, offset = waiting.popleft()
        for child, item, below in _open(value, image, path, offset):
            room -= 1
            if child.message is None and image_view.is_small(item, SMALL_BYTES):
                waiting.append((child, item, below, 0))
    return root


def _closed(image: Image, path: Path) -> Value:
    form, items = image_view.form(image), image_view.children(image)
    return Value(
        format_path(path),
        str(path[-1]) if path else None,
        form,
        image_view.type_name(image),
        image_view.size(image),
        # A scalar has no parts to unfold, so its preview is all of it.
        image_view.preview(image, SMALL_BYTES) if form == "scalar" else image_view.preview(image),
        message_of(image, path),
        is_chat=isinstance(items, list) and any(map(messages.read_message, items[:1] + items[-1:])),
    )


def _open(value: Value, image: Image, path: Path, offset: int) -> list[tuple[Value, Image, Path]]:
    if value.size is None:
        return []
    value.offset, text, items = image_view.page(image, path, offset)
    if text is not None:
        value.text = text if isinstance(text, str) else text.hex(" ")
        return []
    opened = [(_closed(item, below), item, below) for item, below in items]
    value.children = [child for child, _, _ in opened]
    return opened


def message_of(image: Image, path: Path) -> Message | None:
    """None if the value is not a message. `path` is where it is stored, to unfold its blocks."""
    if (found := messages.read_message(image)) is None:
        return None
    # Calls have their own allowance, so that they show however much comes before them.
    calls = [at for at, block in enumerate(found.blocks) if block.is_call][:CHILDREN_PER_PAGE]
    kept = sorted({*range(len(found.blocks))[:CHILDREN_PER_PAGE], *calls})
    blocks = tuple(_block(found.blocks[at], path, bool(calls)) for at in kept)
    texts = (block.body for block in found.blocks[:CHILDREN_PER_PAGE] if block.kind == "text")
    text = "\n".join(text[: _LONGEST_MESSAGE + 1] for text in texts)
    return Message(
        role=_cut(found.voice, _LONGEST_NAME),
        name=found.name and _cut(found.name, _LONGEST_NAME),
        text=text[:_LONGEST_MESSAGE],
        cut=len(text) > _LONGEST_MESSAGE,
        failed=found.failed,
        tool_calls=tuple(
            ToolCall(b.call_id or "", b.name or "", b.text) for b in blocks if b.kind == "call"
        ),
        answers=found.call_id and _cut(found.call_id, _LONGEST_NAME),
        blocks=blocks,
        more=len(found.blocks) - len(blocks),
    )


def _block(block: messages.MessageBlock, path: Path, has_calls: bool) -> Block:
    body, room = block.body, _LONGEST_BLOCKS.get(block.kind, _LONGEST_BLOCK)
    if has_calls and not block.is_call:  # The calls come last, and should be in view.
        room = min(room, _LONGEST_ARGUMENT)
    if block.kind == "attachment":
        text, is_cut = "", True
    elif type(body) is str:
        text, is_cut = _cut(body, room), len(body) > room
    elif block.is_call and type(body) is dict:
        pairs = islice(body.items(), _MOST_ARGUMENTS)
        shown = [f"{_cut(str(k), 80)}={image_view.preview(v, _LONGEST_ARGUMENT)}" for k, v in pairs]
        text = ", ".join(shown + ["…"] * (len(body) > _MOST_ARGUMENTS))
        is_cut = "…" in text
    else:
        text = image_view.preview(body, _LONGEST_ARGUMENT)
        is_cut = "…" in text
    return Block(
        kind=block.kind,
        name=block.name and _cut(block.name, _LONGEST_NAME),
        call_id=block.call_id and _cut(block.call_id, _LONGEST_NAME),
        text=text,
        cut=is_cut,
        path=format_path((*path, *block.path)),
        note=block.note and _cut(block.note, _LONGEST_BLOCK),
        failed=block.failed,
    )


def _cut(text: str, room: int) -> str:
    return text if len(text) <= room else f"{text[:room]}…"


def editable(state: Image, path: Path) -> Editable:
    written, is_exact = _as_json(image_view.descend(state, path))
    if text_path := _text_path(state, path):
        text = image_view.descend(state, text_path)
        # A browser's text field would turn each carriage return into a line feed.
        if len(text) <= _LARGEST_EDIT and "\r" not in text:
            return EditableMessage(written, is_exact, text, format_path(text_path))
    return Editable(written, is_exact)


def _as_json(image: Image) -> tuple[str | None, bool]:
    if not image_view.is_small(image, _LARGEST_EDIT):
        return None, False
    written = json.dumps(to_json(thaw(image, None)), indent=2, ensure_ascii=False)
    try:
        read = freeze(json.loads(written, object_hook=restored_message), "the value")
    except ValueError:
        return written, False
    return written, equal(read, image)


def _text_path(state: Image, path: Path) -> Path:
    """The text of the message that a path leads to or into, if there is just one there."""
    for depth in range(len(path), 0, -1):
        if message := messages.read_message(image_view.descend(state, path[:depth])):
            said = (block for block in message.blocks if block.kind in ("text", "result"))
            paths = [(*path[:depth], *block.path) for block in said]
            paths = [each for each in paths if each[: len(path)] == path]
            is_one = len(paths) == 1 and type(image_view.descend(state, paths[0])) is str
            return paths[0] if is_one else ()
    return ()


def difference(change: Change, old: Image, new: Image) -> Difference:
    """`old` and `new` are the two states."""
    before = None if change.kind == "added" else change_text(change.before)
    after = None if change.kind == "removed" else change_text(change.after)
    paths = parse_path(change.old_path or change.path), parse_path(change.path)
    a, b = (
        MISSING if text is None else image_view.descend(state, path)
        for text, state, path in zip((before, after), (old, new), paths, strict=True)
    )
    if change.kind in ("added", "removed"):
        # A set's member has no path of its own: the change has the set's, which both states have.
        pairs = zip((old, new), paths, strict=True)
        if all(image_view.form(image_view.descend(*pair)) == "set" for pair in pairs):
            a = b = MISSING
    words = None
    values: list[Value | None]
    if (
        change.kind == "changed"
        and type(a) is type(b) is str
        and max(len(a), len(b)) > _SHORT_VALUE // 2
    ):
        values = [_closed(a, paths[0]), _closed(b, paths[1])]
        words = word_diff(a, b) if len(a) + len(b) <= 2 * SMALL_BYTES else None
    else:
        values = [_side(a, paths[0]), _side(b, paths[1])]
    texts = change.kind, change.path, change.old_path, before, after
    return Difference(*texts, values[0], values[1], words)


def _side(image: Image, path: Path) -> Value | None:
    """None if its text says it all."""
    if image is MISSING:
        return None
    value = _closed(image, path)
    if value.message or not image_view.is_small(image, SMALL_BYTES):
        return value
    is_short = len(image_view.preview(image, _SHORT_VALUE + 1)) <= _SHORT_VALUE
    is_plain = value.size is None or (is_short and len(value.preview) <= _SHORT_VALUE)
    return None if is_plain and not value.is_chat else tree(image, path, room=_VALUES_PER_CHANGE)


def change_text(value: Any) -> str:
    if isinstance(value, Part):
        unit = {"text": "characters", "bytes": "bytes"}.get(value.form, "items")
        return value.preview + ("" if value.size is None else f"  ({value.size:,} {unit})")
    image = freeze(value, "the value")
    if message := message_of(image, ()):
        return f"{message.role}: " + "\n".join(filter(None, map(_block_text, message.blocks)))
    inside = image_view.children(image)
    if not inside or len(image_view.preview(image, _SHORT_VALUE + 1)) <= _SHORT_VALUE:
        return image_view.preview(image, 2 * SMALL_BYTES)
    if isinstance(inside, list):
        return "\n".join(f"- {image_view.preview(item, SMALL_BYTES)}" for item in inside)
    return "\n".join(
        f"{key}: {image_view.preview(item, SMALL_BYTES)}" for key, item in inside.items()
    )


def _block_text(block: Block) -> str:
    return f"{block.name}({block.text or block.note or ''})" if block.name else block.text
