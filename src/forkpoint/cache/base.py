"""What a cache is, for those who write their own."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

from forkpoint.codec import Classes, freeze, pack, thaw, unpack

__all__ = ["BaseCache", "FullKey", "Namespace", "ValueT"]

ValueT = TypeVar("ValueT")
Namespace = tuple[str, ...]
FullKey = tuple[Namespace, str]


class _Serializer:
    """The codec of the state, under the method names that LangGraph's caches call."""

    def dumps_typed(self, value: Any) -> tuple[str, bytes]:
        return "forkpoint", pack(freeze(value, "the cache entry"))

    def loads_typed(self, data: tuple[str, bytes]) -> Any:
        return thaw(unpack(data[1]), Classes(), strict=True)


class BaseCache(ABC, Generic[ValueT]):
    """Keeps values by namespace and key. The values that a graph gives it are bytes.

    Args:
        serde: Replaces `self.serde`, whose `dumps_typed` turns a value into a pair of a str and
            bytes, and whose `loads_typed` turns that back.
    """

    serde: Any = _Serializer()

    def __init__(self, *, serde: Any = None) -> None:
        if serde is not None:
            self.serde = serde

    @abstractmethod
    def get(self, keys: Sequence[FullKey]) -> dict[FullKey, ValueT]:
        """Return the entries that exist and have not expired.

        Args:
            keys: Each is a pair of a namespace and a key.
        """

    @abstractmethod
    async def aget(self, keys: Sequence[FullKey]) -> dict[FullKey, ValueT]:
        """The async form of `get`."""

    @abstractmethod
    def set(self, pairs: Mapping[FullKey, tuple[ValueT, float | None]]) -> None:
        """Add or replace entries.

        Args:
            pairs: For each key, the value and the seconds that it lasts, or None for ever.
        """

    @abstractmethod
    async def aset(self, pairs: Mapping[FullKey, tuple[ValueT, float | None]]) -> None:
        """The async form of `set`."""

    @abstractmethod
    def clear(self, namespaces: Sequence[Namespace] | None = None) -> None:
        """Delete entries.

        Args:
            namespaces: Those to empty, each matched whole. By default, all.
        """

    @abstractmethod
    async def aclear(self, namespaces: Sequence[Namespace] | None = None) -> None:
        """The async form of `clear`."""
