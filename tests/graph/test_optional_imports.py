import subprocess
import sys

OPTIONAL = {
    "aiosqlite", "langchain_core", "langgraph", "langsmith", "numpy", "procrastinate", "psycopg",
    "psycopg_pool", "pydantic", "pygraphviz", "rich", "typer",
}  # fmt: skip

# A fresh process also covers the paths that the engine takes only when LangChain is not loaded.
PROGRAM = """
import sys
from typing import TypedDict

from forkpoint.checkpoint.sqlite import SqliteSaver
from forkpoint.graph import START, StateGraph
from forkpoint.types import Command, interrupt

class State(TypedDict):
    item: int

builder = StateGraph(State).add_edge(START, "a")
builder.add_sequence([("a", lambda s: {"item": 1}), ("b", lambda s: {"item": interrupt("n")})])
config = {"configurable": {"thread_id": 1}}
with SqliteSaver.from_conn_string(sys.argv[1]) as saver:
    app = builder.compile(checkpointer=saver)
    assert [list(chunk) for chunk in app.stream({}, config)] == [["a"], ["__interrupt__"]]
    assert app.invoke(Command(resume=2), config) == {"item": 2}
    assert [s.values.get("item") for s in app.get_state_history(config)] == [2, 1, None, None]
print(*{name.partition(".")[0] for name in sys.modules})
"""


def test_a_plain_run_loads_no_optional_package(tmp_path):
    command = [sys.executable, "-c", PROGRAM, tmp_path / "threads.db"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    loaded = set(done.stdout.split())
    assert "forkpoint" in loaded
    assert loaded & OPTIONAL == set()


LANGCHAIN_COMES_LATER = """
import sys
from forkpoint.graph import StateGraph

graph = StateGraph(int).add_node("a", lambda n: n + 1).set_entry_point("a").compile()
assert not hasattr(graph, "colour") and isinstance(graph, graph.__class__)
assert "langchain_core" not in sys.modules
from langchain_core.runnables import Runnable, RunnableLambda

assert isinstance(graph, Runnable)
assert (RunnableLambda(abs) | graph | graph).invoke(-1) == 3
"""


def test_a_graph_is_a_runnable_though_langchain_is_imported_after_it_is_compiled():
    subprocess.run([sys.executable, "-c", LANGCHAIN_COMES_LATER], check=True)


def test_importing_the_builder_loads_neither_the_run_loop_nor_storage():
    code = "import sys, forkpoint.graph; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert {"forkpoint.engine.frame", "forkpoint.storage.saver"}.isdisjoint(loaded.stdout.split())
