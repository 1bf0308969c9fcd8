"""An answer is used once, by the question that it was meant for."""

import pydantic
import pytest

from forkpoint.errors import UnknownInterruptError, UnknownThreadError, is_invalid_resume
from forkpoint.func import task
from forkpoint.graph import END
from forkpoint.types import Command, interrupt
from support.calling_styles import AT_ONCE, Shared, ask, asked, failing, node


@pytest.fixture(params=["node", "subgraph", "remembering subgraph", "task"])
def gate(request, rig):
    """Opens a thread in which `body` runs in one of the places that can ask a question."""

    def open_thread(body, saver=None):
        if request.param == "task":
            called = task(rig.function(body))

            def action(state):
                return (yield rig.result(called(state)))

        elif request.param == "node":
            action = body
        else:
            inner = rig.build("START>inner", Shared, inner=body)
            action = inner.compile(checkpointer=request.param != "subgraph" or None)
        return rig.thread(rig.build("START>gate>ship", Shared, gate=action), saver)

    return open_thread


def test_a_pause_adds_no_checkpoint_and_the_answer_reaches_the_node(rig, saver):
    thread = rig.thread(rig.build("START>gate>ship", gate=ask("pay")), saver)
    (question,) = thread.start()["__interrupt__"]
    paused = thread.state()
    assert (paused.next, paused.interrupts, thread.status) == (("gate",), (question,), "paused")
    assert len(thread.history()) == 2
    assert thread.answer("yes") == {"trail": ["pay=yes", "ship"]}
    assert (rig.ran, thread.status) == (["gate", "gate", "ship"], "done")


@pytest.mark.parametrize("answer", [None, {}, False, {"size": "large"}], ids=repr)
def test_empty_values_and_ordinary_dicts_are_answers(gate, answer):
    thread = gate(ask("pay"))
    thread.start()
    assert thread.answer(answer)["trail"] == [f"pay={answer}", "ship"]


def test_an_answer_is_not_given_to_the_next_question(gate):
    thread = gate(ask("size", "pay"))
    thread.start()
    first = thread.ids["size"]
    assert asked(thread.answer("large")) == ["pay"]
    second = thread.ids["pay"]
    assert asked(thread.resume()) == ["pay"]
    assert first != second == thread.ids["pay"]
    assert thread.state().next == ("gate",)
    assert thread.answer("large")["trail"] == ["size=large", "pay=large", "ship"]


def test_repeating_an_answer_by_id_runs_nothing(rig, gate):
    thread = gate(ask("size", "pay"))
    thread.start()
    size = {thread.ids["size"]: "large"}
    thread.answer(size)
    rig.ran.clear()
    assert asked(thread.answer(size)) == ["pay"]
    assert rig.ran == []
    pay = {thread.ids["pay"]: None}
    result, history = thread.answer(pay), thread.history()
    rig.ran.clear()
    assert thread.answer(pay) == thread.answer(size) == result
    assert (rig.ran, thread.history()) == ([], history)


def test_an_unknown_id_is_refused_and_the_question_stays_open(gate):
    thread = gate(ask("pay"))
    thread.start()
    with pytest.raises(UnknownInterruptError, match="c0ffee00") as refusal:
        thread.answer({"c0ffee00" * 4: "yes"})
    assert refusal.value.pending_ids == (thread.ids["pay"],)
    assert thread.status == "paused"


def test_a_late_different_answer_by_id_is_refused(gate):
    thread = gate(ask("pay"))
    thread.start()
    id = thread.ids["pay"]
    thread.answer({id: "yes"})
    with pytest.raises(UnknownInterruptError, match="already has another answer"):
        thread.answer({id: "no"})
    assert thread.trail == ["pay=yes", "ship"]


@pytest.mark.parametrize("by_id", [False, True])
def test_a_different_answer_at_an_old_pause_starts_a_branch(gate, by_id):
    thread = gate(ask("pay"))
    thread.start()
    paused, id = thread.state().config, thread.ids["pay"]
    thread.answer("yes")
    old = thread.history()
    assert thread.answer({id: "no"} if by_id else "no", paused)["trail"] == ["pay=no", "ship"]
    assert thread.history()[-len(old) :] == old
    assert thread.history()[-len(old) - 1].metadata["source"] == "fork"


def test_the_same_answer_at_an_old_pause_runs_nothing(rig, gate):
    thread = gate(ask("pay"))
    thread.start()
    paused = thread.state().config
    result = thread.answer("yes", paused)
    rig.ran.clear()
    assert (thread.answer("yes", paused), rig.ran) == (result, [])


def test_repeating_the_answer_that_started_a_branch_runs_nothing(rig):
    thread = rig.thread(rig.build("START>gate>ship", gate=ask("pay")))
    thread.start()
    paused = thread.state().config
    thread.answer("yes", paused)
    result = thread.answer("no", paused)
    rig.ran.clear()
    assert (thread.answer("no", paused), rig.ran) == (result, [])


