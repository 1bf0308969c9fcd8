"""Where the request of a call differs from a recorded one, as lines for an error message."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, cast

from forkpoint.codec import Image
from forkpoint.codec.image import TAG_TYPE
from forkpoint.engine.calls.call_key import comparable

_AROUND, _LONGEST = 40, 160
_ABSENT: Any = object()


def differences(old: Image, new: Image) -> list[str]:
    before, after = (dict(_leaves(comparable(image), "")) for image in (old, new))
    pairs = {path: (before.get(path, _ABSENT), after.get(path, _ABSENT)) for path in before | after}
    return [
        "  {}\n    - {}\n    + {}".format(ascii(path[1:])[1:-1], *_excerpts(a, b))
        for path, (a, b) in pairs.items()
        if type(a) is not type(b) or a != b
    ]


def _leaves(image: Image, path: str) -> Iterator[tuple[str, Any]]:
    tag: Any = image[0] if type(image) is list and image else None
    if type(tag) is TAG_TYPE:
        yield f"{path}.class", cast(Any, tag).data.decode(errors="replace")
        is_record = len(image) == 2 and type(image[1]) is dict
        yield from _leaves(image[1] if is_record else image[1:], path)
    elif type(image) is list and image:
        for index, item in enumerate(image):
            yield from _leaves(item, f"{path}[{index}]")
    elif type(image) is dict and image:
        for key, item in image.items():
            yield from _leaves(item, f"{path}.{key}")
    else:
        yield path, image


def _excerpts(a: Any, b: Any) -> tuple[str, str]:
    """Two texts are shown from just before their first difference."""
    start = 0
    if type(a) is type(b) is str:
        unequal = (at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
        start = max(0, next(unequal, min(len(a), len(b))) - _AROUND)
    return _excerpt(a, start), _excerpt(b, start)


def _excerpt(value: Any, start: int) -> str:
    if value is _ABSENT:
        return "(nothing)"
    text = repr(value[start : start + _LONGEST] if type(value) in (str, bytes) else value)
    is_cut = type(value) in (str, bytes) and len(value) > start + _LONGEST
    return f"{'...' * bool(start)}{text[: 2 * _LONGEST]}{'...' * is_cut}"
