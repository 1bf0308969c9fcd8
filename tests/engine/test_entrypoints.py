"""@entrypoint and @task."""

import pytest

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.func import entrypoint, task
from forkpoint.types import interrupt
from support.calling_styles import AT_ONCE, asked, failing


def workflow(rig, body, saver=None, **options):
    decorate = entrypoint(checkpointer=saver or MemorySaver(), **options)
    return rig.thread(decorate(rig.function(body)))


def doubling(rig):
    return task(rig.function(lambda number: number * 2, "double"))


def test_results_are_reused_on_resume_and_computed_again_on_replay(rig, saver):
    double = doubling(rig)

    def flow(number):
        first, second = double(number), double(number + 1)
        return (yield rig.result(first)), (yield rig.result(second)), interrupt("go")

    thread = workflow(rig, flow, saver)
    assert asked(thread.invoke(1)) == ["go"]
    assert thread.answer("yes") == (2, 4, "yes")
    assert rig.take_ran() == ["double"] * 2
    assert asked(thread.resume(thread.before("flow"))) == ["go"]
    assert rig.take_ran() == ["double"] * 2


@pytest.mark.parametrize("retried", [False, True])
def test_finished_tasks_are_not_repeated_after_a_failure(rig, retried):
    double, flaky = doubling(rig), task(rig.function(failing(str), "flaky"))

    def flow(number):
        return (yield rig.result(flaky((yield rig.result(double(number))))))

    thread = workflow(rig, flow, retry_policy=AT_ONCE if retried else None)
    if not retried:
        with pytest.raises(ConnectionError):
            thread.invoke(2)
    assert thread.invoke(2 if retried else None) == "4"
    assert rig.ran == ["double", "flaky", "flaky"]


def test_a_task_has_its_own_retries_and_can_call_tasks(rig):
    double, outage = doubling(rig), failing(str, 2)

    def outer(number):
        return outage((yield rig.result(double(number))))

    retried = task(retry_policy=AT_ONCE)(rig.function(outer, "outer"))

    def flow(number):
        return (yield rig.result(retried(number)))

    assert workflow(rig, flow).invoke(2) == "4"
    assert rig.ran == ["outer", "double", "outer", "outer"]


def test_each_call_of_a_task_that_asks_gets_its_own_answer(rig):
    question = task(rig.function(interrupt, "question"))

    def flow(names):
        answers = []
        for name in names:
            answers.append((yield rig.result(question(name))))
        return answers

    thread = workflow(rig, flow)
    thread.invoke(["size", "pay"])
    assert asked(thread.answer(None)) == ["pay"]
    assert thread.answer("card") == [None, "card"]
    assert len(rig.ran) == 4


def test_a_subgraph_in_a_task_resumes_where_it_paused(rig):
    inner = rig.build("START>a>gate", gate=lambda state: {"item": interrupt("pay")}).compile()

    def call(state):
        return (yield rig.inside(inner, "invoke", state))

    called = task(rig.function(call))

    def flow(state):
        return (yield rig.result(called(state)))

    thread = workflow(rig, flow)
    thread.invoke({})
    assert thread.answer("yes") == {"trail": ["a"], "item": "yes"}
    assert rig.ran == ["a", "gate", "gate"]


def test_final_separates_the_result_from_the_next_runs_previous(rig, saver):
    def total(number, *, previous=None):
        return entrypoint.final(value=previous, save=(previous or 0) + number)

    thread = workflow(rig, total, saver)
    assert [thread.invoke(number) for number in (1, 2, 3)] == [None, 1, 3]
    assert thread.state().values == 3


def test_a_stream_has_each_tasks_result_and_then_the_workflows(rig):
    double = doubling(rig)

    def flow(number):
        return (yield rig.result(double(number))) + 1

    assert list(workflow(rig, flow).stream(1)) == [{"double": 2}, {"flow": 3}]


def test_a_task_that_nobody_waits_for_ends_before_the_run(rig):
    double = doubling(rig)
    assert workflow(rig, lambda number: double(number) and "started").invoke(1) == "started"
    assert rig.ran == ["double"]


def test_a_task_outside_a_run_is_refused(rig):
    with pytest.raises(RuntimeError, match=r"'double'.*inside a running"):
        doubling(rig)(1)
