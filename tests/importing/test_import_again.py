"""Whole or not at all, running an import again, and threads that were never imported."""

import asyncio
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from forkpoint.checkpoint.base import BaseCheckpointSaver
from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.checkpoint.sqlite import SqliteSaver
from forkpoint.errors import StorageError, UnimportedThreadError, UnknownThreadError
from forkpoint.importer import history as importing
from forkpoint.migrate import import_threads
from forkpoint.storage.backends.open_store import open_store
from forkpoint.storage.retention import all_records
from support.graphs import CONFIG
from support.importing import history, library

only_sqlite = pytest.mark.parametrize("move", ["sqlite"], indirect=True)
START = {"log": ["in"]}


def program(api, saver):
    return api.chain(a=None, ask=api.asking("one", "two"), b=None).compile(saver)


@pytest.fixture
def graphs(move):
    theirs, ours = move.graphs(program)
    theirs.invoke(START, CONFIG)
    return theirs, ours


def test_a_second_import_picks_up_what_is_new(move, graphs):
    theirs, ours = graphs
    assert (move.bring().imported, move.bring().unchanged) == (1, 1)
    for answer in "AB":  # The first adds no checkpoint, only writes.
        theirs.invoke(move.theirs.Command(resume=answer), CONFIG)
        assert move.bring().updated == 1
        assert history(ours) == history(theirs)
        assert [q.id for q in ours.get_state(CONFIG).interrupts] == [
            q.id for q in theirs.get_state(CONFIG).interrupts
        ]
    assert ours.invoke(START, CONFIG)["log"] == theirs.invoke(START, CONFIG)["log"]


def test_a_thread_that_moved_on_in_both_places_is_refused(move, graphs):
    theirs, ours = graphs
    move.bring()
    ours.invoke(move.ours.Command(resume="here"), CONFIG)
    records = list(all_records(move.saver.store, "t"))
    assert move.bring().unchanged == 1
    theirs.invoke(move.theirs.Command(resume="there"), CONFIG)
    assert "moved on both here and in the source" in move.run().refused["t"]
    assert list(all_records(move.saver.store, "t")) == records


@only_sqlite
def test_history_that_the_source_has_lost_is_kept(move, graphs):
    theirs, ours = graphs
    move.bring()
    kept = history(ours)
    move.their_saver.delete_thread("t")
    theirs.invoke({"log": ["anew"]}, CONFIG)
    assert "has lost checkpoints" in move.run().refused["t"]
    assert history(ours) == kept


@only_sqlite
def test_a_native_thread_is_never_overwritten(move, graphs):
    target = MemorySaver()
    native = program(move.ours, target)
    native.invoke({"log": ["mine"]}, CONFIG)
    assert "A different thread" in import_threads(move.location, target).refused["t"]
    assert native.get_state(CONFIG).values == {"log": ["mine", "a"]}


@pytest.mark.parametrize("was_imported", [False, True])
def test_an_import_that_breaks_off_leaves_the_thread_as_it_was(
    move, graphs, monkeypatch, was_imported
):
    theirs, ours = graphs
    before = history(ours) if was_imported and move.bring() else None
    theirs.invoke({"log": [os.urandom(400).hex()]}, CONFIG)
    monkeypatch.setattr(importing, "BATCH_BYTES", 1)

    def stop(progress):
        if progress.checkpoints_done == progress.checkpoints:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        move.run(progress=stop)
    if was_imported:
        assert history(ours) == before
    else:
        assert move.saver.store.thread("t") is None
    move.bring()
    assert history(ours) == history(theirs)


KILLED = """
import os, sys
from forkpoint.importer import history
from forkpoint.migrate import import_threads

history.BATCH_BYTES = 1
import_threads(*sys.argv[1:], progress=lambda now: now.checkpoints_done > 4 and os._exit(9))
"""


@only_sqlite
def test_a_killed_import_shows_nothing_and_is_made_good(move, graphs):
    theirs, ours = graphs
    theirs.invoke({"log": [os.urandom(400).hex()]}, CONFIG)
    command = [sys.executable, "-c", KILLED, move.location, move.location]
    assert subprocess.run(command, check=False).returncode == 9
    assert [info.status for info in move.saver.list_threads()] == ["stalled"]
    with pytest.raises(UnimportedThreadError):
        ours.get_state(CONFIG)
    assert move.bring().imported == 1
    assert history(ours) == history(theirs)


