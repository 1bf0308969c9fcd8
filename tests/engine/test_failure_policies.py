"""Retries, error handlers and timeouts."""

import asyncio
import threading

import pytest

from forkpoint.errors import ForkpointWarning, NodeError, NodeTimeoutError
from forkpoint.graph import START
from forkpoint.types import Command, Send, TimeoutPolicy
from support.calling_styles import AT_ONCE, Shared, ask, asked, failing, mark, node
from support.graphs import PATIENCE


@pytest.mark.parametrize(
    ("error", "attempts"),
    [(ConnectionError, 3), (Exception, 3)]
    + [(error, 1) for error in (ValueError, KeyError, RuntimeError, OSError, TimeoutError)],
)
def test_the_default_policy_retries_only_what_may_pass(rig, error, attempts):
    thread = rig.thread(
        rig.build("START>a", a=node(failing(mark("a"), 9, error), retry_policy=AT_ONCE))
    )
    with pytest.raises(error):
        thread.start()
    assert rig.ran == ["a"] * attempts


@pytest.mark.parametrize("rule", [KeyError, (OSError, KeyError), lambda error: True])
def test_the_first_policy_that_covers_an_error_decides(rig, rule):
    policies = [AT_ONCE, AT_ONCE._replace(retry_on=rule, max_attempts=5)]
    builder = rig.build("START>a", a=node(failing(mark("a"), 4, KeyError), retry_policy=policies))
    assert rig.thread(builder).start()["trail"] == ["a"]
    assert len(rig.ran) == 5


def test_attempts_are_numbered_and_share_an_idempotency_key_until_a_fork(rig):
    seen, outage = [], failing(lambda state: None, 3)

    def charge(state, runtime):
        seen.append((runtime.execution_info.node_attempt, runtime.idempotency_key))
        outage(state)

    thread = rig.thread(rig.build("START>a", a=charge).set_node_defaults(retry_policy=AT_ONCE))
    with pytest.raises(ConnectionError):
        thread.start()
    thread.resume()
    thread.resume(thread.before("a"))
    attempts, keys = zip(*seen, strict=True)
    assert attempts == (1, 2, 3, 1, 1)
    assert [key == keys[0] for key in keys] == [True, True, True, True, False]


def test_retrying_a_subgraph_does_not_repeat_its_finished_nodes(rig):
    inner = rig.build("START>a>b", b=failing(mark("b"))).compile()
    rig.thread(rig.build("START>inner", inner=node(inner, retry_policy=AT_ONCE))).start()
    assert rig.ran == ["a", "b", "b"]


def test_a_question_is_neither_retried_nor_handled(rig):
    policy = AT_ONCE._replace(retry_on=Exception)
    gate = node(ask("pay"), retry_policy=policy, error_handler=mark("handled"))
    assert asked(rig.thread(rig.build("START>gate", gate=gate)).start()) == ["pay"]
    assert rig.ran == ["gate"]


def explain(state, error: NodeError):
    return {"trail": [f"{error.node}: {error.error!r}"]}


def test_a_handler_runs_after_the_retries_and_in_place_of_the_edges(rig):
    charge = node(failing(mark("a"), 9), retry_policy=AT_ONCE, error_handler=rig.function(explain))
    thread = rig.thread(rig.build("START>a>b", a=charge))
    update = {"trail": ["a: ConnectionError('the service is down')"]}
    assert list(thread.stream({})) == [{"__error_handler__a": update}]
    assert (rig.ran, thread.status) == (["a"] * 3, "done")
    assert "service is down" in thread.history()[1].tasks[0].error


def test_a_default_handler_can_choose_the_next_node_beside_a_parallel_task(rig):
    builder = rig.build("START>a>ship START>b refund", a=failing(mark("a")))
    builder.set_node_defaults(error_handler=lambda state: Command(goto="refund"))
    assert rig.thread(builder).start()["trail"] == ["b", "refund"]


def test_a_handler_can_ask_without_the_node_running_again(rig):
    def handler(state, error: NodeError):
        return {"trail": ask("refund")(state)["trail"] + explain(state, error)["trail"]}

    thread = rig.thread(rig.build("START>a", a=node(failing(mark("a")), error_handler=handler)))
    assert asked(thread.start()) == ["refund"]
    assert thread.status == "paused"
    assert thread.answer(1)["trail"] == ["refund=1", "a: ConnectionError('the service is down')"]
    assert rig.ran == ["a"]


