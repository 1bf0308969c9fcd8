"""Updates and forks where subgraphs meet parallel work, loops, Sends and failures."""

import pytest

from forkpoint.errors import GraphRecursionError
from forkpoint.graph import END, START
from forkpoint.types import Command, Send, interrupt
from support.calling_styles import Shared, ask, asked, failing, mark

NOTE = {"trail": ["note"]}


@pytest.fixture(params=[None, True])
def sub(request, rig):
    def compiled(edges, **nodes):
        return rig.build(edges, Shared, **nodes).compile(checkpointer=request.param)

    return compiled


def around(rig, inner):
    return rig.thread(rig.build("START>inner>end", Shared, inner=inner))


def inside(thread, index=0):
    return thread.state().tasks[index].state


@pytest.mark.parametrize("times", [1, 2])
def test_an_update_in_a_subgraph_keeps_its_finished_parallel_work(rig, sub, times):
    thread = around(rig, sub("START>a>b>d a>gate>d", gate=ask("size", "pay")))
    thread.start()
    thread.answer(1)
    for _ in range(times):
        thread.update(NOTE, at=inside(thread))
    assert thread.answer(2)["trail"] == ["a", "b", "note", "size=1", "pay=2", "d", "end"]
    assert rig.ran.count("b") == 1


def test_an_answer_in_a_subgraph_does_not_outlive_an_update_that_changes_its_question(rig, sub):
    def confirm(state):
        return {"trail": [interrupt(f"pay {state['item']}?"), interrupt("sure?")]}

    thread = around(rig, sub("START>gate", gate=confirm))
    thread.start(item=90)
    thread.answer("yes")
    thread.update({"item": 9000}, at=inside(thread))
    assert asked(thread.resume()) == ["pay 9000?"]


def test_an_update_in_a_subgraph_repairs_its_failure(rig, sub):
    thread = around(rig, sub("START>a>b", b=lambda state: {"item": float(state["item"])}))
    with pytest.raises(ValueError, match="1,200"):
        thread.start(item="1,200")
    thread.update({"item": "1200"}, at=inside(thread))
    assert thread.resume() == {"trail": ["a", "end"], "item": 1200}
    assert rig.ran == ["a", "b", "b", "end"]


def test_an_update_in_one_subgraph_leaves_its_siblings_question_open(rig, sub):
    nodes = {name: sub("START>gate", gate=ask(name)) for name in "ab"}
    thread = rig.thread(rig.build("START>a START>b", Shared, **nodes))
    thread.start()
    thread.update({"trail": ["by hand"]}, "gate", at=inside(thread))
    assert thread.questions == ["b"]
    assert thread.answer(2)["trail"] == ["by hand", "b=2"]


def test_the_id_of_a_question_that_an_update_skipped_answers_no_other(rig, sub):
    thread = around(rig, sub("START>size>pay", size=ask("size"), pay=ask("pay")))
    thread.start()
    skipped = thread.ids["size"]
    thread.update(None, "size", at=inside(thread))
    thread.resume()
    assert thread.ids["pay"] != skipped


def test_an_update_of_the_parent_reaches_the_result_of_a_paused_subgraph(rig):
    thread = around(rig, rig.build("START>a>gate", Shared, gate=ask("pay")).compile())
    thread.start(item="old")
    thread.update({"item": "new"})
    assert thread.answer("yes")["item"] == "new"


def test_a_command_for_the_parent_does_not_lose_an_update_in_its_subgraph(rig, sub):
    thread = around(rig, sub("START>a>gate", gate=ask("pay")))
    thread.start()
    thread.update(NOTE, at=inside(thread))
    thread.invoke(Command(update={"item": 1}))
    assert thread.answer("yes") == {"trail": ["a", "note", "pay=yes", "end"], "item": 1}


