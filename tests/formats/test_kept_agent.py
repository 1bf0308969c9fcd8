"""From format 2 on: a thread of LangGraph's engine, the store, the cache and encryption."""

import gzip
import json
import shutil
from pathlib import Path

import pytest
from langgraph.types import Command

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.errors import EncryptionKeyError
from forkpoint.langgraph import attach
from forkpoint.timeline import Timeline
from forkpoint.workers import Client, Worker
from formats import stored_agent
from formats.stored_agent import KEY, THREAD, USER, Agent, outline
from formats.stored_app import one_of_each
from support.programs import on_the_same_python
from support.servers import sql

pytestmark = pytest.mark.parametrize(
    "folder",
    sorted(file.parent for file in Path(__file__).parent.glob("*/agent.sqlite")),
    ids=lambda folder: folder.name,
)


def seen_in(folder, kind):
    return json.loads(gzip.decompress((folder / "seen.json.gz").read_bytes()))[f"agent {kind}"]


@pytest.fixture(params=["sqlite", "encrypted", "postgres"])
def agent(request, folder, tmp_path):
    if request.param == "postgres":
        location = request.getfixturevalue("postgres_url")
        sql(location, gzip.decompress((folder / "encrypted.sql.gz").read_bytes()).decode())
    else:
        name = "agent.sqlite" if request.param == "sqlite" else "encrypted.sqlite"
        location = str(shutil.copy(folder / name, tmp_path))
    stored_agent.ran.clear()
    with Agent(location, None if request.param == "sqlite" else KEY) as opened:
        opened.seen = seen_in(folder, request.param)
        yield opened


def test_the_thread_reads_as_it_was_written_and_takes_its_answer(agent):
    assert outline(agent.graph) == agent.seen
    assert [t.thread_id for t in Timeline(agent.saver).threads(where={"user": "u7"})] == ["agent"]
    last = agent.graph.invoke(Command(resume="fine"), THREAD)["messages"][-1]
    assert (last.content, stored_agent.ran) == ("Done: fine, 6 paid", ["refund", "model"])


@on_the_same_python
def test_its_calls_and_memories_replay(agent):
    agent.store.put(USER, "tone", {"text": "Be curt."})
    report = Timeline(agent.saver, agent.graph).backtest()
    assert ([thread.outcome for thread in report.threads], stored_agent.ran) == (["same"], [])


def test_the_items_and_the_held_write_are_there(agent):
    assert ascii(agent.store.get(USER, "tone").value["values"]) == ascii(one_of_each())
    if agent.store.index_config:
        assert agent.store.search(USER, query="8 a time", limit=1)[0].key == "tone"
    Timeline(agent.saver, agent.graph).checkout("agent@other", apply_writes=True)
    assert agent.store.get(USER, "last").value == {"text": "Another."}


@on_the_same_python
def test_the_cache_entry_is_there(agent):
    assert (agent.pricing.invoke({"count": 2}), stored_agent.ran) == ({"total": 4}, [])


@pytest.mark.parametrize("agent", ["postgres"], indirect=True)
def test_a_queued_run_is_served(agent):
    with Client(agent.saver) as client, Worker({"agent": agent.graph}, agent.saver):
        [run] = client.list_runs()
        assert client.wait(run.id, 60).value["messages"][-1].content == "Done: queued, 6 paid"


@pytest.mark.parametrize("agent", ["sqlite"], indirect=True)
def test_the_encrypted_export_opens_with_its_key(agent, folder):
    timeline = Timeline(MemorySaver())
    with pytest.raises(EncryptionKeyError):
        timeline.import_file(folder / "agent.export")
    timeline.import_file(folder / "agent.export", encryption_key=KEY)
    assert outline(attach(agent.graph, timeline.saver)) == agent.seen
