"""The shapes of chunks, when they arrive, and what is left when a consumer goes away."""

import asyncio
import threading

import pytest

from forkpoint.config import get_stream_writer
from forkpoint.func import task
from forkpoint.types import Command
from support.calling_styles import Shared, ask, failing, mark
from support.graphs import PATIENCE

A, B = {"trail": ["a"]}, {"trail": ["b"]}


def test_values_and_updates(rig, saver):
    thread = rig.thread(rig.build("START>a>idle>b", idle=lambda state: None), saver)
    assert list(thread.stream({"trail": []}, stream_mode="values")) == [
        {"trail": []},
        A,
        {"trail": ["a", "b"]},
    ]
    assert list(thread.stream({})) == [{"a": A}, {"idle": None}, {"b": B}]
    assert thread.invoke({}, stream_mode="updates") == [{"a": A}, {"idle": None}, {"b": B}]


@pytest.mark.parametrize(
    ("options", "chunk"),
    [
        ({"stream_mode": ["updates"]}, ("updates", {"a": A})),
        ({"subgraphs": True}, ((), {"a": A})),
        ({"stream_mode": ["updates"], "subgraphs": True}, ((), "updates", {"a": A})),
        ({"version": "v2"}, {"type": "updates", "ns": (), "data": {"a": A}}),
        ({"output_keys": "trail"}, {"a": ["a"]}),
    ],
)
def test_options_shape_a_chunk(rig, options, chunk):
    assert list(rig.thread(rig.build("START>a")).stream({}, **options)) == [chunk]


def test_checkpoint_chunks_agree_with_the_history(rig):
    thread = rig.thread(rig.build("START>a>b"))
    chunks = list(thread.stream({"trail": []}, stream_mode="checkpoints"))
    assert [
        (c["config"], c["parent_config"], c["values"], c["metadata"], tuple(c["next"]))
        for c in reversed(chunks)
    ] == [(s.config, s.parent_config, s.values, s.metadata, s.next) for s in thread.history()]


def test_task_chunks_tell_of_starts_results_and_errors(rig):
    thread, chunks = rig.thread(rig.build("START>a>b", b=failing(mark("b")))), []
    with pytest.raises(ConnectionError) as caught:
        chunks.extend(thread.stream({"trail": []}, stream_mode="tasks"))
    started, ended, second, failed = chunks
    assert (started["name"], started["input"]) == ("a", {"trail": []})
    assert (ended["id"], ended["result"], ended["error"]) == (started["id"], A, None)
    assert second["id"] == failed["id"] == thread.state().tasks[0].id
    assert failed["error"] is caught.value


def test_debug_chunks(rig):
    chunks = rig.thread(rig.build("START>a")).stream({}, stream_mode="debug")
    assert [(chunk["step"], chunk["type"]) for chunk in chunks] == [
        (-1, "checkpoint"),
        (0, "checkpoint"),
        (1, "task"),
        (1, "task_result"),
        (1, "checkpoint"),
    ]


def test_an_interrupt_in_each_mode(rig):
    thread = rig.thread(rig.build("START>gate", gate=ask("pay")))
    chunks = list(thread.stream(A, stream_mode=["updates", "values"]))
    questions = thread.state().interrupts
    assert chunks[1:] == [
        ("updates", {"__interrupt__": questions}),
        ("values", {**A, "__interrupt__": questions}),
    ]
    *_, last = thread.stream(None, stream_mode="values", version="v2")
    assert last == {"type": "values", "ns": (), "data": A, "interrupts": questions}


def test_a_subgraphs_chunks_carry_its_namespace_and_its_interrupt_comes_twice(rig):
    inner = rig.build("START>a>gate", Shared, gate=ask("pay")).compile()
    thread = rig.thread(rig.build("START>inner", Shared, inner=inner))
    chunks = list(thread.stream({}, subgraphs=True))
    (waiting,) = thread.state().tasks
    namespace, pause = (f"inner:{waiting.id}",), {"__interrupt__": waiting.interrupts}
    assert chunks == [(namespace, {"a": A}), (namespace, pause), ((), pause)]


@pytest.mark.parametrize("shape", ["alone", "parallel", "subgraph"])
def test_a_consumer_can_answer_from_inside_its_loop(rig, open_saver, shape):
    builder = rig.build("START>gate" + " START>z" * (shape == "parallel"), Shared, gate=ask("pay"))
    if shape == "subgraph":
        builder = rig.build("START>inner", Shared, inner=builder.compile())
    thread = rig.thread(builder, open_saver(wait_seconds=0))
    for _, chunk in thread.stream({}, subgraphs=True):
        for question in chunk.get("__interrupt__", ()):
            thread.answer({question.id: "yes"})
    assert (thread.trail[0], thread.status, rig.ran.count("gate")) == ("pay=yes", "done", 2)


