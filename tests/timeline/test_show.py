import json
import subprocess
import sys
from datetime import date
from decimal import Decimal

import pytest
from langchain_core.messages import HumanMessage
from pydantic import SecretStr

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.checkpoint.sqlite import SqliteSaver
from forkpoint.codec import Placeholder
from forkpoint.errors import UnknownPlaceError
from forkpoint.graph import START, StateGraph
from forkpoint.timeline.inspector import Inspector
from forkpoint.timeline.json_data import to_json
from forkpoint.timeline.results import Part
from forkpoint.types import Command, Send, interrupt
from support.histories import Item, State, chain, fails, history_of, on, run_to_failure

pytestmark = pytest.mark.usefixtures("engine")


def test_a_failure_shows_its_state_and_traceback(saver):
    graph = chain(saver, a={"value": [Item("tea", 3), (1, 2)]}, lookup=fails)
    run_to_failure(graph, {"n": 0})
    view = Inspector(saver).show("t")
    item, pair = view.state["value"]
    assert (type(item), item.data, pair) == (Placeholder, {"name": "tea", "price": 3}, (1, 2))
    assert (view.next, view.error.node) == (("lookup",), "lookup")
    assert 'raise KeyError("no such customer")' in view.error.traceback
    assert Inspector(saver).show("t@-1").tasks[0].argument == {"n": 0}


def test_sends_show_their_arguments_results_and_questions(saver):
    graph = StateGraph(State).add_node("work", lambda x: {"log": [x or interrupt({"ask": x})]})
    graph.add_conditional_edges(START, lambda state: [Send("work", 5), Send("work", 0)])
    graph = graph.compile(checkpointer=saver)
    (asked,) = graph.invoke({"n": 0}, on(metadata={"user": "ann"}))["__interrupt__"]
    view = Inspector(saver).show("t")
    tasks = [(task.sent, task.argument, task.status, task.result) for task in view.tasks]
    assert tasks == [(True, 5, "done", {"log": [5]}), (True, 0, "paused", None)]
    assert [task.id for task in view.tasks] == [task.id for task in graph.get_state(on()).tasks]
    assert [(q.id, q.node, q.value) for q in view.questions] == [(asked.id, "work", {"ask": 0})]
    assert view.metadata == {"user": "ann"}
    graph.invoke(Command(resume="yes"), on())
    after = Inspector(saver).show(view.place)
    assert (after.questions, [q.answer for q in after.answered]) == ((), ["yes"])


def test_a_subgraph_shows_where_it_stands():
    saver = MemorySaver()
    graph = chain(saver, inner=chain(x={"n": 1}, y=lambda state: {"value": interrupt("ok?")}))
    graph.invoke({"n": 0}, on())
    inspector = Inspector(saver)
    outer = inspector.show("t")
    (call,) = outer.subgraphs
    inner = inspector.show(call.place)
    assert (call.next, inner.state["n"], inner.enclosing) == (("y",), 1, (outer.place,))
    assert [q.id for q in inner.questions] == [q.id for q in outer.questions]
    graph.invoke(Command(resume="yes"), on())
    assert [q.answer for q in inspector.show(call.place).answered] == ["yes"]


def test_reading_loads_neither_the_application_nor_langchain(tmp_path):
    with SqliteSaver(tmp_path / "t.db") as saver:
        graph = chain(saver, a={"value": Item("tea", 3), "messages": [HumanMessage("hi")]})
        graph.invoke({"n": 0}, on())
    program = """
import sys
from forkpoint.timeline.inspector import Inspector
from forkpoint.timeline import to_json
i = Inspector("t.db")
to_json([i.log("t"), i.diff("t@0", "t"), i.blame("t", "messages"), i.export("t", "t.fp", "n")])
i.import_file("t.fp", "u")
print(to_json(i.show("u").state)["messages"][0]["$type"])
print({"support.histories", "langchain_core", "pydantic"} & set(sys.modules))
"""
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert done.stdout.split() == ["HumanMessage", "set()"]


def test_large_values_fold_and_open_a_page_at_a_time():
    rows = [{"id": number, "text": f"{number:>50}"} for number in range(1000)]
    inspector = history_of([None, {"rows": rows, "text": "ab" * 30_000}])
    view = inspector.show("t", fold=True)
    assert (view.state["n"], type(view.state["value"])) == (1, Part)
    assert len(json.dumps(to_json([view, inspector.diff("t@0", "t", fold=True)]))) < 3000
    page = inspector.browse("t", "value.rows", 998)
    assert (page.size, [child.value for child in page.children]) == (1000, rows[998:])
    assert page.children[0].path == "value.rows[998]"
    assert len(inspector.browse("t", "value.rows").children) == 100
    assert inspector.browse("t", "value.rows[-1].id").value == 999
    text = inspector.browse("t", "value.text", -3, 2)
    assert (text.value, text.offset, text.folded) == ("ba", 59_997, True)
    result = inspector.show("t@0", fold=True).tasks[0].result
    opened = inspector.browse("t@0", result.path, section=result.section)
    assert [child.key for child in opened.children] == ["value", "n"]


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("valeu", "Did you mean 'value'"),
        ("value.rows[2]", r"value.rows at t@\w+ has 2 items"),
        ("n.x", "is of type int"),
    ],
)
def test_a_missing_path_says_what_is_there(path, message):
    with pytest.raises(UnknownPlaceError, match=message):
        history_of([None, {"rows": [1, 2]}]).browse("t", path)


def test_every_value_becomes_json_and_has_a_preview():
    pairs = [
        (Item("tea", 3), {"$type": "Item", "name": "tea", "price": 3}),
        ({2, 1}, [1, 2]),
        (b"\xff", "/w=="),
        (float("nan"), "nan"),
        (Decimal("1.5"), "1.5"),
        (date(2026, 1, 2), "2026-01-02"),
        ({1: "a", "1": "b"}, [[1, "a"], ["1", "b"]]),
        (1 << 20_000, hex(1 << 20_000)),
        (SecretStr("hunter2"), {"$type": "pydantic.SecretStr", "value": "**********"}),
    ]
    inspector = history_of([None, [value for value, _ in pairs]])
    assert to_json(inspector.show("t").state["value"]) == [plain for _, plain in pairs]
    page = inspector.browse("t", "value")
    assert page.children[0].preview == "Item(name='tea', price=3)"
    assert "hunter2" not in json.dumps(to_json(page), allow_nan=False)
