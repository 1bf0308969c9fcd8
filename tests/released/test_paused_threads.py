"""Threads that a release paused give each call its own stored result when they resume."""

import shutil
from pathlib import Path

import pytest

from forkpoint.checkpoint.sqlite import SqliteSaver
from forkpoint.errors import AmbiguousCallError
from forkpoint.types import Command
from released import paused_app
from support.programs import on_the_same_python

KEPT = Path(__file__).with_name("c8d102f") / "paused.sqlite"


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=[on_the_same_python] * (case == "tasks-out-of-order"))
        for case in paused_app.CASES
    ],
)
def test_the_resumed_run_returns_what_was_approved_and_repeats_no_call(case, tmp_path):
    paused_app.ran.clear()
    with SqliteSaver.from_conn_string(shutil.copy(KEPT, tmp_path)) as saver:
        quotes = paused_app.run(saver, case, Command(resume=True))
    assert quotes == {"alice": "quote for alice", "bob": "quote for bob"}
    assert paused_app.ran == []


@pytest.mark.parametrize(
    "case", [pytest.param("tasks-out-of-order", marks=on_the_same_python), "subgraphs-together"]
)
def test_a_new_call_that_takes_a_stored_calls_place_stops_the_run(case, tmp_path, monkeypatch):
    _, call = paused_app.CASES[case]

    async def newcomer_first(call):
        await call("carol")
        return await paused_app.in_turn(call)

    monkeypatch.setitem(paused_app.CASES, case, (newcomer_first, call))
    with SqliteSaver.from_conn_string(shutil.copy(KEPT, tmp_path)) as saver:
        for given in (Command(resume=True), None):
            with pytest.raises(AmbiguousCallError, match="another order"):
                paused_app.run(saver, case, given)


def test_a_further_call_with_a_stored_calls_input_is_new(tmp_path, monkeypatch):
    async def alice_again(call):
        quotes = await paused_app.in_turn(call)
        await call("alice", undeclared=1)
        return quotes

    case = "subgraphs-together"
    paused_app.ran.clear()
    monkeypatch.setitem(paused_app.CASES, case, (alice_again, paused_app.by_subgraph))
    with SqliteSaver.from_conn_string(shutil.copy(KEPT, tmp_path)) as saver:
        assert paused_app.run(saver, case, Command(resume=True))["bob"] == "quote for bob"
    assert paused_app.ran == ["alice"]
