"""The parts of a store that need no database."""

import asyncio
import random
from datetime import UTC, date, datetime

import pytest
from langgraph.store import base as theirs

from forkpoint.codec import Classes, freeze, pack, thaw, unpack
from forkpoint.store import base
from forkpoint.store.base import Item, MatchCondition, SearchItem
from forkpoint.store.matching import check_filter, matches_filter, matches_namespace, own_op

NOW = datetime(2026, 1, 2, tzinfo=UTC)


def test_items_can_be_kept_in_state():
    item = Item(value={"a": 1}, key="k", namespace=("n",), created_at=NOW, updated_at=NOW)
    found = SearchItem(("n",), "k", {"a": 1}, NOW, NOW, 0.5)
    back = thaw(unpack(pack(freeze([item, found], "state"))), Classes(), strict=True)
    assert [(type(i), i.dict()) for i in back] == [(type(i), i.dict()) for i in (item, found)]
    assert repr(found) == repr(theirs.SearchItem(("n",), "k", {"a": 1}, NOW, NOW, 0.5))


def test_paths_pick_the_texts_that_langgraph_picks():
    value = {"a": {"b": [1, {"c": "é"}, None, [True]], "c": 2.5}, "b": [{"a": "x"}, {"a": "y"}]}
    steps = [".a", ".b", ".c", ".*", "[0]", "[-1]", "[*]", "[1]", "[9]", "[x]"]
    rng = random.Random(0)
    paths = ["".join(rng.choices(steps, k=rng.randint(0, 4))).lstrip(".") for _ in range(2000)]
    for path in ["$", "{a.c, b}", "*.{b,c}", "b[*].{a}", *paths]:
        assert base.tokenize_path(path) == theirs.tokenize_path(path)
        assert base.get_text_at_path(value, path) == theirs.get_text_at_path(value, path), path


def test_values_that_are_not_json_have_a_text():
    assert base.get_text_at_path({"on": date(2026, 1, 2), 1: (2,)}, "$") == [
        '{"1": [2], "on": "2026-01-02"}'
    ]


def test_functions_become_embedding_models():
    async def later(texts):
        return [[len(text)] for text in texts]

    model = base.ensure_embeddings(lambda texts: [[len(text)] for text in texts])
    assert model.embed_query("abc") == asyncio.run(model.aembed_query("abc")) == [3]
    assert asyncio.run(base.ensure_embeddings(later).aembed_documents(["ab"])) == [[2]]
    with pytest.raises(ValueError, match="async function"):
        base.ensure_embeddings(later).embed_query("a")


@pytest.mark.parametrize(
    ("filter", "matches"),
    [
        ({"n": 10, "who": {"name": "Ada"}, "tags": ("a", "b")}, True),
        ({"who.name": "Ada", "a.b": 1}, True),
        ({"who": {"age": {"$gte": 36, "$lt": 37}}}, True),
        ({"n": {"$gt": 9}, "text": {"$gt": 9}}, True),
        ({"day": {"$gt": "2025-12-31"}, "on": {"$lt": date(2027, 1, 1)}}, True),
        ({"gone": None, "lost": {"$ne": 1}}, True),
        ({"gone": {"$lt": 1}}, False),
        ({"day": {"$gt": 1}}, False),
        ({"tags": ["a"]}, False),
    ],
)
def test_filters(filter, matches):
    value = {"n": 10, "text": "10", "who": {"name": "Ada", "age": 36}, "tags": ["a", "b"]}
    value |= {"a.b": 1, "day": "2026-01-02", "on": date(2026, 1, 2)}
    check_filter(filter)
    assert matches_filter(value, filter) is matches


@pytest.mark.parametrize("filter", [{"a": {"b": {"$in": [1]}}}, {"$or": []}, "a=1"])
def test_bad_filters_are_refused(filter):
    with pytest.raises(ValueError, match="filter"):
        check_filter(filter)


def test_namespace_conditions():
    conditions = [MatchCondition("prefix", ("a", "*")), MatchCondition("suffix", ("c",))]
    namespaces = [("a", "c"), ("a", "b", "c"), ("a",), ("a", "c", "b"), ("b", "b", "c")]
    assert [n for n in namespaces if matches_namespace(n, conditions)] == namespaces[:2]


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("GetOp", [("a",), "k"]),
        ("PutOp", [("a",), "k", {}]),
        ("SearchOp", [()]),
        ("ListNamespacesOp", []),
    ],
)
def test_langgraphs_operations_become_ours(name, fields):
    op = own_op(getattr(theirs, name)(*fields))
    assert (type(op), op) == (getattr(base, name), getattr(base, name)(*fields))
