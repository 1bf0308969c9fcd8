"""Forks, replays, resumes and checkouts on named branches."""

import asyncio
import dataclasses
import itertools
import operator
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Annotated, Any, TypedDict

import pytest

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.errors import UnknownNodeError, UnknownPlaceError
from forkpoint.graph import START, StateGraph
from forkpoint.timeline import Timeline, replay_fixture
from forkpoint.types import Command, interrupt
from support.graphs import PATIENCE

pytestmark = pytest.mark.usefixtures("engine")

ORDER = {"configurable": {"thread_id": "order"}}


class State(TypedDict, total=False):
    amount: str
    item: Any
    done: Annotated[list, operator.add]


@dataclasses.dataclass(frozen=True)
class Line:
    price: int
    tags: tuple


def chain(saver, ran, **special):
    builder, before = StateGraph(State), START
    for name in ("read", "check", "pay", "ship"):

        def node(state, name=name):
            ran.append(name)
            return {"done": [name], **(special.get(name, lambda state: {})(state))}

        builder.add_node(name, special.get(f"{name}_graph", node)).add_edge(before, name)
        before = name
    return builder.compile(checkpointer=saver)


@pytest.fixture
def failed(saver):
    ran = []
    app = chain(saver, ran, pay=lambda state: {"item": float(state["amount"])})
    with pytest.raises(ValueError, match="could not convert"):
        app.invoke({"amount": "1,5", "item": [Line(3, ("a", "b"))]}, ORDER)
    ran.clear()
    return app, Timeline(saver, app), ran


def test_a_fork_runs_from_its_place_and_leaves_the_head_alone(failed):
    app, timeline, ran = failed
    before = list(app.get_state_history(ORDER))
    result = timeline.fork("order@pay", "fix", set={"amount": "1.5"})
    assert (result.status, result.branch, result.nodes) == ("done", "fix", ("pay", "ship"))
    assert ran == ["pay", "ship"]
    assert result.values["item"] == 1.5
    assert list(app.get_state_history(ORDER)) == before
    assert [thread.status for thread in timeline.threads()] == ["failed"]


def test_checkout_moves_the_head_and_can_move_it_back(failed):
    app, timeline, ran = failed
    timeline.fork("order", "fix", set={"amount": "2"})
    ran.clear()
    assert timeline.checkout("order@fix") == "main"
    assert app.get_state(ORDER).values["done"] == ["read", "check", "pay", "ship"]
    assert next(app.get_state_history(ORDER)) == app.get_state(ORDER)
    assert [thread.status for thread in timeline.threads()] == ["done"]
    assert timeline.checkout("order@main") == "fix"
    assert app.get_state(ORDER).next == ("pay",)
    assert [thread.status for thread in timeline.threads()] == ["failed"]
    assert ran == []


def test_a_checked_out_branch_follows_later_runs(failed):
    app, timeline, _ = failed
    timeline.fork("order", "fix", set={"amount": "2"})
    timeline.checkout("order@fix")
    app.invoke({"amount": "3"}, ORDER)
    timeline.checkout("order@main")
    timeline.checkout("order@fix")
    assert app.get_state(ORDER).values["item"] == 3.0


def test_checking_out_a_branch_of_a_branch_shows_its_whole_line(failed):
    app, timeline, _ = failed
    timeline.fork("order@check", "first", set={"amount": "2"})
    timeline.fork("order@first:ship", "second")
    timeline.checkout("order@second")
    history = list(app.get_state_history(ORDER))
    known = [snapshot.config for snapshot in history]
    assert all(snapshot.parent_config in known for snapshot in history[:-1])


def test_set_bypasses_reducers_and_reaches_into_objects(failed):
    _, timeline, _ = failed
    edits = {"done": ["only"], "item[0].price": 9, "item[-1].tags[1]": "z"}
    result = timeline.fork("order", set=edits)
    assert result.status == "failed"
    assert result.error.type == "ValueError"
    assert result.values == {"amount": "1,5", "done": ["only"], "item": [Line(9, ("a", "z"))]}


