"""A thread goes on as if nothing had happened after it is pruned, copied, exported or imported."""

import importlib
import operator
from typing import Annotated, TypedDict

import pydantic
import pytest
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command

import forkpoint.types
from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.errors import ForkpointError
from forkpoint.langgraph import ForkpointSaver, attach
from forkpoint.migrate import import_threads
from forkpoint.storage.reader import ThreadReader
from forkpoint.timeline.inspector import Inspector
from support.savers import THREAD, history, in_a_row

SECRET = "hunter2-hunter2"


def extend(old, writes):
    return [*old, *(item for write in writes for item in write)]


class Order(pydantic.BaseModel):
    lines: list[str]


def program(library="langgraph", frequency=None, ran=None):
    """Two subgraphs, one with a memory, and a Send. The pause is beside a finished task."""
    graphs, types = (importlib.import_module(f"{library}.{name}") for name in ("graph", "types"))
    reducer = DeltaChannel(extend, snapshot_frequency=frequency) if frequency else operator.add

    class State(TypedDict, total=False):
        log: Annotated[list, reducer]
        card: str
        order: Order

    def count(state):
        return {"log": [len(state["log"])]}

    def ask(state):
        return {"log": [types.interrupt(f"Charge {state.get('card')}?"), types.interrupt("Sure?")]}

    def inner(*nodes, **options):
        builder = graphs.StateGraph(State).add_sequence(nodes)
        return builder.add_edge(graphs.START, nodes[0].__name__).compile(**options)

    memory, asking = inner(count, checkpointer=True), inner(count, ask)

    def remember(state):
        return {"log": [memory.invoke({"log": ["seen"]})["log"][-1]]}

    def approve(state):
        return {"log": asking.invoke({"log": [], "card": state.get("card")})["log"]}

    def side(given):
        (ran if ran is not None else []).append("side")
        return {"log": ["side"]}

    builder = graphs.StateGraph(State).add_node(remember).add_node(approve).add_node(side)
    builder.add_edge(graphs.START, "remember").add_edge("remember", "approve")
    return builder.add_conditional_edges("remember", lambda state: [types.Send("side", state)])


def begin(graph, durability="sync", **given):
    """Two turns, and a third that stops at its second question."""
    for turn in range(3):
        config = {"configurable": {"thread_id": "t", "run_id": f"run-{turn}"}}
        graph.invoke({"log": [f"turn {turn}"], **given}, config, durability=durability)
        for answer in ("yes", "sure")[: 1 if turn == 2 else 2]:
            graph.invoke(Command(resume=answer), config, durability=durability)
    return graph


def go_on(graph, config=THREAD, command=Command):
    inputs = [command(resume="ok"), {"log": ["more"]}, command(resume=1), command(resume=2)]
    return [graph.invoke(given, config)["log"] for given in inputs]


def expected(frequency=None, durability="sync"):
    return go_on(begin(program(frequency=frequency).compile(InMemorySaver()), durability))


def pruned(saver, tmp_path):
    saver.prune(["t"])
    return saver, THREAD


def without_old_runs(saver, tmp_path):
    saver.delete_for_runs(["run-0", "run-1"])
    return saver, THREAD


def copied(saver, tmp_path):
    saver.copy_thread("t", "copy")
    saver.delete_thread("t")
    return saver, {"configurable": {"thread_id": "copy"}}


def exported(saver, tmp_path, **options):
    Inspector(saver.storage).export("t", tmp_path / "t.forkpoint", **options)
    import_threads(tmp_path / "t.forkpoint", target := MemorySaver())
    return ForkpointSaver(target, serde=saver.serde), THREAD


def pruned_and_exported(saver, tmp_path):
    return exported(pruned(saver, tmp_path)[0], tmp_path)


@pytest.mark.parametrize("move", [pruned, without_old_runs, copied, pruned_and_exported])
@pytest.mark.parametrize(
    ("frequency", "durability", "is_attached"),
    [(None, "sync", False), (3, "async", False), (1000, "exit", False), (1000, "sync", True)],
)
def test_a_paused_thread_stays_whole(move, frequency, durability, is_attached, tmp_path):
    def graph(saver):
        builder = program(frequency=frequency, ran=ran)
        return attach(builder.compile(), saver) if is_attached else builder.compile(saver)

    saver, ran = ForkpointSaver(MemorySaver()), []
    begin(graph(saver), durability)
    saver, config = move(saver, tmp_path)
    assert go_on(graph(saver), config) == expected(frequency, durability)
    assert len(ran) == 4


def test_pruning_keeps_a_delta_channel_back_to_its_snapshot():
    graph = begin(program(frequency=5).compile(ForkpointSaver(MemorySaver())))
    before = history(graph)
    graph.checkpointer.prune(["t"])
    after = history(graph)
    assert 1 < len(after) < len(before) / 2
    assert [state.values for state in after] == [state.values for state in before[: len(after)]]


