"""Which tools a test from `make_test` really runs, on both engines."""

import runpy

import pytest

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.errors import UnrecordedCallError
from forkpoint.timeline import Timeline

APP = '''
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from forkpoint.graph import START, MessagesState, StateGraph
from forkpoint.prebuilt import ToolNode

RAN, BROKEN = [], [True]

@tool
def look_up() -> str:
    """Find the order."""
    RAN.append("look_up")
    return "found"

@tool
def refund() -> str:
    """Pay."""
    RAN.append("refund")
    if BROKEN:
        raise OSError("declined")
    return "paid"

def pretend():
    return "pretended"

def calls(name):
    call = {"name": name, "args": {}, "id": name}
    return lambda state: {"messages": AIMessage("", tool_calls=[call])}

nodes = [("a", calls("look_up")), ("b", ToolNode([look_up])), ("c", calls("refund"))]
builder = StateGraph(MessagesState).add_sequence([*nodes, ("d", ToolNode([refund]))])
builder.add_edge(START, "a")
'''


def test_a_generated_test_names_what_it_really_runs(engine, tmp_path, monkeypatch):
    name = f"refunds_on_{engine}"
    monkeypatch.chdir(tmp_path), monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / f"{name}.py").write_text(engine.source(APP))
    app = __import__(name)
    timeline = Timeline(MemorySaver(), app=app.builder)
    assert timeline.run("t", {"messages": ["hi"]}).status == "failed"
    assert timeline.live_in_test("t@0") == ["refund"]
    real, _ = timeline.make_test("t@0", "test_real.py", f"{name}:builder")
    stubs = {"refund": f"{name}:pretend"}
    stubbed, _ = timeline.make_test("t@0", "test_stub.py", f"{name}:builder", stubs=stubs)
    assert "REALLY RUN" in real.read_text()
    assert "live=['refund']" in real.read_text()
    assert "REALLY RUN" not in stubbed.read_text()
    app.RAN.clear(), app.BROKEN.clear()
    runpy.run_path(str(stubbed))["test_stub"]()
    assert app.RAN == []
    runpy.run_path(str(real))["test_real"]()
    assert app.RAN == ["refund"]
    monkeypatch.setattr(app.look_up, "func", lambda: "changed")
    with pytest.raises(UnrecordedCallError, match="'look_up'"):
        runpy.run_path(str(real))["test_real"]()
