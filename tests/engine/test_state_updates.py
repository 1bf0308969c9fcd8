"""update_state, above all on a head that is paused or has failed."""

import pytest

from forkpoint.errors import InvalidUpdateError, UnknownCheckpointError
from forkpoint.graph import END, START
from forkpoint.types import Command, Overwrite, Send, interrupt
from support.calling_styles import ask, asked, failing, mark, node

NOTE = {"trail": ["note"]}
repeats = pytest.mark.parametrize("times", [1, 2, 3])


def note(thread, times, as_node=None):
    for _ in range(times):
        thread.update(NOTE, as_node)


def review(number):
    return {"trail": [f"{number}={interrupt(number) if number == 2 else 'auto'}"]}


def test_an_update_goes_through_reducers_and_writes_one_checkpoint(rig, saver):
    thread = rig.thread(rig.build("START>a>b"), saver, interrupt_before=["b"])
    thread.start()
    before = thread.state()
    config = thread.update(NOTE)
    after = thread.state()
    assert (after.config, after.parent_config) == (config, before.config)
    assert after.metadata == {"source": "update", "step": 2, "parents": {}}
    assert thread.resume()["trail"] == ["a", "note", "b"]
    assert thread.state(before.config).values == before.values


def test_an_update_can_overwrite_a_reducer_key(rig):
    thread = rig.thread(rig.build("START>a"))
    thread.start()
    thread.update({"trail": Overwrite(["only"])})
    assert thread.trail == ["only"]


def test_an_update_asks_the_routers_again(rig):
    builder = rig.build("START>a left right").add_conditional_edges("a", lambda s: s["item"])
    thread = rig.thread(builder, interrupt_after=["a"])
    thread.start(item="left")
    thread.update({"item": "right"})
    assert thread.resume()["trail"] == ["a", "right"]


@repeats
@pytest.mark.parametrize("goto", ["b", Send("b", 1)], ids=["name", "send"])
def test_a_pending_goto_is_kept(rig, goto, times):
    builder = rig.build("START>a b", a=lambda state: Command(goto=goto))
    thread = rig.thread(builder, interrupt_before=["b"])
    thread.start()
    note(thread, times)
    assert thread.state().next == ("b",)
    assert thread.resume()["trail"] == [*["note"] * times, "b"]


def test_a_goto_is_kept_on_a_failed_head_and_at_a_past_checkpoint(rig):
    builder = rig.build("START>a b", a=lambda state: Command(goto="b"), b=failing(mark("b")))
    thread = rig.thread(builder)
    with pytest.raises(ConnectionError):
        thread.start()
    failed = thread.state().config
    thread.update(NOTE)
    assert thread.resume()["trail"] == ["note", "b"]
    assert thread.resume(thread.update({"trail": ["fork"]}, at=failed))["trail"] == ["fork", "b"]


@repeats
def test_finished_parallel_work_is_kept_on_a_paused_head(rig, saver, times):
    thread = rig.thread(rig.build("START>a>b>d a>c>d", c=ask("pay")), saver)
    thread.start()
    note(thread, times)
    assert thread.state().next == ("c",)
    assert thread.answer("yes")["trail"] == ["a", "b", *["note"] * times, "pay=yes", "d"]
    assert rig.ran.count("b") == 1


@repeats
def test_finished_parallel_work_is_kept_on_a_failed_head(rig, times):
    builder = rig.build(
        "START>b START>c b+c>d", b=rig.blocking(mark("b"), "b"), c=failing(mark("c"))
    )
    thread = rig.thread(builder)
    with pytest.raises(ConnectionError):
        thread.start()
    note(thread, times)
    assert thread.resume()["trail"] == ["b", *["note"] * times, "c", "d"]


@repeats
def test_finished_sends_are_kept(rig, times):
    builder = rig.build("START>a review>total", review=review)
    builder.add_conditional_edges("a", lambda state: [Send("review", n) for n in (1, 2, 3)])
    thread = rig.thread(builder)
    thread.start()
    note(thread, times)
    assert thread.state().next == ("review",)
    expected = ["a", "1=auto", "3=auto", *["note"] * times, "2=ok", "total"]
    assert thread.answer("ok")["trail"] == expected


@repeats
def test_finished_sends_of_a_goto_are_kept(rig, times):
    sends = Command(goto=[Send("review", n) for n in (1, 2, 3)])
    thread = rig.thread(rig.build("START>a review>total", a=lambda state: sends, review=review))
    thread.start()
    note(thread, times)
    assert thread.answer("ok")["trail"] == ["1=auto", "3=auto", *["note"] * times, "2=ok", "total"]


