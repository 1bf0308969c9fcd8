"""`forkpoint import`, on each kind of source."""

import json

import pytest

from forkpoint.checkpoint.sqlite import SqliteSaver
from forkpoint.cli import main
from forkpoint.migrate import import_threads
from support.graphs import CONFIG
from support.web import serving

only_sqlite = pytest.mark.parametrize("move", ["sqlite"], indirect=True)

APP = """
import operator
from typing import Annotated, TypedDict
from forkpoint.graph import START, StateGraph

class State(TypedDict):
    log: Annotated[list, operator.add]

graph = StateGraph(State).add_node("ask", dict).add_edge(START, "ask")
"""


@pytest.fixture
def run(move, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("FORKPOINT_DB", raising=False)

    def command(*arguments, code=0):
        assert main(arguments) == code
        return capsys.readouterr()

    return command


@pytest.fixture
def theirs(move):
    graph = move.theirs.chain(ask=move.theirs.asking("one", "two")).compile(move.their_saver)
    graph.invoke({"log": ["in"]}, CONFIG)
    return graph


def test_it_ends_with_counts_and_sizes(move, theirs, run):
    counts, sizes = run("import", move.location).out.splitlines()
    assert counts == "1 thread imported."
    assert sizes.startswith("2 checkpoints: ")
    assert sizes.endswith(" after.")
    assert run("import", move.location).out == "0 threads imported, 1 unchanged.\n"
    (thread,) = json.loads(run("threads", "--json").out)
    assert (thread["thread_id"], thread["status"]) == ("t", "paused")


@only_sqlite
def test_a_refusal_is_a_line_and_an_exit_code(move, theirs, run, tmp_path):
    with SqliteSaver.from_conn_string("taken.db") as saver:
        move.ours.chain(a=None).compile(saver).invoke({"log": []}, CONFIG)
    refused = run("import", move.location, "--db", "taken.db", code=1)
    assert "Thread 't' was not imported. A different thread has this id" in refused.err
    assert refused.out == "0 threads imported, 1 refused.\n"
    (tmp_path / "imported_app.py").write_text(APP)
    done = run("import", move.location, "--app", "imported_app:graph", "--json")
    assert json.loads(done.out)["imported"] == 1


@only_sqlite
def test_an_export_is_recognised(move, theirs, run):
    run("import", move.location)
    run("export", "t", "-o", "t.forkpoint")
    assert "1 thread imported" in run("import", "t.forkpoint", "--thread", "copy").out
    assert "already exists" in run("import", "t.forkpoint", code=1).err


@only_sqlite
@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("missing.db", "Cannot read missing.db"),
        ("notes.txt", "neither a SQLite database nor an exported thread"),
        ("mysql://user:hunter2@/app", "starts with postgresql://"),
    ],
)
def test_a_wrong_source_creates_nothing(run, tmp_path, source, problem):
    (tmp_path / "notes.txt").write_text("notes")
    error = run("import", source, code=1).err
    assert problem in error
    assert "hunter2" not in error
    assert not (tmp_path / "forkpoint.db").exists()


@only_sqlite
def test_progress_counts_checkpoints_and_threads(move, theirs):
    seen = []
    move.bring(progress=seen.append)
    assert seen == [(0, 1, "t", 1, 2), (0, 1, "t", 2, 2), (1, 1, "t", 2, 2)]


@only_sqlite
def test_the_app_is_a_compiled_graph(move, theirs):
    assert import_threads(move.location, move.saver, app=theirs).refused == {}
    with pytest.raises(TypeError, match="compiled graph"):
        import_threads(move.location, move.saver, app=object())


@only_sqlite
def test_the_web_page_reads_imported_history(move, theirs):
    move.bring()
    with serving(move.saver) as site:
        pages = [site.get(name, place="t") for name in ("log", "line", "checkpoint")]
        pages += [site.get("blame", place="t", path="log"), site.get("compare", a="t@-1", b="t")]
        pages.append(site.send("GET", "/thread?id=t"))
    assert {page.status for page in pages} == {200}
    assert theirs.get_state(CONFIG).interrupts[0].id.encode() in pages[2].body