def test_a_replay_in_a_looping_subgraph_keeps_the_earlier_turns_answers(rig):
    inner = rig.build("START>gate", gate=ask("more"))
    inner.add_conditional_edges("gate", lambda s: END if "more=no" in s["trail"] else "gate")
    thread = around(rig, inner.compile())
    thread.start()
    where = inside(thread)
    for answer in (1, 2, "no"):
        thread.answer(answer)
    second = next(s.config for s in thread.history(where) if s.values["trail"] == ["more=1"])
    assert asked(thread.resume(second)) == asked(thread.answer(3)) == ["more"]
    assert thread.answer("no")["trail"] == ["more=1", "more=3", "more=no", "end"]


def test_a_replay_in_an_earlier_run_of_a_remembering_subgraph_rewinds_its_memory(rig):
    inner = rig.build("START>a>b").compile(checkpointer=True)

    def count(state):
        return {"item": len((yield rig.inside(inner, "invoke", {}))["trail"])}

    thread = rig.thread(rig.build("START>count", count=count))
    assert [thread.start()["item"] for _ in range(3)] == [2, 4, 6]
    rig.ran.clear()
    assert thread.resume(thread.before("b", thread.where(checkpoint_ns="count")))["item"] == 2
    assert rig.ran == ["count", "b"]
    assert thread.start()["item"] == 4


def test_parallel_sends_to_one_subgraph_each_resume_at_their_own_place(rig, sub):
    inner = sub("START>a>gate", gate=lambda state: ask(state["item"])(state))

    def each(state):
        return {"trail": (yield rig.inside(inner, "invoke", state))["trail"]}

    builder = rig.build("each", Shared, each=each)
    builder.add_conditional_edges(START, lambda s: [Send("each", {"item": q}) for q in "xy"])
    thread = rig.thread(builder)
    thread.start()
    assert thread.answer({id: q * 2 for q, id in thread.ids.items()})["trail"] == [
        "a",
        "x=xx",
        "y=yy",
    ]


def test_a_subgraph_that_hit_the_recursion_limit_goes_on(rig, sub):
    thread = around(rig, sub("START>a>b>c>d"))
    with pytest.raises(GraphRecursionError):
        thread.invoke({}, {**thread.config, "recursion_limit": 3})
    assert thread.resume()["trail"] == rig.ran == ["a", "b", "c", "d", "end"]


def test_a_subgraph_that_finished_is_not_run_again_when_its_caller_fails(rig, sub):
    inner, outage = sub("START>a"), failing(dict)

    def call(state):
        return outage((yield rig.inside(inner, "invoke", state)))

    thread = around(rig, call)
    with pytest.raises(ConnectionError):
        thread.start()
    assert thread.resume()["trail"] == ["a", "end"]
    assert rig.ran.count("a") == 1


def test_command_parent_beside_a_pause_is_kept(rig, sub):
    inner = sub("START>a", a=lambda state: Command(graph=Command.PARENT, goto="other"))
    thread = rig.thread(
        rig.build("START>inner START>gate other", Shared, inner=inner, gate=ask("go"))
    )
    thread.start()
    thread.update(NOTE)
    assert thread.answer(1)["trail"] == ["note", "go=1", "other"]
    assert rig.ran.count("a") == 1


def test_a_failure_beside_a_subgraph_repeats_none_of_its_finished_nodes(rig, sub):
    inner = sub("START>a>b>c>d")
    thread = rig.thread(rig.build("START>inner START>z", Shared, inner=inner, z=failing(mark("z"))))
    with pytest.raises(ConnectionError):
        thread.start()
    finished = thread.state(inside(thread)).values.get("trail", [])
    rig.ran.clear()
    assert thread.resume()["trail"] == ["a", "b", "c", "d", "z"]
    assert set(finished).isdisjoint(rig.ran)


def test_an_answer_can_be_changed_twice_at_an_old_pause_in_a_subgraph(rig, sub):
    thread = around(rig, sub("START>size>pay", size=ask("size"), pay=ask("pay")))
    thread.start()
    paused = thread.state(inside(thread)).config
    for size in (1, 2, 1):
        assert asked(thread.answer(size, paused)) == ["pay"]
        rig.ran.clear()
        assert (asked(thread.answer(size, paused)), rig.ran) == (["pay"], [])
    assert thread.answer("card")["trail"] == ["size=1", "pay=card", "end"]
