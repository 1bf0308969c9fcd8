"""Config, runtime, limits and the compiled graph's other methods, on both engines."""

import asyncio
import operator
from dataclasses import dataclass
from typing import Annotated, Literal, TypedDict

import pytest

from differential.both import attempt, chain, history, on_both, thread


class State(TypedDict, total=False):
    log: Annotated[list, operator.add]


@dataclass
class Context:
    user: str


def say(name):
    return name, lambda state: {"log": [name]}


def public(mapping):
    return {key: value for key, value in mapping.items() if not key.startswith("__")}


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("nested", [False, True])
@on_both
def test_what_a_node_is_told(api, nested, saved):
    seen = {}

    def look(state, config, runtime):
        info = runtime.execution_info
        seen.update(config, configurable=public(config["configurable"]), callbacks=None)
        seen["info"] = {**vars_of(info), "node_first_attempt_time": None}
        seen["info"].pop("idempotency_key", None)  # An addition of forkpoint's.
        seen["runtime"] = runtime.context, runtime.store, runtime.previous
        seen["same"] = api.get_runtime().context, api.get_config()["metadata"]

    options = {"schemas": {"context_schema": Context}, "node_options": {"metadata": {"team": "x"}}}
    node = ("inner", chain(api, State, look, **options)) if nested else look
    graph = chain(api, State, node, checkpointer=api.MemorySaver() if saved else None, **options)
    config = {
        "configurable": {"thread_id": "t", "model": "small", "sizes": [1]},
        "metadata": {"who": "ann"},
        "tags": ["mine"],
        "recursion_limit": 9,
        "max_concurrency": 3,
    }
    graph.invoke({"log": []}, config, context={"user": "ann"})
    return seen, saved and history(graph, thread())


def vars_of(instance):
    return {name: getattr(instance, name) for name in instance.__dataclass_fields__}


@pytest.mark.parametrize("mode", ["tasks", "checkpoints"])
@on_both
def test_config_in_stream_chunks(api, mode):
    inner = chain(api, State, say("a"), node_options={"metadata": {"team": "x"}})
    graph = chain(api, State, ("inner", inner), checkpointer=api.MemorySaver())
    config = {"configurable": {"thread_id": "t", "m": 1}, "metadata": {"who": "a"}, "tags": ["x"]}
    return list(graph.stream({"log": []}, config, stream_mode=mode, subgraphs=True))


@pytest.mark.parametrize("xray", [False, True, 1])
@on_both
def test_drawn_edges(api, xray):
    def jump(state) -> api.Command[Literal["middle", "__end__"]]: ...

    def choose(state) -> Literal["jump", "late"]: ...

    middle = chain(api, State, say("x"), ("deep", chain(api, State, say("y"), say("z"))))
    builder = api.StateGraph(State).add_node(jump).add_node("middle", middle)
    builder.add_node(*say("a")).add_node(*say("b"), destinations=("a",))
    builder.add_node(*say("late"), defer=True).add_edge(["a", "b"], "late")
    builder.add_conditional_edges(api.START, choose)
    builder.add_conditional_edges("middle", lambda state: "left", {"left": "a", "right": "b"})
    graph = builder.compile()
    drawn = graph.get_graph(xray=xray)
    edges = sorted((e.source, e.target, str(e.data), e.conditional) for e in drawn.edges)
    return sorted(drawn.nodes), edges, [name for name, _ in graph.get_subgraphs(recurse=True)]


@on_both
def test_batch(api):
    def check(state):
        return {"log": [1 / state["log"][0]]}

    graph = chain(api, State, check, checkpointer=api.MemorySaver())
    inputs = [{"log": [n]} for n in (1, 0, 2)]
    return [
        graph.batch(inputs, [thread(f"a{n}") for n in range(3)], return_exceptions=True),
        attempt(graph.batch, inputs, [thread(f"b{n}") for n in range(3)]),
        asyncio.run(graph.abatch(inputs[::2], [thread("c"), thread("d")])),
        graph.batch([]),
    ]


