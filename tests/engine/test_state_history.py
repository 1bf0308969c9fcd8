"""What get_state and get_state_history show, and replaying from it."""

import copy
import pickle
from datetime import datetime

import pytest

from forkpoint.graph import END
from forkpoint.types import StateSnapshot
from support.calling_styles import ask, failing


def steps(snapshots):
    return [snapshot.metadata["step"] for snapshot in snapshots]


def test_two_runs_of_a_chain(rig, saver):
    thread = rig.thread(rig.build("START>a>b"), saver)
    thread.invoke({"trail": ["input"]})
    history = thread.history()
    assert [
        (s.metadata["step"], s.metadata["source"], s.next, s.values["trail"]) for s in history
    ] == [
        (2, "loop", (), ["input", "a", "b"]),
        (1, "loop", ("b",), ["input", "a"]),
        (0, "loop", ("a",), ["input"]),
        (-1, "input", ("__start__",), []),
    ]
    assert [s.parent_config for s in history] == [*(s.config for s in history[1:]), None]
    assert [s.tasks[0].result["trail"] for s in history[1:]] == [["b"], ["a"], ["input"]]
    assert datetime.fromisoformat(history[0].created_at).tzinfo is not None
    thread.start()
    assert steps(thread.history(filter={"source": "input"})) == [3, -1]


@pytest.mark.parametrize(("durability", "kept"), [("async", [2, 1, 0, -1]), ("exit", [2])])
def test_weaker_durability_has_stored_the_end_when_the_run_returns(rig, saver, durability, kept):
    thread = rig.thread(rig.build("START>a>b"), saver)
    thread.invoke({}, durability=durability)
    assert (steps(thread.history()), thread.trail) == (kept, ["a", "b"])


@pytest.mark.parametrize("durability", ["async", "exit"])
def test_weaker_durability_keeps_pauses_and_failures(rig, saver, durability):
    inner = rig.build("START>b>gate", gate=failing(ask("pay"))).compile()
    thread = rig.thread(rig.build("START>a>inner", inner=inner), saver)
    thread.invoke({}, durability=durability)
    with pytest.raises(ConnectionError):
        thread.answer("yes", durability=durability)
    assert thread.resume(durability=durability)["trail"][-2:] == ["b", "pay=yes"]
    assert rig.ran == ["a", "b", "gate", "gate", "gate"]


def test_by_default_a_step_is_committed_before_the_next_starts(rig, open_saver):
    def look(state):
        return {"item": reader.app.get_state(thread.config).values["trail"]}

    builder = rig.build("START>a>look", look=look)
    thread, reader = rig.thread(builder, open_saver()), rig.thread(builder, open_saver())
    assert thread.start()["item"] == ["a"]


def long_thread(rig, saver):
    builder = rig.build("START>a", a=lambda state: {"item": state["item"] + 1})
    builder.add_conditional_edges("a", lambda state: END if state["item"] % 70 == 0 else "a")
    thread = rig.thread(builder, saver)
    thread.invoke({"item": 0}, {**thread.config, "metadata": {"turn": 1}})
    thread.invoke({}, {**thread.config, "metadata": {"turn": 2}})
    return thread


def test_filter_before_and_limit_work_across_pages(rig, saver):
    thread = long_thread(rig, saver)
    history = thread.history()
    assert steps(history) == list(range(142, -2, -1))
    assert thread.history(limit=70) == history[:70]
    assert thread.history(limit=0) == thread.history(before=history[-1].config) == []
    assert thread.history(before=history[5].config, limit=3) == history[6:9]
    assert steps(thread.history(filter={"turn": 1}, limit=2)) == [70, 69]
    assert steps(thread.history(filter={"turn": 2, "source": "input"})) == [71]
    assert steps(thread.history(filter={"step": 3}, before=history[100].config)) == [3]
    assert thread.history(history[9].config) == [history[9]]


def test_a_thread_can_be_written_while_its_history_is_being_read(rig, saver):
    thread = long_thread(rig, saver)
    reading = rig.iterate(thread.app, "get_state_history", thread.config)
    first = next(reading)
    thread.update({"item": 70})
    assert steps([first, *reading]) == list(range(142, -2, -1))


