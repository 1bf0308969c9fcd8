"""The example for LangGraph's server, used as its langgraph.json says."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
from langgraph.types import Command

from support.graphs import CONFIG
from support.shell import Shell

EXAMPLE = Path(__file__).parents[2] / "examples/langgraph_server"


def test_its_failure_is_found_and_forked(tmp_path, monkeypatch):
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("FORKPOINT_DB", str(tmp_path / "forkpoint.db"))
    settings = json.loads((EXAMPLE / "langgraph.json").read_text())

    def load(path):
        file, name = path.split(":")
        return runpy.run_path(str(tmp_path / file))[name]

    with load(settings["checkpointer"]["path"])() as saver:
        graph = load(settings["graphs"]["refunds"]).copy({"checkpointer": saver})
        graph.invoke({"amount": "1,200"}, CONFIG)
        with pytest.raises(ValueError, match="1,200"):
            graph.invoke(Command(resume=True), CONFIG)
    shell = Shell(tmp_path)
    assert shell.thread_ids("--status", "failed") == ["t"]
    fixed = shell.json("fork", "t", "--set", 'amount="1200"', "--app", "langgraph.json")
    assert fixed["values"]["paid"] == 1200
