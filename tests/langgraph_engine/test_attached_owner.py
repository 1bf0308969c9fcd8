"""Under `attach`, writers take turns on a thread, and an approval acts once."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress

import pytest
from langchain_core.tools import tool
from langgraph.types import Command, interrupt

from forkpoint.errors import ThreadBusyError, UnknownInterruptError
from support.attached import chain, is_free
from support.durability import Gate, in_thread, queueing, says, status_of
from support.graphs import CONFIG as T
from support.graphs import PATIENCE, thread

LAYOUTS = ["two nodes", "one node", "subgraph"]
WRITERS = {
    "run": lambda graph: graph.invoke({"log": ["second"]}, T),
    "async run": lambda graph: asyncio.run(graph.ainvoke({"log": ["second"]}, T)),
    "update": lambda graph: graph.update_state(T, {"log": ["second"]}, as_node="a"),
    "async update": lambda graph: asyncio.run(graph.aupdate_state(T, {"log": ["second"]}, "a")),
    "delete": lambda graph: graph.checkpointer.delete_thread("t"),
}


def test_simultaneous_messages_from_threads_all_arrive(open_saver):
    shared, barrier = chain(open_saver(), a=lambda state: {}), threading.Barrier(3)

    def send(who, graph):
        barrier.wait(PATIENCE)
        for n in range(6):
            graph.invoke({"log": [f"{who}.{n}"]}, T)

    graphs = [shared, shared, chain(open_saver(), a=lambda state: {})]
    for sender in [in_thread(send, *job) for job in enumerate(graphs)]:
        sender.result(PATIENCE)
    log = shared.get_state(T).values["log"]
    assert sorted(log) == [f"{who}.{n}" for who in range(3) for n in range(6)]


def test_waiting_holds_no_thread_of_the_executor(saver):
    graph = chain(saver, a=lambda state: {})

    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        await asyncio.gather(*(graph.ainvoke({"log": [n]}, T) for n in range(20)))

    asyncio.run(main())
    assert sorted(graph.get_state(T).values["log"]) == list(range(20))


@pytest.mark.parametrize("writer", WRITERS)
def test_a_second_writer_waits_its_turn(saver, writer):
    gate, (second, refused) = Gate(), queueing(saver)
    run = in_thread(chain(saver, a=gate).invoke, {"log": []}, T)
    gate.wait()
    graph = chain(second, a=says("a"))
    write = in_thread(WRITERS[writer], graph)
    assert refused.wait(PATIENCE)
    assert (graph.get_state(T).next, status_of(saver)) == (("a",), "running")
    gate.opened.set()
    assert run.result(PATIENCE) == {"log": ["gate"]}
    write.result(PATIENCE)
    log = None if writer == "delete" else ["gate", "second", *["a"] * ("run" in writer)]
    assert graph.get_state(T).values.get("log") == log


def test_a_writer_inside_its_own_node_fails_at_once(open_saver):
    saver, tried = open_saver(wait_seconds=PATIENCE), []
    other = chain(saver, a=says("a"))

    def node(state):
        for name, write in WRITERS.items():
            with pytest.raises(ThreadBusyError, match="this node belongs to"):
                write(other)
            tried.append(name)
        return other.invoke({"log": []}, thread("separate"))

    assert chain(saver, a=node).invoke({"log": []}, T) == {"log": ["a"]}
    assert (tried, status_of(saver, "separate")) == (list(WRITERS), "done")


def test_a_cancelled_run_keeps_the_thread_until_its_sync_tool_ends(open_saver):
    saver, gate = open_saver(wait_seconds=0), Gate()

    @tool
    def pay() -> str:
        """Pay."""
        return gate({})["log"][0]

    async def node(state):
        return {"log": [await pay.ainvoke({})]}

    async def main():
        run = asyncio.create_task(chain(saver, a=node).ainvoke({"log": []}, T))
        await asyncio.to_thread(gate.wait)
        run.cancel()
        await asyncio.wait([run])
        try:
            with pytest.raises(ThreadBusyError):
                await chain(saver, a=says("a")).ainvoke(None, T)
        finally:
            gate.opened.set()

    asyncio.run(main())  # It waits for the executor.
    assert (is_free(saver), status_of(saver)) == (True, "failed")
    assert chain(saver, a=says("a")).invoke(None, T) == {"log": ["a"]}


def payments(saver, layout, paid, after_paying=None):
    """Asks twice. A node that asks again starts over, so a payment is noted only once."""

    def pay(name):
        def node(state):
            answer = interrupt(f"{name}?")
            if layout != "one node" or (name, answer) not in paid:
                paid.append((name, answer))
            if after_paying and name == "first":
                after_paying(state)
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


@pytest.mark.parametrize("then", ["question", "failure"])
@pytest.mark.parametrize("by_id", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_overlapping_duplicate_runs_nothing(saver, layout, by_id, then):
    paid, gate, (other, refused) = [], Gate(), queueing(saver)

    def after_paying(state):
        gate(state)
        if then == "failure":
            raise ConnectionError

    graph = payments(saver, layout, paid, after_paying)
    id = ask(graph)
    answer = Command(resume={id: "yes"} if by_id else "yes")
    first = in_thread(graph.invoke, answer, T)
    gate.wait()
    second = in_thread(payments(other, layout, paid).invoke, answer, T)
    assert refused.wait(PATIENCE)
    gate.opened.set()
    assert isinstance(first.exception(PATIENCE), ConnectionError) == (then == "failure")
    with pytest.raises(UnknownInterruptError, match="answered while this call waited"):
        second.result(PATIENCE)
    assert paid == [("first", "yes")]
    assert status_of(saver) == ("paused" if then == "question" else "failed")
    assert then == "failure" or questions(graph) == ["second?"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_late_duplicate_by_id_runs_nothing(saver, layout):
    paid = []
    graph = payments(saver, layout, paid)
    answer = Command(resume={ask(graph): "yes"})
    graph.invoke(answer, T)
    with pytest.raises(UnknownInterruptError) if layout == "one node" else nullcontext():
        graph.invoke(answer, T)
    assert (paid, questions(graph)) == ([("first", "yes")], ["second?"])
    end = graph.invoke(Command(resume="sure"), T)
    assert graph.invoke(answer, T) == end == {"log": ["yes", "sure"]}
    assert (paid, status_of(saver)) == ([("first", "yes"), ("second", "sure")], "done")


@pytest.mark.parametrize("by_id", [False, True])
def test_many_tasks_send_one_approval(saver, by_id):
    paid = []
    graph = payments(saver, "two nodes", paid)
    id = ask(graph)

    async def approve():
        with suppress(UnknownInterruptError):
            await graph.ainvoke(Command(resume={id: "yes"} if by_id else "yes"), T)

    async def main():
        await asyncio.gather(*(approve() for _ in range(6)))

    asyncio.run(main())
    assert (paid, questions(graph)) == ([("first", "yes")], ["second?"])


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
