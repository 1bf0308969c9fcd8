"""The debugger on threads that ForkpointSaver wrote without `attach`."""

import operator
from typing import Annotated, TypedDict

import pytest
from langgraph.channels.delta import DeltaChannel
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt

from forkpoint.errors import ForkpointError, StorageError, ThreadMayBeRunningError
from forkpoint.graph import StateGraph as OwnGraph
from forkpoint.langgraph import ForkpointSaver, attach
from forkpoint.timeline import Timeline
from forkpoint.workers import Client, Worker
from support.graphs import CONFIG, PATIENCE, thread
from support.shell import Shell
from support.web import serving


def extend(old, writes):
    return [*old, *(item for write in writes for item in write)]


class Plain(TypedDict, total=False):
    notes: Annotated[list, operator.add]
    n: int


class Delta(TypedDict, total=False):
    notes: Annotated[list, DeltaChannel(extend)]
    n: int


def build(schema=Plain, kind=StateGraph):
    def divide(state):
        return {"notes": ["divided"], "n": 10 // state["n"] if "n" in state else interrupt("n?")}

    made = kind(schema).add_node("read", lambda state: {"notes": ["read"]})
    return made.add_node("divide", divide).add_edge(START, "read").add_edge("read", "divide")


builder = build()
APP = ("--app", f"{__file__}:builder")


@pytest.fixture
def saver(tmp_path):
    with ForkpointSaver(tmp_path / "forkpoint.db") as made:
        yield made


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path)


def test_failures_and_questions_are_read_without_the_app(saver, shell):
    graph = builder.compile(saver)
    graph.invoke({"notes": []}, thread("asks"))
    with pytest.raises(ZeroDivisionError):
        graph.invoke({"n": 0}, CONFIG)
    listed = {(t["thread_id"], t["status"], t["node"]) for t in shell.json("threads")}
    assert listed == {("t", "failed", "divide"), ("asks", "paused", "divide")}
    assert '10 // state["n"]' in shell("show", "t").stdout
    assert [q["value"] for q in shell.json("show", "asks")["questions"]] == ["n?"]
    assert {run.seconds for entry in Timeline(saver).log("t").entries for run in entry.ran} == {
        None
    }
    for command in ("log t", "show t", "show t@0", "diff t@-1 t", "blame t"):
        shown = shell(*command.split()).stdout
        assert not any(text in shown for text in ("branch:", "__pregel", " ms")), shown
    shell("export", "t", "-o", "t.forkpoint")
    Timeline(saver).import_file(shell.folder / "t.forkpoint", "copy")
    shell("prune", "--all", "--keep", "1")
    shell("delete", "t", "--yes")
    assert graph.get_state(thread("copy")).values == {"notes": ["read"], "n": 0}


def test_a_delta_key_is_shown_by_its_writes(saver, shell):
    build(Delta).compile(saver).invoke({"notes": ["mine"], "n": 5}, CONFIG)
    timeline = Timeline(saver)
    writes = [(w.step, w.node, w.value) for w in timeline.delta_writes("t")]
    assert writes == [(0, START, ["mine"]), (1, "read", ["read"]), (2, "divide", ["divided"])]
    assert set(timeline.log("t").entries[0].changed) == {"n", "notes"}
    diff = timeline.diff("t@1", "t")
    assert (diff.writes_a, [write.value for write in diff.writes_b]) == ((), [["divided"]])
    assert [b.origin.node for b in timeline.blame("t", "notes").lines] == [None, "read", "divide"]
    for command in ("show t", "diff t@1 t", "blame t notes"):
        shown = shell(*command.split()).stdout
        assert all(text in shown for text in ("attach()", "divided")), shown
    assert "DeltaChannel" in shell.error("show", "t", "notes")
    with serving(saver) as site:
        page = site.get("checkpoint", place="t").json
    assert [key["size"] for key in page["writes"]["children"]] == [3]
    assert page["differences"]["changes"][-1]["after"] == "'divided'"