@pytest.mark.parametrize(
    ("path", "message"),
    [("amuont", "Did you mean 'amount'"), ("item[4]", "has 1 items"), ("item[0].prise", "'price'")],
)
def test_a_bad_edit_is_named_and_writes_nothing(failed, path, message):
    _, timeline, _ = failed
    with pytest.raises(UnknownPlaceError, match=message):
        timeline.fork("order", "fix", set={"amount": "1", path: 1})
    assert timeline.fork("order", "fix", run=False).status == "paused"


@pytest.mark.parametrize("name", ["7", "main", "pay", "a@b", "a:b", "", "x" * 65])
def test_a_name_that_would_be_misread_is_refused(failed, name):
    with pytest.raises(ValueError, match="named"):
        failed[1].fork("order", name)


def test_a_fork_that_was_not_run_resumes_on_its_branch(failed):
    app, timeline, ran = failed
    Timeline(app.checkpointer).fork("order", "later", set={"amount": "4"}, run=False)
    assert ran == []
    assert timeline.resume("order@later").nodes == ("pay", "ship")
    assert app.get_state(ORDER).next == ("pay",)


def test_the_wrong_app_is_refused_before_a_branch_exists(failed):
    app, timeline, _ = failed
    other = StateGraph(State).add_node("paye", lambda state: {}).add_edge(START, "paye")
    with pytest.raises(UnknownNodeError, match="Did you mean 'paye'"):
        Timeline(app.checkpointer, other).replay("order")
    assert timeline.replay("order").branch == "replay-1"


def test_replay_until_pauses_before_that_node(failed):
    _, timeline, ran = failed
    result = timeline.replay("order@read", until="pay")
    assert (result.status, ran) == ("paused", ["read", "check"])


def test_only_the_end_of_a_branch_resumes(failed):
    with pytest.raises(UnknownPlaceError, match="not the end of a branch"):
        failed[1].resume("order@check")


def test_a_question_is_answered_on_its_own_branch(saver):
    app = chain(saver, [], pay=lambda state: {"item": interrupt("pay?")})
    app.invoke({}, ORDER)
    timeline = Timeline(saver, app)
    trial = timeline.replay("order@check", "trial")
    assert [question.value for question in trial.questions] == ["pay?"]
    assert timeline.resume("order@trial", None).values["item"] is None
    assert app.get_state(ORDER).next == ("pay",)
    assert timeline.resume("order", "yes").values["item"] == "yes"
    with pytest.raises(ValueError, match="no open question"):
        timeline.resume("order", "again")


def test_a_fork_inside_a_subgraph_edits_that_state_and_the_parent_carries_on():
    ran, saver = [], MemorySaver()
    inner = StateGraph(State).add_sequence(
        [("quote", lambda s: ran.append("quote")), ("bill", lambda s: {"item": int(s["amount"])})]
    )
    app = chain(saver, ran, pay_graph=inner.add_edge(START, "quote").compile())
    with pytest.raises(ValueError, match="invalid literal"):
        app.invoke({"amount": "x"}, ORDER)
    before = app.get_state(ORDER, subgraphs=True)
    ran.clear()
    result = Timeline(saver, app).fork("order@bill", set={"amount": "7"})
    assert (result.status, result.values["item"], ran) == ("done", 7, ["ship"])
    assert app.get_state(ORDER, subgraphs=True) == before
    assert app.get_state(app.get_state(ORDER).tasks[0].state).values["amount"] == "x"


