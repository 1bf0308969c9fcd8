"""What a newcomer gets wrong is answered with the cause and the way out."""

import pytest
from cli_rig import Shell

HI = ("--input", '{"text": "hi"}')

BROKEN = """
import sys
from pydantic import BaseModel
from app import START, StateGraph, chain, first

class Order(BaseModel):
    price: float = 0

def quote(state):
    return {"price": "cheap"}

def leave(state):
    sys.exit(0)

invalid = StateGraph(Order).add_sequence([quote, first]).add_edge(START, "quote")
leaving = chain(leave)
"""


@pytest.fixture
def shell(tmp_path):
    (tmp_path / "broken.py").write_text(BROKEN)
    return Shell(tmp_path)


def test_a_node_that_exits_does_not_pass_for_success(shell):
    error = shell.error("run", "broken:leaving", "--thread", "t", *HI)
    assert "The run stopped: SystemExit: 0 (at broken.py:" in error


def test_a_failure_in_a_subgraph_offers_the_state_in_there(shell):
    show = shell.offered(shell("run", "app:nested", "--thread", "t", *HI, code=1))[0]
    assert shell.json(*show)["error"]["node"] == "fragile"


def test_a_state_that_its_class_refuses_leads_to_the_writer(shell):
    done = shell("run", "broken:invalid", "--thread", "t", "--input", "{}", code=1)
    assert "main.py" not in done.stderr
    assert "quote" in shell(*shell.offered(done)[1]).stdout
