"""Read an encoded value (an image) for display: its children, pages and previews.

Only what is shown is decoded, so the cost does not grow with the size of the value.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, Final, NamedTuple, cast

from forkpoint.codec import Image, thaw
from forkpoint.codec.addresses import differing
from forkpoint.codec.format import MAPPING_KINDS, TypeTag
from forkpoint.codec.image import TAG_TYPE
from forkpoint.codec.object_fields import ObjectFields
from forkpoint.errors import UnknownPlaceError
from forkpoint.timeline.paths import Path, format_path
from forkpoint.timeline.places import suggestion
from forkpoint.timeline.results import Form, Part, Section

MISSING: Final[Any] = object()
"""Returned for a key or an index that an image does not have."""

Children = dict[str | int, Image] | list[Image]

_FORMS: dict[int, Form] = {
    **dict.fromkeys((TypeTag.TUPLE, TypeTag.DEQUE), "list"),
    **dict.fromkeys((TypeTag.SET, TypeTag.FROZENSET), "set"),
    **dict.fromkeys(MAPPING_KINDS, "mapping"),
    **dict.fromkeys((TypeTag.LIBRARY, TypeTag.ENUM), "scalar"),
    TypeTag.MESSAGE: "message",
}
_PLAIN_FORMS: dict[type, Form] = {dict: "mapping", list: "list", str: "text", bytes: "bytes"}
_BUILT_IN: dict[int, str] = {
    TypeTag.TUPLE: "tuple",
    TypeTag.SET: "set",
    TypeTag.FROZENSET: "frozenset",
    TypeTag.DEQUE: "deque",
    TypeTag.DICT: "dict",
    TypeTag.ORDERED_DICT: "OrderedDict",
    TypeTag.COUNTER: "Counter",
    TypeTag.DEFAULT_DICT: "defaultdict",
}
_PREVIEW = 80
_CHARACTERS_PER_PAGE = 20_000
CHILDREN_PER_PAGE = 100
SMALL_BYTES = 2000


def tag(image: Image) -> Any:
    """The tag of an image that stands for another type, or None."""
    return image[0] if type(image) is list and image and type(image[0]) is TAG_TYPE else None


def form(image: Image) -> Form:
    if found := tag(image):
        return _FORMS.get(found.code, "object")
    return _PLAIN_FORMS.get(type(image), "scalar")


def type_name(image: Image) -> str:
    if found := tag(image):
        return _BUILT_IN.get(found.code) or str(found.data.decode().rpartition(":")[2])
    return "None" if image is None else type(image).__name__


def children(image: Image) -> Children | None:
    """A list of items or a dict of fields, which must not be changed. None for a leaf."""
    if (found := tag(image)) is None:
        return image if type(image) in (dict, list) else None
    kind = _FORMS.get(found.code)
    if kind == "scalar":
        return None
    if kind in ("list", "set"):
        return list(islice(image, 1, None))
    if kind == "mapping":
        return dict(zip(map(_label, image[1::2]), image[2::2], strict=True))
    if found.code == TypeTag.CUSTOM:
        return image[1] if type(image[1]) is dict else {"value": image[1]}
    return dict(ObjectFields(image[1]).readable().items())


def _label(key: Image) -> str | int:
    return key if type(key) in (str, int) else preview(key, 10_000)


def child(image: Image, step: str | int) -> Image:
    found = children(image)
    if isinstance(found, dict):
        return found.get(step, MISSING)
    if found is None or not isinstance(step, int) or not -len(found) <= step < len(found):
        return MISSING
    return found[step]


def size(image: Image) -> int | None:
    """The number of children, characters or bytes. None for a scalar."""
    sized = image if type(image) in (str, bytes) else children(image)
    return None if sized is None else len(sized)


def descend(image: Image, path: Sequence[str | int]) -> Image:
    for step in path:
        image = child(image, step)
    return image


def require(root: Image, path: Path, place: str) -> tuple[Path, Image]:
    """The image at a path, and that path with its indexes counted from the start."""
    image, steps = root, list[str | int]()
    for step in path:
        inside, found = children(image), child(image, step)
        if found is MISSING:
            where = format_path(steps) or "The state"
            raise UnknownPlaceError(f"{where} at {place} {_lack(image, inside, step)}")
        steps.append(step % len(inside) if type(inside) is list and type(step) is int else step)
        image = found
    return tuple(steps), image


def _lack(image: Image, inside: Children | None, step: str | int) -> str:
    if inside is None:
        return f"is of type {type_name(image)}, which has no keys or items."
    if isinstance(inside, list):
        return f"has {len(inside):,} items and no [{step!r}]."
    names = [str(key) for key in islice(inside, 5000)]
    listed = f" Its keys are: {', '.join(map(repr, names[:20]))}." if names else " It is empty."
    return f"has no key {step!r}.{suggestion(str(step), names) or listed}"


def identity(image: Image) -> str | int | None:
    """The id of a message, or of any record that has one."""
    if (found := tag(image)) and found.code >= TypeTag.MESSAGE:
        image = image[1]
    name = image.get("id") if type(image) is dict else None
    return name if type(name) in (str, int) else None


def shared_start(a: list[Image], b: list[Image]) -> int:
    """The length of the prefix in which two lists hold identical objects."""
    return next(iter(differing(a, b)), min(len(a), len(b)))


def is_small(image: Image, budget: int) -> bool:
    """Whether it takes about `budget` bytes or fewer. It looks at no more than that."""
    pending = [image]
    while pending:
        item = pending.pop()
        kind = type(item)
        if kind in _PLAIN_FORMS:
            budget -= len(item) * (1 if kind in (str, bytes) else 8)
            if budget < 0:
                return False
            if kind is dict:
                pending += (*item, *item.values())
            elif kind is list:
                pending += item
    return True


def preview(image: Image, room: int = _PREVIEW) -> str:
    """One line of at most `room` characters, at a cost that does not grow with the value."""
    text = _sketch(image, room)
    return text if len(text) <= room else f"{text[: room - 1]}…"


def _sketch(image: Image, room: int) -> str:
    if type(image) in (str, bytes):
        return repr(image[:room])
    if type(image) is int and image.bit_length() > 4000:
        return f"<int of {image.bit_length():,} bits>"
    if type(image) not in (list, dict):
        return repr(image)
    if type(image) is dict and len(image) < 8 and all(map(_is_brief, image.values())):
        return repr(image)
    kind, name = form(image), type_name(image)
    if kind == "scalar":
        return _scalar(image, name)
    if kind == "message":
        return _message_preview(image, name, room)
    inside = children(image[: 2 * room + 1] if type(image) is list else image)
    pairs = inside.items() if isinstance(inside, dict) else enumerate(inside or ())
    pieces: list[str] = []
    for key, item in pairs:
        if room <= 0:
            pieces.append("…")
            break
        label = {"mapping": f"{key!r}: ", "object": f"{key}="}.get(kind, "")
        pieces.append(label + _sketch(item, max(1, room - len(label) - 1)) if room > 1 else "…")
        room -= len(pieces[-1]) + 2
    brackets = {"list": "[]", "tuple": "()", "dict": "{}", "set": "{}"}.get(name, (f"{name}(", ")"))
    comma = "," if name == "tuple" and len(pieces) == 1 else ""
    return f"{brackets[0]}{', '.join(pieces)}{comma}{brackets[1]}"


def _is_brief(image: Image) -> bool:
    kind = type(image)
    return len(image) < _PREVIEW if kind is str else kind is int and image.bit_length() < 64


def _scalar(image: Image, name: str) -> str:
    if image[0].code == TypeTag.ENUM:
        return f"{name}.{image[1].get('name', image[1].get('value'))}"
    if "Secret" in name:
        return f"{name}('**********')"
    if name == "numpy.ndarray":
        return f"ndarray({_sketch(image[2], 40)}, {_sketch(image[1], 20)})"
    if "." in name or not is_small(image, 1000):
        return f"{name}({_sketch(image[1], _PREVIEW)})"
    return f"{name}({thaw(image, None)})"


def _message_preview(image: Image, name: str, room: int) -> str:
    """Its words and its calls. `messages.read_message` gives the rest."""
    fields = cast("dict[str, Image]", children(image))
    content = fields.get("content", "")
    texts = [child(block, "text") for block in content[:room]] if type(content) is list else []
    listed = (fields.get(key) for key in ("tool_calls", "invalid_tool_calls"))
    calls = [c for each in listed if type(each) is list for c in each[:room] if type(c) is dict]
    said = [text for text in texts if type(text) is str] or [content] * bool(content or not calls)
    pieces = [_sketch(text, room) for text in said]
    pieces += [f"{call.get('name')}({_sketch(call.get('args'), room)})" for call in calls]
    return f"{name}: {' '.join(pieces)}"


class ValuePage(NamedTuple):
    """A slice of a text or of bytes, or some children of a container with their paths."""

    offset: int
    text: str | bytes | None
    children: list[tuple[Image, Path]]


def window(size: int, offset: int, limit: int | None) -> range:
    """The positions on a page. A negative offset counts from the end."""
    return range(size)[offset:][:limit]


def page(image: Image, path: Path, offset: int, limit: int | None = None) -> ValuePage:
    """One page of a value that has a `size`."""
    if (inside := children(image)) is None:
        shown = window(len(image), offset, limit or _CHARACTERS_PER_PAGE)
        return ValuePage(shown.start, image[shown.start : shown.stop], [])
    shown = window(len(inside), offset, limit or CHILDREN_PER_PAGE)
    pairs = inside.items() if isinstance(inside, dict) else enumerate(inside)
    items = [(item, (*path, key)) for key, item in islice(pairs, shown.start, shown.stop)]
    return ValuePage(shown.start, None, items)


def decode(image: Image, path: Path, fold: bool, section: Section = "state") -> Any:
    """The value or, with `fold`, a Part in place of a large one."""
    if fold and not is_small(image, SMALL_BYTES):
        return _part(image, path, section)
    return thaw(image, None)


def open_part(image: Image, path: Path, section: Section, offset: int, limit: int | None) -> Part:
    """A Part with one page of its children or of its text."""
    part = _part(image, path, section)
    if part.size is None:
        return replace(part, folded=False, value=thaw(image, None))
    offset, text, items = page(image, path, offset, limit)
    if text is not None:
        return replace(part, folded=len(text) < part.size, value=text, offset=offset)
    return replace(part, offset=offset, children=tuple(_part(*item, section) for item in items))


def _part(image: Image, path: Path, section: Section) -> Part:
    small, key = is_small(image, SMALL_BYTES), path[-1] if path else None
    summary = form(image), type_name(image), size(image), preview(image)
    value = thaw(image, None) if small else None
    return Part(section, format_path(path), key, *summary, not small, value)