@pytest.mark.parametrize("source", ["node", "subgraph", "task"])
def test_a_chunk_arrives_while_its_node_runs(rig, source):
    received = threading.Event()
    early = task(lambda: "early", name="early")

    def wait(state):
        if source == "task":
            early().result()
        else:
            get_stream_writer()("early")
        return {"item": received.wait(PATIENCE)}

    builder = rig.build("START>a", a=rig.blocking(wait, "a"))
    thread = rig.thread(
        rig.build("START>in", **{"in": builder.compile()}) if source == "subgraph" else builder
    )
    mode = "updates" if source == "task" else "custom"
    for _, chunk in thread.stream({}, stream_mode=mode, subgraphs=True):
        if chunk in ("early", {"early": "early"}):
            received.set()
    assert thread.state().values["item"] is True


def test_a_parallel_result_is_stored_and_streamed_while_its_sibling_runs(rig, saver):
    received = threading.Event()
    slow = rig.blocking(lambda state: {"item": received.wait(PATIENCE)}, "a")
    thread = rig.thread(rig.build("START>a START>b", a=slow), saver)
    stream = thread.stream({})
    assert next(stream) == {"b": B}
    assert (thread.trail, thread.state().next) == (["b"], ("a",))
    received.set()
    assert list(stream) == [{"a": {"item": True}}]


def test_a_step_is_committed_before_its_chunk_and_before_the_next_step(rig, saver):
    thread = rig.thread(rig.build("START>a>b"), saver)
    seen = [(thread.trail, rig.ran[:]) for _ in thread.stream({})]
    assert seen == [(["a"], ["a"]), (["a", "b"], ["a", "b"])]


def test_custom_chunks_before_a_failure_are_delivered(rig):
    def fail(state, writer):
        writer("last words")
        raise KeyError("broken")

    stream = rig.thread(rig.build("START>a", a=fail)).stream({}, stream_mode="custom")
    assert next(stream) == "last words"
    with pytest.raises(KeyError):
        next(stream)


def workers():
    return [
        t for t in threading.enumerate() if t.name.startswith(("forkpoint-task", "forkpoint-call"))
    ]


def chatty(word):
    return lambda state: get_stream_writer()(word) or {"trail": [word]}


@pytest.mark.parametrize("shape", ["chain", "parallel", "subgraph"])
def test_leaving_at_any_chunk_leaks_nothing_and_the_thread_goes_on(rig, saver, shape):
    edges = "START>a>c START>b>c" if shape == "parallel" else "START>a>b>c"
    builder = rig.build(edges, Shared, a=chatty("a"), b=chatty("b"))
    if shape == "subgraph":
        builder = rig.build("START>inner", Shared, inner=builder.compile())
    options = {"stream_mode": ["custom", "updates"], "subgraphs": True}
    before = set(workers())
    for taken in range(1, 5):
        thread = rig.thread(builder, saver)
        stream = thread.stream({}, **options)
        for _ in range(taken):
            next(stream)
        stream.close()
        assert set(workers()) <= before
        assert not (rig.is_async and asyncio.all_tasks(rig.runner.get_loop()))
        assert thread.status in ("paused", "done")
        assert thread.resume()["trail"] == ["a", "b", "c"]


def test_leaving_keeps_the_result_of_a_sync_node_that_was_running(rig):
    thread = rig.thread(rig.build("START>a>b", a=rig.blocking(chatty("a"), "a")))
    stream = thread.app.stream({}, thread.config, stream_mode="custom")
    assert next(stream) == "a"
    stream.close()
    assert thread.resume()["trail"] == rig.ran == ["a", "b"]


def test_a_stream_that_is_never_started_takes_nothing(rig):
    thread = rig.thread(rig.build("START>a"))
    thread.stream({}).close()
    assert (thread.status, rig.ran) == (None, [])


def test_several_updates_from_one_node_stream_as_a_list(rig):
    thread = rig.thread(rig.build("START>a", a=lambda s: [Command(update=A), Command(update=B)]))
    assert list(thread.stream({})) == [{"a": [A, B]}]


@pytest.mark.parametrize("options", [{"print_mode": "updates"}, {"debug": True}])
def test_printing_leaves_the_result_alone(rig, capsys, options):
    assert rig.thread(rig.build("START>a")).invoke({}, **options) == A
    assert "[updates] {'a': {'trail': ['a']}}" in capsys.readouterr().out
