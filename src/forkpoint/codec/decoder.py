"""Decode an image into a new Python value."""

from collections.abc import Callable, Iterable
from functools import partial
from gc import get_referents
from typing import Any

from forkpoint.codec import types_messages, types_stdlib
from forkpoint.codec.class_lookup import Classes
from forkpoint.codec.format import TypeTag
from forkpoint.codec.image import ATOMS, TAG_TYPE, Image, Placeholder, Tag, damaged
from forkpoint.codec.limits import PART, size_of, text_size
from forkpoint.codec.object_fields import ObjectFields
from forkpoint.codec.registry import registrations
from forkpoint.codec.tracked_object import FENCE, Cell, LeafCell, next_serial
from forkpoint.codec.type_dispatch import shape_of
from forkpoint.codec.types_messages import FILLED_HOLDERS
from forkpoint.errors import ForkpointError, StoredClassError

Builder = Callable[[Any], Any]

_STRINGS = frozenset({str})
_KIND_NAMES = {
    TypeTag.CUSTOM: "a class registered with encode and decode",
    TypeTag.DATACLASS: "a dataclass",
    TypeTag.MODEL: "a Pydantic model",
    TypeTag.MODEL_V1: "a Pydantic 1 model",
    TypeTag.NAMED_TUPLE: "a named tuple",
    TypeTag.ENUM: "an enum",
    TypeTag.SUBCLASS: "a subclass of a built-in type",
    TypeTag.EXCEPTION: "an exception",
    TypeTag.OBJECT: "a registered class",
}
# Their records have one form, and an import from LangGraph cannot tell them apart.
_ALIKE = frozenset({TypeTag.DATACLASS, TypeTag.NAMED_TUPLE})
_RECORD_KINDS = frozenset({TypeTag.MESSAGE, *_KIND_NAMES} - {TypeTag.CUSTOM})


def thaw(image: Image, classes: Classes | None, *, strict: bool = False) -> Any:
    """A new live value that shares nothing mutable with the image.

    An object of an unknown class becomes a `Placeholder`, or with `strict` an error. With no
    `classes`, every class outside the standard library is unknown and none is imported.
    """
    if type(image) in ATOMS:
        return image
    return Thawer(classes, strict).run(image)


