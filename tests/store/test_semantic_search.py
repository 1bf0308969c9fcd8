"""Searching by meaning: in memory, with sqlite-vec and with pgvector."""

import asyncio
import math
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

from forkpoint.errors import MissingExtraError, StorageError
from forkpoint.store.base import PutOp
from forkpoint.store.memory import InMemoryStore
from support.items import by_words, count_words, keys, run_sql, store_at
from support.servers import sql

PETS = ("pets",)


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, tmp_path):
    if request.param == "sqlite":
        return str(tmp_path / "items.db")
    return request.getfixturevalue("pgvector_url")


def scores(items):
    return [(item.key, item.score and round(item.score, 3)) for item in items]


def test_items_are_ranked_by_their_best_text(open_store):
    store = open_store(index=by_words(fields=["text", "notes[*]"]))
    store.put(PETS, "mixed", {"text": "cat dog", "age": 1})
    store.put((*PETS, "deep"), "noted", {"text": "tea", "notes": ["dog", "cat"], "age": 2})
    store.put(PETS, "blank", {"text": "nothing", "age": 3})
    store.put(PETS, "titled", {"text": "cat", "title": "cat tea tea", "age": 4}, index=["title"])
    store.put(("petshop",), "elsewhere", {"text": "cat"})
    ranked = [("noted", 1), ("mixed", 0.707), ("titled", 0.447), ("blank", 0)]
    assert scores(store.search(PETS, query="cat")) == ranked
    assert scores(store.search(PETS, query="cat", limit=2, offset=1)) == ranked[1:3]
    assert scores(store.search(PETS, query="cat", filter={"age": {"$gt": 2}})) == ranked[2:]
    assert {item.score for item in store.search(PETS, query="no known word")} == {0}


def test_vectors_go_when_their_item_changes_or_goes(open_store):
    store = open_store(index=by_words())
    store.batch([PutOp(PETS, key, {"text": "cat"}, ttl=-1) for key in "abcd"])
    store.put(PETS, "a", {"text": "dog"})
    store.put(PETS, "b", {"text": "cat"}, index=False)
    store.delete(PETS, "c")
    assert store.sweep_ttl() == 1
    unranked = [("b", None)] if isinstance(store, InMemoryStore) else []
    assert scores(store.search(PETS, query="cat")) == [("a", 0), *unranked]
    assert store._table.select("SELECT count(*) FROM {schema}forkpoint_vectors", {}) == [(1,)]


def test_a_filter_reaches_far_down_the_ranking(open_store):
    store = open_store(index=by_words(embed=lambda texts: [[1, int(t), 0] for t in texts]))
    store.batch([PutOp(PETS, str(n), {"text": n, "n": n}) for n in range(600)])
    assert keys(store.search(PETS, query="0", filter={"n": {"$gte": 598}})) == ["598", "599"]


