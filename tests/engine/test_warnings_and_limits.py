"""Whatever would hide, repeat or refuse work says so, and names the key or the node."""

import sys
from typing import TypedDict

import httpx
import pydantic
import pytest

from forkpoint.errors import ForkpointWarning, GraphRecursionError
from forkpoint.func import task
from forkpoint.graph import START, StateGraph
from forkpoint.types import Command, Send, interrupt
from support.calling_styles import Shared, Trail, ask, node

pytestmark = pytest.mark.filterwarnings("error::forkpoint.errors.ForkpointWarning")


class Renamed(TypedDict, total=False):
    thing: str


def test_a_stored_key_that_the_schema_lacks_is_named_and_kept(rig):
    def wait(state):
        interrupt("go?")

    thread = rig.thread(rig.build("START>a", a=wait))
    thread.start(item="precious")
    with pytest.warns(ForkpointWarning) as caught:
        thread.under(rig.build("START>a", Renamed, a=wait)).answer(True)
    assert any("'item'" in str(warning.message) for warning in caught)
    assert thread.state().values["item"] == "precious"


def test_a_key_that_an_upgrade_renames_is_not_warned_about(rig):
    thread = rig.thread(rig.build("START>a"))
    thread.start(item="precious")
    builder = rig.build("START>a", Renamed, a=lambda state: state)
    upgraded = thread.under(builder, upgrade_state=lambda values: {"thing": values["item"]})
    assert upgraded.invoke({}) == {"thing": "precious"}


@pytest.mark.parametrize("inside", ["subgraph", "nested subgraph", "task"])
def test_an_update_at_a_pause_names_the_work_that_will_run_again(rig, inside):
    charge = task(rig.function(lambda state: None, "charge"))

    def pay(state):
        yield rig.result(charge(state))
        return ask("ok?")(state)

    action = pay
    if inside != "task":
        action = rig.build("START>charge>approve", Shared, approve=ask("ok?")).compile()
    if inside == "nested subgraph":
        action = rig.build("START>middle", Shared, middle=action).compile()
    thread = rig.thread(rig.build("START>begin>pay", Shared, pay=action))
    thread.start()
    with pytest.warns(ForkpointWarning, match="'pay'.*'charge'"):
        thread.update({"item": 1})
    thread.answer("yes")
    assert rig.ran.count("charge") == 2


def test_an_update_that_repeats_nothing_is_quiet(rig):
    inner = rig.build("START>charge>approve", Shared, approve=ask("ok?")).compile()
    thread = rig.thread(rig.build("START>pay>end", Shared, pay=inner))
    thread.start()
    thread.update({"item": 1}, "pay")
    assert thread.resume()["trail"] == ["end"]


def test_an_answer_that_its_schema_refuses_leaves_the_thread_paused(rig):
    builder = rig.build("START>a", a=lambda state: {"item": interrupt("n?", response_schema=int)})
    thread = rig.thread(builder)
    thread.start()
    with pytest.raises(pydantic.ValidationError):
        thread.answer("many")
    assert (thread.status, thread.questions) == ("paused", ["n?"])
    assert thread.answer("3")["item"] == 3


def refused(state):
    httpx.Response(429, request=httpx.Request("GET", "http://localhost")).raise_for_status()


@pytest.mark.parametrize(
    ("fail", "detail"),
    [
        (refused, lambda error: (str(error), error.response.status_code)),
        (
            lambda _: pydantic.TypeAdapter(list[int]).validate_python(["x"]),
            lambda e: e.errors()[0]["loc"],
        ),
        (lambda _: open("/no/such/file"), lambda error: (str(error), error.errno)),  # noqa: SIM115
        (lambda _: {}[sys], lambda error: len(error.args)),
    ],
    ids=["holds a response", "compiled class", "built in", "unstorable argument"],
)
def test_an_error_handler_gets_the_same_error_after_a_pause(rig, fail, detail):
    seen = []

    def handler(state, error):
        seen.append((type(error.error), detail(error.error)))
        interrupt("go on?")

    thread = rig.thread(rig.build("START>a", a=node(fail, error_handler=handler)))
    thread.start()
    thread.answer(True)
    assert seen[0] == seen[1]
    assert rig.ran == ["a"]


def nested(depth):
    graph = StateGraph(Trail).add_node("n", lambda state: {"item": "deepest"})
    for _ in range(depth):
        graph = StateGraph(Trail).add_node("n", graph.add_edge(START, "n").compile())
    return graph.add_edge(START, "n")


@pytest.mark.slow
def test_subgraphs_nest_up_to_a_stated_limit(rig):
    assert rig.thread(nested(150)).start()["item"] == "deepest"
    with pytest.raises(GraphRecursionError, match=r"'n'.*150 levels"):
        rig.thread(nested(200)).start()


def test_answering_many_questions_takes_work_in_proportion(async_rig):
    def calls(count):
        async def question(number):
            return {"trail": [interrupt(number)]}

        builder = StateGraph(Trail).add_node(question)
        builder.add_conditional_edges(START, lambda _: [Send("question", n) for n in range(count)])
        thread, events = async_rig.thread(builder), []
        answers = {asked.id: asked.value for asked in thread.start()["__interrupt__"]}
        sys.settrace(trace := lambda *_: events.append(None) or trace)
        try:
            assert thread.invoke(Command(resume=answers))["trail"] == list(range(count))
        finally:
            sys.settrace(None)
        return len(events)

    assert calls(400) < 4.4 * calls(100)