def test_the_goto_of_a_finished_parallel_task_is_kept(rig):
    builder = rig.build("START>b START>c d", b=lambda state: Command(goto="d"), c=ask("pay"))
    thread = rig.thread(builder)
    thread.start()
    thread.update(NOTE)
    assert thread.answer("yes")["trail"] == ["note", "pay=yes", "d"]


def test_at_a_past_checkpoint_every_task_runs_again(rig):
    thread = rig.thread(rig.build("START>a>b a>c", c=ask("pay")))
    thread.start()
    thread.answer("yes")
    fork = thread.update(NOTE, at=thread.before("b"))
    rig.ran.clear()
    assert asked(thread.resume(fork)) == ["pay"]
    assert sorted(rig.ran) == ["b", "c"]
    assert thread.answer("no")["trail"] == ["a", "note", "b", "pay=no"]


@repeats
def test_a_join_that_is_half_way_is_kept(rig, times):
    thread = rig.thread(rig.build("START>a START>b>c>d a+d>e"), interrupt_before=["d"])
    thread.start()
    note(thread, times)
    assert thread.resume()["trail"] == ["a", "b", "c", *["note"] * times, "d", "e"]


@repeats
def test_a_join_that_is_complete_runs_once(rig, times):
    thread = rig.thread(rig.build("START>a START>b a+b>c"), interrupt_before=["c"])
    thread.start()
    note(thread, times, "a")
    assert thread.resume()["trail"] == ["a", "b", *["note"] * times, "c"]


@repeats
@pytest.mark.parametrize("pause_before", ["c", "late"])
def test_a_deferred_node_is_kept(rig, pause_before, times):
    builder = rig.build("START>a>late a>b>c", late=node(defer=True))
    thread = rig.thread(builder, interrupt_before=[pause_before])
    thread.start()
    note(thread, times)
    assert [word for word in thread.resume()["trail"] if word != "note"] == ["a", "b", "c", "late"]


@pytest.mark.parametrize("meeting", ["b+c>d", "b>d c>d"], ids=["join", "two edges"])
def test_acting_as_the_paused_one_of_two_nodes_runs_their_successor_once(rig, meeting):
    thread = rig.thread(rig.build(f"START>b START>c {meeting}", c=ask("pay")))
    thread.start()
    thread.update({"trail": ["by hand"]}, "c")
    assert thread.resume()["trail"] == ["b", "by hand", "d"]


def test_acting_as_the_paused_one_of_two_nodes_keeps_their_successors_in_one_step(rig):
    thread = rig.thread(rig.build("START>b>x START>c>y", c=ask("pay")))
    thread.start()
    thread.update({"trail": ["by hand"]}, "c")
    assert thread.state().next == ("x", "y")


def test_acting_as_the_finished_one_of_two_nodes_runs_its_successor_once(rig):
    thread = rig.thread(rig.build("START>b>x START>c", c=ask("pay")))
    thread.start()
    thread.update(NOTE, "b")
    assert thread.answer("yes")["trail"] == ["b", "note", "pay=yes", "x"]


def test_acting_as_one_of_two_waiting_nodes_leaves_the_other_its_question(rig):
    thread = rig.thread(rig.build("START>b>d START>c>d", b=ask("size"), c=ask("pay")))
    thread.start()
    id = thread.ids["pay"]
    thread.update({"trail": ["by hand"]}, "b")
    assert thread.state().next == ("c",)
    assert thread.answer({id: "yes"})["trail"] == ["by hand", "pay=yes", "d"]


def test_task_id_names_the_send_that_an_update_stands_in_for(rig):
    builder = rig.build("review>total", review=review)
    builder.add_conditional_edges(START, lambda state: [Send("review", n) for n in (1, 2, 3)])
    thread = rig.thread(builder)
    thread.start()
    waiting = next(task for task in thread.state().tasks if task.interrupts)
    thread.update({"trail": ["2=by hand"]}, "review", task_id=waiting.id)
    assert thread.resume()["trail"] == ["1=auto", "3=auto", "2=by hand", "total"]


@pytest.mark.parametrize("as_node", [None, "b"])
def test_an_update_repairs_a_failed_router_without_repeating_its_node(rig, as_node):
    builder = rig.build("START>a>b c").add_conditional_edges("b", lambda state: state["item"])
    thread = rig.thread(builder)
    with pytest.raises(KeyError):
        thread.start()
    thread.update({"item": "c"}, as_node)
    assert thread.resume()["trail"] == ["a", "b", "c"]
    assert rig.ran == ["a", "b", "c"]


def test_an_update_after_a_handled_failure_does_not_take_the_failed_nodes_edges(rig):
    charge = node(failing(mark("charge")), error_handler=lambda state: Command(goto="refund"))
    builder = rig.build("START>charge>ship refund", charge=charge)
    thread = rig.thread(builder, interrupt_before=["refund"])
    thread.start()
    thread.update(NOTE)
    assert thread.resume()["trail"] == ["note", "refund"]


