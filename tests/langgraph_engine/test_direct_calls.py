"""The saver's methods, called as other libraries and their tests call them."""

import dataclasses
import datetime
import decimal
import enum
import ipaddress
import pathlib
import re
import subprocess
import sys
import uuid
import zoneinfo
from collections import deque, namedtuple
from typing import Any

import numpy
import pydantic
import pytest
from langchain_core.documents import Document
from langchain_core.messages import AIMessage, AIMessageChunk
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.store.base import Item
from langgraph.types import Command, Interrupt, Send

from forkpoint.checkpoint.base import BaseCheckpointSaver
from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.langgraph import ForkpointSaver
from support.savers import THREAD, like_in_memory, savers


def at(id=None, namespace="", thread_id="t"):
    place = {"thread_id": thread_id, "checkpoint_ns": namespace}
    return {"configurable": place | ({"checkpoint_id": id} if id else {})}


def put(saver, config, id, values=None, metadata=None, version=1, **fields):
    versions = dict.fromkeys(values or {}, version)
    checkpoint = {**empty_checkpoint(), "id": id, "ts": "2024-05-01T10:00:00+00:00"}
    checkpoint |= {"channel_values": values or {}, "channel_versions": versions, **fields}
    return saver.put(config, checkpoint, metadata or {}, versions)


def everything(saver, config=None, **options):
    return sorted(saver.list(config, **options), key=lambda found: repr(found.config))


@like_in_memory
def test_ids_in_any_order(saver):
    for id, parent in [
        ("2", None),
        ("10", None),
        ("b", "gone"),
        ("a", "2"),
        ("3", "3"),
        ("é", "a"),
    ]:
        for namespace in ("", "inner", "a:1|b:2"):
            yield put(saver(), at(parent, namespace), id, {"x": id}, {"step": id}, version=id)
            yield saver().get_tuple(at(None, namespace))
    for namespace in ("", "inner"):
        yield list(saver().list(at(None, namespace)))
        for before in ("3", "b", "5", "zz"):
            yield list(saver().list(at(None, namespace), before=at(before), limit=2))
    yield everything(saver()), everything(saver(), THREAD), list(saver().list(at("a")))
    yield saver().get_tuple(at("none")), saver().get(at(thread_id="none"))


@like_in_memory
def test_odd_checkpoints(saver):
    odd = [
        {
            "values": {
                "__start__": 1,
                "__pregel_tasks": 5,
                "join:a+b:c": 3,
                "branch:to:x": [1, True],
            }
        },
        {"values": {"__start__": {}, "__pregel_tasks": [1, Send("a", 1)], "join:": [1, "a"]}},
        {"values": {"branch:to:a": None}, "versions_seen": {"a": {"branch:to:a": "x"}}},
        {"values": {"": 1}, "ts": "yesterday", "v": 1, "extra": {"a": [1]}},
        {"ts": "2024-05-01T10:00:00", "pending_sends": [Send("a", 1)]},
        {"ts": "1901-05-01T10:00:00Z", "metadata": {"source": ["x"], "step": None, "parents": 1}},
        {"metadata": {"source": "loop", "step": True, "parents": {"": "x"}, "writes": {"a": {}}}},
        {"metadata": {"step": 1.0, "run_id": uuid.UUID(int=1), "api_key": "given", "n": None}},
        {"metadata": {"step": -(2**40), "counters_since_delta_snapshot": {"x": [1, 1]}}},
    ]
    for namespace in ("", "inner:1"):
        config = at(None, namespace)
        for number, given in enumerate(odd):
            config = put(saver(), config, f"c{number}", version=number + 0.5, **given)
            writes = [("__interrupt__", [1]), ("__resume__", 2), ("__pregel_tasks", 3), ("x", 4)]
            saver().put_writes(config, writes, "task", "~__pregel_pull, a")
            saver().put_writes(config, [("__error__", {"a": 1}), ("join:", 1)], "other")
            yield saver().get_tuple(config)


@like_in_memory
def test_writes_again_and_checkpoints_again(saver):
    config = put(saver(), at(), "1", {"branch:to:a": None})
    for value in ("first", "second"):
        writes = [("x", value), ("__error__", ValueError(value)), ("__interrupt__", value)]
        saver().put_writes(config, writes, "b", "~__pregel_pull, a")
        saver().put_writes(config, [("x", value), ("y", value)][: len(value) - 4], "a")
        saver().put_writes(config, [], "c")
        yield saver().get_tuple(config)
    put(saver(), config, "2", {"x": 1}, version=2)
    put(saver(), at(), "1", {"x": 2}, {"source": "update"}, version=3)
    put(saver(), at(), "2", {"x": 3}, version=4)
    yield list(saver().list(THREAD))
    saver().delete_thread("t")
    saver().delete_thread("none")
    yield list(saver().list(None)), put(saver(), config, "2"), list(saver().list(None))


def test_a_checkpoint_comes_back_with_the_keys_that_it_had():
    saver = savers("cold")
    for number, fields in enumerate([{}, {"ts": None}, {"channel_values": {"a": 1}}]):
        checkpoint = {"id": str(number), **fields}
        assert saver().get(saver().put(THREAD, checkpoint, {}, {})) == checkpoint


def test_a_subclass_sees_every_call():
    class Counting(ForkpointSaver):
        def __init__(self):
            super().__init__(MemorySaver())
            self.ids = []

        def put(self, config, checkpoint, *rest):
            self.ids.append(checkpoint["id"])
            return super().put(config, checkpoint, *rest)

    saver = Counting()
    put(saver.with_allowlist([("a", "B")]), at(), "1")
    assert saver.ids == [saver.get(at())["id"]]


