"""A checkpoint holds exactly what the next step saw, also when nodes edit the state in place."""

import dataclasses
import threading
import warnings
from collections import Counter
from contextlib import suppress
from typing import Annotated, TypedDict

import pydantic
import pytest

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.errors import ForkpointWarning
from forkpoint.func import task
from forkpoint.graph import END, START
from forkpoint.types import Overwrite, Send, interrupt
from support.calling_styles import AT_ONCE, Rig, ask, failing, node
from support.graphs import PATIENCE

pytestmark = pytest.mark.filterwarnings("error::forkpoint.errors.ForkpointWarning")


def append(state):
    state["item"].append("x")


def append_and_return(state):
    append(state)
    return {"item": state["item"]}


def look(state):
    return {"trail": [repr(state["item"])]}


edits = pytest.mark.parametrize("edit", [append, append_and_return])


def items(thread):
    return [snapshot.values.get("item") for snapshot in reversed(thread.history())]


@edits
def test_an_edit_is_recorded_in_the_step_that_made_it(rig, saver, edit):
    thread = rig.thread(rig.build("START>a>b>c", a=edit, c=edit), saver)
    thread.start(item=[])
    assert items(thread) == [None, [], ["x"], ["x"], ["x", "x"]]
    assert thread.history()[-1].tasks[0].result["item"] == []


@pytest.mark.parametrize("pause_before", [[], ["look"]])
def test_an_edit_that_equality_cannot_see_is_recorded(rig, pause_before):
    def edit(state):
        state["item"]["flags"][0] = True

    builder = rig.build("START>edit>look", edit=edit, look=look)
    thread = rig.thread(builder, interrupt_before=pause_before)
    thread.start(item={"flags": [1]})
    assert thread.resume()["trail"] == ["{'flags': [True]}"]


@dataclasses.dataclass
class Cart:
    item: list


class CheckedCart(pydantic.BaseModel):
    item: list[Cart]


def test_an_edit_inside_dataclass_and_pydantic_state_is_recorded(rig):
    plain = rig.thread(rig.build("START>a", Cart, a=lambda state: state.item.append(1)))
    plain.invoke({"item": []})
    assert plain.state().values == {"item": [1]}
    checked = rig.thread(rig.build("START>a", CheckedCart, a=lambda s: s.item[0].item.append(1)))
    checked.invoke({"item": [Cart([])]})
    assert checked.state().values == {"item": [Cart([1])]}


def test_an_edit_to_a_reducer_key_comes_before_the_nodes_write(rig):
    def both(state):
        state["trail"].append("edited")
        return {"trail": ["returned"]}

    thread = rig.thread(rig.build("START>a", a=both))
    assert thread.start()["trail"] == thread.trail == ["edited", "returned"]


def test_editing_a_result_or_a_snapshot_changes_nothing_stored(rig):
    thread = rig.thread(rig.build("START>look", look=look))
    thread.start(item=[[]])["item"][0].append("result")
    thread.state().values["item"][0].append("snapshot")
    assert thread.start()["trail"] == ["[[]]", "[[]]"]


@edits
def test_a_retry_does_not_apply_an_edit_twice(rig, edit):
    thread = rig.thread(rig.build("START>a", a=node(failing(edit, 2), retry_policy=AT_ONCE)))
    assert thread.start(item=[])["item"] == thread.state().values["item"] == ["x"]


def test_a_retry_gets_its_send_as_it_was_sent(rig):
    def edit(state):
        append(state)
        return look(state)

    builder = rig.build("a", a=node(failing(edit), retry_policy=AT_ONCE))
    builder.add_conditional_edges(START, lambda state: [Send("a", {"item": [n]}) for n in (1, 2)])
    assert rig.thread(builder).start()["trail"] == ["[1, 'x']", "[2, 'x']"]


@pytest.mark.parametrize("source", ["answer", "task"])
def test_a_retry_gets_answers_and_task_results_as_they_were_given(rig, source):
    fetch = task(rig.function(list))
    outage = failing(lambda state: None)

    def edit(state):
        found = interrupt("items") if source == "answer" else (yield rig.result(fetch()))
        found.append("x")
        outage(state)
        return {"item": found}

    thread = rig.thread(rig.build("START>a", a=node(edit, retry_policy=AT_ONCE)))
    result = thread.start()
    assert (thread.answer([]) if source == "answer" else result)["item"] == ["x"]


