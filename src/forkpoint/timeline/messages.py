"""Read any stored chat message into one form, which the terminal and the page both draw.

It knows LangChain's objects and their dumps, OpenAI's chat messages and Responses items, and
Anthropic's messages, as dicts or as the objects of the providers' packages. Nothing is cut here.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from forkpoint.codec import Image
from forkpoint.timeline import image_view
from forkpoint.timeline.paths import Path

BlockKind = Literal[
    "text", "thinking", "refusal", "call", "invalid_call", "result", "attachment", "other"
]
Fields = dict[Any, Image]

_VOICES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function"), "tool"),
    **dict.fromkeys(("system", "developer"), "system"),
}
_PAYLOAD = frozenset({"content", "tool_calls", "function_call", "refusal", "tool_call_id"})
_DRAWN = _PAYLOAD | {"role", "name", "invalid_tool_calls", "reasoning_content", "reasoning"}
_BOOKKEEPING = frozenset(
    {"id", "type", "status", "model", "usage", "stop_reason", "stop_sequence", "cache_control"}
    | {"additional_kwargs", "response_metadata", "usage_metadata", "tool_call_chunks"}
)
_TEXTS = frozenset({"text", "input_text", "output_text"})
_THOUGHTS = frozenset({"thinking", "reasoning", "redacted_thinking"})
_CALLS = frozenset(
    {"tool_use", "server_tool_use", "mcp_tool_use", "tool_call", "server_tool_call"}
    | {"function_call", "custom_tool_call", "mcp_call", "web_search_call", "computer_call"}
    | {"file_search_call", "code_interpreter_call"}
)
_ARGUMENTS = ("args", "arguments", "input", "action", "queries", "code")
_ATTACHMENTS = frozenset({"image", "audio", "video", "file", "document"})


class MessageBlock(NamedTuple):
    """One part of a message."""

    kind: BlockKind
    body: Image
    """Its text, a call's arguments, or else the block as it is stored."""
    path: Path
    """From the message to `body`."""
    name: str | None = None
    """The tool that is called, or the type of an attachment or of an unknown block."""
    call_id: str | None = None
    """Of a call, or of the call that a result answers."""
    note: str | None = None
    """Why a call is invalid, what an attachment holds, or why there is no text."""
    failed: bool = False

    @property
    def is_call(self) -> bool:
        return self.kind in ("call", "invalid_call")


class ChatMessage(NamedTuple):
    role: str
    """As stored, such as "human" for a HumanMessage and "user" for OpenAI's."""
    blocks: list[MessageBlock]
    name: str | None = None
    call_id: str | None = None
    """Of the tool call that the whole message answers."""
    failed: bool = False

    @property
    def voice(self) -> str:
        """The role in one spelling: "user", "assistant", "tool" or "system", if it is one."""
        return _VOICES.get(self.role, self.role)


def read_message(image: Image) -> ChatMessage | None:
    """None if the value is not a message."""
    if image_view.type_name(image) == "tuple" and len(image) == 3:
        is_pair = type(image[1]) is type(image[2]) is str and image[1] in _VOICES
        return ChatMessage(image[1], [MessageBlock("text", image[2], (1,))]) if is_pair else None
    if not (fields := _fields(image)) and image_view.form(image) != "message":
        return None
    role, kind = _text(fields, "role"), _text(fields, "type") or ""
    if image_view.form(image) == "message":
        own = image_view.type_name(image).partition("Message")[0].lower()
        if own == "remove":
            return ChatMessage(own, [MessageBlock("other", fields.get("id"), ("id",), "id")])
        return _message(role or own, fields, (), with_extras=False)
    if role is not None and (role == "assistant" or not _PAYLOAD.isdisjoint(fields)):
        return _message(role, fields, ())
    if kind in _VOICES and "content" in fields:
        return _message(kind, fields, ())
    if kind in _VOICES and len(fields) == 2 and "content" in (data := _fields(fields.get("data"))):
        return _message(kind, data, ("data",))
    return _response_item(kind, image, fields)


