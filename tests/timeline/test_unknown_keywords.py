import pytest
from reading_rig import chain, on

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.timeline import Timeline
from forkpoint.timeline.timeline import replay_fixture


def test_an_unknown_keyword_is_refused_before_anything_is_written():
    saver = MemorySaver()
    graph = chain(saver, a=lambda state: {"value": 1})
    graph.invoke({}, on("t"))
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
