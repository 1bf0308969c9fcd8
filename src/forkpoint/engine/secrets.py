"""Tells credentials from other settings, by their names and their form, to keep them unstored."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from copy import copy
from dataclasses import fields, is_dataclass
from itertools import chain, count
from types import MappingProxyType
from typing import Any
from urllib.parse import unquote

from forkpoint.codec import Image, freeze
from forkpoint.errors import UnstorableValueError

_SECRET = re.compile(
    r"secret|passw(or)?d|passphrase|credential|(api|access|private|signing|license)_?key"
    r"|(?<!max_)token(_|$)(?!(limit|count|budget|usage))|connection_string|(database|db)_ur[il]"
    r"|(^|_)(auth|authorization|bearer|cookies?|jwt|pwd|pass|dsn|pat)(_|$)"
    r"|(api|access|auth|refresh)_?tokens"
    r"|(?<!idempotency_)(?<!cache_)(?<!sort_)(?<!partition_)(?<!primary_)key$"
    r"|(openai|anthropic|api|ssh|encryption)_?keys?(_|$)"
)
_WORD_BREAK = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Za-z])(?=[0-9])|[^A-Za-z0-9]+")
_WHICH_ONE = re.compile(
    r"[0-9]*|[a-z]|prod|production|live|dev|test|staging|old|new|next|previous|current|default"
    r"|alt|backup|fallback|primary|secondary|value|raw|hex|base|eu|us"
)
"""Words that may follow a secret's name, as in openai_key_2."""
_PASSWORD_IN_ADDRESS = re.compile(
    r"://[^/\s:]*:[^\s@]+@"  # scheme://user:password@host
    r"|https?://[^/\s:@?#]+@"  # https://token@host
    r"|^[^\s:/@]+:[^\s@]+@(tcp|unix)\("  # Go's MySQL driver
    r"|^jdbc:oracle:\w+:[^\s/@]+/[^\s@]+@"
    r"|^(Bearer|Basic) [\w.~+/=-]+$"
)
_KEY_TEXT = re.compile(
    r"(sk-|sk_live_|gh[pous]_|github_pat_|xox[abp]-)[\w-]{20,}$"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----|(?i:authorization): *\S+ \S+$"
)
"""How a text starts that is a credential under any name."""
_SETTING = re.compile(r"""(?<![\w.-])([\w.-]++)(?:\s*+=|\\*+["']\s*+:)""")
"""A name in a connection string, a URL's query or JSON."""
_SIGNATURE = re.compile(r"(^|[-_])(sig|signature)$", re.IGNORECASE)
_CREDENTIAL = re.compile(
    r"api_?key|secret|passw(or)?d|credential|authorization|headers$|access_key|token_provider$"
    r"|(^|(access|auth|ad|api|bearer|session)_)token$"
)
"""The names that a provider takes a credential under. `_SECRET` also takes in what may be one."""
_USER_IN_ADDRESS = re.compile(r"(?<=://)[^/\s?#]*@")
_PARAMETER = re.compile(r"(?<=[?&])([\w.-]+)=[^&#]*&?")
_DEEPEST, _MOST_PARTS, _LONGEST_TEXT = 20, 2000, 50_000

LEFT_OUT: Any = object()


def is_secret_name(name: str) -> bool:
    words = _WORD_BREAK.sub("_", name).lower().split("_")
    while len(words) > 1 and _WHICH_ONE.fullmatch(words[-1]):
        words.pop()
    return _SECRET.search("_".join(words)) is not None


def holds_secret(value: str) -> bool:
    if _KEY_TEXT.match(value):
        return True
    if "=" not in value and ":" not in value and " " not in value and "%" not in value:
        return False
    return any(
        _PASSWORD_IN_ADDRESS.search(text)
        or any(
            is_secret_name(name) or _SIGNATURE.search(name) for name in {*_SETTING.findall(text)}
        )
        for text in {value, unquote(value)}  # One address may be a parameter of another.
    )


def without_credentials(value: Any, depth: int = 0) -> Any:
    """Settings without what surely only says who is asking, so that a new key changes nothing."""
    if isinstance(value, str) and value.startswith(("http://", "https://")):
        address = _USER_IN_ADDRESS.sub("", value, count=1)
        return _PARAMETER.sub(lambda m: "" if is_secret_name(m[1]) else m[0], address)
    if depth <= _DEEPEST and type(value) in (list, tuple):
        return [without_credentials(item, depth + 1) for item in value]
    if depth <= _DEEPEST and isinstance(value, Mapping):
        return {
            name: without_credentials(item, depth + 1)
            for name, item in value.items()
            if not _CREDENTIAL.search(_WORD_BREAK.sub("_", str(name)).lower())
            and not hasattr(item, "get_secret_value")
        }
    return value


def field_names(value: Any) -> list[str] | None:
    """The field names of a dataclass, a named tuple or a Pydantic model."""
    if is_dataclass(value) and not isinstance(value, type):
        return [field.name for field in fields(value)]
    if isinstance(value, tuple):
        return list(getattr(value, "_fields", ())) or None
    names = getattr(type(value), "model_fields", None)
    return [*names, *(getattr(value, "model_extra", None) or ())] if names else None


