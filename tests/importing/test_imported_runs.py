"""A thread that LangGraph left in the middle has the same history here, and ends the same."""

import time
from contextlib import suppress

import pytest
from langchain_core.messages import AIMessage

from forkpoint.errors import ForkpointError
from forkpoint.timeline.inspector import Inspector
from support.graphs import CONFIG, State
from support.importing import history, outcome, questions


def questions_in_a_row(api, saver):
    return api.chain(a=None, ask=api.asking("one", "two", "three"), b=None).compile(saver)


def wide(api, saver):
    """Sends, a goto, a half-finished join, deferred nodes and an Overwrite, all pending."""

    def first(state):
        goto = ["ask", api.Send("work", 1), api.Send("work", 2), api.Send("work", 3)]
        return api.Command(update={"log": api.Overwrite(["first"])}, goto=goto)

    def work(number):
        api.ran.append(number)
        update = {"log": [api.interrupt("three?") if number == 3 else number]}
        return api.Command(update=update, goto=[api.Send("work", 10)] if number == 1 else "goal")

    builder = api.StateGraph(State).add_node(first).add_node(work)
    builder.add_node("ask", api.logging("ask"))
    for name in ("side", "joined", "goal", "late", "late_join"):
        builder.add_node(name, api.logging(name), defer=name.startswith("late"))
    builder.add_edge(api.START, "first").add_edge(api.START, "side").add_edge("side", "late")
    builder.add_edge(["side", "goal"], "joined").add_edge(["first", "side"], "late_join")
    return builder.compile(saver)


def breakpoint_at_join(api, saver):
    builder = api.chain(a=None).add_node("b", api.logging("b")).add_node("c", api.logging("c"))
    builder.add_edge(api.START, "b").add_edge(["b", "a"], "c")
    return builder.compile(saver, interrupt_before=["c"])


def failing_beside_finished(api, saver):
    def slow(state):
        time.sleep(0.05)  # LangGraph cancels a sibling that has not started.
        return api.fragile(state)

    builder = api.chain(a=None, b=None).add_node("fragile", slow)
    return builder.add_edge(api.START, "fragile").compile(saver)


def failing_after_answer(api, saver):
    def node(state):
        return {"log": [api.interrupt("one"), *api.fragile(state)["log"]]}

    return api.chain(node=node).compile(saver)


def asking_handler(api, saver):
    def broken(state):
        api.ran.append("broken")
        raise KeyError("x")

    builder = api.StateGraph(State).add_node(broken, error_handler=api.asking("one", "two"))
    return builder.add_edge(api.START, "broken").compile(saver)


def nested(api, saver):
    inner = api.chain(x=None, ask=api.asking("one", "two"), y=None).compile()
    middle = api.chain(m=None, inner=inner).compile()
    return api.chain(a=None, middle=middle, b=None).compile(saver)


def called_twice(api, saver):
    inner = api.chain(x=None, ask=api.asking("one")).compile()

    def twice(state):
        return {"log": [inner.invoke({"log": [n]})["log"] for n in (1, 2)]}

    return api.chain(twice=twice).compile(saver)


def sent_subgraphs(api, saver):
    def ask(state):
        return {"log": [api.interrupt("one") if state["log"][0] == 1 else "no need"]}

    builder = api.StateGraph(State).add_node("inner", api.chain(x=None, ask=ask).compile())
    sends = [api.Send("inner", {"log": [n]}) for n in range(3)]
    return builder.add_conditional_edges(api.START, lambda state: sends).compile(saver)


def inner_breakpoint(api, saver):
    inner = api.chain(x=None, y=None).compile(interrupt_before=["y"])
    return api.chain(inner=inner, b=None).compile(saver)


def remembering(api, saver):
    inner = api.chain(x=None, ask=api.asking("one")).compile(checkpointer=True)

    def call(state):
        return {"value": inner.invoke({"log": ["called"]})["log"]}

    return api.chain(call=call).compile(saver)