@on_both
def test_with_config(api):
    def look(state, config):
        user = config["configurable"]
        return {"log": [user["a"], user["b"], config["tags"], config["recursion_limit"]]}

    graph = chain(api, State, look, checkpointer=api.MemorySaver())
    bound = graph.with_config({"configurable": {"thread_id": "t", "a": 1, "b": 1}}, tags=["x"])
    bound = bound.with_config(recursion_limit=7, metadata={"m": 1})
    result = bound.invoke({"log": []}, {"configurable": {"b": 2}, "tags": ["y"]})
    return result, [snapshot.metadata for snapshot in history(bound, thread())]


@pytest.mark.parametrize("shared", [False, True])
@on_both
def test_a_graph_with_its_own_thread_inside_a_node(api, shared):
    saver = api.MemorySaver()
    inner = chain(api, State, say("in"), checkpointer=saver if shared else api.MemorySaver())

    def call(state):
        return {"log": [len(inner.invoke({"log": ["x"]}, thread("own"))["log"])]}

    graph = chain(api, State, call, checkpointer=saver)
    results = [graph.invoke({"log": []}, thread()) for _ in range(2)]
    return results, history(inner, thread("own")), history(graph, thread())


@pytest.mark.parametrize("limit", ["run", "idle", "send", "step", "handled", "retried"])
@on_both
def test_timeouts(api, limit):
    attempts = []

    async def hang(state):
        attempts.append(1)
        if len(attempts) == 1:
            await asyncio.Event().wait()
        return {"log": ["done"]}

    options = {
        "run": {"timeout": 0.2},
        "idle": {"timeout": api.TimeoutPolicy(idle_timeout=0.2)},
        "handled": {"timeout": 0.2, "error_handler": lambda state: {"log": ["handled"]}},
        "retried": {"timeout": 0.2, "retry_policy": api.RetryPolicy(0, jitter=False)},
    }.get(limit, {})
    target = api.Send("hang", {}, timeout=0.2) if limit == "send" else "hang"
    builder = api.StateGraph(State).add_node(hang, **options)
    builder.add_conditional_edges(api.START, lambda state: [target])
    graph = builder.compile(checkpointer=api.MemorySaver())
    graph.step_timeout = 0.2 if limit == "step" else None
    first = attempt(asyncio.run, graph.ainvoke({"log": []}, thread()))
    waiting, graph.step_timeout = graph.get_state(thread()).next, None
    return first, waiting, asyncio.run(graph.ainvoke(None, thread()))


@on_both
def test_a_sync_node_cannot_have_a_timeout(api):
    return [attempt(chain, api, State, say("a"), node_options={"timeout": 1})]


@pytest.mark.parametrize("place", ["before", "first", "last", "subgraph"])
@on_both
def test_drain(api, place):
    control = api.RunControl()

    def stop(state):
        control.request_drain("deploy")
        return {"log": ["stop"]}

    nodes = {
        "first": [stop, say("b")],
        "last": [say("a"), stop],
        "subgraph": [("inner", chain(api, State, stop, say("x"))), say("b")],
    }.get(place, [say("a")])
    if place == "before":
        control.request_drain("deploy")
    graph = chain(api, State, *nodes, checkpointer=api.MemorySaver())
    ending = attempt(graph.invoke, {"log": []}, thread(), control=control)
    state = graph.get_state(thread())
    reason = getattr(ending, "reason", None)
    return ending, reason, state.values, state.next, graph.invoke(None, thread())


@pytest.mark.parametrize("limit", [0, 1, 2, 3, 4, 5])
@pytest.mark.parametrize("nested", [False, True])
@on_both
def test_recursion_limit(api, limit, nested):
    class Counted(State):
        left: api.RemainingSteps
        last: api.IsLastStep

    def count(state):
        return {"log": [f"{state['left']} {state['last']}"]}

    nodes = [(name, count) for name in "abc"]
    if nested:
        nodes = [("inner", chain(api, Counted, *nodes))]
    graph = chain(api, Counted, *nodes, checkpointer=api.MemorySaver())
    config = thread(recursion_limit=limit)
    seen = [attempt(graph.invoke, given, config) for given in ({"log": []}, None, None)]
    return seen, [(snapshot.values, snapshot.next) for snapshot in history(graph, thread())]


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@on_both
def test_durability(api, durability):
    ask = "ask", lambda state: {"log": [api.interrupt("?")]}
    inner = chain(api, State, say("x"), ask)
    graph = chain(api, State, say("a"), ("inner", inner), say("b"), checkpointer=api.MemorySaver())
    seen = []
    for given in ({"log": []}, api.Command(resume="yes")):
        seen.append(graph.invoke(given, thread(), durability=durability))
        seen.append([(s.values, s.next, s.metadata) for s in history(graph, thread())])
    return seen


