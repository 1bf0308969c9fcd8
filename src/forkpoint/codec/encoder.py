"""Encode a Python value as an image, reusing the images of parts that have not changed."""

from collections.abc import Iterable, Mapping
from itertools import compress, count, repeat
from operator import attrgetter
from typing import Any

from forkpoint.codec.addresses import differing, identical
from forkpoint.codec.format import MAPPING_KINDS, Mark, TypeTag
from forkpoint.codec.image import ATOMS, Image, Placeholder, pack
from forkpoint.codec.limits import (
    MOST_BYTES,
    MOST_PARTS,
    PART,
    TOO_LARGE,
    atom_size,
    size_of,
    text_size,
)
from forkpoint.codec.registry import splitters
from forkpoint.codec.tracked_object import CannotEncode, Cell, next_serial
from forkpoint.codec.type_dispatch import splitter_for
from forkpoint.codec.types_stdlib import split_mapping
from forkpoint.errors import UnstorableValueError

MAX_DEPTH = 200
_STEPS_SHOWN = 24
_STRINGS = frozenset({str})
_TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep, or too deep for the stack. Flatten it."
_MANY = 16

_Start = tuple[list[Image], list[Cell | None], int, int, list[int]]
"""The images, children, size and content to carry over, and the positions left to freeze."""

_bulk, _height, _image, _size, _stale = map(
    attrgetter, ("bulk", "height", "image", "size", "stale")
)
_UNKNOWN = Cell(None)
_UNKNOWN.stale = True


def freeze(value: Any, label: str) -> Image:
    """The image of a value. `label` names the value in the error, should a part be refused."""
    if type(value) in ATOMS:
        return checked_atom(value, label)
    return Freezer({}).run(value, label).image


def freeze_together(labelled: Iterable[tuple[Any, str]], label: str) -> list[Image]:
    """The images of values that are stored as one list, and so share one size limit."""
    freezer, images, bulk = Freezer({}), [], PART
    for value, own_label in labelled:
        if type(value) in ATOMS:
            images.append(checked_atom(value, own_label))
            bulk += atom_size(value)
        else:
            cell = freezer.run(value, own_label)
            images.append(cell.image)
            bulk += cell.bulk
        if bulk > MOST_BYTES:
            raise UnstorableValueError(f"{label} {TOO_LARGE}")
    return images


def checked_atom(atom: Any, label: str) -> Image:
    if atom_size(atom) > MOST_BYTES:
        raise UnstorableValueError(f"{label} {TOO_LARGE}")
    return atom