def test_going_back_to_the_first_answer_does_not_return_the_other_branch(rig):
    thread = rig.thread(rig.build("START>gate>ship", gate=ask("pay")))
    thread.start()
    paused = thread.state().config
    thread.answer("yes", paused)
    thread.answer("no", paused)
    assert thread.answer("yes", paused)["trail"] == ["pay=yes", "ship"]


def test_changing_the_first_of_two_answers_asks_the_second_again(gate):
    thread = gate(ask("size", "pay"))
    thread.start()
    paused, size = thread.state().config, thread.ids["size"]
    thread.answer("large")
    thread.answer("card")
    assert asked(thread.answer({size: "small"}, paused)) == ["pay"]
    assert thread.answer("cash")["trail"] == ["size=small", "pay=cash", "ship"]


def test_changing_the_second_of_two_answers_keeps_the_first(gate):
    thread = gate(ask("size", "pay"))
    thread.start()
    thread.answer("large")
    paused, pay = thread.state().config, thread.ids["pay"]
    thread.answer("card")
    assert thread.answer({pay: "cash"}, paused)["trail"] == ["size=large", "pay=cash", "ship"]


def test_a_replay_asks_again_under_a_new_id(gate):
    thread = gate(ask("pay"))
    thread.start()
    old = thread.ids["pay"]
    thread.answer("card")
    assert asked(thread.resume(thread.before("gate"))) == ["pay"]
    assert thread.ids["pay"] != old
    assert thread.answer("cash")["trail"] == ["pay=cash", "ship"]


@pytest.mark.parametrize("by_id", [False, True])
@pytest.mark.parametrize("updates", [1, 2])
def test_an_answer_after_an_update_reaches_the_open_question(gate, by_id, updates):
    thread = gate(ask("size", "pay"))
    thread.start()
    thread.answer("large")
    id = thread.ids["pay"]
    for number in range(updates):
        thread.update({"item": number})
    assert thread.questions == []
    result = thread.answer({id: "card"} if by_id else "card")
    assert result["trail"] == ["size=large", "pay=card", "ship"]


def test_an_earlier_answer_does_not_outlive_an_update_that_changes_its_question(rig):
    def confirm(state):
        return {"trail": [interrupt(f"pay {state['item']}?"), interrupt("sure?")]}

    thread = rig.thread(rig.build("START>gate", gate=confirm))
    thread.start(item=90)
    thread.answer("yes")
    thread.update({"item": 9000})
    assert asked(thread.resume()) == ["pay 9000?"]


@pytest.mark.parametrize(
    ("given", "used"),
    [(None, "yes"), (Command(resume="yes"), "yes"), (Command(resume="no"), "no")],
    ids=["resume", "same", "different"],
)
def test_an_answer_outlives_a_failure_unless_it_is_replaced(gate, given, used):
    thread = gate(failing(ask("pay")))
    thread.start()
    with pytest.raises(ConnectionError):
        thread.answer("yes")
    assert thread.invoke(given)["trail"] == [f"pay={used}", "ship"]


def test_after_a_failure_a_new_answer_may_equal_that_of_an_earlier_question(rig):
    thread = rig.thread(rig.build("START>gate", gate=failing(ask("wrap", "pay"))))
    thread.start()
    thread.answer("yes")
    with pytest.raises(ConnectionError):
        thread.answer("no")
    assert thread.answer("yes")["trail"] == ["wrap=yes", "pay=yes"]


def test_a_retry_gets_the_same_answer(rig):
    gate = node(failing(ask("pay")), retry_policy=AT_ONCE)
    thread = rig.thread(rig.build("START>gate", gate=gate))
    thread.start()
    assert thread.answer("yes")["trail"] == ["pay=yes"]


def test_a_router_does_not_get_its_nodes_answer_after_a_failure(rig):
    outage = failing(lambda state: None)
    builder = rig.build("START>gate left right", gate=ask("pay"))
    builder.add_conditional_edges("gate", lambda state: outage(state) or interrupt("way"))
    thread = rig.thread(builder)
    thread.start()
    with pytest.raises(ConnectionError):
        thread.answer("left")
    assert asked(thread.resume()) == ["way"]
    assert thread.answer("right")["trail"] == ["pay=left", "right"]


def test_a_response_schema_coerces_and_a_bad_answer_can_be_given_again(gate):
    thread = gate(lambda state: {"item": interrupt("count", response_schema=int)})
    assert thread.start()["__interrupt__"][0].response_schema == {"type": "integer"}
    id = thread.ids["count"]
    for bad in ("many", "many", {id: "few"}):
        with pytest.raises(pydantic.ValidationError) as refusal:
            thread.answer(bad)
        assert is_invalid_resume(refusal.value)
        assert thread.ids == {"count": id}
    assert asked(thread.resume()) == ["count"]
    assert thread.answer("12")["item"] == 12


