import random

import pytest

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.checkpoint.sqlite import SqliteSaver
from forkpoint.errors import StorageError, UnknownPlaceError, UnknownThreadError
from forkpoint.timeline import Timeline
from forkpoint.timeline.inspector import Inspector
from forkpoint.timeline.paths import format_path, parse_path
from support.histories import at_step, chain, loop, on

pytestmark = pytest.mark.usefixtures("engine")


@pytest.mark.parametrize(
    ("text", "steps"),
    [
        ("a", ("a",)),
        ('a.b[0]["odd key"]', ("a", "b", 0, "odd key")),
        ("items[-1].price", ("items", -1, "price")),
        ("['a.b'][ 2 ]", ("a.b", 2)),
        (r'["say \"]\""].x-y', ('say "]"', "x-y")),
        ("größe.7", ("größe", "7")),
    ],
)
def test_paths_parse(text, steps):
    assert parse_path(text) == steps


@pytest.mark.parametrize(
    ("text", "column"),
    [("", 1), (".a", 1), ("a.", 3), ("a..b", 3), ("a[", 3), ("a[x]", 3), ("a[0]b", 5), ("a b", 2)],
)
def test_a_bad_path_names_its_column(text, column):
    with pytest.raises(ValueError, match=f"at column {column}"):
        parse_path(text)


def test_any_path_survives_formatting():
    dice = random.Random(1)
    for _ in range(500):
        keys = [
            "".join(dice.choices("a1.[]\"'\\ =\né\x1b\ud800", k=dice.randrange(4))) for _ in "ab"
        ]
        steps = tuple(dice.choices([*keys, 0, -3], k=dice.randint(1, 4)))
        assert parse_path(format_path(steps)) == steps
        assert format_path(steps).isprintable()


def test_each_kind_of_reference(saver):
    graph = chain(saver, plan={"n": 1}, inner=chain(deep={"n": 2}), report={"n": 3})
    graph.invoke({"n": 0}, on())
    inspector = Inspector(saver)
    middle = inspector.show("t@1")
    assert (inspector.show("t").step, middle.state["n"]) == (3, 1)
    assert inspector.show("t@-1").source == "input"
    assert inspector.show("t@main").is_head
    assert inspector.show("t@report").next == ("report",)
    assert inspector.show("t@deep").namespace.startswith("inner:")
    for reference in (middle.id, middle.id[:18].upper(), middle.place.partition("@")[2]):
        assert inspector.show(f"t@{reference}").place == middle.place


def test_steps_and_nodes_are_counted_on_the_current_branch():
    saver = MemorySaver()
    graph = loop(saver, lambda state: {}, 4)
    graph.invoke({"n": 0}, on())
    Timeline(saver, graph).fork("t@1", "trial", set={"value": "edited"})
    inspector = Inspector(saver)
    assert "value" not in inspector.show("t@3").state
    assert inspector.show("t@trial:3").state["value"] == "edited"
    assert inspector.show("t@trial").branch == "trial"
    assert inspector.show("t@work").step == 3
    graph.invoke(None, graph.update_state(at_step(graph, 1), {"value": "moved"}))
    assert inspector.show("t@3").state["value"] == "moved"


def test_thread_ids_may_contain_an_at_sign():
    saver = MemorySaver()
    for thread, n in (("ann@example.org", 1), ("ann", 2)):
        chain(saver, a={"log": ["a"]}).invoke({"n": n}, on(thread))
    inspector = Inspector(saver)
    assert inspector.show("ann@example.org").state["n"] == 1
    assert inspector.show("ann@example.org@0").next == ("a",)
    assert inspector.show("ann@0").state["n"] == 2


def test_unknown_names_get_suggestions(saver):
    chain(saver, lookup={"n": 1}).invoke({"n": 0}, on("order-17"))
    inspector = Inspector(saver)
    with pytest.raises(UnknownThreadError, match="Did you mean 'order-17'"):
        inspector.show("order-71@0")
    with pytest.raises(UnknownPlaceError, match=r"from -1 to 1, .*: main\. Did you mean 'lookup'"):
        inspector.show("order-17@lookpu")
    with pytest.raises(UnknownPlaceError, match="Several checkpoints"):
        inspector.show("order-17@c0")
    for nonsense in ("", "@", "\0", "x" * 999):
        with pytest.raises(UnknownThreadError):
            inspector.show(nonsense)


def test_reading_never_creates_or_changes_a_database(tmp_path):
    path = tmp_path / "threads.db"
    with Inspector(path) as inspector, pytest.raises(StorageError, match="no database at"):
        inspector.threads()
    assert not list(tmp_path.iterdir())
    with SqliteSaver(path) as saver:
        chain(saver, a={"n": 1}).invoke({"n": 0}, on())
    before = path.read_bytes()
    with Inspector(str(path)) as inspector:
        assert inspector.blame("t", "n").subject.origin.node == "a"
    assert path.read_bytes() == before
    with pytest.raises(StorageError, match=r"Did you mean 'threads\.db'"):
        Inspector(tmp_path / "thread.db").show("t")


def test_a_url_is_opened_and_a_given_saver_is_left_open(postgres_url):
    with Inspector(postgres_url) as owner:
        graph = chain(owner.saver, a={"n": 1})
        graph.invoke({"n": 0}, on())
        with Inspector(owner.saver) as guest:
            assert guest.show("t").state["n"] == 1
        graph.invoke({"n": 0}, on("u"))
        assert [thread.thread_id for thread in owner.threads()] == ["u", "t"]
