"""What a stream says at a pause, and what an update does to nodes that wait for others."""

import pytest

from forkpoint.graph import END
from support.calling_styles import Shared, ask, failing, mark, node

BREAKPOINT = {"__interrupt__": ()}


def stopping(rig):
    return rig.build("START>inner", Shared).compile(interrupt_before=["inner"])


def test_breakpoints_in_parallel_subgraphs_are_one_pause(rig):
    thread = rig.thread(rig.build("START>a START>b", Shared, a=stopping(rig), b=stopping(rig)))
    assert list(thread.stream({"trail": []})) == [BREAKPOINT]


def test_a_breakpoint_beside_a_question_streams_only_the_question(rig):
    thread = rig.thread(rig.build("START>a START>b", Shared, a=stopping(rig), b=ask("pay")))
    [chunk] = thread.stream({"trail": []})
    assert [question.value for question in chunk["__interrupt__"]] == ["pay"]


def test_a_subgraphs_breakpoint_comes_after_the_finished_work(rig):
    thread = rig.thread(rig.build("START>a START>b", Shared, a=stopping(rig)))
    chunks = list(thread.stream({"trail": []}, stream_mode=["values", "updates"]))
    assert chunks[-2:] == [("values", {"trail": ["b"]}), ("updates", BREAKPOINT)]


def test_a_checkpoint_chunk_keeps_the_error_of_a_task_that_then_finished(rig):
    thread = rig.thread(rig.build("START>a START>b", a=failing(mark("a")), b=ask("pay")))
    with pytest.raises(ConnectionError):
        thread.start()
    thread.resume()
    first, *_ = thread.stream(None, stream_mode="checkpoints")
    assert first["tasks"][0]["error"] == thread.state().tasks[0].error is not None


def test_an_update_does_not_count_towards_a_join_that_is_due(rig):
    thread = rig.thread(rig.build("START>a>b a+b>c"), interrupt_before=["c"])
    thread.start()
    thread.update({"trail": ["note"]}, "a")
    rig.take_ran()
    thread.resume()
    assert sorted(rig.take_ran()) == ["b", "c"]
    assert thread.state().next == ()


def test_ending_a_step_leaves_a_deferred_node_due(rig):
    thread = rig.thread(rig.build("START>a START>late", a=ask("pay"), late=node(defer=True)))
    thread.start()
    thread.update(None, END)
    assert thread.state().next == ("late",)
    thread.update(None, END)
    assert (thread.state().next, thread.status) == ((), "done")
