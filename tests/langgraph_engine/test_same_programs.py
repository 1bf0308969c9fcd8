"""What the generated cases lack, on InMemorySaver and on ForkpointSaver.

`make test-oldest` runs this file on the oldest supported LangGraph too.
"""

import asyncio
import operator
from typing import Annotated, TypedDict

import pytest
from langgraph.cache.memory import InMemoryCache
from langgraph.channels import (
    BinaryOperatorAggregate,
    EphemeralValue,
    LastValue,
    NamedBarrierValue,
    Topic,
    UntrackedValue,
)
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.pregel import NodeBuilder, Pregel
from langgraph.types import CachePolicy, Command, Send, StateUpdate, interrupt

from forkpoint.langgraph import attach
from support.savers import THREAD, history, in_a_row, like_in_memory, on, savers

durabilities = pytest.mark.parametrize("durability", ["sync", "async", "exit"])


class Log(TypedDict):
    log: Annotated[list, operator.add]


@durabilities
@like_in_memory
def test_raw_pregel_with_every_channel(saver, durability):
    def node(source, action, *targets):
        return NodeBuilder().subscribe_only(source).do(action).write_to(*targets)

    channels = {
        "input": EphemeralValue(int),
        "join:odd": LastValue(int),
        "branch:to:nobody": LastValue(int),
        "inbox": Topic(int),
        "all": Topic(int, accumulate=True),
        "total": BinaryOperatorAggregate(int, operator.add),
        "gate": NamedBarrierValue(str, {"x", "y"}),
        "hidden": UntrackedValue(int),
    }
    nodes = {
        "one": node("input", lambda n: n + 1, "inbox", "all", "join:odd", "hidden"),
        "two": node("inbox", lambda ns: sum(ns) + interrupt("?"), "total", "branch:to:nobody"),
        "three": node("total", lambda n: "x", "gate"),
    }
    graph = Pregel(
        nodes=nodes, channels=channels, input_channels="input", output_channels=["total", "all"]
    )
    for given in (1, Command(resume=5), 2, Command(resume=6)):
        yield on(graph, saver()).invoke(given, THREAD, durability=durability)
    on(graph, saver()).update_state(THREAD, 7, as_node="one")
    yield history(on(graph, saver()))


@durabilities
@like_in_memory
def test_functional_api(saver, durability):
    ran = []

    @task
    def double(number):
        ran.append(number)
        if ran.count(3) == 1 and number == 3:
            raise ConnectionError("once")
        return 2 * number

    @task
    def ask(number):
        return double(number).result() + interrupt(number) + interrupt("again")

    @entrypoint()
    def inner(number):
        return ask(number).result()

    @entrypoint()
    def flow(number, *, previous=None):
        total = double(number).result() + inner.invoke(number + 1) + double(3).result()
        return entrypoint.final(value=total + interrupt("last"), save=[previous, total])

    answers = [Command(resume=number) for number in (1, 2, 3)]
    for given in (10, *answers[:2], None, answers[2], 20, *answers):
        try:
            yield on(flow, saver()).invoke(given, THREAD, durability=durability)
        except (ConnectionError, RuntimeError) as error:  # LangGraph 1.0 refuses one answer.
            yield error
        yield on(flow, saver()).get_state(THREAD, subgraphs=True)
    yield ran, history(on(flow, saver()))


@like_in_memory
def test_cached_nodes_and_sends(saver):
    ran, cache = [], InMemoryCache()
    builder = StateGraph(Log)
    builder.add_node("work", lambda n: ran.append(n) or {"log": [n]}, cache_policy=CachePolicy())
    builder.add_conditional_edges(START, lambda state: [Send("work", n) for n in range(12)])
    for _ in range(2):
        yield builder.compile(saver(), cache=cache).invoke({"log": []}, THREAD)
    yield sorted(ran), history(builder.compile(saver()))