def test_langgraphs_tables_are_never_changed(move, graphs):
    def rows():
        return [move.sql(f"SELECT * FROM {table}") for table in ("checkpoints", move.writes_table)]

    before = rows()
    move.bring()
    graphs[1].invoke(move.ours.Command(resume="A"), CONFIG)
    move.saver.delete_thread("t")
    assert rows() == before


@only_sqlite
def test_another_file_as_the_source_keeps_its_bytes(move, graphs, tmp_path):
    move.sql("PRAGMA wal_checkpoint(TRUNCATE)")
    source = Path(shutil.copy(move.location, tmp_path / "a copy?.db"))
    before = source.read_bytes()
    assert import_threads(source, tmp_path / "new.db").imported == 1
    assert source.read_bytes() == before


def test_one_thread_can_be_picked(move, graphs):
    graphs[0].invoke(START, {"configurable": {"thread_id": 7}})
    assert move.bring(thread=7).imported == 1
    assert [info.thread_id for info in move.saver.list_threads()] == ["7"]
    with pytest.raises(UnknownThreadError, match="no thread 'u'"):
        move.run(thread="u")


@only_sqlite
def test_a_thread_id_that_is_too_long_is_reported(move, graphs):
    graphs[0].invoke(START, {"configurable": {"thread_id": "x" * 300}})
    report = move.run()
    assert report.imported == 1
    assert "300 characters" in report.refused["x" * 300]


def test_an_unimported_thread_is_an_error_that_gives_the_command(move, graphs):
    _, ours = graphs
    for use in (
        lambda: ours.get_state(CONFIG),
        lambda: list(ours.get_state_history(CONFIG)),
        lambda: ours.invoke(START, CONFIG),
        lambda: asyncio.run(ours.ainvoke(move.ours.Command(resume="A"), CONFIG)),
        lambda: ours.update_state(CONFIG, START),
    ):
        with pytest.raises(UnimportedThreadError, match=r"forkpoint import \S+ --db \S+$"):
            use()
    assert list(move.saver.list_threads()) == []
    assert ours.invoke(START, {"configurable": {"thread_id": "new"}})["log"] == ["in", "a"]


@pytest.mark.parametrize("move", ["postgres"], indirect=True)
def test_no_error_shows_a_password(move, graphs):
    url = move.location.replace("postgres@", "postgres:hunter2@")
    with BaseCheckpointSaver(open_store(url)) as saver:
        with pytest.raises(UnimportedThreadError) as unimported:
            program(move.ours, saver).get_state(CONFIG)
        with pytest.raises(StorageError, match="Cannot read") as unreadable:
            import_threads(f"{url}_missing", saver)
    assert "hunter2" not in f"{unimported.value} {unreadable.value}"
    assert unreadable.value.__context__ is None


def test_a_thread_deleted_after_its_import_stays_deleted(move, graphs):
    theirs, ours = graphs
    move.bring()
    move.saver.delete_thread("t")
    assert (ours.get_state(CONFIG).values, move.bring().deleted) == ({}, 1)
    assert ours.invoke({"log": ["anew"]}, CONFIG)["log"] == ["anew", "a"]
    assert move.bring().deleted == 1
    move.saver.delete_thread("t")
    assert move.bring(thread="t").imported == 1
    assert history(ours) == history(theirs)


def test_an_applications_own_checkpoints_table_is_not_mistaken(move):
    move.sql("DROP TABLE checkpoints")
    move.sql("CREATE TABLE checkpoints (thread_id TEXT, checkpoint_id TEXT)")
    move.sql("INSERT INTO checkpoints VALUES ('t', 'x')")
    assert program(move.ours, move.saver).invoke(START, CONFIG)["log"] == ["in", "a"]
    with pytest.raises(StorageError, match="no LangGraph checkpoint tables"):
        move.run()


def test_without_langgraphs_tables_new_threads_cost_one_look(tmp_path):
    statements = []
    with closing(sqlite3.connect(tmp_path / "own.db", check_same_thread=False)) as connection:
        graph = program(library("forkpoint"), SqliteSaver(connection))
        connection.set_trace_callback(statements.append)
        for thread_id in range(3):
            graph.invoke(START, {"configurable": {"thread_id": thread_id}})
    assert sum("parent_checkpoint_id" in statement for statement in statements) == 1


def test_imported_threads_are_found_by_their_metadata(move):
    theirs, ours = move.graphs(program)
    for user in ("ann", "bob"):
        theirs.invoke(START, {**CONFIG, "metadata": {"user": user}})
        move.bring()
    counts = [
        len([*ours.checkpointer.list_threads(where={"user": u})]) for u in ("ann", "bob", "x")
    ]
    assert counts == [1, 1, 0]