def with_fields(value: Any, changes: Mapping[str, Any]) -> Any:
    """A copy of a value that has `field_names`, made without running its validators."""
    if hasattr(value, "model_copy"):
        return value.model_copy(update=changes)
    if isinstance(value, tuple):
        return value._replace(**changes)  # type: ignore[attr-defined]
    twin = copy(value)
    for name, item in changes.items():
        object.__setattr__(twin, name, item)
    return twin


def without_secrets(value: Any, left_out: list[str], unscanned: list[Any] | None = None) -> Any:
    """A copy without credentials and without what cannot be stored, or else LEFT_OUT.

    A dict loses such a key, and a field becomes None. Their paths are added to `left_out`. So is
    a top-level field that is too large to look through, or that raises when it is read. The
    large ones are also added to `unscanned`.
    """
    return _guarded(value, left_out, [] if unscanned is None else unscanned, "", 0)


class _TooMuchToScan(Exception):
    pass


def _guarded(value: Any, left_out: list[str], unscanned: list[Any], path: str, depth: int) -> Any:
    found: list[str] = []
    try:
        kept = _scrubbed(value, found, unscanned, path, depth, count())
    except Exception as error:  # A context is any object, and looking at it must not fail a run.
        unscanned += [value] if isinstance(error, _TooMuchToScan) else []
        kept, found = LEFT_OUT, [path or "the value"]
    left_out += found
    return kept


def _scrubbed(
    value: Any,
    left_out: list[str],
    unscanned: list[Any],
    path: str,
    depth: int,
    seen: Iterator[int],
) -> Any:
    def part(name: Any, item: Any, label: Any = None) -> Any:
        """`label` is the name that a neighbour gives it, as in a list of headers."""
        where = f"{path}.{name}".removeprefix(".")
        if depth > _DEEPEST or next(seen) > _MOST_PARTS:
            raise _TooMuchToScan
        is_secret = _names_secret(name) or _names_secret(label)
        if is_secret and item is not None and type(item) is not bool:
            left_out.append(where)
            return LEFT_OUT
        if depth == 0:
            return _guarded(item, left_out, unscanned, where, 1)
        return _scrubbed(item, left_out, unscanned, where, depth + 1, seen)

    if isinstance(value, dict | MappingProxyType):  # Reading another mapping may have effects.
        label = value.get("name", value.get("key"))
        parts = {k: part(k, v, label if k == "value" else None) for k, v in value.items()}
        if not any(map(_shows_secret, parts)):
            return {name: item for name, item in parts.items() if item is not LEFT_OUT}
    elif type(value) in (list, tuple, set, frozenset):
        items = [part(index, *pair) for index, pair in enumerate(_labelled(value))]
        return type(value)(None if item is LEFT_OUT else item for item in items)
    elif names := field_names(value):
        parts = {name: part(name, getattr(value, name, None)) for name in names}
        value = with_fields(value, {k: None if v is LEFT_OUT else v for k, v in parts.items()})
        # What the copy holds besides its fields is stored too.
        for held in (getattr(value, n, None) or {} for n in ("__dict__", "__pydantic_private__")):
            others = {name: part(name, item) for name, item in held.items() if name not in parts}
            held.update({k: None if v is LEFT_OUT else v for k, v in others.items()})
        if _image(value) is not LEFT_OUT:
            return value
    elif (image := _image(value)) is not LEFT_OUT and not _shows_secret(image):
        return value
    left_out.append(path or "the value")
    return LEFT_OUT


def _labelled(items: Collection[Any]) -> Iterator[tuple[Any, Any]]:
    """Each item, with the one before it if they may be a name and its value, or an option's."""
    for before, item in zip(chain([None], items), items, strict=False):
        is_word = type(before) is bytes or (type(before) is str and " " not in before)
        is_option = type(before) is str and before.startswith("--")
        yield item, before if is_word and (len(items) == 2 or is_option) else None


def _names_secret(name: Any) -> bool:
    name = name.decode("latin-1") if type(name) is bytes else name
    return isinstance(name, str) and is_secret_name(name)


def _image(value: Any) -> Image:
    try:
        return LEFT_OUT if hasattr(value, "get_secret_value") else freeze(value, "")
    except UnstorableValueError:
        return LEFT_OUT


def _shows_secret(image: Image) -> bool:
    """For a value that is kept or left out as a whole."""
    if isinstance(image, str | bytes):
        if len(image) > _LONGEST_TEXT:
            raise _TooMuchToScan
        return holds_secret(image if isinstance(image, str) else image.decode("latin-1"))
    if type(image) is dict:
        named = (name for name, item in image.items() if item not in (None, True, False))
        return any(map(_names_secret, named)) or any(map(_shows_secret, image.values()))
    return type(image) is list and any(map(_shows_secret, image))