def functional(api, saver):
    @api.task
    def double(number):
        api.ran.append(number)
        return 2 * number

    @api.task
    def confirm(number):
        return [double(number).result(), api.interrupt("inside")]

    @api.entrypoint(checkpointer=saver)
    def flow(given, previous=None):
        results = [double(1).result(), confirm(2).result(), double(3).result()]
        return [previous, given, results, api.interrupt("outside")]

    return flow


def subgraph_in_task(api, saver):
    inner = api.chain(x=None, ask=api.asking("one", "two")).compile()
    call = api.task(name="call")(lambda: inner.invoke({"log": []})["log"])
    return api.chain(node=lambda state: {"log": call().result()}).compile(saver)


def breakpoint_in_task(api, saver):
    inner = api.chain(x=None, y=None).compile(interrupt_before=["y"])
    call = api.task(name="call")(lambda: inner.invoke(START)["log"])
    return api.chain(node=lambda state: {"log": call().result()}).compile(saver)


def memory_in_task(api, saver):
    inner = api.chain(x=None, ask=api.asking("one")).compile(checkpointer=True)
    first, call = (
        api.task(name="first")(lambda n: n),
        api.task(name="call")(lambda: inner.invoke(START)),
    )

    def node(state):
        return {"value": [first(1).result(), call().result()]}

    return api.chain(node=node).compile(saver)


START = {"log": ["in"]}
GO = object()
"""Stands for invoke(None). Any other step that is not a dict is an answer."""

CASES = [
    (questions_in_a_row, [START], ["A", "B", "C"]),
    (questions_in_a_row, [START, "A", "B"], ["C", START]),
    (wide, [START], ["A"]),
    (breakpoint_at_join, [START], [GO]),
    (failing_beside_finished, [START], [GO]),
    (failing_after_answer, [START, "A"], [GO]),
    (asking_handler, [START, "A"], ["B"]),
    (nested, [START, "A"], ["B"]),
    (called_twice, [START, "A"], ["B"]),
    (sent_subgraphs, [START], ["A"]),
    (inner_breakpoint, [START], [GO]),
    (remembering, [START, "A"], [START, "B"]),
    (remembering, [START, "A", START], ["B", START, "C"]),
    (functional, [START], ["A", "B"]),
    (functional, [START, "A", "B", START, "C"], ["D", START]),
    (subgraph_in_task, [START, "A"], ["B"]),
    (breakpoint_in_task, [START], [GO]),
    (memory_in_task, [START, "A", START], ["B"]),
]
each_case = pytest.mark.parametrize(
    ("program", "before", "after"), CASES, ids=[case[0].__name__ for case in CASES]
)


def take(api, graph, step, **options):
    given = None if step is GO else step if isinstance(step, dict) else api.Command(resume=step)
    return outcome(graph.invoke(given, CONFIG, **options))


def begin(move, program, steps, **options):
    theirs, ours = move.graphs(program)
    for step in steps:
        with suppress(ValueError):
            take(move.theirs, theirs, step, **options)
    move.theirs.ran.clear()
    move.theirs.is_broken = move.ours.is_broken = False
    return theirs, ours


def assert_same_ending(move, theirs, ours, steps):
    for step in steps:
        assert take(move.ours, ours, step) == take(move.theirs, theirs, step)
    assert sorted(move.ours.ran, key=str) == sorted(move.theirs.ran, key=str)


@each_case
def test_history_and_ending_are_the_same_without_the_app(move, program, before, after):
    theirs, ours = begin(move, program, before)
    assert move.bring().notes == {}
    assert history(ours) == history(theirs)
    if program in (nested, sent_subgraphs, inner_breakpoint):  # LangGraph can find these.
        for namespace in move.namespaces():
            assert history(ours, namespace) == history(theirs, namespace)
    assert_same_ending(move, theirs, ours, after)


