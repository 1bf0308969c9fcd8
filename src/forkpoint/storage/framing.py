"""Bytes on the way in and out of a store: packing, compression and checksums."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from struct import Struct
from typing import Any
from zlib import crc32

import msgpack
import zstandard

from forkpoint.codec.limits import READABLE_BYTES, guards
from forkpoint.errors import DamagedRecordError, StorageError
from forkpoint.storage.contract import Record
from forkpoint.storage.encryption import is_encrypted, missing_key

_WORTH_COMPRESSING, _LONGEST_WITH_DICTIONARY = 256, 4096
_PLAIN, _COMPRESSED, _WITH_DICTIONARY = b"p", b"z", b"d"
_LANGGRAPH_DICTIONARY = (
    b"\xaels_integration\xb6langchain_create_agent\x83\xa8settings\xa6system"
    b"\xc0\xc2\x9c\x00\x00\x00\x00\x01\x00\xc0\xc0\xc3\xc0\xc0\xc0\xc2"
    b"\xa8metadata\xa7derived\x91\xa9__start__\xa5async\xc3\xae__pregel_tasks\xa5input"
    b"\xafbranch:to:model\xafbranch:to:tools\xa4loop\x81\xa8messages\x93"
    b"\xc0\xc0\xc0\xc0\xc0\xc0\xc0\xc0\x00\xc0\xc4\x10\xa8versions\x84\xa9__start__"
    b"\xa4seen\x83\xa9__input__\x80\xa9__start__\x81\xa9__start__\x01\xa8channels\x81"
    b"\xc0\xa6fields\x82\xa1v\x04\xb0updated_channels\x93"
)
"""A zstd dictionary of the bytes that records of LangGraph's threads share. Part of the format."""
_four_bytes = Struct(">I").pack

new_tuple = tuple.__new__
"""Builds a named tuple from all its fields in half the time, for those made at every step."""


class _Codecs(threading.local):
    """These objects are costly to make and not thread-safe."""

    def __init__(self) -> None:
        self.packer = msgpack.Packer(buf_size=1024)
        self.compressor = zstandard.ZstdCompressor(level=1)
        self.decompressor = zstandard.ZstdDecompressor()
        self.dictionary_compressor = zstandard.ZstdCompressor(
            level=3, dict_data=_dictionary(_LANGGRAPH_DICTIONARY)
        )


def _dictionary(known: bytes) -> zstandard.ZstdCompressionDict:
    return zstandard.ZstdCompressionDict(known, dict_type=zstandard.DICT_TYPE_RAWCONTENT)


_codecs = _Codecs()


class Undecrypted(bytes):
    """Stands for data that did not decrypt. It is empty, so that it fails any checksum."""

    stored: bytes
    error: StorageError

    @classmethod
    def of(cls, stored: bytes, error: StorageError) -> Undecrypted:
        data = cls()
        data.stored, data.error = stored, error
        return data


def seal(
    lane: int,
    position: int,
    fields: Sequence[Any],
    may_compress: bool = True,
    use_dictionary: bool = False,
) -> Record:
    """Turn plain data into a checksummed record.

    `use_dictionary` is for records of LangGraph's threads, which `_LANGGRAPH_DICTIONARY` shrinks.
    """
    try:
        body, mark = _codecs.packer.pack(fields), _PLAIN
    except UnicodeEncodeError:  # Allowing lone surrogates slows every string, so it comes second.
        body, mark = msgpack.packb(fields, unicode_errors="surrogatepass"), _PLAIN
    if use_dictionary and len(body) <= _LONGEST_WITH_DICTIONARY:
        frame = _codecs.dictionary_compressor.compress(body)
        body, mark = frame.removeprefix(zstandard.FRAME_HEADER), _WITH_DICTIONARY
    elif len(body) >= _WORTH_COMPRESSING:
        if len(body) > 1 << 20:
            _codecs.__init__()  # type: ignore[misc]  # A packer never shrinks its buffer.
        if may_compress and (smaller := compress(body)):
            body, mark = smaller, _COMPRESSED
    body = mark + body
    return new_tuple(Record, (lane, position, body + _checksum(lane, position, body)))


def _checksum(lane: int, position: int, body: bytes) -> bytes:
    # The address seeds the sum, so an intact record in the wrong place is damage too.
    return _four_bytes(crc32(body, (lane * 1_000_003 + position) % 0xFFFF_FFFB))


def unseal(record: Record, thread_id: str) -> list[Any]:
    lane, position, data = record
    body = data[:-4]
    if data[-4:] != _checksum(lane, position, body):
        if type(data) is Undecrypted:
            raise data.error
        if is_encrypted(data):
            raise missing_key(f"Thread {thread_id!r}", (), None)
        raise damaged(thread_id, f"record {position} of lane {lane} fails its checksum")
    try:
        mark = body[:1]
        known = _LANGGRAPH_DICTIONARY if mark == _WITH_DICTIONARY else b""
        packed = body[1:] if mark == _PLAIN else decompress(frame_of(body), known)
        fields = msgpack.unpackb(packed, unicode_errors="surrogatepass", **guards(packed))
    except (ValueError, TypeError, OverflowError) as error:
        raise damaged(thread_id, f"record {position} of lane {lane} cannot be decoded") from error
    if type(fields) is not list:
        raise malformed(record, thread_id)
    return fields


def frame_of(data: bytes) -> bytes:
    """The zstandard frame that a compressed record starts with."""
    return zstandard.FRAME_HEADER + data[1:] if data[:1] == _WITH_DICTIONARY else data[1:]


def compress(data: bytes, known: bytes = b"") -> bytes | None:
    """Compress `data`, or return None where that does not pay.

    Whatever also occurs in `known` shrinks to a reference, and `known` is then needed to read it.
    """
    if len(data) > READABLE_BYTES:
        return None  # `decompress` would refuse it.
    if known:
        # The default tables forget the start of a large dictionary.
        settings = zstandard.ZstdCompressionParameters.from_level(
            3,
            source_size=len(data),
            dict_size=len(known),
            hash_log=min(24, max(10, len(known).bit_length())),
            window_log=min(27, max(10, (len(known) + len(data)).bit_length())),
        )
        compressor = zstandard.ZstdCompressor(
            compression_params=settings, dict_data=_dictionary(known)
        )
    elif len(data) < _WORTH_COMPRESSING:
        return None
    else:
        compressor = _codecs.compressor
    smaller = compressor.compress(data)
    return smaller if len(smaller) < 0.9 * len(data) else None


def decompress(data: bytes, known: bytes = b"") -> bytes:
    """Raises ValueError for anything that `compress` cannot have made."""
    try:
        # The decoder allocates what the frame declares, and refuses a frame that holds more.
        if not 0 <= zstandard.frame_content_size(data) <= READABLE_BYTES:
            raise ValueError("the frame declares no size, or one past the limit")
        if known:
            return zstandard.ZstdDecompressor(dict_data=_dictionary(known)).decompress(data)
        return _codecs.decompressor.decompress(data)
    except zstandard.ZstdError as error:
        raise ValueError("the frame does not decompress") from error


def malformed(record: Record, thread_id: str) -> DamagedRecordError:
    return damaged(thread_id, f"record {record.position} of lane {record.lane} makes no sense")


def damaged(thread_id: str, problem: str) -> DamagedRecordError:
    return DamagedRecordError(
        f"Thread {thread_id!r} is damaged: {problem}. Restore the database from a backup, "
        "fork from a checkpoint that still reads, or delete the thread."
    )
