"""Wrong contents under valid checksums give a value or one of our errors."""

import datetime
import re
import sys
from collections import defaultdict, deque
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from hashlib import sha256
from zoneinfo import ZoneInfo

import msgpack
import numpy as np
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.messages import AIMessage

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.codec import Classes, diff, freeze, pack, patch, thaw, unpack
from forkpoint.codec.image import tag_of
from forkpoint.codec.types_stdlib import ROWS
from forkpoint.errors import DamagedRecordError, EmptyInputError, ForkpointError, InvalidUpdateError
from forkpoint.storage.contract import Record
from forkpoint.storage.framing import seal, unseal
from forkpoint.storage.records import ROOT_LANE, Root
from forkpoint.timeline import Timeline
from forkpoint.timeline.export import export_file
from support.graphs import CONFIG
from support.limits import PROSE, Pair, busy_graph, paused_thread, saver_holding, seeded

NONSENSE = [
    *(None, True, 0, 1, -1, 2, 7, 17, 19, 25, 2**31, 2**64 - 1, -(2**63), 0.5, "", "x", "this:s"),
    *(b"", b"\xc1", b"\x01", b"\x90", b"\x80", b"\x91\x01", b"\x81\xa1a\x01"),
    *([], [[]], [0], [17, 17, 0], ["x", 5, 1], ["x", 7, None], {}, {"x": 1}, {b"x": []}),
]
TAGS = [
    tag_of(kind, name) for kind in range(1, 21) for name in ("", "this:s", "support.limits:Pair")
]
TAGS += [tag_of(9, name) for name in ROWS]
VALUE = freeze(
    [
        *(Pair({1}, (2, b"x")), AIMessage("hi", id="1"), ValueError(1), {1: PROSE}, deque([1], 3)),
        *(datetime.datetime(2020, 1, 1, tzinfo=ZoneInfo("UTC")), Decimal(1), Fraction(1, 3)),
        *(np.arange(4.0), re.compile("a+"), range(3), defaultdict(list), {"a": [PROSE]}),
    ],
    "value",
)
ROOT, RECORDS = paused_thread()
HEAD = Root.unpack(ROOT, "t").head
AT_THE_HEAD = [at for at, r in enumerate(RECORDS, 1) if HEAD in (r.position, r.position >> 32)]
randoms = st.randoms(use_true_random=True)


def spoiled(rng, data, replacements=NONSENSE):
    """A copy with one part, at any depth, replaced, dropped or repeated."""
    if type(data) is bytes and replacements is NONSENSE and rng.random() < 0.6:
        with suppress(DamagedRecordError):  # Records hold packed values.
            return pack(spoiled(rng, unpack(data)))
    if type(data) not in (list, dict) or not data or rng.random() < 0.08:
        if type(data) is int and abs(data) < 2**62 and rng.random() < 0.5:
            return data + rng.choice([-2, -1, 1, 2])
        return rng.choice(replacements)
    copy, roll = data.copy(), rng.random()
    at = rng.choice(list(data) if type(data) is dict else range(len(data)))
    if roll < 0.08:
        del copy[at]
    elif roll < 0.12 and type(data) is list:
        copy.insert(at, data[at])
    else:
        copy[at] = spoiled(rng, data[at], replacements)
    return copy


def spoiled_thread(rng):
    records = [Record(ROOT_LANE, 0, ROOT), *RECORDS]
    at = rng.choice(AT_THE_HEAD) if rng.random() < 0.5 else rng.randrange(len(records))
    fields = unseal(records[at], "t")
    records[at] = seal(*records[at][:2], spoiled(rng, fields))
    return records[0].data, records[1:]


@pytest.fixture(autouse=True)
def _nothing_is_imported():
    yield
    assert "this" not in sys.modules


@seeded(400)
@given(randoms)
def test_a_spoiled_image_thaws_or_is_refused(rng):
    image = spoiled(rng, VALUE, rng.choice([NONSENSE, TAGS]))
    before = pack(image)
    with suppress(ForkpointError):
        thaw(unpack(before), rng.choice([None, Classes()]), strict=rng.random() < 0.5)
    assert pack(image) == before


@seeded(300)
@given(randoms)
def test_spoiled_bytes_decode_or_are_refused(rng):
    data = bytearray(pack([rng.choice(VALUE), VALUE[0]]))
    at = rng.randrange(len(data))
    data[at : at + rng.randrange(3)] = rng.randbytes(rng.randrange(4))
    with suppress(ForkpointError):
        image = unpack(bytes(data))
        assert pack(unpack(pack(image))) == pack(image)
        thaw(image, Classes())


@seeded(300)
@given(randoms)
def test_spoiled_edits_apply_or_are_refused(rng):
    new = [*VALUE[3:-1], {"a": [PROSE[9:] + "!"], "b": 1}, *VALUE[:2]]
    edits, before = diff(VALUE, new), pack(VALUE)
    with suppress(DamagedRecordError):
        thaw(patch(VALUE, [spoiled(rng, edits), edits][: rng.randint(1, 2)]), Classes())
    assert pack(VALUE) == before
    assert pack(patch(VALUE, [edits])) == pack(new)


def use_thread(saver):
    graph = busy_graph(saver)
    for use in (
        lambda: graph.get_state(CONFIG, subgraphs=True),
        lambda: [tuple(snapshot) for snapshot in graph.get_state_history(CONFIG)],
        lambda: Timeline(saver).show("t"),
        lambda: graph.invoke(None, CONFIG),
    ):
        try:
            use()
        except (ForkpointError, EmptyInputError, InvalidUpdateError):
            pass
        except TypeError as error:
            # A value of the wrong type is a value: it is the graph's reducer that objects.
            if not re.search("concatenate|concat |operand type", str(error)):
                raise
    saver.delete_thread("t")
    assert list(saver.list_threads()) == []


@seeded(100)
@given(randoms)
def test_a_spoiled_thread_reads_and_runs_or_is_refused(rng):
    use_thread(saver_holding(*spoiled_thread(rng)))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    path = tmp_path_factory.mktemp("exports") / "thread"
    Timeline(saver_holding(ROOT, RECORDS)).export("t", path)
    header = path.read_bytes()[: len(export_file.MAGIC) + 4]
    return (
        path,
        header,
        msgpack.unpackb(zstandard.decompress(path.read_bytes()[len(header) + 32 :])),
    )


@seeded(60)
@given(rng=randoms)
def test_a_spoiled_export_is_imported_whole_or_not_at_all(exported, rng):
    path, header, fields = exported
    root, records = spoiled_thread(rng)
    wrong = {**fields, "root": root, "records": records}
    frame = zstandard.compress(msgpack.packb(spoiled(rng, fields) if rng.random() < 0.3 else wrong))
    path.write_bytes(header + sha256(frame).digest() + frame)
    saver = MemorySaver(wait_seconds=0)
    try:
        Timeline(saver).import_file(path, "t")
    except DamagedRecordError:
        assert list(saver.list_threads()) == []
    else:
        use_thread(saver)