@pytest.mark.parametrize("move", ["sqlite"], indirect=True)
@each_case
def test_a_thread_saved_only_on_exit_ends_the_same(move, program, before, after):
    theirs, ours = begin(move, program, before, durability="exit")
    move.bring(app=ours)
    assert history(ours, order=list) == history(theirs, order=list)
    if program is called_twice:  # LangGraph has lost "A", and would give "B" to the first call.
        assert take(move.ours, ours, "B")["__interrupt__"] == ["one"]
        assert take(move.ours, ours, "A")["log"][1:] == [[1, "x", "A"], [2, "x", "B"]]
        return
    assert_same_ending(move, theirs, ours, after)


@pytest.mark.parametrize("move", ["sqlite"], indirect=True)
@each_case
def test_the_debugger_and_retention_work_on_imported_history(
    move, program, before, after, tmp_path
):
    theirs, ours = begin(move, program, before)
    move.bring()
    inspector, ids = Inspector(move.saver), [entry["id"] for entry in history(theirs)]
    assert inspector.log("t").entries
    assert inspector.shape("t").nodes
    for id in ids:
        assert inspector.show(f"t@{id}")
    inspector.diff(f"t@{ids[-1]}", "t")
    inspector.export("t", tmp_path / "t.forkpoint")
    move.saver.delete_thread("t")
    inspector.import_file(tmp_path / "t.forkpoint")
    assert history(ours) == history(theirs)
    move.saver.prune(["t"])
    assert_same_ending(move, theirs, ours, after)


@pytest.mark.parametrize("program", [wide, nested, sent_subgraphs, failing_beside_finished])
@pytest.mark.parametrize("move", ["sqlite"], indirect=True)
def test_writes_without_task_paths_find_their_tasks(move, program):
    theirs, ours = begin(move, program, [START])
    expected = history(theirs)
    move.sql("ALTER TABLE writes RENAME task_path TO unknown_here")
    assert move.bring().notes == {}
    move.sql("ALTER TABLE writes RENAME unknown_here TO task_path")
    assert history(ours) == expected
    assert_same_ending(move, theirs, ours, [GO if program is failing_beside_finished else "A"])


def test_open_questions_are_answered_by_their_old_ids(move):
    def program(api, saver):
        inner = api.chain(ask=api.asking("inner")).compile()
        builder = api.chain(inner=inner).add_node("ask", api.asking("outer"))
        return builder.add_edge(api.START, "ask").compile(saver)

    theirs, ours = begin(move, program, [START])
    move.bring()
    assert questions(ours) == questions(theirs)
    (first, _), (second, other) = questions(theirs)
    assert next(move.saver.list_threads()).status == "paused"
    ours.invoke(move.ours.Command(resume={first: "A"}), CONFIG)
    assert questions(ours) == [(second, other)]
    result = ours.invoke(move.ours.Command(resume={second: "B"}), CONFIG)
    assert result == theirs.invoke(move.theirs.Command(resume={first: "A", second: "B"}), CONFIG)


@pytest.mark.parametrize("move", ["sqlite"], indirect=True)
def test_an_approval_reaches_the_tool_call_that_asked(move):
    def program(api, saver):
        def refund(amount: int):
            """Refund."""
            if api.name == "forkpoint" and amount == 1:
                time.sleep(0.05)  # The other call asks first this time.
            return f"{amount}: {api.interrupt(amount)}"

        builder = api.chain(api.MessagesState, tools=api.ToolNode([refund]))
        return builder.compile(saver)

    calls = [{"name": "refund", "args": {"amount": n}, "id": str(n)} for n in (1, 1000)]
    _, ours = begin(move, program, [{"messages": [AIMessage("", tool_calls=calls)]}])
    move.bring()
    assert take(move.ours, ours, "yes")["__interrupt__"] == [1000]
    messages = take(move.ours, ours, "no")["messages"]
    assert [message.content for message in messages[1:]] == ["1: yes", "1000: no"]


