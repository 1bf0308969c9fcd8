"""The caches themselves, on each database."""

import asyncio
import random
from datetime import date
from decimal import Decimal

import pytest

from forkpoint.cache import database
from forkpoint.cache.memory import InMemoryCache
from forkpoint.errors import ForkpointWarning, StorageError, UnstorableValueError
from support.encryption import NEW, opened_cache, sql

A, B = (("n",), "a"), (("n",), "b")
NAMESPACES = [(), ("",), ("a",), ("a", "b"), ("a,b",), ("\0\ud800'",)]
VALUES = [None, 1, True, 1.0, b"x", (1, {2}), {1: Decimal("1.10")}, date(2020, 1, 2), "é" * 9000]


def test_a_cache_is_like_a_dict(location):
    dice, model = random.Random(3), {}
    keys = [(namespace, key) for namespace in NAMESPACES for key in ("", "k", "\0" * 4000)]
    with opened_cache(location) as stored, InMemoryCache() as memory:
        for _ in range(40):
            pairs = {
                k: (dice.choice(VALUES), dice.choice([None, 0, 1e3, 1e99]))
                for k in dice.sample(keys, 4)
            }
            gone = dice.choice([None, [], *([n] for n in NAMESPACES)])
            model = {
                k: v for k, v in model.items() if gone is not None and k[0] not in gone
            } | pairs
            expected = {key: repr(value) for key, (value, ttl) in model.items() if ttl != 0}
            stored.clear(gone), stored.set(pairs)
            asyncio.run(memory.aclear(gone)), asyncio.run(memory.aset(pairs))
            for found in (asyncio.run(stored.aget(keys)), memory.get(keys)):
                assert {key: repr(value) for key, value in found.items()} == expected
    with pytest.raises(StorageError, match="closed"):
        stored.get(keys)


def test_use_deletes_expired_entries(location, monkeypatch):
    monkeypatch.setattr(database, "SWEEP_SECONDS", 0)
    with opened_cache(location) as cache:
        cache.set({A: (1, 1000), B: (2, None)})
        sql(location, "UPDATE forkpoint_cache SET expires_at = expires_at - 1001")
        assert cache.get([A, B]) == {B: 2}
    assert sql(location, "SELECT count(*) FROM forkpoint_cache") == [(1,)]


@pytest.mark.parametrize("key", [None, NEW], ids=["plain", "encrypted"])
@pytest.mark.parametrize(
    "damage", ["substr(value, 1, 9)", "(SELECT value FROM forkpoint_cache WHERE expires_at > 0)"]
)
def test_a_damaged_or_moved_entry_is_missing(location, key, damage):
    with opened_cache(location, key) as cache:
        cache.set({A: ("a", None), B: ("b", 1000)})
        sql(location, f"UPDATE forkpoint_cache SET value = {damage} WHERE expires_at IS NULL")
        with pytest.warns(ForkpointWarning, match="counts as missing"):
            assert cache.get([A, B]) == {B: "b"}
        cache.set({A: ("again", None)})
        assert cache.get([A]) == {A: "again"}


def test_bad_input_is_refused_before_anything_is_written():
    cache = InMemoryCache()
    for pair, error in [
        ({B: (object(), None)}, UnstorableValueError),
        ({B: (1, "60")}, ValueError),
        ({B: (1, float("nan"))}, ValueError),
        ({("n", "b"): (1, None)}, TypeError),
        ({"b": (1, None)}, TypeError),
    ]:
        with pytest.raises(error):
            cache.set({A: (1, None), **pair})
    assert cache.get([A]) == {}
    with pytest.raises(TypeError, match="serde"):
        InMemoryCache(serde=object())