def test_async_models_and_numpy_vectors(open_store):
    async def embed(texts):
        return numpy.array(count_words(texts), dtype="float32")

    async def main():
        await store.abatch([PutOp(PETS, word, {"text": word}) for word in ("cat", "dog")])
        return await store.asearch(PETS, query="dog")

    store = open_store(index=by_words(embed=embed))
    assert scores(asyncio.run(main())) == [("dog", 1), ("cat", 0)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dims": 1536}, "is 1536, and the model's vectors have 3"),
        ({"dims": "3"}, "must be the length"),
        ({"embed": lambda texts: []}, "one vector for each"),
        ({"embed": lambda texts: [[1, math.nan, 0]]}, "finite"),
        ({"embed": lambda texts: [[1, 1e300, 0]]}, "finite"),
        ({"embed": lambda texts: [1.0]}, "finite"),
        ({"embed": None}, "embedding model"),
        ({"distance_type": "manhattan"}, "'cosine', 'l2'"),
    ],
)
def test_a_bad_index_is_refused_before_anything_is_written(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        store_at(tmp_path / "items.db", index=by_words(**settings)).put(PETS, "k", {"text": "cat"})
    assert list(tmp_path.iterdir()) == []


def test_vectors_of_another_model_are_reported_until_they_are_replaced(location):
    with store_at(location, index=by_words(embed=lambda texts: [[1, 2]], dims=2)) as store:
        store.put(PETS, "old", {"text": "cat"})
    with store_at(location, index=by_words()) as store:
        store.put(PETS, "new", {"text": "dog"})
        with pytest.raises(StorageError, match="another length"):
            store.search(PETS, query="cat")
        store.batch([PutOp(item.namespace, item.key, item.value) for item in store.search(())])
        assert keys(store.search(PETS, query="cat")) == ["old", "new"]


def test_euclidean_distance(location):
    with store_at(location, index=by_words(distance_type="l2")) as store:
        store.batch([PutOp(PETS, str(n), {"text": "cat" * n}) for n in (1, 3, 9)])
        assert scores(store.search(PETS, query="cat" * 4)) == [("3", -1), ("1", -3), ("9", -5)]


def test_racing_writers_leave_an_item_with_the_vector_of_its_value(location):
    def write(word):
        for _ in range(15):
            store.put(PETS, "k", {"text": word})
            store.delete(PETS, "k")
            store.put(PETS, "k", {"text": word})

    with store_at(location, index=by_words()) as store, ThreadPoolExecutor() as pool:
        list(pool.map(write, ["cat", "dog", "tea"]))
        for word in ("cat", "dog", "tea"):
            [found] = store.search(PETS, query=word)
            assert found.score == (found.value["text"] == word)
        store.delete(PETS, "k")
    assert run_sql(location, "SELECT count(*) FROM forkpoint_vectors") == [(0,)]


@pytest.mark.parametrize("module", ["sqlite_vec", "apsw"])
def test_a_missing_sqlite_extension_is_a_clear_error(tmp_path, monkeypatch, module):
    store = store_at(tmp_path / "items.db", index=by_words())
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setattr(sqlite3, "Connection", type("WithoutExtensions", (), {}))
    for call in (store.setup, lambda: store.put(PETS, "k", {"text": "cat"})):
        with pytest.raises(MissingExtraError, match=r"forkpoint\[sqlite-vec]"):
            call()
    assert list(tmp_path.iterdir()) == []


def test_a_role_that_cannot_create_pgvector_is_told_and_then_uses_it_anywhere(pgvector_url):
    sql(
        pgvector_url,
        "CREATE ROLE searcher LOGIN PASSWORD 'x'; GRANT ALL ON SCHEMA public TO searcher",
    )
    with store_at(pgvector_url.replace("postgres@", "searcher:x@"), index=by_words()) as store:
        with pytest.raises(StorageError, match=r"needs the pgvector extension.*permission denied"):
            store.put(PETS, "k", {"text": "cat"})
        assert sql(pgvector_url, "SELECT to_regclass('forkpoint_items')") == [(None,)]
        sql(
            pgvector_url,
            'CREATE SCHEMA "Add ons"; GRANT USAGE ON SCHEMA "Add ons" TO searcher;'
            'CREATE EXTENSION vector SCHEMA "Add ons"',
        )
        store.put(PETS, "k", {"text": "cat"})
        assert scores(store.search(PETS, query="cat")) == [("k", 1)]


@pytest.mark.parametrize(
    ("ann", "distance"),
    [
        ({"m": 4}, "cosine"),
        ({"kind": "ivfflat", "nlist": 1, "vector_type": "halfvec"}, "inner_product"),
    ],
)
def test_an_approximate_index_is_used_and_pages_go_past_its_end(pgvector_url, ann, distance):
    def on_a_circle(texts):
        return [[math.cos(int(text) / 100), math.sin(int(text) / 100), 0] for text in texts]

    index = by_words(embed=on_a_circle, ann_index_config=ann, distance_type=distance)
    url = f"{pgvector_url}?options=-cenable_sort%3Doff"  # So few rows would not need the index.
    with store_at(url, index=index) as store:
        store.setup()
        store.setup()
        store.batch([PutOp(PETS, str(n), {"text": str(n)}) for n in range(50, 150)])
        assert keys(store.search(PETS, query="0", limit=200)) == [str(n) for n in range(50, 150)]
    scans = "SELECT idx_scan FROM pg_stat_user_indexes WHERE indexrelname LIKE '%_ops_3'"
    while sql(pgvector_url, scans) == [(0,)]:  # A session reports them as it ends.
        pass
    assert sql(pgvector_url, scans) == [(1,)]
