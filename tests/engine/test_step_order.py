"""Which tasks a step has, and in what order their writes apply."""

import threading

import pytest

from forkpoint.graph import END, START
from forkpoint.types import Command, Overwrite, Send
from support.calling_styles import ask, node
from support.graphs import PATIENCE


def echo(word):
    return {"trail": [word]}


def test_writes_apply_by_node_name_and_then_sends_in_their_order(rig):
    builder = rig.build("START>z START>a START>B echo", echo=echo)
    builder.add_conditional_edges(START, lambda state: [Send("echo", 2), Send("echo", 1)])
    thread = rig.thread(builder)
    assert thread.start()["trail"] == ["B", "a", "z", 2, 1]
    assert thread.history()[1].next == ("echo", "echo", "z", "a", "B")


def test_a_router_sees_its_own_nodes_write_and_not_a_siblings(rig):
    seen = []
    builder = rig.build("START>a START>b")
    rig.thread(builder.add_conditional_edges("b", lambda s: seen.append(s["trail"]) or END)).start()
    assert seen == [["b"]]


@pytest.mark.parametrize(
    ("meeting", "options", "runs"),
    [("a>d c>d", {}, 2), ("a+c>d", {}, 1), ("a>d c>d", {"defer": True}, 1)],
)
def test_branches_of_unequal_length_meet(rig, meeting, options, runs):
    thread = rig.thread(rig.build(f"START>a START>b>c {meeting}", d=node(**options)))
    assert thread.start()["trail"] == ["a", "b", "c", *["d"] * runs]


def test_a_join_counts_anew_on_each_turn_of_a_loop_and_across_pauses(rig):
    builder = rig.build("START>fan>a fan>b>gate a+gate>d", gate=ask("go"))
    builder.add_conditional_edges("d", lambda state: END if "go=2" in state["trail"] else "fan")
    thread = rig.thread(builder)
    thread.start()
    thread.answer(1)
    assert thread.answer(2)["trail"] == [
        word for turn in (1, 2) for word in ("fan", "a", "b", f"go={turn}", "d")
    ]


def test_a_goto_adds_to_static_edges(rig):
    builder = rig.build("START>a>b c", a=lambda state: Command(goto=["c", END], update=echo("a")))
    assert rig.thread(builder).start()["trail"] == ["a", "b", "c"]


def test_an_overwrite_beats_the_other_writes_of_its_step_also_across_a_pause(rig):
    builder = rig.build("START>a START>b", a=lambda s: {"trail": Overwrite(["only"])}, b=ask("go"))
    thread = rig.thread(builder)
    thread.start()
    assert thread.answer("yes")["trail"] == ["only"]


def test_parallel_tasks_run_at_the_same_time(rig):
    meeting = threading.Barrier(3, timeout=PATIENCE)
    builder = rig.build("meet", meet=rig.blocking(lambda word: echo(meeting.wait()), "meet"))
    builder.add_conditional_edges(START, lambda state: [Send("meet", n) for n in range(3)])
    assert sorted(rig.thread(builder).start()["trail"]) == [0, 1, 2]


def test_max_concurrency_of_one_runs_tasks_in_turn(rig):
    running = []

    def alone(number):
        running.append(number)
        yield rig.inside(idle, "invoke", {})
        return echo([running.pop(), *running])

    idle = rig.build("START>idle").compile()
    builder = rig.build("alone", alone=alone)
    builder.add_conditional_edges(START, lambda state: [Send("alone", n) for n in range(9)])
    thread = rig.thread(builder)
    result = thread.invoke({}, {**thread.config, "max_concurrency": 1})
    assert result["trail"] == [[n] for n in range(9)]


@pytest.mark.parametrize("pause", [{"interrupt_before": ["b"]}, {"interrupt_after": ["a"]}])
def test_a_breakpoint_pauses_without_a_question_and_a_replay_passes_it(rig, pause):
    thread = rig.thread(rig.build("START>a>b"), **pause)
    assert list(thread.stream({})) == [{"a": echo("a")}, {"__interrupt__": ()}]
    paused = thread.state()
    assert (paused.next, paused.interrupts, thread.status) == (("b",), (), "paused")
    assert thread.resume() == thread.resume(paused.config) == {"trail": ["a", "b"]}


def test_a_breakpoint_on_every_node_can_be_given_for_one_call(rig):
    thread = rig.thread(rig.build("START>a>b>c"))
    assert thread.invoke({"trail": []}, interrupt_before="*") == {"trail": []}
    assert thread.resume(interrupt_before="*") == {"trail": ["a"]}
    assert thread.resume() == {"trail": ["a", "b", "c"]}


def test_a_batch_keeps_the_order_of_its_inputs_and_can_return_errors(rig):
    app = rig.build("START>a", a=lambda state: {"item": 6 // state["item"]}).compile()
    inputs = [{"item": 2}, {"item": 0}, {"item": 3}]
    first, second, third = rig.call(app, "batch", inputs, return_exceptions=True)
    assert (first["item"], type(second), third["item"]) == (3, ZeroDivisionError, 2)
    with pytest.raises(ZeroDivisionError):
        rig.call(app, "batch", inputs)
