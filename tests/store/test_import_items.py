"""Bringing along the items of LangGraph's stores."""

import struct
from contextlib import contextmanager
from datetime import UTC

import pytest
from langgraph.store.base import PutOp
from langgraph.store.postgres import PostgresStore as TheirPostgres
from langgraph.store.sqlite import SqliteStore as TheirSqlite
from langgraph.store.sqlite.base import VECTOR_MIGRATIONS

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.checkpoint.sqlite import SqliteSaver
from forkpoint.errors import ForkpointWarning, UnimportedItemsError
from forkpoint.migrate import import_threads
from support.items import by_words, is_url, keys, run_sql, store_at
from support.shell import Shell

ADA = ("users", "ada")


@contextmanager
def theirs_at(location, **settings):
    kind = TheirPostgres if is_url(location) else TheirSqlite
    with kind.from_conn_string(location, **settings) as store:
        store.setup()
        yield store


def counts(report):
    return report.items_imported, report.items_skipped, len(report.items_refused)


def test_items_keep_their_values_times_and_lifetimes(location, tmp_path):
    with theirs_at(location) as theirs:
        theirs.batch([PutOp(("n", "é"), str(n), {"n": [n, 2.5, None, {}]}) for n in range(450)])
        theirs.put(ADA, "brief", {"secret": "MARKER"}, ttl=5)
        expected = theirs.search((), limit=999, refresh_ttl=False)
    with SqliteSaver(tmp_path / "to.db", encryption_key=b"k" * 32) as saver:
        assert counts(import_threads(location, saver)) == (451, 0, 0)
        assert counts(import_threads(location, saver)) == (0, 451, 0)
    for item in expected:  # LangGraph's SQLite store leaves the zone out.
        item.created_at = item.updated_at = item.updated_at.replace(tzinfo=UTC)
    with store_at(tmp_path / "to.db", encryption_key=b"k" * 32) as ours:
        found = ours.search((), limit=999, refresh_ttl=False)
    assert {i.key: i.dict() for i in found} == {i.key: i.dict() for i in expected}
    lifetimes = "SELECT ttl, expires_at - updated_at FROM forkpoint_items WHERE ttl IS NOT NULL"
    assert run_sql(tmp_path / "to.db", lifetimes) == [(5, pytest.approx(300, abs=2))]
    assert b"MARKER" not in (tmp_path / "to.db").read_bytes()


def test_a_memory_is_never_silently_empty_and_a_second_import_loses_nothing(location):
    with theirs_at(location) as theirs, store_at(location) as ours:
        for key in ("same", "there", "here", "deleted"):
            theirs.put(ADA, key, {"by": "first"})
        for call in (lambda: ours.get(ADA, "same"), lambda: ours.put(ADA, "k", {}), ours.setup):
            with pytest.raises(UnimportedItemsError, match="forkpoint import"):
                call()
        assert counts(import_threads(location, location)) == (4, 0, 0)
        theirs.put(ADA, "there", {"by": "them"})
        theirs.put(ADA, "new", {"by": "them"})
        with pytest.warns(ForkpointWarning, match="forkpoint import"):
            ours.delete(ADA, "deleted")
        run_sql(location, "UPDATE store SET updated_at = '2020-01-01 00:00:00' WHERE key = 'same'")
        theirs.put(ADA, "here", {"by": "them"})
        ours.put(ADA, "here", {"by": "us"})
        assert counts(import_threads(location, location)) == (2, 3, 0)
    with store_at(location) as ours:
        found = {item.key: item.value["by"] for item in ours.search(ADA)}
    assert found == {"same": "first", "there": "them", "new": "them", "here": "us"}


def test_vectors_from_pgvector_are_searched_in_both_databases(pgvector_url, tmp_path):
    with theirs_at(pgvector_url, index=by_words()) as theirs:
        for word in ("dog", "cat dog", "tea"):
            theirs.put(ADA, "changing", {"text": word})
            theirs.put(ADA, word, {"text": word})
            for target in (pgvector_url, tmp_path / "to.db"):
                assert counts(import_threads(pgvector_url, target))[0] == 2
    for target in (pgvector_url, tmp_path / "to.db"):
        with store_at(target, index=by_words()) as ours:
            assert keys(ours.search(ADA, query="dog", limit=2)) == ["dog", "cat dog"]
        assert run_sql(target, "SELECT count(*) FROM forkpoint_vectors") == [(4,)]


def test_vectors_from_sqlite_and_rows_that_cannot_come(tmp_path):
    path, shell = str(tmp_path / "forkpoint.db"), Shell(tmp_path)
    with theirs_at(path) as theirs:
        theirs.put(ADA, "cat", {"text": "cat"})
        theirs.conn.executescript(VECTOR_MIGRATIONS[0])
        add = "INSERT INTO store_vectors (prefix, key, field_name, embedding) VALUES (?, ?, '$', ?)"
        for key in ("cat", "deleted long ago"):
            theirs.conn.execute(add, ("users.ada", key, struct.pack("3f", 1, 0, 0)))
        odd = [
            ("a", "text", '"old versions took a string"'),
            ("a", "cut", "{"),
            ("a..b", "k", "{}"),
        ]
        theirs.conn.executemany("INSERT INTO store (prefix, key, value) VALUES (?, ?, ?)", odd)
    assert "forkpoint import" in shell.error("store", "list")
    done = shell("import", path, code=1)
    assert done.stdout == "0 threads imported.\n2 store items imported, 2 refused.\n"
    assert "Item 'cut' of ('a',)" in done.stderr
    with store_at(path, index=by_words()) as ours:
        with pytest.warns(ForkpointWarning, match="did not bring"):
            ours.setup()
        assert [(item.key, item.score) for item in ours.search((), query="cat")] == [("cat", 1)]
        assert ours.get(("a",), "text").value == "old versions took a string"
        assert keys(ours.search((), filter={"text": "cat"})) == ["cat"]
    assert list(import_threads(path, MemorySaver()).items_refused) == ["*"]


def test_an_applications_own_table_called_store_is_left_alone(location):
    run_sql(location, "CREATE TABLE store (id INTEGER, city TEXT)")
    run_sql(location, "INSERT INTO store VALUES (1, 'Oslo')")
    with store_at(location) as ours:
        assert ours.search(()) == []
