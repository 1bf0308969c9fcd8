"""The cache that keeps entries in this process."""

from __future__ import annotations

from forkpoint.cache.base import ValueT
from forkpoint.cache.database import DatabaseCache
from forkpoint.storage.encryption import EncryptionKey
from forkpoint.store.memory import memory_database

__all__ = ["InMemoryCache"]


class InMemoryCache(DatabaseCache[ValueT]):
    """Keeps entries until they expire or the process ends, for sync and async calls.

    Args:
        serde: Not supported. Use `register_type` for your own types.
        encryption_key: Encrypts the values, as it does for a saver.

    Example:
        builder.add_node(fetch, cache_policy=CachePolicy(ttl=60))
        graph = builder.compile(cache=InMemoryCache())
    """

    def __init__(self, *, serde: None = None, encryption_key: EncryptionKey | None = None) -> None:
        super().__init__(memory_database(self), serde, encryption_key)
