"""The node cache, on both engines."""

import asyncio
import operator
from typing import Annotated, TypedDict

import pytest

from differential.both import attempt, chain, history, on_both, thread

styles = pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])


class State(TypedDict, total=False):
    x: int
    log: Annotated[list, operator.add]


def streamed(graph, given, is_async, config=None, **options):
    async def collect():
        return [chunk async for chunk in graph.astream(given, config, **options)]

    return asyncio.run(collect()) if is_async else list(graph.stream(given, config, **options))


@styles
@pytest.mark.parametrize("mode", ["updates", "values", "tasks"])
@on_both
def test_hits_in_streams_and_histories(api, is_async, mode):
    ran = []

    def double(state):
        ran.append(state["x"])
        return {"x": 2 * state["x"], "log": ["double"]}

    options = {"cache": api.InMemoryCache(), "checkpointer": api.MemorySaver()}
    graph = chain(api, State, double, node_options={"cache_policy": api.CachePolicy()}, **options)
    seen = [
        streamed(graph, {"x": x}, is_async, thread(str(n)), stream_mode=mode)
        for n, x in enumerate([1, 1, 2, 1])
    ]
    return seen, ran, history(graph, thread("1"))


@styles
@on_both
def test_commands_sends_overwrites_defaults_and_clearing(api, is_async):
    ran = []

    def plan(state):
        ran.append("plan")
        sends = [api.Send("work", n) for n in (1, 2)]
        return api.Command(update={"log": api.Overwrite(["new"])}, goto=sends)

    builder = api.StateGraph(State).set_node_defaults(cache_policy=api.CachePolicy())
    builder.add_node(plan, cache_policy=api.CachePolicy(key_func=lambda s: str(s["x"]), ttl=60))
    builder.add_node("work", lambda n: ran.append("work") or {"log": [n]})
    graph = builder.add_edge(api.START, "plan").compile(cache=api.InMemoryCache())
    seen = []
    for n, nodes in enumerate([False, False, ["work"], None]):
        if nodes is not False:
            asyncio.run(graph.aclear_cache(nodes)) if is_async else graph.clear_cache(nodes)
        given = {"x": 1, "log": [n]}
        seen.append((streamed(graph, given, is_async, stream_mode="values"), list(ran)))
    return seen, type(attempt(builder.compile().clear_cache)).__name__


@styles
@pytest.mark.parametrize("whole", [False, True])
@on_both
def test_tasks_and_entrypoints(api, is_async, whole):
    ran, cache = [], api.InMemoryCache()

    @api.task(cache_policy=None if whole else api.CachePolicy())
    def add(a, b=0):
        ran.append(a)
        return a + b

    def flow(x):
        return add(1, b=2).result() + x

    async def aflow(x):
        return await add(1, b=2) + x

    policy = api.CachePolicy() if whole else None
    graph = api.entrypoint(cache=cache, cache_policy=policy)(aflow if is_async else flow)
    seen = [streamed(graph, x, is_async) for x in (1, 1, 2)]
    if not whole:
        asyncio.run(add.aclear_cache(cache)) if is_async else add.clear_cache(cache)
    return seen, streamed(graph, 3, is_async), ran


@pytest.mark.parametrize("owner", ["parent", "subgraph", "node"])
@on_both
def test_a_subgraph_uses_only_its_own_cache(api, owner):
    ran, cache, cached = [], api.InMemoryCache(), {"cache_policy": api.CachePolicy()}
    node = "work", lambda state: ran.append(1) or {"x": 2}
    inner = chain(
        api, State, node, node_options=cached, cache=cache if owner == "subgraph" else None
    )
    options = cached if owner == "node" else None
    graph = chain(api, State, ("inner", inner), node_options=options, cache=cache)
    return [list(graph.stream({"x": 1})) for _ in range(2)], ran


@on_both
def test_failures_and_handlers_are_not_cached(api):
    ran = []

    def fail(state):
        ran.append("fail")
        raise ValueError("no")

    options = {
        "cache_policy": api.CachePolicy(),
        "error_handler": lambda state: ran.append("handler") or {"x": 0},
    }
    graph = chain(api, State, fail, node_options=options, cache=api.InMemoryCache())
    return [graph.invoke({"x": 1}) for _ in range(2)], ran
