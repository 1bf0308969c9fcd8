"""The same seeded operations on each of our stores and on LangGraph's store of that kind.

docs/store.md lists the cases in which LangGraph's stores disagree, and those are left out.
"""

import asyncio
import os
import random
from contextlib import ExitStack
from typing import Annotated

import pytest
from langchain.agents import create_agent
from langchain.tools import ToolRuntime, tool
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langgraph.prebuilt import InjectedStore
from langgraph.store import base as their
from langgraph.store.memory import InMemoryStore as TheirMemory
from langgraph.store.postgres import PostgresStore as TheirPostgres
from langgraph.store.sqlite import SqliteStore as TheirSqlite

from forkpoint.store.memory import InMemoryStore
from support.items import store_at

SEEDS = int(os.environ.get("STORE_SEEDS", "2"))
LABELS = ["a", "b", "ab", "a_", "a%", "é"]
ALL = 1000


def embed(texts):
    return [[random.Random(f"{text} {n}").uniform(-1, 1) for n in range(4)] for text in texts]


def namespace(rng, least=1):
    return tuple(rng.choices(LABELS, [5, 3, 1, 1, 1, 1], k=rng.randint(least, 3)))


def value(rng):
    more = {"tags": ["x", rng.choice("yz")], "flag": rng.random() < 0.5, "deep": {"é": [1.5, None]}}
    some = dict(rng.sample(sorted(more.items()), rng.randint(0, 3)))
    return {"n": rng.randint(0, 9), "kind": rng.choice("xyz"), "text": str(rng.random()), **some}


def some_filter(rng):
    order, equality = rng.choice(["$gt", "$gte", "$lt", "$lte"]), rng.choice(["$eq", "$ne"])
    parts = [
        ("n", rng.randint(0, 9)),
        ("n", {order: rng.randint(0, 9), "$ne": 5}),
        ("kind", rng.choice("xyz")),
        ("kind", {equality: "x"}),
        ("flag", True),
        ("tags", ["x", "y"]),
    ]
    return dict(rng.sample(parts, rng.randint(0, 2)))


def plain(found):
    if isinstance(found, list):
        return [plain(each) for each in found]
    if not hasattr(found, "key"):
        return found
    return found.namespace, found.key, found.value, getattr(found, "score", None)


