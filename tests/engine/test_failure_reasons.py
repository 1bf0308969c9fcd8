"""Telling a cancelled run from one that failed."""

import asyncio
import concurrent.futures

import pytest

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.errors import NodeCancelledError
from forkpoint.graph import START, StateGraph
from forkpoint.timeline import Timeline


class CancelledError(Exception):
    """An application's own, such as for an order."""


def run(saver, thread_id, node, method="invoke"):
    graph = StateGraph(dict).add_node("n", node).add_edge(START, "n").compile(saver)
    return getattr(graph, method)({}, {"configurable": {"thread_id": thread_id}})


def raising(error):
    def node(state):
        raise error

    return node


def test_threads_are_listed_and_filtered_by_reason():
    saver = MemorySaver()

    async def cancel():
        async def node(state):
            running.cancel("shutting down")
            await asyncio.Event().wait()

        running = asyncio.create_task(run(saver, "cancel", node, "ainvoke"))
        await asyncio.wait([running])

    asyncio.run(cancel())
    for name, error in ("ctrl-c", KeyboardInterrupt), ("bug", ValueError):
        with pytest.raises(error):
            run(saver, name, raising(error))
    run(saver, "fine", lambda state: {})
    reasons = {"fine": None, "bug": "error", "ctrl-c": "cancelled", "cancel": "cancelled"}
    for listed in saver.list_threads, Timeline(saver).threads:
        assert {info.thread_id: info.reason for info in listed()} == reasons
        assert [info.thread_id for info in listed(reason="cancelled", limit=1)] == ["ctrl-c"]
        assert [info.status for info in listed(reason="cancelled")] == ["failed", "failed"]
        assert list(listed(status="done", reason="error")) == []
        with pytest.raises(ValueError, match="no reason 'canceled'"):
            listed(reason="canceled")
    assert len(next(saver.list_threads())) == 5


@pytest.mark.parametrize("style", ["sync", "sync node in an async run", "async"])
@pytest.mark.parametrize(
    "error", [CancelledError, concurrent.futures.CancelledError, asyncio.CancelledError]
)
def test_a_nodes_own_cancelled_error_is_a_failure(style, error):
    saver = MemorySaver()

    async def async_node(state):
        raise error

    def start():
        if style == "sync":
            return run(saver, "t", raising(error))
        node = async_node if style == "async" else raising(error)
        return asyncio.run(run(saver, "t", node, "ainvoke"))

    with pytest.raises((error, NodeCancelledError)):
        start()
    assert [info.reason for info in saver.list_threads()] == ["error"]
