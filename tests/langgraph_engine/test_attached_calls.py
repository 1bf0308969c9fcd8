"""Under `attach`, a call is recorded however the node makes it, so an offline replay is offline."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.timeline import Timeline
from support.attached import chain
from support.durability import says
from support.graphs import CONFIG, thread


class Counting(BaseChatModel):
    count: int = 0

    @property
    def _llm_type(self):
        return "counting"

    def _generate(self, messages, stop=None, run_manager=None, **options):
        self.count += 1
        return ChatResult(generations=[ChatGeneration(message=AIMessage(f"reply {self.count}"))])


def in_a_thread(model, config):
    with ThreadPoolExecutor() as pool:
        return pool.submit(model.with_retry().invoke, "hi", config).result()


def after_a_subgraph(model, config):
    chain(None, inner=says("inner")).invoke({})
    return model.invoke("hi")


WAYS = {
    "own metadata": lambda model, _: model.with_retry().invoke("hi", {"metadata": {"a": 1}}),
    "own config": lambda model, _: model.with_retry().invoke(
        "hi", {"metadata": {"a": 1}, "callbacks": [], "configurable": {"b": 2}}
    ),
    "batch": lambda model, _: model.batch(["hi", "ho"], {"max_concurrency": 1})[0],
    "own loop": lambda model, _: asyncio.run(model.ainvoke("hi")),
    "own thread": in_a_thread,
    "after a subgraph": after_a_subgraph,
}


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_a_call_is_recorded_with_its_node(way, is_async):
    saver, model = MemorySaver(), Counting()
    graph = chain(saver, ask=lambda state, config: {"value": WAYS[way](model, config).content})
    asyncio.run(graph.ainvoke({}, CONFIG)) if is_async else graph.invoke({}, CONFIG)
    made = model.count
    with Timeline(saver, app=graph) as timeline:
        again = timeline.replay("t@0", offline=True)
    assert (again.values["value"], model.count) == ("reply 1", made)
    assert [(call.node, call.reused) for call in again.calls] == [("ask", True)] * made


def test_a_call_is_recorded_once_beside_the_callers_own_callbacks():
    saver, model = MemorySaver(), Counting()
    graph = chain(saver, ask=lambda state: {"value": model.invoke("hi").content})
    config = {"callbacks": [BaseCallbackHandler()]}
    graph.invoke({}, {**CONFIG, **config})
    with Timeline(saver, app=graph) as timeline:
        assert timeline.show("t@0").tasks[0].attempts == 1
        assert timeline.replay("t@0", offline=True, config=config).calls_reused == 1
    assert model.count == 1


def test_a_call_after_the_run_is_no_part_of_it():
    saver, model = MemorySaver(), Counting()
    graph = chain(saver, a=says("a"))
    graph.invoke({}, CONFIG)
    with Timeline(saver, app=graph) as timeline:
        timeline.replay("t@0", offline=True)
    assert model.invoke("hi").content == "reply 1"


def test_an_offline_replay_reaches_into_another_thread_that_a_node_runs():
    saver, model = MemorySaver(), Counting()
    other = chain(saver, ask=lambda state: {"value": model.invoke("hi").content})
    graph = chain(saver, a=lambda state: other.invoke({}, thread("other")))
    graph.invoke({}, CONFIG)
    with Timeline(saver, app=graph) as timeline:
        assert timeline.replay("t@0", offline=True).calls_reused == 1
    assert model.count == 1
