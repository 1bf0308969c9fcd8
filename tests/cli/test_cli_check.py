"""`forkpoint check`, on projects as people write and save them."""

import json

import pytest

from support.shell import Shell

OWN_GRAPH = """\
# Größe
from langgraph.graph import (
    START,
    StateGraph as Builder,
)
raise SystemExit("The project was run.")
graph = Builder(dict).add_edge(START, "a").compile()
"""
OFFERED = ["langgraph.graph.START", "langgraph.graph.StateGraph"]


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path)


@pytest.fixture
def check(shell):
    def run(files):
        for name, content in files.items():
            path = shell.folder / "project" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return shell.json("check", "project")

    return run


def names(findings):
    return [finding["name"] for finding in findings]


def notebook(*cells):
    cells = [{"cell_type": "code", "source": cell.splitlines(keepends=True)} for cell in cells]
    prose = {"cell_type": "markdown", "source": "import deepagents"}
    return json.dumps({"nbformat": 4, "cells": [prose, *cells]})


def test_a_project_with_its_own_graphs_changes_its_imports(check, shell):
    report = check({"agent.py": OWN_GRAPH, "langgraph.json": "{}"})
    assert (report["way_in"], names(report["offered"])) == ("import", OFFERED)
    assert report["offered"][1]["places"] == ["project/agent.py:4"]
    shown = shell("check", "project").stdout
    assert "langgraph.graph: START, StateGraph" in shown
    assert "Change the imports" in shown
    assert "project/langgraph.json" in shown
    assert shell.json("check", "project/agent.py")["offered"] == report["offered"]


@pytest.mark.parametrize(
    ("code", "library"),
    [
        ("from langchain.agents import create_agent", "langchain.agents"),
        ("import langchain.agents as a\na.create_agent", "langchain.agents"),
        ("from langchain import agents\nagents.middleware", "langchain.agents"),
        ("from langchain.agents import *\ncreate_agent()", "langchain.agents"),
        ("def f():\n    import deepagents.backends", "deepagents"),
        ("from langgraph_swarm import create_swarm", "langgraph-swarm"),
        ("import importlib\nimportlib.import_module('langmem')", "langmem"),
        ("from langchain.agents import AgentExecutor", None),
        ("from langchain.tools import tool\nimport langchain_openai, langgraph_sdk", None),
        ("# import deepagents\ntext = 'import deepagents'", None),
    ],
)
def test_a_library_ties_a_project_to_langgraph(check, code, library):
    report = check({"agent.py": OWN_GRAPH, "deepagents/other.py": code})
    assert names(report["libraries"]) == ([library] if library else [])
    assert report["way_in"] == ("attach" if library else "import")


def installed(name, requires):
    folder = f"env/lib/python3.12/site-packages/{name}-1.dist-info"
    return {
        f"{folder}/METADATA": f"Name: {name}\nVersion: 1\nRequires-Dist: {requires}\n",
        f"{folder}/RECORD": f"{name}_code/__init__.py,,\n",
        f"env/lib/python3.12/site-packages/{name}_code/__init__.py": "import langgraph.stream",
    }


def test_a_virtual_environment_is_not_source_but_says_what_needs_langgraph(check, shell):
    files = {"env/pyvenv.cfg": "", "env/bin/tool.py": "import langmem", "own_code/__init__.py": ""}
    needs = {"direct": "LangGraph>=1", "second": "direct", "idle": "langgraph", "own": "langgraph"}
    needs |= {"optional": "langgraph; extra == 'x'", "chains": "langchain"}
    for name, requires in needs.items():
        files |= installed(name, requires)
    code = "import second_code, optional_code, chains_code, own_code"
    report = check({**files, "agent.py": code, ".ipynb_checkpoints/a.py": "import langmem"})
    assert (report["files"], names(report["libraries"]), report["lacking"]) == (2, ["second"], [])
    assert {"direct", "idle"} <= set(report["installed"])
    assert 'attach(graph, "app.db")' in shell("check", "project").stdout


