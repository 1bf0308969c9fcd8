"""The calls that a release recorded still match, by the rule that it made their keys with."""

import shutil
import sys
from pathlib import Path

import pytest

from forkpoint.timeline import Timeline
from released import recorded_app
from support.fake_openai import FakeOpenAI

KEPT = Path(__file__).with_name("c8d102f") / "recorded.sqlite"


@pytest.mark.parametrize("case", recorded_app.CASES)
def test_a_replay_makes_no_call(case, tmp_path):
    recorded_app.ran.clear()
    is_same_bytecode = sys.version_info[:2] == (3, 11)
    with FakeOpenAI(recorded_app.script) as server:
        app = recorded_app.agent(case, server.url)
        with Timeline(str(shutil.copy(KEPT, tmp_path)), app=app) as timeline:
            tools = "offline" if is_same_bytecode else "recorded"
            replay = timeline.replay(f"{case}@0", models="offline", tools=tools)
    assert (replay.values["messages"][-1].text, server.count) == ("All done.", 0)
    assert (replay.calls_reused, len(recorded_app.ran)) == ((5, 0) if is_same_bytecode else (2, 3))
