import asyncio
import base64
import json
import random
import shutil
from pathlib import Path

import pytest

from forkpoint.checkpoint.base import BaseCheckpointSaver
from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.errors import DamagedRecordError, EncryptionKeyError
from forkpoint.graph import START, StateGraph
from forkpoint.storage.encryption import Keys
from forkpoint.timeline import Timeline
from forkpoint.types import CachePolicy
from forkpoint.workers import Client, RunFailedError, Worker
from support.encryption import (
    NEW,
    OLD,
    OTHER,
    PLACES,
    State,
    builder,
    marker,
    opened,
    opened_cache,
    plant,
    readable,
    rows,
    sql,
)
from support.shell import Shell

FORMAT_1 = Path(__file__).parent.parent / "formats/1/threads.sqlite"


@pytest.mark.parametrize("key", [None, NEW], ids=["plain", "encrypted"])
def test_no_user_data_is_readable(location, engine, key, monkeypatch):
    for module in ("framing", "revisions"):  # Compression would hide some markers by itself.
        monkeypatch.setattr(f"forkpoint.storage.{module}.compress", lambda *_: None)
    monkeypatch.setattr("forkpoint.storage.framing._LONGEST_WITH_DICTIONARY", 0)
    with opened(location, key) as saver:
        graph = plant(saver)
        assert readable(location) == (set() if key else PLACES)
    assert readable(location) == (set() if key else PLACES)
    with Timeline(location, graph, encryption_key=key) as timeline:
        assert timeline.show("t").state == {"text": marker("input"), "answer": marker("answer")}
        [thread] = timeline.threads(where={"user": marker("label")}, search=marker("error"))
        assert thread.error == f"ValueError: {marker('error')}"
        assert timeline.threads(where={"user": "another"}) == []
        assert timeline.fork("t@fail", "fix", set={"text": "fine"}).status == "done"
        assert timeline.replay("t@call", models="offline", tools="offline").calls_reused == 2
    if key:
        assert sql(location, "SELECT count(*) FROM forkpoint_records WHERE lane = 6") == [(0,)]


@pytest.mark.parametrize("key", [None, NEW], ids=["plain", "encrypted"])
def test_the_cache_is_not_readable(location, key):
    ran, places = [], {"input", "cached"}
    made = StateGraph(State).add_edge(START, "a")
    policy = CachePolicy(key_func=lambda state: state["text"])
    made.add_node("a", lambda _: ran.append(1) or {"answer": marker("cached")}, cache_policy=policy)

    def run_twice(key):
        with opened_cache(location, key) as cache:
            for _ in range(2):
                output = made.compile(cache=cache).invoke({"text": marker("input")})
                assert output["answer"] == marker("cached")
        return sql(location, "SELECT id FROM forkpoint_cache")

    [old_id] = run_twice(key)
    assert readable(location, places) == (set() if key else {"cached"})
    with opened(location, [OTHER, key] if key else OTHER) as saver:
        saver.rekey()
    assert readable(location, places) == set()
    for wrong in (None, OLD):
        with pytest.raises(EncryptionKeyError):
            run_twice(wrong)
    [new_id] = run_twice(OTHER)
    assert (len(ran), new_id == old_id) == (2, False)


@pytest.mark.parametrize("key", [None, NEW], ids=["plain", "encrypted"])
def test_the_workers_runs_are_not_readable(postgres_url, key):
    places = {"input", "context", "question", "answer", "error"}
    with Client(postgres_url, encryption_key=key) as client:
        with Worker({"g": builder()}, postgres_url, encryption_key=key):
            paused = client.wait(client.submit("g", "t", {"text": marker("input")}).id, 60)
            assert paused.interrupts[0].value == marker("question")
            with pytest.raises(RunFailedError, match=marker("error")) as failed:
                client.wait(client.resume("g", "t", marker("answer")).id, 60)
            assert marker("error") in failed.value.traceback
        client.submit("g", "later", None, context=marker("context"))
    assert readable(postgres_url, places) == (set() if key else places)

    with opened(postgres_url, [OTHER, key] if key else OTHER) as saver:
        saver.rekey()
    assert readable(postgres_url, places) == set()
    with opened(postgres_url, OTHER) as saver, Client(saver) as client:
        assert client.wait(paused.run.id).interrupts == paused.interrupts
        assert marker("error") in client.status(failed.value.run.id).error
    with Client(postgres_url) as client, pytest.raises(EncryptionKeyError, match="no key"):
        client.submit("g", "t", {"text": marker("input")})
    assert sql(postgres_url, "SELECT count(*) FROM forkpoint_runs") == [(3,)]


