"""The saver in examples/ passes the shipped suite and runs graphs."""

import asyncio
import operator
import runpy
from pathlib import Path
from typing import Annotated, TypedDict

import pytest

from forkpoint.graph import START, StateGraph
from forkpoint.testing import StoreContract
from forkpoint.types import Command, interrupt

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "custom_saver.py"))


class TestFolderStore(StoreContract):
    @pytest.fixture
    def store(self, tmp_path):
        return EXAMPLE["FolderStore"](tmp_path)


class State(TypedDict):
    log: Annotated[list, operator.add]


def open_graph(folder):
    builder = StateGraph(State)
    builder.add_node("draft", lambda state: {"log": ["draft"]})
    builder.add_node("review", lambda state: {"log": [interrupt("send?")]})
    builder.add_edge(START, "draft").add_edge("draft", "review")
    return builder.compile(checkpointer=EXAMPLE["FolderSaver"](folder))


def test_it_pauses_resumes_forks_prunes_and_deletes(tmp_path, config):
    thread = config["configurable"]["thread_id"]
    open_graph(tmp_path).invoke({"log": []}, config)
    graph = open_graph(tmp_path)
    paused = graph.get_state(config).config
    assert asyncio.run(graph.ainvoke(Command(resume="yes"), config)) == {"log": ["draft", "yes"]}

    graph.invoke(None, graph.update_state(paused, {"log": ["edit"]}))
    assert graph.invoke(Command(resume="no"), config) == {"log": ["draft", "edit", "no"]}

    graph.checkpointer.prune([thread])
    assert [past.values["log"] for past in graph.get_state_history(config)] == [
        ["draft", "edit", "no"]
    ]
    graph.checkpointer.delete_thread(thread)
    assert list(tmp_path.iterdir()) == []


def test_it_lists_failed_threads_by_reason(tmp_path):
    saver = EXAMPLE["FolderSaver"](tmp_path)
    for error in KeyboardInterrupt, ValueError:

        def fail(state, error=error):
            raise error

        graph = StateGraph(State).add_node(fail).add_edge(START, "fail").compile(saver)
        with pytest.raises(error):
            graph.invoke({}, {"configurable": {"thread_id": error.__name__}})
    (cancelled,) = saver.list_threads(reason="cancelled", limit=1)
    assert cancelled.thread_id == "KeyboardInterrupt"
