"""What makes two calls the same call: equal inputs, and equal code."""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from hashlib import blake2b
from itertools import pairwise
from types import CodeType, FunctionType, MethodType
from typing import Any

from forkpoint.codec import Image, freeze, pack
from forkpoint.codec.format import Mark, TypeTag

# These differ between two runs of the same conversation.
_GENERATED = {"id", "tool_call_id", "response_metadata", "usage_metadata", Mark.UNSET}
_BLOCK_IDS = {"id", "call_id", "tool_call_id", "tool_use_id", "item_id", "index"}
_REFERENCES = {"image", "audio", "video", "file", "text-plain", "item_reference"}
"""Content blocks whose id may be all that says what they hold."""
_DERIVED_EXTRAS = {"parsed", "__openai_function_call_ids__"}
_FIRST_LINE = "__firstlineno__"
_CONSTANTS = (str, bytes, int, float, bool, type(None))
_LIBRARY_FOLDERS = ("site-packages", "dist-packages", "<frozen ")


def call_key(inputs: Any) -> bytes:
    """Raises UnstorableValueError if the inputs cannot be hashed."""
    return blake2b(pack(without_generated(freeze(inputs, "the call"))), digest_size=16).digest()


def subgraph_key(fingerprint: int, given: Any) -> bytes:
    """`given` is what a subgraph's input checkpoint holds: writes, or an entrypoint's argument."""
    return call_key((fingerprint, given))


def request_key(request: Image, rest: bytes) -> bytes:
    """The key of a call, from the parts of its request and the digest of its other inputs."""
    return blake2b(pack([comparable(request), rest]), digest_size=16).digest()


def inputs_digest(inputs: Any) -> bytes:
    """Raises UnstorableValueError if the inputs cannot be hashed."""
    return request_key(freeze(inputs, "the call"), b"")[:8]


def comparable(image: Image) -> Image:
    """`without_generated`, and also without the ids that a provider puts in content blocks."""
    return without_generated(image, _without_block_ids)


def _bare_block(block: Any) -> Any:
    if type(block) is not dict or str(block.get("type")) in _REFERENCES:
        return block
    parts = {k: _bare_block(v) if k == "extras" else v for k, v in block.items()}
    return {k: v for k, v in parts.items() if k not in _BLOCK_IDS}


def _without_block_ids(fields: dict[str, Any]) -> dict[str, Any]:
    if type(content := fields.get("content")) is list:
        fields["content"] = [_bare_block(block) for block in content]
    fields.pop("tool_call_chunks", None)  # They repeat `tool_calls`.
    extras = fields.pop("additional_kwargs", {})
    kept = {k: _bare_block(v) if k == "reasoning" else v for k, v in extras.items()}
    return {**fields, "additional_kwargs": {k: kept[k] for k in kept if k not in _DERIVED_EXTRAS}}


def without_generated(image: Any, trim: Callable[[dict[str, Any]], Any] | None = None) -> Image:
    """An image without what LangChain or a provider makes up anew for each message.

    Stored keys depend on what this gives without `trim`, which takes more from a message's fields.
    """
    if type(image) is dict:
        is_tool_call = image.get("type") in ("tool_call", "tool_use") and "name" in image
        return {
            k: without_generated(v, trim) for k, v in image.items() if k != "id" or not is_tool_call
        }
    if type(image) is not list:
        return image
    if len(image) == 2 and getattr(image[0], "code", None) == TypeTag.MESSAGE:
        fields = {k: v for k, v in sorted(image[1].items()) if v and k not in _GENERATED}
        fields = trim(fields) if trim else fields
        extras = fields.pop("additional_kwargs", {})
        if extras := {key: value for key, value in extras.items() if key != "tool_calls"}:
            fields["additional_kwargs"] = extras
        return [image[0], without_generated(fields, trim)]
    return [without_generated(item, trim) for item in image]