@pytest.mark.parametrize(
    ("key", "problem"), [(None, "no key was given"), (OTHER, "not given: its")]
)
def test_a_missing_or_wrong_key_is_refused_before_anything_is_written(
    location, engine, key, problem
):
    with opened(location, NEW) as saver:
        plant(saver)
    before = rows(location)
    with opened(location, key) as saver:
        graph = builder().compile(checkpointer=saver)
        for attempt in (
            lambda: graph.invoke({"text": "x"}, {"configurable": {"thread_id": "new"}}),
            lambda: asyncio.run(graph.ainvoke(None, {"configurable": {"thread_id": "t"}})),
            lambda: graph.get_state({"configurable": {"thread_id": "t"}}),
            lambda: list(saver.list_threads()),
            lambda: saver.delete_thread("t"),
            lambda: saver.prune(["t"]),
        ):
            with pytest.raises(EncryptionKeyError, match=problem) as caught:
                attempt()
            assert NEW not in str(caught.value)
            assert OTHER not in str(caught.value)
    assert rows(location) == before


def test_a_key_that_is_set_by_mistake_locks_nobody_out(location):
    with opened(location, None) as saver:
        plant(saver)
    before = rows(location)
    with opened(location, NEW) as saver:
        assert Timeline(saver).show("t").state["text"] == marker("input")
        with pytest.raises(EncryptionKeyError, match="forkpoint rekey"):
            plant(saver, "new")
    assert rows(location) == before


def test_nor_does_it_migrate_a_database(tmp_path):
    location = str(shutil.copy(FORMAT_1, tmp_path / "old.db"))
    with opened(location, NEW) as saver:
        assert [Timeline(saver).show(info.thread_id) for info in saver.list_threads()]
        with pytest.raises(EncryptionKeyError, match="forkpoint rekey"):
            saver.setup()
    assert sql(location, "SELECT max(version) FROM forkpoint_format") == [(1,)]


def test_a_changed_byte_is_detected_anywhere(tmp_path):
    location, chance = str(tmp_path / "threads.db"), random.Random(7)
    with opened(location, NEW) as saver:
        plant(saver)
        stored = [
            ("records", "data", *r)
            for r in sql(location, "SELECT rowid, data FROM forkpoint_records")
        ]
        stored += [
            ("threads", "root", *r) for r in sql(location, "SELECT id, root FROM forkpoint_threads")
        ]
        for table, column, row, data in stored:
            update = f"UPDATE forkpoint_{table} SET {column} = ? WHERE rowid = ?"
            for at in (0, 3, 10, chance.randrange(len(data)), len(data) - 1):
                changed = data[:at] + bytes([data[at] ^ 1 << chance.randrange(8)]) + data[at + 1 :]
                sql(location, update, changed, row)
                with pytest.raises((DamagedRecordError, EncryptionKeyError), match="thread 't'"):
                    Timeline(saver).export("t", tmp_path / "t.forkpoint")
            sql(location, update, data, row)
        assert Timeline(saver).export("t", tmp_path / "t.forkpoint").checkpoints == 4


def test_a_record_decrypts_only_in_its_own_thread_and_only_if_encrypted(location):
    plain = MemorySaver()
    plant(plain)
    with opened(location, NEW) as saver:
        plant(saver)
        saver.copy_thread("t", "copy")
        assert Timeline(saver).show("copy").state == Timeline(saver).show("t").state
        [(root,)] = sql(location, "SELECT root FROM forkpoint_threads WHERE thread_id = 't'")
        update = "UPDATE forkpoint_threads SET root = ? WHERE thread_id = 'copy'"
        for data, problem in (root, "changed or moved"), (plain.store.thread("t").root, "not enc"):
            sql(location, update, data)
            with pytest.raises(DamagedRecordError, match=problem):
                builder().compile(saver).invoke(None, {"configurable": {"thread_id": "copy"}})
            assert sql(location, "SELECT root FROM forkpoint_threads WHERE thread_id = 'copy'") == [
                (data,)
            ]
        assert {info.thread_id for info in saver.list_threads()} == {"t", "copy"}
        saver.delete_thread("copy")
        assert [info.thread_id for info in saver.list_threads()] == ["t"]


