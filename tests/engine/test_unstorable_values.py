"""A value comes back exactly, or is refused by its path and leaves the thread usable."""

import collections
import datetime
import decimal
import ipaddress
import re
import zoneinfo
from typing import Annotated, TypedDict

import numpy
import pydantic
import pytest

from forkpoint.errors import UnstorableValueError
from forkpoint.func import task
from forkpoint.types import Command, Send, interrupt
from support.calling_styles import Shared, ask, asked


def bad():
    return {"clients": [1, object()]}


def refused():
    return pytest.raises(UnstorableValueError, match=re.escape("['clients'][1]"))


def bad_once():
    values = [{"clients": []}, bad()]
    return lambda: values.pop() if len(values) > 1 else values[0]


def test_values_come_back_exactly(rig, open_saver):
    values = [
        (4, "a"),
        {("lhr", "jfk")},
        {1: True},
        2**70,
        collections.defaultdict(list, a=[1]),
        collections.deque([1], maxlen=2),
        datetime.datetime(2025, 10, 26, 2, 30, fold=1, tzinfo=zoneinfo.ZoneInfo("Europe/Berlin")),
        decimal.Decimal("1.10"),
        ipaddress.ip_address("192.0.2.1"),
        re.compile("a+", re.IGNORECASE),
        pydantic.SecretStr("s"),
        numpy.arange(3, dtype="int8"),
    ]
    builder = rig.build("START>a", a=lambda state: {"item": values})
    thread = rig.thread(builder, open_saver())
    thread.start()
    reopened = rig.thread(builder, open_saver())
    assert repr(reopened.state(thread.config).values["item"]) == repr(values)


def test_a_first_input_is_refused_and_creates_nothing(rig, saver):
    thread = rig.thread(rig.build("START>a"), saver)
    with refused():
        thread.start(item=bad())
    assert (thread.history(), thread.status, rig.ran) == ([], None, [])
    assert thread.start()["trail"] == ["a"]


@pytest.mark.parametrize(
    "attempt",
    [
        lambda thread: thread.start(item=bad()),
        lambda thread: thread.answer(bad()),
        lambda thread: thread.answer({thread.ids["pay"]: bad()}),
        lambda thread: thread.update({"item": bad()}),
        lambda thread: thread.update({"item": bad()}, "gate"),
        lambda thread: thread.invoke(Command(resume="no", update={"item": bad()})),
        lambda thread: thread.invoke(Command(goto=Send("gate", bad()))),
    ],
    ids=["input", "answer", "answer by id", "update", "update as node", "command", "send"],
)
def test_what_a_caller_gives_is_refused_and_the_pause_stands(rig, attempt):
    thread = rig.thread(rig.build("START>gate", gate=ask("pay")))
    thread.start()
    history = thread.history()
    with refused():
        attempt(thread)
    assert (thread.history(), thread.status) == (history, "paused")
    assert thread.answer("yes") == {"trail": ["pay=yes"]}


def producer(rig, where):
    value = bad_once()
    fetch = task(rig.function(value))
    inner = rig.build("START>inner", Shared, inner=lambda state: {"item": value()}).compile()
    idle = rig.build("START>idle", Shared).compile()

    def from_task(state):
        yield rig.result(fetch())

    def into_subgraph(state):
        yield rig.inside(idle, "invoke", {"item": value()})

    return {
        "write": lambda state: {"item": value()},
        "reduced write": lambda state: {"trail": [value()]},
        "edit": lambda state: state["item"].append(value()),
        "send": lambda state: Command(goto=Send("end", value())),
        "task result": from_task,
        "subgraph input": into_subgraph,
        "subgraph write": inner,
    }[where]


@pytest.mark.parametrize("durability", ["sync", "exit"])
@pytest.mark.parametrize("edges", ["START>a>b end", "START>a>b a>c end"], ids=["alone", "parallel"])
@pytest.mark.parametrize(
    "where",
    ["write", "reduced write", "edit", "send", "task result", "subgraph input", "subgraph write"],
)
@pytest.mark.filterwarnings("ignore:In-place edits")
def test_what_a_node_gives_is_refused_and_the_node_can_run_again(rig, where, edges, durability):
    thread = rig.thread(rig.build(edges, Shared, b=producer(rig, where)))
    with refused():
        thread.invoke({"item": []}, durability=durability)
    failed = thread.state()
    assert "b" in failed.next
    assert "['clients'][1]" in failed.tasks[0].error
    assert (failed.values["item"], thread.status) == ([], "failed")
    thread.resume()
    assert (thread.status, rig.ran.count("a")) == ("done", 1)


@pytest.mark.parametrize("nested", [False, True])
def test_a_question_is_refused_and_can_be_asked_again(rig, nested):
    value = bad_once()
    builder = rig.build("START>gate", gate=lambda state: {"item": interrupt(value())})
    thread = rig.thread(rig.build("START>inner", inner=builder.compile()) if nested else builder)
    with refused():
        thread.start()
    assert (thread.questions, thread.status) == ([], "failed")
    assert asked(thread.resume()) == [{"clients": []}]
    assert thread.answer("yes")["item"] == "yes"


def test_a_routers_send_is_refused_and_the_thread_goes_on(rig):
    value = bad_once()
    builder = rig.build("START>a b").add_conditional_edges("a", lambda state: Send("b", value()))
    thread = rig.thread(builder)
    with refused():
        thread.start()
    assert thread.resume()["trail"] == ["a", "b"]


def test_a_reducers_result_is_refused_and_the_thread_goes_on(rig):
    value = bad_once()

    class State(TypedDict):
        item: Annotated[dict, lambda old, new: value()]

    thread = rig.thread(rig.build("START>a", State, a=lambda state: {"item": {}}))
    with refused():
        thread.invoke({})
    assert thread.resume() == {"item": {"clients": []}}


def test_without_a_saver_any_value_will_do(rig):
    value = bad()
    assert rig.thread(rig.build("START>a").compile()).start(item=value)["item"] is value
