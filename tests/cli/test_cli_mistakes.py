"""What a newcomer gets wrong is answered with the cause and the way out."""

import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from support.shell import Shell

HI = ("--input", '{"text": "hi"}')

BROKEN = """
import sys
from pydantic import BaseModel
from app import START, StateGraph, chain, first

class Order(BaseModel):
    price: float = 0

def quote(state):
    return {"price": "cheap"}

def leave(state):
    sys.exit(0)

invalid = StateGraph(Order).add_sequence([quote, first]).add_edge(START, "quote")
leaving = chain(leave)
"""


@pytest.fixture
def shell(tmp_path):
    (tmp_path / "broken.py").write_text(BROKEN)
    return Shell(tmp_path)


def test_a_node_that_exits_does_not_pass_for_success(shell):
    error = shell.error("run", "broken:leaving", "--thread", "t", *HI)
    assert "The run stopped: SystemExit: 0 (at broken.py:" in error


def test_a_failure_in_a_subgraph_offers_the_state_in_there(shell):
    show = shell.offered(shell("run", "app:nested", "--thread", "t", *HI, code=1))[0]
    assert shell.json(*show)["error"]["node"] == "fragile"


def test_a_state_that_its_class_refuses_leads_to_the_writer(shell):
    done = shell("run", "broken:invalid", "--thread", "t", "--input", "{}", code=1)
    assert "main.py" not in done.stderr
    assert "quote" in shell(*shell.offered(done)[1]).stdout


@pytest.fixture
def done(shell):
    shell("run", "app:graph", "--thread", "t", *HI)
    return shell


@pytest.mark.parametrize("target", ["script:graph", "script.py:graph"])
@pytest.mark.parametrize("code", ["print(graph.invoke({}))", "for _ in graph.stream({}): pass"])
def test_a_script_that_runs_its_graph_is_not_imported(shell, target, code):
    script = shell.folder / "script.py"
    script.write_text(f"from app import graph\nopen('imported', 'w').close()\n{code}")
    assert "would run graph, at line 3" in shell.error("run", target, "--thread", "t", *HI)
    assert not (shell.folder / "imported").exists()
    for guard in ('if __name__ == "__main__":', "def main():"):
        script.write_text(f"from app import graph\n{guard}\n    {code}")
        shell("run", target, "--thread", "t", *HI)


@pytest.mark.parametrize(
    ("target", "advice"),
    [
        ("app.py", "as in app.py:graph, not"),
        ("app", "as in app:graph, not"),
        ("app:chain", "does not compile"),
        ("sibling:graph", "made in a function"),
        ("elsewhere.py:graph", "The current folder is"),
    ],
)
def test_a_graph_that_is_named_wrongly(shell, target, advice):
    assert advice in shell.error("run", target, "--thread", "t", *HI)


def test_a_database_with_another_name_or_in_another_folder(shell):
    assert "MemorySaver" in shell.error("threads")
    assert "is a folder" in shell.error("threads", "--db", ".")
    (shell.folder / "checkpoints.sqlite").touch()
    assert "Found checkpoints.sqlite." in shell.error("threads")
    (shell.folder / "forkpoint.db").touch()
    shell.folder /= "inner"
    shell.folder.mkdir()
    assert "Found ../forkpoint.db." in shell.error("threads")


def test_a_database_of_langgraphs_does_not_pass_for_empty(shell):
    columns = "thread_id, checkpoint_ns, checkpoint_id, parent_checkpoint_id, type, checkpoint"
    with closing(sqlite3.connect(shell.folder / "old.db")) as db:
        db.execute(f"CREATE TABLE checkpoints ({columns}, metadata)")
        db.execute("CREATE TABLE writes (task_id)")
    offered = shell.offered(shell("threads", "--db", "old.db"))
    assert offered == [["import", "old.db", "--db", "old.db"]]


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("show other", "in forkpoint.db. List them with: forkpoint threads"),
        ("show t 1", "write t@1"),
        ("diff t main", "write t@main"),
        ("diff t@0 1", "write t@1"),
        ("replay t --app app:graph", "as in t@0"),
    ],
)
def test_a_place_that_is_named_wrongly(done, command, advice):
    assert advice in done.error(*command.split())
    assert "replay" not in done("log", "t").stdout


def test_a_fork_at_the_end_says_that_no_node_saw_the_edit(done):
    assert "fork t@NODE" in done("fork", "t", "--set", "log=[]", "--app", "app:graph").stderr


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("list", "Did you mean 'threads'?"),
        ("history t", "Did you mean 'log'?"),
        ("--db x threads", "Options go after the command."),
        ("run --app app:graph", "run agent.py:graph"),
        ("show t --app app:graph", "needs only the database"),
        ("show --thread t", "show THREAD"),
    ],
)
def test_words_in_the_wrong_place(shell, command, advice):
    assert advice in shell.error(*command.split(), code=2)


@pytest.mark.parametrize("command", ["-h", "help", "show -h", "help show"])
def test_other_ways_to_ask_for_help(shell, command):
    assert ("forkpoint show" in shell(*command.split()).stdout) == ("show" in command)


@pytest.mark.parametrize(
    ("command", "extra"),
    [("ui", "ui"), ("worker app:graph", "workers"), ("import postgresql:///old", "langgraph")],
)
def test_a_missing_extra_is_installed_for_this_python(shell, monkeypatch, command, extra):
    for module in ("fastapi", "psycopg"):
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setattr(sys, "executable", str(shell.folder / ".venv/bin/python"))
    shell.env["PATH"] = str(shell.folder / "bin")
    assert shell.error(*command.split()).endswith(
        f"with: .venv/bin/python -m pip install 'forkpoint[{extra}]'"
    )


@pytest.mark.parametrize(
    ("program", "advice"),
    [(".venv/bin/pip", "with: pip install"), ("bin/uv", "with: uv pip install --python /")],
)
def test_an_active_environment_and_one_without_pip(shell, monkeypatch, program, advice):
    file = shell.folder / program
    file.parent.mkdir(parents=True)
    file.touch(0o755)
    for module in ("fastapi", "pip"):
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setattr(sys, "executable", str(shell.folder / ".venv/bin/python"))
    shell.env["PATH"] = str(file.parent)
    assert advice in shell.error("ui")


def test_a_made_test_says_how_to_get_pytest(done, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "pytest", None)
        made = done("make-test", "t@0", "-o", "test_t.py", "--app", "app:graph")
    assert " pytest && " in made.stdout
    assert made.stdout.endswith(" -m pytest test_t.py\n")


def test_a_test_runs_in_the_clone_with_no_plugin_of_pytests(shell):
    (shell.folder / "test_t.py").write_text("def test_t(): pass")
    settings = Path(__file__).parents[2] / "pyproject.toml"
    subprocess.run(
        [sys.executable, "-m", "pytest", "-c", settings, "--rootdir", ".", "test_t.py"],
        cwd=shell.folder,
        env={**shell.env, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        check=True,
    )
