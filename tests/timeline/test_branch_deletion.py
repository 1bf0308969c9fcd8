"""Deleting branches, on both engines."""

import pytest

from forkpoint.errors import UnknownPlaceError
from forkpoint.storage.retention import all_records
from forkpoint.timeline import Timeline
from forkpoint.timeline.export.thread_copy import ThreadCopy
from support import attached, durability
from support.durability import says
from support.graphs import CONFIG

LARGE = [f"entry {n**3}" for n in range(200)]


@pytest.fixture(params=[durability.chain, attached.chain], ids=["ours", "langgraph"])
def chain(request):
    return request.param


@pytest.fixture
def timeline(saver, chain):
    graph = chain(saver, a=says("a"), inner=chain(None, b=says("b")), c=says("c"))
    graph.invoke({"log": ["in"]}, CONFIG)
    return Timeline(saver, graph)


def records(timeline):
    ThreadCopy.take(timeline.saver.store, "t")  # It raises if anything is missing.
    return set(all_records(timeline.saver.store, "t"))


def history(timeline):
    return [snapshot.values for snapshot in timeline.app.get_state_history(CONFIG)]


def test_a_deleted_branch_leaves_the_thread_as_it_was(timeline):
    before, seen = records(timeline), history(timeline)
    timeline.fork("t@inner", "trial", set={"log": LARGE})
    report = timeline.delete_branch("t@trial")
    assert (records(timeline), history(timeline)) == (before, seen)
    assert report.checkpoints > 3  # Its subgraph's too.
    assert [branch.name for branch in timeline.branches("t")] == ["main"]
    assert timeline.fork("t@inner", "trial").status == "done"


def test_what_another_branch_descends_from_stays_until_that_goes_too(timeline):
    before, seen = records(timeline), history(timeline)
    timeline.fork("t@a", "first", set={"log": LARGE})
    timeline.fork("t@first:c", "second")
    timeline.fork("t@first:c", "third")
    steps = [timeline.value(f"t@third:{step}") for step in range(4)]
    assert timeline.delete_branch("t@first").checkpoints == 1
    timeline.delete_branch("t@second")
    assert [timeline.value(f"t@third:{step}") for step in range(4)] == steps
    assert history(timeline) == seen

    timeline.checkout("t@third")
    assert all(values in history(timeline) for values in steps)
    timeline.app.invoke({"log": ["more"]}, CONFIG)
    timeline.checkout("t@main")
    timeline.delete_branch("t@third")
    assert (records(timeline), history(timeline)) == (before, seen)


def test_the_head_is_refused_and_the_line_that_it_left_can_go(timeline):
    with pytest.raises(ValueError, match=r"'main' is checked out.*It is the only one"):
        timeline.delete_branch("t@main")
    timeline.fork("t@c", "fix", set={"log": ["fixed"]})
    timeline.checkout("t@fix")
    with pytest.raises(ValueError, match=r"'fix' is checked out.*another first: main"):
        timeline.delete_branch("t@fix")
    for place in ("t", "t@1", "t@main:1"):
        with pytest.raises(UnknownPlaceError, match="can be deleted are: main"):
            timeline.delete_branch(place)
    assert timeline.delete_branch("t@main").checkpoints == 1
    assert records(timeline)
    assert timeline.app.invoke({"log": []}, CONFIG)["log"][:3] == ["fixed", "c", "a"]