class Freezer:
    """One pass over a value. `known` holds, by object id, the cells of earlier passes."""

    __slots__ = ("_aside", "_fresh", "_known", "_open", "_reach", "made")

    def __init__(self, known: Mapping[int, Cell]) -> None:
        self._known = known
        self._fresh: dict[int, Cell] = {}
        self._open: set[int] = set()
        self._aside: Freezer | None = None
        self._reach = 0  # The deepest level met below the object being frozen.
        self.made: list[Cell] = []
        """The new cells below the root, children before parents."""

    def run(self, value: Any, label: str, prior: Cell | None = None) -> Cell:
        """Freeze anything but an atom. `prior` is the cell of a value that it may resemble."""
        try:
            return self._visit(value, prior, 0)
        except CannotEncode as refusal:
            steps = refusal.steps[::-1]
            path = "".join(steps[:_STEPS_SHOWN]) + ("..." if len(steps) > _STEPS_SHOWN else "")
            raise UnstorableValueError(f"{label}{path} {refusal.reason}") from refusal.__cause__
        except RecursionError:
            raise UnstorableValueError(f"{label} {_TOO_DEEP}") from None

    def _visit(self, value: Any, prior: Cell | None, depth: int) -> Cell:
        kind, address = type(value), id(value)
        if address in self._open:
            raise CannotEncode(
                f"is a {kind.__name__} that contains itself. Refer to it by a key or id."
            )
        if depth >= MAX_DEPTH:
            raise CannotEncode(_TOO_DEEP)
        if kind is list:
            if len(value) > MOST_PARTS:
                raise CannotEncode(TOO_LARGE)
            cell = Cell(value)
            cell.parts, cell.plain, cell.weight = tuple(value), True, 1
        elif kind is dict:
            cell = _split_dict(value, prior)
        elif kind is Placeholder:
            cell = Cell(value)
            cell.image, cell.bulk = value.image, size_of(value.image)
            return cell
        else:
            cell = (splitters.get(kind) or splitter_for(kind))(value)
        if prior is not None and not _can_follow(cell, prior, depth):
            prior = None
        outer, self._reach = self._reach, depth + (1 if prior is None else prior.height)
        self._open.add(address)
        if cell.opaque:
            self._fill_opaque(cell, depth + 1)
        else:
            self._fill(cell, prior, depth + 1)
        self._open.remove(address)
        cell.height, cell.serial = self._reach - depth, next_serial()
        if outer > self._reach:
            self._reach = outer
        if depth:
            self._fresh[address] = cell
            if cell.size:
                self.made.append(cell)
        return cell

    def _fill(self, cell: Cell, prior: Cell | None, depth: int) -> None:
        parts = cell.parts
        start = self._regroup(parts, prior, depth) if len(parts) >= _MANY else None
        if start is not None:
            prior = None
        images, children, size, content, todo = start or _start(parts, prior)
        for at in todo:
            part, child = parts[at], children[at]
            if child is not None:
                size -= child.size
                children[at] = None
            if type(part) in ATOMS:
                images[at] = part
                content += atom_size(part)
                continue
            found = self._fresh.get(id(part)) or self._known.get(id(part))
            if found is None or found.stale or depth + found.height > MAX_DEPTH:
                try:
                    found = self._visit(part, found or child, depth)
                except CannotEncode as refusal:
                    refusal.steps.append(_step(cell, at))
                    raise
            elif depth + found.height > self._reach:
                self._reach = depth + found.height
            images[at] = found.image
            content += found.bulk
            if content > MOST_BYTES:
                break
            if found.size:
                children[at] = found
                size += found.size
        bulk = content + PART
        if cell.keys:
            names = "".join(cell.keys)
            bulk += len(names) if names.isascii() else sum(map(text_size, cell.keys))
        if cell.tag is not None:
            bulk += len(cell.tag.data) + (PART if cell.keys is None else 2 * PART)
        if bulk > MOST_BYTES:
            raise CannotEncode(TOO_LARGE)
        cell.bulk, cell.content = bulk, content
        cell.children, cell.size = children, size + cell.weight
        cell.images = None if cell.unordered else images
        cell.image = _assemble(cell, images, prior, todo)

    def _regroup(self, parts: tuple[Any, ...], prior: Cell | None, depth: int) -> _Start | None:
        """Reuse the images of items that only moved, as after a load or in a sliding window."""
        if id(parts[0]) not in self._known or (
            prior and prior.parts and parts[0] is prior.parts[0]
        ):
            return None
        children: list[Any] = list(map(self._known.get, map(id, parts), repeat(_UNKNOWN)))
        todo = list(compress(count(), map(_stale, children)))
        for at in todo:
            children[at] = _UNKNOWN
        if (reach := depth + max(map(_height, children))) > MAX_DEPTH:
            return None
        self._reach = max(self._reach, reach)
        images, size, content = (
            list(map(_image, children)),
            sum(map(_size, children)),
            sum(map(_bulk, children)),
        )
        for at in todo:
            children[at] = None
        return images, children, size, content, todo

    def _fill_opaque(self, cell: Cell, depth: int) -> None:
        # Its parts are copies made for the occasion, so none of them is worth watching.
        aside = self._aside = self._aside or _Aside({})
        aside._open, aside._reach = self._open, self._reach
        aside._fill(cell, None, depth)
        self._reach = aside._reach
        cell.parts, cell.children, cell.images = (), (), None
        cell.weight = cell.size = 1


class _Aside(Freezer):
    """Freezes what is inside opaque objects, all in one pass so that shared parts are met once."""

    __slots__ = ()

    def _fill_opaque(self, cell: Cell, depth: int) -> None:
        self._fill(cell, None, depth)


