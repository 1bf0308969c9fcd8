"""The runs of one Timeline share an event loop."""

import asyncio
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import TypedDict

import pytest

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.graph import START, StateGraph
from forkpoint.timeline import Timeline

pytestmark = pytest.mark.usefixtures("engine")


class State(TypedDict, total=False):
    text: str


def timeline_of(node):
    return Timeline(MemorySaver(), StateGraph(State).add_node("n", node).add_edge(START, "n"))


def test_the_loop_stays_open_until_the_timeline_is_closed():
    seen = []

    async def node(state):
        seen.append((asyncio.get_running_loop(), threading.current_thread()))

    with timeline_of(node) as timeline:
        timeline.run("t", {})
        timeline.repeat("t@n", 2)
        loop = seen[0][0]
        assert seen == [(loop, threading.current_thread())] * 3
        assert not loop.is_closed()
    assert loop.is_closed()


def test_runs_from_several_threads_overlap_and_outlast_the_first():
    everyone = asyncio.Barrier(4)

    async def node(state):
        await everyone.wait()
        await asyncio.sleep(0.02 * int(state["text"]))

    with timeline_of(node) as timeline, ThreadPoolExecutor(4) as threads:
        results = threads.map(lambda name: timeline.run(name, {"text": name}), "0123")
        assert [result.status for result in results] == ["done"] * 4


def test_a_node_may_call_its_own_timeline():
    async def node(state):
        return {"text": timeline.run("inner", {}).status} if state.get("text") else None

    with timeline_of(node) as timeline:
        assert timeline.run("outer", {"text": "go"}).values == {"text": "done"}


def test_open_app_leaves_the_environment_as_it_was(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    file = tmp_path / "langgraph.json"
    file.write_text('{"graphs": {"a": "forkpoint.demo.agent:graph"}, "env": {"ONLY_INSIDE": "1"}}')
    with Timeline(MemorySaver()) as timeline:
        with timeline.open_app(str(file)) as graph:
            assert (timeline.app, os.environ["ONLY_INSIDE"]) == (graph, "1")
        assert timeline.app is None
        assert "ONLY_INSIDE" not in os.environ
