"""Threads that a release paused give each call its own stored result when they resume."""

import shutil
from pathlib import Path

import pytest

from forkpoint.checkpoint.sqlite import SqliteSaver
from forkpoint.types import Command
from released import paused_app

KEPT = Path(__file__).with_name("c8d102f") / "paused.sqlite"
SWAPPED = pytest.mark.xfail(
    reason="Format 1's subgraph calls are matched by order, so the two results are swapped.",
    raises=AssertionError,
    strict=True,
)
CASES = [
    pytest.param(case, marks=[SWAPPED] if case == "subgraphs-out-of-order" else [])
    for case in paused_app.CASES
]


@pytest.mark.parametrize("case", CASES)
def test_the_resumed_run_returns_what_was_approved_and_repeats_no_call(case, tmp_path):
    paused_app.ran.clear()
    with SqliteSaver.from_conn_string(shutil.copy(KEPT, tmp_path)) as saver:
        quotes = paused_app.run(saver, case, Command(resume=True))
    assert quotes == {"alice": "quote for alice", "bob": "quote for bob"}
    assert paused_app.ran == []
