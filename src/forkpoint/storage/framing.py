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

_WORTH_COMPRESSING = 256
_PLAIN, _COMPRESSED = b"p", b"z"
_four_bytes = Struct(">I").pack

new_tuple = tuple.__new__
"""Builds a named tuple from all its fields in half the time, for those made at every step."""


class _Codecs(threading.local):
    """These objects are costly to make and not thread-safe."""

    def __init__(self) -> None:
        self.packer = msgpack.Packer(buf_size=1024)
        self.compressor = zstandard.ZstdCompressor(level=1)
        self.decompressor = zstandard.ZstdDecompressor()


_codecs = _Codecs()


class Undecrypted(bytes):
    """Stands for data that did not decrypt. It is empty, so that nothing can take it for good."""

    stored: bytes
    error: StorageError

    @classmethod
    def of(cls, stored: bytes, error: StorageError) -> Undecrypted:
        data = cls()
        data.stored, data.error = stored, error
        return data


def seal(lane: int, position: int, fields: Sequence[Any], squeeze: bool = True) -> Record:
    """Turn plain data into a checksummed record."""
    try:
        body, mark = _codecs.packer.pack(fields), _PLAIN
    except UnicodeEncodeError:  # Allowing lone surrogates slows every string, so it comes second.
        body, mark = msgpack.packb(fields, unicode_errors="surrogatepass"), _PLAIN
    if len(body) >= _WORTH_COMPRESSING:
        if len(body) > 1 << 20:
            _codecs.__init__()  # type: ignore[misc]  # A packer never shrinks its buffer.
        if squeeze and (smaller := compress(body)):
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
        packed = body[1:] if body[:1] == _PLAIN else decompress(body[1:])
        fields = msgpack.unpackb(packed, unicode_errors="surrogatepass", **guards(packed))
    except (ValueError, TypeError, OverflowError) as error:
        raise damaged(thread_id, f"record {position} of lane {lane} cannot be decoded") from error
    if type(fields) is not list:
        raise senseless(record, thread_id)
    return fields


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


def _dictionary(known: bytes) -> zstandard.ZstdCompressionDict:
    return zstandard.ZstdCompressionDict(known, dict_type=zstandard.DICT_TYPE_RAWCONTENT)


def senseless(record: Record, thread_id: str) -> DamagedRecordError:
    return damaged(thread_id, f"record {record.position} of lane {record.lane} makes no sense")


def damaged(thread_id: str, problem: str) -> DamagedRecordError:
    return DamagedRecordError(
        f"Thread {thread_id!r} is damaged: {problem}. Restore the database from a backup, "
        "fork from a checkpoint that still reads, or delete the thread."
    )
