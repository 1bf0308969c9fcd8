import pytest
from langchain_core.messages import AIMessage

from forkpoint.timeline import Timeline
from forkpoint.timeline.inspector import Inspector
from support.histories import Item, chain, history_of, loop, on

pytestmark = pytest.mark.usefixtures("engine")


def test_the_first_bad_state_is_found_although_it_recovered():
    found = history_of([0, 0, -1, 0, 0, 0, 0, 0, -1]).bisect("t", lambda s: s["value"] < 0)
    assert (found.first_bad.step, found.first_bad.nodes, found.last_good.step) == (2, ("work",), 1)
    assert ("value", 0, -1) in [(c.path, c.before, c.after) for c in found.changes]
    assert (found.checked, found.skipped, found.pruned) == (4, 1, False)


def test_no_state_may_be_bad():
    found = history_of([0, 1, 2]).bisect("t", lambda state: state["value"] < 0)
    assert (found.first_bad, found.last_good.step, found.changes) == (None, 2, ())


def test_the_predicate_gets_real_objects(saver):
    graph = chain(saver, a={"messages": [("ai", "hi")]}, b={"value": Item("tea", -1)}, c={})
    graph.invoke({"n": 0}, on())
    inspector = Inspector(saver)
    assert inspector.bisect("t", lambda s: s["value"] == Item("tea", -1)).first_bad.nodes == ("b",)
    spoke = inspector.bisect("t", lambda state: isinstance(state["messages"][-1], AIMessage))
    assert spoke.first_bad.nodes == ("a",)


def test_every_state_is_exact_even_if_the_predicate_empties_it():
    values = [[f"{k:>80}" for k in range(max(0, n - 9), n) if k % 7] for n in range(80)]
    seen = []

    def watch(state):
        seen.append(list(state["value"]))
        state["value"].clear()

    history_of(values).bisect("t", watch)
    assert seen == values


def test_only_the_line_to_the_place_is_searched(saver):
    graph = loop(saver, lambda state: {}, 5)
    graph.invoke({"n": 0, "value": 0}, on())
    timeline = Timeline(saver, graph)
    timeline.fork("t@2", "trial", set={"value": 1})
    assert timeline.bisect("t", lambda state: state["value"]).first_bad is None
    assert timeline.bisect("t@trial", lambda state: state["value"]).first_bad.source == "update"
    saver.prune(keep=2)
    found = timeline.bisect("t", lambda state: state["n"] > 1)
    assert (found.first_bad.step, found.last_good, found.pruned) == (4, None, True)


def test_a_broken_predicate_is_reported():
    inspector = history_of([0, 1])
    with pytest.raises(ValueError, match="Did you mean 'value'"):
        inspector.bisect("t", lambda state: state["valeu"])
    with pytest.raises(ZeroDivisionError) as caught:
        inspector.bisect("t", lambda state: 1 / state["value"])
    assert inspector.show("t@0").place in caught.value.__notes__[0]