def test_the_answer_to_a_handler_is_not_lost_after_an_update(rig):
    builder = rig.build("START>a", a=node(failing(mark("a"), 9), error_handler=ask("refund")))
    thread = rig.thread(builder)
    thread.start()
    thread.update({"item": 1})
    assert thread.answer("yes")["trail"] == ["refund=yes"]


def test_a_failing_handler_leaves_the_thread_resumable(rig):
    handler = failing(mark("handled"), error=KeyError)
    thread = rig.thread(rig.build("START>a", a=node(failing(mark("a"), 9), error_handler=handler)))
    with pytest.raises(KeyError):
        thread.start()
    assert thread.resume()["trail"] == ["handled"]
    assert rig.ran == ["a"]


def test_a_breakpoint_before_a_handler_says_that_it_will_not_pause(rig):
    builder = rig.build("START>a", a=node(failing(mark("a")), error_handler=mark("handled")))
    with pytest.warns(ForkpointWarning, match=r"Call interrupt\(\) in the handler"):
        rig.thread(builder, interrupt_before=["__error_handler__a"])


def test_a_parents_handler_takes_a_subgraphs_failure(rig):
    inner = rig.build("START>a", Shared, a=failing(mark("a"))).compile()
    thread = rig.thread(rig.build("START>inner", Shared, inner=node(inner, error_handler=explain)))
    assert thread.start()["trail"] == ["inner: ConnectionError('the service is down')"]


async def hang(state):
    """Never returns, so a timeout fires however slow the machine is."""
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    ("timeout", "kind"), [(0.01, "run"), (TimeoutPolicy(idle_timeout=0.01), "idle")]
)
def test_a_timeout_fails_the_node_and_leaves_the_thread_resumable(async_rig, timeout, kind):
    thread = async_rig.thread(async_rig.build("START>a", a=node(hang, timeout=timeout)))
    with pytest.raises(NodeTimeoutError) as caught:
        thread.start()
    assert (caught.value.node, caught.value.kind) == ("a", kind)
    assert "NodeTimeoutError" in thread.state().tasks[0].error
    assert thread.under(async_rig.build("START>a")).resume()["trail"] == ["a"]


def test_a_timeout_is_retried_and_then_handled(async_rig):
    slow = node(hang, timeout=0.01, retry_policy=AT_ONCE, error_handler=explain)
    (said,) = async_rig.thread(async_rig.build("START>a", a=slow)).start()["trail"]
    assert said.startswith("a: NodeTimeoutError")


def test_a_sends_timeout_is_stored_with_it(async_rig):
    builder = async_rig.build("a", a=hang)
    builder.add_conditional_edges(START, lambda state: Send("a", 1, timeout=0.01))
    thread = async_rig.thread(builder, interrupt_before=["a"])
    thread.start()
    with pytest.raises(NodeTimeoutError):
        thread.resume()


def test_output_does_not_count_as_progress_when_only_heartbeats_do(async_rig):
    async def chatter(state, writer):
        while True:
            writer("still here")
            await asyncio.sleep(0)

    policy = TimeoutPolicy(idle_timeout=0.01, refresh_on="heartbeat")
    with pytest.raises(NodeTimeoutError, match="idle"):
        async_rig.thread(async_rig.build("START>a", a=node(chatter, timeout=policy))).start()


def test_a_timeout_on_a_sync_node_is_refused(rig):
    with pytest.raises(ValueError, match=r"'a'.*sync"):
        rig.build("START>a", a=node(rig.blocking(mark("a"), "a"), timeout=1)).compile()


def test_a_step_timeout_names_the_node_and_leaves_the_thread_resumable(rig):
    release = threading.Event()
    slow = rig.blocking(lambda state: release.wait(PATIENCE) and {"trail": ["a"]}, "a")
    thread = rig.thread(rig.build("START>a", a=slow))
    thread.app.step_timeout = 0.01
    with pytest.raises(TimeoutError, match="'a'"):
        thread.start()
    release.set()
    assert thread.status == "failed"
    thread.app.step_timeout = None
    assert thread.resume()["trail"] == ["a"]
