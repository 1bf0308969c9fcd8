"""An answer is used once, by the question that it was meant for."""

import asyncio

import pytest

from forkpoint.errors import UnknownInterruptError
from forkpoint.graph import START, StateGraph
from forkpoint.types import Command, interrupt
from support.durability import Gate, chain, in_thread, queueing, says, status_of
from support.graphs import PATIENCE, State, thread

T = thread("t")
LAYOUTS = ["two nodes", "one node", "subgraph"]


def payments(saver, layout, paid, gate=None):
    """Asks twice. Only the first payment passes the gate."""

    def pay(name):
        def node(state):
            answer = interrupt(f"{name}?")
            paid.append((name, answer))
            if gate and name == "first":
                gate(state)
            return {"log": [answer]}

        return node

    def both(state):
        return {"log": pay("first")(state)["log"] + pay("second")(state)["log"]}

    if layout == "one node":
        return chain(saver, both=both)
    if layout == "subgraph":
        return chain(saver, inner=chain(None, first=pay("first"), second=pay("second")))
    return chain(saver, first=pay("first"), second=pay("second"))


def ask(graph):
    return graph.invoke({"log": []}, T)["__interrupt__"][0].id


def questions(graph):
    return [question.value for question in graph.get_state(T).interrupts]


def overlap(saver, layout, paid, second_answer, by_id):
    """Answer "yes", and answer again while the first payment is being made."""
    gate, (other, refused) = Gate(), queueing(saver)
    graph = payments(saver, layout, paid, gate)
    id = ask(graph)
    first = in_thread(graph.invoke, Command(resume="yes"), T)
    gate.wait()
    again = Command(resume={id: second_answer} if by_id else second_answer)
    second = in_thread(payments(other, layout, paid).invoke, again, T)
    assert refused.wait(PATIENCE)
    gate.opened.set()
    return graph, first.result(PATIENCE), second


@pytest.mark.parametrize("by_id", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_overlapping_duplicate_runs_nothing(saver, layout, by_id):
    paid = []
    graph, first, second = overlap(saver, layout, paid, "yes", by_id)
    assert second.result(PATIENCE) == first
    assert paid == [("first", "yes")]
    assert (questions(graph), status_of(saver)) == (["second?"], "paused")


@pytest.mark.parametrize("by_id", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_overlapping_different_answer_is_refused(saver, layout, by_id):
    paid = []
    graph, _, second = overlap(saver, layout, paid, "no", by_id)
    with pytest.raises(UnknownInterruptError):
        second.result(PATIENCE)
    assert paid == [("first", "yes")]
    assert (questions(graph), status_of(saver)) == (["second?"], "paused")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_late_duplicate_by_id_runs_nothing(saver, layout):
    paid = []
    graph = payments(saver, layout, paid)
    answer = Command(resume={ask(graph): "yes"})
    first = graph.invoke(answer, T)
    assert graph.invoke(answer, T) == first
    assert (paid, questions(graph)) == ([("first", "yes")], ["second?"])

    end = graph.invoke(Command(resume="sure"), T)
    before = list(paid), list(graph.get_state_history(T))
    assert graph.invoke(answer, T) == end == {"log": ["yes", "sure"]}
    assert (paid, list(graph.get_state_history(T))) == before


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_late_different_answer_by_id_does_not_pay_again(saver, layout):
    paid = []
    graph = payments(saver, layout, paid)
    id = ask(graph)
    graph.invoke(Command(resume={id: "yes"}), T)
    with pytest.raises(UnknownInterruptError, match="already has another answer"):
        graph.invoke(Command(resume={id: "no"}), T)
    assert (paid, questions(graph)) == ([("first", "yes")], ["second?"])


def test_a_different_answer_at_the_old_checkpoint_starts_a_branch(saver):
    paid = []
    graph = payments(saver, "two nodes", paid)
    id, paused = ask(graph), graph.get_state(T).config
    graph.invoke(Command(resume={id: "yes"}), T)
    old = graph.get_state(T)
    assert graph.invoke(Command(resume={id: "no"}), paused)["log"] == ["no"]
    assert graph.get_state(old.config).values == {"log": ["yes"]}
    assert paid == [("first", "yes"), ("first", "no")]


def test_many_tasks_send_one_approval(saver):
    paid = []
    graph = payments(saver, "two nodes", paid)
    answer = Command(resume={ask(graph): "yes"})

    async def main():
        return await asyncio.gather(*(graph.ainvoke(answer, T) for _ in range(6)))

    assert [result["log"] for result in asyncio.run(main())] == [["yes"]] * 6
    assert (paid, questions(graph)) == ([("first", "yes")], ["second?"])


def test_a_duplicate_does_not_reach_a_parallel_question(saver):
    paid = []

    def asks(name):
        return lambda state: paid.append((name, interrupt(name)))

    builder = StateGraph(State).add_node("a", asks("a")).add_node("b", asks("b"))
    graph = builder.add_edge(START, "a").add_edge(START, "b").compile(checkpointer=saver)
    answer = Command(resume={ask(graph): "yes"})
    graph.invoke(answer, T)
    graph.invoke(answer, T)
    with pytest.raises(UnknownInterruptError):
        graph.invoke(Command(resume=dict.fromkeys(answer.resume, "no")), T)
    assert (paid, questions(graph)) == ([("a", "yes")], ["b"])


def test_an_answer_outlives_a_failure_of_its_node(saver):
    attempts = []

    def pay(state):
        attempts.append(interrupt("pay?"))
        if len(attempts) < 3:
            raise ConnectionError
        return {"log": attempts[-1:]}

    graph = chain(saver, pay=pay, end=says("end"))
    answer = Command(resume={ask(graph): "yes"})
    for given in (answer, None):
        with pytest.raises(ConnectionError):
            graph.invoke(given, T)
    assert graph.invoke(answer, T) == {"log": ["yes", "end"]}


@pytest.mark.parametrize("then", ["new input", "prune", "delete and rerun"])
def test_an_old_id_never_answers_a_new_question(saver, then):
    paid = []
    graph = payments(saver, "two nodes", paid)
    answer = Command(resume={ask(graph): "yes"})
    if then == "prune":
        graph.invoke(answer, T)
        saver.prune(["t"])
    else:
        if then == "delete and rerun":
            saver.delete_thread("t")
        ask(graph)
    before = list(paid), graph.get_state(T)
    with pytest.raises(UnknownInterruptError):
        graph.invoke(answer, T)
    assert (paid, graph.get_state(T)) == before