class Pair:
    def __init__(self, kind, ours, theirs, rng):
        self.kind, self.ours, self.theirs, self.rng = kind, ours, theirs, rng

    def both(self, method, *args, **kwargs):
        if self.rng.random() < 0.2:
            ours = asyncio.run(getattr(self.ours, f"a{method}")(*args, **kwargs))
        else:
            ours = getattr(self.ours, method)(*args, **kwargs)
        return plain(ours), plain(getattr(self.theirs, method)(*args, **kwargs))

    def put(self):
        return self.both("put", namespace(self.rng), self.rng.choice(["k", 1]), value(self.rng))

    def known(self):
        found = self.ours.search((), limit=ALL)
        return plain(self.rng.choice(found))[:2] if found else (("a",), "k")

    def get(self):
        return self.both("get", *self.known()[:1], self.rng.choice(["k", 1]))

    def delete(self):
        return self.both("delete", *self.known())

    def batch(self):
        place = self.known()
        put = their.PutOp(*place, value(self.rng))
        first = their.PutOp(*place, self.rng.choice([None, value(self.rng)]))
        return self.both("batch", [first, their.GetOp(*place), put, their.GetOp(place[0], "no")])

    def search(self):
        rng = self.rng
        prefix, wanted = namespace(rng, 0)[:2], some_filter(rng)
        page = {"limit": rng.randint(0, 5), "offset": rng.randint(0, 3)}
        if self.kind != "sqlite":
            return self.both("search", prefix, filter=wanted, **page)
        # LangGraph's times in SQLite are whole seconds, so its order is arbitrary.
        ours, theirs = self.both("search", prefix, filter=wanted, limit=ALL)
        part = plain(self.ours.search(prefix, filter=wanted, **page))
        assert part == ours[page["offset"] :][: page["limit"]]
        return sorted(ours), sorted(theirs)

    def rank(self):
        rng = self.rng
        page = {"limit": rng.randint(2, 6), "offset": rng.randint(0, 2), "filter": some_filter(rng)}
        ours, theirs = self.both("search", namespace(rng, 0)[:1], query=str(rng.random()), **page)
        return ours, [(*item, pytest.approx(score, abs=1e-5)) for *item, score in theirs]

    def list_namespaces(self):
        rng = self.rng
        paths = [[rng.choice([label, "*"]) for label in namespace(rng, 0)[:2]] for _ in "ps"]
        asked = {"prefix": tuple(paths[0]), "suffix": tuple(paths[1][:1]), "limit": ALL}
        ours, theirs = self.both("list_namespaces", max_depth=rng.choice([None, 1, 2]), **asked)
        if self.kind == "memory":  # It goes on listing a namespace that was emptied.
            used = {item.namespace for item in self.theirs.search((), limit=ALL)}
            return set(ours) <= set(theirs) and used == set(
                self.ours.list_namespaces(limit=ALL)
            ), True
        return ours, sorted(theirs)


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("kind", ["memory", "sqlite", "postgres"])
def test_random_operations_give_the_same_results(kind, seed, tmp_path, request):
    index = {"embed": embed, "dims": 4, "fields": ["text"]}
    with ExitStack() as stack:
        if kind == "memory":
            ours, theirs = InMemoryStore(index=index), TheirMemory(index=index)
        elif kind == "sqlite":  # LangGraph's needs a Python that loads extensions for an index.
            ours = stack.enter_context(store_at(tmp_path / "ours.db"))
            theirs = stack.enter_context(TheirSqlite.from_conn_string(":memory:"))
        else:
            url = request.getfixturevalue("pgvector_url")
            ours = stack.enter_context(store_at(url, index=index))
            exact = {**index, "ann_index_config": {"kind": "flat"}}
            theirs = stack.enter_context(TheirPostgres.from_conn_string(url, index=exact))
            ours.setup(), theirs.setup(), ours.search(())
        pair = Pair(kind, ours, theirs, rng := random.Random(seed))
        steps = [pair.put] * 4 + [pair.get, pair.delete, pair.batch, pair.list_namespaces]
        steps += [pair.search] * 2 + [pair.rank] * (kind != "sqlite")
        for number in range(150):
            step = rng.choice(steps)
            got, expected = step()
            assert got == expected, (number, step.__name__)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_sqlite_vec_ranks_as_langgraphs_memory_store_does(seed, tmp_path):
    index = {"embed": embed, "dims": 4, "fields": ["text"]}
    with store_at(tmp_path / "ours.db", index=index) as ours:
        pair = Pair("sqlite-vec", ours, TheirMemory(index=index), rng := random.Random(seed))
        for _ in range(60):
            got, expected = rng.choice([pair.put, pair.put, pair.delete, pair.rank, pair.rank])()
            assert got == expected


class Model(GenericFakeChatModel):
    def bind_tools(self, tools, **_):
        return self


@pytest.mark.parametrize("is_async", [False, True])
def test_langchains_agent_remembers_in_our_store(store, is_async):
    @tool
    def remember(fact: str, runtime: ToolRuntime):
        """Keep a fact."""
        runtime.store.put(("facts",), "diet", {"fact": fact})

    @tool
    def recall(memory: Annotated[their.BaseStore, InjectedStore()]):
        """Tell the fact."""
        return memory.get(("facts",), "diet").value["fact"]

    def turn(name, **arguments):
        call = AIMessage("", tool_calls=[{"name": name, "args": arguments, "id": "1"}])
        model = Model(messages=iter([call, AIMessage("done")]))
        agent, given = create_agent(model, [remember, recall], store=store), {"messages": ["hi"]}
        return (asyncio.run(agent.ainvoke(given)) if is_async else agent.invoke(given))["messages"]

    turn("remember", fact="no nuts")
    assert turn("recall")[2].content == "no nuts"
