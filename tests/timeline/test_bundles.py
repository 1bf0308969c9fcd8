import hashlib
import random

import msgpack
import pytest
import zstandard

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.errors import DamagedRecordError, FormatVersionError, StorageError
from forkpoint.func import task
from forkpoint.storage.framing import seal
from forkpoint.timeline import Timeline
from forkpoint.timeline.export import export_file
from forkpoint.timeline.inspector import Inspector
from forkpoint.timeline.json_data import to_json
from forkpoint.types import Command, interrupt
from support.histories import chain, loop, on

pytestmark = pytest.mark.usefixtures("engine")

VERSION_AT = len(export_file.MAGIC)
BODY_AT = VERSION_AT + 4 + 32


def everything(inspector, thread="t"):
    entries = inspector.log(thread, None).entries
    return to_json(
        [entries, inspector.branches(thread), [inspector.show(e.place) for e in entries]]
    )


@pytest.fixture
def file(tmp_path):
    saver = MemorySaver()
    loop(saver, lambda state: {"log": [f"{state['n']:>300}"]}, 5).invoke({"n": 0}, on())
    Inspector(saver).export("t", tmp_path / "t.fp")
    return tmp_path / "t.fp"


def rewrite(file, change):
    """Change the body, and leave a file whose checksum is right."""
    data = file.read_bytes()
    fields = msgpack.unpackb(zstandard.decompress(data[BODY_AT:]))
    change(fields)
    frame = zstandard.compress(msgpack.packb(fields))
    file.write_bytes(data[: VERSION_AT + 4] + hashlib.sha256(frame).digest() + frame)


def refused(file, error, message):
    inspector = Inspector(MemorySaver())
    with pytest.raises(error, match=message):
        inspector.import_file(file)
    return inspector.threads() == []


def test_an_imported_thread_is_the_same_and_resumes_and_replays(saver, tmp_path, engine):
    calls = []

    @task
    def fetch():
        calls.append(1)
        return "page " * 100

    def build(saver):
        ask = chain(ask=lambda state: {"n": interrupt("ok?")})
        return chain(saver, a=lambda state: {"value": fetch().result()}, inner=ask)

    source = MemorySaver()
    build(source).invoke({"n": 0}, on())
    Timeline(source, build(source)).fork("t@inner", "trial", set={"n": 5})
    written = Inspector(source).export("t", tmp_path / "t.fp")
    target = Timeline(saver, build(saver))
    assert target.import_file(tmp_path / "t.fp") == written
    assert (written.branches, written.bytes) == (
        ("main", "trial"),
        (tmp_path / "t.fp").stat().st_size,
    )
    assert everything(target) == everything(Inspector(source))
    assert target.app.invoke(Command(resume=3), on())["n"] == 3
    target.fork("t@a", "again", offline=True, live=["fetch"] * (engine == "langgraph"))
    assert target.show("t@again").state["value"] == "page " * 100
    if engine == "forkpoint":  # LangGraph's @task calls are not recorded.
        assert len(calls) == 1
    target.export("t", tmp_path / "t.fp")
    assert Inspector(source).import_file(tmp_path / "t.fp", "back").thread_id == "back"


def test_import_never_overwrites(saver, file):
    chain(saver, a={"n": 1}).invoke({"n": 0}, on())
    before = everything(Inspector(saver))
    with pytest.raises(ValueError, match="never overwrites"):
        Inspector(saver).import_file(file)
    assert everything(Inspector(saver)) == before


def test_import_creates_a_database_only_for_a_good_file(file, tmp_path):
    with Inspector(tmp_path / "new.db") as inspector:
        with pytest.raises(StorageError, match="Cannot read"):
            inspector.import_file(tmp_path / "absent.fp")
        assert not (tmp_path / "new.db").exists()
        inspector.import_file(file)
        assert inspector.show("t").state["n"] == 5
        with pytest.raises(ValueError, match="not an exported thread"):
            inspector.export("t", tmp_path / "new.db")
        with pytest.raises(StorageError, match="Cannot write"):
            inspector.export("t", tmp_path / "absent" / "t.fp")


def test_damage_anywhere_is_noticed(file):
    data, dice = file.read_bytes(), random.Random(0)
    for at in [*range(BODY_AT + 8), *dice.sample(range(len(data)), 30)]:
        for broken in (data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]):
            file.write_bytes(broken)
            assert refused(file, (StorageError, ValueError), "damaged|newer|not an exported")


@pytest.mark.parametrize(
    "change",
    [
        lambda fields: fields["records"].pop(),
        lambda fields: fields["records"].pop(2),
        lambda fields: fields["records"].append(fields["records"][0]),
        lambda fields: fields["records"].append(list(seal(0, 1 << 40, []))),
        lambda fields: fields["records"].append(["0", 1, b""]),
        lambda fields: fields.update(summary=["lost", None, None]),
        lambda fields: fields.update(thread_id=""),
        lambda fields: fields.pop("root"),
    ],
)
def test_an_incomplete_thread_is_refused(file, change):
    rewrite(file, change)
    assert refused(file, DamagedRecordError, "Nothing was imported")


@pytest.mark.parametrize("at", [VERSION_AT, VERSION_AT + 2])
def test_a_newer_version_is_refused(file, at):
    data = file.read_bytes()
    file.write_bytes(data[:at] + b"\x01" + data[at + 1 :])
    assert refused(file, FormatVersionError, "newer forkpoint")


def test_size_is_limited_in_the_file_in_its_body_and_in_its_records(file, monkeypatch):
    monkeypatch.setattr(export_file, "MOST_BYTES", 50_000)
    data = file.read_bytes()
    file.write_bytes(data + bytes(60_000))
    assert refused(file, ValueError, "more than the 50,000 bytes")
    file.write_bytes(data)
    rewrite(file, lambda fields: fields.update(padding=bytes(60_000)))
    assert refused(file, ValueError, "more than the 50,000 bytes")
    file.write_bytes(data)
    rewrite(file, lambda fields: fields["records"].append(list(seal(2, 1, [bytes(60_000)]))))
    assert refused(file, ValueError, "more than the 50,000 bytes")


@pytest.mark.parametrize("meanwhile", ["run", "prune"])
@pytest.mark.parametrize("moment", range(1, 4))
def test_an_export_is_consistent_while_others_write(tmp_path, monkeypatch, meanwhile, moment):
    saver = MemorySaver()
    graph = loop(saver, lambda state: {"value": f"{state['n']}" * 300}, 40)
    graph.invoke({"n": 0}, on())
    states, lanes, read, reads = (
        [everything(Inspector(saver))],
        saver.store.lanes,
        saver.store.read,
        [],
    )

    def read_and_meddle(*arguments):
        found = read(*arguments)
        reads.append(1)
        if len(reads) == moment:
            graph.invoke({"n": 35}, on()) if meanwhile == "run" else saver.prune(keep=3)
            states.append(everything(Inspector(saver)))
        return found

    def begin(thread):
        monkeypatch.setattr(saver.store, "read", read_and_meddle)
        return lanes(thread)

    monkeypatch.setattr(saver.store, "lanes", begin)
    Inspector(saver).export("t", tmp_path / "t.fp")
    target = Inspector(MemorySaver())
    target.import_file(tmp_path / "t.fp")
    assert len(states) == 2
    assert everything(target) in states