def test_a_failure_is_listed_with_its_error_and_results(move):
    theirs, ours = begin(move, failing_beside_finished, [START])
    move.bring()
    (info,) = move.saver.list_threads()
    assert (info.status, info.node, info.error) == ("failed", "fragile", "ValueError: no stock")
    tasks = [
        [(t.name, t.error, t.result) for t in g.get_state(CONFIG).tasks] for g in (ours, theirs)
    ]
    assert tasks[0] == tasks[1]


def test_branches_and_updates_keep_their_place(move):
    def program(api, saver):
        return api.chain(a=None, b=None, c=None).compile(saver)

    theirs, ours = move.graphs(program)
    theirs.invoke(START, {**CONFIG, "metadata": {"user": "ada"}})
    past = list(theirs.get_state_history(CONFIG))
    theirs.invoke(None, past[2].config)
    theirs.invoke(None, theirs.update_state(past[1].config, {"log": ["edit"]}))
    theirs.update_state(past[2].config, {"value": 1})
    move.bring()
    assert history(ours) == history(theirs)
    for graph in (theirs, ours):
        graph.update_state(CONFIG, {"value": 2})
    assert ours.invoke(None, CONFIG) == theirs.invoke(None, CONFIG)
    assert ours.invoke(None, past[2].config) == theirs.invoke(None, past[2].config)
    blame = Inspector(move.saver).blame(
        f"t@{past[0].config['configurable']['checkpoint_id']}", "log"
    )
    assert [line.origin.node for line in blame.lines[1:]] == ["a", "b", "c"]


@pytest.mark.parametrize("move", ["sqlite"], indirect=True)
def test_an_update_inside_a_subgraph_is_where_it_goes_on(move):
    theirs, ours = begin(move, inner_breakpoint, [START])
    theirs.update_state(theirs.get_state(CONFIG).tasks[0].state, {"log": ["edit"]})
    move.bring()
    assert_same_ending(move, theirs, ours, [GO])


@pytest.mark.parametrize("move", ["sqlite"], indirect=True)
def test_another_answer_at_an_imported_pause_starts_a_branch(move):
    _, ours = begin(move, sent_subgraphs, [START, "A"])
    move.bring()
    paused = next(s for s in ours.get_state_history(CONFIG) if s.interrupts)
    result = ours.invoke(move.ours.Command(resume={paused.interrupts[0].id: "C"}), paused.config)
    assert result["log"] == ["in", 0, "x", "no need", 1, "x", "C", 2, "x", "no need"]
    assert move.ours.ran == []


@pytest.mark.parametrize("move", ["sqlite"], indirect=True)
def test_with_the_app_an_update_keeps_a_pending_goto(move):
    def program(api, saver):
        builder = api.chain(a=lambda state: api.Command(goto="b")).add_node("b", api.logging("b"))
        return builder.compile(saver, interrupt_before=["b"])

    _, ours = begin(move, program, [START])
    move.bring(app=ours)
    ours.update_state(CONFIG, {"value": 1})
    assert ours.invoke(None, CONFIG) == {"log": ["in", "b"], "value": 1}


def test_a_commands_waiting_update_needs_the_app(move):
    theirs, ours = begin(move, questions_in_a_row, [START])
    theirs.invoke(move.theirs.Command(resume="A", update={"log": ["edit"]}), CONFIG)
    assert "shows one checkpoint later" in "".join(move.run().notes)
    with pytest.raises(ForkpointError, match=r"'t'.*Command whose update.*--app"):
        ours.invoke(move.ours.Command(resume="B"), CONFIG)
    assert move.run(app=ours).updated == 1
    assert history(ours) == history(theirs)
    assert_same_ending(move, theirs, ours, ["B", "C"])


@pytest.mark.parametrize("move", ["sqlite"], indirect=True)
def test_a_question_whose_asker_was_not_stored_is_reported(move):
    def program(api, saver):
        inner = api.chain(ask=api.asking("one")).compile(checkpointer=False)
        return api.chain(inner=inner).compile(saver)

    begin(move, program, [START])
    assert "a subgraph that has no checkpoints" in move.run().refused["t"]