@edits
def test_the_edit_of_a_failed_node_is_discarded(rig, edit):
    thread = rig.thread(rig.build("START>a", a=failing(edit)))
    with pytest.raises(ConnectionError):
        thread.start(item=[])
    assert thread.state().values["item"] == []
    assert thread.resume()["item"] == ["x"]


def test_an_error_handler_does_not_see_the_failed_nodes_edit(rig):
    thread = rig.thread(rig.build("START>a", a=node(failing(append), error_handler=look)))
    assert thread.start(item=[]) == {"item": [], "trail": ["[]"]}


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_the_edit_of_a_paused_node_is_discarded(rig, durability):
    builder = rig.build("START>a>b", a=append, b=lambda state: append(state) or ask("go")(state))
    thread = rig.thread(builder)
    assert thread.invoke({"item": []}, durability=durability)["item"] == ["x"]
    assert thread.answer("yes", durability=durability)["item"] == ["x", "x"]


def test_an_edit_in_a_subgraph_counts_once_across_a_pause(rig):
    inner = rig.build("START>edit>gate", edit=append, gate=ask("go")).compile()
    thread = rig.thread(rig.build("START>inner", inner=inner))
    thread.start(item=[])
    assert thread.state().values["item"] == []
    assert thread.answer("yes")["item"] == ["x"]


@edits
@pytest.mark.parametrize("failures", [1, 2])
@pytest.mark.parametrize("update", [False, True])
def test_an_edit_stands_when_only_the_router_fails(rig, edit, failures, update):
    builder = rig.build("START>a look", a=edit, look=look)
    thread = rig.thread(builder.add_conditional_edges("a", failing(lambda s: "look", failures)))
    for given in [{"item": []}, None][:failures]:
        with pytest.raises(ConnectionError):
            thread.invoke(given)
    assert thread.state().values["item"] == ["x"]
    if update:
        thread.update({"trail": []})
    assert thread.resume()["trail"] == ["['x']"]
    assert rig.ran == ["a", "look"]


def test_an_edit_counts_once_when_the_router_asks(rig):
    builder = rig.build("START>a look", a=append, look=look)
    thread = rig.thread(builder.add_conditional_edges("a", lambda state: interrupt("way")))
    thread.start(item=[])
    assert thread.answer("look")["trail"] == ["['x']"]


def test_the_edits_of_a_parallel_step_that_finishes_are_kept(rig):
    thread = rig.thread(rig.build("START>a START>b", a=append, b=append))
    thread.start(item=[])
    assert items(thread) == [None, [], ["x", "x"]]


@pytest.mark.parametrize("sibling", ["pauses", "fails", "edits and pauses"])
def test_a_finished_tasks_edit_counts_once_when_its_sibling_stops(rig, sibling):
    warnings.filterwarnings("ignore", "Node 'a' had finished")

    def other(state):
        if sibling == "edits and pauses":
            state["item"].append("y")
        return {} if sibling == "fails" else ask("go")(state)

    thread = rig.thread(
        rig.build("START>a START>b", a=append, b=failing(other, sibling == "fails"))
    )
    with suppress(ConnectionError):
        thread.start(item=[])
    result = thread.resume() if sibling == "fails" else thread.answer("yes")
    assert sorted(result["item"]) == ["x", "y"][: 1 + (sibling == "edits and pauses")]


def test_a_task_that_must_run_again_for_an_edit_is_named(rig):
    both = threading.Barrier(2, timeout=PATIENCE)

    def edit_once_both_run(state):
        append(state)
        if rig.ran.count("a") == 1:
            both.wait()

    def pause(state):
        if rig.ran.count("b") == 1:
            both.wait()
        return ask("go")(state)

    builder = rig.build(
        "START>a START>b", a=rig.blocking(edit_once_both_run, "a"), b=rig.blocking(pause, "b")
    )
    thread = rig.thread(builder)
    with pytest.warns(ForkpointWarning, match="'a' had finished, but runs again"):
        assert thread.start(item=[])["item"] == []
    assert thread.state().next == ("a", "b")
    assert thread.answer("yes")["item"] == ["x"]


def test_a_task_that_finished_before_any_edit_does_not_run_again(rig):
    logged = threading.Event()

    def edit_later(state):
        assert logged.wait(PATIENCE)
        return append(state) or ask("go")(state)

    thread = rig.thread(rig.build("START>pay START>b", b=rig.blocking(edit_later, "b")))
    for _ in thread.stream({"item": []}):
        logged.set()
    assert thread.answer("yes")["item"] == ["x"]
    assert rig.ran.count("pay") == 1