def test_snapshots_work_after_their_saver_is_closed(rig, saver):
    inner = rig.build("START>gate", gate=ask("pay")).compile()
    thread = rig.thread(rig.build("START>a>inner", inner=inner), saver)
    thread.invoke({"item": "x" * 5000}, {**thread.config, "metadata": {"note": "y" * 5000}})
    expected, unread = [tuple(snapshot) for snapshot in thread.history()], thread.history()
    saver.delete_thread(thread.id)
    saver.close()
    assert [tuple(snapshot) for snapshot in unread] == expected


def test_a_snapshot_from_a_history_is_a_named_tuple(rig):
    thread = rig.thread(rig.build("START>a"))
    thread.start()
    snapshot, head = thread.history()[0], thread.state()
    values, following, *_ = snapshot
    assert isinstance(snapshot, StateSnapshot)
    assert (values, following) == snapshot[:2] == ({"trail": ["a"]}, ())
    assert snapshot == head == StateSnapshot(*snapshot) == StateSnapshot(**snapshot._asdict())
    assert tuple(head) == snapshot != thread.history()[1]
    assert snapshot._replace(next=("a",)) == head._replace(next=("a",))
    assert copy.deepcopy(snapshot) == pickle.loads(pickle.dumps(snapshot)) == head
    assert (len(snapshot), snapshot[-1], repr(snapshot)) == (8, (), repr(head))


def test_an_unknown_thread_or_checkpoint_reads_as_empty(rig, saver):
    thread = rig.thread(rig.build("START>a"), saver)
    assert thread.state() == StateSnapshot({}, (), thread.config, None, None, None, (), ())
    thread.start()
    unknown = thread.where(checkpoint_id="no-such-id")
    assert (thread.state(unknown).metadata, thread.history(unknown)) == (None, [])


def test_a_replay_forks_and_runs_only_later_nodes(rig, saver):
    thread = rig.thread(rig.build("START>a>b>d a>c>d"), saver)
    result, old = thread.start(), thread.history()
    rig.ran.clear()
    assert thread.resume(thread.before("b")) == result
    assert sorted(rig.ran) == ["b", "c", "d"]
    *new, fork = thread.history()[: -len(old)]
    assert (steps([*new, fork]), fork.metadata["source"]) == ([4, 3, 2], "fork")
    assert fork.parent_config == thread.before("b")
    assert thread.history()[-len(old) :] == old


def test_a_finished_thread_forks_only_when_its_checkpoint_is_named(rig):
    thread = rig.thread(rig.build("START>a"))
    result = thread.start()
    assert (thread.resume(), len(thread.history())) == (result, 3)
    assert thread.resume(thread.state().config) == result
    assert (thread.state().metadata["source"], rig.ran) == ("fork", ["a"])


def test_a_replay_of_the_input_checkpoint_applies_the_input_once(rig):
    thread = rig.thread(rig.build("START>a"))
    thread.invoke({"trail": ["input"]})
    assert thread.resume(thread.history()[-1].config) == {"trail": ["input", "a"]}


def test_new_input_at_a_past_checkpoint_branches_from_start(rig, saver):
    thread = rig.thread(rig.build("START>a>b"), saver)
    thread.start()
    old = thread.state()
    assert thread.invoke({"trail": ["new"]}, thread.before("b"))["trail"] == ["a", "new", "a", "b"]
    assert thread.state(old.config) == old


def test_a_run_that_fails_at_step_8_is_fixed_from_step_8(rig, saver):
    names = [f"step{number}" for number in range(1, 11)]

    def eighth(state):
        return {"item": float(state["item"]), "trail": ["step8"]}

    thread = rig.thread(rig.build(">".join(["START", *names]), step8=eighth), saver)
    with pytest.raises(ValueError, match="1,200"):
        thread.start(item="1,200")
    failed = thread.state()
    rig.ran.clear()
    assert thread.resume(thread.update({"item": "1200"}, at=failed.config))["trail"] == names
    assert rig.ran == names[7:]
    assert thread.state(failed.config).values == failed.values
