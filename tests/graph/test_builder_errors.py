"""A malformed graph, or an argument that is out of scope, is an error that names it."""

from typing import Annotated, TypedDict

import pytest
from langgraph.channels import LastValueAfterFinish
from langgraph.checkpoint.memory import InMemorySaver as ForeignSaver

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.func import entrypoint, task
from forkpoint.graph import END, START, StateGraph
from support.calling_styles import Trail, mark

idle = mark("idle")


def one_node():
    return StateGraph(Trail).add_node("a", idle).add_edge(START, "a")


def generator(state):
    yield state


MALFORMED = {
    "edge to.*names 'x'": lambda b: b.add_edge("x", "a").compile(),
    "edge from 'a' names 'x'": lambda b: b.add_edge("a", "x").compile(),
    "edge to 'a' names 'y'": lambda b: b.add_edge(["a", "y"], "a").compile(),
    "conditional edge.*'x'": lambda b: b.add_conditional_edges("x", idle).compile(),
    "after 'a' names 'x'": lambda b: b.add_conditional_edges("a", idle, {1: "x"}).compile(),
    "destination of 'b'.*'x'": lambda b: b.add_node("b", idle, destinations=["x"]).compile(),
    "interrupt_before names 'x'": lambda b: b.compile(interrupt_before=["x"]),
    "interrupt_after names 'x'": lambda b: b.compile(interrupt_after=["x"]),
    "already has a node 'a'": lambda b: b.add_node("a", idle),
    "cannot be named '__end__'": lambda b: b.add_node(END, idle),
    "cannot be named 'a:b'": lambda b: b.add_node("a:b", idle),
    "edge from '__end__'": lambda b: b.add_edge(END, "a"),
    "to '__start__'": lambda b: b.add_edge("a", START),
    "at least one node": lambda b: b.add_sequence([]),
    "no entry point": lambda b: StateGraph(Trail).add_node("a", idle).compile(),
    "above 0": lambda b: b.add_node("b", idle, timeout=0),
    "'item'.*two arguments": lambda b: StateGraph(TypedDict("S", {"item": Annotated[int, idle]})),
}


@pytest.mark.parametrize("message", MALFORMED)
def test_a_malformed_graph_is_refused(message):
    with pytest.raises(ValueError, match=message):
        MALFORMED[message](one_node())


WRONG_TYPES = {
    "'b' must be a function": lambda b: b.add_node("b", 7),
    r"Call \.compile": lambda b: b.add_node("b", one_node()),
    "'generator' is a generator": lambda b: b.add_conditional_edges("a", generator),
    "Did you mean 'retry_policy'": lambda b: b.add_node("b", idle, retry_polcy=None),
    "mean 'interrupt_before'": lambda b: b.compile().invoke({}, interupt_before=["a"]),
    "'generator' is not a str": lambda b: b.add_edge("a", generator),
    "not langgraph": lambda b: b.compile(checkpointer=ForeignSaver()),
    "retry_policy is a": lambda b: b.add_node("b", idle, retry_policy=[3]),
    "with LastValueAfterFinish": lambda b: StateGraph(Annotated[int, LastValueAfterFinish]),
    "cache_policy is a forkpoint": lambda b: b.add_node("b", idle, cache_policy=object()),
    "cache_policy is a .*CachePolicy": lambda b: b.set_node_defaults(cache_policy=object()),
    "cache is an instance of": lambda b: b.compile(cache=object()),
    "@task.*support 'trace_policy'": lambda b: task(trace_policy=object()),
    "@entrypoint.*support 'trace_policy'": lambda b: entrypoint(trace_policy=object()),
    "serde": lambda b: MemorySaver(serde=object()),
}


@pytest.mark.parametrize("message", WRONG_TYPES)
def test_a_wrong_or_unsupported_argument_is_refused(message):
    with pytest.raises(TypeError, match=message):
        WRONG_TYPES[message](one_node())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"checkpoint_during": False, "durability": "sync"}, ValueError, "both"),
        ({"durabilty": 1}, TypeError, "durabilty"),
        ({"stream_mode": "events"}, ValueError, "'events'"),
        ({"durability": "later"}, ValueError, "'later'"),
        ({"version": "v3"}, ValueError, "'v3'"),
        ({"output_keys": ["x"]}, ValueError, "'x'"),
        ({"interrupt_before": ["x"]}, ValueError, "'x'"),
    ],
)
def test_a_bad_run_argument_is_refused_before_anything_is_stored(rig, options, error, message):
    thread = rig.thread(one_node())
    with pytest.raises(error, match=message):
        thread.invoke({}, **options)
    assert thread.status is None


@pytest.mark.parametrize("thread_id", [None, "", "x" * 256, "a\0b", 1.5], ids=lambda v: repr(v)[:9])
def test_a_bad_thread_id_is_refused(rig, thread_id):
    thread, config = rig.thread(one_node()), {"configurable": {"thread_id": thread_id}}
    for method, arguments in ("invoke", ({}, config)), ("get_state", (config,)):
        with pytest.raises(ValueError, match="thread_id"):
            rig.call(thread.app, method, *arguments)


def test_state_needs_a_saver_and_true_is_only_for_subgraphs(rig):
    with pytest.raises(ValueError, match="no checkpointer"):
        rig.thread(one_node().compile()).state()
    with pytest.raises(RuntimeError, match="for subgraphs"):
        rig.thread(one_node().compile(checkpointer=True)).start()


def test_an_async_node_in_a_sync_call_names_the_way_out(async_rig):
    with pytest.raises(TypeError, match=r"'a' is async.*ainvoke"):
        async_rig.build("START>a").compile().invoke({})


def test_changing_the_builder_leaves_a_compiled_graph_alone():
    builder = one_node()
    app = builder.compile()
    builder.add_node("b", mark("b")).add_edge("a", "b")
    assert app.invoke({}) == {"trail": ["idle"]}