def test_an_update_on_an_empty_thread_acts_as_start(rig):
    thread = rig.thread(rig.build("START>a"))
    thread.update(NOTE)
    assert (thread.state().metadata["step"], thread.state().next) == (0, ("a",))
    assert thread.resume()["trail"] == ["note", "a"]


@pytest.mark.parametrize("as_node", [None, "nowhere"])
def test_an_unclear_author_is_refused(rig, as_node):
    thread = rig.thread(rig.build("START>a START>b"))
    thread.start()
    history = thread.history()
    with pytest.raises(InvalidUpdateError, match="'a', 'b'"):
        thread.update(NOTE, as_node)
    assert thread.history() == history


@pytest.mark.parametrize(
    ("as_node", "following", "source"),
    [
        ("b", ("c",), "update"),
        (START, ("a",), "update"),
        (END, (), "update"),
        ("__copy__", ("b",), "fork"),
    ],
)
def test_an_update_with_no_values_moves_the_thread(rig, as_node, following, source):
    thread = rig.thread(rig.build("START>a>b>c"), interrupt_before=["b"])
    thread.start()
    before = thread.state()
    thread.update(None, as_node)
    after = thread.state()
    assert (after.values, after.next, after.metadata["source"]) == (
        before.values,
        following,
        source,
    )
    assert after.parent_config == (before.parent_config if source == "fork" else before.config)


def test_skipping_the_target_of_a_goto_does_not_leave_it_pending(rig):
    builder = rig.build("START>a b>c", a=lambda state: Command(goto="b"))
    thread = rig.thread(builder, interrupt_before=["b"])
    thread.start()
    thread.update(None, "b")
    assert thread.resume()["trail"] == ["c"]


def test_ending_a_paused_step_keeps_its_finished_work(rig):
    thread = rig.thread(rig.build("START>b>x START>c", c=ask("pay")))
    thread.start()
    thread.update(None, END)
    assert (thread.trail, thread.state().next, thread.status) == (["b"], (), "done")


def test_an_update_runs_in_place_once_and_then_forks(rig):
    thread = rig.thread(rig.build("START>a>b"))
    thread.start()
    fork = thread.update(NOTE, at=thread.before("b"))
    thread.resume(fork)
    thread.resume(fork)
    sources = [snapshot.metadata["source"] for snapshot in thread.history(limit=4)]
    assert sources == ["loop", "fork", "loop", "update"]


def test_an_update_at_an_unknown_checkpoint_is_refused(rig):
    thread = rig.thread(rig.build("START>a"))
    thread.start()
    with pytest.raises(UnknownCheckpointError, match="no-such-id"):
        thread.update(NOTE, at=thread.where(checkpoint_id="no-such-id"))
    assert thread.trail == ["a"]


def test_a_command_as_input_updates_a_paused_step_and_keeps_its_finished_work(rig):
    thread = rig.thread(rig.build("START>b START>c", c=ask("pay")))
    thread.start()
    result = thread.invoke(Command(resume="yes", update={"item": 7}))
    assert result == {"trail": ["b", "pay=yes"], "item": 7}
    assert rig.ran.count("b") == 1


def test_two_waiting_nodes_can_be_stood_in_for_one_after_the_other(rig):
    thread = rig.thread(rig.build("START>b>d START>c>d", b=ask("size"), c=ask("pay")))
    thread.start()
    thread.update({"trail": ["size by hand"]}, "b")
    thread.update({"trail": ["pay by hand"]}, "c")
    assert thread.resume()["trail"] == ["size by hand", "pay by hand", "d"]


def test_sends_can_be_stood_in_for_one_after_the_other(rig):
    builder = rig.build("gate>total", gate=lambda number: {"trail": [interrupt(number)]})
    builder.add_conditional_edges(START, lambda state: [Send("gate", n) for n in (1, 2, 3)])
    thread = rig.thread(builder)
    thread.start()
    ids = thread.ids
    thread.update({"trail": ["second"]}, "gate", task_id=thread.state().tasks[1].id)
    thread.update(NOTE)
    assert thread.state().next == ("gate", "gate")
    result = thread.answer({ids[1]: "first", ids[3]: "third"})
    assert result["trail"] == ["second", "note", "first", "third", "total"]


def test_an_update_after_a_parallel_step_keeps_a_begun_task_that_the_other_node_led_to(rig):
    thread = rig.thread(rig.build("START>a>x START>b>y", y=ask("pay")))
    thread.start()
    thread.update(NOTE, "a")
    assert thread.answer("yes")["trail"] == ["a", "b", "x", "note", "pay=yes"]
