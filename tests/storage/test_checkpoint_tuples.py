"""`get_tuple`, `get` and `list` show what LangGraph's own saver does."""

import asyncio
import operator
from dataclasses import dataclass
from typing import Annotated, TypedDict

import pytest

from differential.both import chain, thread
from differential.engines import OURS, REFERENCE
from differential.labels import Labels
from forkpoint.errors import UnknownCheckpointError


@dataclass
class Lamp:
    watts: int


class State(TypedDict, total=False):
    item: object
    log: Annotated[list, operator.add]


def filled(api, saver):
    def first(state):
        return {"item": Lamp(40), "log": ["first"]}

    def ask(state):
        return {"log": [api.interrupt("Ship?")]}

    inner = chain(api, State, ask)
    graph = chain(api, State, first, ("inner", inner), checkpointer=saver)
    graph.invoke({"log": ["a"]}, thread("paused", metadata={"user": "ann"}))
    chain(api, State, first, checkpointer=saver).invoke({"log": ["b"]}, thread("done"))
    return graph


def shown(found):
    """Without LangGraph's triggers, and the empty list that it has yet to write."""
    values = found.checkpoint["channel_values"].items()
    return Labels().plain([
        found.config, found.parent_config, found.metadata, sorted(found.checkpoint),
        {key: value for key, value in values if ":" not in key and value != []},
        [write for write in found.pending_writes if ":" not in write[1]],
    ])  # fmt: skip


def observed(api, saver):
    graph, paused = filled(api, saver), thread("paused")
    middle = list(graph.get_state_history(paused))[1].config
    root = {"configurable": {"thread_id": "paused", "checkpoint_ns": ""}}
    lists = [
        saver.list(paused), saver.list(root), saver.list(root, limit=1), saver.list(middle),
        saver.list(paused, before=middle), saver.list(thread("missing")),
        saver.list(root, filter={"source": "input", "user": "ann"}),
        saver.list(None, filter={"step": 1}, before=saver.get_tuple(thread("done")).config),
        saver.list(None), [saver.get_tuple(paused), saver.get_tuple(middle)],
    ]  # fmt: skip
    assert saver.get_tuple(thread("missing")) is saver.get(thread("missing")) is None
    assert saver.get(thread("done"))["channel_values"]["item"] == Lamp(40)

    def place(found):
        where = found.config["configurable"]
        return where["thread_id"], where["checkpoint_ns"]

    return [[shown(item) for item in sorted(found, key=place)] for found in lists]


def test_the_tuples_are_those_of_langgraph(saver):
    assert observed(OURS, saver) == observed(REFERENCE, REFERENCE.MemorySaver())


def test_the_async_forms_agree(saver):
    filled(OURS, saver)

    async def main():
        every = [found async for found in saver.alist(None, limit=50)]
        return every, await saver.aget_tuple(thread("done")), await saver.aget(thread("done"))

    every, head, checkpoint = asyncio.run(main())
    assert every == list(saver.list(None))
    assert (head, checkpoint) == (every[0], every[0].checkpoint)


def test_a_wrong_address_is_refused():
    saver = OURS.MemorySaver()
    filled(OURS, saver)
    with pytest.raises(ValueError, match="thread_id"):
        saver.get_tuple({"configurable": {}})
    with pytest.raises(TypeError, match="A config is a dict"):
        saver.get_tuple("done")
    with pytest.raises(UnknownCheckpointError):
        list(saver.list(thread("done"), before={"configurable": {"checkpoint_id": "none"}}))