LACKING = {
    "import langgraph.pregel as p\np.NodeBuilder().do(1)": "langgraph.pregel.NodeBuilder",
    "import langgraph\nalias = langgraph.types\nalias.TracePolicy": "langgraph.types.TracePolicy",
    "from langgraph.types import *\nomit_payload(interrupt)": "langgraph.types.omit_payload",
    "from langgraph.pregel import Pregel as P\nP(nodes={})": "Pregel()",
    "from .agent import graph as g\ng.with_config().stream_events()": (
        "CompiledStateGraph.stream_events"
    ),
    "import agent\nagent.graph.checkpointer.put_writes()": "BaseCheckpointSaver.put_writes",
    "from agent import *\nBuilder(dict).compile(transformers=[1])": (
        "StateGraph.compile(transformers=)"
    ),
    "def f(b):\n    b.add_node('a', trace_policy=f)": "StateGraph.add_node(trace_policy=)",
    "from agent import graph\ngraph.astream_events(1, version='v3')": (
        'CompiledStateGraph.astream_events(version="v3")'
    ),
    "from langgraph.func import entrypoint\n@entrypoint()\ndef f(x): ...\nf.stream_events": (
        "CompiledStateGraph.stream_events"
    ),
    """
from langgraph.checkpoint.sqlite import SqliteSaver
with SqliteSaver.from_conn_string("a") as saver:
    saver.conn.execute("DELETE FROM checkpoints")
""": "BaseCheckpointSaver.conn",
    """
from langgraph.checkpoint import memory
memory.InMemorySaver(serde=settings.serde)
""": "InMemorySaver(serde=)",
    """
from langgraph.checkpoint.base import BaseCheckpointSaver as Base
class Own(Base[str]):
    def put(self): ...
""": "A subclass of BaseCheckpointSaver with put()",
    """
from agent import Builder
class Agent:
    async def run(self):
        self.graph.stream_events()
    def __init__(self):
        self.graph = self.build()
    def build(self):
        return Builder(dict).compile()
""": "CompiledStateGraph.stream_events",
    """
from langgraph.graph.state import CompiledStateGraph
def f(graph: CompiledStateGraph | None):
    return graph.trigger_to_nodes
""": "CompiledStateGraph.trigger_to_nodes",
    "from agent import graph, Builder\nBuilder(dict).compile(transformers=None)": None,
    "from agent import graph\ndef f(graph):\n    graph.stream_events()\ngraph.mine = 1": None,
    "from langgraph import constants, types\nconstants.Send, types.Command.PARENT": None,
    "import queue\nqueue.Queue().put(1)\nopen('langgraph.json', serde=1)": None,
}


@pytest.mark.parametrize("code", LACKING, ids=range(len(LACKING)))
def test_what_we_lack_is_found_behind_aliases(check, code):
    report = check({"agent.py": OWN_GRAPH, "a_user.py": code})
    assert names(report["lacking"]) == ([LACKING[code]] if LACKING[code] else [])
    assert all(finding["way_round"] for finding in report["lacking"])


def test_a_small_edit_keeps_the_changed_import_and_the_engine_s_insides_do_not(check, shell):
    assert check({"a.py": "from langgraph.types import TracePolicy"})["way_in"] == "import"
    assert "Also make the 1 edit above" in shell("check", "project").stdout
    assert check({"b.py": "from langgraph._internal import _config"})["way_in"] == "attach"


@pytest.mark.parametrize(
    "files",
    [
        {"a.py": OWN_GRAPH.encode("utf-8-sig")},
        {"A.PY": OWN_GRAPH.replace("\n", "\r\n")},
        {"a.py": OWN_GRAPH.replace("\n", "\r")},
        {"a.py": (OWN_GRAPH + "size = 'Größe'").encode("cp1252")},
        {"a.py": ("# coding: latin-1\n" + OWN_GRAPH).encode("latin-1")},
        {"a.py": "!pip install langgraph\n" + OWN_GRAPH, "._a.py": b"\0\5"},
        {"a.ipynb": notebook(OWN_GRAPH).encode("utf-16")},
        {"a.ipynb": notebook("%%capture --no-stderr\n%pip install -U \\\n  langgraph", OWN_GRAPH)},
        {"a.ipynb": notebook("%%bash\nimport deepagents", "%%time\n" + OWN_GRAPH, "graph?")},
        {"a.ipynb": notebook("if 1:\n    !ls\nfiles = !ls\nawait f()\n" + OWN_GRAPH, "  x = 1")},
    ],
)
def test_files_as_people_save_them(check, files):
    report = check(files)
    assert (report["way_in"], names(report["offered"]), report["problems"]) == (
        "import",
        OFFERED,
        [],
    )


def test_a_notebook_s_cells_share_their_names(check):
    report = check({"a.ipynb": notebook(OWN_GRAPH, "%time 1\ngraph.stream_events()")})
    assert report["lacking"][0]["places"] == ["project/a.ipynb:cell 3:2"]


def test_what_cannot_be_read_is_said(check, shell):
    files = {"a.py": OWN_GRAPH + "def broken(:\n", "b.ipynb": "<<<<<<< HEAD", "c.ipynb": "[]"}
    files |= {"d.py": OWN_GRAPH.encode("utf-16"), "e.py": "x = " + "+".join(["1"] * 700)}
    report = check(files)
    assert report["offered"][1]["places"] == ["project/a.py:4"]
    causes = ["line 8", "not valid JSON", "no list of cells", "UTF-16", "too deeply"]
    assert all(c in found["problem"] for c, found in zip(causes, report["problems"], strict=True))
    assert shell("check", "project").stderr.count("Warning: ") == 5
    assert "UTF-16" in shell.error("check", "project/d.py")


def test_nothing_to_check(check, shell):
    assert "no folder or file" in shell.error("check", "missing")
    (shell.folder / "empty").mkdir()
    assert "no Python file" in shell.error("check", "empty")
    assert check({"a.py": "import networkx\ng.add_node(1, cache=2)"})["way_in"] is None
    assert "Nothing that was read imports" in shell("check", "project").stdout