def _response_item(kind: str, image: Image, fields: Fields) -> ChatMessage | None:
    """An item of OpenAI's Responses API that stands among messages, and has no role."""
    if kind.endswith("_call_output") and "call_id" in fields:
        blocks = list(_content(fields.get("output"), ("output",)))
        return ChatMessage("tool", blocks, None, _text(fields, "call_id"))
    is_call = kind in _CALLS and ("call_id" in fields or "status" in fields)
    if is_call or (kind == "reasoning" and "summary" in fields):
        return ChatMessage("assistant", list(_block(image, ())))
    return None


def _message(role: str, fields: Fields, at: Path, with_extras: bool = True) -> ChatMessage:
    extras, in_extras = _fields(fields.get("additional_kwargs")), (*at, "additional_kwargs")
    # LangChain keeps the provider's own form of each call too, in the extras or in the content.
    calls = list(_calls(fields, at)) or list(_calls(extras, in_extras))
    listed = {call.call_id for call in calls} - {None}
    blocks = [*_thoughts_and_refusals(fields, at), *_thoughts_and_refusals(extras, in_extras)]
    blocks += (
        block
        for block in _content(fields.get("content"), (*at, "content"))
        if not block.is_call or block.call_id not in listed
    )
    blocks += calls
    blocks += (
        MessageBlock("other", item, (*at, key), str(key))
        for key, item in (fields.items() if with_extras else ())
        if key not in _DRAWN and key not in _BOOKKEEPING and item not in (None, [], {})
    )
    failed = _text(fields, "status") == "error"
    return ChatMessage(role, blocks, _text(fields, "name"), _text(fields, "tool_call_id"), failed)


def _thoughts_and_refusals(fields: Fields, at: Path) -> Iterator[MessageBlock]:
    """Thoughts and refusals that are stored beside the content."""
    for key in ("reasoning_content", "reasoning", "refusal"):
        if type(item := fields.get(key)) is str:
            if item:
                yield MessageBlock("refusal" if key == "refusal" else "thinking", item, (*at, key))
        elif item:
            yield from _block(item, (*at, key))


def _calls(fields: Fields, at: Path) -> Iterator[MessageBlock]:
    for key in ("tool_calls", "invalid_tool_calls"):
        if (items := _items(fields.get(key))) is not None:
            for index, call in enumerate(items):
                yield _call(call, (*at, key, index), is_invalid=key != "tool_calls")
        elif fields.get(key):
            yield MessageBlock("other", fields[key], (*at, key), key)
    if fields.get("function_call"):
        yield _call(fields["function_call"], (*at, "function_call"))


def _call(image: Image, at: Path, is_invalid: bool = False) -> MessageBlock:
    if not (outer := _fields(image)):
        return MessageBlock("other", image, at)
    nested = next((key for key in ("function", "custom") if _fields(outer.get(key))), None)
    fields, at = (_fields(outer[nested]), (*at, nested)) if nested else (outer, at)
    key = next((key for key in _ARGUMENTS if key in fields), None)
    if not fields.get(key) and fields.get("partial_json"):  # A streamed call of Anthropic's.
        key = "partial_json"
    return MessageBlock(
        "invalid_call" if is_invalid else "call",
        "" if fields.get(key) is None else fields[key],
        at if key is None else (*at, key),
        _text(fields, "name") or _text(outer, "type"),
        _text(outer, "call_id") or _text(outer, "id"),
        _text(outer, "error"),
        is_invalid,
    )


def _content(image: Image, at: Path) -> Iterator[MessageBlock]:
    if (items := _items(image)) is not None:
        for index, item in enumerate(items):
            yield from _block(item, (*at, index))
    elif image is not None:
        yield from _block(image, at)


