import random
from datetime import timedelta

import pytest
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.errors import UnknownPlaceError
from forkpoint.func import task
from forkpoint.graph import START, StateGraph
from forkpoint.timeline import Timeline
from forkpoint.timeline.inspector import Inspector
from forkpoint.types import Command, RetryPolicy, interrupt
from support.histories import State, at_step, chain, fails, loop, on, run_to_failure

pytestmark = pytest.mark.usefixtures("engine")


def test_threads_are_filtered(saver):
    chain(saver, a={"n": 1}).invoke({"n": 0}, on("fine"))
    run_to_failure(chain(saver, lookup=fails), {"n": 0}, "broken")
    inspector = Inspector(saver)
    (failed,) = inspector.threads("failed")
    assert (failed.thread_id, failed.node) == ("broken", "lookup")
    assert "no such customer" in failed.error
    assert [thread.thread_id for thread in inspector.threads(prefix="fi")] == ["fine"]
    assert len(inspector.threads(limit=1)) == 1
    assert inspector.threads(older_than=timedelta(days=1)) == []
    with pytest.raises(ValueError, match="at least 1"):
        inspector.threads(limit=0)


def test_an_entry_tells_what_made_it_and_what_stopped_there(saver):
    run_to_failure(chain(saver, plan={"log": ["x"], "n": 0}, lookup=fails), {"n": 0})
    head, first, given = Inspector(saver).log("t").entries
    assert [run.node for run in head.ran] == ["plan"]
    assert (head.changed, head.next, head.labels) == (("log",), ("lookup",), ("main",))
    assert (head.error.node, head.error.type) == ("lookup", "KeyError")
    assert [run.status for run in head.unfinished] == ["failed"]
    assert (head.is_head, first.is_head, first.error) == (True, False, None)
    assert (head.parent, first.parent, given.parent) == (first.place, given.place, None)


@pytest.mark.own_engine("LangGraph's @task calls are not recorded")
def test_attempts_and_tokens_count_each_call_once():
    usage = {"input_tokens": 7, "output_tokens": 3, "total_tokens": 10}
    model = GenericFakeChatModel(messages=(AIMessage("hi", usage_metadata=usage) for _ in "abc"))
    tries = iter([ConnectionError(), None])

    @task
    def ask():
        return model.invoke("hello").content

    def flaky(state):
        if error := next(tries):
            raise error
        return {"value": ask().result()}

    saver, graph = MemorySaver(), StateGraph(State)
    graph.add_node("flaky", flaky, retry_policy=RetryPolicy(initial_interval=0, jitter=False))
    graph.add_node("inner", chain(talk=lambda state: {"value": model.invoke("again").content}))
    graph.add_edge(START, "flaky").add_edge("flaky", "inner")
    graph.compile(checkpointer=saver).invoke({"n": 0}, on())
    (inner,), (retried,) = (entry.ran for entry in Inspector(saver).log("t", 2).entries)
    assert (retried.attempts, retried.tokens, inner.tokens) == (2, 10, 10)
    calls = Inspector(saver).show("t@flaky").calls
    assert {(call.kind, call.nested) for call in calls} == {("task", False), ("model", True)}


def test_a_pause_and_an_error_end_when_the_step_does():
    saver, broken = MemorySaver(), [True]
    graph = chain(saver, ask=lambda s: {"value": interrupt("ok?"), "n": broken and fails(s)})
    inspector = Inspector(saver)

    def marks():
        entry = next(entry for entry in inspector.log("t").entries if entry.next == ("ask",))
        return entry.paused, entry.error is not None

    graph.invoke({"n": 0}, on())
    assert marks() == (True, False)
    run_to_failure(graph, Command(resume="yes"))
    assert marks() == (False, True)
    broken.clear()
    graph.invoke(None, on())
    assert marks() == (False, False)


def test_named_branches_are_listed_and_labelled(saver):
    graph = chain(saver, a={"n": 1}, b=lambda state: fails(state) if state["n"] == 1 else {})
    run_to_failure(graph, {"n": 0})
    timeline = Timeline(saver, graph)
    timeline.fork("t@b", "fix", set={"n": 2})
    inspector = Inspector(saver)
    summaries = [(b.name, b.is_head, b.status) for b in inspector.branches("t")]
    assert summaries == [("main", True, "failed"), ("fix", False, "done")]
    tip, edit, head, *_ = inspector.log("t").entries
    assert (tip.labels, tip.branch, tip.on_head, tip.rails.column) == (("fix",), "fix", False, 1)
    assert (edit.edited, edit.author, edit.changed) == (True, None, ("n",))
    assert (head.is_head, head.rails.column, head.rails.joins) == (True, 0, (1,))
    timeline.checkout("t@fix")
    assert [(b.name, b.is_head) for b in inspector.branches("t")] == [
        ("fix", True),
        ("main", False),
    ]


def test_subgraphs_open_by_place_or_namespace(saver):
    chain(saver, inner=chain(x={"n": 1}, y={"n": 2})).invoke({"n": 0}, on())
    inspector = Inspector(saver)
    (call,) = inspector.log("t").entries[0].ran[0].subgraphs
    page = inspector.log(call.place)
    assert page == inspector.log("t", namespace=call.namespace)
    assert [entry.next for entry in page.entries] == [(), ("y",), ("x",), (START,)]
    assert inspector.shape(call.place).nodes == (START, "x", "y")
    assert [(e.source, e.target) for e in inspector.shape("t").edges] == [(START, "inner")]
    with pytest.raises(UnknownPlaceError, match=f"Did you mean '{call.namespace}'"):
        inspector.log("t", namespace="inner")


def test_pruned_history_is_marked(saver):
    loop(saver, lambda state: {}, 6).invoke({"n": 0}, on())
    saver.prune(keep=2)
    head, oldest = Inspector(saver).log("t").entries
    assert (head.pruned, oldest.pruned, oldest.parent) == (False, True, None)
    assert ([run.node for run in oldest.ran], oldest.rails.down) == (["work"], False)


@pytest.mark.parametrize("seed", range(8))
def test_pages_add_up_and_the_rails_lead_to_the_parents(seed):
    dice, saver = random.Random(seed), MemorySaver()
    graph = loop(saver, lambda state: {}, 5)
    graph.invoke({"n": 0}, on())
    inspector = Inspector(saver)
    for _ in range(5):
        if dice.random() < 0.5:
            graph.invoke(None, at_step(graph, dice.randrange(4)))
        else:
            Timeline(saver, graph).fork(dice.choice(inspector.log("t").entries).place)
    if seed % 2:
        saver.prune(keep=9)
    whole, paged, before = inspector.log("t", None).entries, [], None
    while True:
        page = inspector.log("t", 4, before)
        paged += page.entries
        if (before := page.next_before) is None:
            break
    assert tuple(paged) == whole
    assert inspector.log("t", 1, whole[2].place).entries == whole[3:4]
    lines = {}
    for entry in whole:
        rails = entry.rails
        for column in [*rails.joins, *[rails.column] * rails.up]:
            assert lines.pop(column) == entry.place
        assert rails.through == tuple(sorted(lines))
        assert rails.column not in lines
        if rails.down:
            lines[rails.column] = entry.parent
    assert not lines
