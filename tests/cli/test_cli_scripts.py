"""A thread made by `python agent.py` is debugged with that file imported as a module."""

import subprocess
import sys

import pytest

from support.shell import Shell

AGENT = r"""
from dataclasses import dataclass
from typing import TypedDict

from forkpoint.checkpoint.sqlite import SqliteSaver
from forkpoint.func import task
from forkpoint.graph import START, StateGraph

@dataclass
class Trip:
    city: str

class State(TypedDict, total=False):
    trip: Trip
    price: int

@task
def paid(trip):
    with open("calls", "a") as calls:
        calls.write("paid\n")
    return 12

def plan(state):
    return {"trip": Trip("Paris")}

def quote(state):
    return {"price": paid(state["trip"]).result()}

builder = StateGraph(State).add_sequence([plan, quote]).add_edge(START, "plan")
graph = builder.compile(SqliteSaver.from_conn_string("forkpoint.db"))

if __name__ == "__main__":
    graph.invoke({}, {"configurable": {"thread_id": "t"}})
"""


@pytest.mark.parametrize("file", ["agent.py", "plain/agent.py", "package/agent.py"])
@pytest.mark.slow
def test_a_scripts_objects_are_the_same_when_it_is_imported(tmp_path, file):
    script = tmp_path / file
    script.parent.mkdir(exist_ok=True)
    script.write_text(AGENT)
    if file.startswith("package"):
        script.with_name("__init__.py").touch()
    subprocess.run([sys.executable, file], cwd=tmp_path, check=True)

    shell = Shell(tmp_path)
    shell("replay", "t@0", "--recorded", "--app", f"{file}:graph")

    assert (tmp_path / "calls").read_text() == "paid\n"
    assert shell.json("diff", "t", "t@replay-1")["changes"] == []