def test_a_store_without_a_table_of_keys_checks_each_thread():
    backend = MemorySaver().store
    plant(BaseCheckpointSaver(backend, encryption_key=NEW))
    before = backend.thread("t")
    for key in (None, OTHER):
        graph = builder().compile(BaseCheckpointSaver(backend, encryption_key=key))
        with pytest.raises(EncryptionKeyError, match="'t' is encrypted"):
            graph.invoke(None, {"configurable": {"thread_id": "t"}})
    assert backend.thread("t")[:4] == before[:4]
    assert Timeline(BaseCheckpointSaver(backend, encryption_key=[OTHER, NEW])).show("t").step == 2


RAW = bytes(range(224, 256))


@pytest.mark.parametrize(
    "given",
    [
        RAW,
        RAW.hex(),
        RAW.hex().upper(),
        base64.b64encode(RAW),
        base64.urlsafe_b64encode(RAW).decode().rstrip("="),
        f'\ufeff"{base64.b64encode(RAW).decode()}"\r\n',
        f"{RAW.hex()}, {OLD}",
        f"{RAW.hex()}\n{OLD}\n".encode(),
        f"{RAW.hex()}\r\n".encode("utf-16"),
        (RAW, OLD),
    ],
    ids=range(10),
)
def test_a_key_as_people_save_it(given):
    assert Keys.parse(given).secrets[0] == RAW


@pytest.mark.parametrize(
    "given", ["", " ", [], "hunter2", "x" * 32, b"x" * 16, NEW[:-3], [NEW, ""]], ids=range(8)
)
def test_what_is_no_key_is_refused_and_not_repeated(given):
    with pytest.raises(EncryptionKeyError, match="openssl rand -base64 32") as caught:
        MemorySaver(encryption_key=given)
    assert "hunter2" not in str(caught.value)


def test_exports_and_saved_backtests(tmp_path):
    saver, file = MemorySaver(encryption_key=NEW), str(tmp_path / "t.forkpoint")
    timeline = Timeline(saver, plant(saver))
    state = timeline.show("t").state
    timeline.export("t", file)
    assert Timeline(MemorySaver()).import_file(file).checkpoints == 4

    for encrypt, key in (True, NEW), (OTHER, OTHER):
        timeline.export("t", file, encrypt=encrypt)
        elsewhere = Timeline(MemorySaver())
        for wrong in (None, OLD):
            with pytest.raises(EncryptionKeyError, match=r"t\.forkpoint is encrypted"):
                elsewhere.import_file(file, encryption_key=wrong)
        elsewhere.import_file(file, encryption_key=key)
        assert elsewhere.show("t").state == state
        assert len(elsewhere.threads(where={"user": marker("label")})) == 1
    with pytest.raises(EncryptionKeyError, match="no key to encrypt"):
        elsewhere.export("t", file, encrypt=True)

    timeline.export("t", file, encrypt=True)
    saved = str(tmp_path / "backtest.db")
    assert len(timeline.backtest(folder=tmp_path, save=saved).threads) == 1
    with Timeline(saved) as plain, pytest.raises(EncryptionKeyError):
        plain.threads()


def test_the_commands_take_the_key_from_the_environment(tmp_path):
    shell = Shell(tmp_path)
    shell("run", "app:graph", "--input", json.dumps({"text": marker("input")}), "--thread", "t")
    assert "FORKPOINT_KEY" in shell.error("rekey")
    shell.env["FORKPOINT_KEY"] = NEW
    assert shell.json("rekey")["encrypted"] > 0
    assert readable(str(tmp_path / "forkpoint.db")) == set()
    assert shell.json("show", "t")["state"]["text"] == marker("input")
    assert "not encrypted" in shell("export", "t", "-o", "t.forkpoint").stderr
    assert not shell("export", "t", "-o", "t.forkpoint", "--encrypt").stderr
    shell("import", "t.forkpoint", "--db", "other.db")
    assert shell.thread_ids("--db", "other.db") == ["t"]
    del shell.env["FORKPOINT_KEY"]
    assert "FORKPOINT_KEY" in shell.error("threads")
