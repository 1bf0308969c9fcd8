"""Large values, a page at a time. Only what is shown is decoded."""

from __future__ import annotations

from dataclasses import replace
from itertools import islice
from typing import Any

from forkpoint.codec import Image, thaw
from forkpoint.timeline import image_view
from forkpoint.timeline.paths import Path, format_path
from forkpoint.timeline.results import Part, Section

SMALL_BYTES = 2000
_CHILDREN_A_PAGE = 100
_CHARACTERS_A_PAGE = 20_000


def decode(image: Image, path: Path, fold: bool, section: Section = "state") -> Any:
    """The value or, with `fold`, a Part in place of a large one."""
    if fold and not image_view.is_small(image, SMALL_BYTES):
        return closed(image, path, section)
    return thaw(image, None)


def closed(image: Image, path: Path, section: Section) -> Part:
    inside, small = image_view.children(image), image_view.is_small(image, SMALL_BYTES)
    sized = image if type(image) in (str, bytes) else inside
    return Part(
        section,
        format_path(path),
        path[-1] if path else None,
        image_view.form(image),
        image_view.type_name(image),
        None if sized is None else len(sized),
        image_view.preview(image),
        not small,
        thaw(image, None) if small else None,
    )


def opened(image: Image, path: Path, section: Section, offset: int, limit: int | None) -> Part:
    part, inside = closed(image, path, section), image_view.children(image)
    if part.size is None:
        return replace(part, folded=False, value=thaw(image, None))
    usual = _CHARACTERS_A_PAGE if inside is None else _CHILDREN_A_PAGE
    page = window(part.size, offset, limit or usual)
    if inside is None:
        text = image[page.start : page.stop]
        return replace(part, folded=len(text) < part.size, value=text, offset=page.start)
    pairs = inside.items() if isinstance(inside, dict) else enumerate(inside)
    shown = islice(pairs, page.start, page.stop)
    parts = tuple(closed(item, (*path, key), section) for key, item in shown)
    return replace(part, offset=page.start, children=parts)


def window(size: int, offset: int, limit: int | None) -> range:
    """The positions on a page. A negative offset counts from the end."""
    return range(size)[offset:][:limit]