@pytest.mark.parametrize("frequency", [None, 3])
def test_deleting_the_last_run_rolls_the_thread_back(frequency):
    graph = begin(program(frequency=frequency).compile(ForkpointSaver(MemorySaver())))
    before = next(state for state in history(graph) if state.metadata["run_id"] == "run-1")
    graph.checkpointer.delete_for_runs(["run-2"])
    assert graph.get_state(THREAD) == before
    assert graph.invoke({"log": ["again"]}, THREAD)["log"][-3:] == ["again", 5, "side"]


@pytest.mark.parametrize("key", ["card", "log"])
@pytest.mark.parametrize("frequency", [None, 3])
def test_a_redacted_export_leaks_nothing_and_goes_on(key, frequency, tmp_path):
    builder, saver = program(frequency=frequency), ForkpointSaver(MemorySaver())
    begin(builder.compile(saver), **{key: SECRET if key == "card" else [SECRET]})
    assert SECRET in repr(list(saver.list(None)))
    saver, _ = exported(saver, tmp_path, redact=[key])
    assert SECRET not in repr(list(saver.list(None)))
    assert go_on(builder.compile(saver))[-1][-3:] == [1, 2, "side"]


def test_a_redacted_export_drops_what_was_pickled(tmp_path):
    class State(TypedDict):
        card: object

    saver = ForkpointSaver(MemorySaver(), serde=JsonPlusSerializer(pickle_fallback=True))
    graph = in_a_row(State, ("a", lambda state: None)).compile(saver)
    graph.invoke({"card": operator.itemgetter(SECRET)}, THREAD)
    assert SECRET in repr(list(saver.list(None)))
    assert SECRET not in repr(list(exported(saver, tmp_path, redact=["card"])[0].list(None)))


@pytest.fixture(params=["sqlite", "postgres"])
def source(request, tmp_path):
    """A location, and LangGraph's own saver on it."""
    is_file = request.param == "sqlite"
    location = str(tmp_path / "old.db") if is_file else request.getfixturevalue("postgres_url")
    with (SqliteSaver if is_file else PostgresSaver).from_conn_string(location) as saver:
        saver.setup()
        yield location, saver


@pytest.mark.parametrize(("frequency", "durability"), [(None, "sync"), (3, "sync"), (1000, "exit")])
def test_an_imported_thread_goes_on_under_langgraph(source, frequency, durability):
    builder = program(frequency=frequency, ran=(ran := []))
    states = history(begin(builder.compile(source[1]), durability))
    graph = builder.compile(ForkpointSaver(MemorySaver()))
    assert import_threads(source[0], graph.checkpointer).refused == {}
    assert history(graph) == states
    assert go_on(graph) == expected(frequency, durability)
    assert len(ran) == 4


def test_a_langgraph_graph_gives_an_import_its_classes_and_shape(tmp_path):
    with SqliteSaver.from_conn_string(path := str(tmp_path / "old.db")) as theirs:
        begin(program(frequency=3).compile(theirs), order=Order(lines=["tea"]))
    assert "--app" in import_threads(path, MemorySaver()).refused["t"]
    graph = program(frequency=3).compile(saver := ForkpointSaver(MemorySaver()))
    report = import_threads(path, saver, app=graph)
    assert report.refused == {}
    assert import_threads(path, saver, app=graph).unchanged == 1
    reader = ThreadReader(saver.storage.store, "t")
    assert ["remember", "approve", "edge", None] in reader.shape_at(reader.root.shapes[0])["edges"]
    assert graph.get_state(THREAD).values["order"] == Order(lines=["tea"])
    assert go_on(graph) == expected(3)


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_a_paused_thread_goes_on_under_our_engine(durability):
    storage, ran = MemorySaver(), []
    begin(program(ran=ran).compile(ForkpointSaver(storage)), durability)
    ours = program("forkpoint", ran=ran).compile(storage)
    assert list(map(sorted_log, go_on(ours, command=forkpoint.types.Command))) == list(
        map(sorted_log, expected())
    )
    assert len(ran) == 4
    with pytest.raises(ForkpointError, match="Go on with it on forkpoint's engine"):
        program().compile(ForkpointSaver(storage)).invoke({"log": []}, THREAD)


def sorted_log(log):
    return sorted(map(str, log))


def test_our_engine_refuses_a_delta_channel_that_has_only_writes():
    begin(program(frequency=1000).compile(ForkpointSaver(storage := MemorySaver())))
    with pytest.raises(ForkpointError, match="DeltaChannel"):
        program("forkpoint").compile(storage).invoke(forkpoint.types.Command(resume=1), THREAD)