@pytest.fixture(params=["nodes", "in a subgraph", "two subgraphs", "tasks"])
def panel(request, rig):
    """A thread that is paused on two questions at once."""
    nodes = {"a": ask("budget"), "b": ask("legal")}
    if request.param == "two subgraphs":
        nodes = {k: rig.build("START>in", Shared, **{"in": v}).compile() for k, v in nodes.items()}
    builder = rig.build("START>a START>b", Shared, **nodes)
    if request.param == "in a subgraph":
        builder = rig.build("START>both", Shared, both=builder.compile())
    elif request.param == "tasks":
        question = task(rig.function(lambda name: f"{name}={interrupt(name)}"))

        def both(state):
            budget, legal = question("budget"), question("legal")
            return {"trail": [(yield rig.result(budget)), (yield rig.result(legal))]}

        builder = rig.build("START>both", both=both)
    thread = rig.thread(builder)
    assert asked(thread.start()) == ["budget", "legal"]
    return thread


def test_an_answer_without_an_id_is_refused_when_two_questions_are_open(panel):
    with pytest.raises(RuntimeError, match=panel.ids["legal"]):
        panel.answer("yes")
    assert panel.questions == ["budget", "legal"]


def test_a_map_may_answer_some_of_the_questions(panel):
    ids = panel.ids
    assert asked(panel.answer({ids["legal"]: "no"})) == ["budget"]
    assert panel.ids == {"budget": ids["budget"]}
    assert panel.answer("yes")["trail"] == ["budget=yes", "legal=no"]


def test_a_map_with_one_unknown_id_answers_nothing(panel):
    with pytest.raises(UnknownInterruptError):
        panel.answer({panel.ids["legal"]: "no", "c0ffee00" * 4: "yes"})
    assert asked(panel.resume()) == ["budget", "legal"]


def test_one_of_two_answers_can_be_changed_at_the_old_pause(panel):
    ids, paused = panel.ids, panel.state().config
    panel.answer({ids["legal"]: "no", ids["budget"]: "yes"})
    assert panel.answer({ids["legal"]: "yes"}, paused)["trail"] == ["budget=yes", "legal=yes"]


def test_answers_by_id_find_their_questions_after_an_update(panel):
    ids = panel.ids
    panel.update({"trail": []})
    result = panel.answer({ids["legal"]: "no", ids["budget"]: "yes"})
    assert result["trail"] == ["budget=yes", "legal=no"]


def test_each_turn_of_a_loop_asks_anew(rig):
    builder = rig.build("START>gate", gate=ask("more"))
    builder.add_conditional_edges("gate", lambda s: END if "more=no" in s["trail"] else "gate")
    thread = rig.thread(builder)
    thread.start()
    assert asked(thread.answer("yes")) == asked(thread.answer("yes")) == ["more"]
    assert thread.answer("no")["trail"] == ["more=yes", "more=yes", "more=no"]


def test_new_input_abandons_the_pause(gate):
    thread = gate(ask("pay"))
    thread.start()
    old = thread.ids["pay"]
    assert asked(thread.start()) == ["pay"]
    with pytest.raises(UnknownInterruptError, match="no longer open"):
        thread.answer({old: "yes"})


def test_an_answer_on_a_finished_thread_runs_nothing(rig):
    thread = rig.thread(rig.build("START>a"))
    result = thread.start()
    assert (thread.answer("yes"), rig.ran, len(thread.history())) == (result, ["a"], 3)


def test_an_answer_on_an_unknown_thread_is_an_error_and_creates_nothing(rig, saver):
    thread = rig.thread(rig.build("START>a"), saver)
    with pytest.raises(UnknownThreadError, match=thread.id):
        thread.answer("yes")
    assert (rig.ran, thread.history(), thread.status) == ([], [], None)


def test_a_graph_without_a_saver_pauses_but_cannot_be_answered(rig):
    thread = rig.thread(rig.build("START>gate", gate=ask("pay")).compile())
    assert asked(thread.start()) == ["pay"]
    with pytest.raises(RuntimeError, match="checkpointer"):
        thread.answer("yes")


@pytest.mark.parametrize("place", ["subgraph", "tasks"])
def test_only_the_question_with_an_invalid_answer_stays_listed(rig, place):
    def asks(name):
        return lambda state: {"trail": [interrupt(name, response_schema=int)]}

    calls = [task(rig.function(asks(name), name)) for name in "ab"]

    def call_both(state):
        first, second = (call(state) for call in calls)
        return {"trail": (yield rig.result(first))["trail"] + (yield rig.result(second))["trail"]}

    inner = rig.build("START>a START>b", Shared, a=asks("a"), b=asks("b")).compile()
    action = inner if place == "subgraph" else call_both
    thread = rig.thread(rig.build("START>both", Shared, both=action))
    thread.start()
    with pytest.raises(pydantic.ValidationError):
        thread.answer({thread.ids["a"]: "many", thread.ids["b"]: 2})
    assert thread.questions == ["a"]
    rig.take_ran()
    assert sorted(thread.answer(1)["trail"]) == [1, 2]
    assert "b" not in rig.ran
