"""Forks in subgraphs, at interrupts and in the functional API, and runs that are stopped."""

import pytest

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.func import entrypoint, task
from forkpoint.runtime import RunControl
from forkpoint.timeline import Timeline
from forkpoint.types import Command, interrupt
from support.graphs import State, in_sequence
from support.histories import chain, on

pytestmark = pytest.mark.usefixtures("engine")


def timeline_of(graph):
    return Timeline(MemorySaver(), graph)


def test_a_fork_two_subgraphs_deep_runs_only_what_follows():
    ran = []
    inner = chain(a=lambda s: ran.append("a"), b=lambda s: {"value": 10 // s["n"]})
    timeline = timeline_of(chain(outer=chain(x=lambda s: ran.append("x"), inner=inner), z={}))
    assert timeline.run("t", {"n": 0}).status == "failed"
    assert timeline.fork("t@b", "one", set={"n": 2}).values["value"] == 5
    assert timeline.fork("t@one:b", set={"n": 5}).values["value"] == 2
    assert timeline.resume("t").error.type == "ZeroDivisionError"
    assert ran == ["x", "a"]


def test_a_subgraphs_own_memory_follows_the_branch():
    class Memory(State, total=False):
        count: int

    def count(state):
        return {"count": state.get("count", 0) + 1, "value": state.get("count", 0) + 1}

    app = chain(MemorySaver(), inner=in_sequence(Memory, {"add": count}).compile(checkpointer=True))
    timeline = Timeline(app.checkpointer, app)
    assert [app.invoke({"n": 0}, on())["value"] for _ in "ab"] == [1, 2]
    assert timeline.replay("t@inner", "again").values["value"] == 2
    assert timeline.fork("t@add", "ten", set={"count": 10}).values["value"] == 11
    assert app.invoke({"n": 0}, on())["value"] == 3
    timeline.checkout("t@ten")
    assert app.invoke({"n": 0}, on())["value"] == 12
    timeline.checkout("t@main")
    assert app.invoke({"n": 0}, on())["value"] == 4


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_fork_at_an_interrupt_asks_again_and_leaves_the_first_question_open(is_nested):
    def ask(state):
        return {"value": [state["n"], interrupt(state["n"])]}

    app = chain(MemorySaver(), **({"inner": chain(ask=ask)} if is_nested else {"ask": ask}))
    app.invoke({"n": 1}, on())
    timeline = Timeline(app.checkpointer, app)
    assert [q.value for q in timeline.fork("t@ask", "two", set={"n": 2}).questions] == [2]
    assert timeline.resume("t@two", "b").values["value"] == [2, "b"]
    assert app.invoke(Command(resume="a"), on())["value"] == [1, "a"]
    assert timeline.replay("t@main:ask", recorded=True).values["value"] == [1, "a"]


def test_an_entrypoint_resumes_without_its_finished_tasks_and_replays_with_them():
    ran = []

    @task
    def double(number):
        ran.append(number)
        return 2 * number

    @entrypoint()
    def flow(number):
        return double(number).result() + interrupt("plus?")

    timeline = timeline_of(flow)
    assert [q.value for q in timeline.run("t", 4).questions] == ["plus?"]
    assert (timeline.resume("t", 1).values, ran) == (9, [4])
    assert timeline.replay("t@flow", "again").status == "paused"
    assert (timeline.resume("t@again", 2).values, ran) == (10, [4, 4])


def test_a_drained_branch_pauses_and_resumes():
    control = RunControl()
    timeline = timeline_of(chain(a=lambda s: control.request_drain(), b={"log": ["b"]}))
    timeline.run("t", {"n": 0})
    control = RunControl()
    drained = timeline.replay("t@a", "slow", control=control)
    assert (drained.status, drained.nodes) == ("paused", ("a",))
    assert [branch.status for branch in timeline.branches("t")] == ["done", "paused"]
    assert timeline.resume("t@slow").nodes == ("b",)