def _block(image: Image, at: Path) -> Iterator[MessageBlock]:
    fields = _fields(image)
    kind = _text(fields, "type") or ""
    noun = kind.removeprefix("input_").removesuffix("_url")
    if type(image) is str:
        yield MessageBlock("text", image, at)
    elif _text(fields, "text") is not None and (kind in _TEXTS or len(fields) == 1):
        yield MessageBlock("text", fields["text"], (*at, "text"))
    elif kind == "refusal" and _text(fields, kind) is not None:
        yield MessageBlock("refusal", fields[kind], (*at, kind))
    elif kind in _THOUGHTS:
        yield from list(_thoughts(fields, at)) or [
            MessageBlock("thinking", "", at, note="not disclosed")
        ]
    elif kind in _CALLS or kind == "invalid_tool_call":
        yield _call(image, at, is_invalid=kind not in _CALLS)
        if fields.get("output"):  # A tool that the provider ran itself.
            yield from _results(fields, at)
    elif kind.endswith(("tool_result", "_call_output")):
        yield from _results(fields, at)
    elif noun in _ATTACHMENTS:
        yield MessageBlock("attachment", image, at, noun, note=_described(fields))
    else:
        yield MessageBlock("other", image, at, kind or None)


def _thoughts(fields: Fields, at: Path) -> Iterator[MessageBlock]:
    for key in ("thinking", "reasoning"):
        if _text(fields, key):
            yield MessageBlock("thinking", fields[key], (*at, key))
    for key in ("summary", "content"):
        for index, part in enumerate(_items(fields.get(key)) or ()):
            if text := _text(_fields(part), "text"):
                yield MessageBlock("thinking", text, (*at, key, index, "text"))


def _results(fields: Fields, at: Path) -> Iterator[MessageBlock]:
    """The first block says which call is answered, and has the text if the result starts so."""
    key = "content" if "content" in fields else "output"
    ids = (_text(fields, name) for name in ("tool_use_id", "tool_call_id", "call_id", "id"))
    failed = fields.get("is_error") is True or _text(fields, "status") == "error"
    first = MessageBlock("result", "", at, None, next(filter(None, ids), None), None, failed)
    body, at = fields.get(key), (*at, key)
    parts = [(body, at)] if (items := _items(body)) is None else []
    parts += ((item, (*at, index)) for index, item in enumerate(items or ()))
    # Results do not nest, so a stored value cannot make this recurse without end.
    inside = [_result_part(*part) for part in parts if part[0] is not None]
    if inside and inside[0].kind == "text":
        first = first._replace(body=inside[0].body, path=inside.pop(0).path)
    yield first
    yield from inside


def _result_part(image: Image, at: Path) -> MessageBlock:
    fields = _fields(image)
    if "content" in fields or "output" in fields:
        return MessageBlock("other", image, at, _text(fields, "type"))
    return next(_block(image, at))


def _described(block: Fields) -> str:
    """An attachment's name, type and address or size, wherever its provider puts them."""
    fields = dict(block)
    for key in ("source", "image_url", "input_audio", "file"):
        fields |= _fields(block.get(key))
    keys = ("filename", "title", "media_type", "mime_type", "format", "file_id", "id")
    facts = [_text(fields, key) for key in keys]
    for key in ("url", "image_url", "file_url", "file_data", "data", "base64"):
        if (text := _text(fields, key)) is None:
            continue
        if text.startswith("data:"):
            facts.append(text[5:100].partition(";")[0].partition(",")[0])
        is_address = key.endswith("url") and not text.startswith("data:")
        facts.append(text if is_address else f"{len(text):,} characters of data")
    return ", ".join(filter(None, facts))


def _fields(image: Image) -> Fields:
    if image_view.form(image) not in ("mapping", "object", "message"):
        return {}
    found = image_view.children(image)
    return found if isinstance(found, dict) else {}


def _items(image: Image) -> list[Image] | None:
    found = image_view.children(image) if image_view.form(image) == "list" else None
    return found if isinstance(found, list) else None


def _text(fields: Fields, key: str) -> str | None:
    found = fields.get(key)
    return found if type(found) is str else None
