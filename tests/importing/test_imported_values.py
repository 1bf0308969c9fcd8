"""Values come across exactly, or the thread is reported."""

import enum
import re
import sys
from collections import deque
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from ipaddress import ip_network
from pathlib import Path
from typing import Annotated, NamedTuple, TypedDict
from uuid import uuid4
from zoneinfo import ZoneInfo

import numpy
import pytest
from langchain_core.documents import Document
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, ToolMessage
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from pydantic import BaseModel, SecretStr

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.storage.retention import all_records
from support.graphs import CONFIG
from support.importing import history

only_sqlite = pytest.mark.parametrize("move", ["sqlite"], indirect=True)


class Colour(enum.StrEnum):
    RED = "red"


@dataclass
class Parcel:
    colour: Colour
    sizes: list


class Point(NamedTuple):
    x: int


class Item(BaseModel):
    name: str
    due: date


class Order(BaseModel):
    items: tuple[Item, ...]


def keeping(api, saver):
    return api.chain(a=None).compile(saver)


def test_standard_types_and_flat_classes_need_no_app(move):
    value = [
        *(None, True, 1.5, b"bytes", {1: "a", (2, 3): "b"}, {1, (2, 3)}, frozenset("a")),
        *(deque([1]), datetime.now(UTC), date.today(), time(1, 2, tzinfo=UTC), timedelta(1)),
        *(ZoneInfo("UTC"), Decimal("1.10"), uuid4(), Path("/a/b"), re.compile("a", re.IGNORECASE)),
        *(ip_network("10.0.0.0/8"), SecretStr("s"), Document("text", metadata={"page": 1})),
        *(Colour.RED, Parcel(Colour.RED, [1]), Point(1), Item(name="n", due=date.today())),
    ]
    theirs, ours = move.graphs(keeping)
    for given in (b"raw", numpy.arange(6.0).reshape(2, 3).T, "text", value):
        theirs.invoke({"value": given}, CONFIG)
    move.bring()
    results = [s.values["value"] for s in ours.get_state_history(CONFIG) if not s.next]
    assert [(type(item), item) for item in results[0]] == [(type(item), item) for item in value]
    assert results[2].tolist() == [[0, 3], [1, 4], [2, 5]]
    assert (results[1], results[3]) == ("text", b"raw")
    assert ours.invoke({}, CONFIG)["value"] == value


@only_sqlite
def test_a_model_with_models_inside_needs_its_class(move):
    class Orders(TypedDict):
        order: Order

    order = Order(items=[Item(name="n", due=date.today())])
    theirs, ours = move.graphs(
        lambda api, saver: api.chain(Orders, a=lambda state: None).compile(saver)
    )
    theirs.invoke({"order": order}, CONFIG)
    assert "Order cannot be read without its class. Pass --app" in move.run().refused["t"]
    move.bring(app=ours)
    assert ours.get_state(CONFIG).values == {"order": order}


