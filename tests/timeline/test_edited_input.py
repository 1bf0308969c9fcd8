"""A fork's edit at a checkpoint whose input is still pending."""

import operator
from typing import Annotated, TypedDict

import pytest
from langgraph import graph as theirs
from langgraph.types import Overwrite as TheirOverwrite

from forkpoint import graph as ours
from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.langgraph import attach
from forkpoint.timeline import Timeline
from forkpoint.types import Overwrite
from support.graphs import CONFIG


class State(TypedDict, total=False):
    amount: int
    note: str
    log: Annotated[list, operator.add]


@pytest.fixture(params=[ours, theirs], ids=["ours", "langgraph"])
def engine(request):
    return request.param


@pytest.fixture
def timeline(engine):
    builder, saver = engine.StateGraph(State), MemorySaver()
    builder.add_node("pay", lambda state: {"log": [state["amount"]]}).add_edge(ours.START, "pay")
    graph = builder.compile(saver) if engine is ours else attach(builder.compile(), saver)
    graph.invoke({"amount": 40, "log": ["in"]}, CONFIG)
    return Timeline(saver, graph)


def test_an_edit_that_the_input_would_overwrite_is_refused_with_the_step_to_fork(timeline):
    instead = timeline.show("t@0").place
    with pytest.raises(ValueError, match=f"sets 'amount'.*Fork step 0 instead.*{instead}"):
        timeline.fork("t@-1", set={"amount": 5})
    assert len(timeline.branches("t")) == 1
    assert timeline.fork(instead, set={"amount": 5}).values["log"] == ["in", 5]


def test_an_edit_that_survives_the_input_is_made(timeline):
    result = timeline.fork("t@-1", set={"log": ["edit"], "note": "kept"})
    assert result.values == {"amount": 40, "note": "kept", "log": ["edit", "in", 40]}


def test_an_input_that_bypasses_the_reducer_overwrites_too(timeline, engine):
    overwrite = Overwrite if engine is ours else TheirOverwrite
    timeline.app.invoke({"log": overwrite(["new"])}, CONFIG)
    with pytest.raises(ValueError, match=r"sets 'log'.*Fork step 3"):
        timeline.fork("t@2", set={"log": []})


def test_without_the_app_the_next_step_shows_whether_there_is_a_reducer(timeline):
    timeline.app.invoke({"amount": 7, "log": ["again"]}, CONFIG)
    bare = Timeline(timeline.saver)
    bare.fork("t@2", "merged", set={"log": []}, run=False)
    assert timeline.resume("t@merged").values["log"] == ["again", 7]
    with pytest.raises(ValueError, match="If 'amount' has a reducer, give the app"):
        bare.fork("t@2", set={"amount": 5}, run=False)
