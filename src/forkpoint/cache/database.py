"""The cache on a SQL database. The in-memory, SQLite and PostgreSQL caches only open one."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from hashlib import sha256
from typing import Any, Self, TypeVar

from forkpoint.cache.base import BaseCache, FullKey, Namespace, ValueT
from forkpoint.codec import Classes, Image, freeze, pack, thaw
from forkpoint.errors import ForkpointWarning
from forkpoint.storage.backends.encrypted_columns import CACHE_ENTRY
from forkpoint.storage.backends.errors import LEAVE_OUT, refuse_unsupported
from forkpoint.storage.backends.sql import SqlStore
from forkpoint.storage.encryption import EncryptionKey, Keys
from forkpoint.store.database import waiting_for
from forkpoint.store.item_table import by_id, repeated, sealed_value, unsealed_value
from forkpoint.types import CachePolicy

T = TypeVar("T")
_Frozen = dict[str, tuple[str, Image, float | None]]

SWEEP_SECONDS = 60
_LONGEST_TTL = 1e11

_TABLE = "{schema}forkpoint_cache"
_GET = f"""SELECT id, value FROM {_TABLE}
WHERE id IN (...) AND (expires_at IS NULL OR expires_at > {{now}})"""
_SET = f"""INSERT INTO {_TABLE} (id, namespace, expires_at, value) VALUES ...
ON CONFLICT (id) DO UPDATE SET expires_at = excluded.expires_at, value = excluded.value"""
_ROW = "(:id#, :namespace#, {now} + CAST(:ttl# AS {real}), :value#)"
_SWEEP = f"DELETE FROM {_TABLE} WHERE expires_at <= {{now}}"


class DatabaseCache(BaseCache[ValueT]):
    """Serves sync and async calls, and closes at the end of `with` or `async with`."""

    def __init__(self, threads: SqlStore, serde: None, key: EncryptionKey | None) -> None:
        refuse_unsupported(self, LEAVE_OUT, serde=serde)
        self._keys = Keys.parse(key)
        threads.use_keys(self._keys)
        self._threads, self._dialect = threads, threads._dialect
        self._classes = Classes()
        self._sweep_at = 0.0

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self._dialect.name}>"

    def get(self, keys: Sequence[FullKey]) -> dict[FullKey, ValueT]:
        wanted = {self._id(key): (tuple(key[0]), key[1]) for key in keys}
        if not self._has_table():
            return {}
        self._sweep()
        found = {}
        for statement in by_id(_GET, list(wanted)):
            for id, data in self._dialect.select(*statement):
                try:
                    image = unsealed_value(data, CACHE_ENTRY.context(id), self._keys, lambda: "It")
                    found[wanted[id]] = thaw(image, self._classes, strict=True)
                except Exception as error:  # Whatever the cause, the value can be made again.
                    warnings.warn(
                        f"An entry of {wanted[id][0]!r} in the cache {self._dialect.name} could "
                        f"not be read ({type(error).__name__}), and counts as missing.",
                        ForkpointWarning,
                        stacklevel=2,
                    )
        return found

    async def aget(self, keys: Sequence[FullKey]) -> dict[FullKey, ValueT]:
        return await self._awaited(lambda: self.get(keys))

    def set(self, pairs: Mapping[FullKey, tuple[ValueT, float | None]]) -> None:
        self._write(self._frozen(pairs))

    async def aset(self, pairs: Mapping[FullKey, tuple[ValueT, float | None]]) -> None:
        frozen = self._frozen(pairs)  # Before the wait, so that the caller may go on editing.
        await self._awaited(lambda: self._write(frozen))

    def clear(self, namespaces: Sequence[Namespace] | None = None) -> None:
        ids = sorted(set(map(_namespace_id, namespaces or ())))
        if self._has_table():
            self._threads.setup()
            delete = f"DELETE FROM {_TABLE}"
            chosen = by_id(f"{delete} WHERE namespace IN (...)", ids)
            self._dialect.change([(delete, {})] if namespaces is None else chosen)

    async def aclear(self, namespaces: Sequence[Namespace] | None = None) -> None:
        await self._awaited(lambda: self.clear(namespaces))

    def close(self) -> None:
        """Close the cache's own connections, but never one of yours."""
        self._threads.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._awaited(self.close)

    async def _awaited(self, call: Callable[[], T]) -> T:
        result: T = await waiting_for(self._dialect, call).arun()
        return result

    def _has_table(self) -> bool:
        return self._threads._has_tables() and self._threads._current

    def _id(self, key: FullKey) -> str:
        """A digest. With encryption it is keyed, so nobody else can test a guess at the input."""
        if not (isinstance(key, tuple) and len(key) == 2 and isinstance(key[1], str)):
            raise TypeError("A cache key is a pair of a namespace and a str, as in (('a',), 'k').")
        data = pack([_namespace_id(key[0]), key[1]])
        return (self._keys.keyed_digest(data) if self._keys else sha256(data).digest())[:16].hex()

    def _frozen(self, pairs: Mapping[FullKey, tuple[Any, float | None]]) -> _Frozen:
        frozen = {}
        for key, (value, ttl) in pairs.items():
            id = self._id(key)
            CachePolicy(ttl=ttl)  # It checks the ttl.
            image = freeze(value, f"the cache entry in {key[0]!r}")
            seconds = None if ttl is None or ttl > _LONGEST_TTL else float(ttl)
            frozen[id] = _namespace_id(key[0]), image, seconds
        return frozen

    def _write(self, frozen: _Frozen) -> None:
        self._threads.setup()
        rows = []
        for id in sorted(frozen):  # So that all writers lock rows in the same order.
            namespace, image, ttl = frozen[id]
            value = sealed_value(image, CACHE_ENTRY.context(id), self._keys)
            rows.append({"id": id, "namespace": namespace, "ttl": ttl, "value": value})
        self._dialect.change(repeated(_SET, _ROW, rows))
        self._sweep()

    def _sweep(self) -> None:
        """Use of the cache deletes what has expired, so it needs no thread of its own."""
        if time.monotonic() < self._sweep_at:
            return
        self._sweep_at = time.monotonic() + SWEEP_SECONDS
        if self._dialect.select(f"SELECT 1 FROM {_TABLE} WHERE expires_at <= {{now}} LIMIT 1", {}):
            self._threads.setup()
            self._dialect.change([(_SWEEP, {})])


def _namespace_id(namespace: Namespace) -> str:
    if not (isinstance(namespace, tuple | list) and all(isinstance(p, str) for p in namespace)):
        raise TypeError("A cache's namespace is a tuple of str, as in ('prices',).")
    return sha256(pack(list(namespace))).hexdigest()[:32]
