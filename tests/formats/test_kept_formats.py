"""What an earlier release stored opens whole, and its runs go on."""

import gzip
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.checkpoint.postgres import PostgresSaver
from forkpoint.checkpoint.sqlite import SqliteSaver
from forkpoint.timeline import Timeline
from forkpoint.types import Command
from formats import stored_app
from formats.stored_app import build, one_of_each, outline, thread
from support.durability import open_at
from support.programs import on_the_same_python
from support.servers import sql


@pytest.fixture(params=sorted(int(kept.name) for kept in Path(__file__).parent.glob("[0-9]*")))
def folder(request):
    return Path(__file__).parent / str(request.param)


@pytest.fixture(params=["sqlite", "postgres", "export"])
def kept(request, folder, tmp_path):
    """A graph on a copy of the kept threads, and the histories that their writer saw."""
    seen = json.loads(gzip.decompress((folder / "seen.json.gz").read_bytes()))
    if request.param == "sqlite":
        saver = SqliteSaver.from_conn_string(shutil.copy(folder / "threads.sqlite", tmp_path))
    elif request.param == "postgres":
        url = request.getfixturevalue("postgres_url")
        sql(url, gzip.decompress((folder / "postgres.sql.gz").read_bytes()).decode())
        saver = PostgresSaver.from_conn_string(url)
    else:
        saver = MemorySaver()
        for file in folder.glob("*.forkpoint"):
            Timeline(saver).import_file(file)
    stored_app.ran.clear()
    with saver:
        yield build(saver), seen.get(request.param, seen["sqlite"])


def test_every_checkpoint_reads_as_it_was_written(kept):
    graph, seen = kept
    assert {name: outline(graph, name) for name in seen} == seen
    assert ascii(graph.get_state(thread("paused")).values["values"]) == ascii(one_of_each())
    statuses = {info.thread_id: info.status for info in graph.checkpointer.list_threads()}
    assert statuses == {"paused": "paused", "failed": "failed"}


def test_a_role_keeps_its_access_through_the_migration(folder, postgres_url):
    sql(postgres_url, gzip.decompress((folder / "postgres.sql.gz").read_bytes()).decode())
    role, rights = f"App-{folder.name}", "SELECT, INSERT, UPDATE, DELETE"
    sql(postgres_url, f"CREATE ROLE \"{role}\" LOGIN PASSWORD 'hunter2'")
    sql(postgres_url, f'GRANT {rights} ON ALL TABLES IN SCHEMA public TO "{role}"')
    with PostgresSaver.from_conn_string(postgres_url) as owner:
        owner.setup()
    with PostgresSaver.from_conn_string(
        postgres_url.replace("postgres@", f"{role}:hunter2@")
    ) as saver:
        assert build(saver).invoke(None, thread("paused"))["__interrupt__"]
        saver.delete_thread("failed")
        assert [info.thread_id for info in saver.list_threads()] == ["paused"]


@on_the_same_python
def test_a_backtest_finds_no_change_and_makes_no_call(kept):
    graph, seen = kept
    report = Timeline(graph.checkpointer, app=graph).backtest()
    assert [(one.outcome, one.difference) for one in report.threads] == [("same", None)] * 2
    assert not [name for name in stored_app.ran if name.startswith("quote")]
    assert {name: outline(graph, name) for name in seen} == seen


def test_the_pause_takes_its_answer_and_nothing_runs_again(kept):
    graph, _ = kept
    (question,) = graph.get_state(thread("paused")).interrupts
    with pytest.raises(ValueError, match="1,5"):
        graph.invoke(Command(resume={question.id: "sure"}), thread("paused"))
    values = graph.get_state(thread("paused")).values
    assert values["approved"] == ("yes", "sure")
    assert [message.id for message in values["messages"]] == ["greet-0", "notify-1"]
    assert stored_app.ran == []


def test_the_failure_is_repaired_and_the_subgraph_has_its_memory(kept):
    graph, _ = kept
    assert "could not convert" in graph.get_state(thread("failed")).tasks[0].error.traceback
    assert graph.invoke(Command(update={"amount": "3"}), thread("failed"))["total"] == 3
    graph.invoke({"amount": "4"}, thread("failed"))
    inside = graph.get_state(thread("failed"), subgraphs=True).tasks[0].state
    assert inside.values["reviews"] == 2


def test_the_named_branch_and_the_recorded_answers_are_there(kept):
    graph, _ = kept
    timeline = Timeline(graph.checkpointer, graph)
    assert timeline.replay("failed@review", recorded=True).answers_reused == 2
    assert [call.name for call in timeline.show("failed@price").calls] == ["quote"] * 3
    timeline.checkout("failed@fix")
    assert graph.get_state(thread("failed")).values["total"] == 2.5


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
def test_reading_leaves_format_1_and_the_first_write_takes_it_to_2(backend, tmp_path, request):
    folder, query = Path(__file__).with_name("1"), "SELECT max(version) FROM forkpoint_format"
    if backend == "sqlite":
        location = shutil.copy(folder / "threads.sqlite", tmp_path)
    else:
        location = request.getfixturevalue("postgres_url")
        sql(location, gzip.decompress((folder / "postgres.sql.gz").read_bytes()).decode())

    def version():
        if backend == "postgres":
            return sql(location, query)
        with closing(sqlite3.connect(location)) as connection:
            return connection.execute(query).fetchall()

    with open_at(location) as saver:
        graph = build(saver)
        for info in saver.list_threads():
            assert outline(graph, info.thread_id)
        assert version() == [(1,)]
        graph.update_state(thread("failed"), {"amount": "3"}, as_node="review")
        assert version() == [(2,)]


def test_threads_are_found_by_metadata_before_and_after_a_migration(kept):
    graph, _ = kept
    saver = graph.checkpointer

    def found(**where):
        return sorted(info.thread_id for info in saver.list_threads(where=where))

    assert (found(region="eu"), found(region="us")) == (["failed", "paused"], [])
    moved = {"configurable": {"thread_id": "failed", "region": "us"}}
    graph.invoke(Command(update={"amount": "3"}), moved)
    saver.copy_thread("paused", "copy")
    for _ in range(2):
        assert (found(region="eu"), found(region="us")) == (
            ["copy", "failed", "paused"],
            ["failed"],
        )
        saver.index_threads()
    assert saver.index_threads() == 0