def test_a_finished_tasks_edit_is_kept_when_the_stream_closes():
    rig, seen = Rig(None), threading.Event()
    slow = rig.blocking(lambda state: seen.wait(PATIENCE) and None, "slow")
    thread = rig.thread(rig.build("START>a START>slow", a=append, slow=slow))
    for _ in thread.stream({"item": []}):
        seen.set()
        break
    assert thread.state().values["item"] == thread.resume()["item"] == ["x"]
    assert sorted(rig.ran) == ["a", "slow"]


def test_a_finished_tasks_edit_survives_a_crash_while_its_sibling_runs():
    rig, seen, saver = Rig(None), threading.Event(), MemorySaver()
    slow = rig.blocking(lambda state: seen.wait(PATIENCE) and None, "slow")
    builder = rig.build("START>a START>slow", a=append, slow=slow)
    thread = rig.thread(builder, saver)
    stream = thread.stream({"item": []})
    next(stream)
    crashed = rig.thread(builder, saver)
    saver.copy_thread(thread.id, crashed.id)  # All that a process that died now would leave.
    seen.set()
    assert crashed.resume()["item"] == ["x"]
    stream.close()


def test_a_returned_edit_in_a_parallel_step_that_pauses_is_kept(rig):
    thread = rig.thread(rig.build("START>a START>b", a=append_and_return, b=ask("go")))
    assert thread.start(item=[])["item"] == ["x"]
    assert thread.answer("yes")["item"] == ["x"]
    assert items(thread) == [None, [], ["x"]]


def test_a_retry_in_a_parallel_step_does_not_take_back_a_siblings_edit(rig):
    edited = threading.Event()
    builder = rig.build(
        "START>a START>b",
        a=rig.blocking(lambda state: append(state) or edited.set(), "a"),
        b=node(
            rig.blocking(failing(lambda s: edited.wait(PATIENCE) and {}), "b"), retry_policy=AT_ONCE
        ),
    )
    with pytest.warns(ForkpointWarning, match="'a' had finished, but runs again"):
        assert rig.thread(builder).start(item=[])["item"] == ["x"]


def tally(counts, more):
    counts["votes"].update(more["votes"])
    return counts


class Ballot(TypedDict):
    counts: Annotated[dict, tally]


def vote(state):
    return {"counts": {"votes": Counter(yes=1)}}


@pytest.mark.parametrize("saved", [False, True])
def test_a_reducer_that_edits_in_place_is_applied_once_beside_routers(rig, saved):
    builder, seen = rig.build("START>a START>b", Ballot, a=vote, b=vote), []
    for name in "ab":
        builder.add_conditional_edges(
            name, lambda s: seen.append(s["counts"]["votes"]["yes"]) or END
        )
    thread = rig.thread(builder if saved else builder.compile())
    first = {
        "counts": Overwrite({"votes": Counter(), **({} if saved else {"c": threading.Lock()})})
    }
    assert thread.invoke(first)["counts"]["votes"] == {"yes": 2}
    assert seen == [1, 1]


@pytest.mark.parametrize("policy", [None, AT_ONCE])
def test_a_reducer_that_edits_in_place_is_applied_once_when_the_router_fails(rig, policy):
    builder = rig.build("START>a", Ballot, a=node(vote, retry_policy=policy))
    thread = rig.thread(builder.add_conditional_edges("a", failing(lambda state: END)))
    with suppress(ConnectionError):
        thread.invoke({"counts": Overwrite({"votes": Counter()})})
    assert thread.state().values == thread.resume() == {"counts": {"votes": {"yes": 1}}}


def rows():
    return [{"seen": []} for _ in range(2000)]


def edit_old_row(state):
    state["item"][3]["seen"].append("x")


@pytest.mark.parametrize("settings", [{}, {"watch_limit": 10}])
def test_an_edit_deep_in_a_large_value_is_found_in_its_step(rig, settings):
    thread = rig.thread(rig.build("START>a>b", a=edit_old_row), MemorySaver(**settings))
    thread.start(item=rows())
    assert [item[3]["seen"] for item in items(thread)[1:]] == [[], ["x"], ["x"]]


def test_a_retry_does_not_apply_a_deep_edit_twice(rig):
    flaky = node(failing(edit_old_row), retry_policy=AT_ONCE)
    thread = rig.thread(rig.build("START>a>b", a=edit_old_row, b=flaky))
    assert thread.start(item=rows())["item"][3]["seen"] == ["x", "x"]
