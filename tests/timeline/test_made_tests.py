"""A generated test fails while the bug is there, passes once it is fixed, and stays offline."""

import subprocess
import sys

import pytest

from forkpoint.checkpoint.sqlite import SqliteSaver
from forkpoint.timeline import Timeline

pytestmark = pytest.mark.slow

APP = """
from pathlib import Path
from typing import TypedDict

from langchain_core.language_models import FakeListChatModel

from forkpoint.func import task
from forkpoint.graph import START, StateGraph


class State(TypedDict):
    text: str
    total: float


class Model(FakeListChatModel):
    def _call(self, *args, **kwargs):
        with Path("live").open("a") as file:
            file.write("model ")
        return "1,5"


model = Model(responses=[])


@task
def parse(text):
    return float(text)


def read(state):
    return {"text": model.invoke("amount?").text}


def add_up(state):
    total = parse(state["text"]).result()
    return {"total": total, "text": model.invoke(f"{total}").text}


def pay(state):
    Path("paid").touch()


def is_wrong(state):
    return state["total"] != 1.5


graph = StateGraph(State).add_sequence([read, add_up, pay]).add_edge(START, "read")
"""
FIX = "float(text.replace(',', '.'))"


def python(folder, *arguments, given=""):
    command = [sys.executable, "-B", *arguments]
    return subprocess.run(
        command, cwd=folder, input=given, capture_output=True, text=True, check=False
    )


def record(folder, source):
    (folder / "agent.py").write_text(source)
    python(folder, "-m", "forkpoint", "run", "agent.py:graph", "--thread", "t", "--input", "{}")
    (folder / "live").unlink()
    return Timeline(SqliteSaver.from_conn_string(folder / "forkpoint.db"))


def run_test(folder):
    return python(folder, "-m", "pytest", "-q", "-p", "no:langsmith_plugin", "tests")


def test_the_test_of_a_failure_passes_once_the_code_is_fixed(tmp_path, engine):
    timeline = record(tmp_path, engine.source(APP))
    app = f"{tmp_path / 'agent.py'}:graph"
    timeline.make_test("t@read", tmp_path / "tests/test_total.py", app)
    failing = run_test(tmp_path)
    assert failing.returncode == 1
    assert "could not convert string to float" in failing.stdout
    (tmp_path / "agent.py").write_text(engine.source(APP).replace("float(text)", FIX))
    assert "1 passed" in run_test(tmp_path).stdout
    assert not (tmp_path / "live").exists()
    assert not (tmp_path / "paid").exists()
    with pytest.raises(FileExistsError):
        timeline.make_test("t@read", tmp_path / "tests/test_total.py", app)


def test_the_test_of_a_wrong_value_uses_the_predicate(tmp_path, engine):
    quiet = engine.source(APP).replace('model.invoke(f"{total}")', 'model.invoke("done")')
    timeline = record(tmp_path, quiet.replace("float(text)", "float(text[0])"))
    file = tmp_path / "agent.py"
    settings = {"bad": f"{file}:is_wrong", "live": ["parse"]}  # The fix changes that task.
    timeline.make_test("t@1", tmp_path / "tests/test_x.py", f"{file}:graph", **settings)
    assert "1 failed" in run_test(tmp_path).stdout
    file.write_text(quiet.replace("float(text)", FIX))
    assert "1 passed" in run_test(tmp_path).stdout
    assert not (tmp_path / "live").exists()


@pytest.mark.parametrize(
    ("arguments", "stop"),
    [("'t'", "parse()"), ("'t@0'", "read()"), ("'t@0', until='add_up'", "add_up()")],
)
def test_pdb_stops_at_the_node_or_at_its_exception(tmp_path, engine, arguments, stop):
    record(tmp_path, engine.source(APP))
    code = (
        "from agent import graph; from forkpoint.timeline import Timeline; "
        f"print(Timeline('forkpoint.db', graph).replay({arguments}, pdb=True).status)"
    )
    output = python(tmp_path, "-c", code, given="c\nc\n").stdout
    assert output.splitlines()[0].endswith(stop)
    assert output.endswith("failed\n")