@on_both
def test_history_filters(api):
    graph = chain(api, State, say("a"), say("b"), checkpointer=api.MemorySaver())
    for who in "xy":
        graph.invoke({"log": []}, thread(metadata={"who": who}), interrupt_before=["b"])
    middle = history(graph, thread())[2].config
    choices = [
        {"limit": 2},
        {"before": middle},
        {"before": middle, "limit": 1},
        {"filter": {"source": "input"}},
        {"filter": {"who": "y", "step": 3}},
    ]
    return [list(graph.get_state_history(thread(), **choice)) for choice in choices]


@pytest.mark.parametrize("durability", ["sync", "exit"])
@pytest.mark.parametrize("checkpointer", [None, False])
@on_both
def test_drain_in_a_subgraph_that_may_not_store_its_steps(api, durability, checkpointer):
    control, ran = api.RunControl(), []
    nodes = [("stop", lambda s: control.request_drain()), ("x", lambda s: ran.append("x"))]
    inner = chain(api, State, *nodes, checkpointer=checkpointer)
    graph = chain(api, State, ("inner", inner), say("b"), checkpointer=api.MemorySaver())
    # LangGraph fails under "sync" if a subgraph has no checkpointer.
    durability = "async" if (durability, checkpointer) == ("sync", False) else durability
    ending = attempt(graph.invoke, {"log": []}, thread(), control=control, durability=durability)
    return ending, ran[:], graph.get_state(thread()).next, graph.invoke(None, thread()), ran


@on_both
def test_a_pause_comes_before_a_drain_in_the_same_step(api):
    control = api.RunControl()
    inner = chain(api, State, ("stop", lambda s: control.request_drain()), say("x"))
    builder = api.StateGraph(State).add_node("inner", inner).add_edge(api.START, "inner")
    builder.add_node("ask", lambda s: {"log": [api.interrupt("go")]}).add_edge(api.START, "ask")
    graph = builder.compile(checkpointer=api.MemorySaver())
    paused = graph.invoke({"log": []}, thread(), control=control)
    return paused, graph.invoke(api.Command(resume="yes"), thread())


@pytest.mark.filterwarnings("ignore:interrupt_before names the error handler")
@pytest.mark.parametrize("side", ["interrupt_before", "interrupt_after"])
@on_both
def test_a_breakpoint_names_a_handler(api, side):
    builder = api.StateGraph(State).add_edge(api.START, "a").add_node(*say("b"))
    builder.add_node("a", lambda s: 1 / 0, error_handler=lambda s: api.Command(goto="b"))
    graph = builder.compile(checkpointer=api.MemorySaver(), **{side: ["__error_handler__a"]})
    return list(graph.stream({"log": []}, thread())), graph.invoke(None, thread())


@on_both
def test_an_invalid_answer_lets_the_other_task_finish(api):
    async def ask(given):
        answer = api.interrupt(given["name"], response_schema=int)
        for _ in range(200):  # Long enough for a cancellation to arrive.
            await asyncio.sleep(0)
        return {"log": [answer]}

    builder = api.StateGraph(State).add_node(ask)
    builder.add_conditional_edges(api.START, lambda s: [api.Send("ask", {"name": n}) for n in "ab"])
    graph = builder.compile(checkpointer=api.MemorySaver())
    ids = {q.value: q.id for q in asyncio.run(graph.ainvoke({}, thread()))["__interrupt__"]}
    answers = api.Command(resume={ids["a"]: "many", ids["b"]: 2})
    refusal = attempt(asyncio.run, graph.ainvoke(answers, thread()))
    state = graph.get_state(thread())
    return refusal, state.values, state.next, [question.value for question in state.interrupts]
