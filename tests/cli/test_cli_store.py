"""`forkpoint store`."""

from dataclasses import dataclass

import pytest

from support.items import by_words, keys, run_sql, store_at
from support.shell import Shell

ADA = ("users", "ada")
APP = """
from forkpoint.graph import START, StateGraph
from forkpoint.store.memory import InMemoryStore

async def embed(texts):
    print("embedding")
    return [[text.count(word) for word in ("cat", "dog", "tea")] for text in texts]

builder = StateGraph(dict).add_node("a", dict).add_edge(START, "a")
graph = builder.compile(store=InMemoryStore(index={"embed": embed, "dims": 3}))
"""


@dataclass
class Diet:
    avoids: list


@pytest.fixture
def shell(tmp_path, location):
    with store_at(location) as store:
        store.put(ADA, "diet", {"it": Diet(["Nuts"]), "stars": 5}, ttl=10)
        store.put(
            (*ADA, "notes"), "a\x1b[2J", {"text": "b\x1b[2J postgresql://u:hush@h/d" + "x" * 900}
        )
        store.put(("users", "adam"), "diet", {"stars": 3})
    made = Shell(tmp_path)
    made.env["FORKPOINT_DB"] = location
    return made


def places(found):
    return [(".".join(item["namespace"]), item["key"]) for item in found]


def test_list_and_show(shell, location):
    expiry = "SELECT max(expires_at) FROM forkpoint_items"
    before, listing = run_sql(location, expiry), shell("store", "list", "users.ada").stdout
    heading, note, diet = (line.split() for line in listing.splitlines())
    assert (heading[:2], diet[:2]) == (["NAMESPACE", "KEY"], ["users.ada", "diet"])
    assert note[:2] == ["users.ada.notes", r"a\x1b[2J"]
    shown = shell("store", "show", "users.ada.notes", "a\x1b[2J")
    assert "--full" in shown.stderr
    assert not [bad for bad in ("\x1b", "hush") if bad in listing + shown.stdout]
    assert "Diet(avoids=['Nuts'])" in (shown := shell("store", "show", "users.ada", "diet").stdout)
    assert "expires 20" in shown
    value = shell.json("store", "show", "users.ada", "diet")["value"]
    assert (value["it"]["avoids"], value["stars"]) == (["Nuts"], 5)
    some = shell("store", "list", "--namespaces", "--limit", "2")
    assert (some.stdout.split(), "more" in some.stderr) == (["users.ada", "users.ada.notes"], True)
    assert run_sql(location, expiry) == before


def test_search(shell):
    def found(*arguments):
        return places(shell.json("store", "search", *arguments))

    assert found("--text", "nuts") == [("users.ada", "diet")]
    assert found("--text", "DIET", "--filter", '{"stars": {"$lt": 4}}') == [("users.adam", "diet")]
    assert found("users.adam", "--text", "nuts") == []
    assert shell("store", "search", "--text", "fish").stdout.startswith("No items match")


@pytest.mark.parametrize("location", ["sqlite"], indirect=True)
def test_search_by_meaning_takes_the_model_from_the_app(shell, location):
    with store_at(location, index=by_words()) as store:
        for word in ("cat", "dog"):
            store.put(("pets",), word, {"text": word})
    (shell.folder / "remembers.py").write_text(APP)
    search = ("store", "search", "--query", "dog", "--app")
    found = shell.json(*search, "remembers:graph")
    assert [(item["key"], item["score"]) for item in found] == [("dog", 1), ("cat", 0)]
    assert "not compiled with a store" in shell.error(*search, "remembers:builder")


def test_delete(shell, location):
    shell("store", "delete", "users.ada", "diet", stdin="n\n", code=1)
    assert "Did you mean 'diet'?" in shell.error(
        "store", "delete", "users.ada", "diet", "deit", "-y"
    )
    run_sql(location, "UPDATE forkpoint_items SET value = substr(value, 1, 5) WHERE ttl > 0")
    assert "Item 'diet'" in shell.error("store", "list")
    done = shell("store", "delete", "users.ada", "--all", stdin="y\n")
    assert done.stdout == "Deleted 2 items under 'users.ada'.\n"
    with store_at(location) as store:
        assert keys(store.search(())) == ["diet"]


@pytest.mark.parametrize("location", ["sqlite"], indirect=True)
def test_mistakes(shell):
    assert "Did you mean 'users.ada'" in shell("store", "list", "users/ada").stdout
    for arguments, cause in [
        (["show", "user.ada", "diet"], "Did you mean 'users.ada'"),
        (["show", "users", "ada"], "store list users"),
        (["list", "users..ada"], "label"),
        (["search", "nuts"], "--text"),
        (["search", "--query", "nuts"], "--app"),
        (["search", "--filter", "[]"], "filter is a dict"),
        (["search", "--filter", '{"a": {"$like": 1}}'], "$like"),
        (["delete", "users.ada"], "--all"),
        (["delete", "", "--all", "--yes"], "empty"),
        (["list", "--db", "none.db"], "no database"),
    ]:
        assert cause in shell.error("store", *arguments)
    assert "search" in shell("store").stdout


def test_the_key_comes_from_the_environment(tmp_path):
    shell = Shell(tmp_path)
    with store_at(tmp_path / "forkpoint.db", encryption_key="ab" * 32) as store:
        store.put(ADA, "diet", {"avoids": "nuts"})
    assert "FORKPOINT_KEY" in shell.error("store", "list")
    shell.env["FORKPOINT_KEY"] = "ab" * 32
    assert places(shell.json("store", "search", "--text", "nuts")) == [("users.ada", "diet")]