def test_a_replay_sees_the_config_of_the_original_run():
    async def greet(state, config):
        return {"item": (config["configurable"]["user"], config["configurable"].get("api_key"))}

    app = StateGraph(State).add_node(greet).add_edge(START, "greet").compile(MemorySaver())
    asyncio.run(app.ainvoke({}, {"thread_id": "order", "user": "u7", "api_key": "k"}))
    timeline = Timeline(app.checkpointer, app)
    assert timeline.replay("order@greet").values["item"] == ("u7", None)

    async def from_a_notebook():
        return timeline.replay("order@greet", config={"api_key": "new"})

    assert asyncio.run(from_a_notebook()).values["item"] == ("u7", "new")


def test_repeating_tells_the_source_of_a_difference_from_those_that_pass_it_on():
    dice = itertools.count()
    app = chain(
        MemorySaver(),
        [],
        check=lambda state: {"item": next(dice)},
        ship=lambda state: {"amount": str(state["item"])},
    )
    app.invoke({}, ORDER)
    report = Timeline(app.checkpointer, app).repeat("order@read", 3)
    assert report.nondeterministic == ("check",)
    assert {s.node: s.results for s in report.steps} == {"read": 1, "check": 3, "pay": 1, "ship": 3}


def test_named_branches_survive_a_prune(failed):
    app, timeline, _ = failed
    timeline.fork("order", "later", set={"amount": "4"}, run=False)
    app.update_state(ORDER, {"amount": "5"})
    app.invoke(Command(update={"amount": "6"}), ORDER)
    timeline.saver.prune(["order"])
    assert timeline.resume("order@later").values["item"] == 4.0


def test_an_unknown_keyword_is_refused_before_anything_is_written():
    saver = MemorySaver()
    graph = StateGraph(dict).add_node("a", lambda state: {}).add_edge(START, "a").compile(saver)
    graph.invoke({}, {"configurable": {"thread_id": "t"}})
    timeline = Timeline(saver, graph)
    for call in (
        lambda **k: timeline.replay("t@0", **k),
        lambda **k: timeline.fork("t@0", **k),
        lambda **k: timeline.fork("t@0", run=False, **k),
        lambda **k: timeline.repeat("t@0", 2, **k),
        lambda **k: timeline.resume("t", **k),
        lambda **k: replay_fixture("absent.forkpoint", "0", graph, **k),
    ):
        with pytest.raises(TypeError, match="no argument 'ofline'"):
            call(ofline=True)
    assert len(timeline.branches("t")) == 1


def test_run_starts_a_thread_and_then_gives_it_more_input():
    builder = StateGraph(State).add_node("count", lambda state: {"done": [len(state["done"])]})
    timeline = Timeline(MemorySaver(), builder.add_edge(START, "count"))
    assert timeline.run("order", {"done": []}).values == {"done": [0]}
    again = timeline.run("order", {"done": []})
    assert (again.status, again.nodes, again.values) == ("done", ("count",), {"done": [0, 1]})


def test_run_leaves_the_programs_event_loop_in_place():
    builder = StateGraph(State).add_node("read", lambda state: None).add_edge(START, "read")

    def program():
        with closing(asyncio.new_event_loop()) as loop:
            asyncio.set_event_loop(loop)
            Timeline(MemorySaver(), builder).run("order", {})
            assert asyncio.get_event_loop() is loop

    with ThreadPoolExecutor(1) as thread:
        thread.submit(program).result()


def test_ctrl_c_stops_a_run_that_was_started_inside_an_event_loop():
    was_cancelled = threading.Event()

    async def wait(state):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        try:
            await asyncio.sleep(PATIENCE)
        except asyncio.CancelledError:
            was_cancelled.set()
            raise

    timeline = Timeline(MemorySaver(), StateGraph(State).add_node(wait).add_edge(START, "wait"))

    async def notebook_cell():
        with pytest.raises(KeyboardInterrupt):
            timeline.run("order", {})

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with closing(asyncio.new_event_loop()) as loop:
            loop.run_until_complete(notebook_cell())
    finally:
        signal.signal(signal.SIGINT, before)
    assert was_cancelled.wait(PATIENCE)