class Thawer:
    """One pass over an image. Given `cells`, it adds one for each message that it can vouch for.

    That spares a mirror from freezing a whole conversation that it has only just thawed.
    """

    def __init__(
        self,
        classes: Classes | None,
        strict: bool,
        cells: dict[int, Cell] | None = None,
    ) -> None:
        self._classes = classes
        self._strict = strict
        self._cells = cells
        self._builders: dict[Tag, Builder | None] = {}
        self._shapes: dict[Tag, types_messages.MessageShape] = {}
        self._unbuilt = 0

    def run(self, image: Image) -> Any:
        try:
            return image if type(image) in ATOMS else self._value(image)
        except ForkpointError:
            raise
        except Exception as error:
            # The builders are handed stored data unchecked, and object to it in their own ways.
            raise damaged(f"rebuilding it raised {type(error).__name__}") from error

    def _value(self, image: Image) -> Any:
        if type(image) is dict:
            fields = image.copy()
            for key, item in image.items():
                if type(item) not in ATOMS:
                    fields[key] = self._value(item)
            return fields
        if type(image) is not list:
            raise damaged("it has a tag out of place")
        tag: Any = image[0] if image and type(image[0]) is TAG_TYPE else None
        if tag is not None and (shape := self._shapes.get(tag) or self._find_shape(tag)):
            return self._message(image, shape)
        items = image.copy() if tag is None else image[1:]
        unbuilt = self._unbuilt
        for at, item in enumerate(items):
            if type(item) not in ATOMS:
                items[at] = self._value(item)
        return items if tag is None else self._build(image, items, self._unbuilt > unbuilt)

    def _find_shape(self, tag: Tag) -> types_messages.MessageShape | None:
        if tag.code == TypeTag.MESSAGE and tag not in self._builders:
            self._builders[tag] = self._builder(tag)
        return self._shapes.get(tag)

    def _build(self, image: Image, items: list[Any], incomplete: bool) -> Any:
        tag = image[0]
        if tag.code in types_stdlib.BUILDERS:
            return types_stdlib.BUILDERS[tag.code](tag, items)
        data: Any = items
        if tag.code != TypeTag.LIBRARY:
            (data,) = items
        if tag not in self._builders:
            self._builders[tag] = self._builder(tag)
        build = self._builders[tag]
        # A constructor or a decoder cannot be expected to cope with a placeholder.
        if build is not None and not (incomplete and tag.code not in _RECORD_KINDS):
            try:
                return build(data)
            except _Unavailable as missing:
                self._refuse(str(missing))
        self._unbuilt += 1
        name = tag.data.decode()
        if tag.code == TypeTag.MESSAGE:
            name = f"{types_messages.PACKAGE}:{name}"
        return Placeholder(
            name, ObjectFields(data).readable() if tag.code in _RECORD_KINDS else data, image
        )

    def _message(self, image: Image, shape: types_messages.MessageShape) -> Any:
        _, stored = image
        values = stored.values()
        flat = _STRINGS.issuperset(map(type, values))
        fields = stored if flat else self._value(stored)
        holders = shape.build_parts(fields)
        if holders is None:
            return shape.build(fields)
        message = holders[-FILLED_HOLDERS]
        if self._cells is not None:
            cell = LeafCell(message) if flat else Cell(message)
            cell.holders, cell.weight = holders, len(holders) - FILLED_HOLDERS
            if flat or _cover(cell, fields):
                cell.seen = get_referents(*cell.holders)
                cell.image, cell.size, cell.serial = image, cell.weight, next_serial()
                content = text_size("".join(values)) if flat else _content_size(values)
                # With a flat rate for the fields' names.
                cell.bulk = content + 2 * PART * (len(stored) + 2)
                self._cells[id(message)] = cell
        return message

    def _builder(self, tag: Tag) -> Builder | None:
        name = tag.data.decode()
        if tag.code not in _KIND_NAMES and tag.code not in (TypeTag.LIBRARY, TypeTag.MESSAGE):
            raise damaged(f"it has the unknown tag {tag.code}")
        if tag.code == TypeTag.LIBRARY and not types_stdlib.ROWS[name].third_party:
            return partial(_from_library, name, types_stdlib.ROWS[name].load())
        if self._classes is None:
            self._refuse(f"A stored {name} cannot be rebuilt without the application's classes.")
            return None
        if tag.code in _KIND_NAMES:
            return self._user_builder(self._classes, tag.code, name)
        try:
            if tag.code == TypeTag.LIBRARY:
                return partial(_from_library, name, types_stdlib.ROWS[name].load())
            self._shapes[tag] = types_messages.message_shape(name)
        except (ImportError, AttributeError):
            package = "langchain-core" if tag.code == TypeTag.MESSAGE else name.partition(".")[0]
            self._refuse(f"A stored {name} needs {package}. Install or upgrade it.")
            return None
        return self._shapes[tag].build

    def _user_builder(self, classes: Classes, kind: int, name: str) -> Builder | None:
        problem = "no class of that name is loaded"
        for cls in classes.candidates(name):
            if kind == TypeTag.CUSTOM:
                if cls in registrations and (decode := registrations[cls].decode):
                    return partial(_decoded, name, decode)
            elif (shape := shape_of(cls)) and (shape.kind == kind or {shape.kind, kind} == _ALIKE):
                return shape.build
            problem = "the class of that name here is not one"
        self._refuse(
            f"The stored class {name} was {_KIND_NAMES[kind]}, and {problem}. Import the module "
            "that defines it, or name it in the state's annotations. If it has moved, call "
            f"forkpoint.serialization.register_type(TheClass, name={name!r})."
        )
        return None

    def _refuse(self, message: str) -> None:
        if self._strict:
            raise StoredClassError(message) from None


class _Unavailable(Exception):
    """The stored value is valid, but this machine lacks what it takes to rebuild it."""


def _from_library(name: str, cls: type, arguments: list[Any]) -> Any:
    try:
        return types_stdlib.ROWS[name].build(cls, *arguments)
    except NotImplementedError:
        raise _Unavailable(f"A stored {name} cannot be made on this operating system.") from None
    except KeyError:
        if name != "ZoneInfo":
            raise
        raise _Unavailable("A stored time zone is unknown here. Install tzdata.") from None


def _decoded(name: str, decode: Builder, data: Any) -> Any:
    try:
        return decode(data)
    except Exception as error:
        raise StoredClassError(
            f"The decode function registered for {name} raised {type(error).__name__}. "
            "It must accept whatever its encode function has returned, in any version."
        ) from error


def _content_size(values: Iterable[Image]) -> int:
    size = 0
    for item in values:
        if item:
            size += text_size(item) if type(item) is str else size_of(item)
    return size


def _cover(cell: Cell, fields: dict[str, Any]) -> bool:
    """Track edits to all of a message's fields. Return False unless they are plain data."""
    holders, mappings = list(cell.holders), []
    names: list[Any] = []
    level = list(fields.values())
    while level := [item for item in level if type(item) not in ATOMS]:
        below: list[Any] = []
        for item in level:
            if type(item) is not list and type(item) is not dict:
                return False
            cell.weight += 1
            if not item:
                holders.insert(0, item)
                continue
            holders += (item, FENCE)
            if type(item) is dict:
                mappings.append(item)
                names += item
                below += item.values()
            else:
                below += item
        level = below
        cell.height += 1
    cell.holders, cell.mappings, cell.names = holders, mappings, names
    return ATOMS.issuperset(map(type, names))