def _split_dict(value: dict[Any, Any], prior: Cell | None) -> Cell:
    copy = value.copy()
    keys = tuple(copy)
    if prior is not None and prior.keys is not None and identical(keys, prior.keys):
        keys = prior.keys
    elif not _STRINGS.issuperset(map(type, keys)):
        return split_mapping(value)
    cell = Cell(value)
    cell.keys, cell.parts, cell.plain, cell.weight = keys, tuple(copy.values()), True, 1
    return cell


def _can_follow(cell: Cell, prior: Cell, depth: int) -> bool:
    return (
        prior.images is not None
        and not cell.unordered
        and 2 * len(cell.parts) >= len(prior.parts)
        and depth + prior.height <= MAX_DEPTH
    )


def _start(parts: tuple[Any, ...], prior: Cell | None) -> _Start:
    length = len(parts)
    if prior is None or prior.images is None:
        todo, content = [], 0
        for at, part in enumerate(parts):
            kind = type(part)
            if kind is str and part.isascii():  # Spares most atoms a call.
                content += PART + len(part)
            elif kind in ATOMS:
                content += atom_size(part)
            else:
                todo.append(at)
        return list(parts), [None] * length, 0, content, todo
    images, children = prior.images[:length], list(prior.children)
    size, content = prior.size - prior.weight, prior.content
    if len(children) > length:
        gone = zip(children[length:], prior.images[length:], strict=True)
        content -= sum(child.bulk if child else size_of(image) for child, image in gone)
        size -= sum(child.size for child in children[length:] if child)
        del children[length:]
    todo = differing(parts, prior.parts)
    if prior.stale:
        todo = sorted({*todo, *[at for at, child in enumerate(children) if child and child.stale]})
    for at in todo:
        child = children[at]
        content -= child.bulk if child else size_of(images[at])
    if added := length - len(children):
        todo += range(len(children), length)
        images += [None] * added
        children += [None] * added
    return images, children, size, content, todo


def _assemble(cell: Cell, images: list[Image], prior: Cell | None, todo: Iterable[int]) -> Image:
    tag, keys = cell.tag, cell.keys
    if prior is not None and prior.tag is tag and len(prior.parts) == len(images):
        if not todo and (keys is prior.keys or keys == prior.keys):
            return prior.image
        if tag is None and keys is not None and keys is prior.keys:
            image = prior.image.copy()
            for at in todo:
                image[keys[at]] = images[at]
            return image
    if keys is not None:
        fields = dict(zip(keys, images))  # noqa: B905 - the keyword is slow, and they line up
        return fields if tag is None else [tag, fields]
    if cell.unordered:  # Hash order differs between processes, and would spoil diffs.
        natural = set(map(type, images)) in ({str}, {int})
        images = sorted(images) if natural else sorted(images, key=pack)
    return images if tag is None else [tag, *images]


def _step(cell: Cell, at: int) -> str:
    """How Python would spell the way from an object to one of its parts."""
    if cell.tag is None:
        return f"[{at}]" if cell.keys is None else _subscript(cell.keys[at])
    if cell.keys is not None:
        key = cell.keys[at]
        if key == Mark.CONTENT:
            return ".args" if cell.tag.code == TypeTag.EXCEPTION else ""
        return "." + (key[1:] if key.startswith(Mark.PREFIXES) else key)
    if cell.tag.code in MAPPING_KINDS:
        return _subscript(cell.parts[at - 1]) if at % 2 else "<a key>"
    if cell.tag.code in (TypeTag.CUSTOM, TypeTag.LIBRARY):
        return "<encoded>" if cell.tag.code == TypeTag.CUSTOM else "<a part>"
    return "<an item>" if cell.unordered else f"[{at}]"


def _subscript(key: object) -> str:
    if (type(key) is str and len(key) <= 80) or (type(key) is int and key.bit_length() <= 64):
        return f"[{key!r}]"
    return f"[<a {type(key).__name__} key>]"