@only_sqlite
def test_a_class_that_the_data_names_is_not_imported(move, tmp_path, monkeypatch):
    (tmp_path / "shipping.py").write_text(
        "from dataclasses import dataclass\n@dataclass\nclass Box:\n    size: int\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    theirs, ours = move.graphs(keeping)
    theirs.invoke({"value": __import__("shipping").Box(3)}, CONFIG)
    del sys.modules["shipping"]
    move.bring()
    assert ours.get_state(CONFIG).values["value"].data == {"size": 3}
    assert "shipping" not in sys.modules
    box = __import__("shipping").Box(3)
    assert ours.invoke({}, CONFIG)["value"] == box
    del sys.modules["shipping"]


def test_a_conversation_is_the_same_and_under_twice_a_native_ones_size(move):
    def chat(api, saver):
        def reply(state):
            turn, call = len(state["messages"]), {"name": "f", "args": {"n": 1}, "id": "c"}
            text = " ".join(str(hash((turn, n))) for n in range(30))
            dropped = [RemoveMessage(id=state["messages"][0].id)] if turn == 7 else []
            answer = ToolMessage(text, tool_call_id="c", status="error", extra=1)
            return {"messages": [*dropped, AIMessage("", tool_calls=[call]), answer]}

        return api.chain(api.MessagesState, reply=reply).compile(saver)

    theirs, ours = move.graphs(chat)
    native = chat(move.ours, MemorySaver())
    for turn in range(20):
        for graph in (theirs, native):
            graph.invoke({"messages": [HumanMessage(f"question {turn}")]}, CONFIG)
    report = move.bring()
    assert history(ours) == history(theirs)
    imported, own = (
        sum(len(record.data) for record in all_records(graph.checkpointer.store, "t"))
        for graph in (ours, native)
    )
    assert report.bytes_after == imported < 2 * own  # With LangGraph's ids, versions and writes.
    assert report.bytes_before > 5 * imported


def test_delta_channel_keys_are_rebuilt_with_the_app(move):
    def extend(current, writes):
        return [*current, *(item for write in writes for item in write)]

    class Deltas(TypedDict):
        log: Annotated[list, DeltaChannel(extend, snapshot_frequency=5)]

    def program(api, saver, *schema):
        builder = api.chain(*schema, a=None, b=None).add_node("c", api.logging("c"))
        return builder.add_edge("a", "c").compile(saver)

    theirs, ours = program(move.theirs, move.their_saver, Deltas), program(move.ours, move.saver)
    for turn in range(3):
        theirs.invoke({"log": [turn]}, CONFIG)
    past = list(theirs.get_state_history(CONFIG))
    theirs.update_state(CONFIG, {"log": ["edit"]}, as_node="b")
    theirs.invoke(None, past[2].config)
    theirs.invoke(None, theirs.update_state(past[1].config, {"log": ["branch"]}))
    theirs.invoke({"log": ["again"]}, past[4].config)
    assert "DeltaChannel key is kept as its writes" in "".join(move.run().notes)
    assert move.run(app=ours).updated == 1
    assert history(ours) == history(theirs)
    assert ours.invoke({"log": [9]}, CONFIG) == theirs.invoke({"log": [9]}, CONFIG)


class Reversing:
    def encrypt(self, plaintext):
        return "reversed", plaintext[::-1]

    def decrypt(self, name, ciphertext):
        return ciphertext[::-1]


@pytest.mark.parametrize(
    ("serializer", "value", "reason"),
    [
        (EncryptedSerializer(Reversing()), 1, "Its data is encrypted"),
        (JsonPlusSerializer(pickle_fallback=True), range(3), "never unpickles"),
    ],
)
def test_unreadable_data_is_reported_by_thread(move, serializer, value, reason):
    keeping(move.theirs, move.their_saver).invoke({}, {"configurable": {"thread_id": "plain"}})
    move.their_saver.serde = serializer
    keeping(move.theirs, move.their_saver).invoke({"value": value}, CONFIG)
    report = move.run()
    assert reason in report.refused["t"]
    assert [info.thread_id for info in move.saver.list_threads()] == ["plain"]


def test_an_older_format_is_reported(move):
    keeping(move.theirs, move.their_saver).invoke({}, CONFIG)
    newest = move.their_saver.get_tuple(CONFIG)
    move.their_saver.put(newest.parent_config, {**newest.checkpoint, "v": 2}, newest.metadata, {})
    assert "older checkpoint format (version 2)" in move.run().refused["t"]


@only_sqlite
def test_damaged_rows_are_reported(move):
    keeping(move.theirs, move.their_saver).invoke({}, CONFIG)
    move.sql("UPDATE checkpoints SET checkpoint = substr(checkpoint, 1, 30)")
    assert "damaged" in move.run().refused["t"]


@only_sqlite
def test_secrets_in_metadata_are_left_out_with_a_note(move):
    theirs, ours = move.graphs(keeping)
    theirs.invoke({}, {"configurable": {"thread_id": "t", "api_key": "k", "user": "ada"}})
    (note,) = move.bring().notes
    assert "'api_key'" in note
    metadata = ours.get_state(CONFIG).metadata
    assert metadata == {"source": "loop", "step": 1, "parents": {}, "user": "ada"}
