"""Images, their bytes and their strict equality. An image is never changed once it is made."""

from functools import lru_cache
from typing import Any, Protocol, TypeAlias

from msgpack import ExtType, Packer, unpackb  # type: ignore[import-untyped, unused-ignore]

from forkpoint.codec.addresses import differing
from forkpoint.codec.format import TypeTag
from forkpoint.codec.limits import guards
from forkpoint.errors import DamagedRecordError

Image: TypeAlias = Any
"""None, bool, int, float, str, bytes, or a list or str-keyed dict of images and tags."""

ATOMS = frozenset({type(None), bool, int, float, str, bytes})
"""The types whose values are their own images."""

TAG_TYPE: type = ExtType
_BUFFER_KEPT = 1 << 20


class Tag(Protocol):
    """The first item of a list that stands for another type."""

    code: int
    data: bytes


@lru_cache(maxsize=4096)
def _extension(code: int, data: bytes) -> Any:
    if code == TypeTag.BIG_INT:
        return int.from_bytes(data, "big", signed=True)
    return ExtType(code, data)


def tag_of(kind: int, name: str = "") -> Tag:
    """The shared tag for a kind and a name."""
    tag: Tag = _extension(kind, name.encode())
    return tag


def _big_int(value: object) -> Any:
    if type(value) is not int:
        raise TypeError(f"A {type(value).__name__} is not part of an image. Freeze it first.")
    return ExtType(TypeTag.BIG_INT, value.to_bytes(value.bit_length() // 8 + 1, "big", signed=True))


# A packer is taken out while in use, which is safe across threads and cheaper than a new one.
_idle_packers: list[Any] = []


def pack(image: Image) -> bytes:
    """The bytes of an image or a list of edits."""
    try:
        packer = _idle_packers.pop()
    except IndexError:
        packer = Packer(default=_big_int, strict_types=True)
    try:
        data: bytes = packer.pack(image)
    except UnicodeEncodeError:
        # Allowing lone surrogates doubles the cost of every string, so it is the second try.
        lenient = Packer(default=_big_int, strict_types=True, unicode_errors="surrogatepass")
        data = lenient.pack(image)
    if len(data) <= _BUFFER_KEPT:  # A packer never shrinks its buffer.
        _idle_packers.append(packer)
    return data


def unpack(data: bytes) -> Image:
    """The image or list of edits that `pack` turned into these bytes."""
    try:
        return unpackb(
            data, ext_hook=_extension, unicode_errors="surrogatepass", timestamp=1, **guards(data)
        )
    except (ValueError, TypeError, OverflowError) as error:
        raise damaged("its bytes do not decode") from error


def damaged(reason: str) -> DamagedRecordError:
    return DamagedRecordError(
        f"A stored value is damaged: {reason}. "
        "Go back to an earlier checkpoint, or restore the database from a backup."
    )


def equal(first: Image, second: Image) -> bool:
    """Whether two images would pack to the same bytes. Parts that they share cost nothing."""
    pending = [(first, second)]
    while pending:
        a, b = pending.pop()
        if a is b:
            continue
        kind = type(a)
        if kind is not type(b):
            return False
        if kind is not list and kind is not dict:
            if (pack(a) != pack(b)) if kind is float else (a != b):
                return False
            continue
        if len(a) != len(b):
            return False
        if kind is dict:
            if list(a) != list(b):
                return False
            a, b = tuple(a.values()), tuple(b.values())
        changed = differing(a, b)
        if len(changed) <= max(8, len(a) // 2):
            pending += [(a[at], b[at]) for at in changed]
        elif pack(a[changed[0]]) != pack(b[changed[0]]) or pack(list(a)) != pack(list(b)):
            return False
    return True


class Placeholder:
    """A stored object that was not rebuilt. It can be shown, compared and stored again.

    `name` is the stored name of its class. `data` is a dict of its fields, or what its encoder
    returned. Storing a placeholder writes the original object, whatever was done to `data`.
    """

    __slots__ = ("data", "image", "name")

    def __init__(self, name: str, data: Any, image: Image) -> None:
        self.name = name
        self.data = data
        self.image = image

    def __repr__(self) -> str:
        return f"Placeholder({self.name!r}, {self.data!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Placeholder) and equal(self.image, other.image)

    def __hash__(self) -> int:
        return hash(pack(self.image))
