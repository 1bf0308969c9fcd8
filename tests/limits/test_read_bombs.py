"""Small stored bytes that stand for something enormous are refused, under a memory cap."""

import struct
import sys

import pytest
import zstandard

from forkpoint.codec import Classes, pack, patch, thaw, unpack
from forkpoint.codec.format import Op, TypeTag
from forkpoint.codec.image import tag_of
from forkpoint.errors import DamagedRecordError
from forkpoint.storage.contract import Record
from forkpoint.storage.framing import _checksum, seal, unseal
from forkpoint.storage.revisions import ValueReader
from support.limits import run_capped, saver_holding

TWICE = [0, 1, 0, 1]


def read_last(*revisions):
    records = [seal(20, 20 + at, revision) for at, revision in enumerate(revisions)]
    reader = ValueReader("t", saver_holding(b"", records).store.read)
    reader.fetch([stored := [20, records[-1].position, 1]])
    return reader.image(stored)


def library(name, *arguments):
    return thaw([tag_of(TypeTag.LIBRARY, name), *arguments], Classes())


def bombs():
    terabyte = zstandard.FRAME_HEADER + b"\xe0" + struct.pack("<Q", 2**40) + b"\1\0\0"
    record = b"z" + terabyte
    yield lambda: unseal(Record(0, 1, record + _checksum(0, 1, record)), "t")
    yield lambda: read_last((None, [], 1, terabyte))
    yield lambda: unpack((b"\xdd" + struct.pack(">I", 2**20)) * 1000 + bytes(2**20))

    text = (None, [], 0, pack("x" * 2**20))
    doubling = [(None, [[20, at], [20, at]], 2, (b"", b"")) for at in range(20, 80)]
    yield lambda: read_last(text, *doubling)
    yield lambda: read_last(text, (None, [[20, 20]] * 5000, 2, (b"", b"")))
    yield lambda: read_last(text, (None, [[20, 20]], 2, [b""] * 5000))

    yield lambda: patch("x" * 2**20, [[[Op.ARRANGE, [], [0, 2**20] * 5000]]])
    yield lambda: patch(["x" * 2**20], [[[Op.ARRANGE, [], [0, 2**n] * 2] for n in range(60)]])
    nested = "x"
    for _ in range(60):
        nested = [nested]
    yield lambda: patch(nested, [[[Op.ARRANGE, [0] * n, TWICE] for n in range(59, -1, -1)]])

    yield lambda: library("Fraction", "1e999999999")
    yield lambda: library("Fraction", 3**50_000, 2**80_000)
    yield lambda: library("bytearray", 2**40)
    yield lambda: library("Pattern", "[\0-\uffff]" * 10_000, 2)
    shape = [tag_of(TypeTag.TUPLE), 2**20, 2**20]
    yield lambda: library("numpy.ndarray", "<f8", shape, "C", b"")
    yield lambda: library("numpy.ndarray", "|V0", shape, "C", b"")
    yield lambda: library("numpy.ndarray", "|O", [tag_of(TypeTag.TUPLE), 1], "C", b"A" * 8)
    yield lambda: library("this")


def refuse_bombs():
    for bomb in bombs():
        with pytest.raises(DamagedRecordError):
            bomb()
    assert library("range", 0, 2**200, 1) == range(2**200)
    assert thaw([tag_of(TypeTag.DATACLASS, "this:s"), {}], Classes()).name == "this:s"
    assert "this" not in sys.modules


@pytest.mark.slow
def test_bombs_are_refused_under_a_memory_cap():
    run_capped(refuse_bombs)