class Color(enum.Enum):
    RED = (1, 2)


@dataclasses.dataclass
class Box:
    item: Any


class Model(pydantic.BaseModel):
    item: Any
    secret: pydantic.SecretStr = pydantic.SecretStr("s")


class Dumps:
    """LangGraph takes whatever has one of a few methods."""

    def __init__(self, item):
        self.item = item

    def _asdict(self):
        return {"item": self.item}

    def __eq__(self, other):
        return type(other) is Dumps and self.item == other.item

    __hash__ = None


class Opaque(Dumps):
    _asdict = None

    def __eq__(self, other):
        return type(other) is Opaque and self.item == other.item

    __hash__ = None


Pair = namedtuple("Pair", "a b")
NOW = datetime.datetime(2024, 5, 1, tzinfo=zoneinfo.ZoneInfo("Europe/Paris"))
VALUES = [
    *(None, b"a", bytearray(b"a"), 2**63, float("inf"), "\ud800", {1: 2, None: 3}, (1, [2])),
    *({1}, frozenset({1}), deque([1]), Pair(1, 2), Color.RED, Box(Box(1)), Model(item=Box(1))),
    *(NOW, NOW.date(), NOW.timetz(), NOW.tzinfo, datetime.UTC, datetime.timedelta(1)),
    *(uuid.UUID(int=1), decimal.Decimal("1.10"), pathlib.Path("a/b"), re.compile("(?i)a")),
    *(ipaddress.ip_interface("10.0.0.1/8"), ipaddress.ip_network("::/64"), numpy.float64(1)),
    *(Document("a"), AIMessage("a"), AIMessageChunk("a"), Dumps(1), Box(Dumps(1))),
    *(Send("a", Dumps(1)), Command(goto=Send("a", 1), update={"a": 1}), Interrupt(1, "id")),
    Item(value={}, key="k", namespace=("a",), created_at=NOW, updated_at=NOW),
]


def read_back(value, **options):
    """From the state, the input, a write and the metadata."""
    storage = MemorySaver()
    saver, values = ForkpointSaver(storage, **options), {"x": value, "branch:to:x": value}
    config = put(saver, at(), "1", values | {"__start__": {"x": value}}, {"x": [value]})
    saver.put_writes(config, [("x", value), ("__pregel_tasks", Send("a", value))], "task")
    found = ForkpointSaver(BaseCheckpointSaver(storage.store), **options).get_tuple(at())
    values, (write, send) = found.checkpoint["channel_values"], found.pending_writes
    seen = [values["x"], values["branch:to:x"], values["__start__"]["x"], write[2], send[2].arg]
    return [*seen, *found.metadata["x"]]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
@pytest.mark.parametrize("serde", [None, JsonPlusSerializer()], ids=["default", "given"])
def test_a_value_comes_back(value, serde):
    found = read_back(value, serde=serde)
    assert found == [value] * 6
    assert {type(each) for each in found} == {type(value)}


def test_a_local_class_of_another_process_reads_as_plain_data(monkeypatch):
    class Kind(enum.Enum):
        BIG = "big"

    class Local(pydantic.BaseModel):
        kind: Kind
        size: int = 1

    serde, saver, value = JsonPlusSerializer(), savers("cold"), [Box(Local(kind=Kind.BIG))]
    put(saver(), at(), "1", {"x": value})
    assert saver().get(at())["channel_values"]["x"] == value
    monkeypatch.setattr("forkpoint.codec.class_lookup.written", {})
    assert saver().get(at())["channel_values"]["x"] == serde.loads_typed(serde.dumps_typed(value))


def test_an_array_comes_back():
    array = numpy.asfortranarray(numpy.arange(6.0).reshape(2, 3))
    assert all((found == array).all() for found in read_back(array))


def test_pickle_only_when_asked_for():
    value = [Opaque(1)]
    assert read_back(value, serde=JsonPlusSerializer(pickle_fallback=True)) == [value] * 6
    with pytest.raises(TypeError, match=r"state\['x'\]\[0\]"):
        read_back(value)


READER = """
import sys
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from forkpoint.errors import StoredClassError
from forkpoint.langgraph import ForkpointSaver

def read(thread_id, **options):
    with ForkpointSaver("app.db", **options) as saver:
        return saver.get({"configurable": {"thread_id": thread_id}})["channel_values"]["x"]

print(type(read("library")).__name__)
try:
    read("own")
except StoredClassError as error:
    print("Import the module" in str(error), "late_module" in sys.modules)
print(read("own", serde=JsonPlusSerializer(pickle_fallback=True)))
"""


@pytest.mark.slow
def test_classes_that_the_reader_has_not_imported(tmp_path, monkeypatch):
    from langchain_core.agents import AgentFinish

    source = "import dataclasses\n@dataclasses.dataclass\nclass Late:\n    n: int\n"
    (tmp_path / "late_module.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with ForkpointSaver(tmp_path / "app.db") as saver:
        put(saver, at(thread_id="own"), "1", {"x": __import__("late_module").Late(1)})
        put(saver, at(thread_id="library"), "1", {"x": AgentFinish({}, "")})
    command = [sys.executable, "-c", READER]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert printed.splitlines() == ["AgentFinish", "True False", "Late(n=1)"]


def test_secrets_in_a_config_are_not_stored():
    secrets = {"api_key": "sk-1", "stripe_key": "sk_live_4eC39HqLyjWDarjtT1", "password": "x"}
    saver = savers("warm")()
    config = put(saver, {"configurable": {"thread_id": "t", "user_key": "ada", **secrets}}, "1")
    assert saver.get_tuple(config).metadata == {"user_key": "ada"}