def code_digest(function: Any, class_lines: bool = True) -> bytes:
    """Changes with the function, with the program's own functions that it names, and with the
    constants that they read. Comments, line numbers and installed libraries do not count.

    `class_lines` counts the line number that a local class holds from Python 3.13, as format 1 did.
    """
    digest = blake2b(digest_size=16)
    for part in _Walk(class_lines).parts(function):
        digest.update(pack(list(part) if type(part) is tuple else part))
    return digest.digest()


def body_digest(function: FunctionType) -> bytes:
    """Changes only with the function's own code."""
    return _analysis(function.__code__, True)[0]


class _Walk:
    def __init__(self, class_lines: bool) -> None:
        self._class_lines = class_lines
        self._seen: set[int] = set()
        self._package: str | None = None

    def parts(self, value: Any) -> Iterator[Any]:
        kind = type(value)
        if kind in _CONSTANTS or (kind is tuple and all(type(v) in _CONSTANTS for v in value)):
            yield value
        elif id(value) not in self._seen:
            self._seen.add(id(value))
            for part in self._neighbours(value):
                yield from self.parts(part)

    def _neighbours(self, value: Any) -> Iterator[Any]:
        kind = type(value)
        if kind is MethodType:
            yield value.__func__
        elif kind is partial:
            yield from (value.func, *value.args, *value.keywords.values())
        elif kind is FunctionType:
            yield vars(value).get("__wrapped__")
            if not self._is_library(value):
                yield from _references(value, self._class_lines)
        elif callable(value) and not isinstance(value, type):
            yield kind.__call__

    def _is_library(self, function: FunctionType) -> bool:
        """The first function's package is the program itself, even if it is installed."""
        module = function.__globals__.get("__name__", "")
        package = module.partition(".")[0]
        if module == "forkpoint.func" or package in sys.stdlib_module_names:
            return True
        self._package = self._package or package
        installed = any(part in function.__code__.co_filename for part in _LIBRARY_FOLDERS)
        return package != self._package and (installed or package == "forkpoint")


def _references(function: FunctionType, class_lines: bool) -> Iterator[Any]:
    digest, read, assigned = _analysis(function.__code__, class_lines)
    yield digest
    yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if name not in assigned:
            with suppress(ValueError):  # A variable that is not assigned yet.
                yield cell.cell_contents
    yield from (function.__globals__[name] for name in read if name in function.__globals__)


@lru_cache(maxsize=1024)
def _analysis(code: CodeType, class_lines: bool) -> tuple[bytes, tuple[str, ...], frozenset[str]]:
    """A digest of the code, the globals that it only reads, and the variables that it assigns."""
    by_steps = not class_lines and _FIRST_LINE in code.co_names
    parts: list[Any] = _steps(code) if by_steps else [code.co_code, code.co_names]
    read: dict[str, None] = {}
    assigned = set()
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            read[instruction.argval] = None
        elif instruction.opname in ("STORE_GLOBAL", "STORE_DEREF"):
            assigned.add(instruction.argval)  # A counter, say, and not a setting.
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            digest, inner_read, inner_assigned = _analysis(constant, class_lines)
            parts.append(digest)
            read.update(dict.fromkeys(inner_read))
            assigned |= inner_assigned
        elif not by_steps:
            parts.append(_in_order(constant))
    names = tuple(name for name in read if name not in assigned)
    return blake2b(repr(parts).encode(), digest_size=16).digest(), names, frozenset(assigned)


def _steps(code: CodeType) -> list[Any]:
    """A class body's instructions, without the one that loads its line number."""
    steps = list(dis.get_instructions(code))
    return [
        (step.opname, None if isinstance(step.argval, CodeType) else _in_order(step.argval))
        for step, following in pairwise(steps)
        if following.argval != _FIRST_LINE
    ]


def _in_order(constant: Any) -> Any:
    return sorted(map(repr, constant)) if type(constant) is frozenset else constant
