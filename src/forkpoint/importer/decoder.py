"""LangGraph's bytes to images.

Its format is msgpack, with extension values that name a module, a class and arguments. Here a
name only selects a row of a fixed table, or is handed to `objects`. Nothing is unpickled.
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from itertools import chain
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any
from uuid import UUID

import msgpack

from forkpoint.codec import Image, Placeholder, freeze, thaw
from forkpoint.codec.format import TypeTag
from forkpoint.codec.image import TAG_TYPE, tag_of
from forkpoint.importer.objects import Objects
from forkpoint.importer.report import NotImportable

# Extension codes, by how LangGraph would call the class.
_ONE_ARGUMENT, _ARGUMENTS, _KEYWORDS, _METHOD, _MODEL_V1, _MODEL, _ARRAY, _DELTA_SNAPSHOT = range(8)

_CACHED_BYTES = 4 << 20

_STANDARD: dict[str, Callable[..., Any]] = {
    "builtins.set": set,
    "builtins.frozenset": frozenset,
    "collections.deque": deque,
    "datetime.datetime": datetime.fromisoformat,
    "datetime.date": date,
    "datetime.time": time,
    "datetime.timedelta": timedelta,
    "datetime.timezone": timezone,
    "decimal.Decimal": Decimal,
    "uuid.UUID": UUID,
    "re.compile": re.compile,
}
_PATHS = {"PosixPath": PurePosixPath, "WindowsPath": PureWindowsPath}
_FROM_TEXT = {
    "zoneinfo.ZoneInfo": "ZoneInfo",
    **{
        f"ipaddress.IPv{version}{kind}": f"IPv{version}{kind}"
        for version in (4, 6)
        for kind in ("Address", "Network", "Interface")
    },
    **{
        f"{package}.types.Secret{kind}": f"{package}.Secret{kind}"
        for package in ("pydantic", "pydantic.v1")
        for kind in ("Str", "Bytes")
    },
}


class Decoder:
    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        # Every checkpoint repeats the messages of the last. Handing back the same image spares
        # decoding them, and lets the diff compare by identity.
        self._recent: dict[tuple[int, bytes], Image] = {}
        self._older: dict[tuple[int, bytes], Image] = {}
        self._recent_bytes = 0

    def next_checkpoint(self) -> None:
        if self._recent_bytes > _CACHED_BYTES:
            self._older, self._recent, self._recent_bytes = self._recent, {}, 0

    def decode(self, encoding: str, data: bytes) -> Image:
        if encoding == "msgpack":
            return self._unpack(data)
        if encoding == "null":
            return None
        if encoding in ("bytes", "bytearray"):
            return data if encoding == "bytes" else freeze(bytearray(data), "a value")
        if "+" in encoding:
            raise NotImportable(f"its data is encrypted (as {encoding!r})")
        if encoding == "pickle":
            raise NotImportable("it holds a pickled value, and an import never unpickles")
        if encoding == "json":
            raise NotImportable("it has an older format, with values as JSON")
        raise NotImportable(f"it was written by a custom serializer (as {encoding!r})")

    def _unpack(self, data: bytes) -> Image:
        return msgpack.unpackb(
            data, ext_hook=self._extension, object_pairs_hook=_mapping, strict_map_key=False
        )

    def _extension(self, code: int, data: bytes) -> Image:
        key = code, data
        if key not in self._recent:
            older = self._older
            self._recent[key] = older[key] if key in older else self._build(code, data)
            self._recent_bytes += len(data) + 200
        return self._recent[key]

    def _build(self, code: int, data: bytes) -> Image:
        if code > _DELTA_SNAPSHOT:
            raise NotImportable(f"it holds a kind of value that is unknown here (code {code})")
        parts = self._unpack(data)
        if code == _DELTA_SNAPSHOT:
            return parts
        if code == _ARRAY:
            layout, shape, order, content = parts
            return _library("numpy.ndarray", layout, freeze(tuple(shape), ""), order, content)
        module, name, given = parts[:3]
        if code in (_MODEL, _MODEL_V1):
            return self._objects.model(module, name, given, code == _MODEL)
        if (image := _standard(code, module, name, given)) is not None:
            return image
        if module == "langgraph.types":
            return self._objects.control(name, given)
        if code == _KEYWORDS:
            return self._objects.record(module, name, given)
        if code == _ONE_ARGUMENT:
            return self._objects.member(module, name, given)
        raise NotImportable(f"it holds a {module}.{name}, which has no counterpart here")


def _standard(code: int, module: str, name: str, given: Image) -> Image:
    """The image of a value of a well-known type, or None for any other."""
    if row := _FROM_TEXT.get(f"{module}.{name}"):
        return _library(row, given)
    if module.partition(".")[0] == "pathlib" and (pure := _PATHS.get(name.removeprefix("Pure"))):
        return _library(name, str(pure(*given)))
    if (build := _STANDARD.get(f"{module}.{name}")) is None:
        return None
    if module in ("builtins", "collections"):
        items = given if build is deque else map(_hashable, given)
        return freeze(build(Placeholder(name, None, item) for item in items), name)
    arguments = thaw(given, None, strict=True)
    if code == _KEYWORDS:
        return freeze(build(**arguments), name)
    return freeze(build(*arguments) if code == _ARGUMENTS else build(arguments), name)


def _library(row: str, *arguments: Image) -> Image:
    return [tag_of(TypeTag.LIBRARY, row), *arguments]


def _mapping(pairs: list[tuple[Image, Image]]) -> Image:
    for key, _ in pairs:
        if type(key) is not str:
            items = ((_hashable(key), value) for key, value in pairs)
            return [tag_of(TypeTag.DICT), *chain.from_iterable(items)]
    return dict(pairs)


def _hashable(image: Image) -> Image:
    """Tuples are stored as lists, but as a key or in a set it can only have been a tuple."""
    if type(image) is not list or (image and type(image[0]) is TAG_TYPE):
        return image
    return [tag_of(TypeTag.TUPLE), *map(_hashable, image)]