def test_bisect_takes_the_app_to_judge_a_delta_key(saver):
    build(Delta).compile(saver).invoke({"notes": [], "n": 5}, CONFIG)

    def bad(state):
        return "read" in state.get("notes", ())

    with pytest.raises(ForkpointError, match="give the app"):
        Timeline(saver).bisect("t", bad)
    assert Timeline(saver, build(Delta)).bisect("t", bad).first_bad.nodes == ("read",)


@pytest.mark.parametrize("is_attached", [False, True])
def test_a_delta_key_is_edited_and_forked(saver, is_attached):
    graph = build(Delta).compile(saver)
    graph = attach(graph, saver) if is_attached else graph
    graph.invoke({"notes": ["mine"], "n": 5}, CONFIG)
    timeline = Timeline(saver, build(Delta))
    assert timeline.replay("t@divide").values["notes"] == ["mine", "read", "divided"]
    assert timeline.fork("t@main:divide", set={"notes": []}).values["notes"] == ["divided"]
    timeline.fork("t@main:divide", "fix", set={"notes[0]": "ours"})
    assert graph.get_state(CONFIG).values["notes"] == ["mine", "read", "divided"]
    timeline.checkout("t@fix")
    assert graph.invoke({"n": 1}, CONFIG)["notes"] == ["ours", *["read", "divided"] * 2]


def test_an_unfinished_thread_is_resumed_only_when_confirmed(saver, shell):
    for name in ("t", "page"):
        builder.compile(saver, interrupt_before=["divide"]).invoke({"n": 5}, thread(name))
    assert all("may be running" in shell(*c).stdout for c in (["threads"], ["show", "t"]))
    timeline = Timeline(saver, builder)
    for call in (lambda: timeline.resume("t"), lambda: timeline.run("t", {"n": 1})):
        with pytest.raises(ThreadMayBeRunningError, match="assume_stopped=True"):
            call()
    assert timeline.replay("t", "trial").status == "done"
    assert "--yes" in shell("resume", "t", *APP, code=1).stderr
    assert shell.json("resume", "t", "--yes", *APP)["values"]["n"] == 2
    assert not timeline.show("t").may_be_running
    assert shell.json("checkout", "t@trial", *APP)["previous"] == "main"
    with serving(saver, builder) as site:
        assert site.get("checkpoint", place="page").json["may_be_running"]
        assert site.post("resume", {"place": "page"}).status == 409
        assert site.post("resume", {"place": "page", "assume_stopped": True}).status == 202


def test_the_wrong_engine_is_refused_before_anything_is_written(saver):
    build(Delta).compile(saver).invoke({"notes": ["mine"], "n": 5}, thread("theirs"))
    build(kind=OwnGraph).compile(saver).invoke({"n": 5}, thread("ours"))
    for name, app in (("theirs", build(kind=OwnGraph)), ("ours", builder)):
        timeline, before = Timeline(saver, app), saver.storage.store.thread(name).root
        for call in (timeline.fork, timeline.replay, timeline.resume):
            with pytest.raises(ForkpointError, match="engine"):
                call(name)
        assert saver.storage.store.thread(name).root == before


def test_a_worker_takes_the_saver_and_leaves_an_unfinished_thread_alone(postgres_url):
    with ForkpointSaver(postgres_url) as saver:
        builder.compile(saver, interrupt_before=["divide"]).invoke({"n": 5}, CONFIG)
        before = saver.storage.store.thread("t").root
        with Worker({"g": builder}, saver), Client(saver) as client:
            assert client.wait(client.submit("g", "u", {"n": 2}).id, PATIENCE).value["n"] == 5
        assert saver.storage.store.thread("t").root == before


def test_a_saver_on_sqlite_is_refused_for_workers(saver):
    with pytest.raises(StorageError, match="Workers need PostgreSQL"):
        Client(saver)


@pytest.mark.parametrize(("reply", "status"), [("y\n", "done"), ("\n", "stalled")])
def test_a_terminal_is_asked_whether_the_thread_has_stopped(saver, shell, reply, status):
    builder.compile(saver, interrupt_before=["divide"]).invoke({"n": 5}, CONFIG)
    done = shell("resume", "t", *APP, stdin=reply, is_terminal=True, code=int(status != "done"))
    assert "Has it stopped?" in done.stderr
    assert [found.status for found in Timeline(saver).threads()] == [status]
