"""What is kept of a run's context: a digest, and the value itself if the graph asks for that."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, TypeAlias

from forkpoint.codec import Image, freeze
from forkpoint.engine.calls.call_key import call_key
from forkpoint.engine.secrets import LEFT_OUT, field_names, with_fields, without_secrets
from forkpoint.errors import UnstorableValueError

StoreContext: TypeAlias = bool | Collection[str]


class StoredContext(NamedTuple):
    digest: bytes
    """A digest of the storable fields that are no secrets. It is part of a tool's or task's key."""
    value: Image = None
    left_out: Collection[str] = ()
    """The paths that `value` lacks."""

    def image(self) -> Image:
        return [self.digest] if self.value is None else [*self[:2], list(self.left_out)]

    @classmethod
    def read(cls, image: Image) -> StoredContext | None:
        is_one = type(image) is list and len(image) in (1, 3) and type(image[0]) is bytes
        return cls(*image) if is_one else None


def check_store_context(choice: Any, schema: Any) -> StoreContext:
    if isinstance(choice, bool):
        return choice
    is_list = isinstance(choice, list | tuple | set | frozenset)
    if not is_list or not all(isinstance(name, str) for name in choice):
        raise TypeError(f"store_context is True, False or a list of field names, not {choice!r}.")
    known = [
        n for base in getattr(schema, "__mro__", ()) for n in getattr(base, "__annotations__", ())
    ]
    if known and (unknown := [name for name in choice if name not in known]):
        raise ValueError(
            f"store_context names {unknown[0]!r}, which the context_schema {schema.__name__} lacks."
        )
    return tuple(choice)


def _digest(value: Any) -> bytes | None:
    try:
        return call_key(value)
    except UnstorableValueError:
        return None


def stored_context(context: Any, choice: StoreContext) -> StoredContext:
    left_out: list[str] = []
    unscanned: list[Any] = []
    kept = without_secrets(context, left_out, unscanned)
    # A field that is too large to be stored still tells two contexts apart.
    large = sorted(filter(None, map(_digest, unscanned)))
    if kept is LEFT_OUT:
        return StoredContext(b"".join(large)[:8])
    names = list(kept) if isinstance(kept, Mapping) else field_names(kept)
    parts = kept if isinstance(kept, Mapping) else {n: getattr(kept, n) for n in names or ()}
    # By field, so that a dict and the schema's instance are the same context.
    fields = sorted(((str(k), v) for k, v in parts.items() if v is not None), key=lambda p: p[0])
    digest = call_key([kept if names is None else fields, large])[:8]
    if not choice:
        return StoredContext(digest)
    if choice is not True and names is not None:
        others = [name for name in names if name not in choice]
        left_out += [name for name in others if parts[name] is not None]
        if isinstance(kept, Mapping):
            kept = {name: item for name, item in kept.items() if name in choice}
        else:
            kept = with_fields(kept, dict.fromkeys(others))
    return StoredContext(digest, freeze(kept, "the context"), left_out)
