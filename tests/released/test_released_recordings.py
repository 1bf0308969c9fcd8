"""The calls that a release recorded still match, by the rule that it made their keys with."""

import shutil
import sys
from pathlib import Path

import pytest

from forkpoint.timeline import Timeline
from released import listing_app, recorded_app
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


@pytest.mark.parametrize("tools", ["recorded", "live"])
def test_a_tools_list_of_strings_stays_a_list_in_a_replay(tools, tmp_path):
    kept = shutil.copy(KEPT.with_name("listing.sqlite"), tmp_path)
    with Timeline(str(kept), app=listing_app.agent()) as timeline:
        replay = timeline.replay("t@0", models="offline", tools=tools)
    assert [m.content for m in replay.values["messages"][2:]] == [["lamp", "desk"], "Two."]
    assert listing_app.agent().invoke({"messages": "?"})["messages"][2].text == '["lamp", "desk"]'