@like_in_memory
def test_bulk_updates_and_special_nodes(saver):
    builder = in_a_row(
        Log, ("a", lambda s: {"log": ["a"]}), ("b", lambda s: {"log": [interrupt(1)]})
    )
    steps = [
        [StateUpdate({"log": ["in"]}, "__input__")],
        [StateUpdate({"log": ["start"]}, START)],
        [StateUpdate({"log": ["x"]}, "a"), StateUpdate({"log": ["y"]}, "b")],
    ]
    builder.compile(saver()).bulk_update_state(THREAD, steps)
    for values, node in [
        (None, "__copy__"),
        ([({"log": ["z"]}, "a")], "__copy__"),
        (None, "__end__"),
    ]:
        yield builder.compile(saver()).invoke({"log": ["go"]}, THREAD)
        builder.compile(saver()).update_state(THREAD, values, node)
    yield history(builder.compile(saver()))


@like_in_memory
def test_a_root_value_and_odd_names(saver):
    builder = StateGraph(Annotated[list, operator.add])
    for name in ("a+b", "é, 0000000001", "join"):
        builder.add_node(name, lambda state, name=name: [name])
    builder.add_edge(START, "a+b").add_edge(START, "é, 0000000001")
    builder.add_edge(["a+b", "é, 0000000001"], "join")
    yield builder.compile(saver(), interrupt_before=["join"]).invoke(["in"], THREAD)
    yield builder.compile(saver()).invoke(None, THREAD)
    yield history(builder.compile(saver()))


@like_in_memory
def test_a_subgraph_with_its_own_saver_or_thread(saver):
    def call(state, config):
        own = {"configurable": {"thread_id": "other"}}
        return {"log": inner.invoke({"log": ["own"]}, own)["log"] + inner.invoke(state)["log"]}

    inner = in_a_row(Log, ("a", lambda state: {"log": ["a"]})).compile(saver())
    for config in (THREAD, THREAD, {"configurable": {"thread_id": 7, "checkpoint_ns": "mine"}}):
        yield in_a_row(Log, call).compile(saver()).invoke({"log": []}, config)
    for thread_id in ("t", "other", "7"):
        found = saver().list({"configurable": {"thread_id": thread_id}})
        yield sorted(repr(each.checkpoint["channel_values"].get("log")) for each in found)


@like_in_memory
def test_metadata_and_filters(saver):
    given = {"max_tokens": 5, "user_key": "ada", "use_auth": True, "langgraph_auth_user_id": "u1"}
    graph = in_a_row(Log, ("a", lambda state: {"log": ["a"]})).compile()
    for number in range(2):
        config = {
            "configurable": {"thread_id": "t", "run_id": f"run-{number}", "dropped": [1], **given},
            "metadata": {"turn": number, "text": "a\0b", "key": "k"},
        }
        on(graph, saver()).invoke({"log": []}, config)
    graph = on(graph, saver())
    yield (states := history(graph))
    for wanted in ({"turn": 1}, {"user_key": "ada", "step": 0}, {"no": None}, {"parents": {}}):
        yield list(graph.get_state_history(THREAD, filter=wanted, limit=4))
        yield list(graph.get_state_history(THREAD, filter=wanted, before=states[1].config))


@durabilities
@pytest.mark.parametrize("is_async", [False, True])
def test_attach(durability, is_async):
    def ask(state):
        return {"log": [interrupt("?")]}

    def story(graph):
        def run(given, config=THREAD):
            if is_async:
                return asyncio.run(graph.ainvoke(given, config, durability=durability))["log"]
            return graph.invoke(given, config, durability=durability)["log"]

        yield run({"log": ["in"]}), run(Command(resume="yes"))
        yield run(None, graph.update_state(history(graph)[-1].config, {"log": ["edit"]}, "first"))
        yield run(Command(resume="no")), [*graph.stream({"log": []}, THREAD)][:1]
        yield [(state.values, state.next) for state in history(graph)]

    inner = in_a_row(Log, ask).compile()
    builder = in_a_row(Log, ("first", lambda state: {"log": ["first"]}), ("inner", inner))
    ours = attach(builder.compile(), savers("warm")())
    assert list(story(ours)) == list(story(builder.compile(savers("reference")())))
